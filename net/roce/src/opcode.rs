//! Transport opcodes, and the extension headers that each brings.

/// The first byte of the base transport header: a service in bits 7:5 and an operation below.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Opcode(pub u8);

/// The extension headers, as bits in the order in which they follow the base header.
pub(crate) mod extension {
    pub const DATAGRAM: u8 = 1 << 0;
    pub const RDMA: u8 = 1 << 1;
    pub const ATOMIC: u8 = 1 << 2;
    pub const ACK: u8 = 1 << 3;
    pub const ATOMIC_ACK: u8 = 1 << 4;
    /// Immediate data, or a key to invalidate.
    pub const IMMEDIATE: u8 = 1 << 5;
    /// The bytes in each, by bit number.
    pub const SIZES: [u8; 6] = [8, 16, 28, 4, 8, 4];
}

const SERVICE_MASK: u8 = 0xe0;
const SERVICE_UC: u8 = 0x20;

#[allow(
    missing_docs,
    reason = "named as in the InfiniBand specification; RC unless marked"
)]
impl Opcode {
    pub const SEND_FIRST: Self = Self(0x00);
    pub const SEND_MIDDLE: Self = Self(0x01);
    pub const SEND_LAST: Self = Self(0x02);
    pub const SEND_LAST_IMMEDIATE: Self = Self(0x03);
    pub const SEND_ONLY: Self = Self(0x04);
    pub const SEND_ONLY_IMMEDIATE: Self = Self(0x05);
    pub const WRITE_FIRST: Self = Self(0x06);
    pub const WRITE_MIDDLE: Self = Self(0x07);
    pub const WRITE_LAST: Self = Self(0x08);
    pub const WRITE_LAST_IMMEDIATE: Self = Self(0x09);
    pub const WRITE_ONLY: Self = Self(0x0a);
    pub const WRITE_ONLY_IMMEDIATE: Self = Self(0x0b);
    pub const READ_REQUEST: Self = Self(0x0c);
    pub const READ_RESPONSE_FIRST: Self = Self(0x0d);
    pub const READ_RESPONSE_MIDDLE: Self = Self(0x0e);
    pub const READ_RESPONSE_LAST: Self = Self(0x0f);
    pub const READ_RESPONSE_ONLY: Self = Self(0x10);
    pub const ACKNOWLEDGE: Self = Self(0x11);
    pub const ATOMIC_ACKNOWLEDGE: Self = Self(0x12);
    pub const COMPARE_SWAP: Self = Self(0x13);
    pub const FETCH_ADD: Self = Self(0x14);
    pub const SEND_LAST_INVALIDATE: Self = Self(0x16);
    pub const SEND_ONLY_INVALIDATE: Self = Self(0x17);
    pub const UD_SEND: Self = Self(0x64);
    pub const UD_SEND_IMMEDIATE: Self = Self(0x65);
    pub const CONGESTION_NOTIFICATION: Self = Self(0x81);
}

impl Opcode {
    /// Whether it belongs to the reliable connected service.
    #[inline]
    pub const fn is_rc(self) -> bool {
        self.0 & SERVICE_MASK == 0
    }

    /// Whether an RC responder sends it.
    #[inline]
    pub const fn is_response(self) -> bool {
        self.0 >= Self::READ_RESPONSE_FIRST.0 && self.0 <= Self::ATOMIC_ACKNOWLEDGE.0
    }

    #[inline]
    pub(crate) fn extensions(self) -> u8 {
        SHAPES[usize::from(self.0)].extensions
    }

    /// The bytes in its extension headers.
    #[inline]
    pub(crate) fn extension_size(self) -> usize {
        SHAPES[usize::from(self.0)].size.into()
    }

    const fn find_extensions(self) -> u8 {
        use extension::*;
        match self {
            Self::SEND_LAST_IMMEDIATE
            | Self::SEND_ONLY_IMMEDIATE
            | Self::WRITE_LAST_IMMEDIATE
            | Self::SEND_LAST_INVALIDATE
            | Self::SEND_ONLY_INVALIDATE => IMMEDIATE,
            Self::WRITE_FIRST | Self::WRITE_ONLY | Self::READ_REQUEST => RDMA,
            Self::WRITE_ONLY_IMMEDIATE => RDMA | IMMEDIATE,
            Self::READ_RESPONSE_FIRST
            | Self::READ_RESPONSE_LAST
            | Self::READ_RESPONSE_ONLY
            | Self::ACKNOWLEDGE => ACK,
            Self::ATOMIC_ACKNOWLEDGE => ACK | ATOMIC_ACK,
            Self::COMPARE_SWAP | Self::FETCH_ADD => ATOMIC,
            Self::UD_SEND => DATAGRAM,
            Self::UD_SEND_IMMEDIATE => DATAGRAM | IMMEDIATE,
            // The unreliable connected service shares RC's sends and writes.
            Self(code) if code >= SERVICE_UC && code - SERVICE_UC < Self::READ_REQUEST.0 => {
                Self(code - SERVICE_UC).find_extensions()
            }
            _ => 0,
        }
    }
}

#[derive(Clone, Copy)]
struct Shape {
    extensions: u8,
    size: u8,
}

const SHAPES: [Shape; 256] = {
    let mut shapes = [Shape {
        extensions: 0,
        size: 0,
    }; 256];
    let mut code = 0;
    while code < shapes.len() {
        let extensions = Opcode(code as u8).find_extensions();
        let (mut size, mut bit) = (0, 0);
        while bit < extension::SIZES.len() {
            size += (extensions >> bit & 1) * extension::SIZES[bit];
            bit += 1;
        }
        shapes[code] = Shape { extensions, size };
        code += 1;
    }
    shapes
};
