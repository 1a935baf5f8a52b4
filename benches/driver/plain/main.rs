//! The RC workload as an application would write it: a batch size from the command line, an id on
//! each request, ids and lengths read from each completion, and no hints to the compiler.
//!
//! `plain CHIP BATCH` prints how many messages it carried.

use bnxt_rig::Net;
use pmd::Core;
use pmd::verbs::{Access, Completion, QpOptions, QueuePair, Request, Slice};

const HOSTS: [usize; 2] = [0, 1];
const MESSAGE_LEN: usize = 64;
/// Enough to go round every ring, so that wraps, CQ doorbells and pacing count.
const MESSAGES: usize = 32_768;

/// Returns how many completions it had. It is not inlined only so that callgrind can find it.
#[inline(never)]
fn measured_turn(
    core: &mut Core,
    qp: QueuePair,
    slices: &[Slice],
    sum: &mut u64,
) -> pmd::Result<usize> {
    let mut reaped = 0;
    core.poll_with(|completion| {
        reaped += 1;
        match completion {
            Completion::Received { id, len, .. } => *sum += id + len as u64,
            Completion::Done { id, .. } => *sum += id,
            other => panic!("{other:?}"),
        }
    })?;
    let (incoming, outgoing) = slices.split_at(slices.len() / 2);
    let mut receives = core.receives(qp)?;
    for (id, &slice) in (0..).zip(incoming) {
        receives.post_slice(id, slice)?;
    }
    receives.submit();
    let mut sends = core.sends(qp)?;
    for (id, &slice) in (1..).zip(outgoing) {
        let request = Request::send().id(id);
        let is_last = id == outgoing.len() as u64;
        sends.post_slice(
            if is_last {
                request.signalled()
            } else {
                request
            },
            slice,
        )?;
    }
    sends.submit();
    Ok(reaped)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [chip, batch] = &arguments[..] else {
        return Err("usage: plain CHIP BATCH".into());
    };
    let batch: usize = batch.parse()?;

    let mut net = Net::new(chip);
    let mut regions = Vec::new();
    for host in HOSTS {
        let builder = net.builder(host);
        let core = net.start(host, builder).core();
        regions.push(core.register(2 * batch * MESSAGE_LEN, Access::NONE)?);
    }
    let qps = net.connect(HOSTS.map(|host| (host, QpOptions::reliable())));
    let mut slices = Vec::new();
    for region in &regions {
        let slice = |index| region.slice(index * MESSAGE_LEN, MESSAGE_LEN);
        slices.push((0..2 * batch).map(slice).collect::<Result<Vec<_>, _>>()?);
    }

    // The first turn has nothing to reap and the last one's posts are never reaped. Both count.
    let (rounds, mut sum) = (MESSAGES / (2 * batch), 0);
    for round in 0..=rounds {
        for host in HOSTS {
            let reaped = measured_turn(net[host].core(), qps[host], &slices[host], &mut sum)?;
            assert!(
                round == 0 || reaped == batch + 1,
                "the completions were waiting"
            );
        }
        net.settle_cards(HOSTS);
    }
    let turn: usize = (0..batch).map(|id| id + MESSAGE_LEN).sum::<usize>() + batch;
    assert_eq!(sum, (2 * rounds * turn) as u64);
    println!("{}", 2 * rounds * batch);
    Ok(())
}
