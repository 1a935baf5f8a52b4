//! Memory that the application already has.

use std::io::Write;
use std::sync::Arc;

use pmd::ErrorKind;
use pmd::verbs::{Access, Completion, QpOptions, Request, Status};

use crate::pair::{A, B, on_both_chips, on_both_chips_with, pattern};

const MIB: usize = 1 << 20;

fn open() -> QpOptions {
    QpOptions::reliable().remote_access(Access::READ | Access::WRITE)
}

/// Memory that starts at an odd address, and whose `Arc` shows whether it has been dropped.
#[derive(Debug)]
struct Watched(Vec<u8>, #[expect(dead_code)] Arc<()>);

impl Watched {
    fn new(len: usize) -> (Self, Arc<()>) {
        let token = Arc::new(());
        (Self(vec![0; len + 1], Arc::clone(&token)), token)
    }
}

impl AsMut<[u8]> for Watched {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0[1..]
    }
}

fn is_alive(token: &Arc<()>) -> bool {
    Arc::strong_count(token) > 1
}

#[test]
fn owned_memory_is_served_in_place_and_comes_back_out_of_reach() {
    on_both_chips(|pair| {
        let [a, _] = pair.connect(open());
        let table = pattern(3 * MIB, 1);
        let place = table.as_ptr();
        let access = Access::READ | Access::WRITE;
        let region = pair.core(B).register_owned(table, access).unwrap();
        let remote = region.remote();
        region.write(MIB, b"updated once").unwrap();
        let at = remote.offset(MIB as u64);
        pair.post(A, a, Request::read(at).signalled(), &[0; 12]);
        assert_eq!(&*pair.done(A).1.unwrap(), b"updated once");
        pair.post(A, a, Request::write(remote).signalled(), &[9; 8]);
        pair.done(A);
        assert_eq!(region.load(0).unwrap(), u64::from_le_bytes([9; 8]));

        let table = region.into_inner();
        assert_eq!(table.as_ptr(), place);
        pair.post(A, a, Request::write(remote), &[7; 8]);
        assert_eq!(pair.until_closed(A).1, Some(Status::REMOTE_ACCESS));
        assert_eq!(table[..9], [9, 9, 9, 9, 9, 9, 9, 9, pattern(9, 1)[8]]);
    });
}

#[test]
fn a_mapped_file_is_read_by_a_peer_and_the_application_and_written_by_nobody() {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&pattern(MIB, 2)).unwrap();
    #[allow(unsafe_code)]
    // SAFETY: the file has no name, so nothing else changes it.
    let file = Arc::new(unsafe { memmap2::Mmap::map(&file) }.unwrap());
    on_both_chips(|pair| {
        let [a, b] = pair.connect(open());
        let refused = pair.core(B).register_shared(file.clone(), Access::WRITE);
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidInput);
        let region = (pair.core(B).register_shared(file.clone(), Access::READ)).unwrap();
        let read = Request::read(region.remote().offset(70_000));
        pair.post(A, a, read.signalled(), &[0; 9000]);
        assert_eq!(*pair.done(A).1.unwrap(), file[70_000..79_000]);
        assert_eq!(region.load(8).unwrap().to_le_bytes(), file[8..16]);
        for error in [region.write(0, &[1]), region.store(0, 1)] {
            assert!(error.unwrap_err().to_string().contains("read-only"));
        }

        let mut receives = pair.core(B).receives(b).unwrap();
        receives.post_slice(5, region.slice(0, 8).unwrap()).unwrap();
        drop(receives);
        pair.post(A, a, Request::send(), &[0xff; 8]);
        let failure = Some(Status::LOCAL_PROTECTION);
        assert_eq!(pair.until_closed(B).0, [(5, failure)]);
        drop(region);
        assert_eq!(Arc::strong_count(&file), 1);
        assert_eq!(file[..], pattern(MIB, 2));
    });
}

