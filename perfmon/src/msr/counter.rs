//! Reading one RMID's counters: select, read, and check that the selection held.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use nix::errno::Errno;
use x86::msr::{IA32_QM_CTR, IA32_QM_EVTSEL};

use super::Capabilities;
use crate::DomainError;
use crate::machine::{Machine, Registers};
use crate::source::{Answer, Count, Event, Probe};

const RMID_SHIFT: u32 = 32;
const FLAG_ERROR: u64 = 1 << 63;
const FLAG_UNAVAILABLE: u64 = 1 << 62;
/// How often a read is tried while something else keeps changing the selection.
const ATTEMPTS: usize = 3;

pub(super) struct Hardware {
    pub machine: Arc<dyn Machine>,
    pub capabilities: Capabilities,
    /// Sub-NUMA nodes in each L3. They divide its RMIDs, and its unit, between them.
    pub nodes: u32,
    /// Held from selecting to checking, as each CPU has one selection.
    pub selections: BTreeMap<usize, Mutex<()>>,
}

impl Hardware {
    pub fn rmids(&self) -> u32 {
        self.capabilities.rmids / self.nodes
    }
}

pub(super) struct RmidProbe {
    pub hardware: Arc<Hardware>,
    pub rmid: u32,
    /// Domains in which the RMID may still tag somebody else's lines.
    pub unchecked: Vec<u32>,
}

impl Probe for RmidProbe {
    fn read(&self, domain: u32, cpu: Option<usize>, event: Event) -> Answer {
        let (&cpu, selection) = cpu
            .and_then(|cpu| self.hardware.selections.get_key_value(&cpu))
            .ok_or(DomainError::CpuOffline)?;
        let _held = selection.lock().unwrap_or_else(PoisonError::into_inner);
        self.count(domain, cpu, event)
    }

    fn read_directly(&self, domain: u32, cpu: usize, event: Event) -> Option<Answer> {
        let _held = self.hardware.selections.get(&cpu)?.try_lock().ok()?;
        Some(self.count(domain, cpu, event))
    }
}

impl RmidProbe {
    fn count(&self, domain: u32, cpu: usize, event: Event) -> Answer {
        if self.unchecked.contains(&domain) {
            return Err(DomainError::NoRmid);
        }
        let hardware = &*self.hardware;
        let registers = hardware.machine.registers(cpu).map_err(classify)?;
        let of_node = |node| read_counter(&*registers, self.rmid + node * hardware.rmids(), event);
        Ok(Count {
            units: (0..hardware.nodes).map(of_node).collect::<Result<_, _>>()?,
            bytes_per_unit: hardware.capabilities.bytes_per_unit / u64::from(hardware.nodes),
            width: Some(hardware.capabilities.width),
            taken: Instant::now(),
        })
    }
}

fn read_counter(registers: &dyn Registers, rmid: u32, event: Event) -> Result<u64, DomainError> {
    let selection = u64::from(rmid) << RMID_SHIFT | event as u64;
    for _ in 0..ATTEMPTS {
        registers
            .write(IA32_QM_EVTSEL, selection)
            .map_err(classify)?;
        let counter = registers.read(IA32_QM_CTR).map_err(classify)?;
        if registers.read(IA32_QM_EVTSEL).map_err(classify)? != selection {
            continue;
        }
        return if counter & FLAG_ERROR != 0 {
            Err(DomainError::Error)
        } else if counter & FLAG_UNAVAILABLE != 0 {
            Err(DomainError::Unavailable)
        } else {
            Ok(counter)
        };
    }
    Err(DomainError::SelectionChanged)
}

fn classify(error: io::Error) -> DomainError {
    match error.raw_os_error().map(Errno::from_raw) {
        // The device file of an offline CPU is removed, or is left and refuses.
        Some(Errno::ENXIO | Errno::ENOENT) => DomainError::CpuOffline,
        Some(Errno::EPERM | Errno::EACCES) => DomainError::Denied,
        _ => DomainError::Unreadable,
    }
}
