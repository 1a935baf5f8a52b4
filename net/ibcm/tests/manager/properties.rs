//! What holds for any input and any order.

use std::time::Duration;

use bnxt_ibcm::mad::{MAD_LEN, Mad};
use bnxt_ibcm::rdma_cm;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::network::Network;

#[derive(Clone, Debug)]
enum Action {
    Connect(bool),
    Close(bool, Index),
    /// Anything ever sent arrives, perhaps again, perhaps with one byte changed.
    Deliver(Index, Option<(u8, u8)>),
    Settle,
    Wait(u64),
}

fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        2 => any::<bool>().prop_map(Action::Connect),
        1 => any::<(bool, Index)>().prop_map(|(host, which)| Action::Close(host, which)),
        6 => any::<(Index, Option<(u8, u8)>)>().prop_map(|(which, how)| Action::Deliver(which, how)),
        1 => Just(Action::Settle),
        1 => (0..5000u64).prop_map(Action::Wait),
    ]
}

fn perform(actions: &[Action]) -> Network {
    let mut net = Network::new(2);
    for action in actions {
        match *action {
            Action::Connect(host) => drop(net.connect(host.into(), (!host).into())),
            Action::Close(host, which) => {
                let ids: Vec<_> = net.hosts[usize::from(host)].qps.keys().copied().collect();
                if !ids.is_empty() {
                    net.close(host.into(), *which.get(&ids));
                }
            }
            Action::Deliver(which, change) => {
                net.collect();
                if !net.log.is_empty() {
                    let mut datagram = *which.get(&net.log);
                    if let Some((at, value)) = change {
                        datagram.2[usize::from(at) % 128] = value;
                    }
                    net.deliver(datagram);
                }
            }
            Action::Settle => net.settle(),
            Action::Wait(ms) => net.now += Duration::from_millis(ms),
        }
    }
    net
}

proptest! {
    #[test]
    fn any_bytes_parse_or_fail_cleanly(bytes in vec(any::<u8>(), 0..300)) {
        prop_assert!(Mad::parse(&bytes).is_err() || bytes.len() == MAD_LEN);
        if let Some((_, data)) = rdma_cm::Header::parse(&bytes) {
            prop_assert_eq!(data.len() + rdma_cm::HEADER_LEN, bytes.len());
        }
    }

    #[test]
    fn every_message_survives_encoding(mut bytes in vec(any::<u8>(), MAD_LEN), kind in 0x10..=0x18u8) {
        bytes[..4].copy_from_slice(&[1, 7, 2, 3]);
        bytes[16..18].copy_from_slice(&[0, kind]);
        let mad = Mad::parse(&bytes).unwrap();
        let again = mad.encode();
        prop_assert!(again.iter().zip(&bytes).all(|(ours, theirs)| ours & !theirs == 0));
        prop_assert_eq!(Mad::parse(&again), Ok(mad));
    }

    #[test]
    fn every_connection_ends_once_and_none_is_left(actions in vec(action(), 0..40)) {
        let mut net = perform(&actions);
        net.run(100);
        for host in 0..2 {
            prop_assert_eq!(net.hosts[host].established(), net.hosts[host].manager.connection_count());
            for id in net.hosts[host].qps.keys().copied().collect::<Vec<_>>() {
                net.close(host, id);
            }
        }
        net.run(30);
        net.assert_empty();
    }

    #[test]
    fn the_same_seed_sends_the_same_bytes(actions in vec(action(), 0..20)) {
        prop_assert_eq!(perform(&actions).log, perform(&actions).log);
    }
}