#[test]
fn an_owned_packet_goes_with_a_read_or_a_receive_and_comes_back_in_place() {
    on_both_chips(|pair| {
        let [a, b] = pair.connect(open());
        let value = Arc::new(pattern(200_000, 3));
        let region = (pair.core(B).register_shared(value.clone(), Access::READ)).unwrap();
        let memory = vec![0; 2 * MIB];
        let place = memory.as_ptr_range();
        let pool = pair.core(A).register_pool(memory, MIB).unwrap();
        assert!(pool.alloc(MIB + 1).is_none());

        let (read, packet) = (Request::read(region.remote()), pool.alloc(200_000).unwrap());
        (pair
            .core(A)
            .sends(a)
            .unwrap()
            .post(read.signalled(), packet))
        .unwrap();
        let packet = pool.alloc(0).unwrap();
        pair.core(A).receives(a).unwrap().post(1, packet).unwrap();
        assert!(pool.alloc(0).is_none());
        let pool = pool.into_inner().expect_err("the card has both");
        let fetched = pair.done(A).1.unwrap();
        assert_eq!((fetched.as_ptr(), &*fetched), (place.start, &value[..]));

        let mut sends = pair.core(B).sends(b).unwrap();
        (sends.post_slice(Request::send(), region.slice(1, 100_000).unwrap())).unwrap();
        drop(sends);
        let Completion::Received { packet, .. } = pair.next(A) else {
            panic!()
        };
        assert_eq!(*packet.unwrap(), value[1..100_001]);
        drop(fetched);
        let memory = pool.into_inner().unwrap();
        assert_eq!(memory.as_ptr_range(), place);
        assert_eq!(memory[MIB..][..100_000], value[1..100_001]);
    });
}

#[test]
fn a_dropped_pool_keeps_its_memory_until_the_card_has_given_every_packet_back() {
    on_both_chips(|pair| {
        let [a, _] = pair.connect(open());
        let (memory, token) = Watched::new(64);
        let pool = pair.core(A).register_pool(memory, 64).unwrap();
        let packet = pool.alloc(0).unwrap();
        pair.core(A).receives(a).unwrap().post(1, packet).unwrap();
        drop(pool);
        pair.settle();
        assert!(is_alive(&token));
        pair.core(A).close_qp(a).unwrap();
        assert_eq!(pair.until_closed(A).0, [(1, Some(Status::FLUSHED))]);
        assert!(!is_alive(&token));
    });
}

#[test]
fn forgetting_any_guard_leaks_its_memory_and_the_card_may_go_on_using_it() {
    on_both_chips(|pair| {
        let [a, b] = pair.connect(open());
        let [(owned, owned_token), (pooled, pool_token)] = [64, 128].map(Watched::new);
        let shared = Arc::new(pattern(64, 4));
        let core = pair.core(B);
        let owned = core.register_owned(owned, Access::WRITE).unwrap();
        let region = core.register_shared(shared.clone(), Access::READ).unwrap();
        let pool = core.register_pool(pooled, 64).unwrap();
        let (target, source) = (owned.remote(), region.remote());
        std::mem::forget((owned, region, pool.alloc(1)));
        (core.receives(b).unwrap().post(1, pool.alloc(0).unwrap())).unwrap();
        std::mem::forget(pool.into_inner().expect_err("its packets are out"));

        pair.post(A, a, Request::write(target), &[1; 64]);
        pair.post(A, a, Request::send(), &[2; 64]);
        pair.post(A, a, Request::read(source).signalled(), &[0; 64]);
        assert_eq!(*pair.done(A).1.unwrap(), shared[..]);
        assert_eq!(pair.message(B), (1, vec![2; 64]));
        assert!(is_alive(&owned_token) && is_alive(&pool_token));
        assert!(Arc::into_inner(shared).is_none());
    });
}

#[test]
fn memory_comes_back_from_a_refusal_a_lost_device_and_a_closed_one() {
    let two_regions = |net: &mut bnxt_rig::Net, host| net.builder(host).regions(2);
    on_both_chips_with(two_regions, |pair| {
        let core = pair.core(A);
        let empty = core.register_owned(Vec::new(), Access::NONE).unwrap_err();
        assert_eq!(empty.error().kind(), ErrorKind::InvalidInput);
        let uncut = core.register_pool(vec![3; 8], 9).unwrap_err();
        assert!(uncut.to_string().contains("from 1 to 8"), "{uncut}");
        let [first, second] =
            [1, 2].map(|byte| core.register_owned(vec![byte; 8], Access::NONE).unwrap());
        let third = (core.register_owned(uncut.into_inner(), Access::NONE)).unwrap_err();
        let error = third.error();
        assert_eq!(error.kind(), ErrorKind::Exhausted);
        assert_eq!(error.setting(), Some("regions"), "{error}");
        assert_eq!(third.into_inner(), [3; 8]);

        pair.net[A].card.inject(bnxt_sim::Fault::FatalError);
        pair.settle();
        assert_eq!(first.into_inner(), [1; 8]);
        pair.net.hosts[A] = None;
        assert_eq!(second.into_inner(), [2; 8]);
    });
}

