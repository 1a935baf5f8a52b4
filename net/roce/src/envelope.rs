//! The Ethernet, IP and UDP headers around the transport, and the building of frames.

use std::net::{Ipv4Addr, Ipv6Addr};

use crate::header::BASE_SIZE;
use crate::{Header, Mac, Opcode, UDP_PORT, icrc};

/// Sizes, codes and offsets of the outer headers.
pub(crate) mod outer {
    pub const ETHERTYPE_AT: usize = 12;
    pub const ETHERNET_SIZE: usize = 14;
    pub const VLAN_SIZE: usize = 4;
    pub const IPV4_SIZE: usize = 20;
    pub const IPV6_SIZE: usize = 40;
    pub const UDP_SIZE: usize = 8;
    /// Shorter Ethernet frames are padded.
    pub const MIN_FRAME: usize = 60;

    pub const ETHERTYPE_IPV4: u16 = 0x0800;
    pub const ETHERTYPE_VLAN: u16 = 0x8100;
    pub const ETHERTYPE_IPV6: u16 = 0x86dd;
    pub const PROTOCOL_UDP: u8 = 17;
    /// Version 4, and no options.
    pub const IPV4_PLAIN: u8 = 0x45;
    pub const IPV4_DONT_FRAGMENT: u16 = 0x4000;
    pub const IPV6_VERSION: u8 = 6;
    pub const FLOW_LABEL_MASK: u32 = 0x000f_ffff;

    pub const IPV4_LENGTH_AT: usize = 2;
    pub const IPV4_IDENTIFICATION_AT: usize = 4;
    pub const IPV4_FRAGMENT_AT: usize = 6;
    pub const IPV4_TTL_AT: usize = 8;
    pub const IPV4_PROTOCOL_AT: usize = 9;
    pub const IPV4_CHECKSUM_AT: usize = 10;
    pub const IPV4_ADDRESSES_AT: usize = 12;
    pub const IPV6_LENGTH_AT: usize = 4;
    pub const IPV6_PROTOCOL_AT: usize = 6;
    pub const IPV6_HOP_LIMIT_AT: usize = 7;
    pub const IPV6_ADDRESSES_AT: usize = 8;
    pub const UDP_DESTINATION_AT: usize = 2;
    pub const UDP_LENGTH_AT: usize = 4;
    pub const UDP_CHECKSUM_AT: usize = 6;
}
use outer::*;

const LONGEST: usize = ETHERNET_SIZE + VLAN_SIZE + IPV6_SIZE + UDP_SIZE;
/// A fixed-size copy that covers any IPv4 envelope and fits any frame.
const IPV4_COPY: usize = 48;

/// What differs between the two versions of IP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "named as in the IP headers")]
pub enum Network {
    V4 {
        source: Ipv4Addr,
        destination: Ipv4Addr,
        identification: u16,
        dont_fragment: bool,
    },
    V6 {
        source: Ipv6Addr,
        destination: Ipv6Addr,
        flow_label: u32,
    },
}

/// The fields of the outer headers, but for lengths and the IPv4 checksum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "named as in the headers")]
pub struct Flow {
    pub destination_mac: Mac,
    pub source_mac: Mac,
    /// The priority and id of an 802.1Q tag.
    pub vlan: Option<u16>,
    pub network: Network,
    /// DSCP and ECN.
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub source_port: u16,
    /// RoCEv2 senders leave it zero, and receivers ignore it.
    pub udp_checksum: u16,
}

/// A [`Flow`]'s headers, encoded once for all its frames.
#[derive(Clone, Debug)]
pub struct Envelope {
    template: [u8; LONGEST],
    ip_at: u8,
    udp_at: u8,
    is_ipv6: bool,
    /// The sum of the IPv4 header's words, without its length.
    partial_sum: u16,
}

