//! `devices`, `bind` and `unbind`.

use anyhow::{Context, Result};
use bnxt_vfio::host::{Function, Host};
use nix::unistd::User;
use serde::Serialize;
use serde_json::json;

use super::Common;
use crate::output::{WrongUsage, note, or_dash, print, print_json, row, table};

#[derive(Debug, clap::Args)]
pub(super) struct ListArgs {
    /// Show only this card: a PCI address such as 0000:3b:00.0 or 3b:00.0, or an interface name
    device: Option<String>,
}

#[derive(Debug, clap::Args)]
pub(super) struct BindArgs {
    /// A PCI address such as 0000:3b:00.0 or 3b:00.0, or an interface name
    device: String,

    /// Let this user, by name or id, open the card without root
    #[arg(short, long)]
    user: Option<String>,

    /// Take the card even if its interface is up and has a route
    #[arg(short, long)]
    force: bool,
}

#[derive(Debug, clap::Args)]
pub(super) struct UnbindArgs {
    /// A PCI address such as 0000:3b:00.0 or 3b:00.0, or the interface name that it had
    device: String,
}

/// A function in JSON.
#[derive(Serialize)]
struct Device {
    address: String,
    id: String,
    model: String,
    supported: bool,
    driver: Option<String>,
    interfaces: Vec<String>,
    former_interface: Option<String>,
    iommu_group: Option<u32>,
    numa_node: Option<u32>,
    physical_function: Option<String>,
    vf_number: Option<usize>,
    virtual_functions: Vec<String>,
}

impl Device {
    fn new(host: &Host, function: Function) -> Self {
        Self {
            address: function.address.to_string(),
            id: function.ids.to_string(),
            model: function.model(),
            supported: function.chip().is_some(),
            former_interface: host.former_interface(&function),
            physical_function: function.physical_function.map(|pf| pf.to_string()),
            vf_number: host.vf_number(&function),
            virtual_functions: function
                .virtual_functions
                .iter()
                .map(ToString::to_string)
                .collect(),
            driver: function.driver,
            interfaces: function.interfaces,
            iommu_group: function.iommu_group,
            numa_node: function.numa_node,
        }
    }

    fn interface(&self) -> Option<String> {
        match &self.former_interface {
            Some(name) => Some(format!("was {name}")),
            None => (!self.interfaces.is_empty()).then(|| self.interfaces.join(",")),
        }
    }

    fn row(&self) -> Vec<String> {
        let model = match (self.vf_number, &self.physical_function) {
            (Some(number), Some(pf)) => format!("  VF {number} of {pf}"),
            _ => self.model.clone(),
        };
        row![
            self.address,
            self.id,
            if self.supported { "yes" } else { "no" },
            or_dash(self.driver.as_ref()),
            or_dash(self.interface()),
            or_dash(self.iommu_group),
            or_dash(self.numa_node),
            model,
        ]
    }
}

pub(super) fn list(common: &Common, args: &ListArgs) -> Result<()> {
    let host = Host::this();
    let functions = match &args.device {
        Some(name) => vec![host.find(name)?],
        None => host.network_functions(),
    };
    let devices: Vec<_> = functions
        .into_iter()
        .map(|function| Device::new(&host, function))
        .collect();
    if common.json {
        return print_json(&json!({ "devices": devices }));
    }
    print(listing(&devices))?;
    if args.device.is_none() && !devices.iter().any(|device| device.supported) {
        note("No supported card was found. Without one, use the software NIC with `-d sim`.");
    }
    Ok(())
}

fn listing(devices: &[Device]) -> String {
    let mut rows = vec![row![
        "ADDRESS",
        "ID",
        "SUPPORTED",
        "DRIVER",
        "INTERFACE",
        "GROUP",
        "NODE",
        "MODEL"
    ]];
    rows.extend(devices.iter().map(Device::row));
    table("<<<<<>>", &rows)
}

pub(super) fn bind(common: &Common, args: &BindArgs) -> Result<()> {
    let host = Host::this();
    // First, so that a misspelt name leaves the card alone.
    let uid = args.user.as_deref().map(user_id).transpose()?;
    let function = host.bind(&host.find(&args.device)?, args.force)?;
    if let Some(uid) = uid {
        host.grant(&function, uid)?;
    }
    for conflict in host.conflicts(&function) {
        note(format_args!(
            "pmd-ctl: the card cannot be opened yet: {conflict}"
        ));
    }
    report(common, Device::new(&host, function), args.user.as_deref())
}

pub(super) fn unbind(common: &Common, args: &UnbindArgs) -> Result<()> {
    let host = Host::this();
    let function = host.unbind(&host.find(&args.device)?)?;
    report(common, Device::new(&host, function), None)
}

fn report(common: &Common, device: Device, user: Option<&str>) -> Result<()> {
    if common.json {
        return print_json(&device);
    }
    let interface = device
        .interface()
        .map(|name| format!(" ({name})"))
        .unwrap_or_default();
    let grant = user
        .map(|user| format!(", and {user} may open it"))
        .unwrap_or_default();
    print(format_args!(
        "{}{interface} is bound to {}{grant}",
        device.address,
        or_dash(device.driver)
    ))
}

fn user_id(name: &str) -> Result<u32> {
    let user = User::from_name(name).with_context(|| format!("looking up the user {name:?}"))?;
    let uid = user
        .map(|user| user.uid.as_raw())
        .or_else(|| name.parse().ok());
    let unknown = || {
        WrongUsage(format!(
            "there is no user {name:?}; give --user a login name or an id"
        ))
    };
    Ok(uid.ok_or_else(unknown)?)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_virtual_function_is_shown_under_its_physical_one() {
        const PF: &str = "0000:3b:00.0";
        const VF: &str = "0000:3b:02.0";
        let root = tempfile::tempdir().unwrap();
        let folder = |address| root.path().join("sys/bus/pci/devices").join(address);
        for (address, id) in [(PF, "0x1750"), ("0000:3b:00.1", "0x1750"), (VF, "0x1806")] {
            fs::create_dir_all(folder(address)).unwrap();
            for (file, text) in [("vendor", "0x14e4"), ("device", id), ("class", "0x020000")] {
                fs::write(folder(address).join(file), text).unwrap();
            }
        }
        symlink(folder(VF), folder(PF).join("virtfn0")).unwrap();
        symlink(folder(PF), folder(VF).join("physfn")).unwrap();

        let host = Host::at(root.path());
        let functions = host.network_functions().into_iter();
        let devices: Vec<_> = functions
            .map(|function| Device::new(&host, function))
            .collect();
        let text = listing(&devices);
        let row = text.lines().nth(2).unwrap();
        assert!(
            row.starts_with(VF) && row.ends_with("VF 0 of 0000:3b:00.0"),
            "{text}"
        );
        let json = json!(devices);
        assert_eq!(json[0]["virtual_functions"], json!([VF]));
        assert_eq!(json[1]["physical_function"], PF);
        assert_eq!(json[1]["supported"], true);
    }
}
