//! Two whole hosts that use every kind of traffic, and put up with any error.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use bnxt_rig::{CHIPS, Net, ipoib, underlay};
use pmd::verbs::{Access, Completion, Endpoint, QpOptions, QueuePair, Region, Remote, Request};
use pmd::{Cidr, Core, Ipoib, Mode, Result};

use crate::input::Input;

const PORT: u16 = 7;
const DEPTH: u32 = 16;
/// Several packets.
const LONG: usize = 3000;
const PATH_MTU: u16 = 1024;
const WORD: usize = size_of::<u64>();
/// Enough for a phase in which nothing is lost.
const STEPS: usize = 24;
/// Longer than every wait for firmware.
const PATIENCE: Duration = Duration::from_secs(120);

fn ipv6(host: usize) -> IpAddr {
    Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host as u16 + 1).into()
}

/// On the chip and in the IPoIB mode that `input` chooses.
pub fn start(input: &mut Input) -> Net {
    let choice = usize::from(input.byte());
    let mut net = Net::new(CHIPS[choice % CHIPS.len()]);
    let mode = [Mode::Datagram, Mode::Connected][choice / CHIPS.len() % 2];
    for host in 0..2 {
        let link = Ipoib::new(ipoib(host))
            .address(Cidr::new(ipv6(host), 64).unwrap())
            .peer(underlay(1 - host))
            .mode(mode)
            .max_connections(4);
        let builder = net.builder(host).queue_pairs(16).work_requests(8 * DEPTH);
        net.start(host, builder.buffers(128).large_buffers(16).ipoib(link));
    }
    net
}

/// One host's end of a connection.
struct End {
    qp: QueuePair,
    endpoint: Endpoint,
    region: Region,
    /// The ids of the work requests that have not ended.
    outstanding: BTreeSet<u64>,
    is_closed: bool,
}

impl End {
    fn new(core: &mut Core) -> Result<Self> {
        let access = Access::READ | Access::WRITE | Access::ATOMIC;
        let region = core.register(LONG, access)?;
        let options = QpOptions::reliable().send_depth(DEPTH).receive_depth(DEPTH);
        let qp = core.create_qp(options.mtu(PATH_MTU).remote_access(access))?;
        Ok(Self {
            qp,
            endpoint: core.endpoint(qp)?,
            region,
            outstanding: BTreeSet::new(),
            is_closed: false,
        })
    }

    fn post(&mut self, core: &mut Core, target: Remote) -> Option<()> {
        let requests = [
            (Request::send(), WORD),
            (Request::send().immediate(1), LONG),
            (Request::write(target).immediate(2), LONG),
            (Request::read(target), LONG),
            (Request::fetch_add(target, 3), WORD),
            (Request::compare_swap(target, 3, 4), WORD),
        ];
        for (id, (request, len)) in (0..).step_by(2).zip(requests) {
            let (buffer, mut data) = (core.alloc(LONG)?, core.alloc(len)?);
            data.resize(len).unwrap();
            core.receives(self.qp).ok()?.post(id, buffer).ok()?;
            self.outstanding.insert(id);
            let request = request.id(id + 1).signalled();
            core.sends(self.qp).ok()?.post(request, data).ok()?;
            self.outstanding.insert(id + 1);
        }
        Some(())
    }

    fn note(&mut self, completion: Completion) {
        match completion {
            Completion::Done { id, .. }
            | Completion::Received { id, .. }
            | Completion::Failed { id, .. } => {
                assert!(self.outstanding.remove(&id), "request {id} ended twice");
            }
            Completion::Closed { .. } => {
                assert!(self.outstanding.is_empty(), "lost {:?}", self.outstanding);
                assert!(!std::mem::replace(&mut self.is_closed, true));
            }
            _ => {}
        }
    }
}

fn poll(net: &mut Net, ends: &mut [Option<End>; 2]) {
    for (host, end) in ends.iter_mut().enumerate() {
        for core in &mut net[host].cores {
            // A lost device shows in the completions.
            let _ =
                core.poll_with(|completion| end.as_mut().map_or((), |end| end.note(completion)));
            while core.recv_udp().is_some() {}
        }
    }
}

/// Connects, talks and closes, with a call of `meddle` before each step of the talk.
///
/// Whatever goes wrong, each work request must end once, and each queue pair must close.
pub fn exercise(net: &mut Net, mut meddle: impl FnMut(&mut Net)) {
    let mut ends = [0, 1].map(|host| End::new(net[host].cores.first_mut()?).ok());
    let peers = [1, 0].map(|peer: usize| {
        let end = ends[peer].as_ref()?;
        Some((end.endpoint, end.region.remote()))
    });
    for is_connecting in [true, false] {
        for host in 0..2 {
            let (Some(end), Some((peer, target))) = (&mut ends[host], peers[host]) else {
                continue;
            };
            let core = net[host].core();
            for address in [ipoib(1 - host).addr(), ipv6(1 - host)] {
                let _ = core.send_udp(PORT, SocketAddr::new(address, PORT), b"hello");
            }
            match is_connecting {
                true => drop(core.connect_qp(end.qp, peer)),
                false => drop(end.post(core, target)),
            }
        }
        for _ in 0..STEPS {
            meddle(net);
            net.step();
            poll(net, &mut ends);
        }
    }
    for (host, end) in ends.iter().enumerate() {
        if let Some(end) = end {
            let _ = net[host].core().close_qp(end.qp);
        }
    }
    let has_closed = net.run_until(PATIENCE, |net| {
        poll(net, &mut ends);
        ends.iter().flatten().all(|end| end.is_closed)
    });
    assert!(has_closed, "a queue pair did not close");
}

#[cfg(test)]
mod tests {
    use bnxt_diag::Counter;

    use super::*;

    #[test]
    fn with_no_meddling_everything_arrives() {
        const MESSAGES: u64 = 3;
        const DATAGRAMS: u64 = 4;
        for choice in 0..4 {
            let mut net = start(&mut Input(&[choice]));
            exercise(&mut net, |_| ());
            for host in 0..2 {
                let total = net[host].hub.stats().total;
                assert_eq!(total.counter(Counter::RxPackets), MESSAGES + DATAGRAMS);
            }
        }
    }
}