impl Envelope {
    /// Encodes `flow`.
    pub fn new(flow: &Flow) -> Self {
        let mut bytes = [flow.destination_mac, flow.source_mac].concat();
        bytes.extend(
            flow.vlan
                .iter()
                .flat_map(|tag| [ETHERTYPE_VLAN, *tag])
                .flat_map(u16::to_be_bytes),
        );
        let ip_at = bytes.len() + size_of::<u16>();
        let mut partial_sum = 0;
        match flow.network {
            Network::V4 {
                source,
                destination,
                identification,
                dont_fragment,
            } => {
                let fragment = if dont_fragment { IPV4_DONT_FRAGMENT } else { 0 };
                bytes.extend(ETHERTYPE_IPV4.to_be_bytes());
                bytes.extend([IPV4_PLAIN, flow.traffic_class, 0, 0]);
                bytes.extend(
                    [identification, fragment]
                        .into_iter()
                        .flat_map(u16::to_be_bytes),
                );
                bytes.extend([flow.hop_limit, PROTOCOL_UDP, 0, 0]);
                bytes.extend([source.octets(), destination.octets()].as_flattened());
                partial_sum = bytes.last_chunk().map_or(0, ipv4_sum);
            }
            Network::V6 {
                source,
                destination,
                flow_label,
            } => {
                let class = u32::from(IPV6_VERSION) << 8 | u32::from(flow.traffic_class);
                bytes.extend(ETHERTYPE_IPV6.to_be_bytes());
                bytes.extend((class << 20 | flow_label & FLOW_LABEL_MASK).to_be_bytes());
                bytes.extend([0, 0, PROTOCOL_UDP, flow.hop_limit]);
                bytes.extend([source.octets(), destination.octets()].as_flattened());
            }
        }
        let udp_at = bytes.len();
        let udp = [flow.source_port, UDP_PORT, 0, flow.udp_checksum];
        bytes.extend(udp.into_iter().flat_map(u16::to_be_bytes));
        let mut template = [0; LONGEST];
        template[..bytes.len()].copy_from_slice(&bytes);
        let is_ipv6 = matches!(flow.network, Network::V6 { .. });
        Self {
            template,
            ip_at: ip_at as u8,
            udp_at: udp_at as u8,
            is_ipv6,
            partial_sum,
        }
    }

    /// Where its frames go.
    #[inline]
    pub fn destination_mac(&self) -> Mac {
        std::array::from_fn(|index| self.template[index])
    }

    /// The size of the frame for `payload` bytes.
    #[inline]
    pub fn frame_length(&self, opcode: Opcode, payload: usize) -> usize {
        (usize::from(self.udp_at) + udp_length(opcode, payload)).max(MIN_FRAME)
    }

    /// Builds a frame, whose `payload` bytes `fill` puts in place.
    ///
    /// # Panics
    ///
    /// If `frame` is not as long as [`Self::frame_length`] says.
    #[inline(always)]
    pub fn write<E>(
        &self,
        frame: &mut [u8],
        header: &Header,
        payload: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let (ip_at, udp_at) = (usize::from(self.ip_at), usize::from(self.udp_at));
        let udp_length = udp_length(header.opcode, payload);
        let (frame, ethernet_padding) = frame.split_at_mut(udp_at + udp_length);
        if !ethernet_padding.is_empty() {
            ethernet_padding.fill(0);
        }
        self.write_outer(frame, udp_length as u16);
        let padding = payload.wrapping_neg() % icrc::SIZE;
        let rest = header.write(&mut frame[udp_at + UDP_SIZE..], padding as u8);
        let (room, tail) = rest.split_at_mut(payload);
        // The padding, and whatever part of the ICRC shares its word.
        tail[..icrc::SIZE].fill(0);
        fill(room)?;
        let (covered, icrc) = frame.split_at_mut(frame.len() - icrc::SIZE);
        icrc.copy_from_slice(&icrc::compute(&covered[ip_at..], self.is_ipv6).to_le_bytes());
        Ok(())
    }

    #[inline(always)]
    fn write_outer(&self, frame: &mut [u8], udp_length: u16) {
        let ip_at = usize::from(self.ip_at);
        let set = |frame: &mut [u8], at: usize, value: u16| {
            frame[at..at + size_of::<u16>()].copy_from_slice(&value.to_be_bytes());
        };
        if self.is_ipv6 {
            frame[..LONGEST].copy_from_slice(&self.template);
            set(frame, ip_at + IPV6_LENGTH_AT, udp_length);
        } else {
            let length = udp_length + IPV4_SIZE as u16;
            let (sum, carry) = self.partial_sum.overflowing_add(length);
            frame[..IPV4_COPY].copy_from_slice(&self.template[..IPV4_COPY]);
            set(frame, ip_at + IPV4_LENGTH_AT, length);
            set(frame, ip_at + IPV4_CHECKSUM_AT, !(sum + u16::from(carry)));
        }
        set(frame, usize::from(self.udp_at) + UDP_LENGTH_AT, udp_length);
    }
}

#[inline]
fn udp_length(opcode: Opcode, payload: usize) -> usize {
    UDP_SIZE
        + BASE_SIZE
        + opcode.extension_size()
        + payload.next_multiple_of(icrc::SIZE)
        + icrc::SIZE
}

/// The one's complement sum of an IPv4 header: all ones if its checksum is right.
#[inline(always)]
pub(crate) fn ipv4_sum(header: &[u8; IPV4_SIZE]) -> u16 {
    // The sum does not depend on byte order, so swap once, at the end.
    let words = header.as_chunks::<4>().0.iter();
    let sum: u64 = words.map(|word| u64::from(u32::from_le_bytes(*word))).sum();
    let (sum, carry) = (sum as u32).overflowing_add((sum >> 32) as u32);
    let sum = sum + u32::from(carry);
    let (sum, carry) = (sum as u16).overflowing_add((sum >> 16) as u16);
    (sum + u16::from(carry)).swap_bytes()
}
