//! The PCI Express capability in a function's configuration space, read in 16-bit words.

/// In the capability: the register that has [`ATOMIC_REQUESTER_ENABLE`].
pub const DEVICE_CONTROL_2: u16 = 0x28;
/// Lets an endpoint make atomic requests.
pub const ATOMIC_REQUESTER_ENABLE: u16 = 1 << 6;
/// In a switch's upstream port: stops them.
pub(crate) const ATOMIC_EGRESS_BLOCK: u16 = 1 << 7;

pub(crate) const FLAGS: u16 = 0x02;
pub(crate) const FLAGS_TYPE_MASK: u16 = 0xf0;
pub(crate) const TYPE_ROOT_PORT: u16 = 0x40;
pub(crate) const TYPE_UPSTREAM_PORT: u16 = 0x50;
pub(crate) const TYPE_DOWNSTREAM_PORT: u16 = 0x60;

pub(crate) const DEVICE_CAPABILITIES_2: u16 = 0x24;
pub(crate) const ROUTES_ATOMICS: u16 = 1 << 6;
/// Of 32 and of 64 bits.
pub(crate) const COMPLETES_ATOMICS: u16 = 0b11 << 7;

const FIRST_CAPABILITY: u16 = 0x34;
const POINTER_MASK: u8 = 0xfc;
const EXPRESS_ID: u8 = 0x10;
/// As many as have room, which ends a list that loops.
const MAX_CAPABILITIES: usize = 48;

/// Where the capability is, if there is one and `read` can see it.
pub fn find_express(read: impl Fn(u16) -> Option<u16>) -> Option<u16> {
    let [mut pointer, _] = read(FIRST_CAPABILITY)?.to_le_bytes();
    for _ in 0..MAX_CAPABILITIES {
        let at = Some(u16::from(pointer & POINTER_MASK)).filter(|&at| at != 0)?;
        match read(at)?.to_le_bytes() {
            [EXPRESS_ID, _] => return Some(at),
            [_, next] => pointer = next,
        }
    }
    None
}
