//! Memory that the driver did not allocate, and protection domains.

#![allow(unsafe_code)]

use std::io::Write;

use bnxt_dma::{DeviceAccess, Pinned};
use bnxt_driver::queues::{Operation, Remote, Sge};
use bnxt_driver::{Chip, MemoryKey, RemoteAccess};
use bnxt_hsi::cqe::{STATUS_OK, request_status};
use bnxt_hsi::rcfw::mr_access;
use memmap2::{Mmap, MmapMut, MmapOptions};

use crate::bench::{ALL_ACCESS, Bench, Endpoint, Host, on_both_chips};

const PAGE: usize = 4096;
const READ_ONLY: RemoteAccess = RemoteAccess {
    read: true,
    write: false,
    atomic: false,
};

/// Memory of the test's, registered with the first card.
struct Registered {
    pinned: Pinned,
    key: MemoryKey,
    address: u64,
}

impl Registered {
    fn at(&self, offset: usize) -> Remote {
        Remote {
            address: self.address + offset as u64,
            key: self.key.0,
        }
    }
}

/// The first card holds the memory, and the second reads and writes it.
struct Scene<'a> {
    bench: &'a mut Bench,
    hosts: [Host; 2],
    ends: [Endpoint; 2],
}

impl<'a> Scene<'a> {
    fn new(bench: &'a mut Bench) -> Self {
        let mut hosts = bench.hosts();
        let ends = Endpoint::pair(&mut hosts, ALL_ACCESS, 4, 16);
        Self { bench, hosts, ends }
    }

    fn pin(&self, bytes: *const [u8], access: DeviceAccess) -> Result<Pinned, bnxt_dma::Error> {
        let dma = self.hosts[0].device.dma();
        // SAFETY: the cards run only inside `perform`, while no test borrows the bytes.
        unsafe { dma.pin(bytes.cast(), bytes.len(), access) }
    }

    /// Work requests call the first byte by its own address plus `shift`.
    fn register(&mut self, bytes: *const [u8], access: RemoteAccess, shift: u64) -> Registered {
        let local = match access.write {
            true => DeviceAccess::ReadWrite,
            false => DeviceAccess::Read,
        };
        let pinned = self.pin(bytes, local).unwrap();
        let (host, address) = (&mut self.hosts[0], bytes.addr() as u64 + shift);
        let key = host
            .device
            .register_pinned(host.pd, &pinned, address, access);
        Registered {
            pinned,
            key: key.unwrap(),
            address,
        }
    }

    fn deregister(&mut self, region: Registered) {
        self.hosts[0].device.deregister_mr(region.key).unwrap();
        region.pinned.release();
    }

    /// Has the second card do `operation` with a copy of `bytes`, and returns that copy.
    #[track_caller]
    fn perform(&mut self, operation: Operation, bytes: &[u8]) -> Vec<u8> {
        let (mut bytes, Host { device, pd, .. }) = (bytes.to_vec(), &mut self.hosts[1]);
        let (start, len) = (bytes.as_mut_ptr(), bytes.len());
        // SAFETY: the copy is left alone until it is unpinned.
        let pinned = unsafe { device.dma().pin_lasting(start, len) }.unwrap();
        let address = start.addr() as u64;
        let key = (device.register_pinned(*pd, &pinned, address, RemoteAccess::default())).unwrap();
        let data = Sge {
            address,
            len: len as u32,
            key: key.0,
        };
        assert_eq!(self.ends[1].perform(self.bench, operation, data), STATUS_OK);
        device.deregister_mr(key).unwrap();
        pinned.release();
        bytes
    }

    #[track_caller]
    fn read(&mut self, from: Remote, len: usize) -> Vec<u8> {
        self.perform(Operation::Read(from), &vec![0xee; len])
    }

    #[track_caller]
    fn write(&mut self, to: Remote, bytes: &[u8]) {
        self.perform(Operation::Write(to), bytes);
    }
}

