//! Connection policy.

use bnxt_ipoib::Refusal;
use bnxt_ipoib::link::{ConnectionId, Ending, Endpoint, Transport};
use zerocopy::IntoBytes;

use super::*;

/// A REQ on its way.
#[derive(Clone, Copy)]
struct Request {
    from: Gid,
    endpoint: Endpoint,
    service_id: u64,
    path_mtu: u16,
}

impl Host {
    fn request(&mut self, host: u8, now: Instant) -> Option<Request> {
        self.link.connect(0, gid(host), now);
        let Action::Connect {
            endpoint,
            service_id,
            path_mtu,
            ..
        } = self.link.next_action()?
        else {
            panic!("the wire should have taken the earlier actions");
        };
        Some(Request {
            from: self.link.config().gid,
            endpoint,
            service_id,
            path_mtu,
        })
    }

    fn decide(&mut self, request: Request, now: Instant) -> Result<Endpoint, Refusal> {
        let data = request.endpoint.private_data.as_bytes();
        self.link.connection_requested(
            request.from,
            request.service_id,
            request.path_mtu,
            data,
            now,
        )
    }

    /// Finishes the set-up of a connection that this host asked `passive` for.
    fn complete(
        &mut self,
        request: Request,
        passive: &mut Self,
        now: Instant,
    ) -> [ConnectionId; 2] {
        let reply = passive.decide(request, now).unwrap();
        self.link
            .connection_replied(request.endpoint.id, reply.private_data.as_bytes())
            .unwrap();
        self.link.connection_established(request.endpoint.id, now);
        passive.link.connection_established(reply.id, now);
        [request.endpoint.id, reply.id]
    }

    fn transport(&mut self) -> Transport {
        self.catch_up();
        self.peers.values().next().unwrap().transport
    }
}

fn connected(mut pair: Pair) -> (Pair, [ConnectionId; 2]) {
    let request = pair.a.request(2, pair.now).unwrap();
    let ids = pair.a.complete(request, &mut pair.b, pair.now);
    (pair, ids)
}

#[test]
fn one_connection_serves_both_ends_with_the_smaller_mtu() {
    let (mut pair, ids) = connected(Pair::of(
        config(1),
        Config {
            connected_mtu: 9000,
            ..config(2)
        },
    ));
    assert_eq!(
        [pair.a.transport(), pair.b.transport()],
        ids.map(|id| Transport::Connected { id, mtu: 9000 })
    );
    assert!(pair.b.request(1, pair.now).is_none());
}

#[test]
fn of_crossing_requests_the_larger_address_wins() {
    let Pair {
        mut a, mut b, now, ..
    } = Pair::new();
    let (from_a, from_b) = (a.request(2, now).unwrap(), b.request(1, now).unwrap());
    assert_eq!(b.decide(from_a, now), Err(Refusal::Crossed));
    let [_, id] = b.complete(from_b, &mut a, now);
    assert_eq!(
        a.link.next_action(),
        Some(Action::Close(from_a.endpoint.id))
    );
    a.link
        .connection_ended(from_a.endpoint.id, Ending::Crossed, now);
    assert_eq!(a.transport(), Transport::Connected { id, mtu: 65520 });
    assert_eq!(
        (a.link.connection_count(), b.link.connection_count()),
        (1, 1)
    );
}

#[test]
fn a_late_request_does_not_cost_the_working_connection() {
    let Pair {
        mut a, mut b, now, ..
    } = Pair::new();
    let (late, from_b) = (a.request(2, now).unwrap(), b.request(1, now).unwrap());
    let [id, _] = b.complete(from_b, &mut a, now);
    let doomed = b.decide(late, now).unwrap();
    b.link.connection_ended(doomed.id, Ending::Lost, now);
    assert_eq!(b.transport(), Transport::Connected { id, mtu: 65520 });
    assert_eq!(b.link.connection_count(), 1);
}

#[test]
fn a_new_connection_replaces_one_that_the_peer_has_lost() {
    let (mut pair, [at_a, at_b]) = connected(Pair::new());
    pair.run(2.0);
    pair.a.link.connection_ended(at_a, Ending::Lost, pair.now);
    pair.exchange();
    let (mut pair, [_, id]) = connected(pair);
    assert_eq!(pair.b.link.next_action(), Some(Action::Close(at_b)));
    assert_eq!(pair.b.transport(), Transport::Connected { id, mtu: 65520 });
}

#[test]
fn failed_attempts_back_off() {
    let mut pair = Pair::new();
    for seconds in [0.1, 0.2, 0.4, 0.8, 1.6, 2.0, 2.0] {
        let request = pair.a.request(2, pair.now).unwrap();
        pair.a
            .link
            .connection_ended(request.endpoint.id, Ending::Lost, pair.now);
        pair.run(seconds - 0.06);
        assert_eq!(pair.a.transport(), Transport::Unreachable);
        assert!(pair.a.request(2, pair.now).is_none());
        pair.run(0.1);
    }
}

#[test]
fn a_silent_peers_connection_is_put_to_the_test() {
    let (mut pair, [id, _]) = connected(Pair::new());
    pair.run(20.0);
    assert!(!pair.a.actions.contains(&Action::Keepalive(id)));
    pair.cut = true;
    pair.run(6.0);
    assert!(pair.a.actions.contains(&Action::Keepalive(id)));
}

#[test]
fn bad_requests_and_those_above_the_cap_are_refused() {
    let Pair {
        mut a, mut b, now, ..
    } = Pair::of(
        config(1),
        Config {
            max_connections: 0,
            ..config(2)
        },
    );
    let good = a.request(2, now).unwrap();
    for (request, refusal) in [
        (
            Request {
                service_id: 1,
                ..good
            },
            Refusal::Unsupported,
        ),
        (
            Request {
                path_mtu: 8192,
                ..good
            },
            Refusal::PathMtu,
        ),
        (
            Request {
                from: Gid([1; 16]),
                ..good
            },
            Refusal::NotAllowed,
        ),
        (good, Refusal::NoRoom),
        (
            Request {
                from: gid(7),
                ..good
            },
            Refusal::UnknownHost,
        ),
    ] {
        assert_eq!(b.decide(request, now), Err(refusal));
    }
    assert_eq!(b.link.next_action(), Some(Action::Probe(gid(7))));
    a.link
        .connection_ended(good.endpoint.id, Ending::NoRoom, now);
    assert!(b.request(1, now).is_none());
    assert_eq!([a.transport(), b.transport()], [Transport::Datagram; 2]);
}

#[test]
fn closing_ends_every_connection_and_refuses_more() {
    let Pair {
        mut a, mut b, now, ..
    } = Pair::new();
    let request = a.request(2, now).unwrap();
    let [_, id] = a.complete(request, &mut b, now);
    b.link.close();
    assert_eq!(b.link.next_action(), Some(Action::Close(id)));
    assert_eq!(b.decide(request, now), Err(Refusal::Closing));
    assert!(b.request(1, now).is_none());
}
