//! What the clients of the control thread share.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use bnxt_diag::{Counter, DropReason, Hub, Probe};
use bnxt_driver::{CompletionChannel, Device, Gid, Link, PdId};
use bnxt_ibcm::{Manager, Mtu};
use bnxt_underlay::Underlay;

use crate::condition::Condition;
use crate::event::Events;
use crate::management::Management;
use crate::paths::{Demand, Paths};
use crate::{Backend, Error, ErrorKind, Event, PathState, PathsId, Result, Settings, TURN_BUDGET};

/// The DSCP is the upper six bits of the traffic class.
const DSCP_SHIFT: u8 = 2;

/// The device, the way to each peer, and connection management.
pub struct Services {
    /// The driver.
    pub device: Device,
    /// The protection domain of QP1 and of every path, which clients may share.
    pub pd: PdId,
    /// Our underlay address.
    pub gid: Gid,
    /// The connection manager.
    pub cm: Manager,
    /// Where counters, dumps and status go.
    pub hub: Arc<Hub>,
    /// The control thread's counters.
    pub probe: Probe,
    /// The time at which this turn, or this set-up call, began.
    pub now: Instant,
    /// Repeatable in tests, and otherwise different at each start.
    pub random: fastrand::Rng,
    pub(crate) paths: Paths,
    management: Management,
    channels: Vec<CompletionChannel>,
    pub(crate) condition: Arc<Condition>,
    pub(crate) backend: Backend,
}

