//! Host 0 exchanges bursts of IP packets with each of its peers in turn.
//!
//! Only host 0 is measured. It allocates, sends, reaps, receives and frees as many packets as it
//! counts; the bytes of each are written outside the measured functions.

use std::net::SocketAddr;
use std::time::Duration;

use bnxt_rig::{Net, ipoib, underlay};
use pmd::{Batch, Core, Ipoib, Mode};

use crate::{MESSAGE_LEN, MESSAGES, settle};

const IP_AND_UDP_HEADERS: usize = 28;
const PORT: u16 = 7;

/// Reaps the last burst's completions, takes and frees its replies, and allocates the next burst.
#[inline(never)]
fn measured_receive(core: &mut Core, batch: &mut Batch) -> Option<usize> {
    core.poll().ok()?;
    let received = core.recv(batch);
    batch.clear();
    for _ in 0..received {
        batch.push(core.alloc(MESSAGE_LEN)?).ok()?;
    }
    Some(received)
}

#[inline(never)]
fn measured_send(core: &mut Core, batch: &mut Batch) -> usize {
    core.send(batch)
}

/// The bytes of a packet from one host to another.
fn template(net: &mut Net, from: usize, to: usize) -> Vec<u8> {
    let (to, payload) = (
        SocketAddr::new(ipoib(to).addr(), PORT),
        [0; MESSAGE_LEN - IP_AND_UDP_HEADERS],
    );
    net[from]
        .core()
        .alloc_udp(PORT, to, &payload)
        .expect("a buffer is free")
        .to_vec()
}

fn fill(core: &Core, batch: &mut Batch, count: usize, bytes: &[u8]) {
    while batch.len() < count {
        batch
            .push(core.alloc(MESSAGE_LEN).expect("a buffer is free"))
            .expect("the batch has room");
    }
    for packet in batch.iter_mut() {
        packet.extend_from_slice(bytes).expect("the packet fits");
    }
}

/// Has `peer` answer each packet that has reached it. Returns how many there were.
fn reply(net: &mut Net, peer: usize, batch: &mut Batch, bytes: &[u8]) -> usize {
    let core = net[peer].core();
    core.poll().expect("the device works");
    let received = core.recv(batch);
    batch.clear();
    fill(core, batch, received, bytes);
    assert_eq!(core.send(batch), received);
    received
}

pub fn run(chip: &str, mode: Mode, burst: usize, peers: usize) -> usize {
    let mut net = Net::new(chip);
    let hub = net
        .builder(0)
        .queue_pairs(4096)
        .ipoib(Ipoib::new(ipoib(0)).mode(mode));
    net.start(0, hub);
    let (mut ours, mut theirs) = (Batch::with_capacity(burst), Batch::with_capacity(burst));
    let mut templates = Vec::new();
    for peer in 1..=peers {
        let link = Ipoib::new(ipoib(peer)).mode(mode).peer(underlay(0));
        let builder = net
            .builder(peer)
            .queue_pairs(8)
            .buffers(512)
            .large_buffers(128)
            .ipoib(link);
        net.start(peer, builder);
        let (out, back) = (template(&mut net, 0, peer), template(&mut net, peer, 0));
        introduce(&mut net, peer, &back);
        templates.push((peer, out, back));
    }

    let rounds = (MESSAGES / burst).next_multiple_of(peers);
    for (peer, out, back) in templates.iter().cycle().take(rounds) {
        fill(net[0].core(), &mut ours, burst, out);
        assert_eq!(measured_send(net[0].core(), &mut ours), burst);
        settle(&net, [0, *peer]);
        assert_eq!(reply(&mut net, *peer, &mut theirs, back), burst);
        settle(&net, [0, *peer]);
        assert_eq!(measured_receive(net[0].core(), &mut ours), Some(burst));
    }
    rounds * burst
}

/// Gets a packet from `peer` to host 0 and one back, so that each knows the way to the other.
fn introduce(net: &mut Net, peer: usize, back: &[u8]) {
    let (mut batch, out) = (Batch::new(), template(net, 0, peer));
    for (from, to, bytes) in [(peer, 0, back), (0, peer, &out)] {
        fill(net[from].core(), &mut batch, 1, bytes);
        net[from].core().send(&mut batch);
        let deadline = net.clock.now() + Duration::from_secs(10);
        while net[to].core().recv(&mut batch) == 0 {
            assert!(
                net.clock.now() < deadline,
                "host {from} cannot reach host {to}"
            );
            if !(net[0].step() | net[peer].step()) {
                net.clock.advance(Duration::from_micros(100));
            }
        }
        batch.clear();
    }
}
