//! Noticing that a peer has died or restarted.

use std::time::Duration;

use bnxt_ibcm::mad::{Mad, Message, SidrRep};
use bnxt_ibcm::{CloseReason, Config, ConnectionId, LookupStatus};

use crate::network::{Host, Network, address, config};

const LIMIT_SECONDS: u64 = 8;
const PROBE: fn(&Message) -> bool = |message| matches!(message, Message::SidrReq(_));

/// Host 0 watches its connection to host 1.
fn watching() -> (Network, ConnectionId) {
    let mut net = Network::new(2);
    let id = net.connect(0, 1);
    net.settle();
    let limit = Duration::from_secs(LIMIT_SECONDS);
    net.hosts[0].manager.keep_alive(id, limit, net.now);
    (net, id)
}

#[test]
fn a_live_peer_keeps_its_connection_although_most_probes_are_lost() {
    let (mut net, _) = watching();
    let mut probes = 0;
    net.copies = Box::new(move |message| {
        probes += usize::from(PROBE(message));
        usize::from(probes % 7 == 0)
    });
    net.run(100 * LIMIT_SECONDS);
    net.assert_one_connection();
    assert!(net.count_sent(PROBE) > 500);
}

#[test]
fn a_dead_peer_is_noticed_within_the_limit() {
    let (mut net, _) = watching();
    net.copies = Box::new(|_| 0);
    net.run(LIMIT_SECONDS - 2);
    assert_eq!(net.hosts[0].closed, []);
    assert!(net.hosts[0].manager.next_deadline() <= Some(net.now + Duration::from_secs(1)));
    net.run(2);
    net.settle();
    assert_eq!(net.hosts[0].closed, [CloseReason::TimedOut]);
}

#[test]
fn a_restarted_peer_is_noticed_at_the_first_probe() {
    let (mut net, _) = watching();
    net.hosts[1] = Host::new(Config {
        seed: 99,
        ..config(1)
    });
    net.run(LIMIT_SECONDS);
    assert_eq!(net.hosts[0].closed, [CloseReason::Forgotten]);
    assert_eq!(net.count_sent(PROBE), 1);
}

#[test]
fn a_stall_of_our_own_ends_no_connection() {
    let (mut net, _) = watching();
    net.now += Duration::from_secs(10 * LIMIT_SECONDS);
    net.run(LIMIT_SECONDS);
    net.assert_one_connection();
}

#[test]
fn only_the_peer_can_answer_and_need_not_know_the_service() {
    for (answerer, status, ends) in [
        (1, LookupStatus::UNSUPPORTED, 0),
        (2, LookupStatus::SUCCESS, 1),
    ] {
        let (mut net, _) = watching();
        net.copies = Box::new(|_| 0);
        for _ in 0..3 * LIMIT_SECONDS {
            let start = net.log.len();
            net.run(1);
            for (.., bytes) in net.log.split_off(start) {
                if let Message::SidrReq(req) = Mad::parse(&bytes).unwrap().message {
                    let rep = SidrRep {
                        request_id: req.request_id,
                        status: status.0,
                        ..SidrRep::default()
                    };
                    let answer = Mad::new(0, Message::SidrRep(rep)).encode();
                    net.deliver((address(answerer), address(0), answer));
                }
            }
        }
        assert_eq!(net.hosts[0].closed.len(), ends);
    }
}

#[test]
fn a_closed_connection_is_probed_no_more() {
    let (mut net, id) = watching();
    net.close(0, id);
    net.run(2 * LIMIT_SECONDS);
    assert_eq!(
        (net.count_sent(PROBE), net.hosts[0].manager.next_deadline()),
        (0, None)
    );
}
