//! How two software NICs on a socket find each other out, without a byte that others would see.
//!
//! One that connects gives its own end an abstract name. A listener that knows the name answers
//! with an empty record, which carries the shared memory's descriptor.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::Path;

use nix::sys::socket::{
    self, AddressFamily, ControlMessage, ControlMessageOwned, MsgFlags, SockFlag, SockType,
    UnixAddr,
};

use super::stream::EMPTY_RECORD;

/// How that name starts. Another layout of the rings needs another number.
const NAME: &str = "bnxt-sim-rings-1.";

/// Connects to `path`, asking for shared memory.
pub(super) fn connect(path: &Path) -> io::Result<UnixStream> {
    let flags = SockFlag::SOCK_CLOEXEC;
    let end = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    let name = format!("{NAME}{}.{:x}", std::process::id(), fastrand::u64(..));
    // Without the name it gets frames on the socket.
    let _ = socket::bind(end.as_raw_fd(), &UnixAddr::new_abstract(name.as_bytes())?);
    socket::connect(end.as_raw_fd(), &UnixAddr::new(path)?)?;
    Ok(end.into())
}

/// Whether the peer with this address asks for shared memory.
pub(super) fn is_wanted(address: &SocketAddr) -> bool {
    (address.as_abstract_name()).is_some_and(|name| name.starts_with(NAME.as_bytes()))
}

/// Sends `memory` as the first record of `stream`.
pub(super) fn send(stream: &UnixStream, memory: &File) -> io::Result<()> {
    socket::sendmsg::<()>(
        stream.as_raw_fd(),
        &[IoSlice::new(&EMPTY_RECORD)],
        &[ControlMessage::ScmRights(&[memory.as_raw_fd()])],
        MsgFlags::MSG_NOSIGNAL,
        None,
    )?;
    Ok(())
}

/// Reads the first bytes of `stream`, and the memory if they are an offer.
pub(super) fn receive(
    stream: &UnixStream,
    bytes: &mut [u8],
) -> io::Result<(usize, Option<io::Result<File>>)> {
    let (mut bytes, mut control) = ([IoSliceMut::new(bytes)], nix::cmsg_space!(RawFd));
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    let message = socket::recvmsg::<()>(stream.as_raw_fd(), &mut bytes, Some(&mut control), flags)?;
    let Ok(parts) = message.cmsgs() else {
        let lost = io::Error::other("this process has no descriptor to spare");
        return Ok((message.bytes, Some(Err(lost))));
    };
    let descriptors = parts.flat_map(|part| match part {
        ControlMessageOwned::ScmRights(descriptors) => descriptors,
        _ => Vec::new(),
    });
    #[allow(unsafe_code)]
    // SAFETY: the kernel has just opened each of them for this call, so nothing else owns it.
    let files = descriptors.map(|descriptor| unsafe { File::from_raw_fd(descriptor) });
    Ok((message.bytes, files.last().map(Ok)))
}
