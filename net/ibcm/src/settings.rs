//! What a host and each end of a connection bring, and what they agree on.

use std::net::IpAddr;

use crate::Mtu;

/// The settings of a host.
#[derive(Clone, Debug)]
pub struct Config {
    /// The underlay address, and so the GID.
    pub address: IpAddr,
    /// The node GUID, by which peers tell this host's connections from others'.
    pub guid: u64,
    /// The port's active MTU.
    pub mtu: Mtu,
    /// Source of connection ids and PSNs. It must differ from one start to the next, or peers take
    /// new requests for repeats of old ones.
    pub seed: u64,
    /// The partition key.
    pub pkey: u16,
    /// The traffic class that peers are asked to use: DSCP × 4.
    pub traffic_class: u8,
    /// The service level that peers are asked to use.
    pub service_level: u8,
    /// Most connections at once, in any state.
    pub max_connections: usize,
    /// A message is repeated after 4.096 µs × 2 to this power.
    pub response_timeout: u8,
    /// How often it is repeated; at most 15.
    pub max_retries: u8,
}

impl Config {
    /// The default partition, 4096 connections, and 15 repeats about a second apart.
    pub fn new(address: IpAddr, guid: u64, mtu: Mtu, seed: u64) -> Self {
        Self {
            address,
            guid,
            mtu,
            seed,
            pkey: 0xffff,
            traffic_class: 0,
            service_level: 0,
            max_connections: 4096,
            response_timeout: 18,
            max_retries: 15,
        }
    }
}

/// Our end of a connection, as a REQ or REP offers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// Our RC queue pair.
    pub qpn: u32,
    /// Whether it receives through an SRQ.
    pub srq: bool,
    /// How many of the peer's reads and atomics it serves at once.
    pub responder_resources: u8,
    /// How many reads and atomics it may have outstanding.
    pub initiator_depth: u8,
    /// How often the peer should retry after an RNR NAK from us; 7 is endless.
    pub rnr_retry_count: u8,
    /// How often both ends retransmit. The active side decides.
    pub retry_count: u8,
    /// Both ends retransmit after 4.096 µs × 2 to this power. The active side decides.
    pub ack_timeout: u8,
    /// A limit on the path MTU, besides the port's. The active side decides.
    pub max_mtu: Mtu,
    /// The traffic class to ask for, in place of the host's. The active side decides.
    pub traffic_class: Option<u8>,
}

impl Endpoint {
    /// No SRQ, no reads, 7 retransmissions 268 ms apart and endless RNR retries.
    pub fn new(qpn: u32) -> Self {
        Self {
            qpn,
            srq: false,
            responder_resources: 0,
            initiator_depth: 0,
            rnr_retry_count: 7,
            retry_count: 7,
            ack_timeout: 16,
            max_mtu: Mtu::B4096,
            traffic_class: None,
        }
    }
}

/// What our queue pair needs for RTR and RTS. Every field is from our point of view.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpSettings {
    /// The peer's queue pair.
    pub dest_qpn: u32,
    /// The path MTU.
    pub mtu: Mtu,
    /// The first PSN that we send.
    pub send_psn: u32,
    /// The first PSN that we expect.
    pub receive_psn: u32,
    /// How many reads and atomics the peer wants us to serve at once.
    pub responder_resources: u8,
    /// How many reads and atomics the peer lets us have outstanding.
    pub initiator_depth: u8,
    /// How often we retransmit.
    pub retry_count: u8,
    /// How often we retry after an RNR NAK; 7 is endless.
    pub rnr_retry_count: u8,
    /// We retransmit after 4.096 µs × 2 to this power.
    pub ack_timeout: u8,
    /// The traffic class that the active side has asked for.
    pub traffic_class: u8,
    /// Whether the peer receives through an SRQ.
    pub peer_has_srq: bool,
}
