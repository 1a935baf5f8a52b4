//! What Debian's programs do not reach, through the C entry points, on software NICs.

#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each call keeps its manual page's contract"
)]

mod connections;
mod ids;

use std::cell::Cell;
use std::net::{IpAddr, SocketAddr};
use std::ptr::{self, null, null_mut};
use std::sync::Arc;

use bnxt_fabric::environment::Environment;
use bnxt_vfio::host::Host;
use libc::c_int;
use nix::errno::Errno;
use tempfile::TempDir;

use super::abi::*;
use super::{address, channel::*, connect::*, id::*, qp::*, resolve::*};
use crate::call::Result;
use crate::nic::Device;
use crate::verbs::*;

/// In milliseconds. Only a hang takes this long, however loaded the machine.
const PATIENCE: c_int = 120_000;

thread_local! {
    static DEVICES: Cell<&'static [Device]> = const { Cell::new(&[]) };
}

/// Stands in for the process's devices, so that each test has its own.
pub(super) fn devices() -> Result<&'static [Device]> {
    Ok(DEVICES.get())
}

#[track_caller]
fn ok(status: c_int) {
    assert_eq!(status, 0, "{}", Errno::last());
}

#[track_caller]
fn errno(status: c_int) -> c_int {
    assert_eq!(status, -1);
    Errno::last_raw()
}

fn raw(address: &libc::sockaddr_storage) -> *const libc::sockaddr {
    ptr::from_ref(address).cast()
}

fn c_address(address: impl Into<SocketAddr>) -> libc::sockaddr_storage {
    address::stored(Some(address.into()))
}

fn with_data(data: &[u8]) -> rdma_conn_param {
    rdma_conn_param {
        private_data: data.as_ptr(),
        private_data_len: data.len() as u8,
        ..Default::default()
    }
}

fn is_readable(channel: *mut rdma_event_channel, timeout: c_int) -> bool {
    let mut watched = libc::pollfd {
        fd: unsafe { (*channel).fd },
        events: libc::POLLIN,
        revents: 0,
    };
    unsafe { super::rpoll(&mut watched, 1, timeout) == 1 }
}

/// Takes and acknowledges the next event, which must be of that type. Gives its private data too.
#[track_caller]
fn expect(channel: *mut rdma_event_channel, wanted: u32) -> (rdma_cm_event, Vec<u8>) {
    assert!(is_readable(channel, PATIENCE), "event {wanted} never came");
    let mut taken = null_mut();
    unsafe {
        ok(rdma_get_cm_event(channel, &mut taken));
        let (event, param) = (*taken, (*taken).param.conn);
        assert_eq!(event.event, wanted, "status {}", event.status);
        let data = (0..param.private_data_len).map(|at| *param.private_data.add(at.into()));
        let data = data.collect();
        ok(rdma_ack_cm_event(taken));
        (event, data)
    }
}

fn create_id(channel: *mut rdma_event_channel, space: u32) -> *mut rdma_cm_id {
    let mut id = null_mut();
    ok(unsafe { rdma_create_id(channel, &mut id, channel.cast(), space) });
    id
}

fn create_qp(id: *mut rdma_cm_id) -> u32 {
    unsafe {
        let mut init = ibv_qp_init_attr {
            qp_type: (*id).qp_type,
            ..Default::default()
        };
        ok(rdma_create_qp(id, null_mut(), &mut init));
        (*(*id).qp).qp_num
    }
}

fn query(id: *mut rdma_cm_id) -> ibv_qp_attr {
    let mut attr = ibv_qp_attr::default();
    ok(unsafe { ibv_query_qp((*id).qp, &mut attr, 0, &mut Default::default()) });
    attr
}

/// Two devices on one wire, each with a channel: the server's, a P5, and the client's, a P7.
struct Pair {
    devices: &'static [Device],
    ips: [IpAddr; 2],
    server: *mut rdma_event_channel,
    client: *mut rdma_event_channel,
    _folder: TempDir,
}

/// Runs `test`, in which neither card may see a violation.
fn on_pair(ips: [&str; 2], test: impl FnOnce(&Pair)) {
    let folder = TempDir::new_in("/tmp").unwrap();
    let path = folder.path().display();
    let text_of = |flag: &str| match flag {
        "device" => Some(format!("sim:chip=p5,wire={path};sim:chip=p7,wire={path}")),
        "ip" => Some(ips.map(|ip| format!("{ip}/24")).join(";")),
        "control" => Some(format!("{path}/control")),
        _ => None,
    };
    let environment = Arc::new(Environment::read(text_of, &Host::this()).unwrap());
    let devices = Box::leak(Box::new(
        [0, 1].map(|at| Device::new(Arc::clone(&environment), at)),
    ));
    DEVICES.set(devices);
    let pair = Pair {
        devices: DEVICES.get(),
        ips: ips.map(|ip| ip.parse().unwrap()),
        server: rdma_create_event_channel(),
        client: rdma_create_event_channel(),
        _folder: folder,
    };
    let cards = [0, 1].map(|index| pair.card(index));
    test(&pair);
    for (device, card) in pair.devices.iter().zip(cards) {
        device.close();
        assert_eq!(card.violations(), []);
    }
}

const IPV4: [&str; 2] = ["192.0.2.1", "192.0.2.2"];
const IPV6: [&str; 2] = ["2001:db8::1", "2001:db8::2"];

impl Pair {
    fn card(&self, index: usize) -> bnxt_sim::Card {
        let nic = self.devices[index].nic().unwrap();
        nic.control.backend.card.clone().unwrap()
    }

    /// A listener of the server's, on a free port.
    fn listen(&self, space: u32) -> (*mut rdma_cm_id, SocketAddr) {
        let id = create_id(self.server, space);
        unsafe {
            ok(rdma_bind_addr(id, raw(&c_address((self.ips[0], 0)))));
            ok(rdma_listen(id, 1));
            (
                id,
                (self.ips[0], u16::from_be(rdma_get_src_port(id))).into(),
            )
        }
    }

    /// An id of the client's that is ready to connect.
    fn resolve(&self, space: u32, peer: SocketAddr) -> *mut rdma_cm_id {
        let (id, source) = (create_id(self.client, space), c_address((self.ips[1], 0)));
        ok(unsafe { rdma_resolve_addr(id, raw(&source), raw(&c_address(peer)), PATIENCE) });
        expect(self.client, RDMA_CM_EVENT_ADDR_RESOLVED);
        ok(unsafe { rdma_resolve_route(id, PATIENCE) });
        expect(self.client, RDMA_CM_EVENT_ROUTE_RESOLVED);
        id
    }

    /// An id of the client's, with a QP, that has asked to connect.
    fn request(&self, space: u32, peer: SocketAddr, data: &[u8]) -> *mut rdma_cm_id {
        let id = self.resolve(space, peer);
        create_qp(id);
        ok(unsafe { rdma_connect(id, &with_data(data)) });
        id
    }

    /// Both ends of a connection: the server's and the client's.
    fn connect(&self) -> [*mut rdma_cm_id; 2] {
        let (listener, address) = self.listen(RDMA_PS_TCP);
        let client = self.request(RDMA_PS_TCP, address, b"");
        let server = expect(self.server, RDMA_CM_EVENT_CONNECT_REQUEST).0.id;
        ok(unsafe { rdma_destroy_id(listener) });
        create_qp(server);
        ok(unsafe { rdma_accept(server, null()) });
        expect(self.client, RDMA_CM_EVENT_ESTABLISHED);
        expect(self.server, RDMA_CM_EVENT_ESTABLISHED);
        [server, client]
    }
}