fn pattern(len: usize, seed: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251 + seed) as u8).collect()
}

fn read_only_file(bytes: &[u8]) -> Mmap {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    // SAFETY: the file has no name, so nothing else changes it.
    unsafe { Mmap::map(&file) }.unwrap()
}

#[test]
fn unaligned_heap_and_stack_are_written_and_read_in_place() {
    on_both_chips(|bench| {
        let mut scene = Scene::new(bench);
        let (mut heap, mut stack) = (vec![0; 10_000], [0; 10_000]);
        for memory in [&mut heap[..], &mut stack[..]] {
            let region = scene.register(&raw mut memory[3..9_998], ALL_ACCESS, 0);
            scene.write(region.at(0), &pattern(9_995, 1));
            assert_eq!(scene.read(region.at(5), 9_990), pattern(9_995, 1)[5..]);
            scene.deregister(region);
            assert_eq!(memory, [&[0; 3], &*pattern(9_995, 1), &[0; 2]].concat());
        }
    });
}

#[test]
fn a_region_outlives_one_that_overlaps_it() {
    on_both_chips(|bench| {
        let (mut scene, mut memory) = (Scene::new(bench), vec![0; 3 * PAGE]);
        let whole = &raw mut memory[..];
        let [first, second] = [0, 7 << 30].map(|shift| scene.register(whole, ALL_ACCESS, shift));
        scene.write(first.at(PAGE), b"both see this");
        scene.deregister(first);
        assert_eq!(scene.read(second.at(PAGE), 13), b"both see this");
        scene.deregister(second);
    });
}

#[test]
fn a_read_only_file_is_served_and_never_written() {
    on_both_chips(|bench| {
        let (mut scene, file) = (Scene::new(bench), read_only_file(&pattern(20_000, 2)));
        let region = scene.register(&raw const file[..], READ_ONLY, 0);
        let rights = scene.bench.values("REGISTER_MR", "access");
        assert_eq!(rights, [u64::from(mr_access::REMOTE_READ)]);
        assert_eq!(scene.read(region.at(0), 20_000), pattern(20_000, 2));

        let Host { device, pd, .. } = &mut scene.hosts[0];
        let error = device.register_pinned(*pd, &region.pinned, region.address, ALL_ACCESS);
        assert!(error.unwrap_err().to_string().contains("read-only"));

        let source = [1; 8];
        let Host { device, pd, .. } = &mut scene.hosts[1];
        // SAFETY: the card only reads it.
        let pinned = unsafe { device.dma().pin(source.as_ptr(), 8, DeviceAccess::Read) }.unwrap();
        let address = source.as_ptr().addr() as u64;
        let key = (device.register_pinned(*pd, &pinned, address, READ_ONLY)).unwrap();
        let into_file = Sge {
            address: region.address,
            len: 8,
            key: region.key.0,
        };
        let read = Operation::Read(Remote {
            address,
            key: key.0,
        });
        assert_eq!(
            scene.ends[0].perform(scene.bench, read, into_file),
            request_status::LOCAL_PROTECTION
        );
    });
}

#[test]
fn scattered_offsets_of_a_sparse_16_gib_region_in_small_pages_are_reached() {
    const LEN: usize = 16 << 30;
    const MOVED: usize = 3 * PAGE;
    let mut bench = Bench::new(Chip::P7);
    let mut scene = Scene::new(&mut bench);
    let mut options = MmapOptions::new();
    let mut memory = options.len(LEN).no_reserve_swap().map_anon().unwrap();
    // An address that agrees with the IOVA only within a page rules hugepages out.
    let region = scene.register(&raw mut memory[..], ALL_ACCESS, PAGE as u64);
    let paging = scene.bench.values("REGISTER_MR", "log2_pg_size_lvl");
    assert_eq!(paging, [12 << 2 | 2]);

    // Across the edges of a table, of a directory page and of 32 bits; then anywhere.
    let edges = [2 << 20, 1 << 30, 1 << 32].map(|edge| edge - 5000);
    let others = (1..16).map(|gib| (gib << 30) + gib * 7_654_321);
    let offsets: Vec<usize> = ([0, LEN - MOVED].into_iter().chain(edges).chain(others)).collect();
    for (seed, &offset) in offsets.iter().enumerate() {
        scene.write(region.at(offset), &pattern(MOVED, seed));
    }
    for (seed, &offset) in offsets.iter().enumerate() {
        assert_eq!(scene.read(region.at(offset), MOVED), pattern(MOVED, seed));
        assert_eq!(memory[offset..][..MOVED], pattern(MOVED, seed));
    }
    scene.deregister(region);
}

