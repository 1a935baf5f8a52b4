//! Bring-up, stage by stage.

use std::collections::{BTreeMap, VecDeque};

use bnxt_dma::PAGE_SIZE;
use bnxt_hsi::hwrm::{FuncQcapsResponse, FuncQcfgResponse, VnicQcapsRequest};
use bnxt_hsi::rcfw::{FuncAttributes, ModifyQp};
use bnxt_hsi::regs::Chip;
use bnxt_vfio::PciFunction;

use super::counters::CounterBlocks;
use super::doorbells::Doorbells;
use super::function::{self, vector};
use super::lost_doorbells::LostDoorbells;
use super::notification::Notifier;
use super::roce::Engine;
use super::{Device, Info, Limits, ROCE_OVERHEAD, atomics, vf};
use crate::backing_store::BackingStore;
use crate::error::at_most;
use crate::ethernet::{Ethernet, Settings};
use crate::firmware::{Firmware, Held};
use crate::port::{Phy, Queues};
use crate::queues::{Format, WqeMode};
use crate::{Clock, Config, Error};

/// The largest MTU of any of these cards.
const MAX_MTU: u16 = 9500;

impl Device {
    /// Resets the card and brings it up. The link may come up only later.
    ///
    /// A failure undoes everything; `config.command_log` then shows how far it came.
    pub fn open(
        function: Box<dyn PciFunction>,
        mut config: Config,
        clock: Box<dyn Clock>,
    ) -> Result<Self, Error> {
        config.check()?;
        let ids = function.ids();
        function::check_ids(ids)?;
        let mut owned = Firmware::attach(function, clock, config.command_log.clone())?;
        let firmware = &mut owned;
        let is_virtual = firmware.is_virtual;

        firmware.begin("waiting for firmware");
        let version = firmware.greet()?;
        let (chip, firmware_version) = function::identify(firmware, &version)?;

        firmware.begin("resetting the function");
        firmware.reset_function()?;

        firmware.begin("reading the capabilities");
        let caps = function::capabilities(firmware)?;
        let queues = Queues::query(firmware, &config)?;

        // A virtual function's contexts are in its PF's memory.
        let mut backing_store = None;
        if !is_virtual {
            firmware.begin("giving the card its context memory");
            let version_2 =
                caps.flags_ext.get() & FuncQcapsResponse::FLAGS_EXT_BS_V2_SUPPORTED != 0;
            let store = BackingStore::configure(firmware, &config, version_2, queues.count())?;
            backing_store = Some(store);
        }

        firmware.begin("registering the driver");
        let mut vectors = function::check_quota(firmware, config.channels)?;
        let announces_interface = function::register(firmware, &caps)?;
        let settings = function::settings(firmware)?;
        let vnic = firmware.call(VnicQcapsRequest::default())?;
        let phy = Phy::query(firmware)?;
        check_config(firmware, &config, &settings, &phy)?;
        let imposed_vlan = vf::imposed_vlan(firmware, &settings);
        if is_virtual {
            vf::check_config(firmware, &config, imposed_vlan)?;
        }
        config.vlan = config.vlan.filter(|_| imposed_vlan.is_none());
        let mut doorbells = Doorbells::locate(firmware, chip, &caps, &settings)?;

        firmware.begin("reserving resources");
        vectors = function::reserve(firmware, vectors)?;
        let mac = if is_virtual {
            vf::agree_on_mac(firmware, caps.mac_address, config.proposed_mac)?
        } else {
            function::set_cache_line(firmware)?;
            caps.mac_address
        };
        if announces_interface {
            vectors = function::announce_interface(firmware, vectors)?;
        }
        let interrupts = firmware.pci(|function| function.enable_msix(vectors))?;

        firmware.begin("starting the Ethernet path");
        let counter_blocks = CounterBlocks::new(chip, &vnic);
        let counters = counter_blocks.for_ethernet(firmware)?;
        let ethernet_settings = Settings {
            chip,
            mac,
            strips_vlan: imposed_vlan.is_some(),
            mtu: config.mtu,
            vector: vector::ETHERNET_NQ,
            cos_queue: queues.ethernet_queue(),
            vnic_flags: vnic.flags.get(),
            doorbell: doorbells.privileged(),
        };
        let ethernet = Ethernet::open(firmware, &ethernet_settings, counters)?;

        firmware.begin("starting the link");
        let owns_port = function::owns_port(firmware, &settings);
        let link = phy.start(firmware, owns_port)?;

        if let Some(priority) = config.priority
            && !is_virtual
        {
            firmware.begin("setting RoCE's priority");
            queues.configure(firmware, &config, priority)?;
        }

        firmware.begin("starting the RoCE firmware");
        let has_pcie_atomics = atomics::enable(firmware)?;
        let (roce, mut attributes) =
            Engine::start(firmware, &config, &caps, &mut doorbells, &counter_blocks)?;
        let notifier = Notifier::start(firmware, &config, doorbells.privileged(), interrupts)?;
        if is_virtual && chip == Chip::P5 {
            // Firmware offers these counters, but keeps them for physical functions only.
            attributes.dev_cap_flags &= !FuncAttributes::CAP_EXT_STATS;
        }
        let format = Format {
            wqe_mode: match chip {
                Chip::P5 => WqeMode::Static,
                Chip::P7 => WqeMode::Variable,
            },
            msn_table: attributes.has_host_msn_table(),
        };
        let mut device = Self {
            info: Info {
                name: firmware.name().into(),
                ids,
                chip,
                is_virtual,
                mac,
                imposed_vlan,
                firmware: firmware_version,
                mtu: config.mtu,
                path_mtu: path_mtu(config.mtu),
                atomics: has_pcie_atomics
                    && attributes.dev_cap_ext_flags & FuncAttributes::EXT_NO_ATOMICS == 0,
            },
            limits: Limits::new(&config, &attributes, format.wqe_mode),
            port_counters: firmware.dma.alloc(PAGE_SIZE, "the port's counters")?,
            firmware: owned,
            config,
            format,
            attributes,
            port_id: caps.port_id.get(),
            ethernet,
            doorbells,
            lost_doorbells: LostDoorbells::new(&caps),
            roce,
            notifier,
            _backing_store: backing_store,
            link,
            link_query_due: None,
            events: VecDeque::new(),
            reported: None,
            gids: Vec::new(),
            qps: BTreeMap::new(),
            retired_ahs: Vec::new(),
            registry: Default::default(),
        };
        device.add_default_gid()?;

        if !is_virtual {
            device.firmware.begin("turning congestion control on");
            device.firmware.set_congestion_control(true)?;
            device.firmware.hold(Held::CongestionControl);
        }
        Ok(device)
    }
}

