//! The port: its link and counters.

use std::mem;
use std::time::Instant;

use bnxt_hsi::hwrm::*;
use bnxt_hsi::regs::Chip;
use zerocopy::IntoBytes;

use super::{Outcome, Session, done, require};
use crate::role::Role;
use crate::{Options, profile};

const P5_SPEEDS: u16 = PortPhyQcapsResponse::SUPPORTED_SPEEDS_AUTO_MODE_100GB;
const P7_SPEEDS: u16 = PortPhyQcapsResponse::SUPPORTED_SPEEDS2_AUTO_MODE_400GB_PAM4_112;
const P7_LANES: u8 = 4;

pub(crate) struct Link {
    is_forced_down: bool,
    has_carrier: bool,
    is_unplugged: bool,
    /// The PHY gives back what it is sent, and is cut off from the wire.
    is_looped: bool,
    needs_phy_loopback: bool,
    plugged_in_at: Option<Instant>,
    /// The state that was last announced.
    was_up: bool,
    auto_pause: u8,
    force_pause: u8,
}

impl Link {
    pub fn new(options: &Options, role: Role) -> Self {
        // Linux leaves a card's link forced down; one of the chips starts so, and one does not.
        let is_forced_down = options.chip == Chip::P5 && !role.is_virtual();
        Self {
            is_forced_down,
            has_carrier: true,
            is_unplugged: false,
            is_looped: false,
            needs_phy_loopback: options.needs_phy_loopback,
            plugged_in_at: None,
            was_up: !is_forced_down,
            auto_pause: 0,
            force_pause: 0,
        }
    }

    pub fn is_up(&self) -> bool {
        !self.is_forced_down && (self.is_looped || self.has_carrier && !self.is_unplugged)
    }

    pub fn reaches_wire(&self) -> bool {
        self.is_up() && !self.is_looped
    }

    pub fn loops_back(&self) -> bool {
        self.is_looped || !self.needs_phy_loopback
    }

    pub fn unplug(&mut self, until: Option<Instant>) {
        self.is_unplugged = true;
        self.plugged_in_at = until;
    }

    pub fn plug_in(&mut self) {
        self.is_unplugged = false;
        self.plugged_in_at = None;
    }

    pub fn sense(&mut self, has_carrier: bool, now: Instant) {
        self.has_carrier = has_carrier;
        if self.plugged_in_at.is_some_and(|time| now >= time) {
            self.plug_in();
        }
    }

    /// The new state, once after each change.
    pub fn take_change(&mut self) -> Option<bool> {
        let is_up = self.is_up();
        (mem::replace(&mut self.was_up, is_up) != is_up).then_some(is_up)
    }
}

pub(super) fn check_port(id: impl Into<u16>) -> Outcome<()> {
    let id = id.into();
    require!(id == profile::PORT_ID, Command, "there is no port {id}");
    Ok(())
}

