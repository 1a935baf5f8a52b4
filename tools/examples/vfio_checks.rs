//! What only a real kernel can show: pinning, and MSI-X. The lab's suite `vfio` runs it.
//!
//! Usage: `vfio_checks memory CARD CARD` or `vfio_checks interrupt CARD`.

use std::fs;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bnxt_driver::{Config, DatagramPort, Device, Event, QpKind, Route, SystemClock};
use bnxt_vfio::VfioFunction;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use pmd::verbs::{Access, Completion, QpOptions, QueuePair, Remote, Request};
use pmd::{Core, Nic, Packet};

const MIB: usize = 1 << 20;
const HEAP: usize = 512 * MIB;
const CHUNK: usize = 8 * MIB;
const PATIENCE: Duration = Duration::from_secs(120);
/// The MSI-X vector of the NQ that CQs without a channel notify.
const NQ_VECTOR: usize = 1;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["memory", server, client] => serve_memory(server, client),
        ["interrupt", card] => raise_interrupts(card),
        _ => bail!("usage: vfio_checks memory CARD CARD | interrupt CARD"),
    }
}

struct Host {
    core: Core,
    qp: QueuePair,
    _nic: Nic,
}

impl Host {
    fn open(card: &str, ip: &str) -> Result<Self> {
        let builder = Nic::builder(card, ip.parse()?).mtu(9000);
        let nic = builder.queue_pairs(16).buffers(64).open()?;
        let mut core = nic.ports()?.remove(0).start()?;
        let options = QpOptions::reliable().remote_access(Access::READ);
        Ok(Self {
            qp: core.create_qp(options.ack_timeout(20))?,
            core,
            _nic: nic,
        })
    }

    fn next(&mut self) -> Result<Completion> {
        let (start, mut next) = (Instant::now(), None);
        loop {
            (self.core).poll_with(|completion| _ = next.get_or_insert(completion))?;
            if let Some(completion) = next {
                return Ok(completion);
            }
            ensure!(start.elapsed() < PATIENCE, "nothing completed");
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    fn fetch(&mut self, remote: Remote, buffer: Option<Packet>) -> Result<Packet> {
        let (request, buffer) = (Request::read(remote), buffer.context("no buffer is free")?);
        (self.core.sends(self.qp)?.post(request.signalled(), buffer)).map_err(pmd::Error::from)?;
        match self.next()? {
            Completion::Done {
                packet: Some(packet),
                ..
            } => Ok(packet),
            other => bail!("the read ended in {other:?}"),
        }
    }
}

fn locked_mib() -> Result<usize> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmLck:"));
    let kib: usize = line
        .context("no VmLck")?
        .trim_end_matches("kB")
        .trim()
        .parse()?;
    Ok(kib / 1024)
}

/// Stamps each page with its number, so that no page can pass for another.
fn stamp(memory: &mut [u8]) {
    for (number, page) in (1u64..).zip(memory.chunks_mut(4096)) {
        page[..8].copy_from_slice(&number.to_le_bytes());
    }
}

fn serve_memory(server: &str, client: &str) -> Result<()> {
    let mut server = Host::open(server, "192.0.2.1/24")?;
    let mut client = Host::open(client, "192.0.2.2/24")?;
    (client.core).connect_qp(client.qp, server.core.endpoint(server.qp)?)?;
    (server.core).connect_qp(server.qp, client.core.endpoint(client.qp)?)?;
    for host in [&mut server, &mut client] {
        ensure!(matches!(host.next()?, Completion::Connected { .. }));
    }
    let pool = client.core.register_pool(vec![0; CHUNK], CHUNK)?;
    let mut expected = vec![0xa5; CHUNK];
    let mut heap = vec![0xa5; HEAP];
    stamp(&mut heap);

    let before = locked_mib()?;
    let region = server.core.register_owned(heap, Access::READ)?;
    let during = locked_mib()?;
    for offset in (0..HEAP).step_by(CHUNK) {
        let read = client.fetch(region.remote().offset(offset as u64), pool.alloc(CHUNK))?;
        region.read(offset, &mut expected)?;
        ensure!(*read == *expected, "the bytes from {offset} on differ");
    }
    drop(region.into_inner());
    let after = locked_mib()?;
    println!("VmLck: {before} MiB, {during} MiB while registered, {after} MiB afterwards");
    ensure!(during >= before + HEAP / MIB && after <= before);

    // Constants lie in a read-only mapping of this program's file, which pins only for reading.
    let text: &'static [u8] = b"served from a read-only file";
    let region = server.core.register_shared(Arc::new(text), Access::READ)?;
    ensure!(*client.fetch(region.remote(), pool.alloc(text.len()))? == *text);
    // SAFETY: the kernel refuses to pin it for writing, so nothing is registered.
    #[allow(unsafe_code)]
    let refused = unsafe { (server.core).register_raw(text.as_ptr().cast_mut(), 1, Access::NONE) };
    let error = refused
        .err()
        .context("read-only memory was pinned for writing")?;
    ensure!(error.to_string().contains("is not writable"), "{error}");
    println!("{error}");
    Ok(())
}

/// How often the kernel has seen `card` raise [`NQ_VECTOR`].
fn interrupt_count(card: &str) -> Result<u64> {
    let table = fs::read_to_string("/proc/interrupts")?;
    let name = format!("vfio-msix[{NQ_VECTOR}]({card})");
    let line = table.lines().find(|line| line.ends_with(&name));
    let counts = line.context(name)?.split_whitespace().skip(1);
    Ok(counts.map_while(|count| count.parse::<u64>().ok()).sum())
}

fn raise_interrupts(card: &str) -> Result<()> {
    const ROUNDS: u64 = 10;
    const QKEY: u32 = 1;
    let function = Box::new(VfioFunction::open(card.parse()?)?);
    let mut device = Device::open(function, Config::default(), Box::new(SystemClock))?;
    let (pd, gid) = (device.alloc_pd()?, device.add_gid([192, 0, 2, 1].into())?);
    let ah = device.create_ah(pd, &Route::new(gid, gid.address(), device.info().mac))?;
    let mut port = DatagramPort::open(&mut device, pd, QpKind::Datagram { qkey: QKEY }, 16, 64)?;
    let interrupt = device.interrupts().remove(NQ_VECTOR);
    for round in 0..ROUNDS {
        while !port.arm() {
            port.receive();
        }
        ensure!(port.send(ah, port.qpn().0, QKEY, b"wake up"));
        let mut watched = [PollFd::new(interrupt.as_fd(), PollFlags::POLLIN)];
        let ready = poll(&mut watched, PollTimeout::try_from(PATIENCE)?)?;
        ensure!(
            ready == 1 && interrupt.clear(),
            "no interrupt in round {round}"
        );
        let mut events = std::iter::from_fn(|| device.poll_event());
        ensure!(events.any(|event| matches!(event, Event::CqNotified(_))));
    }
    let count = interrupt_count(card)?;
    println!("{ROUNDS} armings raised {count} interrupts");
    ensure!(count == ROUNDS);
    port.close(&mut device)?;
    Ok(device.close()?)
}
