//! A QP's states and attributes: changing them, and asking for them.

use std::net::IpAddr;

use bnxt_hsi::rcfw::{
    DEFAULT_PKEY, ModifyQp, QpAttributes, QueryQp, irrq_slots, modify, orrq_slots, qp_access,
    qp_state,
};
use bnxt_hsi::wqe::{PSN_MASK, QPN_MASK};

use super::paths::ECN_BITS;
use super::{Device, bits};
use crate::config::MAX_PRIORITY;
use crate::error::at_most;
use crate::qp::Cause;
use crate::{
    Error, Failure, GSI_QKEY, QpKind, Qpn, ReceiveSettings, RemoteAccess, Route, SendSettings,
};

/// Timeouts are given as codes of five bits.
const MAX_TIMER_CODE: u8 = 31;
const MAX_RETRIES: u8 = 7;
/// Where the priority starts in a VLAN tag.
const PCP_SHIFT: u32 = 13;
/// The VLAN of a route whose GID has none.
const NO_VLAN: u16 = 0xfff;
const ROUTE: u32 = modify::DGID
    | modify::FLOW_LABEL
    | modify::SGID_INDEX
    | modify::HOP_LIMIT
    | modify::TRAFFIC_CLASS
    | modify::DEST_MAC
    | modify::VLAN_ID;

/// A QP's life, in the states of verbs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum QpState {
    /// It takes no work.
    #[default]
    Reset,
    /// Receives can be posted.
    Init,
    /// Ready to receive.
    Rtr,
    /// Ready to send.
    Rts,
    /// Its send queue is held once it has drained.
    Sqd,
    /// It has met an error, but the card may still use the memory of its requests.
    Failing,
    /// The card has stopped it, and its requests are flushed.
    Error,
}

impl QpState {
    /// Whether it is `Failing` or `Error`.
    #[inline(always)]
    pub fn has_failed(self) -> bool {
        matches!(self, Self::Failing | Self::Error)
    }

    /// Its name in verbs, in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Reset => "reset",
            Self::Init => "init",
            Self::Rtr => "rtr",
            Self::Rts => "rts",
            Self::Sqd => "sqd",
            Self::Failing | Self::Error => "err",
        }
    }

    fn code(self) -> u8 {
        match self {
            Self::Reset => qp_state::RESET,
            Self::Init => qp_state::INIT,
            Self::Rtr => qp_state::RTR,
            Self::Rts => qp_state::RTS,
            Self::Sqd => qp_state::SQD,
            Self::Failing | Self::Error => qp_state::ERR,
        }
    }

    fn from_code(code: u8) -> Self {
        let states = [
            Self::Reset,
            Self::Init,
            Self::Rtr,
            Self::Rts,
            Self::Sqd,
            Self::Error,
        ];
        states
            .into_iter()
            .find(|state| state.code() == code)
            .unwrap_or(Self::Failing)
    }
}

/// The attributes to give a QP. Those that are `None` stay as they are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QpChange {
    /// Its state. For the error state, use [`Device::stop_qp`].
    pub state: Option<QpState>,
    /// What the peer may do.
    pub access: Option<RemoteAccess>,
    /// The key that datagrams to it must carry.
    pub qkey: Option<u32>,
    /// The way to the peer.
    pub route: Option<Route>,
    /// The path MTU in bytes: a power of two from 256 to 4096.
    pub mtu: Option<u16>,
    /// The peer's QP.
    pub peer_qpn: Option<u32>,
    /// The first PSN that the peer will send.
    pub receive_psn: Option<u32>,
    /// The first PSN to send.
    pub send_psn: Option<u32>,
    /// How many reads and atomics the peer may have in flight.
    pub read_depth_in: Option<u8>,
    /// How many reads and atomics it may have in flight.
    pub read_depth_out: Option<u8>,
    /// The code of the time that an RNR NAK asks the peer to wait.
    pub rnr_timer: Option<u8>,
    /// The wait for an acknowledgement is 4.096 µs times two to this power.
    pub ack_timeout: Option<u8>,
    /// How often to resend; at most 7.
    pub retries: Option<u8>,
    /// How often to resend after an RNR NAK; 7 is for ever.
    pub rnr_retries: Option<u8>,
}

