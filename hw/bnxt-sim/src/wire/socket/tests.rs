use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::thread;

use bnxt_dma::Mapping;

use super::shared::{FILE_SIZE, READ_AT, RECORDS_AT, RING_SIZE, WRITTEN_AT};
use super::stream::EMPTY_RECORD;
use super::*;
use crate::wire::{MAX_FRAME, STALL_LIMIT, wait_readable};

/// Only a lost wake-up takes this long.
const PATIENCE: Duration = Duration::from_secs(60);

struct Wire {
    path: PathBuf,
    _folder: tempfile::TempDir,
    now: Instant,
}

impl Wire {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self {
            path: folder.path().join("wire"),
            _folder: folder,
            now: Instant::now(),
        }
    }

    fn plug(&self) -> Socket {
        Socket::open(&self.path).unwrap()
    }

    /// Gives each a few turns, some time apart, and returns what it received.
    fn run<const N: usize>(&mut self, mut sockets: [&mut Socket; N]) -> [Vec<Vec<u8>>; N] {
        let mut received = [const { Vec::new() }; N];
        for _ in 0..8 {
            self.now += RETRY_EVERY;
            for (socket, frames) in sockets.iter_mut().zip(&mut received) {
                frames.extend(drain(socket));
                socket.flush(self.now);
            }
        }
        received
    }

    fn pair(&mut self) -> [Socket; 2] {
        let [mut a, mut b] = [self.plug(), self.plug()];
        self.run([&mut a, &mut b]);
        assert_eq!([&a, &b].map(sharing), [[true], [true]]);
        [a, b]
    }

    /// A peer of `listener` that takes its memory, and then does as the test likes.
    fn intruder(&mut self, listener: &mut Socket) -> (UnixStream, Mapping) {
        let mut stream = offer::connect(&self.path).unwrap();
        self.run([listener]);
        let (_, memory) = offer::receive(&stream, &mut [0; EMPTY_RECORD.len()]).unwrap();
        stream.write_all(&EMPTY_RECORD).unwrap();
        self.run([listener]);
        let memory = Mapping::of_file(&memory.unwrap().unwrap(), 0, FILE_SIZE).unwrap();
        (stream, memory)
    }
}

fn sharing(socket: &Socket) -> Vec<bool> {
    socket.peers.iter().map(Peer::shares_memory).collect()
}

fn drain(socket: &mut Socket) -> Vec<Vec<u8>> {
    socket.look();
    let mut frame = Vec::new();
    std::iter::from_fn(|| socket.receive(&mut frame).then(|| frame.clone())).collect()
}

fn frame(number: u32) -> Vec<u8> {
    let mut frame = number.to_be_bytes().to_vec();
    frame.resize(MAX_FRAME - number as usize * 97 % 9700, number as u8);
    frame
}

fn record(frame: &[u8]) -> Vec<u8> {
    [&(frame.len() as u32).to_be_bytes()[..], frame].concat()
}

/// Waits as a sleeping card does, and says whether it was woken.
fn sleep(socket: &mut Socket, sleeper: &EventFd, limit: Duration) -> bool {
    sleeper.clear();
    !socket.set_alarm(sleeper) || wait(socket.descriptors(), sleeper, limit)
}

fn wait(mut watched: Vec<RawFd>, sleeper: &EventFd, limit: Duration) -> bool {
    watched.push(sleeper.as_fd().as_raw_fd());
    let start = Instant::now();
    wait_readable(&watched, limit);
    start.elapsed() < limit
}

#[test]
fn no_frame_is_lost_or_overtaken_in_the_move_to_shared_memory() {
    let wire = Wire::new();
    let mut ends = [wire.plug(), wire.plug()];
    let mut received = [Vec::new(), Vec::new()];
    for number in 0..400 {
        for side in [1, 0] {
            assert!(ends[side].push(&frame(number)));
            ends[side].flush(wire.now);
            received[side].extend(drain(&mut ends[side]));
        }
    }
    received[1].extend(drain(&mut ends[1]));
    assert_eq!(ends.each_ref().map(sharing), [[true], [true]]);
    for frames in received {
        assert!(frames.into_iter().eq((0..400).map(frame)));
    }
}

