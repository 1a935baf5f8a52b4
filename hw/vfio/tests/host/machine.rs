//! A folder that stands in for a healthy server with one card, already bound.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use bnxt_vfio::Problem;
use bnxt_vfio::host::{Function, Host, Verdict};
use tempfile::TempDir;

pub const CARD: &str = "0000:3b:00.0";
pub const SECOND_PORT: &str = "0000:3b:00.1";
pub const GROUP: u32 = 17;
pub const NEEDED: u64 = 64 << 20;

pub struct Machine {
    folder: TempDir,
    pub host: Host,
}

impl Machine {
    pub fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let host = Host::at(folder.path());
        let machine = Self { folder, host };
        machine.add_function(CARD, "14e4:1750", Some("vfio-pci"), Some(GROUP));
        machine.write("dev/vfio/vfio", "");
        machine.write("dev/vfio/17", "");
        machine.write(
            "proc/self/status",
            "VmLck:\t 0 kB\nCapEff:\t0000000000000000\n",
        );
        machine.set_memlock("unlimited");
        machine.set_hugepages([0, 512]);
        machine.write("sys/devices/system/cpu/online", "0-7\n");
        machine.write("sys/devices/system/cpu/isolated", "2-3\n");
        machine.write("sys/devices/system/cpu/nohz_full", "2-3\n");
        machine
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.folder.path().join(path)
    }

    fn prepare(&self, path: &str) -> PathBuf {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    pub fn write(&self, path: &str, text: &str) {
        fs::write(self.prepare(path), text).unwrap();
    }

    pub fn read(&self, path: &str) -> Option<String> {
        fs::read_to_string(self.path(path)).ok()
    }

    pub fn link(&self, path: &str, target: impl Into<PathBuf>) {
        symlink(target.into(), self.prepare(path)).unwrap();
    }

    pub fn remove(&self, folder: &str) {
        fs::remove_dir_all(self.path(folder)).unwrap();
    }

    /// Adds a network controller on node 1, in place of any at that address.
    pub fn add_function(&self, address: &str, ids: &str, driver: Option<&str>, group: Option<u32>) {
        let folder = format!("sys/bus/pci/devices/{address}");
        if self.path(&folder).exists() {
            self.remove(&folder);
        }
        let (vendor, device) = ids.split_once(':').unwrap();
        self.write(&format!("{folder}/vendor"), &format!("0x{vendor}\n"));
        self.write(&format!("{folder}/device"), &format!("0x{device}\n"));
        self.write(&format!("{folder}/class"), "0x020000\n");
        self.write(&format!("{folder}/numa_node"), "1\n");
        self.set_express(address, 0, 0, 0x40);
        if let Some(driver) = driver {
            let driver = format!("sys/bus/pci/drivers/{driver}");
            self.write(&format!("{driver}/unbind"), "");
            self.link(&format!("{folder}/driver"), self.path(&driver));
        }
        if let Some(group) = group {
            let group = format!("sys/kernel/iommu_groups/{group}");
            self.write(&format!("{group}/devices/{address}"), "");
            self.link(&format!("{folder}/iommu_group"), self.path(&group));
        }
    }

    /// Gives a function a PCI Express capability, with these second device registers.
    pub fn set_express(&self, address: &str, port_type: u8, capabilities: u16, control: u16) {
        let mut config = [0; 256];
        config[0x34] = 0x48;
        config[0x48..0x4a].copy_from_slice(&[0x01, 0xac]);
        config[0xac..0xaf].copy_from_slice(&[0x10, 0, port_type << 4 | 2]);
        config[0xd0..0xd2].copy_from_slice(&capabilities.to_le_bytes());
        config[0xd4..0xd6].copy_from_slice(&control.to_le_bytes());
        fs::write(
            self.prepare(&format!("sys/bus/pci/devices/{address}/config")),
            config,
        )
        .unwrap();
    }

    /// Puts the card on its kernel driver, as `eth2`.
    pub fn give_to_kernel(&self) {
        self.add_function(CARD, "14e4:1750", Some("bnxt_en"), Some(GROUP));
        self.write(
            &format!("sys/bus/pci/devices/{CARD}/net/eth2/mtu"),
            "1500\n",
        );
    }

    /// Adds a `pmd` with pid 4242 that has the card open.
    pub fn add_holder(&self) {
        self.write("proc/4242/comm", "pmd\n");
        self.link("proc/4242/fd/0", "/dev/null");
        self.link("proc/4242/fd/5", "/dev/vfio/17");
    }

    pub fn set_memlock(&self, limit: &str) {
        let limits =
            format!("Max open files 1024 4096 files\nMax locked memory {limit} {limit} bytes\n");
        self.write("proc/self/limits", &limits);
    }

    /// Sets how many free pages of 2 MiB each node has.
    pub fn set_hugepages(&self, pages: [u32; 2]) {
        let folders = [
            "devices/system/node/node0",
            "devices/system/node/node1",
            "kernel/mm",
        ];
        for (folder, pages) in folders
            .iter()
            .zip([pages[0], pages[1], pages[0] + pages[1]])
        {
            for counter in ["nr_hugepages", "free_hugepages"] {
                let path = format!("sys/{folder}/hugepages/hugepages-2048kB/{counter}");
                self.write(&path, &format!("{pages}\n"));
            }
        }
    }

    pub fn card(&self) -> Function {
        self.host.find(CARD).unwrap()
    }

    pub fn verdicts(&self, check: &str) -> Vec<Verdict> {
        let findings = self.host.survey(Some(self.card()), NEEDED).into_iter();
        let chosen = findings.filter(|finding| finding.check == check);
        chosen.map(|finding| finding.verdict).collect()
    }

    /// The one failure that the survey finds in that check.
    #[track_caller]
    pub fn failure(&self, check: &str) -> Problem {
        match &self.verdicts(check)[..] {
            [Verdict::Failure(problem)] => problem.clone(),
            others => panic!("{check}: {others:?}"),
        }
    }

    /// The one warning that the survey finds in that check.
    #[track_caller]
    pub fn warning(&self, check: &str) -> Problem {
        match &self.verdicts(check)[..] {
            [Verdict::Warning(problem)] => problem.clone(),
            others => panic!("{check}: {others:?}"),
        }
    }

    /// The failure in that check, which opening the card must meet too.
    #[track_caller]
    pub fn obstacle(&self, check: &str) -> Problem {
        let problem = self.failure(check);
        assert_eq!(self.host.open_group(&self.card()).unwrap_err(), problem);
        problem
    }
}

#[track_caller]
pub fn assert_says(problem: &Problem, parts: &[&str]) {
    let message = problem.to_string();
    for part in parts {
        assert!(message.contains(part), "{part:?} is not in: {message}");
    }
}
