//! A machine with RDT: its sysfs in a temporary folder, its registers in memory.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fs, io};

use nix::errno::Errno;
use tempfile::TempDir;
use x86::msr::{IA32_PQR_ASSOC, IA32_QM_CTR, IA32_QM_EVTSEL};

use crate::machine::{CpuidLeaf, Machine, Registers};
use crate::msr::RMID_SNC_CONFIG;
use crate::source::Event;
use crate::{Error, Monitor, Options};

pub const L3_BYTES: u64 = 32 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Model {
    pub vendor: &'static [u8; 4],
    pub signature: u32,
    pub cpus: usize,
    pub caches: usize,
    /// Leaf 0xF, subleaf 1.
    pub l3: CpuidLeaf,
}

/// Two sockets of four CPUs; 1000 bytes to the unit, 8 RMIDs, counters of 24 bits.
pub const SMALL: Model = Model {
    vendor: b"Genu",
    signature: 0x606a6,
    cpus: 8,
    caches: 2,
    l3: [0, 1000, 7, 7],
};

#[derive(Default)]
pub struct State {
    /// By cache, RMID and event.
    pub counters: BTreeMap<(usize, u64, u64), u64>,
    /// By CPU and register.
    pub registers: BTreeMap<(usize, u32), u64>,
    pub cpuid: BTreeMap<(u32, u32), CpuidLeaf>,
    pub offline: BTreeSet<usize>,
    /// For each counter read: the CPU read, the CPU that its thread is pinned to, and that thread.
    pub reads: Vec<(usize, Option<usize>, std::thread::Thread)>,
    pub open_error: Option<Errno>,
    pub mkdir_error: Option<Errno>,
}

type Hook = Arc<dyn Fn(&StandIn, usize) + Send + Sync>;

pub struct StandIn {
    model: Model,
    root: TempDir,
    state: Mutex<State>,
    after_read: Mutex<Option<Hook>>,
    /// Removing a group waits for it, as it does for the kernel's.
    pub resctrl_lock: Mutex<()>,
}

thread_local!(static PINNED: Cell<Option<usize>> = const { Cell::new(None) });

impl StandIn {
    pub fn new(model: Model) -> Arc<Self> {
        let cpuid = [
            ((0, 0), [0x10, u32::from_le_bytes(*model.vendor), 0, 0]),
            ((1, 0), [model.signature, 0, 0, 0]),
            ((7, 0), [0, 1 << 12, 0, 0]),
            ((0xf, 0), [0, model.l3[2], 0, 2]),
            ((0xf, 1), model.l3),
        ];
        let machine = Self {
            model,
            root: TempDir::new().unwrap(),
            state: Mutex::new(State {
                cpuid: cpuid.into(),
                ..State::default()
            }),
            after_read: Mutex::new(None),
            resctrl_lock: Mutex::new(()),
        };
        machine.write(
            "/sys/devices/system/cpu/online",
            &format!("0-{}", model.cpus - 1),
        );
        for cpu in 0..model.cpus {
            let cache = format!("/sys/devices/system/cpu/cpu{cpu}/cache/index3");
            machine.write(&format!("{cache}/level"), "3");
            machine.write(&format!("{cache}/id"), &machine.cache_of(cpu).to_string());
            machine.write(&format!("{cache}/size"), &format!("{}K", L3_BYTES >> 10));
        }
        Arc::new(machine)
    }

    pub fn open(self: &Arc<Self>, options: &Options) -> Result<Monitor, Error> {
        Monitor::open_on(self.clone(), options)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn cache_of(&self, cpu: usize) -> usize {
        cpu / (self.model.cpus / self.model.caches)
    }

    pub fn set(&self, cache: usize, rmid: u64, event: Event, value: u64) {
        self.state()
            .counters
            .insert((cache, rmid, event as u64), value);
    }

    pub fn association(&self, cpu: usize) -> u64 {
        self.state()
            .registers
            .get(&(cpu, IA32_PQR_ASSOC))
            .copied()
            .unwrap_or(0)
    }

    /// Runs `hook` with the CPU once a counter's value is latched, before the read returns.
    pub fn after_read(&self, hook: impl Fn(&Self, usize) + Send + Sync + 'static) {
        *self.after_read.lock().unwrap() = Some(Arc::new(hook));
    }

    pub fn write(&self, path: &str, line: &str) {
        write(&self.path(path), line);
    }
}

pub fn write(path: &Path, line: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, format!("{line}\n")).unwrap();
}

impl Machine for StandIn {
    fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(&path[1..])
    }

    fn cpuid(&self, leaf: u32, subleaf: u32) -> CpuidLeaf {
        self.state().cpuid[&(leaf, subleaf)]
    }

    fn registers(&self, cpu: usize) -> io::Result<Box<dyn Registers + '_>> {
        let state = self.state();
        match state
            .open_error
            .or(state.offline.contains(&cpu).then_some(Errno::ENXIO))
        {
            Some(errno) => Err(errno.into()),
            None => Ok(Box::new(Cpu(self, cpu))),
        }
    }

    fn pin(&self, cpu: usize) -> bool {
        PINNED.set((!self.state().offline.contains(&cpu)).then_some(cpu));
        PINNED.get().is_some()
    }

    fn pinned_cpu(&self) -> Option<usize> {
        PINNED.get()
    }

    fn make_group(&self, path: &Path) -> io::Result<()> {
        if let Some(errno) = self.state().mkdir_error {
            return Err(errno.into());
        }
        fs::create_dir(path)?;
        for cache in 0..self.model.caches {
            write(
                &path.join(format!("mon_data/mon_L3_{cache:02}/llc_occupancy")),
                "64",
            );
        }
        ["tasks", "cpus_list"]
            .iter()
            .try_for_each(|file| fs::write(path.join(file), ""))
    }

    fn remove_group(&self, path: &Path) -> io::Result<()> {
        let _held = self.resctrl_lock.lock();
        fs::remove_dir_all(path)
    }
}

struct Cpu<'a>(&'a StandIn, usize);

impl Registers for Cpu<'_> {
    fn read(&self, register: u32) -> io::Result<u64> {
        let &Self(machine, cpu) = self;
        let mut state = machine.state();
        if register != IA32_QM_CTR {
            return match state.registers.get(&(cpu, register)) {
                None if register == RMID_SNC_CONFIG => Err(Errno::EIO.into()),
                value => Ok(value.copied().unwrap_or(0)),
            };
        }
        let selection = state.registers[&(cpu, IA32_QM_EVTSEL)];
        let key = (machine.cache_of(cpu), selection >> 32, selection & 0xff);
        let valid = key.1 <= machine.model.l3[2].into();
        let value = if valid {
            state.counters.get(&key).copied().unwrap_or(0)
        } else {
            1 << 63
        };
        state
            .reads
            .push((cpu, PINNED.get(), std::thread::current()));
        drop(state);
        let hook = machine.after_read.lock().unwrap().clone();
        hook.inspect(|hook| hook(machine, cpu));
        Ok(value)
    }

    fn write(&self, register: u32, value: u64) -> io::Result<()> {
        assert!([IA32_QM_EVTSEL, IA32_PQR_ASSOC].contains(&register));
        self.0.state().registers.insert((self.1, register), value);
        Ok(())
    }
}
