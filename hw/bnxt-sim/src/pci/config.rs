//! PCI configuration space: a type 0 header, and the capabilities that the card has.

use bnxt_hsi::regs::{self, Chip};

use super::vpd;
use crate::profile;
use crate::role::Role;
use crate::wire::Mac;

const VENDOR: usize = 0x00;
const DEVICE: usize = 0x02;
const COMMAND: usize = 0x04;
const STATUS: usize = 0x06;
const CLASS_AND_REVISION: usize = 0x08;
const CACHE_LINE_SIZE: usize = 0x0c;
const FIRST_BAR: usize = 0x10;
const SUBSYSTEM_VENDOR: usize = 0x2c;
const SUBSYSTEM: usize = 0x2e;
const CAPABILITIES: usize = 0x34;
const INTERRUPT_LINE: usize = 0x3c;

const COMMAND_MEMORY: u16 = 1 << 1;
const COMMAND_BUS_MASTER: u16 = 1 << 2;
/// Also parity and system error reporting, and the legacy interrupt's mask.
const COMMAND_WRITABLE: u16 = COMMAND_MEMORY | COMMAND_BUS_MASTER | 1 << 6 | 1 << 8 | 1 << 10;
const STATUS_HAS_CAPABILITIES: u16 = 1 << 4;
const ETHERNET_CONTROLLER: u32 = 0x0200_0011;
const BAR_64_BIT_PREFETCHABLE: u64 = 0xc;

const POWER: usize = 0x48;
const VPD: usize = 0x50;
const MSIX: usize = 0xa0;
const EXPRESS: usize = 0xac;
/// Each capability's place and id.
const CAPABILITY_LIST: [(usize, u8); 4] =
    [(POWER, 0x01), (VPD, 0x03), (MSIX, 0x11), (EXPRESS, 0x10)];

const POWER_VERSION: usize = POWER + 2;
const POWER_CONTROL: usize = POWER + 4;
const POWER_STATE_MASK: u16 = 3;
const POWER_KEEPS_STATE_IN_D3: u16 = 1 << 3;

const VPD_ADDRESS: usize = VPD + 2;
const VPD_DATA: usize = VPD + 4;
/// Cleared by the host to ask for a read, and set by the card when the data is there.
const VPD_FLAG: u16 = 1 << 15;

const MSIX_CONTROL: usize = MSIX + 2;
const MSIX_TABLE: usize = MSIX + 4;
const MSIX_PENDING: usize = MSIX + 8;
const MSIX_ENABLE: u16 = 1 << 15;
const MSIX_MASK_ALL: u16 = 1 << 14;

const EXPRESS_FLAGS: usize = EXPRESS + 0x02;
const DEVICE_CAPABILITIES: usize = EXPRESS + 0x04;
const DEVICE_CONTROL: usize = EXPRESS + 0x08;
const LINK_CAPABILITIES: usize = EXPRESS + 0x0c;
const LINK_CONTROL: usize = EXPRESS + 0x10;
const LINK_STATUS: usize = EXPRESS + 0x12;
const DEVICE_CONTROL_2: usize = EXPRESS + 0x28;
const VERSION_2_ENDPOINT: u16 = 2;
/// Function-level reset, role-based error reporting and 512-byte payloads.
const DEVICE_ABILITIES: u32 = 1 << 28 | 1 << 15 | 2;
/// Relaxed ordering, no snoop and 512-byte read requests.
const DEVICE_CONTROL_DEFAULT: u16 = 0x2810;
const DEVICE_CONTROL_RESET: u16 = 1 << 15;
const ATOMIC_REQUESTER: u16 = 1 << 6;
const SIXTEEN_LANES_AT_16_GT: u16 = 16 << 4 | 4;

const SERIAL_NUMBER: usize = 0x100;
/// Extended capability 3, version 1, the last.
const SERIAL_NUMBER_HEADER: u32 = 1 << 16 | 3;

pub(crate) struct WriteEffect {
    pub wants_reset: bool,
}

pub(crate) struct ConfigSpace {
    bytes: Vec<u8>,
    /// The bits of each byte that a write can change.
    writable: Vec<u8>,
    /// What `bytes` holds after a reset.
    initial: Vec<u8>,
    vpd: Vec<u8>,
    is_bus_master: bool,
    was_bus_master: bool,
}

impl ConfigSpace {
    pub const SIZE: usize = 4096;
    /// Each BAR's index and size.
    pub const BARS: [(u8, usize); 3] = [
        (regs::CONTROL_BAR, profile::CONTROL_BAR_SIZE),
        (regs::DOORBELL_BAR, profile::DOORBELL_BAR_SIZE),
        (profile::MSIX_BAR, profile::MSIX_BAR_SIZE),
    ];

    pub fn new(chip: Chip, role: Role, mac: Mac) -> Self {
        let mut space = Self {
            bytes: vec![0; Self::SIZE],
            writable: vec![0; Self::SIZE],
            initial: Vec::new(),
            vpd: vpd::build(mac),
            is_bus_master: false,
            was_bus_master: false,
        };
        space.define_header(role.device_id(chip));
        space.define_capabilities(role);
        let [a, b, c, d, e, f] = mac;
        space.define32(SERIAL_NUMBER, SERIAL_NUMBER_HEADER, 0);
        space.define(SERIAL_NUMBER + 4, [f, e, d, 0xfe, 0xff, c, b, a], [0; 8]);
        space.initial = space.bytes.clone();
        space
    }

    pub fn reset(&mut self) {
        self.bytes.copy_from_slice(&self.initial);
        (self.is_bus_master, self.was_bus_master) = (false, false);
    }

