//! Connecting by address and port.

use std::net::SocketAddr;
use std::sync::mpsc;
use std::time::Duration;

use bnxt_ibcm::mad::{self, MAD_LEN, Mad, Message};
use bnxt_ibcm::{GSI_QKEY, RejectReason};
use bnxt_rig::{CHIPS, Net, underlay};
use bnxt_sim::wire::Verdict;
use pmd::verbs::{Completion, Incoming, QpOptions, QueuePair, Request, Status};
use pmd::{Cidr, Error, ErrorKind, Nic};

use crate::pair::{A, B, Pair, on_both_chips, on_both_chips_with, pattern};

pub const PORT: u16 = 7174;

pub fn server() -> SocketAddr {
    (underlay(B), PORT).into()
}

/// The management datagram in a frame, which lies behind the Q_Key and the source QPN.
fn mad_in(frame: &[u8]) -> Option<Message> {
    let deth = frame
        .windows(4)
        .position(|word| word == GSI_QKEY.to_be_bytes())?;
    Some(
        Mad::parse(frame.get(deth + 8..)?.get(..MAD_LEN)?)
            .ok()?
            .message,
    )
}

impl Pair {
    pub fn new_qp(&mut self, host: usize) -> QueuePair {
        self.core(host).create_qp(QpOptions::reliable()).unwrap()
    }

    pub fn ask(&mut self, listener: SocketAddr, data: &[u8]) -> QueuePair {
        let qp = self.new_qp(A);
        self.core(A).connect(qp, listener, data).unwrap();
        qp
    }

    #[track_caller]
    pub fn incoming(&mut self) -> Incoming {
        match self.next(B) {
            Completion::Incoming { request, .. } => request,
            other => panic!("expected a request, not {other:?}"),
        }
    }

    #[track_caller]
    pub fn connected(&mut self, host: usize) -> Vec<u8> {
        match self.next(host) {
            Completion::Connected { data, .. } => data,
            other => panic!("expected a connection, not {other:?}"),
        }
    }

    #[track_caller]
    pub fn refused(&mut self, host: usize) -> (Error, Vec<u8>) {
        match self.next(host) {
            Completion::ConnectFailed { error, data, .. } => (error, data),
            other => panic!("expected a failure, not {other:?}"),
        }
    }

    /// Connects A to B's listener at `address`, and checks that messages pass both ways.
    pub fn establish(&mut self, address: SocketAddr) -> [QueuePair; 2] {
        let client = self.ask(address, b"hello");
        let request = self.incoming();
        assert_eq!(request.data(), [&b"hello"[..], &[0; 51]].concat());
        assert_eq!(
            request.peer().ip(),
            self.core(A).endpoint(client).unwrap().address
        );
        let server = self.new_qp(B);
        self.core(B).accept(request, server, b"welcome").unwrap();
        assert!(self.connected(A).starts_with(b"welcome\0"));
        assert!(self.connected(B).is_empty());
        for (from, sender, to, receiver) in [(A, client, B, server), (B, server, A, client)] {
            self.fill(to, receiver, 1, 9000);
            self.post(
                from,
                sender,
                Request::send().signalled(),
                &pattern(9000, from),
            );
            assert_eq!(self.message(to).1, pattern(9000, from));
            self.done(from);
        }
        [client, server]
    }
}

#[test]
fn closing_either_end_closes_the_other_without_an_error() {
    on_both_chips(|pair| {
        pair.core(B).listen(PORT).unwrap();
        for (closer, other) in [(A, B), (B, A)] {
            let qps = pair.establish(server());
            pair.fill(other, qps[other], 1, 64);
            pair.core(closer).close_qp(qps[closer]).unwrap();
            assert_eq!(pair.until_closed(closer), (vec![], None));
            assert_eq!(
                pair.until_closed(other),
                (vec![(0, Some(Status::FLUSHED))], None)
            );
            pair.assert_at_rest(other);
        }
        pair.establish(server());
        pair.net.stop(A);
        assert_eq!(pair.until_closed(B), (vec![], None));
        assert!(pair.net[B].hub.dump().entries.is_empty());
    });
}

