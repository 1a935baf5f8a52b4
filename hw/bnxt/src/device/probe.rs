//! A trial of a card from reset to loopback packets, for finding out where it stops.

use std::fmt;
use std::time::Duration;

use bnxt_dma::{DmaBuf, PAGE_SIZE};
use bnxt_vfio::PciFunction;

use super::{Device, Info, Limits};
use crate::datagram::open_queues;
use crate::firmware::Held;
use crate::port::Phy;
use crate::qp::Outcome;
use crate::queues::{Operation, Remote, Request, Sge};
use crate::{
    Clock, CommandLog, Config, DatagramPort, Error, Event, Link, MrSpec, PdId, QpKind,
    ReceiveSettings, RemoteAccess, Route, SendSettings,
};

/// Link training takes several seconds.
const LINK_TIMEOUT: Duration = Duration::from_secs(10);
const PACKET_TIMEOUT: Duration = Duration::from_secs(2);
const PAYLOAD: &[u8; 24] = b"bnxt-pmd loopback probe.";
const QKEY: u32 = 0x1234;
const REMEDY: &str = "Check that the link is up and look for IOMMU faults in `dmesg`; then report it with this probe's file";

/// What a trial found. `Display` prints all of it.
#[derive(Debug)]
pub struct Probe {
    /// The stages that were begun, in order. All succeeded, but for the last if there is an `error`.
    pub stages: Vec<&'static str>,
    /// What ended the trial early.
    pub error: Option<Error>,
    /// What the card is and can do, if it came up.
    pub card: Option<(Info, Limits)>,
    /// The link, which may be down without failing the trial.
    pub link: Link,
    /// The card's counters at the end.
    pub counters: Vec<(&'static str, u64)>,
    /// Every command, with its reply.
    pub command_log: CommandLog,
}

impl Probe {
    /// Opens the card, sends a datagram and an RDMA write to itself, and closes it.
    pub fn run(function: Box<dyn PciFunction>, config: Config, clock: Box<dyn Clock>) -> Self {
        let command_log = config.command_log.clone();
        let mut probe = Self {
            stages: Vec::new(),
            error: None,
            card: None,
            link: Link::default(),
            counters: Vec::new(),
            command_log,
        };
        let mut device = match Device::open(function, config, clock) {
            Ok(device) => device,
            Err(error) => {
                probe.stages = probe.command_log.steps();
                // Unwinding is no progress.
                probe
                    .stages
                    .pop_if(|stage| *stage == crate::firmware::CLOSING);
                probe.error = Some(error);
                return probe;
            }
        };
        probe.stages = probe.command_log.steps();
        probe.card = Some((device.info.clone(), device.limits));
        let tried = probe.try_traffic(&mut device);
        probe.link = device.link;
        probe.counters = device.counters().unwrap_or_default();
        if tried.is_ok() {
            probe.stages.push(crate::firmware::CLOSING);
        }
        probe.error = tried.and(device.close()).err();
        probe
    }

