//! Cores that sleep, on real threads and real time.

#![cfg(feature = "sim")]

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use bnxt_sim::Fault;
use nix::poll::{PollFd, PollFlags, poll};
use pmd::verbs::{Completion, QpOptions, QueuePair, Request};
use pmd::{Core, ErrorKind, Event, Ipoib, Nic, NicBuilder};

/// Only a lost wake-up takes this long.
const FOR_EVER: Duration = Duration::from_secs(60);
const PORT: u16 = 7;

fn builder(chip: &str, wire: &str, host: u8) -> NicBuilder {
    let device = format!("sim:chip={chip},wire={wire}-{chip}");
    Nic::builder(&device, format!("192.0.2.{host}/24").parse().unwrap())
        .buffers(128)
        .queue_pairs(16)
}

fn start(nic: &Nic) -> Core {
    nic.ports().unwrap().remove(0).start().unwrap()
}

/// Waits as a program with its own event loop does. Returns whether it went to sleep.
fn sleep(core: &mut Core) -> bool {
    let Some(waiting) = core.prepare_wait() else {
        return false;
    };
    let mut descriptor = [PollFd::new(waiting.as_fd(), PollFlags::POLLIN)];
    let woken = poll(&mut descriptor, FOR_EVER.as_millis() as u16).unwrap();
    assert_eq!(woken, 1, "a wake-up was lost");
    true
}

fn connect(core: &mut Core, listens: bool) -> QueuePair {
    let qp = core.create_qp(QpOptions::reliable()).unwrap();
    core.receives(qp).unwrap().try_fill(0, 8, 8).unwrap();
    if listens {
        let listener = core.listen(PORT).unwrap();
        LISTENS.store(true, Relaxed);
        let request = core.wait_incoming(listener, FOR_EVER).unwrap();
        core.accept(request, qp, b"").unwrap();
    } else {
        while !LISTENS.swap(false, Relaxed) {
            thread::yield_now();
        }
        core.connect(qp, ([192, 0, 2, 1], PORT).into(), b"")
            .unwrap();
    }
    core.wait_connected(qp, FOR_EVER).unwrap();
    qp
}

static LISTENS: AtomicBool = AtomicBool::new(false);

/// One message goes back and forth, so nothing else could wake an end that missed it.
fn bounce(nic: &Nic, serves: bool, sleeps: &AtomicU64, wanted: u64) {
    const LAST: &[u8] = b"last";
    let (mut core, mut random) = (start(nic), fastrand::Rng::with_seed(serves.into()));
    let qp = connect(&mut core, serves);
    let mut has_message = !serves;
    loop {
        // The end that waits for this gets anywhere in its preparation, or to sleep.
        let spins = 1_u32 << random.u32(..10);
        (0..random.u32(..spins)).for_each(|_| std::hint::spin_loop());
        if std::mem::take(&mut has_message) {
            let message = if sleeps.load(Relaxed) < wanted {
                b"more"
            } else {
                LAST
            };
            core.sends(qp)
                .unwrap()
                .post_inline(Request::send(), message)
                .unwrap();
        }
        let mut is_over = false;
        let work = core.poll_with(|completion| match completion {
            Completion::Received { packet, .. } => {
                (has_message, is_over) = (true, packet.unwrap()[..] == *LAST);
            }
            _ => is_over = true,
        });
        if is_over {
            return;
        } else if has_message {
            core.receives(qp).unwrap().try_fill(0, 1, 8).unwrap();
        } else if work.unwrap() == 0 && sleep(&mut core) {
            sleeps.fetch_add(1, Relaxed);
        }
    }
}

/// `PMD_SLEEPS` sets how many, for both chips together.
#[test]
fn no_wake_up_is_lost_however_arrivals_are_timed() {
    let wanted = std::env::var("PMD_SLEEPS").map_or(5_000, |count| count.parse().unwrap());
    let sleeps = AtomicU64::new(0);
    for (chip, wanted) in [("p5", wanted / 2), ("p7", wanted)] {
        let [server, client] = [1, 2].map(|host| builder(chip, "bounce", host).open().unwrap());
        thread::scope(|scope| {
            scope.spawn(|| bounce(&server, true, &sleeps, wanted));
            bounce(&client, false, &sleeps, wanted);
        });
        for nic in [server, client] {
            assert_eq!(pmd::internal::card(&nic).unwrap().violations(), []);
        }
    }
    println!("{} sleeps", sleeps.load(Relaxed));
    assert!(sleeps.load(Relaxed) >= wanted);
}

#[test]
fn an_answer_to_resolve_ends_a_wait_and_so_does_silence() {
    let nics = [1, 2].map(|host| builder("p5", "resolve", host).open().unwrap());
    let mut core = start(&nics[0]);
    let mut resolve = |host| loop {
        match core.resolve([192, 0, 2, host].into()) {
            Ok(None) if core.poll().unwrap() == 0 => _ = sleep(&mut core),
            Ok(None) => {}
            outcome => return outcome.map(drop).map_err(|error| error.kind()),
        }
    };
    assert_eq!([2, 3].map(&mut resolve), [Ok(()), Err(ErrorKind::TimedOut)]);
}

