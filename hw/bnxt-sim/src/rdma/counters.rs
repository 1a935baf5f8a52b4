//! What the engine counts, as tests see it and as firmware reports it.

use bnxt_hsi::layout::U64;
use bnxt_hsi::rcfw::{RoceStats, RoceStatsExt};
use bnxt_roce::{Opcode, rc};

use crate::host::{Host, Traffic};

/// RoCE traffic since the card was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct RdmaCounters {
    /// Frames sent.
    pub sent: u64,
    /// Frames received, those dropped included.
    pub received: u64,
    /// Dropped for a bad ICRC, checksum, length or header.
    pub malformed: u64,
    /// Dropped for a GID, VLAN, P_Key, QPN, Q_Key, service or sender that no open QP takes.
    pub misaddressed: u64,
    /// Datagrams dropped for being longer than the receive buffer.
    pub oversize: u64,
    /// Datagrams dropped, and RC messages put off, for want of a receive buffer.
    pub no_buffer: u64,
    /// Those of them that were RC messages, and so were sent again.
    pub put_off: u64,
    /// RC request packets sent again.
    pub retransmitted: u64,
    /// Times that an acknowledgement timer ran out.
    pub timeouts: u64,
    /// Sequence NAKs acted on.
    pub sequence_naks: u64,
    /// RNR NAKs acted on.
    pub rnr_naks: u64,
    /// RC request packets that arrived again.
    pub duplicates: u64,
    /// RC request packets dropped because they came after a gap.
    pub out_of_sequence: u64,
    /// Responses to nothing that was in flight.
    pub stray_responses: u64,
    /// QPs that failed without being told to.
    pub qp_errors: u64,
}

/// Why a frame reached no QP.
#[derive(Clone, Copy)]
pub(super) enum Discard {
    Malformed,
    Misaddressed,
    Oversize,
    NoBuffer,
}

/// The frames of one direction.
struct Tally {
    by_opcode: Box<[u64; 256]>,
    bytes: u64,
}

impl Default for Tally {
    fn default() -> Self {
        Self {
            by_opcode: Box::new([0; _]),
            bytes: 0,
        }
    }
}

impl Tally {
    #[inline]
    fn add(&mut self, opcode: Opcode, length: usize) {
        self.by_opcode[usize::from(opcode.0)] += 1;
        self.bytes += length as u64;
    }

    fn frames(&self) -> u64 {
        self.by_opcode.iter().sum()
    }

    fn between(&self, first: Opcode, last: Opcode) -> U64 {
        self.by_opcode[first.0.into()..=last.0.into()]
            .iter()
            .sum::<u64>()
            .into()
    }

    /// Atomics, read requests, read responses, writes and sends, in firmware's order.
    fn by_operation(&self) -> [U64; 5] {
        [
            self.between(Opcode::COMPARE_SWAP, Opcode::FETCH_ADD),
            self.between(Opcode::READ_REQUEST, Opcode::READ_REQUEST),
            self.between(Opcode::READ_RESPONSE_FIRST, Opcode::READ_RESPONSE_ONLY),
            self.between(Opcode::WRITE_FIRST, Opcode::WRITE_ONLY_IMMEDIATE),
            self.between(Opcode::SEND_FIRST, Opcode::SEND_ONLY_IMMEDIATE)
                + self.between(Opcode::UD_SEND, Opcode::UD_SEND_IMMEDIATE),
        ]
    }
}

#[derive(Default)]
pub(super) struct Statistics {
    /// The statistics context that `INITIALIZE_FW` named.
    pub context: u32,
    pub transport: rc::Counters,
    /// Only the fields for errors that end a connection are kept up to date.
    pub errors: RoceStats,
    pub qp_errors: u64,
    sent: Tally,
    accepted: Tally,
    dropped: [u64; 4],
    dropped_bytes: u64,
}

impl Statistics {
    #[inline]
    pub fn count_sent(&mut self, host: &mut Host, opcode: Opcode, length: usize) {
        self.sent.add(opcode, length);
        host.count(self.context, Traffic::TxUnicast, length);
    }

