//! What the CPU says about its L3 monitoring.

use crate::Error;
use crate::machine::Machine;
use crate::reading::BASE_WIDTH;
use crate::source::Event;

const LEAF_VENDOR: u32 = 0;
const LEAF_MODEL: u32 = 1;
const LEAF_FEATURES: u32 = 7;
const LEAF_MONITORING: u32 = 0xf;
const SUBLEAF_L3: u32 = 1;
const HAS_MONITORING: u32 = 1 << 12;
const HAS_L3_MONITORING: u32 = 1 << 1;
/// The two bits above are the counter's flags.
const MAX_WIDTH: u32 = 62;
const BROADWELL_SERVER: u32 = 0x4f;
const SKYLAKE_SERVER: u32 = 0x55;
const LAST_MISCOUNTING_STEPPING: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Capabilities {
    pub intel: bool,
    pub bytes_per_unit: u64,
    /// RMID 0 included.
    pub rmids: u32,
    /// How many of them, from 0, count traffic truly.
    pub sound_rmids: u32,
    /// Of the traffic counters.
    pub width: u32,
    events: u32,
}

impl Capabilities {
    pub fn detect(machine: &dyn Machine) -> Result<Self, Error> {
        let require = |holds, otherwise| {
            if holds {
                Ok(())
            } else {
                Err(Error::Unsupported(otherwise))
            }
        };
        // A leaf above the highest returns another leaf's values, so the order of checks matters.
        let [highest_leaf, vendor, ..] = machine.cpuid(LEAF_VENDOR, 0);
        require(highest_leaf >= LEAF_MONITORING, "CPUID has no leaf 0xF")?;
        let [_, features, ..] = machine.cpuid(LEAF_FEATURES, 0);
        require(
            features & HAS_MONITORING != 0,
            "bit 12 of EBX in CPUID leaf 7 is clear",
        )?;
        let [.., resources] = machine.cpuid(LEAF_MONITORING, 0);
        require(
            resources & HAS_L3_MONITORING != 0,
            "CPUID leaf 0xF lists no L3",
        )?;
        let [eax, bytes_per_unit, highest_rmid, events] =
            machine.cpuid(LEAF_MONITORING, SUBLEAF_L3);

        let vendor = &vendor.to_le_bytes();
        let intel = vendor == b"Genu";
        let [signature, ..] = machine.cpuid(LEAF_MODEL, 0);
        let nibble = |index: u32| signature >> (4 * index) & 0xf;
        let (stepping, model, family) = (nibble(0), nibble(4) << 4 | nibble(1), nibble(2));
        let is = |wanted| intel && family == 6 && model == wanted;
        require(
            !(is(SKYLAKE_SERVER) && stepping <= LAST_MISCOUNTING_STEPPING),
            "Skylake servers up to stepping 4 miscount, and Linux turns it off on them too",
        )?;

        let extra_width = match (eax & 0xff, vendor) {
            (0, b"Auth") => 20,
            (0, b"Hygo") => 8,
            (extra, _) if BASE_WIDTH + extra > MAX_WIDTH => 0,
            (extra, _) => extra,
        };
        let rmids = highest_rmid.saturating_add(1);
        let found = Self {
            intel,
            bytes_per_unit: bytes_per_unit.into(),
            rmids,
            // These two need a correction factor for the traffic of high RMIDs, at most the top third.
            sound_rmids: if is(SKYLAKE_SERVER) || is(BROADWELL_SERVER) {
                rmids / 3 * 2
            } else {
                rmids
            },
            width: BASE_WIDTH + extra_width,
            events,
        };
        require(
            found.counts(Event::Occupancy) && bytes_per_unit != 0,
            "CPUID leaf 0xF lists no occupancy event",
        )?;
        Ok(found)
    }

    pub fn counts(&self, event: Event) -> bool {
        self.events >> (event as u32 - 1) & 1 != 0
    }
}