/// What firmware has made of a QP, for [`Qp::apply`](crate::qp::Qp::apply).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transition {
    pub(crate) state: QpState,
    pub(crate) mtu: u16,
    pub(crate) peer: Option<(IpAddr, u32)>,
    /// If this change set it.
    pub(crate) send_psn: Option<u32>,
}

/// Firmware's view of the attributes that change by themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpStatus {
    /// Its state. A failure shows here before any CQE has been polled.
    pub state: QpState,
    /// The PSN that it expects next.
    pub receive_psn: u32,
    /// The PSN that it sends next.
    pub send_psn: u32,
}

impl Device {
    /// Changes a QP's state or attributes, if firmware allows that step.
    pub fn modify_qp(&mut self, qpn: Qpn, change: &QpChange) -> Result<Transition, Error> {
        self.firmware.begin("changing a QP");
        self.modify(qpn, change)
    }

    /// Asks firmware how a QP stands.
    pub fn query_qp(&mut self, qpn: Qpn) -> Result<QpStatus, Error> {
        self.firmware.begin("querying a QP");
        self.qp_record(qpn)?;
        let attributes = self.firmware.query(QueryQp {
            qp_id: qpn.0.into(),
            ..Default::default()
        })?;
        Ok(QpStatus {
            state: QpState::from_code(attributes.state & QpAttributes::STATE_MASK),
            receive_psn: attributes.rq_psn.get() & PSN_MASK,
            send_psn: attributes.sq_psn.get() & PSN_MASK,
        })
    }

    /// Takes a new QP as far as it can go without a peer, with what its [`QpKind`] says: an RC QP
    /// to INIT, and any other to RTS.
    pub fn initialize_qp(&mut self, qpn: Qpn) -> Result<Transition, Error> {
        self.firmware.begin("creating a QP");
        let to = |state| QpChange {
            state: Some(state),
            ..QpChange::default()
        };
        let qkey = match self.qp_record(qpn)?.spec.kind {
            QpKind::Connected { access } => {
                let access = Some(access);
                return self.modify(
                    qpn,
                    &QpChange {
                        access,
                        ..to(QpState::Init)
                    },
                );
            }
            QpKind::Datagram { qkey } => Some(qkey),
            QpKind::Gsi => Some(GSI_QKEY),
        };
        self.modify(
            qpn,
            &QpChange {
                qkey,
                ..to(QpState::Init)
            },
        )?;
        self.modify(qpn, &to(QpState::Rtr))?;
        let transition = self.modify(
            qpn,
            &QpChange {
                send_psn: Some(0),
                ..to(QpState::Rts)
            },
        )?;
        if let (Qpn::GSI, Some(dscp)) = (qpn, self.config.dscp) {
            self.set_dscp(qpn, dscp)?;
        }
        Ok(transition)
    }

    /// QP1 takes its DSCP from here, and not from the address handles of its datagrams.
    fn set_dscp(&mut self, qpn: Qpn, dscp: u8) -> Result<(), Error> {
        let mut command = ModifyQp {
            qp_id: qpn.0.into(),
            modify_mask: modify::TOS_DSCP.into(),
            tos: dscp << ECN_BITS,
            ..Default::default()
        };
        self.qp_record(qpn)?
            .describe_sizes(self.format.wqe_mode, &mut command);
        let result = self.firmware.command(command);
        self.firmware.optional(result).map(drop)
    }