#[test]
fn a_card_that_keeps_the_key_of_owned_memory_is_given_up_before_it_can_use_it() {
    on_both_chips(|pair| {
        let [a, _] = pair.connect(open());
        let region = pair
            .core(A)
            .register_owned(vec![5; 64], Access::NONE)
            .unwrap();
        // The peer has no receive, so the card reads this again and again.
        let (request, slice) = (Request::send(), region.slice(0, 64).unwrap());
        pair.core(A)
            .sends(a)
            .unwrap()
            .post_slice(request, slice)
            .unwrap();
        let refusal = bnxt_sim::Fault::FailCommand(bnxt_sim::Which::Nth(0));
        pair.net[A].card.inject(refusal);
        assert_eq!(region.into_inner(), [5; 64]);
        pair.settle();
        let error = pair.core(A).poll().unwrap_err();
        assert!(
            error.to_string().contains("would not deregister"),
            "{error}"
        );
        assert_eq!(pair.net[A].card.violations(), []);
    });
}

#[test]
fn a_region_does_not_keep_the_device_from_being_opened_again() {
    on_both_chips(|pair| {
        let region = pair.core(A).register(64, Access::READ).unwrap();
        region.store(0, 7).unwrap();
        pair.net[A].reopen().unwrap();
        assert_eq!(region.load(0).unwrap(), 7);
    });
}

#[test]
fn a_pool_of_too_many_packets_is_refused() {
    on_both_chips(|pair| {
        let refused = pair.core(A).register_pool(vec![0; 16 << 20], 1);
        assert!(refused.unwrap_err().to_string().contains("from 4 to"));
    });
}

#[test]
fn the_limit_of_regions_can_be_raised() {
    let many = |net: &mut bnxt_rig::Net, host| net.builder(host).regions(1100);
    on_both_chips_with(many, |pair| {
        let core = pair.core(A);
        let register = || core.register_owned([0; 8], Access::NONE).ok();
        let regions: Vec<_> = std::iter::from_fn(register).collect();
        assert_eq!(regions.len(), 1100);
    });
}

#[test]
fn a_word_must_be_aligned_in_memory() {
    on_both_chips(|pair| {
        let (memory, token) = Watched::new(64);
        let region = pair.core(A).register_owned(memory, Access::NONE).unwrap();
        assert!(region.load(0).is_err() && region.store(8, 1).is_err());
        region.store(7, 5).unwrap();
        assert_eq!(region.load(7).unwrap(), 5);
        drop(region);
        assert!(!is_alive(&token));
    });
}

#[test]
#[allow(unsafe_code)]
fn a_raw_range_on_the_stack_is_written_by_a_peer() {
    on_both_chips(|pair| {
        let ([a, _], mut bytes) = (pair.connect(open()), [0u8; 16]);
        // SAFETY: the bytes outlive the region, and are left alone until it is dropped.
        let region = unsafe { (pair.core(B)).register_raw(bytes.as_mut_ptr(), 16, Access::WRITE) };
        let region = region.unwrap();
        pair.post(A, a, Request::write(region.remote()).signalled(), &[6; 16]);
        pair.done(A);
        drop(region);
        assert_eq!(bytes, [6; 16]);
    });
}

#[test]
fn a_forgotten_batch_of_receives_or_wait_leaves_the_core_usable() {
    on_both_chips(|pair| {
        let [a, b] = pair.connect(open());
        for id in [1, 2] {
            let mut receives = pair.core(B).receives(b).unwrap();
            receives.try_fill(id, 1, 64).unwrap();
            if id == 1 {
                std::mem::forget(receives);
            }
        }
        std::mem::forget(pair.core(B).prepare_wait());
        for id in [1, 2] {
            pair.post(A, a, Request::send(), &[id as u8; 64]);
            assert_eq!(pair.message(B), (id, vec![id as u8; 64]));
        }
    });
}

#[test]
fn a_pools_memory_may_use_the_device_when_the_cores_end_drops_it() {
    struct Arena {
        bytes: Watched,
        _index: pmd::verbs::Region,
    }

    impl AsMut<[u8]> for Arena {
        fn as_mut(&mut self) -> &mut [u8] {
            self.bytes.as_mut()
        }
    }

    let mut net = bnxt_rig::Net::new(bnxt_rig::CHIPS[0]);
    let builder = net.builder(0);
    let core = net.start(0, builder).core();
    let (bytes, token) = Watched::new(64);
    let _index = core.register(64, Access::NONE).unwrap();
    let pool = core.register_pool(Arena { bytes, _index }, 64).unwrap();
    let qp = core.create_qp(QpOptions::reliable()).unwrap();
    (core.receives(qp).unwrap().post(0, pool.alloc(0).unwrap())).unwrap();
    drop(pool);
    assert!(is_alive(&token));
    net.stop(0);
    assert!(!is_alive(&token));
}
