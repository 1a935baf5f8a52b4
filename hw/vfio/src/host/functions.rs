//! Finding PCI functions, and telling which of them we can drive.

use bnxt_hsi::regs::{Chip, VENDOR_ID};

use super::{Host, VFIO_DRIVER, parse_hex};
use crate::{PciAddress, PciIds, Problem};

const DEVICES: &str = "/sys/bus/pci/devices";
/// Where `bind` notes the address of each interface that it takes from the kernel.
pub(super) const FORMER_INTERFACES: &str = "/run/bnxt-pmd-interfaces";
const CLASS_NETWORK: u8 = 0x02;
const SUPPORTED: &str = "Broadcom BCM575xx (14e4:1750-1752, 1800-1809) and BCM576xx \
                         (14e4:1760-1763, 1819, 181b)";

/// A PCI function as the kernel sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Function {
    /// Where it is.
    pub address: PciAddress,
    /// What it is.
    pub ids: PciIds,
    /// Whether it is a network controller.
    pub is_network: bool,
    /// The kernel driver that has it.
    pub driver: Option<String>,
    /// Its IOMMU group, if an IOMMU translates for it.
    pub iommu_group: Option<u32>,
    /// Its NUMA node, if the platform names one that has memory.
    pub numa_node: Option<u32>,
    /// Its network interfaces in this namespace.
    pub interfaces: Vec<String>,
    /// The function that it is a virtual function of, unless a hypervisor hides that.
    pub physical_function: Option<PciAddress>,
    /// Its virtual functions, in the order of their numbers.
    pub virtual_functions: Vec<PciAddress>,
}

impl Function {
    /// Its generation, if it is a function that we drive.
    pub fn chip(&self) -> Option<Chip> {
        Chip::of_function(self.ids.device).filter(|_| self.ids.vendor == VENDOR_ID)
    }

    /// Whether it is a virtual function of a card that we drive.
    pub fn is_virtual(&self) -> bool {
        self.ids.vendor == VENDOR_ID && Chip::of_virtual_function(self.ids.device).is_some()
    }

    /// Whether vfio-pci has it.
    pub fn is_bound(&self) -> bool {
        self.driver.as_deref() == Some(VFIO_DRIVER)
    }

    /// What it is, in a few words.
    pub fn model(&self) -> String {
        let family = |chip| match chip {
            Chip::P5 => "BCM575xx",
            Chip::P7 => "BCM576xx",
        };
        match self.chip() {
            _ if self.ids.vendor != VENDOR_ID => "another vendor's device".to_owned(),
            Some(chip) if self.is_virtual() => {
                format!("Broadcom {} virtual function", family(chip))
            }
            Some(chip) => format!("Broadcom {}", family(chip)),
            None => "an older or unknown Broadcom chip".to_owned(),
        }
    }

    /// Its address, model and ids.
    pub(super) fn summary(&self) -> String {
        format!("{} is {} ({})", self.address, self.model(), self.ids)
    }

    /// Which driver has it, as the end of a sentence.
    pub(super) fn binding(&self) -> String {
        format!("bound to {}", self.driver.as_deref().unwrap_or("no driver"))
    }

    pub(super) fn file(&self, name: &str) -> String {
        file_of(self.address, name)
    }

    pub(super) fn check_supported(&self) -> Result<(), Problem> {
        match self.chip() {
            Some(_) => Ok(()),
            None => Err(choose_another(format!(
                "{}; only {SUPPORTED} are supported",
                self.summary()
            ))),
        }
    }
}

pub(super) fn file_of(address: PciAddress, name: &str) -> String {
    format!("{DEVICES}/{address}/{name}")
}

fn choose_another(cause: String) -> Problem {
    Problem::new(cause, "Choose a card from the list").by("pmd-ctl devices")
}