/// Checks the settings that depend on the card.
fn check_config(
    firmware: &Firmware,
    config: &Config,
    settings: &FuncQcfgResponse,
    phy: &Phy,
) -> Result<(), Error> {
    const AGENTS: u16 = FuncQcfgResponse::FLAGS_FW_LLDP_AGENT_ENABLED
        | FuncQcfgResponse::FLAGS_FW_DCBX_AGENT_ENABLED;
    let max_mtu = match settings.max_mtu_configured.get() {
        0 => MAX_MTU,
        configured => configured.min(MAX_MTU),
    };
    at_most("checking the settings", "the MTU", config.mtu, max_mtu)?;
    if config.priority.is_some() && !firmware.is_virtual && settings.flags.get() & AGENTS != 0 {
        return Err(firmware.unsupported(
            "a priority was given, but firmware takes the port's priorities from the switch",
            "Set RoCE's priority and PFC on the switch; or turn off LLDP and DCBX in the card's firmware settings",
        ));
    }
    if config.pfc && !phy.can_pause() {
        return Err(firmware.unsupported("the port has no flow control", "Do without PFC"));
    }
    Ok(())
}

/// The largest RoCE payload that fits a frame of this MTU.
pub fn path_mtu(ethernet_mtu: u16) -> u16 {
    let fitting = ModifyQp::PATH_MTUS
        .into_iter()
        .rfind(|mtu| mtu + ROCE_OVERHEAD <= ethernet_mtu);
    fitting.unwrap_or(ModifyQp::PATH_MTUS[0])
}
