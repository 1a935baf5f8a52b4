//! Host 0 sends a burst of IP packets to each peer in turn, and the peer sends them back.
//!
//! Only host 0 is measured, so a packet's cost is that of sending it once and receiving it once.

use std::alloc::System;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use bnxt_rig::{Net, ipoib, underlay};
use pmd::{Batch, Core, Ipoib, Mode};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

use crate::{MESSAGE_LEN, MESSAGES};

/// The IPv4 and UDP headers.
const HEADERS_LEN: usize = 28;
const SOURCE: std::ops::Range<usize> = 12..16;
const PORT: u16 = 7;
/// While peers are added, all hosts get a turn this often, so that none seems dead.
const PEERS_PER_FULL_STEP: usize = 100;

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

#[inline(never)]
fn measured_send(core: &mut Core, batch: &mut Batch) -> usize {
    core.send(batch)
}

#[inline(never)]
fn measured_receive(core: &mut Core, batch: &mut Batch) -> usize {
    core.poll().map_or(0, |_| core.recv(batch))
}

pub fn run(chip: &str, mode: Mode, burst: usize, peers: usize) -> usize {
    let mut net = hub(chip, mode, peers);
    for peer in 1..=peers {
        add_peer(&mut net, mode, peer);
    }
    let (mut batch, mut echoes) = (Batch::with_capacity(burst), Batch::with_capacity(burst));
    while batch.push(packet_for(net[0].core(), 1)).is_ok() {}
    net.run_for(Duration::from_millis(1));
    start_instrumentation();

    let bursts = (MESSAGES / burst).next_multiple_of(peers);
    for peer in (1..=peers).cycle().take(bursts) {
        address(&mut batch, 0, peer);
        assert_eq!(measured_send(net[0].core(), &mut batch), burst);
        net.settle_cards([0, peer]);
        let far = net[peer].core();
        far.poll().expect("the peer works");
        assert_eq!(far.recv(&mut echoes), burst);
        address(&mut echoes, peer, 0);
        assert_eq!(far.send(&mut echoes), burst);
        net.settle_cards([0, peer]);
        assert_eq!(measured_receive(net[0].core(), &mut batch), burst);
        assert!(batch.iter().all(|packet| packet.len() == MESSAGE_LEN));
    }
    // Closing a thousand hosts in good order would take longer than all the rest.
    std::mem::forget(net);
    bursts * burst
}

/// The bytes that host 0 maps for its card and takes from the heap, for each connected peer.
/// The heap's include what its software NIC takes.
pub fn memory_per_peer(chip: &str, peers: usize) -> usize {
    let mut net = hub(chip, Mode::Connected, peers);
    let (mut heap, mut mapped) = (0, 0);
    // DMA memory grows in hugepages, so only the span between two such steps gives a true rate.
    let mut steps = Vec::new();
    for peer in 1..=peers {
        heap += add_peer(&mut net, Mode::Connected, peer);
        let before = std::mem::replace(&mut mapped, pmd::internal::dma_bytes(&net[0].nic));
        // The first half use up the memory that is mapped in advance.
        if mapped > before && peer > peers / 2 {
            steps.push((peer, mapped.saturating_add_signed(heap)));
        }
    }
    std::mem::forget(net);
    let [(first, fewest), .., (last, most)] = steps[..] else {
        panic!("{peers} peers are too few to measure");
    };
    (most - fewest) / (last - first)
}

fn hub(chip: &str, mode: Mode, peers: usize) -> Net {
    let mut net = Net::new(chip);
    let builder = net.builder(0).queue_pairs(peers as u32 + 16);
    net.start(0, builder.ipoib(Ipoib::new(ipoib(0)).mode(mode)));
    net
}

/// Starts a small host, and has one packet go each way. Returns how host 0's heap has grown.
fn add_peer(net: &mut Net, mode: Mode, peer: usize) -> isize {
    let mut heap = 0;
    let builder = net
        .builder(peer)
        .queue_pairs(8)
        .buffers(256)
        .large_buffers(160);
    net.start(
        peer,
        builder.ipoib(Ipoib::new(ipoib(peer)).mode(mode).peer(underlay(0))),
    );
    for (from, to) in [(peer, 0), (0, peer)] {
        let mut batch = Batch::new();
        batch
            .push(packet_for(net[from].core(), to))
            .expect("the batch is empty");
        assert_eq!(net[from].core().send(&mut batch), 1);
        let deadline = net.clock.now() + Duration::from_secs(5);
        while net[to].core().recv(&mut batch) == 0 {
            assert!(
                net.clock.now() < deadline,
                "host {from} does not reach host {to}"
            );
            let region = Region::new(HEAP);
            let busy = net[0].step();
            heap += region.change().bytes_allocated as isize
                - region.change().bytes_deallocated as isize;
            if !(busy | net[peer].step()) {
                net.clock.advance(Duration::from_micros(100));
            }
        }
    }
    if peer.is_multiple_of(PEERS_PER_FULL_STEP) {
        while net.step() {}
    }
    heap
}

fn packet_for(core: &mut Core, host: usize) -> pmd::Packet {
    let to = SocketAddr::new(ipoib(host).addr(), PORT);
    core.alloc_udp(PORT, to, &[0; MESSAGE_LEN - HEADERS_LEN])
        .expect("a buffer is free")
}

fn address(batch: &mut Batch, from: usize, to: usize) {
    let octets = |host| match ipoib(host).addr() {
        IpAddr::V4(address) => address.octets(),
        IpAddr::V6(_) => unreachable!("the rig's addresses are IPv4"),
    };
    for packet in batch.iter_mut() {
        packet[SOURCE].copy_from_slice(&octets(from));
        packet[SOURCE.end..][..SOURCE.len()].copy_from_slice(&octets(to));
    }
}

/// Lets `--instr-atstart=no` spare the set-up from callgrind's slowness. Outside it, does nothing.
#[allow(unsafe_code)]
fn start_instrumentation() {
    const START_INSTRUMENTATION: u64 = 0x4354_0004;
    let request = [START_INSTRUMENTATION, 0, 0, 0, 0, 0];
    // SAFETY: Valgrind's client request. The rotations add up to two whole turns, and it only
    // reads `request`.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") request.as_ptr(), inout("rdx") 0u64 => _, options(nostack, readonly),
        );
    }
}
