//! The invariant CRC: CRC-32 over the IP packet, with the fields that routers change set to ones.

#[cfg(target_arch = "x86_64")]
mod clmul;
#[cfg(target_arch = "x86_64")]
mod wide;

use crate::envelope::outer::*;

/// The bytes in the ICRC, and the multiple to which payloads are padded.
pub(crate) const SIZE: usize = 4;

/// The CRC of the eight bytes of ones that stand for InfiniBand's local route header.
const AFTER_ROUTE_HEADER: u32 = 0x2144_df1c;
/// Covers the outer headers and the base transport header.
const MASK_SIZE: usize = 64;
/// From this length on, `crc32fast` and its wider registers take over after the headers.
#[cfg(target_arch = "x86_64")]
const LONG: usize = 384;
/// Where the congestion bits are in the base transport header.
const CONGESTION_AT: usize = 4;

/// Ones where a field is variant. It has room for a 16-byte read from any masked offset.
type Mask = [u8; MASK_SIZE + 16];

const fn mask(ip_header: &[u8]) -> Mask {
    let mut mask = [0; _];
    mask.split_at_mut(ip_header.len())
        .0
        .copy_from_slice(ip_header);
    mask[ip_header.len() + UDP_CHECKSUM_AT] = 0xff;
    mask[ip_header.len() + UDP_CHECKSUM_AT + 1] = 0xff;
    mask[ip_header.len() + UDP_SIZE + CONGESTION_AT] = 0xff;
    mask
}

/// The type of service, time to live and checksum vary.
static IPV4_MASK: Mask = mask(&{
    let mut header = [0; IPV4_SIZE];
    (header[1], header[IPV4_TTL_AT]) = (0xff, 0xff);
    (header[IPV4_CHECKSUM_AT], header[IPV4_CHECKSUM_AT + 1]) = (0xff, 0xff);
    header
});

/// The traffic class, flow label and hop limit vary.
static IPV6_MASK: Mask = mask(&{
    let mut header = [0; IPV6_SIZE];
    (header[0], header[1], header[2], header[3]) = (0x0f, 0xff, 0xff, 0xff);
    header[IPV6_HOP_LIMIT_AT] = 0xff;
    header
});

/// The ICRC of `packet`, which runs from the IP header to the end of the padded payload.
#[inline(always)]
pub(crate) fn compute(packet: &[u8], is_ipv6: bool) -> u32 {
    #[cfg(target_arch = "x86_64")]
    {
        static IPV4: wide::WideMask = wide::WideMask::new(&IPV4_MASK);
        static IPV6: wide::WideMask = wide::WideMask::new(&IPV6_MASK);
        if let Some(crc) = wide::icrc(packet, if is_ipv6 { &IPV6 } else { &IPV4 }) {
            return crc;
        }
    }
    narrow(packet, if is_ipv6 { &IPV6_MASK } else { &IPV4_MASK })
}

fn narrow(packet: &[u8], mask: &Mask) -> u32 {
    #[cfg(target_arch = "x86_64")]
    {
        let (head, rest) = packet.split_at(if packet.len() < LONG {
            packet.len()
        } else {
            MASK_SIZE
        });
        if let Some(crc) = clmul::masked_crc(AFTER_ROUTE_HEADER, head, mask) {
            return if rest.is_empty() {
                crc
            } else {
                extend(crc, rest)
            };
        }
    }
    portable(packet, mask)
}

#[cold]
fn portable(packet: &[u8], mask: &Mask) -> u32 {
    let (head, rest) = packet.split_at(packet.len().min(MASK_SIZE));
    let mut masked = *mask;
    masked
        .iter_mut()
        .zip(head)
        .for_each(|(masked, byte)| *masked |= byte);
    extend(extend(AFTER_ROUTE_HEADER, &masked[..head.len()]), rest)
}

fn extend(crc: u32, bytes: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(crc);
    hasher.update(bytes);
    hasher.finalize()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_seed_is_the_crc_of_a_masked_route_header() {
        assert_eq!(crc32fast::hash(&[0xff; 8]), AFTER_ROUTE_HEADER);
    }

    #[test]
    fn the_fast_routines_agree_with_the_portable_one_at_every_length() {
        let bytes: Vec<u8> = (0..4300u32)
            .map(|index| (index.wrapping_mul(0x9e37_79b9) >> 24) as u8)
            .collect();
        for packet in (0..bytes.len()).map(|length| &bytes[..length]) {
            for (is_ipv6, mask) in [(false, &IPV4_MASK), (true, &IPV6_MASK)] {
                let fast = [compute(packet, is_ipv6), narrow(packet, mask)];
                assert_eq!(fast, [portable(packet, mask); 2], "{}", packet.len());
            }
        }
    }
}