impl Host {
    /// The function at `address`.
    pub fn function(&self, address: PciAddress) -> Result<Function, Problem> {
        let file = |name| file_of(address, name);
        let number = |name| parse_hex(&self.read(&file(name)));
        let (Some(vendor), Some(device)) = (number("vendor"), number("device")) else {
            return Err(choose_another(format!(
                "there is no PCI device at {address}"
            )));
        };
        let node = self.read(&file("numa_node")).parse().ok();
        let group = self.link_name(&file("iommu_group"));
        let translates = self.read(&file("iommu_group/name")) != "vfio-noiommu";
        Ok(Function {
            address,
            ids: PciIds {
                vendor: vendor as u16,
                device: device as u16,
            },
            is_network: number("class").map(|class| class >> u16::BITS)
                == Some(CLASS_NETWORK.into()),
            driver: self.link_name(&file("driver")),
            iommu_group: group
                .filter(|_| translates)
                .and_then(|name| name.parse().ok()),
            numa_node: node
                .filter(|node| self.has(&format!("/sys/devices/system/node/node{node}/hugepages"))),
            interfaces: self.list(&file("net")),
            physical_function: self.linked_function(address, "physfn"),
            virtual_functions: self.virtual_functions(address),
        })
    }

    /// The function that one of the links in a function's folder leads to.
    pub(super) fn linked_function(&self, from: PciAddress, link: &str) -> Option<PciAddress> {
        self.link_name(&file_of(from, link))?.parse().ok()
    }

    /// Every network controller, supported or not. Virtual functions follow their physical one.
    pub fn network_functions(&self) -> Vec<Function> {
        let addresses = self.list(DEVICES).into_iter();
        let functions = addresses.filter_map(|address| self.function(address).ok());
        let mut functions: Vec<_> = functions.filter(|function| function.is_network).collect();
        functions.sort_by_cached_key(|function| {
            let physical = function.physical_function.unwrap_or(function.address);
            (physical, self.vf_number(function))
        });
        functions
    }

    /// The function with that PCI address or interface name, even a name that `bind` took away.
    pub fn find(&self, name: &str) -> Result<Function, Problem> {
        let name = name.trim();
        // No interface's name has a colon.
        if name.contains(':') {
            return self.function(name.parse()?);
        }
        let has_it = |function: &Function| {
            function
                .interfaces
                .iter()
                .any(|interface| interface == name)
        };
        let mut functions = self.network_functions();
        let had_it = |function: &Function| self.former_interface(function).as_deref() == Some(name);
        match functions
            .iter()
            .position(has_it)
            .or_else(|| functions.iter().position(had_it))
        {
            Some(index) => Ok(functions.swap_remove(index)),
            None => Err(choose_another(format!(
                "{name:?} is neither a PCI address nor the interface of a PCI device"
            ))),
        }
    }

    /// The interface that a bound function had before `bind`, since the last boot.
    pub fn former_interface(&self, function: &Function) -> Option<String> {
        let name = self.read(&format!("{FORMER_INTERFACES}/{}", function.address));
        (function.is_bound() && !name.is_empty()).then_some(name)
    }

    /// The one supported function that is bound to vfio-pci.
    pub fn only_bound(&self) -> Result<Function, Problem> {
        let cards = self.cards()?;
        let bound: Vec<_> = cards.iter().filter(|card| card.is_bound()).collect();
        let list = |cards: &[&Function]| {
            let entry = |card: &&Function| format!("{} and {}", card.summary(), card.binding());
            cards.iter().map(entry).collect::<Vec<_>>().join("; ")
        };
        match bound[..] {
            [only] => Ok(only.clone()),
            [] => Err(Problem::new(
                format!(
                    "no card is bound to {VFIO_DRIVER}: {}",
                    list(&Vec::from_iter(&cards))
                ),
                "Bind one",
            )
            .by(format!("sudo pmd-ctl bind {}", cards[0].address))),
            [first, ..] => Err(Problem::new(
                format!("there are several cards to choose from: {}", list(&bound)),
                format!("Name one, such as {}", first.address),
            )),
        }
    }

    /// The supported functions that can be bound, of which there is at least one.
    pub(super) fn cards(&self) -> Result<Vec<Function>, Problem> {
        let (cards, others): (Vec<_>, Vec<_>) = self
            .network_functions()
            .into_iter()
            .filter(|function| function.chip().is_none() || function.virtual_functions.is_empty())
            .partition(|function| function.chip().is_some());
        if !cards.is_empty() {
            return Ok(cards);
        }
        let found: String = others
            .iter()
            .map(|other| format!("; {}", other.summary()))
            .collect();
        Err(Problem::new(
            format!("this machine has no supported card{found}; only {SUPPORTED} are supported"),
            "Without a card, use the software NIC with `-d sim`",
        ))
    }
}
