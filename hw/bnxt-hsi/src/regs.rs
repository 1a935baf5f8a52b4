//! PCI identity and registers.

/// Broadcom's PCI vendor id.
pub const VENDOR_ID: u16 = 0x14e4;

/// A generation of the card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chip {
    /// BCM575xx.
    P5,
    /// BCM576xx.
    P7,
}

impl Chip {
    /// The generation of a physical function, whole or partitioned, by its PCI device id.
    pub const fn of_physical_function(device_id: u16) -> Option<Self> {
        match device_id {
            0x1750..=0x1752 | 0x1800..=0x1805 => Some(Self::P5),
            0x1760..=0x1763 => Some(Self::P7),
            _ => None,
        }
    }

    /// The generation of a virtual function, by its PCI device id.
    pub const fn of_virtual_function(device_id: u16) -> Option<Self> {
        match device_id {
            0x1806..=0x1809 => Some(Self::P5),
            0x1819 | 0x181b => Some(Self::P7),
            _ => None,
        }
    }

    /// The generation of a function of either kind, by its PCI device id.
    pub fn of_function(device_id: u16) -> Option<Self> {
        Self::of_physical_function(device_id).or(Self::of_virtual_function(device_id))
    }

    /// The generation by the `chip_num` of `VER_GET`.
    pub const fn of_chip_number(number: u16) -> Option<Self> {
        match number {
            0x1750..=0x1752 => Some(Self::P5),
            0x1760 => Some(Self::P7),
            _ => None,
        }
    }

    /// Both the device id and the `chip_num` of the BCM57508 or BCM57608.
    pub const fn flagship_id(self) -> u16 {
        match self {
            Self::P5 => 0x1750,
            Self::P7 => 0x1760,
        }
    }

    /// The depth of the doorbell FIFO, if firmware does not report it.
    pub const fn doorbell_fifo_depth(self) -> u32 {
        match self {
            Self::P5 => 0x2c00,
            Self::P7 => 0x8000,
        }
    }
}

/// The BAR of the firmware channels and register windows.
pub const CONTROL_BAR: u8 = 0;
/// The BAR of the doorbells.
pub const DOORBELL_BAR: u8 = 2;
/// Where a P5 physical function's first doorbell page lies. P7 reports it in `FUNC_QCFG`.
pub const P5_DOORBELL_OFFSET: usize = 0x1_0000;
/// The same of a P5 virtual function.
pub const P5_VF_DOORBELL_OFFSET: usize = 0x4000;

/// Where an HWRM request is written.
pub const HWRM_WINDOW: usize = 0;
/// Writing 1 here submits the request in the window.
pub const HWRM_TRIGGER: usize = 0x100;
/// Where a request to the coprocessor is written.
pub const COPROCESSOR_WINDOW: usize = 0xa00;
/// Writing 1 here submits that request.
pub const COPROCESSOR_TRIGGER: usize = 0xb00;
/// Firmware's status word, on a card without the [`STATUS_LOCATOR`].
pub const FALLBACK_STATUS: usize = 0x520;

/// A 4 KiB view in BAR0 of the chip's internal register space, the GRC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GrcWindow {
    /// The register that chooses the page.
    pub selector: usize,
    /// Where the page appears.
    pub base: usize,
}

impl GrcWindow {
    /// The length of a window.
    pub const SIZE: usize = 0x1000;
    /// The window that by custom shows the doorbell FIFO's register.
    pub const PACING: Self = Self {
        selector: 0x404,
        base: 0x2000,
    };
    /// The window through which, by custom, the chip is reset.
    pub const RESET: Self = Self::PACING;
    /// The window that by custom shows the health registers.
    pub const HEALTH: Self = Self {
        selector: 0x408,
        base: 0x3000,
    };

    /// What to write to the selector to see `address`.
    pub const fn page_of(address: u32) -> u32 {
        address & !(Self::SIZE as u32 - 1)
    }

    /// Where in BAR0 `address` then appears.
    pub const fn offset_of(self, address: u32) -> usize {
        self.base + address as usize % Self::SIZE
    }
}

/// Where firmware says that a register is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    /// An offset in PCI configuration space.
    Config(u32),
    /// An address to see through a [`GrcWindow`].
    Grc(u32),
    /// An offset in the [`CONTROL_BAR`].
    ControlBar(u32),
    /// An offset in the [`DOORBELL_BAR`].
    DoorbellBar(u32),
}

impl Location {
    const SPACE_MASK: u32 = 3;

    /// Reads the form that replies use.
    pub const fn decode(word: u32) -> Self {
        let address = word & !Self::SPACE_MASK;
        match word & Self::SPACE_MASK {
            0 => Self::Config(address),
            1 => Self::Grc(address),
            2 => Self::ControlBar(address),
            _ => Self::DoorbellBar(address),
        }
    }

    /// The form that replies use.
    pub const fn encode(self) -> u32 {
        match self {
            Self::Config(address) => address,
            Self::Grc(address) => address | 1,
            Self::ControlBar(address) => address | 2,
            Self::DoorbellBar(address) => address | 3,
        }
    }
}

/// The GRC address of two words: a signature, then the [`Location`] of firmware's status word.
pub const STATUS_LOCATOR: u32 = 0x0310_01f0;
/// The signature at [`STATUS_LOCATOR`].
pub const STATUS_SIGNATURE: u32 = 0x0048_4353 << 8;
/// The bits that hold the signature; the rest are a version.
pub const STATUS_SIGNATURE_MASK: u32 = 0xffff_ff00;

/// Firmware's status word.
pub mod firmware_status {
    /// The code: below [`HEALTHY`] while booting, above it after an error.
    pub const CODE_MASK: u32 = 0xffff;
    /// Firmware is running.
    pub const HEALTHY: u32 = 0x8000;
    /// Firmware is recovering from an error by itself.
    pub const RECOVERING: u32 = 1 << 22;
}
