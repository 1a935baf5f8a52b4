//! Register access: plain loads and stores on a card, calls on a software device.

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;

use bnxt_dma::Mapping;

/// Registers that are not memory-mapped. Offsets are aligned and inside the BAR.
pub trait Registers: Send + Sync {
    /// The size of the BAR in bytes.
    fn size(&self) -> usize;
    /// Reads a register; all ones if the device is gone.
    fn read32(&self, offset: usize) -> u32;
    /// Writes a register.
    fn write32(&self, offset: usize, value: u32);
    /// Writes a doorbell in one access.
    fn write64(&self, offset: usize, value: u64);
}

/// The registers behind one base address register.
///
/// As on the bus, a read outside it gives all ones and a write there is lost.
#[derive(Clone)]
pub enum Bar {
    /// Mapped into this process.
    Mapped(Arc<Mapping>),
    /// Reached by a call.
    Trap(Arc<dyn Registers>),
}

/// Makes earlier writes to DMA memory visible before a following register write.
#[inline(always)]
fn order_memory_before_register() {
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier has no other effect. The device is outside the inner shareable domain.
    unsafe {
        std::arch::asm!("dmb oshst", options(nostack, preserves_flags));
    }
    #[cfg(not(target_arch = "aarch64"))]
    std::sync::atomic::fence(std::sync::atomic::Ordering::Release);
}

impl Bar {
    /// The size in bytes.
    pub fn size(&self) -> usize {
        match self {
            Self::Mapped(mapping) => mapping.len(),
            Self::Trap(registers) => registers.size(),
        }
    }

    fn holds<Word>(&self, offset: usize) -> bool {
        offset.is_multiple_of(size_of::<Word>())
            && offset
                .checked_add(size_of::<Word>())
                .is_some_and(|end| end <= self.size())
    }

    /// Reads a little-endian register.
    #[inline]
    pub fn read32(&self, offset: usize) -> u32 {
        match self {
            _ if !self.holds::<u32>(offset) => u32::MAX,
            Self::Mapped(mapping) => {
                // SAFETY: aligned and inside the mapping, which `self` keeps alive.
                u32::from_le(unsafe { mapping.as_ptr().add(offset).cast::<u32>().read_volatile() })
            }
            Self::Trap(registers) => registers.read32(offset),
        }
    }

    /// Writes a little-endian register, after all earlier writes to memory.
    pub fn write32(&self, offset: usize, value: u32) {
        order_memory_before_register();
        match self {
            _ if !self.holds::<u32>(offset) => {}
            // SAFETY: aligned and inside the mapping, which `self` keeps alive.
            Self::Mapped(mapping) => unsafe {
                mapping
                    .as_ptr()
                    .add(offset)
                    .cast::<u32>()
                    .write_volatile(value.to_le());
            },
            Self::Trap(registers) => registers.write32(offset, value),
        }
    }

    /// The 64-bit doorbell at `offset`, checked once, unless the BAR has no such register.
    pub fn doorbell(&self, offset: usize) -> Option<DoorbellRegister> {
        let register = match self {
            Self::Mapped(mapping) => NonNull::new(mapping.as_ptr().wrapping_add(offset).cast()),
            Self::Trap(_) => None,
        };
        self.holds::<u64>(offset).then(|| DoorbellRegister {
            register,
            offset,
            bar: self.clone(),
        })
    }
}

impl fmt::Debug for Bar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Bar({} bytes)", self.size())
    }
}

/// One doorbell register: a predictable branch and a store.
#[derive(Clone, Debug)]
pub struct DoorbellRegister {
    /// Inside `bar`'s mapping; `None` for a trap.
    register: Option<NonNull<u64>>,
    offset: usize,
    bar: Bar,
}

// SAFETY: the pointer is into a mapping that `bar` keeps alive, and any thread may ring.
unsafe impl Send for DoorbellRegister {}

impl DoorbellRegister {
    /// Writes `value` in one access, after all earlier writes to memory.
    #[inline(always)]
    pub fn ring(&self, value: u64) {
        order_memory_before_register();
        match self.register {
            // SAFETY: `Bar::doorbell` checked the alignment and the range.
            Some(register) => unsafe { register.write_volatile(value.to_le()) },
            None => self.ring_trap(value),
        }
    }

    #[cold]
    #[inline(never)]
    fn ring_trap(&self, value: u64) {
        if let Bar::Trap(registers) = &self.bar {
            registers.write64(self.offset, value);
        }
    }
}
