//! Whether PCIe atomics from a function reach memory, by the kernel's own rules.

use std::fs;

use super::{Function, Host, name_of};
use crate::express::{
    ATOMIC_EGRESS_BLOCK, ATOMIC_REQUESTER_ENABLE, COMPLETES_ATOMICS, DEVICE_CAPABILITIES_2,
    DEVICE_CONTROL_2, FLAGS, FLAGS_TYPE_MASK, ROUTES_ATOMICS, TYPE_DOWNSTREAM_PORT, TYPE_ROOT_PORT,
    TYPE_UPSTREAM_PORT, find_express,
};
use crate::{PciAddress, Problem};

/// Where `bind` notes what it found, since only root can read the registers.
const NOTES: &str = "/run/bnxt-pmd-atomics";
const ROUTED: &str = "PCIe atomics reach memory";
/// The part of configuration space that sysfs shows to everyone.
const PUBLIC_HEADER: usize = 64;

/// The registers of a function's PCI Express capability that bear on atomics.
#[derive(Clone, Copy, Default)]
struct Express {
    port_type: u16,
    capabilities: u16,
    control: u16,
}

impl Host {
    /// Says that they do, or what stops them.
    pub(crate) fn check_atomics(&self, function: &Function) -> Result<String, Problem> {
        let address = function.address;
        let noted = || Some(self.read(&format!("{NOTES}/{address}"))).filter(|it| !it.is_empty());
        match self.trace_atomics(function).or_else(noted) {
            Some(finding) if finding == ROUTED => Ok(finding),
            Some(obstacle) => Err(Problem::new(
                format!("{obstacle}, so peers' atomic operations on this host's memory will fail"),
                "If you need those, allow PCIe AtomicOps in the machine's firmware settings, or \
                 move the card to another slot",
            )),
            None => Err(Problem::new(
                "only root can see whether PCIe atomics reach memory, so they are left off",
                "If peers are to run atomic operations on this host's memory, let `bind` look",
            )
            .by(format!("sudo pmd-ctl bind {address}"))),
        }
    }

    /// Lets a process without root know what [`Self::check_atomics`] finds.
    pub(super) fn remember_atomics(&self, function: &Function) {
        if let Some(finding) = self.trace_atomics(function) {
            self.remember(NOTES, function, &finding);
        }
    }

    /// [`ROUTED`] or the obstacle; nothing if the registers cannot be read.
    fn trace_atomics(&self, function: &Function) -> Option<String> {
        let requester = function.physical_function.unwrap_or(function.address);
        let is_on = self.express(requester)?.control & ATOMIC_REQUESTER_ENABLE != 0;
        for bridge in self.bridges_above(function) {
            let port = self.express(bridge)?;
            let offers = |bits: u16| port.capabilities & bits == bits;
            return Some(match port.port_type {
                TYPE_UPSTREAM_PORT if port.control & ATOMIC_EGRESS_BLOCK != 0 => {
                    format!("the PCIe switch {bridge} blocks atomics")
                }
                TYPE_UPSTREAM_PORT | TYPE_DOWNSTREAM_PORT if !offers(ROUTES_ATOMICS) => {
                    format!("the PCIe switch {bridge} does not route atomics")
                }
                TYPE_ROOT_PORT if !offers(COMPLETES_ATOMICS) => {
                    format!("the PCIe root port {bridge} does not carry out atomics")
                }
                TYPE_ROOT_PORT if function.is_virtual() && !is_on => {
                    format!(
                        "the physical function has PCIe atomics off, and {} inherits that",
                        function.address
                    )
                }
                TYPE_ROOT_PORT => ROUTED.to_owned(),
                _ => continue,
            });
        }
        // A hypervisor that hides the root port turns them on itself, if they work.
        Some(
            if is_on {
                ROUTED
            } else {
                "no PCIe root port is to be seen"
            }
            .to_owned(),
        )
    }

    /// The nearest first.
    fn bridges_above(&self, function: &Function) -> Vec<PciAddress> {
        let folder = fs::canonicalize(self.path(&function.file(""))).unwrap_or_default();
        let parents = folder.ancestors().skip(1);
        parents
            .map_while(|parent| name_of(parent)?.parse().ok())
            .collect()
    }

    /// All zeros for a function that is not PCI Express.
    fn express(&self, address: PciAddress) -> Option<Express> {
        let config = fs::read(self.path(&super::functions::file_of(address, "config"))).ok()?;
        if config.len() <= PUBLIC_HEADER {
            return None;
        }
        let word = |at: u16| Some(u16::from_le_bytes(*config.get(at.into()..)?.first_chunk()?));
        let registers = find_express(word).and_then(|at| {
            Some(Express {
                port_type: word(at + FLAGS)? & FLAGS_TYPE_MASK,
                capabilities: word(at + DEVICE_CAPABILITIES_2)?,
                control: word(at + DEVICE_CONTROL_2)?,
            })
        });
        Some(registers.unwrap_or_default())
    }
}
