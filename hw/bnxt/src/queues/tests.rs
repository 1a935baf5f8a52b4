use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use bnxt_dma::{Backing, DmaSpace, NoDevice, PAGE_SIZE};
use bnxt_hsi::doorbell::{Doorbell, Kind};
use bnxt_hsi::wqe::page_entry::{LAST, NEXT_TO_LAST, VALID};
use bnxt_vfio::{Bar, Registers};

use super::*;

const FIFO_DEPTH: u32 = 1000;
const MODES: [WqeMode; 2] = [WqeMode::Static, WqeMode::Variable];

/// Keeps the doorbells, and shows a FIFO that drains by 100 entries at each look.
#[derive(Default)]
pub(crate) struct Doorbells {
    rung: Mutex<Vec<Doorbell>>,
    level: AtomicU32,
    looks: AtomicU32,
}

impl Registers for Doorbells {
    fn size(&self) -> usize {
        PAGE_SIZE
    }

    fn read32(&self, _: usize) -> u32 {
        self.looks.fetch_add(1, Relaxed);
        let level = self.level.load(Relaxed);
        self.level.store(level.saturating_sub(100), Relaxed);
        FIFO_DEPTH.saturating_sub(level) << 4
    }

    fn write32(&self, _: usize, _: u32) {}

    fn write64(&self, _: usize, value: u64) {
        self.rung.lock().unwrap().push(Doorbell(value));
    }
}

pub(crate) fn writer() -> (DoorbellWriter, Arc<Doorbells>) {
    let doorbells = Arc::new(Doorbells::default());
    let bar = Bar::Trap(doorbells.clone());
    let register = bar.doorbell(0).unwrap();
    let pacing = Pacing {
        bar,
        offset: 8,
        depth: FIFO_DEPTH,
        room_mask: 0xffff0,
        room_shift: 4,
    };
    (DoorbellWriter::new(register, Some(pacing)), doorbells)
}

pub(crate) fn space() -> DmaSpace {
    DmaSpace::new(Arc::new(NoDevice::default()), Backing::Ordinary)
}

fn send_ring(wqe_mode: WqeMode, depth: u32) -> SendRing {
    let shape = SendShape {
        depth,
        sges: 1,
        inline: 0,
        reliable: true,
    };
    SendRing::new(
        &space(),
        Format {
            wqe_mode,
            msn_table: false,
        },
        shape,
    )
    .unwrap()
}

fn post(ring: &mut SendRing) -> Position {
    ring.post(&Request::new(Operation::Send), Sge::at(0x1000, 1))
}

#[test]
fn page_lists_take_the_lowest_level_that_holds_them() {
    const DATA: u64 = 0x7_0000_0000;
    let page = |index: usize| DATA + (index * PAGE_SIZE) as u64;
    let list = |len, usage| PageList::build(&space(), DATA, len, 12, usage, 0).unwrap();
    let entries = |list: &PageList, indices: RangeInclusive<usize>| -> Vec<u64> {
        indices
            .map(|index| list.tables().load_u64(index * 8))
            .collect()
    };
    let single = list(PAGE_SIZE, PageUse::Ring).address();
    assert_eq!((single.level, single.iova), (0, DATA));

    let plain = list(PAGE_SIZE + 1, PageUse::Plain);
    assert_eq!(
        entries(&plain, 0..=2),
        [page(0) | VALID, page(1) | VALID, 0]
    );
    assert_eq!(list(512 * PAGE_SIZE, PageUse::Ring).address().level, 1);

    let long = list(513 * PAGE_SIZE, PageUse::Ring);
    let tables = long.tables().iova();
    assert_eq!(
        (long.address().level, long.address().iova),
        (2, tables + 0x2000)
    );
    assert_eq!(
        entries(&long, 1024..=1025),
        [tables | VALID, (tables + 0x1000) | VALID]
    );
    let marked = [
        page(510) | VALID,
        page(511) | VALID | NEXT_TO_LAST,
        page(512) | VALID | LAST,
    ];
    assert_eq!(entries(&long, 510..=512), marked);
}

#[test]
fn the_epoch_flips_at_each_wrap_and_indices_count_wqes_modulo_the_size() {
    for (mode, units_per_wqe) in MODES.into_iter().zip([1, 3]) {
        let (mut ring, (mut writer, doorbells)) = (send_ring(mode, 2), writer());
        ring.set_id(9);
        let size = ring.size();
        for count in 1..=3 * size {
            post(&mut ring);
            ring.ring(&mut writer);
            let units = count * units_per_wqe;
            let expected = Doorbell::roce(Kind::Sq, 9)
                .with_index(units % size)
                .with_epoch(units / size % 2 == 1);
            assert_eq!(doorbells.rung.lock().unwrap().pop(), Some(expected));
            assert_eq!(ring.count_before((count % size) as u16), Some(1));
            assert_eq!(ring.count_before(((count + 1) % size) as u16), None);
            ring.retire(1);
        }
    }
}

#[test]
fn a_failed_cqe_counts_wqes_in_static_mode_and_names_a_slot_in_variable_mode() {
    for (mode, second, nothing) in [(WqeMode::Static, 2, 0), (WqeMode::Variable, 3, 4)] {
        let mut ring = send_ring(mode, 3);
        let positions = [(); 3].map(|()| post(&mut ring));
        let blamed = |index| ring.count_before_failed(index, |number| positions[number as usize]);
        assert_eq!((blamed(second), blamed(nothing)), (Some(1), None));
    }
}

#[test]
fn a_poll_counts_its_entries_through_wraps() {
    let (mut cq, (mut writer, _)) = (CompletionRing::new(&space(), 1).unwrap(), writer());
    for entries in [0, 5, 3 * cq.size() as usize, 1] {
        cq.begin_poll();
        for _ in 0..entries {
            cq.advance(&mut writer);
        }
        assert_eq!(cq.polled(), entries);
    }
}

#[test]
fn pacing_looks_rarely_when_calm_and_waits_with_a_bound_when_congested() {
    let (mut writer, doorbells) = writer();
    let mut looks_during = |count| {
        (0..count).for_each(|_| writer.ring(Doorbell::roce(Kind::Sq, 1)));
        doorbells.looks.swap(0, Relaxed)
    };
    assert_eq!(looks_during(1024), 2);
    doorbells.level.store(700, Relaxed);
    assert_eq!(looks_during(1), 6, "until the level is 200");
    doorbells.level.store(u32::MAX, Relaxed);
    assert_eq!(looks_during(2), 64, "each doorbell now looks, and gives up");
    doorbells.level.store(0, Relaxed);
    assert_eq!(looks_during(1023), 10, "the interval doubles");
    assert_eq!(doorbells.rung.lock().unwrap().len(), 2050);
}
