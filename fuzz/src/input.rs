//! Reading choices out of a fuzzer's bytes.

/// What is left of an input. Past its end come zeros.
pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn array<const N: usize>(&mut self) -> [u8; N] {
        std::array::from_fn(|_| self.byte())
    }

    pub fn flag(&mut self) -> bool {
        self.byte() & 1 != 0
    }

    /// One of `options`, unless there are none.
    pub fn pick<T: Copy>(&mut self, options: &[T]) -> Option<T> {
        let index = usize::from(self.byte()).checked_rem(options.len())?;
        Some(options[index])
    }

    /// What [`with_length`] made.
    pub fn message(&mut self) -> &'a [u8] {
        let len = usize::from(self.byte()).min(self.0.len());
        self.0.split_off(..len).unwrap_or_default()
    }
}

/// A short message behind a byte that holds its length.
pub fn with_length(message: &[u8]) -> Vec<u8> {
    let len = u8::try_from(message.len()).expect("the message is short");
    [&[len], message].concat()
}
