//! Binding, listening, and finding the way to a peer.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use libc::{c_int, sockaddr};

use super::abi::*;
use super::address::{self, any_like, is_localhost, is_wildcard};
use super::channel::Event;
use super::device::Hca;
use super::id::{Id, Stage};
use super::ports::{Claim, Port};
use crate::call::{self, Result, ensure};

/// For a `timeout_ms` that is not positive, and for `rdma_create_ep`, which has none.
pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) fn bind(id: &Arc<Id>, address: SocketAddr) -> Result<()> {
    let ip = address.ip();
    let hca = (!is_wildcard(ip))
        .then(|| Hca::with_address(ip))
        .transpose()?;
    let mut state = id.state();
    let Stage::Idle = state.stage else {
        return state.stage.refuse("a new id");
    };
    let claim = Claim {
        ip,
        is_family_only: state.options.is_family_only,
        is_shared: state.options.reuses_address,
    };
    let port = Port::take(id.space, address.port(), claim)?;
    state.local = Some(SocketAddr::new(ip, port.number()));
    (state.stage, state.port) = (Stage::Bound, Some(port));
    state.devices.extend(hca.clone());
    id.publish(&state);
    drop(state);
    hca.map_or(Ok(()), |hca| hca.with(|agent, _| agent.admit(id)))
}

/// Binds a new id to `address`, and gives the claim and the port that it has then.
fn bound(id: &Arc<Id>, address: SocketAddr) -> Result<(Claim, u16)> {
    if matches!(id.state().stage, Stage::Idle) {
        bind(id, address)?;
    }
    let state = id.state();
    let (Stage::Bound, Some(port)) = (&state.stage, &state.port) else {
        return state.stage.refuse("a new or bound id");
    };
    let claim = Claim {
        is_family_only: state.options.is_family_only,
        ..port.claim
    };
    Ok((claim, port.number()))
}

fn listen(id: &Arc<Id>) -> Result<()> {
    let (claim, port) = bound(id, ([0; 4], 0).into())?;
    let mut devices: Vec<_> = match is_wildcard(claim.ip) {
        true => Hca::all()?.collect(),
        false => vec![id.hca()?],
    };
    ensure!(!devices.is_empty(), ENODEV, "no device can be opened");
    devices.retain(|hca| claim.covers(hca.ip()));
    if devices.is_empty() {
        // No failure, since a server for both families may well insist on both.
        tracing::warn!(
            "nothing can reach the listener on {}: no device has an address of that family",
            SocketAddr::new(claim.ip, port)
        );
    }
    let bound_to = std::mem::replace(&mut id.state().devices, devices.clone());
    let listening = (devices.iter())
        .try_for_each(|hca| hca.with(|agent, services| agent.listen(services, id, hca, port)));
    if listening.is_ok() {
        id.state().stage = Stage::Listening;
    } else if bound_to.is_empty() {
        id.leave_devices();
    }
    listening
}

pub(super) fn resolve_address(
    id: &Arc<Id>,
    source: Option<SocketAddr>,
    mut peer: SocketAddr,
    timeout: Duration,
) -> Result<()> {
    let (claim, port) = bound(id, source.unwrap_or(any_like(peer.ip())))?;
    let hca = if is_wildcard(claim.ip) {
        // An earlier attempt may have chosen another.
        id.leave_devices();
        Hca::toward(peer.ip())?
    } else {
        id.hca()?
    };
    let is_to_localhost = is_wildcard(peer.ip());
    if is_to_localhost {
        peer.set_ip(hca.ip());
    }
    ensure!(
        peer.is_ipv4() == hca.ip().is_ipv4(),
        EINVAL,
        "dst_addr is {peer}, but the id is bound to {}; use one family",
        hca.ip()
    );
    hca.with(|agent, services| {
        agent.admit(id)?;
        let mut state = id.state();
        (state.local, state.peer) = (Some(SocketAddr::new(hca.ip(), port)), Some(peer));
        (state.stage, state.devices) = (Stage::Resolving, vec![Arc::clone(&hca)]);
        state.is_to_localhost = is_to_localhost;
        id.publish(&state);
        agent.wait(id, services.now + timeout);
        Ok(())
    })?;
    id.complete()
}

/// RoCE has nobody to ask for a route: the neighbour was all of it.
pub(super) fn resolve_route(id: &Arc<Id>) -> Result<()> {
    let mut state = id.state();
    let Stage::AddressResolved = state.stage else {
        return state.stage.refuse("RDMA_CM_EVENT_ADDR_RESOLVED first");
    };
    state.stage = Stage::RouteResolved;
    id.publish(&state);
    state.post(Event::new(id, RDMA_CM_EVENT_ROUTE_RESOLVED));
    drop(state);
    id.complete()
}

pub(super) unsafe extern "C" fn rdma_bind_addr(
    id: *mut rdma_cm_id,
    addr: *const sockaddr,
) -> c_int {
    // SAFETY: the call's contract.
    call::minus_one("rdma_bind_addr", || unsafe {
        let address = address::required("addr", addr)?;
        let id = Id::owned(id)?;
        bind(&id, address)?;
        // Servers such as qperf's give their port away before they listen, so that must be quick.
        if is_wildcard(address.ip()) {
            Hca::all()?.for_each(drop);
        }
        // Here localhost stands for a device's own address, after which programs expect a device.
        if is_localhost(address.ip()) {
            let hca = Hca::toward(address.ip())?;
            id.show_device(&id.state(), &hca);
        }
        Ok(())
    })
}

/// Every listener has the largest backlog.
pub(super) unsafe extern "C" fn rdma_listen(id: *mut rdma_cm_id, _backlog: c_int) -> c_int {
    // SAFETY: the call's contract.
    call::minus_one("rdma_listen", || listen(&unsafe { Id::owned(id) }?))
}

pub(super) unsafe extern "C" fn rdma_resolve_addr(
    id: *mut rdma_cm_id,
    source: *const sockaddr,
    peer: *const sockaddr,
    timeout_ms: c_int,
) -> c_int {
    let timeout = match timeout_ms {
        1.. => Duration::from_millis(timeout_ms as u64),
        _ => DEFAULT_TIMEOUT,
    };
    // SAFETY: the call's contract.
    call::minus_one("rdma_resolve_addr", || unsafe {
        let source = address::optional("src_addr", source)?;
        let peer = address::required("dst_addr", peer)?;
        resolve_address(&Id::owned(id)?, source, peer, timeout)
    })
}

pub(super) unsafe extern "C" fn rdma_resolve_route(id: *mut rdma_cm_id, _timeout: c_int) -> c_int {
    // SAFETY: the call's contract.
    call::minus_one("rdma_resolve_route", || unsafe {
        resolve_route(&Id::owned(id)?)
    })
}
