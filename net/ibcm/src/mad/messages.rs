//! The messages of the InfiniBand specification, volume 1, chapter 12, under its field names.
//!
//! "Local" is always the sender. Offsets count from the end of the common header.

use super::field::{Field, structures};

/// The private data of a REQ.
pub const REQ_PRIVATE_LEN: usize = 92;
/// The private data of a REP.
pub const REP_PRIVATE_LEN: usize = 196;
/// The private data of a REJ.
pub const REJ_PRIVATE_LEN: usize = 148;
/// The private data of a DREQ.
pub const DREQ_PRIVATE_LEN: usize = 220;
/// The private data of a SIDR_REQ.
pub const SIDR_REQ_PRIVATE_LEN: usize = 216;
/// The private data of a SIDR_REP.
pub const SIDR_REP_PRIVATE_LEN: usize = 136;

structures! {
    /// The header common to all management datagrams.
    Header {
        base_version: u8 = 0;
        class: u8 = 1;
        class_version: u8 = 2;
        method: u8 = 3;
        transaction: u64 = 8;
        attribute: u16 = 16;
        modifier: u32 = 20;
    }

    /// A route between two ports, inside a REQ.
    Path {
        local_lid: u16 = 0;
        remote_lid: u16 = 2;
        local_gid: [u8; 16] = 4;
        remote_gid: [u8; 16] = 20;
        flow_label: u32 = 36, 0, 20;
        packet_rate: u8 = 39, 2, 6;
        traffic_class: u8 = 40;
        hop_limit: u8 = 41;
        service_level: u8 = 42, 0, 4;
        subnet_local: bool = 42, 4, 1;
        ack_timeout: u8 = 43, 0, 5;
    }

    /// Asks for a connection. `starting_psn` is the first that its sender expects to receive.
    Req {
        local_id: u32 = 0;
        vendor_id: u32 = 5, 0, 24;
        service_id: u64 = 8;
        guid: u64 = 16;
        qkey: u32 = 28;
        qpn: u32 = 32, 0, 24;
        responder_resources: u8 = 35;
        local_eecn: u32 = 36, 0, 24;
        initiator_depth: u8 = 39;
        remote_eecn: u32 = 40, 0, 24;
        remote_response_timeout: u8 = 43, 0, 5;
        transport: u8 = 43, 5, 2;
        flow_control: bool = 43, 7, 1;
        starting_psn: u32 = 44, 0, 24;
        local_response_timeout: u8 = 47, 0, 5;
        retry_count: u8 = 47, 5, 3;
        pkey: u16 = 48;
        mtu: u8 = 50, 0, 4;
        rdc_exists: bool = 50, 4, 1;
        rnr_retry_count: u8 = 50, 5, 3;
        max_retries: u8 = 51, 0, 4;
        srq: bool = 51, 4, 1;
        extended_transport: u8 = 51, 5, 3;
        primary: Path = 52;
        alternate: Path = 96;
        private_data: [u8; REQ_PRIVATE_LEN] = 140;
    }

    /// Says that a message has arrived and that its answer will take longer.
    Mra {
        local_id: u32 = 0;
        remote_id: u32 = 4;
        subject: u8 = 8, 0, 2;
        service_timeout: u8 = 9, 0, 5;
        private_data: [u8; 222] = 10;
    }

    /// Refuses or abandons a connection. What `info` holds depends on the reason.
    Rej {
        local_id: u32 = 0;
        remote_id: u32 = 4;
        subject: u8 = 8, 0, 2;
        info_len: u8 = 9, 0, 7;
        reason: u16 = 10;
        info: [u8; 72] = 12;
        private_data: [u8; REJ_PRIVATE_LEN] = 84;
    }

    /// Accepts a REQ. `starting_psn` is the first that its sender expects to receive.
    Rep {
        local_id: u32 = 0;
        remote_id: u32 = 4;
        qkey: u32 = 8;
        qpn: u32 = 12, 0, 24;
        vendor_id_high: u8 = 15;
        eecn: u32 = 16, 0, 24;
        vendor_id_middle: u8 = 19;
        starting_psn: u32 = 20, 0, 24;
        vendor_id_low: u8 = 23;
        responder_resources: u8 = 24;
        initiator_depth: u8 = 25;
        target_ack_delay: u8 = 26, 0, 5;
        failover: u8 = 26, 5, 2;
        flow_control: bool = 26, 7, 1;
        rnr_retry_count: u8 = 27, 0, 3;
        srq: bool = 27, 3, 1;
        guid: u64 = 28;
        private_data: [u8; REP_PRIVATE_LEN] = 36;
    }

    /// The last word of an exchange: the body of both an RTU and a DREP.
    Confirmation {
        local_id: u32 = 0;
        remote_id: u32 = 4;
        private_data: [u8; 224] = 8;
    }

    /// Ends a connection.
    Dreq {
        local_id: u32 = 0;
        remote_id: u32 = 4;
        remote_qpn: u32 = 8, 0, 24;
        private_data: [u8; DREQ_PRIVATE_LEN] = 12;
    }

    /// Asks where a datagram service receives.
    SidrReq {
        request_id: u32 = 0;
        pkey: u16 = 4;
        service_id: u64 = 8;
        private_data: [u8; SIDR_REQ_PRIVATE_LEN] = 16;
    }

    /// Answers a SIDR_REQ.
    SidrRep {
        request_id: u32 = 0;
        status: u8 = 4;
        info_len: u8 = 5;
        vendor_id_high: u16 = 6;
        qpn: u32 = 8, 0, 24;
        vendor_id_low: u8 = 11;
        service_id: u64 = 12;
        qkey: u32 = 20;
        info: [u8; 72] = 24;
        private_data: [u8; SIDR_REP_PRIVATE_LEN] = 96;
    }
}
