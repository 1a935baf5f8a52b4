//! What a virtual function (VF) must settle with its physical function (PF), whose driver has the
//! last word on its MAC address, its VLAN and the port.

use bnxt_hsi::hwrm::{FuncQcfgResponse, FuncVfCfgRequest, status};

use super::{Device, function};
use crate::firmware::Firmware;
use crate::{Config, Error};

/// The VLAN that the PF puts the function in. The card then adds and removes the tags.
pub(super) fn imposed_vlan(firmware: &Firmware, settings: &FuncQcfgResponse) -> Option<u16> {
    let id = settings.vlan.get() & FuncQcfgResponse::VLAN_ID_MASK;
    (firmware.is_virtual && id != 0).then_some(id)
}

/// Refuses the settings that only the PF can carry out, and says how to do so there.
pub(super) fn check_config(
    firmware: &Firmware,
    config: &Config,
    imposed_vlan: Option<u16>,
) -> Result<(), Error> {
    let refuse = |problem: String, remedy| Err(firmware.unsupported(problem, remedy));
    match (config.priority, config.vlan, imposed_vlan) {
        (Some(priority), ..) if config.pfc => {
            let dscp = config
                .dscp
                .map(|dscp| format!(" dscp-prio {dscp}:{priority}"))
                .unwrap_or_default();
            refuse(
                format!(
                    "a virtual function cannot turn PFC on. With the physical function's interface \
                     for PF, run `sudo dcb ets set dev PF tc-tsa 0:ets 1:ets tc-bw 0:50 1:50 \
                     prio-tc all:0 {priority}:1`, `sudo dcb pfc set dev PF prio-pfc {priority}:on` \
                     and `sudo dcb app add dev PF dgram-port-prio 4791:{priority}{dscp}`"
                ),
                "Then leave `--pfc` out; `pmd-ctl devices` shows that interface",
            )
        }
        (_, Some(asked), Some(imposed)) if asked != imposed => refuse(
            format!(
                "VLAN {asked} was asked for, but the physical function keeps this virtual function \
                 in VLAN {imposed}; `sudo ip link set PF vf NUMBER vlan {asked}` would move it"
            ),
            "Run that with the names from `pmd-ctl devices`, or leave `--vlan` out",
        ),
        (Some(priority), _, Some(imposed)) => refuse(
            format!(
                "the physical function writes this virtual function's VLAN tags, and so their \
                 priority; `sudo ip link set PF vf NUMBER vlan {imposed} qos {priority}` sets it"
            ),
            "Run that with the names from `pmd-ctl devices`, and leave `--priority` out",
        ),
        _ => Ok(()),
    }
}

/// Has the PF approve the address that it gave the function or, if it gave none, `proposal`.
pub(super) fn agree_on_mac(
    firmware: &mut Firmware,
    given: [u8; 6],
    proposal: [u8; 6],
) -> Result<[u8; 6], Error> {
    let mac = if is_given(given) { given } else { proposal };
    let request = FuncVfCfgRequest {
        enables: FuncVfCfgRequest::ENABLES_DFLT_MAC_ADDR.into(),
        dflt_mac_addr: mac,
        ..Default::default()
    };
    match firmware.call(request) {
        Err(Error::Refused { status, reason, .. }) if status != status::PF_UNAVAILABLE => {
            // Older drivers of the PF refuse the very address that they gave.
            if mac == given {
                return Ok(mac);
            }
            let mac = mac.map(|byte| format!("{byte:02x}")).join(":");
            Err(firmware.unsupported(
                format!(
                    "the physical function gave this virtual function no MAC address, and refused \
                     {mac} ({reason}); `sudo ip link set PF vf NUMBER mac {mac}` gives it one"
                ),
                "Run that with the names from `pmd-ctl devices`",
            ))
        }
        result => result.map(|_| mac),
    }
}

fn is_given(mac: [u8; 6]) -> bool {
    mac != [0; 6]
}

impl Device {
    /// Whether the PF has given the function another MAC address or VLAN than it runs with.
    pub(super) fn was_reconfigured(&mut self) -> Result<bool, Error> {
        let firmware = &mut self.firmware;
        firmware.begin("reading the virtual function's settings");
        let mac = function::capabilities(firmware)?.mac_address;
        let settings = function::settings(firmware)?;
        Ok(is_given(mac) && mac != self.info.mac
            || imposed_vlan(firmware, &settings) != self.info.imposed_vlan)
    }
}