    fn define_header(&mut self, device_id: u16) {
        for (vendor, device) in [(VENDOR, DEVICE), (SUBSYSTEM_VENDOR, SUBSYSTEM)] {
            self.define16(vendor, regs::VENDOR_ID, 0);
            self.define16(device, device_id, 0);
        }
        self.define16(COMMAND, 0, COMMAND_WRITABLE);
        self.define16(STATUS, STATUS_HAS_CAPABILITIES, 0);
        self.define32(CLASS_AND_REVISION, ETHERNET_CONTROLLER, 0);
        self.define(CACHE_LINE_SIZE, [0], [u8::MAX]);
        self.define(INTERRUPT_LINE, [0], [u8::MAX]);
        for (index, size) in Self::BARS {
            let offset = FIRST_BAR + usize::from(index) * size_of::<u32>();
            let address_bits = !(size as u64 - 1);
            self.define(
                offset,
                BAR_64_BIT_PREFETCHABLE.to_le_bytes(),
                address_bits.to_le_bytes(),
            );
        }
    }

    fn define_capabilities(&mut self, role: Role) {
        let mut link = CAPABILITIES;
        for (offset, id) in CAPABILITY_LIST {
            self.bytes[link] = offset as u8;
            self.bytes[offset] = id;
            link = offset + 1;
        }
        self.define16(POWER_VERSION, 3, 0);
        self.define16(POWER_CONTROL, POWER_KEEPS_STATE_IN_D3, POWER_STATE_MASK);
        self.define16(VPD_ADDRESS, 0, u16::MAX);

        let bar = u32::from(profile::MSIX_BAR);
        self.define16(
            MSIX_CONTROL,
            role.msix_vectors() - 1,
            MSIX_ENABLE | MSIX_MASK_ALL,
        );
        self.define32(MSIX_TABLE, bar, 0);
        self.define32(MSIX_PENDING, (profile::MSIX_BAR_SIZE as u32 / 2) | bar, 0);

        self.define16(EXPRESS_FLAGS, VERSION_2_ENDPOINT, 0);
        self.define32(DEVICE_CAPABILITIES, DEVICE_ABILITIES, 0);
        self.define16(DEVICE_CONTROL, DEVICE_CONTROL_DEFAULT, u16::MAX);
        self.define16(LINK_CAPABILITIES, SIXTEEN_LANES_AT_16_GT, 0);
        self.define16(LINK_CONTROL, 0, u16::MAX);
        self.define16(LINK_STATUS, SIXTEEN_LANES_AT_16_GT, 0);
        if !role.is_virtual() {
            self.define16(DEVICE_CONTROL_2, 0, u16::MAX);
        }
    }

    fn define<const N: usize>(&mut self, offset: usize, value: [u8; N], writable: [u8; N]) {
        self.bytes[offset..][..N].copy_from_slice(&value);
        self.writable[offset..][..N].copy_from_slice(&writable);
    }

    fn define16(&mut self, offset: usize, value: u16, writable: u16) {
        self.define(offset, value.to_le_bytes(), writable.to_le_bytes());
    }

    fn define32(&mut self, offset: usize, value: u32, writable: u32) {
        self.define(offset, value.to_le_bytes(), writable.to_le_bytes());
    }

    fn word(&self, offset: usize) -> u16 {
        u16::from_le_bytes([self.bytes[offset], self.bytes[offset + 1]])
    }

    /// What lies outside reads as ones.
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        copy_or_ones(&self.bytes, offset, into);
    }

    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> WriteEffect {
        let places = self.bytes.iter_mut().zip(&self.writable).skip(offset);
        for ((byte, writable), value) in places.zip(bytes) {
            *byte = *byte & !writable | value & writable;
        }
        let vpd_address = self.word(VPD_ADDRESS);
        if vpd_address & VPD_FLAG == 0 {
            let data = &mut self.bytes[VPD_DATA..][..size_of::<u32>()];
            copy_or_ones(&self.vpd, vpd_address.into(), data);
            self.define16(VPD_ADDRESS, vpd_address | VPD_FLAG, u16::MAX);
        }
        self.is_bus_master = self.word(COMMAND) & COMMAND_BUS_MASTER != 0;
        self.was_bus_master |= self.is_bus_master;
        WriteEffect {
            wants_reset: self.word(DEVICE_CONTROL) & DEVICE_CONTROL_RESET != 0,
        }
    }

    #[inline]
    pub fn is_bus_master(&self) -> bool {
        self.is_bus_master
    }

    /// Whether DMA has been allowed since the last reset. A driver that then stops it means to.
    pub fn was_bus_master(&self) -> bool {
        self.was_bus_master
    }

    pub fn requests_atomics(&self) -> bool {
        self.word(DEVICE_CONTROL_2) & ATOMIC_REQUESTER != 0
    }

    pub fn set_bus_master(&mut self, enabled: bool) {
        self.set_bit(COMMAND, COMMAND_BUS_MASTER, enabled);
    }

    pub fn enable_memory(&mut self) {
        self.set_bit(COMMAND, COMMAND_MEMORY, true);
    }

    pub fn set_msix(&mut self, enabled: bool) {
        self.set_bit(MSIX_CONTROL, MSIX_ENABLE, enabled);
    }

    fn set_bit(&mut self, offset: usize, bit: u16, set: bool) {
        let word = self.word(offset) & !bit | if set { bit } else { 0 };
        self.write(offset, &word.to_le_bytes());
    }
}

fn copy_or_ones(source: &[u8], offset: usize, into: &mut [u8]) {
    let mut source = source.iter().skip(offset);
    into.fill_with(|| source.next().copied().unwrap_or(u8::MAX));
}
