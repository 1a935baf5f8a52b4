//! Moving a function between the kernel's driver and vfio-pci.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::chown;
use std::process::{Command, Stdio};

use super::access::group_node;
use super::functions::FORMER_INTERFACES;
use super::{Function, Host, VFIO_DRIVER};
use crate::Problem;

pub(super) const KERNEL_DRIVER: &str = "bnxt_en";
/// As `driver_override`, this lets any driver match again.
const NO_OVERRIDE: &str = "\n";

impl Host {
    /// Gives the function to vfio-pci, and returns its new state. On failure its driver gets it
    /// back. Unless forced, a function that carries the kernel's routes is refused; one that has
    /// virtual functions always is.
    pub fn bind(&self, function: &Function, force: bool) -> Result<Function, Problem> {
        function.check_supported()?;
        self.check_iommu(function)?;
        if function.is_bound() {
            self.remember_atomics(function);
            return Ok(function.clone());
        }
        self.check_has_no_vfs(function)?;
        if !force {
            self.check_idle(function)?;
        }
        // This needs root, so it fails before anything else is tried.
        self.write(&function.file("driver_override"), VFIO_DRIVER)?;
        let bound = self
            .load_driver(VFIO_DRIVER)
            .and_then(|()| self.probe_again(function))
            .and_then(|after| expect_driver(after, VFIO_DRIVER));
        match &bound {
            Ok(_) => {
                // So that the name stays usable in commands, after the kernel has forgotten it.
                let name = function.interfaces.first().map_or("", String::as_str);
                self.remember(FORMER_INTERFACES, function, name);
                self.remember_atomics(function);
            }
            Err(_) => self.undo_bind(function),
        }
        bound
    }

    /// Gives the function back to the kernel's driver, and returns its new state.
    pub fn unbind(&self, function: &Function) -> Result<Function, Problem> {
        function.check_supported()?;
        if function.driver.is_some() && !function.is_bound() {
            return Ok(function.clone());
        }
        // The kernel would wait, uninterruptibly, for the holder to let go.
        if let Some(group) = function.iommu_group
            && function.is_bound()
            && self.is_held(group)
        {
            return Err(self.in_use(function, group));
        }
        self.write(&function.file("driver_override"), NO_OVERRIDE)?;
        self.load_driver(KERNEL_DRIVER)?;
        let now = self.function(function.address)?;
        // Loading the driver has already given it any function that had none.
        let after = match now.driver.as_deref() {
            Some(KERNEL_DRIVER) => now,
            _ => self.probe_again(&now)?,
        };
        expect_driver(after, KERNEL_DRIVER)
    }

    /// Lets that user open a bound function, until it is unbound.
    pub fn grant(&self, function: &Function, uid: u32) -> Result<(), Problem> {
        let group = self.check_iommu(function)?;
        self.check_has_groups(group)?;
        let node = group_node(group);
        chown(self.path(&node), Some(uid), None)
            .map_err(|reason| failure(format!("giving {node} to user {uid}"), &reason))
    }

    /// The other functions that keep a bound function from being opened.
    pub fn conflicts(&self, function: &Function) -> Vec<Problem> {
        let conflicts = function
            .iommu_group
            .map(|group| self.group_conflicts(function, group));
        conflicts.unwrap_or_default()
    }

    fn is_held(&self, group: u32) -> bool {
        let opened = self.open_node(&group_node(group));
        opened.is_err_and(|reason| reason.kind() == ErrorKind::ResourceBusy)
            || self.holder(group).is_some()
    }

    /// Takes the function from its driver, and lets the kernel choose one.
    fn probe_again(&self, function: &Function) -> Result<Function, Problem> {
        let address = function.address.to_string();
        if function.driver.is_some() {
            self.write(&function.file("driver/unbind"), &address)?;
        }
        self.write("/sys/bus/pci/drivers_probe", &address)?;
        self.function(function.address)
    }

    fn undo_bind(&self, before: &Function) {
        let undone = self
            .write(&before.file("driver_override"), NO_OVERRIDE)
            .and_then(|()| match self.function(before.address)? {
                now if now.driver == before.driver => Ok(now),
                now => self.probe_again(&now),
            });
        if let Err(problem) = undone {
            tracing::warn!("{} was not given back: {problem}", before.address);
        }
    }

    fn load_driver(&self, name: &str) -> Result<(), Problem> {
        if self.has(&format!("/sys/bus/pci/drivers/{name}")) {
            return Ok(());
        }
        let modprobe = match self.read("/proc/sys/kernel/modprobe") {
            unset if unset.is_empty() => "/sbin/modprobe".to_owned(),
            path => path,
        };
        let mut command = Command::new(self.path(&modprobe));
        let reason = match command.arg(name).stdin(Stdio::null()).output() {
            Ok(output) if output.status.success() => return Ok(()),
            Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
            Err(reason) => format!("running {modprobe}: {reason}"),
        };
        let cause = format!("loading {name}: {reason}");
        let remedy = "Install the running kernel's modules, and load it";
        Err(Problem::new(cause, remedy).by(format!("sudo modprobe {name}")))
    }

    /// Notes something about a function in `folder`, until the next boot.
    pub(super) fn remember(&self, folder: &str, function: &Function, text: &str) {
        let path = self.path(folder);
        let saved = fs::create_dir_all(&path)
            .and_then(|()| fs::write(path.join(function.address.to_string()), text));
        if let Err(reason) = saved {
            tracing::warn!("noting {text:?} in {folder}: {reason}");
        }
    }

    fn write(&self, path: &str, text: &str) -> Result<(), Problem> {
        fs::write(self.path(path), text)
            .map_err(|reason| failure(format!("writing {path}"), &reason))
    }
}

fn failure(step: String, reason: &io::Error) -> Problem {
    match reason.kind() {
        ErrorKind::PermissionDenied => {
            Problem::new(format!("{step}: {reason}"), "Run this with sudo")
        }
        _ => Problem::refused(step, reason),
    }
}

fn expect_driver(function: Function, driver: &str) -> Result<Function, Problem> {
    if function.driver.as_deref() == Some(driver) {
        return Ok(function);
    }
    let step = format!("binding {} to {driver}", function.address);
    Err(Problem::refused(step, "the driver did not accept it"))
}
