//! An IOMMU that will not unmap.

#![allow(unsafe_code)]

use std::ops::RangeInclusive;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::sync::Arc;
use std::{env, io};

use bnxt_dma::{Backing, DmaSpace, ForeignBuf, HostPages, Iommu, Mapping, PAGE_SIZE};

struct NeverUnmaps;

// SAFETY: it never touches or keeps the memory.
unsafe impl Iommu for NeverUnmaps {
    fn ranges(&self) -> Vec<RangeInclusive<u64>> {
        vec![0..=u64::MAX]
    }

    fn map(&self, _: u64, _: &Arc<Mapping>) -> io::Result<()> {
        Ok(())
    }

    fn pin(&self, _: u64, _: HostPages) -> io::Result<()> {
        Ok(())
    }

    fn unmap(&self, _: u64, _: usize) -> io::Result<()> {
        Err(io::ErrorKind::PermissionDenied.into())
    }
}

fn space() -> DmaSpace {
    DmaSpace::new(Arc::new(NeverUnmaps), Backing::Ordinary)
}

#[test]
fn memory_that_the_device_has_let_go_of_comes_back_but_its_iovas_do_not() {
    let space = space();
    let first = ForeignBuf::owned(&space, vec![7u8; PAGE_SIZE]).unwrap();
    let iova = first.pinned().iova();
    let memory: Vec<u8> = first.unpin(true).into_inner();
    assert_eq!(memory, [7; PAGE_SIZE]);

    let second = ForeignBuf::owned(&space, memory).unwrap();
    assert_ne!(second.pinned().iova(), iova);
    second.unpin(true);
}

#[test]
fn memory_that_the_device_may_still_use_never_comes_back() {
    const NAME: &str = "memory_that_the_device_may_still_use_never_comes_back";
    if env::var_os(NAME).is_some() {
        let space = space();
        drop(ForeignBuf::owned(&space, vec![0u8; PAGE_SIZE]).unwrap());
        return;
    }
    let child = Command::new(env::current_exe().unwrap())
        .arg(NAME)
        .env(NAME, "child")
        .current_dir(env!("CARGO_TARGET_TMPDIR"))
        .output()
        .unwrap();
    assert_eq!(child.status.signal(), Some(libc::SIGABRT));
    assert!(String::from_utf8_lossy(&child.stderr).contains("VFIO_IOMMU_UNMAP_DMA"));
}