    /// Takes an RC QP from INIT through RTR to RTS.
    pub fn connect_qp(
        &mut self,
        qpn: Qpn,
        receive: &ReceiveSettings,
        send: &SendSettings,
    ) -> Result<Transition, Error> {
        self.firmware.begin("connecting a QP");
        let ready_to_receive = QpChange {
            state: Some(QpState::Rtr),
            route: Some(receive.route),
            mtu: Some(receive.mtu),
            peer_qpn: Some(receive.peer_qpn),
            receive_psn: Some(receive.psn),
            read_depth_in: Some(receive.read_depth),
            rnr_timer: Some(receive.rnr_timer),
            ..QpChange::default()
        };
        let ready_to_send = QpChange {
            state: Some(QpState::Rts),
            send_psn: Some(send.psn),
            ack_timeout: Some(send.ack_timeout),
            retries: Some(send.retries),
            rnr_retries: Some(send.rnr_retries),
            read_depth_out: Some(send.read_depth),
            ..QpChange::default()
        };
        self.check_change(&ready_to_send)?;
        self.modify(qpn, &ready_to_receive)?;
        self.modify(qpn, &ready_to_send)
    }

    /// Takes a QP to the error state, after which the card leaves the memory of its requests alone.
    /// Returns why it had stopped already, if an event that has not been polled yet says so.
    ///
    /// If firmware will not stop it the device is given up, so this fails only on a runaway card.
    pub fn stop_qp(&mut self, qpn: Qpn) -> Result<Option<Cause>, Error> {
        self.firmware.begin("stopping a QP");
        self.qp_record(qpn)?;
        let stop = QpChange {
            state: Some(QpState::Error),
            ..QpChange::default()
        };
        if let Err(error) = self.modify(qpn, &stop) {
            self.firmware.note(error.to_string());
            self.firmware.fail(Failure::Unstoppable);
            self.firmware.stopped(self.firmware.check_alive())?;
        }
        Ok(self.pending_cause(qpn))
    }

    fn modify(&mut self, qpn: Qpn, change: &QpChange) -> Result<Transition, Error> {
        self.check_change(change)?;
        let record = self.qp_record(qpn)?;
        let (from, mut network) = (record.current, record.network);
        let state = change.state.unwrap_or(from.state);
        let mut command = ModifyQp::default();
        let mut mask = encode(change, &mut command);
        let mut mtu = change.mtu;
        match (from.state, state) {
            (QpState::Reset, QpState::Init) => {
                command.pkey = DEFAULT_PKEY.into();
                mask |= modify::PKEY;
            }
            // Verbs gives a datagram QP neither, but firmware wants both.
            (QpState::Init, QpState::Rtr) if record.spec.kind.is_datagram() => {
                command.sgid_index = self.gids[0].index.into();
                mask |= modify::SGID_INDEX;
                mtu.get_or_insert(self.info.path_mtu);
            }
            _ => {}
        }
        if let Some(mtu) = mtu {
            command.set_path_mtu_code(self.mtu_code(mtu)?);
            mask |= modify::PATH_MTU;
        }
        if let Some(route) = &change.route {
            network = self.encode_route(route, &mut command)?;
            mask |= ROUTE;
        }
        command.qp_id = qpn.0.into();
        command.modify_mask = mask.into();
        command.set_network_and_state(network, state.code());
        record.describe_sizes(self.format.wqe_mode, &mut command);
        self.firmware.command(command)?;

        let peer = change
            .route
            .map(|route| route.destination)
            .zip(change.peer_qpn);
        let transition = Transition {
            state,
            mtu: mtu.unwrap_or(from.mtu),
            peer: peer.or(from.peer).filter(|_| state != QpState::Reset),
            send_psn: change.send_psn,
        };
        if let Some(record) = self.qps.get_mut(&qpn) {
            (record.current, record.network) = (transition, network);
        }
        Ok(transition)
    }

