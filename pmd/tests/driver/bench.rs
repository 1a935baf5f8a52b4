//! Cards on virtual time, and an RC endpoint made of bare rings.

use std::net::IpAddr;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bnxt_driver::queues::{
    Completion, CompletionRing, DoorbellWriter, Operation, ReceiveRing, Request, SendRing,
    SendShape, Sge,
};
use bnxt_driver::{
    Arm, Arming, Chip, Clock, CompletionChannel, Config, CqId, Device, Error, Event, Gid, PdId,
    QpKind, QpSpec, Qpn, Receive, ReceiveSettings, RemoteAccess, Route, SendSettings,
};
use bnxt_hsi::wqe::flags::SIGNAL;
use bnxt_sim::{Card, LoggedCommand};

const FIRST_MAC: &str = "mac=02:00:00:00:00:01";
const BUSY_TICK: Duration = Duration::from_micros(10);
const IDLE_TICK: Duration = Duration::from_millis(2);
/// In virtual time.
const PATIENCE: Duration = Duration::from_secs(20);

pub const ALL_ACCESS: RemoteAccess = RemoteAccess {
    read: true,
    write: true,
    atomic: true,
};

/// Two cards on one wire. Dropping it checks that neither saw a violation.
pub struct Bench {
    pub cards: [Card; 2],
    pub chip: Chip,
    time: Time,
}

#[derive(Clone)]
struct Time {
    cards: [Card; 2],
    now: Arc<Mutex<Instant>>,
}

impl Clock for Time {
    fn now(&self) -> Instant {
        *self.now.lock().unwrap()
    }

    fn relax(&mut self) {
        let mut now = self.now.lock().unwrap();
        let busy = self.cards[0].step(*now) | self.cards[1].step(*now);
        *now += if busy { BUSY_TICK } else { IDLE_TICK };
    }
}

pub fn on_both_chips(test: impl Fn(&mut Bench)) {
    on_both_chips_with(FIRST_MAC, test);
}

/// The first card has these `sim:` options.
pub fn on_both_chips_with(options: &str, test: impl Fn(&mut Bench)) {
    for chip in [Chip::P5, Chip::P7] {
        eprintln!("on {chip:?}");
        test(&mut Bench::with(chip, options));
    }
}

impl Bench {
    pub fn new(chip: Chip) -> Self {
        Self::with(chip, FIRST_MAC)
    }

    fn with(chip: Chip, options: &str) -> Self {
        static WIRES: AtomicU32 = AtomicU32::new(0);
        let wire = WIRES.fetch_add(1, Ordering::Relaxed);
        let cards = [options, "mac=02:00:00:00:00:02"].map(|options| {
            let options = format!("chip={chip:?},wire=driver-{wire},{options}");
            Card::new(&options.parse().unwrap()).unwrap()
        });
        let time = Time {
            cards: cards.clone(),
            now: Arc::new(Mutex::new(Instant::now())),
        };
        Self { cards, chip, time }
    }

    pub fn clock(&self) -> Box<dyn Clock> {
        Box::new(self.time.clone())
    }

    pub fn now(&self) -> Instant {
        self.time.now()
    }

    pub fn try_open(&self, card: usize, config: Config) -> Result<Device, Error> {
        Device::open(self.cards[card].function(), config, self.clock())
    }

    /// With its link up.
    pub fn open_with(&mut self, card: usize, config: Config) -> Device {
        let mut device = self
            .try_open(card, config)
            .unwrap_or_else(|error| panic!("{error}"));
        self.until(|| {
            device.poll_event();
            device.link().up.then_some(())
        });
        device
    }

    pub fn open(&mut self, card: usize) -> Device {
        self.open_with(card, Config::default())
    }

    #[track_caller]
    pub fn until<T>(&mut self, mut look: impl FnMut() -> Option<T>) -> T {
        let deadline = self.now() + PATIENCE;
        loop {
            if let Some(found) = look() {
                return found;
            }
            assert!(self.now() < deadline, "it did not happen");
            self.time.relax();
        }
    }

    pub fn run_for(&mut self, duration: Duration) {
        let end = self.now() + duration;
        while self.now() < end {
            self.time.relax();
        }
    }

    #[track_caller]
    pub fn next_event(&mut self, device: &mut Device) -> Event {
        self.until(|| device.poll_event())
    }

    /// The first card's commands of that name.
    pub fn commands(&self, name: &str) -> Vec<LoggedCommand> {
        let mut log = self.cards[0].command_log();
        log.retain(|command| command.name == name);
        log
    }

    /// A field of each of them.
    pub fn values(&self, name: &str, field: &str) -> Vec<u64> {
        self.commands(name)
            .iter()
            .map(|command| command.number(field).unwrap())
            .collect()
    }

