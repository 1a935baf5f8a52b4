//! Starts the parts of a NIC on an open device: IPoIB's and verbs' control planes, and the ports.

use bnxt_fabric::{Adapter, Session};

use crate::activity::ActivityWatch;
use crate::cache::CoreMonitor;
use crate::pools::PoolsMemory;
use crate::stopper::Running;
use crate::{NicBuilder, Port, Result, ipoib, verbs};

/// Opens the device and starts its control thread.
pub(crate) fn start(
    adapter: &mut Adapter,
    settings: &NicBuilder,
    link_control: &mut Option<ipoib::LinkControl>,
    cache: Option<&CoreMonitor>,
    running: &Running,
) -> Result<(Session, Vec<Port>)> {
    let mut session = adapter.open()?;
    let control = session.handle().clone();
    let mut data_paths = Vec::new().into_iter();
    if let Some(link) = &settings.ipoib {
        let (agent, idle) = control.with_services(|services| {
            ipoib::Agent::open(services, link, settings, link_control)
        })??;
        session.attach(agent);
        data_paths = idle.into_iter();
        if let Some(link_control) = link_control {
            link_control.set_control_thread(Some(control.clone()));
        }
    }
    session.attach(verbs::Agent::new(settings));

    let (dma, channels) = control
        .with_services(|services| (services.device.dma().clone(), services.channels().to_vec()))?;
    let watch = ActivityWatch::new(settings.core_count());
    let port = |index: usize| {
        running.wake_on_stop(channels[index].event_fd());
        Ok(Port {
            index,
            cpu: settings.cpus.get(index).copied(),
            pools: PoolsMemory::new(&dma, settings.pool_sizes())?,
            ipoib: data_paths.next(),
            cache: cache.cloned(),
            control: control.clone(),
            running: running.clone(),
            channel: channels[index].clone(),
            activity: watch.of_core(index),
        })
    };
    let ports = (0..settings.core_count())
        .map(port)
        .collect::<Result<_>>()?;
    session.attach(watch);
    session.start()?;
    Ok((session, ports))
}
