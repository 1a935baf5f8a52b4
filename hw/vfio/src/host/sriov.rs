//! Virtual functions (VFs), and what they need of their physical function (PF).

use super::binding::KERNEL_DRIVER;
use super::{Function, Host, Verdict, parse_hex};
use crate::{PciAddress, Problem};

/// The kernel's RDMA driver. On the PF it shares out the card's QPs, CQs and regions.
const RDMA_DRIVER: &str = "bnxt_re";
/// How many VFs the doctor proposes.
const USUAL_COUNT: usize = 2;
const INTERFACE_UP: u64 = libc::IFF_UP as u64;

impl Host {
    /// A VF's place among its PF's, as `ip link set PF vf NUMBER` takes it.
    pub fn vf_number(&self, function: &Function) -> Option<usize> {
        let siblings = self.virtual_functions(function.physical_function?);
        siblings.iter().position(|&vf| vf == function.address)
    }

    pub(super) fn virtual_functions(&self, pf: PciAddress) -> Vec<PciAddress> {
        let linked = |number: usize| self.linked_function(pf, &format!("virtfn{number}"));
        (0..).map_while(linked).collect()
    }

    /// Refuses a PF that has VFs: vfio-pci would not take it, and they would die with its driver.
    pub(super) fn check_has_no_vfs(&self, function: &Function) -> Result<(), Problem> {
        let [first, ..] = function.virtual_functions[..] else {
            return Ok(());
        };
        Err(Problem::new(
            format!(
                "{} has virtual functions, which need it to stay with {KERNEL_DRIVER} \
                 (`{}` would remove them)",
                function.address,
                set_vf_count(function, 0),
            ),
            "Use one of those",
        )
        .by(format!("sudo pmd-ctl bind {first} --user $USER")))
    }

    /// Checks that a VF's PF can answer for it. In a virtual machine there is none to see.
    pub(super) fn check_pf(&self, vf: &Function) -> Result<String, Problem> {
        let Some(address) = vf.physical_function else {
            return Ok("its physical function is outside this machine".to_owned());
        };
        let pf = self.function(address)?;
        let subject = format!("{address}, the physical function of {},", vf.address);
        if pf.driver.as_deref() != Some(KERNEL_DRIVER) {
            let cause = format!("{subject} is {}, not to {KERNEL_DRIVER}", pf.binding());
            let remedy = "Give it back to the kernel, and create the virtual functions again";
            return Err(Problem::new(cause, remedy).by(format!("sudo pmd-ctl unbind {address}")));
        }
        if !self.has(&pf.file("infiniband")) {
            let cause = format!("{subject} has no RDMA device, so its virtual functions have none");
            let remedy = format!(
                "With RDMA on in the card's firmware settings, create them after loading {RDMA_DRIVER}"
            );
            let again = create_vfs(&pf, pf.virtual_functions.len());
            return Err(
                Problem::new(cause, remedy).by(format!("{} && {again}", set_vf_count(&pf, 0)))
            );
        }
        let is_down = |interface: &&String| {
            let flags = parse_hex(&self.read(&pf.file(&format!("net/{interface}/flags"))));
            flags.is_some_and(|flags| flags & INTERFACE_UP == 0)
        };
        if let Some(interface) = pf.interfaces.first().filter(is_down) {
            let cause = format!("{subject} approves nothing while {interface} is down");
            return Err(Problem::new(cause, "Bring it up").by(bring_up(interface)));
        }
        let number = self.vf_number(vf).unwrap_or_default();
        Ok(format!(
            "VF {number} of {address}, which has {KERNEL_DRIVER} and {RDMA_DRIVER}"
        ))
    }

    /// For a VF, whether it can work. For a PF that the kernel has, how to share it.
    pub(super) fn survey_sriov(&self, card: &Function) -> Verdict {
        if card.is_virtual() {
            return Verdict::required(self.check_pf(card));
        }
        let most: usize = self.read(&card.file("sriov_totalvfs")).parse().unwrap_or(0);
        let seen = match card.virtual_functions.len() {
            0 if most == 0 => "off in the firmware's settings, so the port cannot be shared".into(),
            0 if card.driver.as_deref() == Some(KERNEL_DRIVER) => {
                let cause = "binding this function takes the whole port, for one process";
                let remedy = "To keep the kernel's interface, or for several processes, create \
                              virtual functions and bind those instead";
                let command = create_vfs(card, most.min(USUAL_COUNT));
                return Verdict::Warning(Problem::new(cause, remedy).by(command));
            }
            count => format!("{count} of {most} virtual functions exist"),
        };
        Verdict::Good(seen)
    }
}

/// The order matters: `bnxt_en` creates none while the interface is down, and those created
/// before `bnxt_re` is loaded get no RDMA resources.
fn create_vfs(pf: &Function, count: usize) -> String {
    let mut commands = vec![format!("sudo modprobe {RDMA_DRIVER}")];
    commands.extend(pf.interfaces.first().map(|name| bring_up(name)));
    commands.push(set_vf_count(pf, count));
    commands.join(" && ")
}

fn bring_up(interface: &str) -> String {
    format!("sudo ip link set dev {} up", shell_words::quote(interface))
}

fn set_vf_count(pf: &Function, count: usize) -> String {
    format!("echo {count} | sudo tee {}", pf.file("sriov_numvfs"))
}
