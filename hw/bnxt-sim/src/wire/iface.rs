//! A wire that is a Linux interface, through a packet socket.

#![allow(unsafe_code)]

use std::io;
use std::mem::zeroed;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use libc::{c_int, socklen_t};

use super::{Error, MAX_FRAME};

/// A packet socket cannot push back, so it gets room for long bursts.
const SOCKET_BUFFER: c_int = 16 << 20;
const ALL_PROTOCOLS: u16 = (libc::ETH_P_ALL as u16).to_be();
const VLAN_TAG_OFFSET: usize = 12;

pub(super) struct Iface {
    socket: OwnedFd,
    name: [libc::c_char; libc::IFNAMSIZ],
    mtu: u16,
}

impl Iface {
    pub(super) fn open(name: &str) -> Result<Self, Error> {
        Self::try_open(name).map_err(|source| Error {
            step: format!("use the interface {name:?} as the software NIC's wire"),
            remedy: match source.kind() {
                io::ErrorKind::PermissionDenied => {
                    "run as root or with CAP_NET_RAW, or use socket=PATH, which needs neither"
                }
                _ => "`ip link` lists the interfaces; name an Ethernet port or a veth",
            },
            source,
        })
    }

    fn try_open(name: &str) -> io::Result<Self> {
        if name.len() >= libc::IFNAMSIZ || name.contains('\0') {
            return Err(io::Error::from_raw_os_error(libc::ENODEV));
        }
        // Protocol 0 receives nothing until the socket is bound to its interface.
        let kind = libc::SOCK_RAW | libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC;
        // SAFETY: the call takes no pointer, and we alone own the descriptor that it returns.
        let socket =
            unsafe { OwnedFd::from_raw_fd(check(libc::socket(libc::AF_PACKET, kind, 0))?) };
        let name = std::array::from_fn(|i| name.as_bytes().get(i).map_or(0, |byte| *byte as _));
        let mut iface = Self {
            socket,
            name,
            mtu: 0,
        };
        // SAFETY: each request has filled in the member that is read.
        let (index, mtu) = unsafe {
            (
                iface.query(libc::SIOCGIFINDEX)?.ifru_ifindex,
                iface.query(libc::SIOCGIFMTU)?.ifru_mtu,
            )
        };
        iface.mtu = u16::try_from(mtu).unwrap_or(u16::MAX);
        iface.bind(index)?;
        Ok(iface)
    }

    fn bind(&self, index: c_int) -> io::Result<()> {
        // The forced forms exceed the system's limit, and need CAP_NET_ADMIN.
        for (forced, plain) in [
            (libc::SO_RCVBUFFORCE, libc::SO_RCVBUF),
            (libc::SO_SNDBUFFORCE, libc::SO_SNDBUF),
        ] {
            self.set(libc::SOL_SOCKET, forced, &SOCKET_BUFFER)
                .or_else(|_| self.set(libc::SOL_SOCKET, plain, &SOCKET_BUFFER))?;
        }
        self.set::<c_int>(libc::SOL_PACKET, libc::PACKET_AUXDATA, &1)?;
        self.set::<c_int>(libc::SOL_PACKET, libc::PACKET_IGNORE_OUTGOING, &1)?;
        // The software NIC has an address of its own, which the interface would filter out.
        let mr_type = libc::PACKET_MR_PROMISC as u16;
        let promiscuous = libc::packet_mreq {
            mr_ifindex: index,
            mr_type,
            mr_alen: 0,
            mr_address: [0; 8],
        };
        self.set(libc::SOL_PACKET, libc::PACKET_ADD_MEMBERSHIP, &promiscuous)?;
        let address = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: ALL_PROTOCOLS,
            sll_ifindex: index,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        let size = size_of_val(&address) as socklen_t;
        // SAFETY: the pointer and size describe `address`.
        check(unsafe { libc::bind(self.descriptor(), (&raw const address).cast(), size) }).map(drop)
    }

