//! Two connection managers, whose datagrams come in any order, again, or changed.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use bnxt_ibcm::mad::{Mad, MadBytes};
use bnxt_ibcm::{
    Config, ConnectionId, Endpoint, EventKind, LookupAnswer, Manager, Mtu, Owner, RejectReason,
    rdma_cm,
};

use crate::input::Input;
use crate::tamper::Edit;

const SERVICE: u64 = 0x42;

/// The kinds of action. An action's lowest bit chooses the host.
const CONNECT: u8 = 0;
const LOOK_UP: u8 = 1;
const CLOSE: u8 = 2;
const DELIVER: u8 = 3;
const FORGE: u8 = 4;
const ANSWER: u8 = 5;
const REFUSE: u8 = 6;
const WAIT: u8 = 7;

fn address(host: usize) -> IpAddr {
    [192, 0, 2, 1 + host as u8].into()
}

struct Host {
    manager: Manager,
    connections: Vec<ConnectionId>,
    /// The latest first.
    sent: Vec<MadBytes>,
}

impl Host {
    fn new(host: usize) -> Self {
        let config = Config::new(address(host), host as u64, Mtu::B4096, host as u64);
        let mut manager = Manager::new(config);
        manager
            .listen(Owner::of::<()>(), SERVICE, u64::MAX)
            .unwrap();
        Self {
            manager,
            connections: Vec::new(),
            sent: Vec::new(),
        }
    }

    fn endpoint(&self) -> Endpoint {
        Endpoint::new(2 + self.sent.len() as u32)
    }

    /// An error from the manager means that the connection's `Closed` is already waiting.
    fn answer_events(&mut self, agrees: bool, now: Instant) {
        while let Some(event) = self.manager.poll_event() {
            let endpoint = self.endpoint();
            match event.kind {
                EventKind::Request { id, .. } | EventKind::Reply { id, .. } if !agrees => {
                    let _ = self.manager.reject(id, RejectReason::CONSUMER, &[], now);
                    self.close(id, now);
                }
                EventKind::Request {
                    id, private_data, ..
                } => {
                    let _ = rdma_cm::Header::parse(&private_data);
                    let _ = self.manager.accept(id, &endpoint, &[], now);
                    assert!(!self.connections.contains(&id), "{id:?} began twice");
                    self.connections.push(id);
                }
                EventKind::Reply { id, .. } => drop(self.manager.confirm(id, &[])),
                EventKind::Established { id, .. } => assert!(self.connections.contains(&id)),
                EventKind::Closed { id, .. } => {
                    assert!(self.connections.contains(&id), "{id:?} ended twice");
                    self.connections.retain(|other| *other != id);
                }
                EventKind::LookupRequest { token, .. } => {
                    let answer = LookupAnswer {
                        qpn: endpoint.qpn,
                        qkey: 1,
                        private_data: Vec::new(),
                    };
                    self.manager.answer_lookup(token, &answer).unwrap();
                }
                EventKind::LookupDone { .. } => {}
            }
        }
    }

    fn close(&mut self, id: ConnectionId, now: Instant) {
        self.manager.close(id, now);
        self.connections.retain(|other| *other != id);
    }

    fn collect(&mut self, now: Instant) {
        self.manager.tick(now);
        while let Some((_, mad)) = self.manager.poll_transmit() {
            Mad::parse(&mad).expect("what is sent parses");
            self.sent.insert(0, mad);
        }
    }
}

/// Every connection ends once, and none is left when its owner has closed those that it knows.
pub fn run(bytes: &[u8]) {
    let _ = Mad::parse(bytes);
    let (mut input, mut now) = (Input(bytes), Instant::now());
    let mut hosts = [0, 1].map(Host::new);
    while !input.is_empty() {
        let action = input.byte();
        let (own, other) = (usize::from(action & 1), usize::from(!action & 1));
        let [host, peer] = hosts.get_disjoint_mut([own, other]).unwrap();
        let (to, endpoint, manager) = (address(other), host.endpoint(), &mut host.manager);
        match (action >> 1) % (WAIT + 1) {
            CONNECT => {
                let id = manager.connect(Owner::of::<()>(), to, SERVICE, &endpoint, &[], now);
                host.connections.extend(id);
            }
            LOOK_UP => drop(manager.lookup(Owner::of::<()>(), to, SERVICE, &[], now)),
            CLOSE => input
                .pick(&host.connections)
                .map_or((), |id| host.close(id, now)),
            kind @ (DELIVER | FORGE) => {
                if let Some(mut mad) = input.pick(&peer.sent) {
                    while kind == FORGE && input.flag() {
                        Edit::read(&mut input).apply(&mut mad);
                    }
                    manager.receive(to, &mad, now);
                }
            }
            kind @ (ANSWER | REFUSE) => host.answer_events(kind == ANSWER, now),
            _ => now += Duration::from_millis(u64::from(input.byte()).pow(2)),
        }
        host.collect(now);
    }
    for host in &mut hosts {
        host.answer_events(true, now);
        while let Some(&id) = host.connections.first() {
            host.close(id, now);
        }
        assert_eq!(host.manager.connection_count(), 0);
    }
}

/// A connection from beginning to end, a lookup, a refusal and a forgery.
pub fn seeds() -> Vec<Vec<u8>> {
    let turn = |host: u8, answer: u8| [DELIVER << 1 | host, 0, answer << 1 | host];
    let exchange = [turn(1, ANSWER), turn(0, ANSWER), turn(1, ANSWER)].concat();
    vec![
        [&[CONNECT << 1][..], &exchange, &[CLOSE << 1, 0], &exchange].concat(),
        [&[LOOK_UP << 1][..], &exchange, &[WAIT << 1, u8::MAX]].concat(),
        [&[CONNECT << 1][..], &turn(1, REFUSE), &turn(0, ANSWER)].concat(),
        [
            &[CONNECT << 1, FORGE << 1 | 1, 0, 1, 24, 0, 1, 0][..],
            &exchange,
        ]
        .concat(),
    ]
}