    fn try_traffic(&mut self, device: &mut Device) -> Result<(), Error> {
        self.stages
            .push(device.firmware.begin("waiting for the link"));
        device.wait_for(LINK_TIMEOUT, |device| device.link.up.then_some(()))?;
        let pd = device.alloc_pd()?;
        let own = device.gids[0];
        let route = Route::new(own, own.address, device.info.mac);

        self.stages.push(DATAGRAM);
        match loop_datagram(device, pd, &route) {
            // The card may leave this to the wire. A port that is ours alone can stand in for that.
            Err(lost @ Error::Unsupported { .. }) if device.firmware.holds(Held::Link) => {
                device.firmware.note(lost.to_string());
                self.stages.pop();
                self.stages.push(device.firmware.begin(LOOPED_DATAGRAM));
                Phy::loop_back(&mut device.firmware)?;
                // Its link may go down, and come up again by itself.
                device.wait_for(PACKET_TIMEOUT, |_| None::<()>)?;
                device.wait_for(LINK_TIMEOUT, |device| device.link.up.then_some(()))?;
                loop_datagram(device, pd, &route)?;
            }
            result => result?,
        }
        self.stages.push(WRITE);
        loop_write(device, pd, &route)
    }
}

const DATAGRAM: &str = "sending a datagram to itself";
const LOOPED_DATAGRAM: &str = "sending a datagram to itself through a looped PHY";
const WRITE: &str = "writing to its own memory over RC";

fn lost(step: &'static str, problem: impl Into<String>) -> Error {
    Error::Unsupported {
        step,
        problem: problem.into(),
        remedy: REMEDY,
    }
}

fn loop_datagram(device: &mut Device, pd: PdId, route: &Route) -> Result<(), Error> {
    let mut port = DatagramPort::open(
        device,
        pd,
        QpKind::Datagram { qkey: QKEY },
        1,
        PAYLOAD.len(),
    )?;
    let ah = device.create_ah(pd, route)?;
    device.firmware.begin(DATAGRAM);
    port.send(ah, port.qpn().0, QKEY, PAYLOAD);
    match device.wait_for(PACKET_TIMEOUT, |_| {
        port.receive().map(|datagram| datagram.payload == PAYLOAD)
    })? {
        Some(true) => port.close(device),
        Some(false) => Err(lost(DATAGRAM, "it came back changed")),
        None => Err(lost(
            DATAGRAM,
            match port.failure() {
                Some(failure) => format!("its QP failed: {failure}"),
                None => format!("it did not come back within {PACKET_TIMEOUT:?}"),
            },
        )),
    }
}

/// Closing the device destroys what this creates.
fn loop_write(device: &mut Device, pd: PdId, route: &Route) -> Result<(), Error> {
    const TARGET_AT: usize = PAGE_SIZE / 2;
    let access = RemoteAccess {
        write: true,
        ..RemoteAccess::default()
    };
    let memory = device.dma().alloc(PAGE_SIZE, "a loopback packet")?;
    memory.copy_in(0, PAYLOAD);
    let key = device.register_mr(&whole(&memory, pd, access))?.0;

    let (mut qp, mut cq) = open_queues(device, pd, QpKind::Connected { access }, 1)?;
    let receive = ReceiveSettings {
        route: *route,
        peer_qpn: qp.qpn().0,
        psn: 0,
        mtu: device.info.path_mtu,
        read_depth: 1,
        rnr_timer: 12,
    };
    let send = SendSettings {
        psn: 0,
        ack_timeout: 14,
        retries: 7,
        rnr_retries: 0,
        read_depth: 1,
    };
    qp.apply(device.connect_qp(qp.qpn(), &receive, &send)?);

    device.firmware.begin(WRITE);
    let address = memory.iova() + TARGET_AT as u64;
    let request = Request {
        flags: Request::SIGNAL,
        ..Request::new(Operation::Write(Remote { address, key }))
    };
    let data = Sge {
        address: memory.iova(),
        len: PAYLOAD.len() as u32,
        key,
    };
    qp.sq.post(&request, 0, data, None);
    qp.sq.ring(&mut device.shared_doorbell_page().writer());
    let succeeded = device.wait_for(PACKET_TIMEOUT, |_| match cq.next_outcome(&mut qp) {
        Some(outcome) => Some(matches!(outcome, Outcome::Sent(..))),
        None => qp.state().has_failed().then_some(false),
    })?;
    let problem = match succeeded {
        Some(true) if memory.read::<[u8; 24]>(TARGET_AT) == *PAYLOAD => return Ok(()),
        Some(true) => "it completed, but the data is not there".into(),
        Some(false) => format!("it ended with {:?}: {}", qp.evidence().status, qp.report()),
        None => format!("it did not complete within {PACKET_TIMEOUT:?}"),
    };
    Err(lost(WRITE, problem))
}

fn whole(memory: &DmaBuf, pd: PdId, access: RemoteAccess) -> MrSpec {
    MrSpec {
        pd,
        iova: memory.iova(),
        len: memory.len() as u64,
        address: memory.iova(),
        access,
    }
}

impl Device {
    /// Looks until there is something to see or the time is up, and puts events in the command log.
    fn wait_for<T>(
        &mut self,
        timeout: Duration,
        mut look: impl FnMut(&Self) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let deadline = self.firmware.now() + timeout;
        loop {
            let late = self.firmware.now() >= deadline;
            match self.poll_event() {
                None | Some(Event::Link(_)) => {}
                Some(Event::Failed(failure)) => {
                    return Err(Error::Failed {
                        step: self.firmware.step,
                        failure,
                    });
                }
                Some(Event::QpFailed { qpn, fault }) => {
                    self.firmware.note(format!("QP {} failed: {fault}", qpn.0))
                }
                Some(event) => self.firmware.note(format!("{event:?}")),
            }
            match look(self) {
                None if !late => self.firmware.relax(),
                found => return Ok(found),
            }
        }
    }
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, stage) in self.stages.iter().enumerate() {
            let failed = self.error.is_some() && index + 1 == self.stages.len();
            writeln!(f, "{:6} {stage}", if failed { "FAILED" } else { "ok" })?;
        }
        if let Some(error) = &self.error {
            writeln!(f, "\n{error}")?;
        }
        if let Some((info, limits)) = &self.card {
            writeln!(f, "\n{info:?}\n{limits:?}\n{:?}\n", self.link)?;
        }
        for (name, count) in &self.counters {
            writeln!(f, "{name} {count}")?;
        }
        write!(f, "\n{}", self.command_log)
    }
}
