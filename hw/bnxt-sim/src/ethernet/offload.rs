//! Checksum and TCP segmentation offload, which Linux takes for granted.

use std::ops::Range;

use bnxt_hsi::l2::TxDescriptorExtension as Extension;
use smoltcp::wire::{
    EthernetProtocol, IpAddress, IpProtocol, Ipv4Packet, Ipv6ExtHeader, Ipv6Packet, TCP_HEADER_LEN,
    TcpPacket, UdpPacket,
};

use super::{ADDRESSES, HEADER, VLAN_TAG, field, vlan_tag};

/// An IPv6 extension header's length is counted in these, leaving out the first.
const EXTENSION_UNIT: usize = 8;
/// The most that a descriptor can ask to have repeated before each segment.
const MAX_HEADERS: usize = 1022;

/// Where the headers of an IP packet lie in its frame.
struct Headers {
    is_ipv4: bool,
    network: usize,
    transport: Range<usize>,
    protocol: IpProtocol,
    source: IpAddress,
    destination: IpAddress,
}

impl Headers {
    fn of(frame: &[u8]) -> Option<Self> {
        let tag = vlan_tag(frame).map_or(0, |_| VLAN_TAG);
        let network = HEADER + tag;
        match field(frame, ADDRESSES + tag)?.into() {
            EthernetProtocol::Ipv4 => {
                let ip = Ipv4Packet::new_checked(&frame[network..]).ok()?;
                Some(Self {
                    is_ipv4: true,
                    network,
                    transport: network + usize::from(ip.header_len())
                        ..network + usize::from(ip.total_len()),
                    protocol: ip.next_header(),
                    source: ip.src_addr().into(),
                    destination: ip.dst_addr().into(),
                })
            }
            EthernetProtocol::Ipv6 => {
                let ip = Ipv6Packet::new_checked(&frame[network..]).ok()?;
                let mut transport = network + ip.header_len()..network + ip.total_len();
                let mut protocol = ip.next_header();
                while matches!(
                    protocol,
                    IpProtocol::HopByHop | IpProtocol::Ipv6Route | IpProtocol::Ipv6Opts
                ) {
                    let extension = Ipv6ExtHeader::new_checked(&frame[transport.clone()]).ok()?;
                    protocol = extension.next_header();
                    transport.start += (usize::from(extension.header_len()) + 1) * EXTENSION_UNIT;
                }
                let (source, destination) = (ip.src_addr().into(), ip.dst_addr().into());
                Some(Self {
                    is_ipv4: false,
                    network,
                    transport,
                    protocol,
                    source,
                    destination,
                })
            }
            _ => None,
        }
    }

    fn fill_ip_checksum(&self, frame: &mut [u8]) {
        if self.is_ipv4 {
            Ipv4Packet::new_unchecked(&mut frame[self.network..]).fill_checksum();
        }
    }

    fn fill_transport_checksum(&self, frame: &mut [u8]) -> Option<()> {
        let (source, destination) = (&self.source, &self.destination);
        let payload = frame.get_mut(self.transport.clone())?;
        match self.protocol {
            IpProtocol::Tcp => TcpPacket::new_checked(payload)
                .ok()?
                .fill_checksum(source, destination),
            IpProtocol::Udp => UdpPacket::new_checked(payload)
                .ok()?
                .fill_checksum(source, destination),
            _ => return None,
        }
        Some(())
    }
}

/// The frames that `frame` becomes, or what is wrong with it.
pub fn apply(mut frame: Vec<u8>, extension: &Extension) -> Result<Vec<Vec<u8>>, &'static str> {
    let wants = |flag: u16| extension.flags.get() & flag != 0;
    if wants(Extension::SEGMENTATION) {
        return segment(&frame, extension).ok_or("asks for segmentation, but is not plain TCP");
    }
    if wants(Extension::IP_CHECKSUM | Extension::TRANSPORT_CHECKSUM) {
        let headers = Headers::of(&frame).ok_or("asks for a checksum, but is not IP")?;
        if wants(Extension::IP_CHECKSUM) {
            headers.fill_ip_checksum(&mut frame);
        }
        if wants(Extension::TRANSPORT_CHECKSUM) {
            let filled = headers.fill_transport_checksum(&mut frame);
            filled.ok_or("asks for a checksum, but is neither TCP nor UDP")?;
        }
    }
    Ok(vec![frame])
}

fn segment(frame: &[u8], extension: &Extension) -> Option<Vec<Vec<u8>>> {
    let mut headers = Headers::of(frame).filter(|headers| headers.protocol == IpProtocol::Tcp)?;
    let header_length = usize::from(extension.header_size.get()) * size_of::<u16>();
    let (prefix, payload) = frame[..headers.transport.end].split_at_checked(header_length)?;
    let segment_size = extension.mss.get() as usize;
    let sensible = headers.transport.start + TCP_HEADER_LEN..=MAX_HEADERS;
    if segment_size == 0 || !sensible.contains(&header_length) {
        return None;
    }
    let count = payload.len().div_ceil(segment_size);
    let mut segments = Vec::with_capacity(count);
    for (index, part) in payload.chunks(segment_size).enumerate() {
        let mut segment = [prefix, part].concat();
        headers.transport.end = segment.len();
        let packet = &mut segment[headers.network..];
        let length = packet.len();
        if headers.is_ipv4 {
            let mut ip = Ipv4Packet::new_unchecked(packet);
            ip.set_total_len(length as u16);
            ip.set_ident(ip.ident().wrapping_add(index as u16));
        } else {
            let mut ip = Ipv6Packet::new_unchecked(packet);
            ip.set_payload_len((length - ip.header_len()) as u16);
        }
        let mut tcp = TcpPacket::new_unchecked(&mut segment[headers.transport.clone()]);
        let is_last = index + 1 == count;
        tcp.set_seq_number(tcp.seq_number() + index * segment_size);
        tcp.set_cwr(tcp.cwr() && index == 0);
        tcp.set_psh(tcp.psh() && is_last);
        tcp.set_fin(tcp.fin() && is_last);
        headers.fill_ip_checksum(&mut segment);
        headers.fill_transport_checksum(&mut segment)?;
        segments.push(segment);
    }
    Some(segments)
}
