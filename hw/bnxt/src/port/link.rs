//! The link: its state, and bringing it up with the settings that firmware has stored.

use bnxt_hsi::hwrm::{
    PortPhyCfgRequest as Request, PortPhyQcapsRequest, PortPhyQcapsResponse, PortPhyQcfgRequest,
    PortPhyQcfgResponse as State,
};

use crate::firmware::{Firmware, Held};
use crate::{Error, Link};

/// Firmware's unit of speed, in Mb/s.
const SPEED_UNIT: u32 = 100;

/// What the port's PHY can do.
pub(crate) struct Phy {
    flags: u16,
}

impl Phy {
    pub(crate) fn query(firmware: &mut Firmware) -> Result<Self, Error> {
        Ok(Self {
            flags: firmware.call(PortPhyQcapsRequest::default())?.flags2.get(),
        })
    }

    pub(crate) fn can_pause(&self) -> bool {
        self.flags
            & (PortPhyQcapsResponse::FLAGS2_PAUSE_UNSUPPORTED
                | PortPhyQcapsResponse::FLAGS2_PFC_UNSUPPORTED)
            == 0
    }

    /// The present state.
    pub(crate) fn link(firmware: &mut Firmware) -> Result<Link, Error> {
        firmware
            .call(PortPhyQcfgRequest::default())
            .map(|state| link_of(&state))
    }

    /// Starts the link if an earlier driver forced it down, without waiting for it to come up. A
    /// function that shares its port leaves the link alone.
    pub(crate) fn start(&self, firmware: &mut Firmware, owns_port: bool) -> Result<Link, Error> {
        let state = firmware.call(PortPhyQcfgRequest::default())?;
        let link = link_of(&state);
        if owns_port {
            if !link.up {
                let started = firmware.call(self.restart(&state));
                firmware.optional(started)?;
            }
            firmware.hold(Held::Link);
        }
        Ok(link)
    }

    /// Turns all that the port sends back into it, until the device is closed.
    pub(crate) fn loop_back(firmware: &mut Firmware) -> Result<(), Error> {
        firmware.call(Request {
            enables: Request::ENABLES_LPBK.into(),
            lpbk: Request::LPBK_LOCAL,
            ..Default::default()
        })?;
        firmware.hold(Held::PhyLoopback);
        Ok(())
    }

    /// The request that applies the present settings again.
    fn restart(&self, state: &State) -> Request {
        let new_speeds = self.flags & PortPhyQcapsResponse::FLAGS2_SPEEDS2_SUPPORTED != 0;
        let mut request = Request {
            flags: Request::FLAGS_RESET_PHY.into(),
            ..Default::default()
        };
        if (State::AUTO_MODE_NONE + 1..=State::AUTO_MODE_SPEED_MASK).contains(&state.auto_mode) {
            request.flags |= Request::FLAGS_RESTART_AUTONEG;
            request.enables |= Request::ENABLES_AUTO_MODE;
            request.auto_mode = Request::AUTO_MODE_SPEED_MASK;
            if new_speeds {
                request.enables |= Request::ENABLES_AUTO_LINK_SPEEDS2_MASK;
                request.auto_link_speeds2_mask = state.auto_link_speeds2;
                return request;
            }
            if state.auto_link_speed_mask != 0 {
                request.enables |= Request::ENABLES_AUTO_LINK_SPEED_MASK;
                request.auto_link_speed_mask = state.auto_link_speed_mask;
            }
            if state.auto_pam4_link_speed_mask != 0 {
                request.enables |= Request::ENABLES_AUTO_PAM4_LINK_SPEED_MASK;
                request.auto_link_pam4_speed_mask = state.auto_pam4_link_speed_mask;
            }
            return request;
        }
        request.flags |= Request::FLAGS_FORCE;
        if new_speeds {
            request.enables |= Request::ENABLES_FORCE_LINK_SPEEDS2;
            request.force_link_speeds2 = state.force_link_speeds2;
        } else if state.force_pam4_link_speed != 0 {
            request.enables |= Request::ENABLES_FORCE_PAM4_LINK_SPEED;
            request.force_pam4_link_speed = state.force_pam4_link_speed;
        } else {
            request.force_link_speed = state.force_link_speed;
        }
        request
    }
}

fn link_of(state: &State) -> Link {
    match state.link {
        State::LINK_LINK => Link {
            up: true,
            speed: u32::from(state.link_speed.get()) * SPEED_UNIT,
        },
        _ => Link::default(),
    }
}
