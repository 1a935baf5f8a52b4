//! Hosts whose owners accept and confirm everything, and a wire that a test can tamper with.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use bnxt_ibcm::mad::{Mad, MadBytes, Message};
use bnxt_ibcm::{
    CloseReason, Config, ConnectionId, Endpoint, EventKind, Manager, Mtu, Owner, QpSettings,
};

/// Two owners, which only need to differ.
pub const SERVER: Owner = Owner::of::<u8>();
pub const OTHER: Owner = Owner::of::<u16>();
pub const SERVICE: u64 = 0x1000_0000_0000_0042;
const STEP: Duration = Duration::from_millis(250);

pub fn address(host: usize) -> IpAddr {
    Ipv4Addr::new(192, 0, 2, 1 + host as u8).into()
}

pub fn config(host: usize) -> Config {
    Config::new(address(host), host as u64, Mtu::B4096, host as u64)
}

#[derive(Debug)]
pub struct Qp {
    pub qpn: u32,
    pub settings: Option<QpSettings>,
    pub established: bool,
}

pub struct Host {
    pub manager: Manager,
    /// With this off, the test reads the events.
    pub automatic: bool,
    pub qps: BTreeMap<ConnectionId, Qp>,
    /// Also tells how many queue pairs were ever made.
    pub next_qpn: u32,
    pub closed: Vec<CloseReason>,
}

impl Host {
    pub const FIRST_QPN: u32 = 2;

    pub fn new(config: Config) -> Self {
        let mut manager = Manager::new(config);
        manager.listen(SERVER, SERVICE, u64::MAX).unwrap();
        let (qps, closed) = Default::default();
        Self {
            manager,
            automatic: true,
            qps,
            next_qpn: Self::FIRST_QPN,
            closed,
        }
    }

    pub fn established(&self) -> usize {
        self.qps.values().filter(|qp| qp.established).count()
    }

    pub fn event(&mut self) -> EventKind {
        self.manager.poll_event().expect("an event").kind
    }

    fn add_qp(&mut self, id: ConnectionId, settings: Option<QpSettings>) {
        let qp = Qp {
            qpn: self.next_qpn,
            settings,
            established: false,
        };
        self.next_qpn += 1;
        assert!(
            self.qps.insert(id, qp).is_none(),
            "a second queue pair for {id:?}"
        );
    }

    fn answer_events(&mut self, now: Instant) {
        while self.automatic
            && let Some(event) = self.manager.poll_event()
        {
            // An error means that the connection's `Closed` is already waiting.
            match event.kind {
                EventKind::Request { id, qp, .. } => {
                    let _ = self
                        .manager
                        .accept(id, &Endpoint::new(self.next_qpn), &[], now);
                    self.add_qp(id, Some(qp));
                }
                EventKind::Reply {
                    id, qp: settings, ..
                } => {
                    let qp = self.qps.get_mut(&id).unwrap();
                    assert_eq!(qp.settings.replace(settings), None);
                    qp.established = self.manager.confirm(id, &[]).is_ok();
                }
                EventKind::Established { id, .. } => {
                    assert!(!std::mem::replace(
                        &mut self.qps.get_mut(&id).unwrap().established,
                        true
                    ));
                }
                EventKind::Closed { id, reason } => {
                    self.qps.remove(&id).expect("a connection ends once");
                    self.closed.push(reason);
                }
                EventKind::LookupRequest { .. } | EventKind::LookupDone { .. } => {}
            }
        }
    }
}

pub struct Network {
    pub hosts: Vec<Host>,
    pub now: Instant,
    /// How many copies of a message arrive.
    pub copies: Box<dyn FnMut(&Message) -> usize>,
    /// Sender, destination and bytes of everything sent.
    pub log: Vec<(IpAddr, IpAddr, MadBytes)>,
}

impl Network {
    pub fn new(hosts: usize) -> Self {
        Self {
            hosts: (0..hosts).map(|host| Host::new(config(host))).collect(),
            now: Instant::now(),
            copies: Box::new(|_| 1),
            log: Vec::new(),
        }
    }

    pub fn connect(&mut self, from: usize, to: usize) -> ConnectionId {
        self.connect_to(from, to, SERVICE)
    }

    pub fn connect_to(&mut self, from: usize, to: usize, service_id: u64) -> ConnectionId {
        let host = &mut self.hosts[from];
        let endpoint = Endpoint::new(host.next_qpn);
        let id = host
            .manager
            .connect(SERVER, address(to), service_id, &endpoint, &[], self.now);
        host.add_qp(id.clone().unwrap(), None);
        id.unwrap()
    }

    pub fn close(&mut self, host: usize, id: ConnectionId) {
        self.hosts[host].manager.close(id, self.now);
        self.hosts[host].qps.remove(&id);
    }

    /// Lets every host answer its events, and moves what they send into the log.
    pub fn collect(&mut self) {
        for (index, host) in self.hosts.iter_mut().enumerate() {
            host.manager.tick(self.now);
            host.answer_events(self.now);
            while let Some((to, bytes)) = host.manager.poll_transmit() {
                self.log.push((address(index), to, bytes));
            }
        }
    }

    pub fn deliver(&mut self, (from, to, bytes): (IpAddr, IpAddr, MadBytes)) {
        if let Some(host) = (0..self.hosts.len()).find(|host| address(*host) == to) {
            self.hosts[host].manager.receive(from, &bytes, self.now);
        }
    }

    /// Delivers until nobody has more to say, without time passing.
    pub fn settle(&mut self) {
        loop {
            let start = self.log.len();
            self.collect();
            if self.log.len() == start {
                return;
            }
            for index in start..self.log.len() {
                let datagram = self.log[index];
                for _ in 0..(self.copies)(&Mad::parse(&datagram.2).unwrap().message) {
                    self.deliver(datagram);
                }
            }
        }
    }

    pub fn run(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        while self.now < end {
            self.settle();
            self.now += STEP;
        }
    }

    pub fn count_sent(&self, wanted: impl Fn(&Message) -> bool) -> usize {
        self.log
            .iter()
            .filter(|(.., bytes)| wanted(&Mad::parse(bytes).unwrap().message))
            .count()
    }

    /// Hosts 0 and 1 have one connection each, and its two ends fit.
    pub fn assert_one_connection(&self) {
        let [a, b] = [0, 1].map(|host| {
            let host = &self.hosts[host];
            assert_eq!(
                (host.manager.connection_count(), host.established()),
                (1, 1)
            );
            let qp = host.qps.values().next().unwrap();
            (qp.qpn, qp.settings.unwrap())
        });
        assert_eq!((a.0, b.0), (b.1.dest_qpn, a.1.dest_qpn));
        assert_eq!(
            (a.1.send_psn, a.1.receive_psn),
            (b.1.receive_psn, b.1.send_psn)
        );
        assert_eq!(a.1.mtu, b.1.mtu);
    }

    pub fn assert_empty(&self) {
        for host in &self.hosts {
            assert_eq!((host.manager.connection_count(), host.qps.len()), (0, 0));
            assert!(!host.manager.is_disconnecting());
        }
    }
}
