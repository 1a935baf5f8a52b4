//! The order of a queue pair's completions, and what they say, whichever thread is first.

use std::time::{Duration, Instant};

use bnxt_diag::{Class, Direction, TraceClasses};
use bnxt_rig::underlay;
use bnxt_sim::wire::Verdict;
use pmd::verbs::{Completion, QpOptions, Remote, Request, Status};
use pmd::{Core, ErrorKind, Nic, internal};

use crate::datagrams::resolve;
use crate::pair::{A, B, on_both_chips};

const PATIENCE: Duration = Duration::from_secs(120);

fn small() -> QpOptions {
    QpOptions::reliable().send_depth(2).receive_depth(2)
}

#[test]
fn closed_names_a_refused_key_whoever_notices_first() {
    let actions: [fn(&mut Core, _); 3] = [
        |_, _| {},
        |core, qp| core.close_qp(qp).unwrap(),
        |core, _| _ = core.create_qp(small()).unwrap(),
    ];
    on_both_chips(|pair| {
        for (action, has_polled) in actions
            .into_iter()
            .flat_map(|action| [(action, false), (action, true)])
        {
            let [a, b] = pair.connect(small());
            pair.post(A, a, Request::write(Remote::new(0, 0)), b"x");
            // The cards run, and the control threads do not.
            for host in [A, B].repeat(4) {
                pair.core(host).poll().unwrap();
            }
            if has_polled {
                pair.core(B).poll_with(|early| panic!("{early:?}")).unwrap();
            }
            action(pair.core(B), b);
            assert_eq!(pair.until_closed(B), (vec![], Some(Status::LOCAL_ACCESS)));
            assert_eq!(pair.until_closed(A).1, Some(Status::REMOTE_ACCESS));
        }
    });
}

#[test]
fn closed_is_last_however_many_connections_wait_to_be_reported() {
    const QPS: usize = 200;
    on_both_chips(|pair| {
        let b = pair.core(B).create_qp(small()).unwrap();
        let peer = pair.core(B).endpoint(b).unwrap();
        let _known = resolve(pair, underlay(B)).unwrap();
        let core = pair.core(A);
        let qps = [(); QPS].map(|()| core.create_qp(small()).unwrap());
        qps.iter()
            .for_each(|&qp| core.connect_qp(qp, peer).unwrap());
        let last = qps[QPS - 1];
        core.close_qp(last).unwrap();

        let (mut connected, mut is_closed) = (0, false);
        for completion in pair.take_all(A) {
            match completion {
                Completion::Connected { qp, .. } if qp == last => assert!(!is_closed),
                Completion::Connected { .. } => connected += 1,
                Completion::Closed { qp, .. } if qp == last => is_closed = true,
                other => panic!("{other:?}"),
            }
        }
        assert_eq!((connected, is_closed), (QPS - 1, true));
    });
}

/// A NIC on real time, with a control thread.
fn open(wire: &str, host: u8) -> (Core, Nic) {
    let ip = format!("192.0.2.{host}/24").parse().unwrap();
    let nic = Nic::builder(&format!("sim:wire={wire}"), ip)
        .open()
        .unwrap();
    (nic.ports().unwrap().remove(0).start().unwrap(), nic)
}

/// The control thread must overtake the core within one poll, so a regression fails only some runs.
#[test]
fn sends_are_taken_right_after_connected_while_successes_are_traced() {
    const PORT: u16 = 7;
    let [(mut client, nic), (mut server, _nic)] = [1, 2].map(|host| open("order-test", host));
    let classes = TraceClasses::ERRORS.with(Direction::Send, Class::Success);
    internal::hub(&nic).set_trace_classes(classes);
    let listener = server.listen(PORT).unwrap();
    for _ in 0..200 {
        let qp = client.create_qp(small()).unwrap();
        client
            .connect(qp, ([192, 0, 2, 2], PORT).into(), &[])
            .unwrap();
        let request = server.wait_incoming(listener, PATIENCE).unwrap();
        let accepted = server.create_qp(small()).unwrap();
        server.accept(request, accepted, &[]).unwrap();
        let (start, mut is_connected) = (Instant::now(), false);
        while !is_connected {
            assert!(start.elapsed() < PATIENCE);
            let note =
                |completion| is_connected |= matches!(completion, Completion::Connected { .. });
            client.poll_with(note).unwrap();
        }
        client.sends(qp).unwrap();
        client.close_qp(qp).unwrap();
        server.poll_with(drop).unwrap();
    }
}

#[test]
fn a_panic_of_the_control_thread_flushes_all_work_before_the_loss_is_reported() {
    let (mut core, nic) = open("panic-test", 1);
    let qp = core.create_qp(small()).unwrap();
    assert_eq!(core.receives(qp).unwrap().fill(2, 64), 2);
    let (panicking, panicked) = std::sync::mpsc::channel();
    let mut panicking = Some(panicking);
    internal::card(&nic)
        .unwrap()
        .set_tap(Some(Box::new(move |_| {
            let is_control = std::thread::current().name() == Some("pmd-control");
            if let Some(sender) = panicking.take_if(|_| is_control) {
                sender.send(()).unwrap();
                panic!("on purpose");
            }
            Verdict::Pass
        })));
    // The control thread sends the ARP request, since the core does not poll meanwhile.
    let _ = core.resolve([192, 0, 2, 2].into());
    panicked.recv_timeout(PATIENCE).unwrap();

    let (start, mut seen) = (Instant::now(), Vec::new());
    let error = loop {
        assert!(start.elapsed() < PATIENCE);
        if let Err(error) = core.poll_with(|completion| seen.push(completion)) {
            break error;
        }
    };
    assert_eq!(error.kind(), ErrorKind::DeviceLost);
    use Completion::{Closed, Failed};
    assert!(
        matches!(
            seen[..],
            [
                Failed { .. },
                Failed { .. },
                Closed {
                    error: Some(Status::FATAL),
                    ..
                }
            ]
        ),
        "{seen:?}"
    );
}