#[test]
fn ipv6_hosts_with_different_mtus_use_the_smaller() {
    for small in [A, B] {
        let settings = |net: &mut Net, host| {
            let ip = format!("2001:db8::{}/64", host + 1).parse().unwrap();
            net.builder_at(host, ip, "")
                .mtu(if host == small { 1500 } else { 9000 })
        };
        on_both_chips_with(settings, |pair| {
            pair.core(B).listen(PORT).unwrap();
            let qps = pair.establish(format!("[2001:db8::2]:{PORT}").parse().unwrap());
            assert_eq!(
                [A, B].map(|host| pair.core(host).endpoint(qps[host]).unwrap().mtu),
                [1024; 2]
            );
        });
    }
}

#[test]
fn a_refusal_says_why() {
    on_both_chips(|pair| {
        let listener = pair.core(B).listen(PORT).unwrap();
        pair.ask(server(), &[]);
        let request = pair.incoming();
        assert_eq!(request.listener(), listener);
        pair.core(B).reject(request, b"busy").unwrap();
        let (error, data) = pair.refused(A);
        assert!(
            error.to_string().contains("the application refused") && data.starts_with(b"busy\0")
        );

        pair.core(B).close_listener(listener).unwrap();
        pair.ask(server(), &[]);
        assert!(pair.refused(A).0.to_string().contains("nothing listens"));
        pair.assert_at_rest(B);
    });
}

#[test]
fn an_absent_host_is_named() {
    on_both_chips(|pair| {
        pair.ask((underlay(9), PORT).into(), &[]);
        let message = pair.refused(A).0.to_string();
        assert!(
            [A, 9]
                .iter()
                .all(|&host| message.contains(&underlay(host).to_string())),
            "{message}"
        );
    });
}

#[test]
fn the_first_of_each_message_may_be_lost() {
    on_both_chips(|pair| {
        for host in [A, B] {
            let mut seen = Vec::new();
            pair.net[host].card.set_tap(Some(Box::new(move |frame| {
                match mad_in(frame).map(|message| std::mem::discriminant(&message)) {
                    Some(kind) if !seen.contains(&kind) => {
                        seen.push(kind);
                        Verdict::Drop
                    }
                    _ => Verdict::Pass,
                }
            })));
        }
        pair.core(B).listen(PORT).unwrap();
        let [client, _] = pair.establish(server());
        pair.core(A).close_qp(client).unwrap();
        for host in [A, B] {
            assert_eq!(pair.until_closed(host), (vec![], None));
            pair.assert_at_rest(host);
        }
    });
}

#[test]
fn a_restarted_client_displaces_its_stale_connection_at_the_first_call() {
    on_both_chips(|pair| {
        pair.core(B).listen(PORT).unwrap();
        pair.establish(server());
        pair.net.kill(A);
        let builder = pair.net.builder(A).large_buffers(8);
        pair.net.start(A, builder);
        pair.ask(server(), b"again");
        let (closed, request): (Vec<_>, Vec<_>) = (pair.take(B, 2).into_iter())
            .partition(|completion| matches!(completion, Completion::Closed { .. }));
        assert!(matches!(
            closed[..],
            [Completion::Closed { error: None, .. }]
        ));
        let Some(Completion::Incoming { request, .. }) = request.into_iter().next() else {
            panic!()
        };
        assert!(request.data().starts_with(b"again"));
        let qp = pair.new_qp(B);
        pair.core(B).accept(request, qp, &[]).unwrap();
        pair.connected(A);
    });
}

