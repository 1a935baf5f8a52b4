//! This user's default wire, which joins the software NICs that name no other.
//!
//! Beside its socket lies an empty file whose byte locks say which addresses are taken, and who
//! listens on which port. The kernel drops them when a process ends, so nothing goes stale.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use bnxt_fabric::{DeviceName, Error, ErrorKind, Result, SOFTWARE_SUBNET};
use ipnet::IpNet;
use nix::fcntl::{FcntlArg, fcntl};

/// The options that plug a software NIC into a wire.
const WIRES: [&str; 3] = ["iface=", "socket=", "wire="];
/// The last byte of an address. It is also the offset of that address's lock.
const HOSTS: RangeInclusive<u8> = 1..=254;
/// Each service has a row of locks, with one for each host.
const ROW: i64 = 256;

fn socket_path() -> Result<PathBuf> {
    bnxt_diag::control::default_path("wire").map_err(|error| Error::new(ErrorKind::Host, error))
}

/// Plugs a software NIC that names no wire into the default one, and says whether it did.
pub(crate) fn plug_in(device: &mut DeviceName) -> Result<bool> {
    let names_wire = |option: &String| WIRES.iter().any(|wire| option.starts_with(wire));
    match device {
        DeviceName::Simulated(options) if !options.iter().any(names_wire) => {
            options.push(format!("socket={}", socket_path()?.display()));
            Ok(true)
        }
        _ => Ok(false),
    }
}

/// The hold on one address of the default wire.
pub(crate) struct DefaultWire {
    locks: File,
    host: u8,
}

impl DefaultWire {
    /// Takes a free address.
    pub(crate) fn join() -> Result<Self> {
        Self::join_at(&socket_path()?.with_extension("hosts"))
    }

    fn join_at(path: &Path) -> Result<Self> {
        let locks = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(path)
            .map_err(|reason| {
                Error::new(
                    ErrorKind::Host,
                    format!(
                        "cannot open {}: {reason}. Set PMD_RUNTIME_DIR",
                        path.display()
                    ),
                )
            })?;
        // At random, since peers may still remember the last holder of an address. The process id
        // keeps the children of one parent from making the same choice.
        let mut hosts: Vec<u8> = HOSTS.collect();
        fastrand::Rng::with_seed(fastrand::u64(..) ^ u64::from(std::process::id()))
            .shuffle(&mut hosts);
        match hosts
            .into_iter()
            .find(|&host| set(&locks, libc::F_WRLCK, host.into()))
        {
            Some(host) => Ok(Self { locks, host }),
            None => Err(Error::new(
                ErrorKind::Exhausted,
                format!("no address of {SOFTWARE_SUBNET} is free; give --ip"),
            )),
        }
    }

    pub(crate) fn address(&self) -> IpNet {
        IpNet::new_assert(address_of(self.host), SOFTWARE_SUBNET.prefix_len())
    }

    /// Tells the others whether this host listens for `service`, which is not 0.
    pub(crate) fn advertise(&self, service: u32, listens: bool) {
        let kind = if listens {
            libc::F_WRLCK
        } else {
            libc::F_UNLCK
        };
        // Nobody else locks this host's column.
        set(
            &self.locks,
            kind,
            i64::from(service) * ROW + i64::from(self.host),
        );
    }

    /// Another host that listens for `service`.
    pub(crate) fn listener(&self, service: u32) -> Option<IpAddr> {
        let mut found = range(libc::F_WRLCK, i64::from(service) * ROW, ROW);
        fcntl(&self.locks, FcntlArg::F_OFD_GETLK(&mut found)).ok()?;
        (i32::from(found.l_type) != libc::F_UNLCK).then(|| address_of((found.l_start % ROW) as u8))
    }
}

fn address_of(host: u8) -> IpAddr {
    match SOFTWARE_SUBNET.network() {
        IpAddr::V4(network) => Ipv4Addr::from_bits(network.to_bits() | u32::from(host)).into(),
        other => other,
    }
}

fn range(kind: i32, start: i64, len: i64) -> libc::flock {
    libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: start,
        l_len: len,
        l_pid: 0,
    }
}

/// Locks or unlocks one byte. False if another holds it.
fn set(file: &File, kind: i32, offset: i64) -> bool {
    fcntl(file, FcntlArg::F_OFD_SETLK(&range(kind, offset, 1))).is_ok()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn each_address_is_given_once_and_is_free_again_when_its_holder_goes() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let join = || DefaultWire::join_at(file.path());
        let mut hosts: Vec<_> = HOSTS.map(|_| join().unwrap()).collect();
        let addresses: BTreeSet<_> = hosts.iter().map(DefaultWire::address).collect();
        assert_eq!(addresses.len(), HOSTS.len());
        assert_eq!(join().err().unwrap().kind, ErrorKind::Exhausted);
        let freed = hosts.pop().unwrap().address();
        assert_eq!(join().unwrap().address(), freed);
    }

    #[test]
    fn a_listener_is_found_only_on_its_port_and_while_it_listens() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let [server, client] = [(); 2].map(|()| DefaultWire::join_at(file.path()).unwrap());
        server.advertise(7471, true);
        assert_eq!(client.listener(7471), Some(server.address().addr()));
        assert_eq!(client.listener(7472), None);
        server.advertise(7471, false);
        assert_eq!(client.listener(7471), None);
        server.advertise(7471, true);
        drop(server);
        assert_eq!(client.listener(7471), None);
    }
}
