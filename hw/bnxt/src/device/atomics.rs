//! PCIe atomics, by which the card carries out a peer's atomic operations on this host's memory.

use bnxt_vfio::PciFunction;
use bnxt_vfio::express::{ATOMIC_REQUESTER_ENABLE, DEVICE_CONTROL_2, find_express};

use crate::Error;
use crate::firmware::Firmware;

/// Turns them on if they can reach memory, and returns whether they are on.
pub(super) fn enable(firmware: &mut Firmware) -> Result<bool, Error> {
    let is_virtual = firmware.is_virtual;
    firmware.pci(|function| {
        let routed = function.routes_atomics();
        // A virtual function has no switch of its own.
        if is_virtual {
            return Ok(routed);
        }
        let Some(express) = find_express(|offset| read(function, offset)) else {
            return Ok(false);
        };
        let at = express + DEVICE_CONTROL_2;
        let control = read(function, at).unwrap_or(0);
        if routed {
            function.write_config(at, &(control | ATOMIC_REQUESTER_ENABLE).to_le_bytes())?;
        }
        Ok(routed || control & ATOMIC_REQUESTER_ENABLE != 0)
    })
}

fn read(function: &dyn PciFunction, offset: u16) -> Option<u16> {
    let mut bytes = [0; size_of::<u16>()];
    function.read_config(offset, &mut bytes).ok()?;
    Some(u16::from_le_bytes(bytes))
}
