//! Memory that another thread writes meanwhile, as a software NIC does. The workspace optimises
//! this crate in every profile, or a plain copy would pass.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use bnxt_dma::{Mapping, PAGE_SIZE, Window};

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

/// One page is mapped twice in a row, so that a message's first and last words are the same memory,
/// which keeps whichever was stored later. A plain copy of this size stores the first words last.
#[test]
#[allow(unsafe_code)]
fn a_trailing_flag_is_stored_after_its_payload() {
    const FLAG: u64 = 7;
    // SAFETY: the name is a C string, and nothing else owns the new descriptor.
    let file = unsafe { File::from_raw_fd(libc::memfd_create(c"page".as_ptr(), 0)) };
    file.set_len(PAGE_SIZE as u64).unwrap();
    let memory = Arc::new(Mapping::of_file(&file, 0, 2 * PAGE_SIZE).unwrap());
    let second = memory.as_ptr().wrapping_add(PAGE_SIZE).cast();
    let (rights, kind) = (
        libc::PROT_READ | libc::PROT_WRITE,
        libc::MAP_SHARED | libc::MAP_FIXED,
    );
    // SAFETY: it replaces a page of the test's own mapping, which is never borrowed.
    let mapped = unsafe { libc::mmap(second, PAGE_SIZE, rights, kind, file.as_raw_fd(), 0) };
    assert_eq!(mapped, second);

    let message = [&[1; PAGE_SIZE][..], &FLAG.to_le_bytes()].concat();
    let window = Window::new(Arc::clone(&memory));
    window.span(0, message.len()).unwrap().deliver(&message);
    assert_eq!(memory.load_u64(0), FLAG);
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