impl Session<'_> {
    pub(super) fn link_capabilities(
        &mut self,
        request: &PortPhyQcapsRequest,
    ) -> Outcome<PortPhyQcapsResponse> {
        check_port(request.port_id)?;
        let mut reply = PortPhyQcapsResponse {
            flags: PortPhyQcapsResponse::FLAGS_AUTONEG_LPBK_SUPPORTED,
            port_cnt: 1,
            ..Default::default()
        };
        match self.host.chip {
            Chip::P5 => reply.supported_speeds_auto_mode.set(P5_SPEEDS),
            Chip::P7 => {
                reply
                    .flags2
                    .set(PortPhyQcapsResponse::FLAGS2_SPEEDS2_SUPPORTED);
                reply.supported_speeds2_auto_mode.set(P7_SPEEDS);
            }
        }
        Ok(reply)
    }

    pub(super) fn link_state(
        &mut self,
        request: &PortPhyQcfgRequest,
    ) -> Outcome<PortPhyQcfgResponse> {
        type Reply = PortPhyQcfgResponse;
        check_port(request.port_id)?;
        let link = &self.firmware.link;
        let mut reply = Reply {
            duplex_cfg: Reply::DUPLEX_STATE_FULL,
            duplex_state: Reply::DUPLEX_STATE_FULL,
            auto_mode: Reply::AUTO_MODE_SPEED_MASK,
            auto_pause: link.auto_pause,
            force_pause: link.force_pause,
            pause: (link.auto_pause | link.force_pause) & (Reply::PAUSE_TX | Reply::PAUSE_RX),
            media_type: Reply::MEDIA_TYPE_DAC,
            fec_cfg: Reply::FEC_CFG_FEC_NONE_SUPPORTED.into(),
            ..Reply::default()
        };
        let speed = match self.host.chip {
            Chip::P5 => {
                reply.support_speeds.set(P5_SPEEDS);
                reply.auto_link_speed_mask.set(P5_SPEEDS);
                Reply::LINK_SPEED_100GB
            }
            Chip::P7 => {
                reply.option_flags = Reply::OPTION_FLAGS_SPEEDS2_SUPPORTED;
                reply.support_speeds2.set(P7_SPEEDS);
                reply.auto_link_speeds2.set(P7_SPEEDS);
                reply.active_lanes = P7_LANES;
                Reply::LINK_SPEED_400GB
            }
        };
        if link.is_up() {
            reply.link = Reply::LINK_LINK;
            reply.link_speed.set(speed);
        }
        Ok(reply)
    }

    pub(super) fn configure_link(&mut self, request: &PortPhyCfgRequest) -> Outcome {
        type Request = PortPhyCfgRequest;
        check_port(request.port_id)?;
        let has = |flag: u32| request.flags.get() & flag != 0;
        let enables = |bit: u32| request.enables.get() & bit != 0;
        require!(
            !has(Request::FLAGS_FORCE),
            Command,
            "PORT_PHY_QCAPS offers no forced speed"
        );
        let link = &mut self.firmware.link;
        if has(Request::FLAGS_FORCE_LINK_DWN) {
            link.is_forced_down = true;
        } else if has(Request::FLAGS_RESET_PHY | Request::FLAGS_RESTART_AUTONEG) {
            let (bit, mask, offered) = match self.host.chip {
                Chip::P5 => (
                    Request::ENABLES_AUTO_LINK_SPEED_MASK,
                    request.auto_link_speed_mask,
                    P5_SPEEDS,
                ),
                Chip::P7 => {
                    let bit = Request::ENABLES_AUTO_LINK_SPEEDS2_MASK;
                    (bit, request.auto_link_speeds2_mask, P7_SPEEDS)
                }
            };
            require!(
                !enables(bit) || mask == offered,
                Command,
                "advertises speeds {mask:#x}, but the port has {offered:#x}"
            );
            link.is_forced_down = false;
        }
        if enables(Request::ENABLES_LPBK) {
            link.is_looped = request.lpbk == Request::LPBK_LOCAL;
            self.host.loops_back = link.loops_back();
        }
        if enables(Request::ENABLES_AUTO_PAUSE) {
            link.auto_pause = request.auto_pause;
        }
        if enables(Request::ENABLES_FORCE_PAUSE) {
            link.force_pause = request.force_pause;
        }
        done()
    }

    pub(super) fn port_counters(
        &mut self,
        request: &PortQstatsRequest,
    ) -> Outcome<PortQstatsResponse> {
        check_port(request.port_id)?;
        let counters = &self.counters;
        let tx = PortTxCounters {
            tx_total_frames: counters.wire.sent.into(),
            tx_good_frames: counters.wire.sent.into(),
            tx_stat_discard: counters.wire.discarded.into(),
            ..PortTxCounters::default()
        };
        let rx = PortRxCounters {
            rx_total_frames: counters.rx_frames.into(),
            rx_good_frames: (counters.rx_frames - counters.rx_oversize).into(),
            rx_ovrsz_frames: counters.rx_oversize.into(),
            rx_bytes: counters.rx_bytes.into(),
            rx_stat_discard: counters.rx_no_buffer.into(),
            ..PortRxCounters::default()
        };
        let memory = &mut self.host.memory;
        memory.write(
            request.tx_stat_host_addr.get(),
            tx.as_bytes(),
            "the port's counters",
        )?;
        memory.write(
            request.rx_stat_host_addr.get(),
            rx.as_bytes(),
            "the port's counters",
        )?;
        Ok(PortQstatsResponse {
            tx_stat_size: (size_of_val(&tx) as u16).into(),
            rx_stat_size: (size_of_val(&rx) as u16).into(),
            ..PortQstatsResponse::default()
        })
    }
}
