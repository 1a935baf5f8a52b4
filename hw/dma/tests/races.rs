//! Memory that another thread writes meanwhile, as a software NIC does. The workspace optimises
//! this crate in every profile, or a plain copy would pass.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use bnxt_dma::{Mapping, Window};

const PATIENCE: Duration = Duration::from_secs(60);

#[inline(never)]
fn wait_by_copying<const LEN: usize>(memory: &Mapping) {
    let mut copy = [0; LEN];
    while copy[0] == 0 {
        memory.copy_out(0, &mut copy);
    }
}

#[test]
fn a_loop_of_copies_sees_a_later_write() {
    let waits = [
        wait_by_copying::<1>,
        wait_by_copying::<8>,
        wait_by_copying::<100>,
    ];
    for wait in waits {
        let memory = Arc::new(Mapping::anonymous(4096).unwrap());
        let (watched, (report, reports)) = (Arc::clone(&memory), mpsc::channel());
        thread::spawn(move || {
            report.send("waiting").unwrap();
            wait(&watched);
            report.send("seen").unwrap();
        });
        assert_eq!(reports.recv(), Ok("waiting"));
        thread::sleep(Duration::from_millis(20));
        memory.copy_in(0, &[1]);
        assert_eq!(reports.recv_timeout(PATIENCE), Ok("seen"));
    }
}

#[test]
fn a_trailing_flag_is_never_seen_before_its_payload() {
    const WORDS: usize = 128;
    const ROUNDS: u64 = 1_000_000;
    let memory = Arc::new(Mapping::anonymous(4096).unwrap());
    let window = Window::new(Arc::clone(&memory));
    let writer = thread::spawn(move || {
        for round in 1..=ROUNDS {
            let message = [round.to_le_bytes(); WORDS];
            let bytes = message.as_flattened();
            window.span(8, bytes.len()).unwrap().deliver(bytes);
        }
    });
    while !writer.is_finished() {
        let flag = memory.load_u64(8 * WORDS);
        let first = memory.load_u64(8);
        assert!(first >= flag, "flag {flag} came before payload {first}");
    }
    assert_eq!(memory.load_u64(8 * WORDS), ROUNDS);
}

#[test]
fn copies_of_every_length_and_alignment_touch_just_their_bytes() {
    let memory = Arc::new(Mapping::anonymous(256).unwrap());
    let window = Window::new(Arc::clone(&memory));
    for (offset, len) in (0..16).flat_map(|offset| (0..100).map(move |len| (offset, len))) {
        let bytes: Vec<u8> = (1..=len as u8).collect();
        let mut expected = [0xff; 256];
        expected[offset..offset + len].copy_from_slice(&bytes);
        let deliver = || window.span(offset as u64, len).unwrap().deliver(&bytes);
        for write in [&deliver as &dyn Fn(), &|| memory.copy_in(offset, &bytes)] {
            memory.fill(0, 256, 0xff);
            write();
            let (mut all, mut part) = ([0; 256], vec![0; len]);
            memory.copy_out(0, &mut all);
            memory.copy_out(offset, &mut part);
            assert_eq!((all, &part), (expected, &bytes), "{len} at {offset}");
        }
    }
}
