//! The main firmware: it answers HWRM commands and raises events.

mod backing_store;
mod dcb;
mod events;
mod function;
mod identity;
mod link;
mod mailbox;
mod rings;
mod virtual_function;
mod vnic;

use std::time::Instant;

use bnxt_hsi::hwrm::{self, Command, EmptyResponse, status};
use zerocopy::IntoBytes;

use self::backing_store::BackingStore;
use self::dcb::Dcb;
use self::events::Events;
use self::function::Reservations;
use self::link::Link;
use self::mailbox::Mailbox;
use self::virtual_function::Administration;
use crate::ethernet::Ethernet;
use crate::host::{DmaFault, Host};
use crate::rdma::Engine;
use crate::role::Role;
use crate::{Counters, Options, PfDriver, Recovery, ViolationKind};

pub(crate) struct Firmware {
    pub mailbox: Mailbox,
    pub events: Events,
    pub backing_store: BackingStore,
    pub link: Link,
    pub dcb: Dcb,
    pub administration: Administration,
    pub recovery: Recovery,
    pub is_registered: bool,
    pub registered_vfs: u16,
    /// Firmware has hung, crashed or been reset since the driver registered.
    pub has_faltered: bool,
    /// Firmware has been reset, and has not yet said so.
    pub has_rebooted: bool,
    pub not_ready_until: Option<Instant>,
    /// What the current command has fetched from host memory, for the log.
    payload: Option<Vec<u8>>,
    /// `VER_GET` has been answered.
    is_greeted: bool,
    reserved: Reservations,
    role: Role,
    /// In seconds.
    longest_command: u16,
    has_typed_queues: bool,
}

impl Firmware {
    pub fn new(options: &Options, role: Role) -> Self {
        Self {
            mailbox: Mailbox::default(),
            events: Events::default(),
            backing_store: BackingStore::default(),
            link: Link::new(options, role),
            dcb: Dcb::default(),
            administration: Administration::new(options),
            recovery: options.recovery,
            is_registered: false,
            registered_vfs: 0,
            has_faltered: false,
            has_rebooted: false,
            not_ready_until: None,
            payload: None,
            is_greeted: false,
            reserved: Reservations::initial(role),
            role,
            longest_command: options.longest_command,
            has_typed_queues: options.has_typed_queues,
        }
    }

    /// Whether this function's driver has to reset the chip when firmware dies.
    pub fn is_master(&self) -> bool {
        self.recovery.needs_the_driver() && !self.role.is_virtual()
    }

    /// Virtual functions' requests reach a driver through its event ring.
    pub fn driver(&self) -> PfDriver {
        match (self.is_registered, self.events.queue) {
            (false, _) => PfDriver::Unloaded,
            (true, None) => PfDriver::Down,
            (true, Some(_)) => PfDriver::Up,
        }
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        self.mailbox.has_work() || self.events.has_work()
    }

    /// Forgets the driver and the commands that wait. The port keeps its settings.
    pub fn restart(&mut self) {
        self.forget_driver();
        self.mailbox.discard();
        self.is_greeted = false;
    }

    fn forget_driver(&mut self) {
        self.events = Events::default();
        self.backing_store = BackingStore::default();
        self.reserved = Reservations::initial(self.role);
        self.is_registered = false;
    }
}

/// Why a command failed.
struct Refusal {
    status: u16,
    /// What the driver did wrong, unless it could not have known or that is already recorded.
    violation: Option<(ViolationKind, String)>,
}

impl Refusal {
    const fn plain(status: u16) -> Self {
        Self {
            status,
            violation: None,
        }
    }

    fn new(kind: ViolationKind, problem: String) -> Self {
        let status = match kind {
            ViolationKind::InUse => status::RESOURCE_LOCKED,
            ViolationKind::Order => status::FAIL,
            ViolationKind::Privilege => status::RESOURCE_ACCESS_DENIED,
            _ => status::INVALID_PARAMS,
        };
        Self {
            status,
            violation: Some((kind, problem)),
        }
    }
}

impl From<DmaFault> for Refusal {
    fn from(_: DmaFault) -> Self {
        Self::plain(status::INVALID_PARAMS)
    }
}

type Outcome<T = EmptyResponse> = Result<T, Refusal>;

/// Refuses the command, with a violation of that kind, unless the condition holds.
macro_rules! require {
    ($condition:expr, $kind:ident, $($problem:tt)+) => {
        if !$condition {
            let problem = format!($($problem)+);
            return Err($crate::firmware::Refusal::new($crate::ViolationKind::$kind, problem));
        }
    };
}
use require;

/// The object that a command names.
fn named<T>(object: Option<T>, what: &str, id: impl Into<u64>) -> Outcome<T> {
    let problem = || format!("there is no {what} {}", id.into());
    object.ok_or_else(|| Refusal::new(ViolationKind::Command, problem()))
}

fn done() -> Outcome {
    Ok(EmptyResponse::default())
}

/// How far a driver must have come before it may send a command.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Stage {
    PoweredOn,
    Greeted,
    Registered,
    Backed,
}

/// Firmware with everything that a command may touch.
pub(crate) struct Session<'a> {
    pub firmware: &'a mut Firmware,
    pub host: &'a mut Host,
    pub ethernet: &'a mut Ethernet,
    pub engine: &'a mut Engine,
    pub counters: Counters,
}