    fn check_change(&self, change: &QpChange) -> Result<(), Error> {
        let (step, limits) = (self.firmware.step, &self.limits);
        at_most(
            step,
            "the peer's QP number",
            change.peer_qpn.unwrap_or(0),
            QPN_MASK,
        )?;
        for (field, value, limit) in [
            (
                "the peer's read depth",
                change.read_depth_in,
                limits.read_depth_in,
            ),
            (
                "the read depth",
                change.read_depth_out,
                limits.read_depth_out,
            ),
            ("the RNR timer", change.rnr_timer, MAX_TIMER_CODE),
            ("the ACK timeout", change.ack_timeout, MAX_TIMER_CODE),
            ("the number of retries", change.retries, MAX_RETRIES),
            ("the number of RNR retries", change.rnr_retries, MAX_RETRIES),
        ] {
            at_most(step, field, value.unwrap_or(0), limit)?;
        }
        Ok(())
    }

    /// Returns the route's kind of network.
    fn encode_route(&self, route: &Route, command: &mut ModifyQp) -> Result<u8, Error> {
        let path = self.path(route)?;
        command.dgid = path.dgid;
        command.flow_label = route.flow_label.into();
        command.sgid_index = route.source.index.into();
        command.hop_limit = route.hop_limit;
        // Unlike an address handle's, this field takes the DSCP alone.
        command.traffic_class = path.traffic_class >> ECN_BITS;
        let priority = route.priority.or(self.config.priority).unwrap_or(0);
        at_most(self.firmware.step, "the priority", priority, MAX_PRIORITY)?;
        command.vlan =
            (u16::from(priority) << PCP_SHIFT | self.config.tag().unwrap_or(NO_VLAN)).into();
        command.dest_mac = route.next_hop;
        Ok(path.network)
    }

    fn mtu_code(&self, mtu: u16) -> Result<u8, Error> {
        at_most(self.firmware.step, "the path MTU", mtu, self.info.path_mtu)?;
        match ModifyQp::PATH_MTUS.iter().position(|&known| known == mtu) {
            Some(code) => Ok(code as u8),
            None => Err(self.firmware.unsupported(
                format!("{mtu} is not a path MTU"),
                "Use 256, 512, 1024, 2048 or 4096",
            )),
        }
    }
}

/// Fills in the attributes that need no knowledge of the device, and returns their mask.
fn encode(change: &QpChange, command: &mut ModifyQp) -> u32 {
    let mut mask = change.state.map_or(0, |_| modify::STATE);
    macro_rules! set {
        ($($bit:ident: $field:ident = $value:expr;)*) => {$(
            if let Some(value) = $value {
                command.$field = value.into();
                mask |= modify::$bit;
            }
        )*};
    }
    set! {
        ACCESS: access = change.access.map(access_bits);
        QKEY: qkey = change.qkey;
        DEST_QP_ID: dest_qp_id = change.peer_qpn;
        RQ_PSN: rq_psn = change.receive_psn.map(|psn| psn & PSN_MASK);
        SQ_PSN: sq_psn = change.send_psn.map(|psn| psn & PSN_MASK);
        // Firmware wants room for one read, even if there will be none.
        MAX_DEST_RD_ATOMIC: max_dest_rd_atomic = change.read_depth_in.map(|depth| irrq_slots(depth.max(1)));
        MAX_RD_ATOMIC: max_rd_atomic = change.read_depth_out.map(|depth| orrq_slots(depth.max(1)));
        MIN_RNR_TIMER: min_rnr_timer = change.rnr_timer;
        TIMEOUT: timeout = change.ack_timeout;
        RETRY_CNT: retry_cnt = change.retries;
        RNR_RETRY: rnr_retry = change.rnr_retries;
    }
    mask
}

fn access_bits(access: RemoteAccess) -> u8 {
    bits(&[
        (true, qp_access::LOCAL_WRITE),
        (access.read, qp_access::REMOTE_READ),
        (access.write, qp_access::REMOTE_WRITE),
        (access.atomic, qp_access::REMOTE_ATOMIC),
    ])
}
