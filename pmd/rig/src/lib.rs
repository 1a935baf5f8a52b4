//! Hosts on software NICs and virtual time, for tests and benchmarks.
//!
//! One thread steps every NIC, control thread and core, so a run depends on its seed alone. A
//! [`Net`] is a switch and a clock. It gives the settings of each [`Host`], starts it, and runs them
//! all until a condition holds. A host is the library's NIC and cores, with the software NIC behind
//! them, in which faults are planned.
//!
//! Internal to bnxt-pmd: this interface may change in any release.

#![forbid(unsafe_code)]

mod verbs;

use std::net::{IpAddr, Ipv4Addr};
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use bnxt_diag::Hub;
use bnxt_sim::Card;
use pmd::internal::{self, VirtualClock};
use pmd::{Cidr, Core, Nic, NicBuilder, Port};

/// Both generations, as `sim:chip=` names them.
pub const CHIPS: [&str; 2] = ["p5", "p7"];
/// The time that a step takes while there is work.
const BUSY_TICK: Duration = Duration::from_micros(10);
/// Idle steps grow to this, so that waiting for a timeout takes few of them.
const LONGEST_TICK: Duration = Duration::from_millis(10);
/// 198.18.0.0/15 is set aside for tests, and has room for thousands of hosts.
const UNDERLAY: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);
const IPOIB: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 0);
const PREFIX_LEN: u8 = 16;

fn address(subnet: Ipv4Addr, host: usize) -> Cidr {
    let address = Ipv4Addr::from_bits(subnet.to_bits() + host as u32 + 1);
    Cidr::new(address.into(), PREFIX_LEN).expect("the prefix fits")
}

/// The underlay address that [`Net::builder`] gives the host with this index.
pub fn underlay(host: usize) -> IpAddr {
    address(UNDERLAY, host).addr()
}

/// An IPoIB address for the host with this index.
pub fn ipoib(host: usize) -> Cidr {
    address(IPOIB, host)
}

/// A NIC with its cores started. Dropping it is a clean exit.
pub struct Host {
    /// Dropped before the NIC.
    pub cores: Vec<Core>,
    /// The library's NIC.
    pub nic: Nic,
    /// The software NIC behind it.
    pub card: Card,
    /// What `pmd-ctl` would read.
    pub hub: Arc<Hub>,
    /// The first error that a core's poll gave since the last open.
    pub poll_error: Option<pmd::Error>,
}

impl Host {
    /// The first core.
    pub fn core(&mut self) -> &mut Core {
        &mut self.cores[0]
    }

    /// One turn of the software NIC, the control thread and each core. True if any had work.
    pub fn step(&mut self) -> bool {
        let mut busy = internal::step(&self.nic);
        for core in &mut self.cores {
            match core.poll() {
                Ok(work) => busy |= work > 0,
                Err(error) => drop(self.poll_error.get_or_insert(error)),
            }
        }
        busy
    }

    /// Drops the cores, reopens the NIC and starts new ones.
    pub fn reopen(&mut self) -> pmd::Result<()> {
        self.cores.clear();
        self.nic.reopen()?;
        self.cores = start_cores(&self.nic)?;
        self.poll_error = None;
        Ok(())
    }
}

fn start_cores(nic: &Nic) -> pmd::Result<Vec<Core>> {
    nic.ports()?.into_iter().map(Port::start).collect()
}

/// Hosts on one switch, indexed in the order in which they were added.
///
/// Dropping it closes them all, and panics if any software NIC has recorded a violation.
pub struct Net {
    /// The time on every host.
    pub clock: VirtualClock,
    /// None for a host that has been stopped or killed.
    pub hosts: Vec<Option<Host>>,
    chip: String,
    wire: String,
    /// Differs for each NIC that is made.
    next_seed: u64,
    tick: Duration,
}

impl Net {
    /// An empty network whose NICs will be of the generation `chip`.
    pub fn new(chip: &str) -> Self {
        Self::with_seed(chip, 0)
    }

    /// As [`new`](Self::new), with other faults, ids and sequence numbers.
    pub fn with_seed(chip: &str, seed: u32) -> Self {
        static WIRES: AtomicU32 = AtomicU32::new(0);
        Self {
            clock: VirtualClock::default(),
            hosts: Vec::new(),
            chip: chip.into(),
            wire: format!("rig-{}", WIRES.fetch_add(1, Ordering::Relaxed)),
            next_seed: u64::from(seed) << u32::BITS,
            tick: BUSY_TICK,
        }
    }

    /// Settings for the host with this index, at [`underlay`] and with an Ethernet MTU of 9000.
    pub fn builder(&mut self, host: usize) -> NicBuilder {
        self.builder_at(host, address(UNDERLAY, host), "")
    }

