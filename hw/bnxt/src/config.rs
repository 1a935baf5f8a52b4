//! What must be decided before a device is opened.

use crate::error::{at_least, at_most};
use crate::{CommandLog, Error};

/// The least MTU whose frames hold a RoCE packet of the smallest path MTU.
const MIN_MTU: u16 = 256 + crate::device::ROCE_OVERHEAD;
const MAX_VLAN: u16 = 4094;
const MAX_DSCP: u8 = 63;
pub(crate) const MAX_PRIORITY: u8 = 7;
/// The most objects of one kind that Linux's driver ever asks firmware to keep.
const MAX_OBJECTS: u32 = 65_536;

/// The settings of a [`Device`](crate::Device).
#[derive(Clone, Debug)]
pub struct Config {
    /// The Ethernet MTU.
    pub mtu: u16,
    /// The VLAN of all RoCE packets. Ethernet frames carry whatever tag their sender puts in.
    pub vlan: Option<u16>,
    /// The DSCP of RoCE packets. With a `priority`, the port maps it to that.
    pub dscp: Option<u8>,
    /// The 802.1p priority of RoCE packets, which a physical function gives a queue of their own.
    pub priority: Option<u8>,
    /// Whether that priority has flow control.
    pub pfc: bool,
    /// The MAC address of a virtual function that has been given none. By default a random one.
    pub proposed_mac: [u8; 6],
    /// How many QPs the card's context memory is sized for. There is room for twice as many CQs.
    pub max_qps: u32,
    /// How many SRQs it is sized for.
    pub max_srqs: u32,
    /// How many memory regions it is sized for.
    pub max_mrs: u32,
    /// How many address handles it is sized for, where firmware leaves that to the driver.
    pub max_ahs: u32,
    /// How many completion channels are to have an MSI-X vector of their own, as far as there are any.
    pub channels: u16,
    /// Where stages and commands are recorded. Keep a clone to read it after a failed open.
    pub command_log: CommandLog,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            mtu: 1500,
            vlan: None,
            dscp: None,
            priority: None,
            pfc: false,
            proposed_mac: Self::local_mac(fastrand::u64(..)),
            max_qps: 1024,
            max_srqs: 256,
            max_mrs: 1024,
            max_ahs: 4096,
            channels: 0,
            command_log: CommandLog::default(),
        }
    }
}

impl Config {
    /// A locally administered unicast MAC address, made of these bits.
    pub fn local_mac(random: u64) -> [u8; 6] {
        const LOCAL_UNICAST: u8 = 0x02;
        let [b, c, d, e, f, ..] = random.to_le_bytes();
        [LOCAL_UNICAST, b, c, d, e, f]
    }

    /// The VLAN in the tags of RoCE packets. A priority needs a tag to travel in, even without one.
    pub(crate) fn tag(&self) -> Option<u16> {
        self.vlan.or(self.priority.map(|_| 0))
    }

    /// Checks what does not depend on the card.
    pub(crate) fn check(&self) -> Result<(), Error> {
        const STEP: &str = "checking the settings";
        at_least(STEP, "the MTU", self.mtu, MIN_MTU)?;
        at_most(STEP, "the VLAN", self.vlan.unwrap_or(0), MAX_VLAN)?;
        at_most(STEP, "the DSCP", self.dscp.unwrap_or(0), MAX_DSCP)?;
        at_most(
            STEP,
            "the priority",
            self.priority.unwrap_or(0),
            MAX_PRIORITY,
        )?;
        for (field, count) in [
            ("the number of QPs", self.max_qps),
            ("the number of SRQs", self.max_srqs),
            ("the number of memory regions", self.max_mrs),
            ("the number of address handles", self.max_ahs),
        ] {
            at_least(STEP, field, count, 1)?;
            at_most(STEP, field, count, MAX_OBJECTS)?;
        }
        if self.pfc && self.priority.is_none() {
            return Err(Error::Unsupported {
                step: STEP,
                problem: "PFC is on, but RoCE has no priority".into(),
                remedy: "Give the priority that the switch keeps lossless, such as `--priority 3`",
            });
        }
        Ok(())
    }
}