impl Services {
    pub(crate) fn open(
        mut device: Device,
        settings: &Settings,
        backend: &Backend,
        hub: &Arc<Hub>,
        events: &Events,
    ) -> Result<Self> {
        let now = backend.clock.now();
        let (mac, path_mtu) = (device.info().mac, device.info().path_mtu);
        let underlay = Underlay::new(settings.underlay(mac), now)
            .map_err(|error| Error::new(ErrorKind::InvalidInput, error))?;
        device.set_multicast(&underlay.multicast_macs())?;
        let gid = device.add_gid(settings.ip.addr())?;
        let pd = device.alloc_pd()?;
        let channels = (0..settings.cores).map(|_| device.create_channel());
        let channels: Vec<_> = channels.collect::<Result<_, _>>()?;
        let descriptors = channels.iter().map(|channel| channel.event_fd().clone());

        let mut random = settings
            .seed
            .map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed);
        let path_mtu = Mtu::at_most(path_mtu.into()).ok_or_else(|| {
            Error::in_setting("mtu", "no RoCE packet fits the Ethernet MTU; raise it")
        })?;
        let cm = Manager::new(bnxt_ibcm::Config {
            traffic_class: settings.dscp.unwrap_or(0) << DSCP_SHIFT,
            service_level: settings.priority.unwrap_or(0),
            max_connections: settings.queue_pairs as usize,
            ..bnxt_ibcm::Config::new(gid.address(), eui64(mac), path_mtu, random.u64(..))
        });
        Ok(Self {
            management: Management::open(&mut device, pd)?,
            paths: Paths::new(underlay, pd, gid, now),
            device,
            pd,
            gid,
            cm,
            hub: Arc::clone(hub),
            probe: hub.control_probe(),
            now,
            random,
            condition: Arc::new(Condition::new(hub, events, descriptors.collect())),
            channels,
            backend: backend.clone(),
        })
    }

    /// The way to `peer`. This never waits for the peer: ask again while it is pending.
    pub fn path(&mut self, peer: IpAddr) -> PathState {
        self.paths
            .get(peer, Demand::Wanted, &mut self.device, self.now)
    }

    /// The issuer of every [`path`](Self::path).
    pub fn paths_id(&self) -> PathsId {
        self.paths.id
    }

    /// One for each of [`Settings::cores`]. The end of the device signals them all.
    pub fn channels(&self) -> &[CompletionChannel] {
        &self.channels
    }

    /// Whether each of [`Settings::cores`] has begun to poll.
    pub fn all_cores_started(&self) -> bool {
        self.condition.all_cores_started()
    }

    /// Why the device can no longer be used.
    pub fn end(&self) -> Option<&Error> {
        self.condition.end()
    }

    /// Ends each core's current wait, or else its next, as an event or a path is there to be read.
    pub fn announce(&self) {
        self.condition.announce();
    }

    /// Ends the use of the device, and tells its users and the operator why. Flush first.
    pub fn lose_device(&self, reason: String) {
        self.condition.lose_device(reason);
    }

    pub(crate) fn begin_turn(&mut self) -> bool {
        self.now = self.backend.clock.now();
        self.hub.heartbeat();
        self.backend.step_in_background()
    }

    pub(crate) fn on_device_event(&mut self, event: bnxt_driver::Event) {
        self.management.qp.port.handle_event(&event);
        match event {
            bnxt_driver::Event::Link(link) => self.on_link(link),
            bnxt_driver::Event::Failed(failure) => {
                let step = "running the device";
                self.lose_device(bnxt_driver::Error::Failed { step, failure }.to_string());
            }
            _ => {}
        }
    }

    fn on_link(&mut self, link: Link) {
        self.probe.add(Counter::LinkChanges, 1);
        if link.up {
            tracing::info!("the Ethernet link is up at {} Mb/s", link.speed);
            self.paths.underlay.link_up(self.now);
            self.condition.events.push(Event::LinkUp);
        } else {
            tracing::warn!("the Ethernet link is down; check the cable and the switch port");
            self.condition.events.push(Event::LinkDown);
        }
        self.announce();
    }

    /// Takes in Ethernet frames and management datagrams, and runs the timers.
    pub(crate) fn receive(&mut self) -> bool {
        let mut busy = false;
        for _ in 0..TURN_BUDGET {
            let Some(frame) = self.device.receive_frame() else {
                break;
            };
            self.paths.underlay.receive(frame, self.now);
            busy = true;
        }
        while let Some((peer, error)) = self.paths.tick(&mut self.device, self.now) {
            tracing::warn!("{error}");
            self.condition
                .events
                .push(Event::PeerUnreachable(peer, error));
        }
        if self.paths.take_news() {
            self.announce();
        }
        busy |= self.management.receive(&mut self.cm, &self.probe, self.now);
        self.cm.tick(self.now);
        busy
    }

    /// Sends what this turn has produced. Fails if QP1 has.
    pub(crate) fn transmit(&mut self) -> Result<bool> {
        self.management.qp.check(&self.hub)?;
        let Self {
            management,
            cm,
            paths,
            device,
            probe,
            now,
            ..
        } = self;
        let mut busy = management.transmit(cm, probe, |peer| {
            paths.get(peer, Demand::Reply, device, *now)
        });
        while let Some(frame) = paths.underlay.poll_transmit() {
            if !device.send_frame(&frame) {
                probe.dropped(DropReason::SendQueueFull, 1);
            }
            busy = true;
        }
        Ok(busy)
    }

    /// Arms the device and QP1, and says when a turn is due even without an interrupt.
    pub(crate) fn prepare_sleep(&mut self) -> Instant {
        let Some(health_check) = self.device.prepare_sleep() else {
            return self.now;
        };
        if self.end().is_some() {
            return health_check;
        }
        // The health check comes often enough for the tables that are published and swept.
        let timers = [
            (!self.management.qp.port.arm()).then_some(self.now),
            self.cm.next_deadline(),
            self.paths.underlay.next_deadline(),
        ];
        timers
            .into_iter()
            .flatten()
            .fold(health_check, Instant::min)
    }

    pub(crate) fn close(mut self) -> Result<()> {
        // What was sent last must leave before its queue goes.
        self.backend.step_software_nic();
        let management = self.management.close(&mut self.device);
        self.device.close()?;
        management
    }
}

/// The node GUID that Linux derives from a MAC address.
pub fn eui64([a, b, c, d, e, f]: [u8; 6]) -> u64 {
    const LOCALLY_ADMINISTERED: u8 = 2;
    u64::from_be_bytes([a ^ LOCALLY_ADMINISTERED, b, c, 0xff, 0xfe, d, e, f])
}
