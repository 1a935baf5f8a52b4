//! Two hosts exchange RC messages. In each turn a host reaps the last batch and posts the next.

use bnxt_rig::Net;
use pmd::verbs::{Access, Completion, QpOptions, QueuePair, Request, Slice};
use pmd::{Core, Packet};

use crate::{MESSAGE_LEN, MESSAGES};

const HOSTS: [usize; 2] = [0, 1];

/// One host's buffers in registered memory, as the peer's workload has them.
struct Buffers<'region, const BATCH: usize> {
    receives: [Slice<'region>; BATCH],
    sends: [Slice<'region>; BATCH],
}

#[cold]
fn unexpected(completion: Completion) {
    panic!("unexpected {completion:?}");
}

/// Returns how many CQEs it reaped.
#[inline(never)]
fn measured_turn_with_regions<const BATCH: usize>(
    core: &mut Core,
    qp: QueuePair,
    buffers: &Buffers<BATCH>,
) -> Option<usize> {
    let reaped = core
        .poll_with(
            #[inline(always)]
            |completion| match completion {
                Completion::Received { packet, .. } => drop(packet),
                Completion::Done { packet, .. } => drop(packet),
                other => unexpected(other),
            },
        )
        .ok()?;

    let mut receives = core.receives(qp).ok()?;
    receives.post_each(0, &buffers.receives).ok()?;
    receives.submit();

    let mut sends = core.sends(qp).ok()?;
    let (&last, others) = buffers.sends.split_last()?;
    sends.post_each(Request::send(), others).ok()?;
    sends.post_slice(Request::send().signalled(), last).ok()?;
    sends.submit();
    Some(reaped)
}

/// Sends on the packets that it has just received. Returns how many CQEs it reaped.
#[inline(never)]
fn measured_turn_with_packets(
    core: &mut Core,
    qp: QueuePair,
    packets: &mut Vec<Packet>,
) -> Option<usize> {
    let reaped = core
        .poll_with(
            #[inline(always)]
            |completion| match completion {
                Completion::Received { packet, .. } => {
                    if let Some(packet) = packet {
                        packets.push(packet);
                    }
                }
                Completion::Done { packet, .. } => drop(packet),
                other => unexpected(other),
            },
        )
        .ok()?;
    core.receives(qp).ok()?.fill(packets.len(), MESSAGE_LEN);

    let mut sends = core.sends(qp).ok()?;
    let last = packets.pop()?;
    while let Some(packet) = packets.pop() {
        sends.post(Request::send(), packet).ok()?;
    }
    sends.post(Request::send().signalled(), last).ok()?;
    sends.submit();
    Some(reaped)
}

fn connected(chip: &str) -> (Net, [QueuePair; 2]) {
    let mut net = Net::new(chip);
    for host in HOSTS {
        let builder = net.builder(host);
        net.start(host, builder);
    }
    let qps = net.connect(HOSTS.map(|host| (host, QpOptions::reliable())));
    (net, qps)
}

/// Takes turns until enough messages have been both posted and reaped, and returns how many.
///
/// The first turn has nothing to reap and the last one's posts are never reaped. Their cost counts.
fn run(
    net: &mut Net,
    batch: usize,
    mut turn: impl FnMut(usize, &mut Core) -> Option<usize>,
) -> usize {
    let rounds = MESSAGES / (2 * batch);
    for round in 0..=rounds {
        for host in HOSTS {
            let reaped = turn(host, net[host].core()).expect("every call succeeds");
            assert!(round == 0 || reaped > batch, "the completions were waiting");
        }
        net.settle_cards(HOSTS);
    }
    rounds * 2 * batch
}

pub fn with_regions<const BATCH: usize>(chip: &str) -> usize {
    let (mut net, qps) = connected(chip);
    let regions = HOSTS.map(|host| {
        net[host]
            .core()
            .register(2 * BATCH * MESSAGE_LEN, Access::NONE)
            .expect("it registers")
    });
    let buffers = regions.each_ref().map(|region| {
        let slice = |index| {
            region
                .slice(index * MESSAGE_LEN, MESSAGE_LEN)
                .expect("it is inside")
        };
        Buffers::<BATCH> {
            receives: std::array::from_fn(|index| slice(BATCH + index)),
            sends: std::array::from_fn(slice),
        }
    });
    let messages = run(&mut net, BATCH, |host, core| {
        measured_turn_with_regions(core, qps[host], &buffers[host])
    });
    for host in HOSTS {
        net[host].core().poll().expect("the device works");
        let received = net[host].hub.stats().total.counters["rx_bytes"];
        assert_eq!(received as usize, messages / HOSTS.len() * MESSAGE_LEN);
    }
    messages
}

pub fn with_packets(chip: &str, batch: usize) -> usize {
    let (mut net, qps) = connected(chip);
    let mut packets = HOSTS.map(|host| {
        let packet = |_| {
            let mut packet = net[host]
                .core()
                .alloc(MESSAGE_LEN)
                .expect("a buffer is free");
            packet.resize(MESSAGE_LEN).expect("the message fits");
            packet
        };
        (0..batch).map(packet).collect::<Vec<_>>()
    });
    run(&mut net, batch, |host, core| {
        measured_turn_with_packets(core, qps[host], &mut packets[host])
    })
}