#[test]
fn the_listener_relays_between_rings_and_a_plain_stream() {
    let mut wire = Wire::new();
    let [mut a, mut b] = wire.pair();
    let mut qemu = UnixStream::connect(&wire.path).unwrap();
    qemu.write_all(&record(&frame(1))).unwrap();
    assert_eq!(wire.run([&mut a, &mut b]), [[frame(1)], [frame(1)]]);
    assert!(b.push(&frame(2)));
    assert_eq!(wire.run([&mut a, &mut b]), [vec![frame(2)], vec![]]);
    assert_eq!(sharing(&a), [true, false]);
    drop(a);
    let mut bytes = Vec::new();
    qemu.read_to_end(&mut bytes).unwrap();
    assert_eq!(bytes, record(&frame(2)));
}

#[test]
fn a_listener_of_another_kind_sees_only_frames() {
    let mut wire = Wire::new();
    let listener = UnixListener::bind(&wire.path).unwrap();
    let mut socket = wire.plug();
    let mut qemu = listener.accept().unwrap().0;
    qemu.write_all(&record(&frame(1))).unwrap();
    assert_eq!(wire.run([&mut socket]), [[frame(1)]]);
    assert!(socket.push(&frame(2)));
    drop(socket);
    let mut bytes = Vec::new();
    qemu.read_to_end(&mut bytes).unwrap();
    assert_eq!(bytes, record(&frame(2)));
}

#[test]
fn memory_that_could_be_cut_short_is_refused_for_the_socket() {
    let mut wire = Wire::new();
    let listener = UnixListener::bind(&wire.path).unwrap();
    let mut socket = wire.plug();
    let (stream, address) = listener.accept().unwrap();
    assert!(offer::is_wanted(&address));
    let unsealed = tempfile::tempfile().unwrap();
    unsealed.set_len(FILE_SIZE as u64).unwrap();
    offer::send(&stream, &unsealed).unwrap();
    wire.run([&mut socket]);
    listener.set_nonblocking(true).unwrap();
    assert!(!offer::is_wanted(&listener.accept().unwrap().1));
}

#[test]
fn a_full_ring_pushes_back_and_is_then_given_up() {
    let mut wire = Wire::new();
    let [mut a, mut b] = wire.pair();
    let accepted = (0..1000)
        .take_while(|&number| !a.is_congested(wire.now) && a.push(&frame(number)))
        .count();
    assert!(a.is_congested(wire.now) && !a.is_congested(wire.now + STALL_LIMIT));
    assert!(!(0..10).all(|_| a.push(&frame(0))));
    let [_, received] = wire.run([&mut a, &mut b]);
    assert!((0..accepted as u32).all(|number| received[number as usize] == frame(number)));
    assert!(!a.is_congested(wire.now) && a.push(&frame(0)));
}

#[test]
fn a_peer_that_dies_in_a_burst_leaves_what_it_published() {
    let mut wire = Wire::new();
    let mut socket = wire.plug();
    let (stream, memory) = wire.intruder(&mut socket);
    for at in [0, 68] {
        memory.store_u32(RING_SIZE + RECORDS_AT + at, 64);
    }
    memory.store_u64(RING_SIZE + WRITTEN_AT, 68);
    while !socket.is_congested(wire.now) {
        socket.push(&frame(0));
    }
    drop(stream);
    socket.review(wire.now);
    assert_eq!(wire.run([&mut socket]), [[[0; 64]]]);
    assert!(socket.peers.is_empty() && !socket.is_congested(wire.now));
}

