//! What `pmd-ctl res` and the connection counters say of a program that uses only verbs.

use std::time::Duration;

use bnxt_diag::{Counter, Resources, Traffic};
use bnxt_rig::underlay;
use bnxt_sim::Fault;
use bnxt_sim::wire::Faults;
use pmd::verbs::{Access, QpOptions, Request};

use crate::listen::{PORT, server};
use crate::pair::{A, B, Pair, on_both_chips};

fn resources(pair: &mut Pair, host: usize) -> Resources {
    for _ in 0..10 {
        pair.net.run_for(Duration::from_millis(250));
        pair.settle();
    }
    pair.net[host].hub.inventory.resources()
}

#[test]
fn objects_are_listed_while_they_live_and_connections_are_counted() {
    on_both_chips(|pair| {
        let listener = pair.core(B).listen(PORT).unwrap();
        let region = pair.core(B).register(100, Access::READ).unwrap();
        let [a, b] = pair.establish(server());
        let qpns = [(A, a), (B, b)].map(|(host, qp)| pair.core(host).endpoint(qp).unwrap().qpn);
        let listed = resources(pair, B);
        let ([qp], [port], [memory]) =
            (&listed.qps[..], &listed.listeners[..], &listed.regions[..])
        else {
            panic!("{listed:?}")
        };
        assert_eq!(
            (qp.qpn, &*qp.kind, &*qp.state, qp.core),
            (qpns[B], "rc", "rts", Some(0))
        );
        assert_eq!((qp.peer, qp.dest_qpn), (Some(underlay(A)), Some(qpns[A])));
        let traffic = Traffic {
            tx_messages: 1,
            tx_bytes: 9000,
            rx_messages: 1,
            rx_bytes: 9000,
        };
        assert_eq!(qp.traffic, traffic);
        assert_eq!(
            (
                port.port,
                memory.size,
                memory.remote_read,
                memory.remote_write
            ),
            (PORT, 100, true, false)
        );

        drop(region);
        pair.core(B).close_listener(listener).unwrap();
        pair.core(A).close_qp(a).unwrap();
        pair.until_closed(A);
        pair.until_closed(B);
        let listed = resources(pair, B);
        assert_eq!(
            (
                listed.qps.len(),
                listed.listeners.len(),
                listed.regions.len()
            ),
            (0, 0, 0)
        );
        assert_eq!((listed.peers[0].qps, listed.peers[0].traffic), (0, traffic));

        pair.ask(server(), &[]);
        pair.refused(A);
        let total = pair.net[A].hub.stats().total;
        let counters = [
            Counter::ConnectionsOpened,
            Counter::ConnectionsClosed,
            Counter::ConnectionsFailed,
        ];
        assert_eq!(counters.map(|counter| total.counter(counter)), [1, 1, 1]);
    });
}

#[test]
fn a_peer_has_its_retransmissions_and_the_traffic_of_a_shared_queue() {
    on_both_chips(|pair| {
        let queue = pair.core(B).create_shared_queue(8).unwrap();
        let options = QpOptions::reliable;
        let [a, _] = pair
            .net
            .connect([(A, options()), (B, options().shared_receives(queue))]);
        pair.core(B).shared_receives(queue).unwrap().fill(8, 64);
        let loss = Faults {
            loss: 1.0,
            ..Faults::default()
        };
        pair.net[A].card.inject(Fault::WireFor(loss, 1));
        for _ in 0..3 {
            pair.post(A, a, Request::send(), b"12345");
        }
        pair.take(B, 3);
        let (sender, receiver) = (
            resources(pair, A).peers.remove(0),
            resources(pair, B).peers.remove(0),
        );
        assert_eq!((sender.address, sender.retransmissions), (underlay(B), 1));
        assert_eq!(
            (receiver.traffic.rx_messages, receiver.traffic.rx_bytes),
            (3, 15)
        );
    });
}
