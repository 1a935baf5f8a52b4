//! For this project's own tools and tests. Not part of the API: any release may change it.

use std::io::{self, IoSliceMut};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use bnxt_diag::Hub;
pub use bnxt_driver::Probe;
use bnxt_fabric::{Backend, Clock, Session};
pub use bnxt_fabric::{DeviceName, VirtualClock};

pub use crate::ipoib::{LinkControl, LinkSettings, Route};
use crate::{Ipoib, Nic, NicBuilder, Packet, Result};

/// The longest packet that takes a small buffer.
pub const SMALL_PAYLOAD: usize = crate::pools::SMALL_PAYLOAD;

/// Makes one read from `source` into `header` and then `packet`, whose contents it replaces.
pub fn read_packet(
    source: BorrowedFd<'_>,
    header: &mut [u8],
    packet: &mut Packet,
) -> io::Result<()> {
    let (Packet(buffer), header_len) = (packet, header.len());
    buffer.set_len_clamped(usize::MAX);
    let count = nix::sys::uio::readv(source, &mut [header, buffer].map(IoSliceMut::new));
    buffer.set_len_clamped(count.unwrap_or(0).saturating_sub(header_len));
    Ok(count.map(drop)?)
}

/// Where the NIC's counters, dumps and status are.
pub fn hub(nic: &Nic) -> Arc<Hub> {
    Arc::clone(nic.adapter.hub())
}

/// Changes the NIC's IPoIB link while it runs, if it has one.
pub fn link(nic: &Nic) -> Option<LinkControl> {
    nic.link.clone()
}

/// Makes this host a hub, which passes its peers on to each other.
pub fn introducing(mut link: Ipoib) -> Ipoib {
    link.introduces = true;
    link
}

/// Fits the link to a kernel interface: no destination holds up the others, no packet waits over a
/// second, and groups have the link's MTU.
pub fn for_interface(mut link: Ipoib) -> Ipoib {
    link.is_interface = true;
    link
}

/// Sizes each core's pools to fill `bytes`. Call it after the IPoIB link is set.
pub fn with_buffer_memory(builder: NicBuilder, bytes: u64) -> NicBuilder {
    builder.buffer_memory(bytes)
}

/// Makes the NIC repeatable. It has no thread and pins none: [`step`] stands in for control.
pub fn on_virtual_time(builder: NicBuilder, clock: &VirtualClock, seed: u64) -> NicBuilder {
    NicBuilder {
        clock: Clock(Some(clock.clone())),
        seed: Some(seed),
        ..builder
    }
}

/// How much memory is mapped for the device.
pub fn dma_bytes(nic: &Nic) -> usize {
    let mapped = |session: &Session| {
        let control = session.handle();
        control
            .with_services(|services| services.device.dma().mapped())
            .ok()
    };
    nic.session.as_ref().and_then(mapped).unwrap_or(0)
}

/// One turn of the control thread. Returns whether there was anything to do.
pub fn step(nic: &Nic) -> bool {
    nic.session.as_ref().is_some_and(Session::step)
}

/// Tries `device` from reset to a loopback packet. An error means that it could not be opened.
pub fn probe(device: &DeviceName) -> Result<Probe> {
    let backend = Backend::new(device, Clock::default())?;
    let function = backend.open_function(device)?;
    Ok(Probe::run(function, Default::default(), Box::new(backend)))
}

/// The software NIC behind `nic`, if it is one.
#[cfg(feature = "sim")]
pub fn card(nic: &Nic) -> Option<bnxt_sim::Card> {
    nic.adapter.backend().card.clone()
}
