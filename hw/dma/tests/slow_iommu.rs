//! An IOMMU that takes its time, as it does to pin gigabytes.

#![allow(unsafe_code)]

use std::ops::RangeInclusive;
use std::sync::{Arc, Barrier};
use std::{io, thread};

use bnxt_dma::{Backing, DmaSpace, HostPages, Iommu, Mapping, PAGE_SIZE};

const LARGE: usize = 8 << 20;

/// Meets another thread as it starts to map or unmap a large region, and again before it ends.
struct Slow(Barrier);

impl Slow {
    fn linger(&self, len: usize) -> io::Result<()> {
        if len == LARGE {
            self.0.wait();
            self.0.wait();
        }
        Ok(())
    }
}

// SAFETY: it never touches or keeps the memory.
unsafe impl Iommu for Slow {
    fn ranges(&self) -> Vec<RangeInclusive<u64>> {
        vec![0..=u64::MAX]
    }

    fn map(&self, _: u64, memory: &Arc<Mapping>) -> io::Result<()> {
        self.linger(memory.len())
    }

    fn pin(&self, _: u64, _: HostPages) -> io::Result<()> {
        Ok(())
    }

    fn unmap(&self, _: u64, len: usize) -> io::Result<()> {
        self.linger(len)
    }
}

#[test]
fn a_large_buffer_that_comes_or_goes_holds_up_no_small_one() {
    let iommu = Arc::new(Slow(Barrier::new(2)));
    let space = DmaSpace::new(iommu.clone(), Backing::Ordinary);
    space.reserve(PAGE_SIZE, "test").unwrap();
    let small_region = space.mapped();
    thread::scope(|scope| {
        scope.spawn(|| space.alloc_apart(LARGE, "test").unwrap().release());
        for _ in ["map", "unmap"] {
            iommu.0.wait();
            space.alloc(PAGE_SIZE, "test").unwrap().release();
            iommu.0.wait();
        }
    });
    assert_eq!(space.mapped(), small_region);
}