    /// As [`builder`](Self::builder), with another address and more `sim:` options.
    pub fn builder_at(&mut self, host: usize, ip: Cidr, options: &str) -> NicBuilder {
        self.next_seed += 1;
        let Self {
            wire,
            chip,
            next_seed: seed,
            ..
        } = self;
        let [high, low] = (host as u16 + 1).to_be_bytes();
        let mac = format!("02:00:00:00:{high:02x}:{low:02x}");
        let usual = [
            ("wire", &*wire),
            ("chip", chip),
            ("mac", &mac),
            ("seed", &seed.to_string()),
        ];
        let usual = usual
            .into_iter()
            .filter(|(key, _)| !options.contains(&format!("{key}=")));
        let usual: String = usual
            .map(|(key, value)| format!("{key}={value},"))
            .collect();
        let builder = Nic::builder(&format!("sim:{usual}{options}"), ip)
            .mtu(9000)
            .queue_pairs(256);
        internal::on_virtual_time(builder, &self.clock, *seed)
    }

    /// Opens the host with this index, or restarts one that is gone, and starts its cores.
    pub fn start(&mut self, host: usize, builder: NicBuilder) -> &mut Host {
        let nic = builder.open().expect("the NIC opens");
        if self.hosts.len() <= host {
            self.hosts.resize_with(host + 1, || None);
        }
        self.hosts[host].insert(Host {
            cores: start_cores(&nic).expect("the cores start"),
            card: internal::card(&nic).expect("the NIC is simulated"),
            hub: internal::hub(&nic),
            poll_error: None,
            nic,
        })
    }

    /// Lets the software NICs of two hosts carry and acknowledge all that has been posted. No core
    /// polls, and no time passes.
    pub fn settle_cards(&self, hosts: [usize; 2]) {
        let step = |host: usize| self[host].card.step(self.clock.now());
        while step(hosts[0]) | step(hosts[1]) {}
    }

    /// Closes a host in good order, as SIGTERM would.
    pub fn stop(&mut self, host: usize) {
        self.try_stop(host).expect("the NIC closes");
    }

    /// As [`stop`](Self::stop), where firmware may refuse a command of the teardown.
    pub fn try_stop(&mut self, host: usize) -> pmd::Result<()> {
        let Some(Host {
            cores, nic, card, ..
        }) = self.hosts[host].take()
        else {
            return Ok(());
        };
        drop(cores);
        let closed = nic.close();
        let violations = card.violations();
        assert!(
            violations.is_empty(),
            "host {host} broke the card's rules: {violations:#?}"
        );
        closed
    }

    /// Ends a host without a word to its peers, as `kill -9` would.
    pub fn kill(&mut self, host: usize) {
        self[host].card.inject(bnxt_sim::Fault::Removal);
        self.stop(host);
    }

    /// Steps every host once, and moves the clock on. True if any had work.
    pub fn step(&mut self) -> bool {
        let hosts = self.hosts.iter_mut().flatten();
        let busy = hosts.fold(false, |busy, host| host.step() | busy);
        self.tick = if busy {
            BUSY_TICK
        } else {
            LONGEST_TICK.min(self.tick * 2)
        };
        self.clock.advance(self.tick);
        busy
    }

    /// Steps until `done`, which is called before each step, or for `limit`. True if done.
    #[must_use]
    pub fn run_until(&mut self, limit: Duration, mut done: impl FnMut(&mut Self) -> bool) -> bool {
        let deadline = self.clock.now() + limit;
        while !done(self) {
            if self.clock.now() >= deadline {
                return false;
            }
            self.step();
        }
        true
    }

    /// Steps for `duration`.
    pub fn run_for(&mut self, duration: Duration) {
        let _ = self.run_until(duration, |_| false);
    }

    /// Two different hosts at once.
    pub fn pair(&mut self, first: usize, second: usize) -> (&mut Host, &mut Host) {
        let hosts = self
            .hosts
            .get_disjoint_mut([first, second])
            .expect("two different hosts");
        hosts
            .map(|host| host.as_mut().expect("the host is running"))
            .into()
    }
}

impl Index<usize> for Net {
    type Output = Host;

    fn index(&self, host: usize) -> &Host {
        self.hosts[host].as_ref().expect("the host is running")
    }
}

impl IndexMut<usize> for Net {
    fn index_mut(&mut self, host: usize) -> &mut Host {
        self.hosts[host].as_mut().expect("the host is running")
    }
}

impl Drop for Net {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            (0..self.hosts.len()).for_each(|host| self.stop(host));
        }
    }
}