impl Session<'_> {
    /// Carries out a request, and returns the reply without its header and valid byte set.
    fn execute(&mut self, code: u16, request: &[u8]) -> Outcome<Vec<u8>> {
        macro_rules! dispatch {
            ($($stage:ident: $($request:ident => $handler:ident),+;)+) => {
                match code {
                    $($(hwrm::$request::CODE => self.run::<hwrm::$request>(Stage::$stage, request, Self::$handler),)+)+
                    _ => Err(Refusal::plain(status::CMD_NOT_SUPPORTED)),
                }
            };
        }
        self.check_privilege(code)?;
        dispatch! {
            PoweredOn:
                VerGetRequest => version;
            Greeted:
                FuncResetRequest => reset_function,
                FuncQcapsRequest => capabilities,
                FuncQcfgRequest => configuration,
                FuncResourceQcapsRequest => resource_limits,
                FuncDrvRgtrRequest => register,
                FuncDrvUnrgtrRequest => unregister,
                FuncDrvIfChangeRequest => change_interface,
                FuncDbrPacingQcfgRequest => pacing,
                FuncBackingStoreQcapsRequest => context_sizes,
                FuncBackingStoreCfgRequest => take_contexts,
                FuncBackingStoreQcapsV2Request => context_size,
                FuncBackingStoreCfgV2Request => take_context,
                ErrorRecoveryQcfgRequest => health_registers,
                FwSetTimeRequest => acknowledge,
                NvmGetDevInfoRequest => acknowledge,
                PortLedQcapsRequest => acknowledge,
                RingAggintQcapsRequest => coalescing_limits,
                VnicQcapsRequest => vnic_capabilities,
                PortPhyQcapsRequest => link_capabilities,
                PortPhyQcfgRequest => link_state,
                PortQstatsRequest => port_counters,
                PortQstatsExtRequest => acknowledge,
                QueueQportcfgRequest => queues,
                QueuePri2cosQcfgRequest => priority_queues,
                QueuePfcenableQcfgRequest => flow_control,
                QueueCos2bwQcfgRequest => bandwidths,
                QueueDscpQcapsRequest => dscp_capabilities,
                QueueDscp2priQcfgRequest => dscp_mappings,
                FwGetStructuredDataRequest => applications;
            Registered:
                FuncCfgRequest => configure,
                FuncVfCfgRequest => configure_vf,
                FuncDbrRecoveryCompletedRequest => end_doorbell_recovery,
                PortPhyCfgRequest => configure_link,
                QueuePri2cosCfgRequest => set_priority_queues,
                QueuePfcenableCfgRequest => set_flow_control,
                QueueCos2bwCfgRequest => set_bandwidths,
                QueueDscp2priCfgRequest => set_dscp_mappings,
                FwSetStructuredDataRequest => set_applications;
            Backed:
                StatCtxAllocRequest => create_stat_context,
                StatCtxFreeRequest => free_stat_context,
                StatCtxQueryRequest => read_stat_context,
                StatCtxClrStatsRequest => clear_stat_context,
                RingAllocRequest => create_ring,
                RingFreeRequest => free_ring,
                RingCmplRingCfgAggintParamsRequest => set_coalescing,
                VnicAllocRequest => create_vnic,
                VnicFreeRequest => free_vnic,
                VnicCfgRequest => configure_vnic,
                VnicUpdateRequest => update_vnic,
                VnicPlcmodesQcfgRequest => placement,
                VnicPlcmodesCfgRequest => set_placement,
                VnicRssCosLbCtxAllocRequest => create_rss_context,
                VnicRssCosLbCtxFreeRequest => free_rss_context,
                VnicRssCfgRequest => configure_rss,
                CfaL2FilterAllocRequest => create_filter,
                CfaL2FilterFreeRequest => free_filter,
                CfaL2SetRxMaskRequest => set_rx_mask;
        }
    }

    fn run<C: Command>(
        &mut self,
        stage: Stage,
        request: &[u8],
        handler: fn(&mut Self, &C) -> Outcome<C::Response>,
    ) -> Outcome<Vec<u8>> {
        let firmware = &self.firmware;
        if stage >= Stage::Greeted && !self.is_ready() {
            return Err(Refusal::plain(status::HOT_RESET_PROGRESS));
        }
        require!(
            stage < Stage::Greeted || firmware.is_greeted,
            Order,
            "came before VER_GET"
        );
        require!(
            stage < Stage::Registered || firmware.is_registered,
            Order,
            "came before FUNC_DRV_RGTR"
        );
        if stage == Stage::Backed && self.host.parent.is_some_and(|pf| pf.contexts.is_none()) {
            return Err(Refusal::plain(status::PF_UNAVAILABLE));
        }
        require!(
            stage < Stage::Backed || self.host.context_limits.is_some(),
            Order,
            "came before the backing store was complete"
        );
        require!(
            request.iter().skip(size_of::<C>()).all(|byte| *byte == 0),
            Command,
            "is followed by bytes that are not zero, which newer firmware would read as fields"
        );
        Ok(handler(self, &hwrm::read_padded(request))?
            .as_bytes()
            .to_vec())
    }

    fn is_ready(&self) -> bool {
        self.firmware
            .not_ready_until
            .is_none_or(|time| self.host.now >= time)
    }

    /// For what this card has none of: a clock, a flash, LEDs, counters by priority.
    fn acknowledge<C: Command>(&mut self, _request: &C) -> Outcome<C::Response> {
        Ok(C::Response::default())
    }
}