    #[inline(always)]
    pub fn count_accepted(&mut self, host: &mut Host, opcode: Opcode, length: usize) {
        self.accepted.add(opcode, length);
        host.count(self.context, Traffic::RxUnicast, length);
    }

    #[cold]
    pub fn count_dropped(&mut self, host: &mut Host, reason: Discard, length: usize) {
        self.dropped[reason as usize] += 1;
        self.dropped_bytes += length as u64;
        let traffic = match reason {
            Discard::Malformed | Discard::Oversize => Traffic::RxError,
            Discard::Misaddressed | Discard::NoBuffer => Traffic::RxDiscard,
        };
        host.count(self.context, traffic, length);
    }

    pub fn counters(&self) -> RdmaCounters {
        let transport = &self.transport;
        RdmaCounters {
            sent: self.sent.frames(),
            received: self.accepted.frames() + self.dropped.iter().sum::<u64>(),
            malformed: self.dropped[Discard::Malformed as usize],
            misaddressed: self.dropped[Discard::Misaddressed as usize],
            oversize: self.dropped[Discard::Oversize as usize],
            no_buffer: self.dropped[Discard::NoBuffer as usize] + transport.no_buffer,
            put_off: transport.no_buffer,
            retransmitted: transport.retransmitted,
            timeouts: transport.timeouts,
            sequence_naks: transport.sequence_naks,
            rnr_naks: transport.rnr_naks,
            duplicates: transport.duplicates,
            out_of_sequence: transport.out_of_sequence,
            stray_responses: transport.stray_responses,
            qp_errors: self.qp_errors,
        }
    }

    pub fn roce_stats(&self) -> RoceStats {
        RoceStats {
            to_retransmits: self.transport.timeouts.into(),
            seq_err_naks_rcvd: self.transport.sequence_naks.into(),
            rnr_naks_rcvd: self.transport.rnr_naks.into(),
            missing_resp: self.transport.missing_responses.into(),
            dup_req: self.transport.duplicates.into(),
            res_oos_drop_count: self.transport.out_of_sequence.into(),
            ..self.errors
        }
    }

    pub fn extended_stats(&self) -> RoceStatsExt {
        let (counters, basic) = (self.counters(), self.roce_stats());
        let [
            tx_atomic_req_pkts,
            tx_read_req_pkts,
            tx_read_res_pkts,
            tx_write_req_pkts,
            tx_send_req_pkts,
        ] = self.sent.by_operation();
        let [
            rx_atomic_req_pkts,
            rx_read_req_pkts,
            rx_read_res_pkts,
            rx_write_req_pkts,
            rx_send_req_pkts,
        ] = self.accepted.by_operation();
        let congestion = Opcode::CONGESTION_NOTIFICATION;
        RoceStatsExt {
            tx_atomic_req_pkts,
            tx_read_req_pkts,
            tx_read_res_pkts,
            tx_write_req_pkts,
            tx_send_req_pkts,
            tx_roce_pkts: counters.sent.into(),
            tx_roce_bytes: self.sent.bytes.into(),
            rx_atomic_req_pkts,
            rx_read_req_pkts,
            rx_read_res_pkts,
            rx_write_req_pkts,
            rx_send_req_pkts,
            rx_roce_pkts: counters.received.into(),
            rx_roce_bytes: (self.accepted.bytes + self.dropped_bytes).into(),
            rx_roce_good_pkts: self.accepted.frames().into(),
            rx_roce_good_bytes: self.accepted.bytes.into(),
            rx_out_of_buffer_pkts: counters.no_buffer.into(),
            rx_out_of_sequence_pkts: basic.res_oos_drop_count,
            rx_cnp_pkts: self.accepted.between(congestion, congestion),
            seq_err_naks_rcvd: basic.seq_err_naks_rcvd,
            rnr_naks_rcvd: basic.rnr_naks_rcvd,
            missing_resp: basic.missing_resp,
            to_retransmit: basic.to_retransmits,
            dup_req: basic.dup_req,
            ..RoceStatsExt::default()
        }
    }
}
