//! RDMA writes, reads and atomics.

use bnxt_diag::{CompletionStatus, DumpLevel};
use pmd::verbs::{Access, Completion, Operation, QpOptions, Request, Status};

use crate::pair::{A, B, on_both_chips, pattern};

fn everything() -> Access {
    Access::READ | Access::WRITE | Access::ATOMIC
}

#[test]
fn what_is_written_can_be_read_back() {
    on_both_chips(|pair| {
        let [a, _] = pair.connect(QpOptions::reliable().remote_access(everything()));
        // Large enough for a page list of two levels, unless it is listed in larger pages.
        let region = pair.core(B).register(3 << 20, everything()).unwrap();
        let target = region.remote().offset((3 << 20) - 20_001);
        pair.post(A, a, Request::write(target), &pattern(20_000, 3));
        pair.post(A, a, Request::read(target).signalled(), &[0; 20_000]);
        let Completion::Done {
            operation, packet, ..
        } = pair.next(A)
        else {
            panic!()
        };
        assert_eq!(
            (operation, &*packet.unwrap()),
            (Operation::Read, &*pattern(20_000, 3))
        );
        pair.assert_at_rest(A);
        pair.assert_at_rest(B);
    });
}

#[test]
fn a_write_with_an_immediate_uses_a_receive_and_shows_none_of_its_bytes() {
    on_both_chips(|pair| {
        let [a, b] = pair.connect(QpOptions::reliable().remote_access(Access::WRITE));
        let region = pair.core(B).register(4096, Access::WRITE).unwrap();
        pair.fill(B, b, 1, 16);
        pair.post(
            A,
            a,
            Request::write(region.remote()).immediate(7),
            &[0xab; 512],
        );
        let Completion::Received {
            operation,
            len,
            immediate,
            packet,
            ..
        } = pair.next(B)
        else {
            panic!()
        };
        assert_eq!(
            (operation, len, immediate),
            (Operation::Write, 512, Some(7))
        );
        assert!(packet.unwrap().is_empty());
        assert_eq!(region.load(504).unwrap(), 0xabab_abab_abab_abab);
        assert_eq!(region.load(512).unwrap(), 0);
    });
}

#[test]
fn atomics_return_the_old_value() {
    on_both_chips(|pair| {
        let [a, _] = pair.connect(QpOptions::reliable().remote_access(Access::ATOMIC));
        let region = pair.core(B).register(16, Access::ATOMIC).unwrap();
        region.store(8, 40).unwrap();
        let word = region.remote().offset(8);
        for (request, old, new) in [
            (Request::fetch_add(word, 2), 40, 42),
            (Request::compare_swap(word, 41, 1), 42, 42),
            (Request::compare_swap(word, 42, 1).fenced(), 42, 1),
        ] {
            pair.post(A, a, request.signalled(), &[0; 8]);
            assert_eq!(*pair.done(A).1.unwrap(), u64::to_le_bytes(old));
            assert_eq!(region.load(8).unwrap(), new);
        }
    });
}

#[test]
fn a_write_needs_the_right_on_both_region_and_connection_and_must_fit() {
    on_both_chips(|pair| {
        let open = QpOptions::reliable().remote_access(Access::WRITE);
        for (options, access, offset) in [
            (QpOptions::reliable(), Access::WRITE, 0),
            (open.clone(), Access::READ, 0),
            (open, Access::WRITE, 60),
        ] {
            let [a, _] = pair.connect(options);
            let region = pair.core(B).register(64, access).unwrap();
            pair.post(
                A,
                a,
                Request::write(region.remote().offset(offset)).id(1),
                &[0xff; 8],
            );
            let (outcomes, error) = pair.until_closed(A);
            assert!(matches!(
                error,
                Some(Status::REMOTE_ACCESS | Status::REMOTE_INVALID_REQUEST)
            ));
            assert_eq!(outcomes, [(1, error)]);
            assert!(pair.until_closed(B).1.is_some());
            assert_eq!((region.load(0).unwrap(), region.load(56).unwrap()), (0, 0));
            pair.assert_at_rest(A);
        }
        let record = pair.net[B].hub.dump().entries.pop().unwrap();
        assert_eq!(record.status, CompletionStatus::LocAccessErr);
        assert!(record.detail.unwrap().contains("outside its region"));
    });
}

#[test]
fn a_dropped_region_is_recorded_and_fails_the_work_that_names_it() {
    on_both_chips(|pair| {
        pair.net[B].hub.set_dump_level(DumpLevel::All);
        let [a, _] = pair.connect(QpOptions::reliable().remote_access(Access::READ));
        let remote = pair.core(B).register(100, Access::READ).unwrap().remote();
        pair.post(A, a, Request::read(remote), &[0; 8]);
        assert_eq!(pair.until_closed(A).1, Some(Status::REMOTE_ACCESS));
        let regions = pair.net[B].hub.dump().memory_regions;
        assert_eq!(
            (regions.len(), regions[0].rkey, regions[0].size),
            (1, remote.key, 100)
        );
    });
}

#[test]
fn the_memory_of_dropped_regions_goes_back() {
    on_both_chips(|pair| {
        let before = pmd::internal::dma_bytes(&pair.net[A].nic);
        let mut survivors = Vec::new();
        for mib in (2..=128).step_by(2) {
            let large = pair.core(A).register((mib << 20) - 1, Access::NONE);
            survivors.push(pair.core(A).register(4096, Access::NONE).unwrap());
            drop(large.unwrap());
        }
        let after = pmd::internal::dma_bytes(&pair.net[A].nic);
        assert!(after <= before + (4 << 20), "{before} bytes became {after}");
    });
}
