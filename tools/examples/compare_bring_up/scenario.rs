//! What our driver does for the comparison: all that it can with the settings of the lab's tools,
//! and what the library asks of it.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bnxt_diag::Counter;
use bnxt_driver::qp::{Cq, NoBuffer, Qp, QpConfig, ReceiveConfig, Srq};
use bnxt_driver::{
    Clock, Config, DatagramPort, Device, MrSpec, PdId, QpKind, ReceiveSettings, RemoteAccess,
    Route, SendSettings,
};
use bnxt_rig::Net;
use bnxt_sim::Card;
use pmd::verbs::QpOptions;
use pmd::{Batch, Ipoib, Mode};

use crate::log::Command;

const MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
const PEER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
/// The addresses of the lab's two hosts.
const UNDERLAY: [&str; 2] = ["192.0.2.1/24", "192.0.2.2/24"];
/// The Ethernet MTUs that Linux is given there.
const MTUS: [u16; 2] = [1500, 9000];
const DISCARD_PORT: u16 = 9;
/// Virtual time, for discovery and a connection.
const DELIVERY_LIMIT: Duration = Duration::from_secs(5);
const ALL_NODES: [u8; 6] = [0x33, 0x33, 0, 0, 0, 1];
const QKEY: u32 = 0x1111_1111;
const DEPTH: u32 = 500;
const REGION_SIZE: usize = 4096;
const TICK: Duration = Duration::from_millis(1);

/// Our commands.
pub struct Phases {
    /// From reset until a plain device is open.
    pub start: Vec<Command>,
    /// Everything in between, a whole life with a priority, and those under the library.
    pub work: Vec<Command>,
    /// Closing the plain device.
    pub stop: Vec<Command>,
}

struct Stepper(Card, Instant);

impl Clock for Stepper {
    fn now(&self) -> Instant {
        self.1
    }

    fn relax(&mut self) {
        self.1 += TICK;
        self.0.step(self.1);
    }
}

pub fn run(chip: &str, function: &str) -> Result<Phases> {
    let mac = MAC.map(|byte| format!("{byte:02x}")).join(":");
    let card = Card::new(&format!("chip={chip},function={function},mac={mac}").parse()?)?;
    let open = |config| {
        Device::open(
            card.function(),
            config,
            Box::new(Stepper(card.clone(), Instant::now())),
        )
    };
    let commands = || take_commands(&card);

    let mut device = open(Config::default())?;
    let start = commands()?;
    use_everything(&mut device)?;
    let mut work = commands()?;
    device.close()?;
    let stop = commands()?;

    // The rest is a PF's alone, or the same on both.
    if function == "pf" {
        open(Config {
            priority: Some(3),
            dscp: Some(26),
            pfc: true,
            ..Config::default()
        })?
        .close()?;
        work.extend(commands()?);
        for mtu in MTUS {
            work.extend(run_library(chip, mtu)?);
        }
    }
    ensure!(
        card.violations().is_empty(),
        "our driver broke rules: {:#?}",
        card.violations()
    );
    Ok(Phases { start, work, stop })
}

fn take_commands(card: &Card) -> Result<Vec<Command>> {
    Ok(serde_json::from_value(serde_json::to_value(
        card.take_command_log(),
    )?)?)
}

/// The whole life of a `Nic` that sends a packet over an IPoIB connection, and connects a verbs QP
/// with the default options. Connected mode makes the QPs of datagram mode too.
fn run_library(chip: &str, mtu: u16) -> Result<Vec<Command>> {
    let mut net = Net::new(chip);
    for (host, peer) in [(0, 1), (1, 0)] {
        let link = Ipoib::new(bnxt_rig::ipoib(host))
            .mode(Mode::Connected)
            .peer(UNDERLAY[peer].parse::<pmd::Cidr>()?.addr());
        let builder = net.builder_at(host, UNDERLAY[host].parse()?, "");
        net.start(host, builder.mtu(mtu).ipoib(link));
    }
    let card = net[0].card.clone();

    let to = SocketAddr::new(bnxt_rig::ipoib(1).addr(), DISCARD_PORT);
    let (mut outgoing, mut incoming) = (Batch::new(), Batch::new());
    let arrived = net.run_until(DELIVERY_LIMIT, |net| {
        if let Ok(packet) = net[0].core().alloc_udp(DISCARD_PORT, to, b"hello") {
            drop(outgoing.push(packet));
        }
        net[0].core().send(&mut outgoing);
        net[1].core().recv(&mut incoming) > 0
    });
    ensure!(arrived, "no IPoIB packet arrived at MTU {mtu}");
    let opened = net[0].hub.stats().total.counter(Counter::ConnectionsOpened);
    ensure!(opened > 0, "IPoIB made no connection at MTU {mtu}");
    drop((outgoing, incoming));

    net.connect([0, 1].map(|host| (host, QpOptions::reliable())));
    net.try_stop(0)?;
    take_commands(&card)
}

fn use_everything(device: &mut Device) -> Result<()> {
    device.set_multicast(&[ALL_NODES])?;
    let gid = device.add_gid("192.0.2.1".parse()?)?;
    let route = Route::new(gid, "192.0.2.2".parse()?, PEER_MAC);
    for kind in [QpKind::Gsi, QpKind::Datagram { qkey: QKEY }] {
        let pd = device.alloc_pd()?;
        DatagramPort::open(device, pd, kind, DEPTH, 256)?.close(device)?;
    }
    let pd = device.alloc_pd()?;
    let ah = device.create_ah(pd, &route)?;
    device.destroy_ah(ah)?;

    let memory = device.dma().alloc(REGION_SIZE, "a region")?;
    let access = RemoteAccess {
        read: true,
        write: true,
        atomic: false,
    };
    let key = device.register_mr(&MrSpec {
        pd,
        iova: memory.iova(),
        len: REGION_SIZE as u64,
        address: REGION_SIZE as u64,
        access,
    })?;
    device.deregister_mr(key)?;
    connect(device, pd, route, access)?;
    device.counters()?;
    Ok(())
}

/// Takes two RC QPs through all their states: one with a receive queue, and one with an SRQ.
fn connect(device: &mut Device, pd: PdId, route: Route, access: RemoteAccess) -> Result<()> {
    let page = device.alloc_doorbell_page();
    let cq = Cq::new(device, &page, None, 2 * DEPTH)?;
    let srq = Srq::<NoBuffer>::new(device, pd, &page, 1, DEPTH)?;
    let own = ReceiveConfig::Own {
        depth: DEPTH,
        sges: 1,
    };
    let shared = ReceiveConfig::Shared {
        id: srq.id(),
        handle: srq.handle(),
    };
    for receives in [own, shared] {
        let config = QpConfig {
            kind: QpKind::Connected { access },
            pd,
            page: &page,
            handle: 1,
            send_cq: cq.id(),
            receive_cq: cq.id(),
            send_depth: DEPTH,
            send_sges: 1,
            inline: 0,
            receives,
            reserved_lkey: true,
        };
        let qp = Qp::<NoBuffer>::open(device, &config)?;
        let receive = ReceiveSettings {
            route,
            peer_qpn: 2,
            psn: 0,
            mtu: 1024,
            read_depth: 1,
            rnr_timer: 12,
        };
        let send = SendSettings {
            psn: 0,
            ack_timeout: 14,
            retries: 7,
            rnr_retries: 7,
            read_depth: 1,
        };
        device.connect_qp(qp.qpn(), &receive, &send)?;
        device.stop_qp(qp.qpn())?;
        qp.destroy(device)?;
    }
    srq.destroy(device)?;
    Ok(cq.destroy(device)?)
}