#[test]
fn a_program_survives_taking_registered_memory_away() {
    on_both_chips(|bench| {
        let (mut scene, mut memory) = (Scene::new(bench), MmapMut::map_anon(3 * PAGE).unwrap());
        let region = scene.register(&raw mut memory[..], ALL_ACCESS, 0);
        // A hole might be filled by another test's memory; a page without rights cannot be.
        let middle = (&raw mut memory[PAGE]).cast();
        // SAFETY: the page is the test's own, and is not used again.
        assert_eq!(unsafe { libc::mprotect(middle, PAGE, libc::PROT_NONE) }, 0);
        scene.write(region.at(100), &[7; 2 * PAGE]);
        let expected = [&[7; PAGE - 100][..], &[0; PAGE], &[7; 100]].concat();
        assert_eq!(scene.read(region.at(100), 2 * PAGE), expected);
        scene.deregister(region);
    });
}

#[test]
fn what_cannot_be_pinned_is_refused_with_its_cause() {
    let mut bench = Bench::new(Chip::P5);
    let (scene, file) = (Scene::new(&mut bench), read_only_file(b"text"));
    let range = |address, len| std::ptr::slice_from_raw_parts(address as *const u8, len);
    for (bytes, cause, code) in [
        (&raw const file[..], "is not writable", libc::EFAULT),
        (range(PAGE, 1), "nothing is mapped at 0x1000", libc::EFAULT),
        (range(PAGE, 0), "no range of memory", libc::EINVAL),
        (range(PAGE, usize::MAX), "no range of memory", libc::EINVAL),
        (range(PAGE, 1 << 62), "has room", libc::ENOMEM),
    ] {
        let error = scene.pin(bytes, DeviceAccess::ReadWrite).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(error.os_error(), code, "{error}");
    }
}

#[test]
fn released_iovas_are_used_again_and_dropped_ones_are_not() {
    let mut bench = Bench::new(Chip::P5);
    let (scene, memory) = (Scene::new(&mut bench), vec![0; PAGE]);
    let pin = || {
        scene
            .pin(&raw const memory[..], DeviceAccess::Read)
            .unwrap()
    };
    let first = pin();
    let iova = first.iova();
    first.release();
    assert_eq!(pin().iova(), iova);
    assert_ne!(pin().iova(), iova);
}

#[test]
fn a_protection_domain_is_freed_once_and_only_without_regions() {
    let mut bench = Bench::new(Chip::P5);
    let (mut scene, memory) = (Scene::new(&mut bench), vec![0; PAGE]);
    let (region, pd) = (
        scene.register(&raw const memory[..], READ_ONLY, 0),
        scene.hosts[0].pd,
    );
    let error = scene.hosts[0].device.free_pd(pd).unwrap_err();
    assert!(error.to_string().contains("still has a memory region"));
    scene.deregister(region);

    let device = &mut scene.hosts[0].device;
    // More than there are at once.
    for _ in 0..70_000 {
        let pd = device.alloc_pd().unwrap();
        device.free_pd(pd).unwrap();
        assert!(device.free_pd(pd).is_err());
    }
}