#[test]
fn an_event_ends_a_wait() {
    let nic = builder("p7", "events", 1).open().unwrap();
    let mut core = start(&nic);
    let flap = Fault::LinkFlap(Duration::from_millis(200));
    pmd::internal::card(&nic).unwrap().inject(flap);
    let mut has_been_down = false;
    loop {
        core.poll().unwrap();
        match nic.event() {
            Some(Event::LinkUp { .. }) if has_been_down => break,
            Some(event) => has_been_down |= matches!(event, Event::LinkDown { .. }),
            None => _ = sleep(&mut core),
        }
    }
}

#[test]
fn a_stop_a_close_and_a_lost_device_each_end_a_wait() {
    let ends: [fn(Nic) -> Option<Nic>; 3] = [
        |nic| {
            nic.stopper().stop();
            Some(nic)
        },
        |nic| nic.close().map(|()| None).unwrap(),
        |nic| {
            pmd::internal::card(&nic).unwrap().inject(Fault::FatalError);
            Some(nic)
        },
    ];
    for end in ends {
        let nic = builder("p7", "ends", 1).open().unwrap();
        let port = nic.ports().unwrap().remove(0);
        let (started, has_started) = std::sync::mpsc::channel();
        let waiter = thread::spawn(move || {
            let mut core = port.start().unwrap();
            started.send(()).unwrap();
            while core.running() {
                match core.poll() {
                    Ok(_) => _ = sleep(&mut core),
                    Err(error) => {
                        return assert!(matches!(
                            error.kind(),
                            ErrorKind::DeviceLost | ErrorKind::Closed
                        ));
                    }
                }
            }
        });
        has_started.recv().unwrap();
        thread::sleep(Duration::from_millis(20));
        let _nic = end(nic);
        waiter.join().unwrap();
    }
}

#[test]
fn a_wait_ends_at_its_limit_even_while_successes_are_traced() {
    use bnxt_diag::{Class, Direction, TraceClasses};
    let nic = builder("p5", "limit", 1).open().unwrap();
    let classes = TraceClasses::ERRORS.with(Direction::Send, Class::Success);
    pmd::internal::hub(&nic).set_trace_classes(classes);
    let mut core = start(&nic);
    core.create_qp(QpOptions::datagram(1)).unwrap();
    let (limit, deadline) = (Duration::from_millis(30), Instant::now() + FOR_EVER);
    loop {
        core.poll_with(drop).unwrap();
        let begun = Instant::now();
        core.wait(limit).unwrap();
        if begun.elapsed() >= limit {
            break;
        }
        assert!(begun < deadline, "it never slept");
    }
}

#[test]
fn hosts_that_only_ever_wait_find_each_other_and_carry_ip() {
    let link = |host: u8| Ipoib::new(format!("198.51.100.{host}/24").parse().unwrap());
    let open = |host, link| {
        builder("p7", "link", host)
            .large_buffers(8)
            .ipoib(link)
            .open()
            .unwrap()
    };
    let (server, client) = (
        open(1, link(1)),
        open(2, link(2).peer([192, 0, 2, 1].into())),
    );
    let receive = |core: &mut Core| loop {
        core.poll().unwrap();
        if let Some(datagram) = core.recv_udp() {
            break (datagram.source(), datagram.payload().to_vec());
        }
        sleep(core);
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut core = start(&server);
            let (source, payload) = receive(&mut core);
            core.send_udp(PORT, source, &payload).unwrap();
        });
        let mut core = start(&client);
        core.send_udp(PORT, ([198, 51, 100, 1], PORT).into(), b"hello")
            .unwrap();
        assert_eq!(receive(&mut core).1, b"hello");
    });
}

#[test]
fn packets_that_are_freed_during_a_wait_are_posted_again() {
    let open = |host: u8, peer: u8| {
        let link = Ipoib::new(format!("198.51.100.{host}/24").parse().unwrap());
        let link = link.peer([192, 0, 2, peer].into());
        let builder = builder("p5", "starved", host).large_buffers(8);
        builder.ipoib(link).open().unwrap()
    };
    let nics = [open(1, 2), open(2, 1)];
    let [mut receiver, mut sender] = nics.each_ref().map(start);
    let (to, deadline) = (([198, 51, 100, 1], PORT).into(), Instant::now() + FOR_EVER);
    let mut held = Vec::new();
    while held.len() < 8 {
        assert!(Instant::now() < deadline, "only {} arrived", held.len());
        let _ = sender.send_udp(PORT, to, &[0; 8000]);
        sender.poll().unwrap();
        receiver.poll().unwrap();
        held.extend(receiver.recv_udp());
    }
    let waiting = loop {
        receiver.poll().unwrap();
        if let Some(waiting) = receiver.prepare_wait() {
            break waiting;
        }
    };
    drop(held);
    let mut descriptor = [PollFd::new(waiting.as_fd(), PollFlags::POLLIN)];
    // Timers of the link that have nothing to do with it would end a longer wait.
    assert_eq!(poll(&mut descriptor, 10_000u16), Ok(1));
}
