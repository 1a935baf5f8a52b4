//! An input as a list of small changes to messages that are otherwise right.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use crate::input::Input;

/// Overwrites a field with copies of one byte.
#[derive(Clone, Copy)]
pub struct Edit {
    at: usize,
    width: usize,
    value: u8,
}

impl Edit {
    pub fn read(input: &mut Input) -> Self {
        let [at, form, value] = input.array();
        Self {
            at: usize::from(at) | usize::from(form >> 2 & 1) << u8::BITS,
            width: 1 << (form & 0b11),
            value,
        }
    }

    pub fn apply(self, message: &mut [u8]) {
        let at = self.at.checked_rem(message.len()).unwrap_or(0);
        let field = message[at..].iter_mut().take(self.width);
        field.for_each(|byte| *byte = self.value);
    }
}

/// Edits for a stream of messages. Clones share them.
#[derive(Clone)]
pub struct Tamper(Arc<Mutex<Plan>>);

struct Plan {
    /// Each with how many messages come between it and the one before.
    edits: VecDeque<(u8, Edit)>,
    messages: usize,
}

impl Tamper {
    /// Takes the rest of `input`.
    pub fn read(mut input: Input) -> Self {
        let mut edits = VecDeque::new();
        while !input.is_empty() {
            edits.push_back((input.byte(), Edit::read(&mut input)));
        }
        Self(Arc::new(Mutex::new(Plan { edits, messages: 0 })))
    }

    /// Makes the edits that are due for the next message.
    pub fn apply(&self, message: &mut [u8]) {
        let mut plan = self.0.lock().unwrap();
        while let Some((_, edit)) = plan.edits.pop_front_if(|(wait, _)| *wait == 0) {
            edit.apply(message);
        }
        if let Some((wait, _)) = plan.edits.front_mut() {
            *wait -= 1;
        }
        plan.messages += 1;
    }

    /// Guards against a harness that has come to test nothing.
    pub fn assert_used(&self) {
        assert!(self.0.lock().unwrap().messages > 0, "no message came by");
    }
}

/// For each chip and mode, a word of zeros or of ones in a few of the messages.
pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |n: u8| {
        vec![
            n,
            n * 4,
            8 + n % 6 * 4,
            2,
            [0, u8::MAX][usize::from(n.is_multiple_of(3))],
        ]
    };
    (0..24).map(seed).collect()
}