    /// Both cards, each with an IPv4 address.
    pub fn hosts(&mut self) -> [Host; 2] {
        [0, 1].map(|card| Host::new(self.open(card), &format!("192.0.2.{}", card + 1)))
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        for card in &self.cards {
            match &card.violations()[..] {
                [] => {}
                violations if std::thread::panicking() => eprintln!("{violations:#?}"),
                violations => panic!("{violations:#?}"),
            }
        }
    }
}

pub struct Host {
    pub device: Device,
    pub pd: PdId,
    pub gid: Gid,
    /// What its endpoints' CQs notify.
    pub channel: Option<CompletionChannel>,
}

impl Host {
    pub fn new(mut device: Device, address: &str) -> Self {
        let gid = device.add_gid(address.parse::<IpAddr>().unwrap()).unwrap();
        Self {
            pd: device.alloc_pd().unwrap(),
            gid,
            channel: None,
            device,
        }
    }

    pub fn route_to(&self, peer: &Self) -> Route {
        Route::new(self.gid, peer.gid.address(), peer.device.info().mac)
    }
}

/// An RC QP with its own CQ.
pub struct Endpoint {
    pub qpn: Qpn,
    pub cq: CqId,
    pub spec: QpSpec,
    pub completions: CompletionRing,
    pub sends: SendRing,
    pub receives: ReceiveRing,
    pub writer: DoorbellWriter,
}

pub const SEND_SETTINGS: SendSettings = SendSettings {
    psn: 7,
    ack_timeout: 12,
    retries: 3,
    rnr_retries: 7,
    read_depth: 4,
};

pub fn receive_settings(route: Route, peer: Qpn) -> ReceiveSettings {
    ReceiveSettings {
        route,
        peer_qpn: peer.0,
        psn: SEND_SETTINGS.psn,
        mtu: 1024,
        read_depth: 4,
        rnr_timer: 12,
    }
}

impl Endpoint {
    pub fn new(host: &mut Host, access: RemoteAccess, depth: u32, cq_capacity: u32) -> Self {
        let device = &mut host.device;
        let (dma, format) = (device.dma().clone(), device.format());
        let page = device.alloc_doorbell_page();
        let mut completions = CompletionRing::new(&dma, cq_capacity).unwrap();
        let mut sends = SendRing::new(
            &dma,
            format,
            SendShape {
                depth,
                sges: 1,
                inline: 0,
                reliable: true,
            },
        )
        .unwrap();
        let mut receives = ReceiveRing::new(&dma, format.wqe_mode, depth, 1).unwrap();
        let cq = device
            .create_cq_on(host.channel.as_ref(), (&completions).into(), page.index())
            .unwrap();
        let spec = QpSpec {
            kind: QpKind::Connected { access },
            pd: host.pd,
            doorbell_page: page.index(),
            handle: 0x1234,
            send_cq: cq,
            receive_cq: cq,
            send: (&sends).into(),
            receive: Receive::Own((&receives).into()),
            inline: 0,
            reserved_lkey: true,
        };
        let qpn = device.create_qp(&spec).unwrap();
        device.initialize_qp(qpn).unwrap();
        completions.set_id(cq.0);
        sends.set_id(qpn.0);
        receives.set_id(qpn.0);
        Self {
            qpn,
            cq,
            spec,
            completions,
            sends,
            receives,
            writer: page.writer(),
        }
    }

    pub fn pair(
        [a, b]: &mut [Host; 2],
        access: RemoteAccess,
        depth: u32,
        cq_capacity: u32,
    ) -> [Self; 2] {
        let mut ends = [
            Self::new(a, access, depth, cq_capacity),
            Self::new(b, access, depth, cq_capacity),
        ];
        let settings = [
            receive_settings(a.route_to(b), ends[1].qpn),
            receive_settings(b.route_to(a), ends[0].qpn),
        ];
        for ((end, host), settings) in ends.iter_mut().zip([a, b]).zip(settings) {
            host.device
                .connect_qp(end.qpn, &settings, &SEND_SETTINGS)
                .unwrap();
            end.sends.connect(SEND_SETTINGS.psn, settings.mtu.into());
        }
        ends
    }

    pub fn arm(&mut self, arming: &mut Arming, arm: Arm) {
        arming.arm(&self.completions, arm, &mut self.writer);
    }

    pub fn post(&mut self, operation: Operation, data: Sge) {
        self.sends.post(
            &Request {
                flags: SIGNAL,
                ..Request::new(operation)
            },
            data,
        );
        self.sends.ring(&mut self.writer);
    }

    /// Does one request, and returns the status of its completion.
    #[track_caller]
    pub fn perform(&mut self, bench: &mut Bench, operation: Operation, data: Sge) -> u8 {
        self.post(operation, data);
        let entry = bench.until(|| self.completions.peek());
        self.completions.advance(&mut self.writer);
        self.sends.retire(1);
        match entry.parse() {
            Completion::Sent { status, .. } => status,
            other => panic!("{other:?}"),
        }
    }
}