#[test]
fn an_impossible_position_or_length_costs_only_that_connection() {
    let mut wire = Wire::new();
    let [mut a, mut b] = wire.pair();
    let longest = MAX_FRAME as u32;
    // What it has written, the first record's length, and what it has read.
    let cases = [
        (u64::MAX, 0, 0),
        (1 << 20, 0, 0),
        (3, 0, 0),
        (64, 64, 0),
        (1 << 16, longest + 1, 0),
        (1 << 16, u32::MAX, 0),
        (0, 0, u64::MAX),
    ];
    for (written, length, read) in cases {
        let (_stream, memory) = wire.intruder(&mut a);
        assert_eq!(sharing(&a), [true, true]);
        memory.store_u32(RING_SIZE + RECORDS_AT, length);
        memory.store_u64(RING_SIZE + WRITTEN_AT, written);
        memory.store_u64(READ_AT, read);
        for _ in 0..60 {
            assert!(a.push(&frame(0)));
            assert_eq!(wire.run([&mut a, &mut b]), [vec![], vec![frame(0)]]);
        }
        assert_eq!(sharing(&a), [true], "{written} {length} {read}");
    }
}

#[test]
fn junk_in_the_rings_gives_frames_or_a_hang_up() {
    let (mut wire, mut random) = (Wire::new(), fastrand::Rng::with_seed(1));
    let (mut socket, mut frames) = (wire.plug(), 0);
    for _ in 0..20 {
        let (_stream, memory) = wire.intruder(&mut socket);
        // Mostly lengths that are possible, so that it gets far.
        for at in (RING_SIZE + RECORDS_AT..FILE_SIZE).step_by(size_of::<u32>()) {
            memory.store_u32(at, random.u32(..MAX_FRAME as u32 + 20));
        }
        let mut written = 0;
        while !socket.peers.is_empty() {
            written += random.u64(..500_000);
            memory.store_u64(RING_SIZE + WRITTEN_AT, written);
            memory.store_u64(READ_AT, random.u64(..));
            socket.push(&frame(0));
            let [received] = wire.run([&mut socket]);
            assert!(received.iter().all(|frame| frame.len() <= MAX_FRAME));
            frames += received.len();
        }
    }
    assert!(frames > 100, "{frames}");
}

#[test]
fn no_wake_up_is_lost() {
    const ROUNDS: u32 = 3000;
    let wire = Wire::new();
    thread::scope(|scope| {
        for (starts, mut socket) in [(false, wire.plug()), (true, wire.plug())] {
            scope.spawn(move || {
                let sleeper = EventFd::new().unwrap();
                let send = |socket: &mut Socket, number| {
                    assert!(socket.push(&frame(number)));
                    socket.flush(Instant::now());
                };
                for number in 0..ROUNDS {
                    if starts {
                        send(&mut socket, number);
                    }
                    while drain(&mut socket) != [frame(number)] {
                        socket.flush(Instant::now());
                        assert!(sleep(&mut socket, &sleeper, PATIENCE), "{number}");
                    }
                    if !starts {
                        send(&mut socket, number);
                    }
                }
            });
        }
    });
}

#[test]
fn a_sleeper_is_woken_by_a_frame_a_departure_or_a_change_and_by_nothing_else() {
    const BRIEFLY: Duration = Duration::from_millis(5);
    let (mut wire, sleeper) = (Wire::new(), EventFd::new().unwrap());
    let [mut a, mut b] = [wire.plug(), wire.plug()];
    // Another thread makes the move to shared memory, and reads the socket empty.
    assert!(b.set_alarm(&sleeper));
    wire.run([&mut a, &mut b]);
    assert!(wait(b.descriptors(), &sleeper, PATIENCE));
    for number in 0..2 {
        assert!(!sleep(&mut b, &sleeper, BRIEFLY));
        assert!(a.push(&frame(number)));
        assert_eq!(wire.run([&mut a, &mut b])[1], [frame(number)]);
        assert!(wait(b.descriptors(), &sleeper, PATIENCE));
    }
    assert!(!sleep(&mut b, &sleeper, BRIEFLY));
    drop(a);
    assert!(wait(b.descriptors(), &sleeper, PATIENCE));
    assert!(!b.set_alarm(&sleeper));
}
