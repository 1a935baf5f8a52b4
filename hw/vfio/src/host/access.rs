//! Getting at a function's VFIO nodes, and who holds them.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::process;

use super::{Function, Host, VFIO_DRIVER};
use crate::Problem;

const CONTAINER_NODE: &str = "/dev/vfio/vfio";

pub(super) fn group_node(group: u32) -> String {
    format!("/dev/vfio/{group}")
}

/// The command that binds a card and grants it to whoever types it.
fn bind_command(function: &Function) -> String {
    format!("sudo pmd-ctl bind {} --user $USER", function.address)
}

impl Host {
    /// Opens the function's IOMMU group, after every check that needs no more than sysfs.
    pub fn open_group(&self, function: &Function) -> Result<File, Problem> {
        function.check_supported()?;
        let group = self.check_iommu(function)?;
        self.check_bound(function)?;
        self.check_pf(function)?;
        self.check_has_groups(group)?;
        if let Some(conflict) = self.group_conflicts(function, group).into_iter().next() {
            return Err(conflict);
        }
        self.open_node(&group_node(group))
            .map_err(|reason| self.explain_group_failure(function, group, &reason))
    }

    pub(crate) fn open_container(&self) -> Result<File, Problem> {
        self.open_node(CONTAINER_NODE).map_err(|reason| {
            let cause = format!("opening {CONTAINER_NODE}: {reason}");
            match reason.kind() {
                ErrorKind::PermissionDenied => {
                    Problem::new(cause, "It gives access to no device, so open it to all")
                        .by(format!("sudo chmod 666 {CONTAINER_NODE}"))
                }
                _ => Problem::new(cause, "Pass /dev/vfio to this container, or load VFIO")
                    .by(format!("sudo modprobe {VFIO_DRIVER}")),
            }
        })
    }

    /// Refuses a kernel that lends devices through iommufd alone. The function must be bound.
    pub(super) fn check_has_groups(&self, group: u32) -> Result<(), Problem> {
        let has_groups =
            self.has("/sys/class/misc/vfio") && self.has(&format!("/sys/class/vfio/{group}"));
        if has_groups || !self.has("/sys/class/misc/iommu") {
            return Ok(());
        }
        Err(Problem::new(
            "this kernel lends devices only through iommufd, and the driver needs VFIO's groups",
            "Boot a kernel that has CONFIG_VFIO_GROUP, and either CONFIG_VFIO_CONTAINER or \
             CONFIG_IOMMUFD_VFIO_CONTAINER",
        ))
    }

    pub(super) fn open_node(&self, node: &str) -> io::Result<File> {
        File::options().read(true).write(true).open(self.path(node))
    }

    pub(super) fn has_vfio_driver(&self) -> bool {
        self.has(&format!("/sys/bus/pci/drivers/{VFIO_DRIVER}"))
    }

    pub(super) fn check_bound(&self, function: &Function) -> Result<(), Problem> {
        if function.is_bound() {
            return Ok(());
        }
        self.check_has_no_vfs(function)?;
        let (address, binding) = (function.address, function.binding());
        let (state, remedy) = match self.has_vfio_driver() {
            true => ("", "Bind it"),
            false => (", which is not loaded", "Load that and bind the card"),
        };
        let cause = format!("{address} is {binding}, not to {VFIO_DRIVER}{state}");
        Err(Problem::new(cause, remedy).by(bind_command(function)))
    }

    /// Says why the node of the function's group could not be opened.
    pub fn explain_group_failure(
        &self,
        function: &Function,
        group: u32,
        reason: &io::Error,
    ) -> Problem {
        let (address, node) = (function.address, group_node(group));
        let cause = format!("opening {node}, the IOMMU group of {address}: {reason}");
        match reason.raw_os_error() {
            Some(libc::EBUSY) => self.in_use(function, group),
            Some(libc::EACCES) => {
                Problem::new(cause, "Grant the card to this user").by(bind_command(function))
            }
            Some(libc::ENOENT | libc::EPERM) => Problem::new(
                cause,
                format!("Pass {node} and {CONTAINER_NODE} to this container or service"),
            ),
            _ => Problem::refused(format!("opening {node}"), reason),
        }
    }

    pub(super) fn in_use(&self, function: &Function, group: u32) -> Problem {
        let cause = format!("{} (IOMMU group {group}) is in use by", function.address);
        match self.holder(group) {
            Some(pid) if pid == process::id() => Problem::new(
                format!("{cause} this process (pid {pid})"),
                "Close it, and drop its cores, before opening it again",
            ),
            Some(pid) => {
                let name = self.read(&format!("/proc/{pid}/comm"));
                Problem::new(
                    format!("{cause} {name} (pid {pid})"),
                    "Use another card, or stop it",
                )
                .by(format!("kill {pid}"))
            }
            None => Problem::new(
                format!("{cause} a process that this user cannot see"),
                "Ask as root for its pid",
            )
            .by(format!("sudo pmd-ctl doctor {}", function.address)),
        }
    }

    /// A process that has the group's node open.
    pub(super) fn holder(&self, group: u32) -> Option<u32> {
        let node = group_node(group);
        self.list("/proc").into_iter().find(|pid: &u32| {
            let descriptors = fs::read_dir(self.path(&format!("/proc/{pid}/fd")));
            let mut descriptors = descriptors.into_iter().flatten().flatten();
            descriptors.any(|fd| fs::read_link(fd.path()).is_ok_and(|to| to == Path::new(&node)))
        })
    }
}
