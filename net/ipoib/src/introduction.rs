//! The two messages by which a hub passes its peers on. Both go to the resolver QP.
//!
//! A hub numbers its peers as it finds them, so a host that asks for those after the last number
//! it has seen gets only what is new to it.

use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{Gid, Refusal};

/// The most hosts in one answer, which then fits the smallest InfiniBand MTU.
pub const MAX_HOSTS: usize = 15;
/// The length of such an answer, and of the longest message to a resolver QP.
pub const MAX_LEN: usize = size_of::<Head>() + MAX_HOSTS * size_of::<Gid>();

/// IEEE 802's first EtherType for local use, and the header's reserved bytes.
const HEADER: [u8; 4] = [0x88, 0xb5, 0, 0];
const QUERY: u8 = 1;
const ANSWER: u8 = 2;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Head {
    header: [u8; 4],
    kind: u8,
    count: u8,
    reserved: [u8; 2],
    after: U32,
    last: U32,
}

/// A query to a hub, or its answer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Introduction {
    /// Asks for the peers whose numbers come `after` this one.
    Query { after: u32 },
    /// The first `hosts` of those, up to the number `last`.
    Answer {
        after: u32,
        last: u32,
        hosts: Vec<Gid>,
    },
}

impl Introduction {
    /// Reads a datagram, from its IPoIB header on. `None` if it has another EtherType.
    pub fn parse(datagram: &[u8]) -> Option<Result<Self, Refusal>> {
        datagram
            .starts_with(&HEADER[..2])
            .then(|| Self::parse_body(datagram))
    }

    fn parse_body(datagram: &[u8]) -> Result<Self, Refusal> {
        let (head, rest) = Head::ref_from_prefix(datagram).map_err(|_| Refusal::Malformed)?;
        let (after, last) = (head.after.get(), head.last.get());
        let hosts = rest.as_chunks().0.get(..head.count.into());
        match (head.kind, hosts) {
            (QUERY, _) => Ok(Self::Query { after }),
            (ANSWER, Some(hosts)) if last > after => Ok(Self::Answer {
                after,
                last,
                hosts: hosts.iter().copied().map(Gid).collect(),
            }),
            (ANSWER, _) => Err(Refusal::Malformed),
            _ => Err(Refusal::Unsupported),
        }
    }

    /// The datagram, from its IPoIB header on.
    pub fn encode(&self) -> Vec<u8> {
        let (kind, after, last, hosts) = match self {
            Self::Query { after } => (QUERY, *after, 0, &[][..]),
            Self::Answer { after, last, hosts } => (ANSWER, *after, *last, &hosts[..]),
        };
        let head = Head {
            header: HEADER,
            kind,
            count: hosts.len() as u8,
            reserved: [0; 2],
            after: after.into(),
            last: last.into(),
        };
        [head.as_bytes(), hosts.as_bytes()].concat()
    }
}
