//! Spaces, buffers and pools, with no device behind them.

use std::sync::Arc;

use bnxt_dma::{Backing, DmaSpace, NoDevice, PAGE_SIZE, Pool, PoolMemory};

const MIB: usize = 1 << 20;

fn space() -> DmaSpace {
    DmaSpace::new(Arc::new(NoDevice::default()), Backing::Ordinary)
}

fn pool(count: usize) -> Pool {
    Pool::new(PoolMemory::new(&space(), count, 256, 64).unwrap())
}

#[test]
fn released_memory_is_reused_zeroed_and_dropped_memory_is_not() {
    let space = space();
    let [dropped, first, second] = [(); 3].map(|()| space.alloc(PAGE_SIZE, "test").unwrap());
    let (dropped_at, first_at) = (dropped.iova(), first.iova());
    second.store_u64(8, u64::MAX);
    drop(dropped);
    second.release();
    first.release();

    let joined = space.alloc(2 * PAGE_SIZE, "test").unwrap();
    assert_eq!(joined.iova(), first_at);
    assert_eq!(joined.load_u64(PAGE_SIZE + 8), 0);
    assert_ne!(space.alloc(PAGE_SIZE, "test").unwrap().iova(), dropped_at);
}

#[test]
fn many_buffers_share_one_mapping() {
    let space = space();
    space.reserve(8 * MIB, "test").unwrap();
    let buffers: Vec<_> = (0..2048)
        .map(|_| space.alloc(100, "test").unwrap())
        .collect();
    assert_eq!(space.mapped(), 8 * MIB);
    assert!(
        buffers
            .windows(2)
            .all(|pair| pair[1].iova() - pair[0].iova() == PAGE_SIZE as u64)
    );
}

#[test]
fn addresses_stay_inside_the_reported_ranges() {
    let low = 0..=(1 << 32) + 3 * MIB as u64;
    let high = (1 << 38) + 5..=(1 << 38) + 5 * MIB as u64;
    let space = DmaSpace::new(Arc::new(NoDevice(vec![low, high])), Backing::Ordinary);
    assert_eq!(space.alloc(2 * MIB, "test").unwrap().iova(), 1 << 32);
    assert_eq!(
        space.alloc(2 * MIB, "test").unwrap().iova(),
        (1 << 38) + 2 * MIB as u64
    );
    let error = space.alloc(2 * MIB, "a ring").unwrap_err().to_string();
    assert!(error.contains("2 MiB for a ring"), "{error}");
}

#[test]
fn missing_hugepages_name_the_node_and_the_command() {
    let space = DmaSpace::new(
        Arc::new(NoDevice::default()),
        Backing::Huge { node: Some(63) },
    );
    let error = space.alloc(64 * MIB, "a pool").unwrap_err().to_string();
    assert!(error.contains("64 MiB short"), "{error}");
    assert!(
        error.contains("hugepage-setup.sh --node 63 --setup 64M"),
        "{error}"
    );
}

#[test]
fn an_absurd_size_is_an_error() {
    assert!(space().alloc(usize::MAX, "test").is_err());
    assert!(PoolMemory::new(&space(), usize::MAX, 4096, 0).is_err());
}

#[test]
fn a_window_stays_inside_its_buffer() {
    let pool = pool(1);
    let mut packet = pool.alloc().unwrap();
    assert!(pool.alloc().is_none());
    assert_eq!(packet.iova() % 64, 0);
    assert!(packet.append(b"body"));
    *packet.push().unwrap() = *b"head";
    assert_eq!(&packet[..], b"headbody");
    assert!(packet.push::<61>().is_none());
    assert!(packet.pull::<9>().is_none());
    assert_eq!(packet.pull().copied(), Some(*b"head"));
    assert!(!packet.set_len(packet.capacity() + 1));
    assert!(!packet.set_window(1, pool.buffer_len()));
    assert!(!packet.set_window(usize::MAX, 2));
    assert_eq!(&packet[..], b"body");
}

#[test]
fn a_packet_may_outlive_its_pool_and_space() {
    let mut packet = pool(2).alloc().unwrap();
    assert!(packet.append(b"still here"));
    assert_eq!(&packet[..], b"still here");
}
