//! All that happens off the polling cores: firmware, the underlay, QP1 and connection set-up.

mod management;
mod paths;
mod publish;
mod qp;
mod services;
mod session;

use std::sync::Arc;

use bnxt_diag::Counter;
use bnxt_driver::{Device, Link};
use bnxt_vfio::PciFunction;

pub(crate) use paths::{Path, PathState, PathsId};
use publish::Publisher;
pub(crate) use qp::{ControlQp, Role};
pub(crate) use services::Services;
use session::Condition;
pub(crate) use session::{ControlHandle, HaltOnDrop, Owner, Session};

use crate::pools::PoolsMemory;
use crate::{Event, NicBuilder, Port, Result, ipoib, verbs};

/// The most items that one turn takes from one source, so that a flood starves no other.
const TURN_BUDGET: usize = 64;
/// A generous estimate of the DMA memory that firmware's context and our rings take.
const DRIVER_MEMORY: usize = 24 << 20;

/// The state of the control thread. Set-up calls borrow it on their own threads.
pub(crate) struct Control {
    pub services: Services,
    pub ipoib: Option<ipoib::Agent>,
    pub verbs: verbs::Agent,
    publisher: Publisher,
    condition: Arc<Condition>,
}

impl Control {
    fn open(
        function: Box<dyn PciFunction>,
        mtu: u16,
        settings: &NicBuilder,
        condition: Arc<Condition>,
        handle: &ControlHandle,
    ) -> Result<(Self, Vec<Port>)> {
        let dma = function.dma();
        let pool_bytes = settings.core_count() * settings.pool_sizes().bytes();
        dma.reserve(
            DRIVER_MEMORY + pool_bytes,
            "rings, context memory and packet buffers",
        )?;
        let device = Device::open(
            function,
            settings.driver(mtu),
            Box::new(handle.backend.clone()),
        )?;
        let mut services = Services::open(device, settings, &handle.backend, &condition.owner)?;
        let open_link = |link| ipoib::Agent::open(&mut services, link, settings);
        let (ipoib, data_paths) = settings.ipoib.as_ref().map(open_link).transpose()?.unzip();
        let mut data_paths = data_paths.into_iter().flatten();

        let port = |index| {
            Ok(Port {
                index,
                cpu: settings.cpus.get(index).copied(),
                pools: PoolsMemory::new(&dma, settings.pool_sizes())?,
                ipoib: data_paths.next(),
                cache: condition.owner.cache.clone(),
                control: handle.clone(),
                presence: Arc::clone(&condition.presence),
            })
        };
        let ports = (0..settings.core_count())
            .map(port)
            .collect::<Result<_>>()?;
        let publisher = Publisher::new(&services);
        Ok((
            Self {
                services,
                ipoib,
                verbs: verbs::Agent::new(settings),
                publisher,
                condition,
            },
            ports,
        ))
    }

    /// One turn. Returns whether there was anything to do.
    pub(crate) fn step(&mut self) -> bool {
        let mut busy = self.services.begin_turn();
        for _ in 0..TURN_BUDGET {
            let Some(event) = self.services.device.poll_event() else {
                break;
            };
            self.on_device_event(event);
            busy = true;
        }
        let is_usable = self.services.device.failure().is_none();
        busy |= is_usable && self.services.receive();
        for _ in 0..TURN_BUDGET {
            let Some(event) = self.services.cm.poll_event() else {
                break;
            };
            self.on_cm_event(event);
            busy = true;
        }
        if let Some(ipoib) = &mut self.ipoib {
            busy |= ipoib
                .step(&mut self.services)
                .unwrap_or_else(|error| self.give_up(&error));
        }
        busy |= self.verbs.step(&mut self.services);
        let cores_started = self.condition.all_cores_started();
        if is_usable {
            busy |= self
                .services
                .transmit()
                .unwrap_or_else(|error| self.give_up(&error));
            busy |= self
                .ipoib
                .as_mut()
                .is_some_and(|ipoib| ipoib.transmit(&self.services, cores_started));
        }
        if !self.condition.has_ended() {
            self.publisher.step(&mut self.services, cores_started);
        }
        busy
    }

    /// Ends the use of a device that has not failed by itself. Returns false, as there is no more
    /// to do.
    fn give_up(&mut self, error: &crate::Error) -> bool {
        // First, since a core that hears of the loss expects its work to have been flushed.
        self.verbs.shut(&mut self.services);
        self.condition.lose_device(error.to_string());
        false
    }

    fn on_device_event(&mut self, event: bnxt_driver::Event) {
        self.services.on_device_event(&event);
        if let Some(ipoib) = &mut self.ipoib {
            ipoib.on_device_event(&mut self.services, &event);
        }
        self.verbs.on_device_event(&mut self.services, &event);
        match event {
            bnxt_driver::Event::Link(link) => self.on_link(link),
            bnxt_driver::Event::Failed(failure) => {
                let error = bnxt_driver::Error::Failed {
                    step: "running the device",
                    failure,
                };
                self.condition.lose_device(error.to_string());
            }
            // Every QP of a core completes on its CQ, and its connections share an SRQ.
            bnxt_driver::Event::CqFailed { cq, fault } => self.condition.lose_device(format!(
                "completion queue {} has failed: {fault}. Open the device again",
                cq.0
            )),
            bnxt_driver::Event::SrqFailed(srq) => self.condition.lose_device(format!(
                "shared receive queue {} has failed. Open the device again",
                srq.0
            )),
            _ => {}
        }
    }

    fn on_link(&mut self, link: Link) {
        self.services.probe.add(Counter::LinkChanges, 1);
        if link.up {
            tracing::info!("the Ethernet link is up at {} Mb/s", link.speed);
            self.services.link_came_up();
        } else {
            tracing::warn!("the Ethernet link is down; check the cable and the switch port");
        }
        self.condition.owner.events.push(if link.up {
            Event::LinkUp {}
        } else {
            Event::LinkDown {}
        });
    }

    fn on_cm_event(&mut self, event: bnxt_ibcm::Event) {
        match event.owner {
            bnxt_ibcm::Owner::Ipoib => {
                if let Some(ipoib) = &mut self.ipoib {
                    ipoib.on_cm_event(&mut self.services, event);
                }
            }
            bnxt_ibcm::Owner::Verbs => self.verbs.on_cm_event(&mut self.services, event),
        }
    }

    /// Ends every connection.
    fn begin_close(&mut self) {
        self.services.begin_turn();
        if let Some(ipoib) = &mut self.ipoib {
            ipoib.begin_close(&mut self.services);
        }
        self.verbs.shut(&mut self.services);
    }

    fn has_said_goodbye(&self) -> bool {
        !self.services.cm.is_disconnecting()
    }

    fn close(mut self) -> Result<()> {
        let link = self
            .ipoib
            .map_or(Ok(()), |ipoib| ipoib.close(&mut self.services));
        self.services.close().and(link)
    }
}
