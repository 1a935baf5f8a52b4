//! Posting and polling allocate nothing.

use std::time::Duration;

use pmd::Core;
use pmd::verbs::{Access, Completion, QpOptions, QueuePair, Region, Remote, Request};

use crate::allocator;
use crate::pair::{A, B, on_both_chips};

const LEN: usize = 64;
/// Enough for the work queues to wrap many times.
const ROUNDS: usize = 300;
const DEPTH: u32 = 16;
/// Enough for the cards to finish a round's work.
const STEPS: usize = 20;
const STEP: Duration = Duration::from_micros(100);
/// What each turn posts.
const RECEIVES: usize = 3;
const SENDS: usize = RECEIVES + 2;

#[derive(Debug, Default, PartialEq)]
struct Tally {
    allocator_calls: u64,
    done: usize,
    received: usize,
}

fn reap(core: &mut Core, tally: &mut Tally) {
    core.poll_with(|completion| match completion {
        Completion::Done { .. } => tally.done += 1,
        Completion::Received { .. } => tally.received += 1,
        other => panic!("unexpected {other:?}"),
    })
    .unwrap();
}

/// Posts from packets, from a region and inline.
fn post(core: &mut Core, qp: QueuePair, region: &Region, remote: Remote) {
    let slice = region.slice(0, LEN).unwrap();
    let [empty, mut full] = [(); 2].map(|()| core.alloc(LEN).unwrap());
    full.resize(LEN).unwrap();

    let mut receives = core.receives(qp).unwrap();
    receives.post(0, empty).unwrap();
    receives.post_slice(0, slice).unwrap();
    assert_eq!(receives.fill(1, LEN), 1);
    receives.submit();

    let (mut sends, send) = (core.sends(qp).unwrap(), Request::send().signalled());
    sends.post(send, full).unwrap();
    sends.post_slice(send, slice).unwrap();
    sends.post_inline(send, &[0; LEN]).unwrap();
    for request in [Request::write(remote), Request::read(remote)] {
        sends.post_slice(request.signalled(), slice).unwrap();
    }
    sends.submit();
}

#[test]
fn cores_allocate_nothing_from_their_first_request_on() {
    on_both_chips(|pair| {
        let access = Access::READ | Access::WRITE;
        let options = QpOptions::reliable().send_depth(DEPTH).receive_depth(DEPTH);
        let qps = pair.connect(options.inline(LEN as u32).remote_access(access));
        let regions = [A, B].map(|host| pair.core(host).register(LEN, access).unwrap());
        let mut tally = Tally::default();
        for round in 0..=ROUNDS {
            for (host, peer) in [(A, B), (B, A)] {
                let (core, before) = (pair.core(host), allocator::calls());
                reap(core, &mut tally);
                if round < ROUNDS {
                    post(core, qps[host], &regions[host], regions[peer].remote());
                }
                tally.allocator_calls += allocator::calls() - before;
            }
            // The software NICs may allocate, so they work outside the count.
            let net = &pair.net;
            for _ in 0..STEPS {
                for host in [A, B] {
                    net[host].card.step(net.clock.now());
                }
                net.clock.advance(STEP);
            }
        }
        let turns = ROUNDS * qps.len();
        let expected = Tally {
            allocator_calls: 0,
            done: turns * SENDS,
            received: turns * RECEIVES,
        };
        assert_eq!(tally, expected);
    });
}
