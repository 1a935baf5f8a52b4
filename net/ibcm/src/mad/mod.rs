//! Management datagrams of the connection management class, to and from bytes.

mod field;
mod messages;

use std::net::{IpAddr, Ipv6Addr};

use field::Field;
use messages::Header;
pub use messages::{
    Confirmation, DREQ_PRIVATE_LEN, Dreq, Mra, Path, REJ_PRIVATE_LEN, REP_PRIVATE_LEN,
    REQ_PRIVATE_LEN, Rej, Rep, Req, SIDR_REP_PRIVATE_LEN, SIDR_REQ_PRIVATE_LEN, SidrRep, SidrReq,
};

/// The size of every management datagram.
pub const MAD_LEN: usize = 256;
/// A datagram as it is sent.
pub type MadBytes = [u8; MAD_LEN];

const HEADER_LEN: usize = 24;
const BASE_VERSION: u8 = 1;
const CLASS_CM: u8 = 7;
const CLASS_VERSION: u8 = 2;
const METHOD_SEND: u8 = 3;

/// Values of `subject` in an MRA or REJ: the message that it answers.
pub mod subject {
    /// A REQ.
    pub const REQ: u8 = 0;
    /// A REP.
    pub const REP: u8 = 1;
    /// No message: its sender has given up.
    pub const OTHER: u8 = 2;
}

/// The GID of an underlay address.
pub fn gid(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

/// The underlay address of a GID.
pub fn address(gid: [u8; 16]) -> IpAddr {
    Ipv6Addr::from(gid).to_canonical()
}

/// Why bytes are not a datagram that we understand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParseError {
    /// It has this many bytes.
    #[error("a management datagram has {MAD_LEN} bytes, not {0}")]
    Length(usize),
    /// It is of another class, version or method.
    #[error("not a version {CLASS_VERSION} connection management message")]
    Class,
    /// It has this attribute id, such as that of path migration.
    #[error("unsupported connection management attribute {0:#06x}")]
    Attribute(u16),
}

macro_rules! messages {
    ($($variant:ident($body:ty) = $attribute:literal,)*) => {
        /// The body of a datagram.
        #[derive(Clone, Debug, PartialEq, Eq)]
        #[allow(missing_docs)]
        pub enum Message {
            $($variant($body),)*
        }

        impl Message {
            fn read(attribute: u16, body: &[u8]) -> Result<Self, ParseError> {
                match attribute {
                    $($attribute => Ok(Self::$variant(Field::read(body, 0, 0))),)*
                    other => Err(ParseError::Attribute(other)),
                }
            }

            /// Returns the attribute id.
            fn write(&self, body: &mut [u8]) -> u16 {
                match self {
                    $(Self::$variant(message) => {
                        message.write(body, 0, 0);
                        $attribute
                    })*
                }
            }
        }
    };
}

messages! {
    Req(Req) = 0x10,
    Mra(Mra) = 0x11,
    Rej(Rej) = 0x12,
    Rep(Rep) = 0x13,
    Rtu(Confirmation) = 0x14,
    Dreq(Dreq) = 0x15,
    Drep(Confirmation) = 0x16,
    SidrReq(SidrReq) = 0x17,
    SidrRep(SidrRep) = 0x18,
}

/// One datagram.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mad {
    /// An answer repeats that of the message it answers.
    pub transaction: u64,
    /// The attribute modifier, which carries vendors' options.
    pub modifier: u32,
    /// Its body.
    pub message: Message,
}

impl Mad {
    /// A datagram with no vendor options.
    pub fn new(transaction: u64, message: Message) -> Self {
        Self {
            transaction,
            modifier: 0,
            message,
        }
    }

    /// Reads the payload of a datagram that QP1 received.
    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        if bytes.len() != MAD_LEN {
            return Err(ParseError::Length(bytes.len()));
        }
        let header = Header::read(bytes, 0, 0);
        if (
            header.base_version,
            header.class,
            header.class_version,
            header.method,
        ) != (BASE_VERSION, CLASS_CM, CLASS_VERSION, METHOD_SEND)
        {
            return Err(ParseError::Class);
        }
        Ok(Self {
            transaction: header.transaction,
            modifier: header.modifier,
            message: Message::read(header.attribute, &bytes[HEADER_LEN..])?,
        })
    }

    /// The bytes to send.
    pub fn encode(&self) -> MadBytes {
        let mut bytes = [0; MAD_LEN];
        let header = Header {
            base_version: BASE_VERSION,
            class: CLASS_CM,
            class_version: CLASS_VERSION,
            method: METHOD_SEND,
            transaction: self.transaction,
            attribute: self.message.write(&mut bytes[HEADER_LEN..]),
            modifier: self.modifier,
        };
        header.write(&mut bytes, 0, 0);
        bytes
    }
}