#[test]
fn wrong_calls_are_refused_and_leave_no_peer_waiting() {
    on_both_chips(|pair| {
        let kind = |error: Error| error.kind();
        pair.core(B).listen(PORT).unwrap();
        for port in [0, PORT] {
            assert_eq!(
                pair.core(B).listen(port).map_err(kind),
                Err(ErrorKind::InvalidInput)
            );
        }
        let client = pair.new_qp(A);
        let too_long = pair
            .core(A)
            .connect(client, server(), &[1; 57])
            .unwrap_err();
        assert!(too_long.to_string().contains("57 bytes") && too_long.to_string().contains("56"));
        pair.core(A).connect(client, server(), &[]).unwrap();
        assert_eq!(
            pair.core(A).connect(client, server(), &[]).map_err(kind),
            Err(ErrorKind::InvalidInput)
        );

        let request = pair.incoming();
        let datagrams = pair.core(B).create_qp(QpOptions::datagram(1)).unwrap();
        assert_eq!(
            pair.core(B).accept(request, datagrams, &[]).map_err(kind),
            Err(ErrorKind::InvalidInput)
        );
        pair.refused(A);

        let impatient = pair.ask(server(), &[]);
        let request = pair.incoming();
        pair.core(A).close_qp(impatient).unwrap();
        pair.settle();
        let qp = pair.new_qp(B);
        assert_eq!(
            pair.core(B).accept(request, qp, &[]).map_err(kind),
            Err(ErrorKind::Connection)
        );
    });
}

#[test]
fn the_calls_that_wait_connect_two_threads() {
    let patience = Duration::from_secs(60);
    let nics = ["192.0.2.1/24", "192.0.2.2/24"].map(|ip| {
        Nic::builder("sim:wire=listen-test", ip.parse().unwrap())
            .queue_pairs(16)
            .open()
            .unwrap()
    });
    let mut server = nics[B].ports().unwrap().remove(0).start().unwrap();
    let listener = server.listen(PORT).unwrap();
    let nobody = server.wait_incoming(listener, Duration::from_millis(1));
    assert_eq!(nobody.unwrap_err().kind(), ErrorKind::TimedOut);

    std::thread::scope(|scope| {
        let client = scope.spawn(|| {
            nics[A].run(|core| {
                let qp = core.create_qp(QpOptions::reliable())?;
                assert_eq!(
                    core.wait_connected(qp, patience).unwrap_err().kind(),
                    ErrorKind::InvalidInput
                );
                core.connect(qp, ([192, 0, 2, 2], PORT).into(), &[])?;
                core.wait_connected(qp, patience)
            })
        });
        let request = server.wait_incoming(listener, patience).unwrap();
        let qp = server.create_qp(QpOptions::reliable()).unwrap();
        server.accept(request, qp, &[7]).unwrap();
        server.wait_connected(qp, patience).unwrap();
        assert_eq!(client.join().unwrap().unwrap()[0][0], 7);
    });
}

#[test]
fn the_captured_mellanox_req_is_answered_with_a_rej() {
    let Some(frames) = bnxt_vectors::frames("mlx-cm-send.pcap") else {
        return;
    };
    let frame = &frames[0];
    let Some(Message::Req(req)) = mad_in(frame) else {
        panic!("the capture starts with a REQ")
    };
    for chip in CHIPS {
        // B has the addresses that the frame went to. A has its sender's, so that ARP is answered.
        let mut net = Net::new(chip);
        let ends = [
            (A, req.primary.local_gid, &frame[6..12]),
            (B, req.primary.remote_gid, &frame[..6]),
        ];
        for (host, gid, mac) in ends {
            let mac: Vec<_> = mac.iter().map(|byte| format!("{byte:02x}")).collect();
            let ip = Cidr::new(mad::address(gid), 24).unwrap();
            let builder = net.builder_at(host, ip, &format!("mac={}", mac.join(":")));
            net.start(host, builder);
        }
        let (sender, sent) = mpsc::channel();
        net[B].card.set_tap(Some(Box::new(move |frame| {
            if let Some(message) = mad_in(frame) {
                let _ = sender.send((frame[..6].to_vec(), message));
            }
            Verdict::Pass
        })));
        net[B].card.inject_frame(frame);
        net.run_for(Duration::from_secs(2));

        let answers: Vec<_> = sent.try_iter().collect();
        let [(to, Message::Rej(rej))] = &answers[..] else {
            panic!("{answers:?}")
        };
        assert_eq!((&to[..], rej.remote_id), (&frame[6..12], req.local_id));
        assert_eq!(RejectReason(rej.reason), RejectReason::INVALID_SERVICE_ID);
    }
}