    pub(super) fn descriptor(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    pub(super) fn mtu(&self) -> u16 {
        self.mtu
    }

    /// An interface that was made again under the same name is bound anew, as a cable is plugged in.
    pub(super) fn is_running(&self) -> bool {
        if self.follow_name().is_err() {
            return false;
        }
        // SAFETY: the request has filled in the flags.
        let flags = self
            .query(libc::SIOCGIFFLAGS)
            .map(|reply| unsafe { reply.ifru_flags });
        flags.is_ok_and(|flags| c_int::from(flags) & libc::IFF_RUNNING != 0)
    }

    fn follow_name(&self) -> io::Result<()> {
        // SAFETY: the request has filled in the index.
        let named = unsafe { self.query(libc::SIOCGIFINDEX)?.ifru_ifindex };
        // SAFETY: all zeros is a valid `sockaddr_ll`.
        let mut bound: libc::sockaddr_ll = unsafe { zeroed() };
        let mut size = size_of_val(&bound) as socklen_t;
        // SAFETY: the pointer and size describe `bound`.
        check(unsafe {
            libc::getsockname(self.descriptor(), (&raw mut bound).cast(), &raw mut size)
        })?;
        if bound.sll_ifindex == named {
            Ok(())
        } else {
            self.bind(named)
        }
    }

    /// False if the kernel refused the frame.
    pub(super) fn send(&self, frame: &[u8]) -> bool {
        // SAFETY: the pointer and size describe `frame`.
        unsafe { libc::send(self.descriptor(), frame.as_ptr().cast(), frame.len(), 0) >= 0 }
    }

    /// Reads the next frame, if there is one. A frame that is too long comes back empty.
    pub(super) fn receive(&self, frame: &mut Vec<u8>) -> bool {
        /// The one control message that we asked for.
        #[repr(C)]
        struct Control {
            header: libc::cmsghdr,
            packet: libc::tpacket_auxdata,
        }
        frame.clear();
        frame.reserve(MAX_FRAME);
        let mut data = libc::iovec {
            iov_base: frame.as_mut_ptr().cast(),
            iov_len: MAX_FRAME,
        };
        // SAFETY: both are C structures, for which all zeros is valid.
        let (mut message, mut control): (libc::msghdr, Control) = unsafe { (zeroed(), zeroed()) };
        message.msg_iov = &raw mut data;
        message.msg_iovlen = 1;
        message.msg_control = (&raw mut control).cast();
        message.msg_controllen = size_of::<Control>() as _;
        // SAFETY: `message` points at live buffers of the stated sizes.
        let received = unsafe { libc::recvmsg(self.descriptor(), &raw mut message, 0) };
        let Ok(length) = usize::try_from(received) else {
            return false;
        };
        if message.msg_flags & libc::MSG_TRUNC != 0 || length < VLAN_TAG_OFFSET {
            return true;
        }
        // SAFETY: the kernel wrote that many bytes, within the capacity reserved above.
        unsafe { frame.set_len(length) };
        // The kernel takes the VLAN tag out of the frame.
        if control.packet.tp_status & libc::TP_STATUS_VLAN_VALID != 0 {
            let tag = [control.packet.tp_vlan_tpid, control.packet.tp_vlan_tci];
            frame.splice(
                VLAN_TAG_OFFSET..VLAN_TAG_OFFSET,
                tag.into_iter().flat_map(u16::to_be_bytes),
            );
        }
        true
    }

    fn query(&self, code: libc::c_ulong) -> io::Result<libc::__c_anonymous_ifr_ifru> {
        // SAFETY: all zeros is a valid `ifreq`.
        let mut request = libc::ifreq {
            ifr_name: self.name,
            ..unsafe { zeroed() }
        };
        // SAFETY: every request that we make takes an `ifreq`.
        check(unsafe { libc::ioctl(self.descriptor(), code as _, &raw mut request) })?;
        Ok(request.ifr_ifru)
    }

    fn set<T>(&self, level: c_int, option: c_int, value: &T) -> io::Result<()> {
        let (pointer, size) = (
            std::ptr::from_ref(value).cast(),
            size_of::<T>() as socklen_t,
        );
        // SAFETY: the pointer and size describe `value`, which is only read.
        check(unsafe { libc::setsockopt(self.descriptor(), level, option, pointer, size) })
            .map(drop)
    }
}

fn check(result: c_int) -> io::Result<c_int> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}
