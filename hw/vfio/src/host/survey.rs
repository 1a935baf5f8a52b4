//! Every check at once, for `pmd-ctl doctor`.

use std::io::ErrorKind;

use super::access::group_node;
use super::{Function, Host, VFIO_DRIVER};
use crate::{PciAddress, Problem};

/// How one check came out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// All is well; the text says what was seen.
    Good(String),
    /// A card can work, but perhaps not at its best, or not just now.
    Warning(Problem),
    /// A card cannot work until this is mended.
    Failure(Problem),
}

impl Verdict {
    pub(super) fn required(result: Result<String, Problem>) -> Self {
        result.map_or_else(Self::Failure, Self::Good)
    }

    fn advised(result: Result<String, Problem>) -> Self {
        result.map_or_else(Self::Warning, Self::Good)
    }
}

/// One check and its verdict.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// The check's name, which scripts may rely on.
    pub check: &'static str,
    /// The card that it is about, unless it is about the host.
    pub device: Option<PciAddress>,
    /// How it came out.
    pub verdict: Verdict,
}

impl Host {
    /// Checks the host, and whether this process could use a card with `memory` bytes for DMA.
    ///
    /// Without a `card` it looks at those that are bound to vfio-pci or, if none is, at all, with
    /// one virtual function standing for its siblings.
    /// It changes nothing, and disturbs no card.
    pub fn survey(&self, card: Option<Function>, memory: u64) -> Vec<Finding> {
        let of_host = |check, verdict| Finding {
            check,
            device: None,
            verdict,
        };
        let mut findings = Vec::new();
        match card.map_or_else(|| self.cards_of_interest(), |card| Ok(vec![card])) {
            Ok(cards) => {
                for card in cards {
                    let device = Some(card.address);
                    let checks = self.survey_card(&card, memory).into_iter();
                    findings.extend(checks.map(|(check, verdict)| Finding {
                        check,
                        device,
                        verdict,
                    }));
                }
            }
            Err(problem) => findings.extend([
                of_host("card", Verdict::Failure(problem)),
                of_host(
                    "hugepages",
                    Verdict::required(self.check_hugepages(None, memory)),
                ),
            ]),
        }
        findings.extend([
            of_host("memlock", Verdict::required(self.check_memlock(memory))),
            of_host("mappings", Verdict::advised(self.check_mappings())),
            of_host("isolation", Verdict::advised(self.check_isolation())),
        ]);
        findings
    }

    fn cards_of_interest(&self) -> Result<Vec<Function>, Problem> {
        let mut cards = self.cards()?;
        if cards.iter().any(Function::is_bound) {
            cards.retain(Function::is_bound);
        } else {
            cards.dedup_by_key(|card| card.physical_function.unwrap_or(card.address));
        }
        Ok(cards)
    }

    fn survey_card(&self, card: &Function, memory: u64) -> Vec<(&'static str, Verdict)> {
        if let Err(problem) = card.check_supported() {
            return vec![("card", Verdict::Failure(problem))];
        }
        let group = self.check_iommu(card);
        let bound = self.check_bound(card).map(|()| VFIO_DRIVER.to_owned());
        let mut checks = vec![
            (
                "card",
                Verdict::Good(format!("{} ({})", card.model(), card.ids)),
            ),
            (
                "iommu",
                Verdict::required(group.clone().map(|group| format!("on; group {group}"))),
            ),
            ("driver", Verdict::required(bound)),
            ("sriov", self.survey_sriov(card)),
        ];
        let mut in_use = false;
        if let Ok(group) = group {
            let conflicts = self.group_conflicts(card, group);
            if conflicts.is_empty() {
                checks.push((
                    "group",
                    Verdict::Good("no other kernel driver shares it".to_owned()),
                ));
            }
            checks.extend(
                conflicts
                    .into_iter()
                    .map(|problem| ("group", Verdict::Failure(problem))),
            );
            checks.push((
                "addresses",
                Verdict::advised(self.check_address_space(card)),
            ));
            if card.is_bound() {
                let access = self.survey_access(card, group);
                in_use = matches!(access, Verdict::Warning(_));
                checks.push(("access", access));
            }
        }
        checks.push(("atomics", Verdict::advised(self.check_atomics(card))));
        // A card that is running has its pages already.
        let needed = if in_use { 0 } else { memory };
        checks.push((
            "hugepages",
            Verdict::required(self.check_hugepages(card.numa_node, needed)),
        ));
        checks
    }

    /// A warning means that the card is in use.
    fn survey_access(&self, card: &Function, group: u32) -> Verdict {
        if let Err(problem) = self.check_has_groups(group) {
            return Verdict::Failure(problem);
        }
        // Opening the node would make a process that starts at this moment fail, so look first.
        if self.holder(group).is_some() {
            return Verdict::Warning(self.in_use(card, group));
        }
        let node = group_node(group);
        match self.open_node(&node) {
            Ok(_) => Verdict::required(
                self.open_container()
                    .map(|_| format!("this user can open {node}")),
            ),
            Err(reason) if reason.kind() == ErrorKind::ResourceBusy => {
                Verdict::Warning(self.in_use(card, group))
            }
            Err(reason) => Verdict::Failure(self.explain_group_failure(card, group, &reason)),
        }
    }

    fn check_isolation(&self) -> Result<String, Problem> {
        let cpus = |list| self.read(&format!("/sys/devices/system/cpu/{list}"));
        // An unset list reads as "(null)" on some kernels.
        let is_set = |list: &str| list.starts_with(|first: char| first.is_ascii_digit());
        let (isolated, tickless) = (cpus("isolated"), cpus("nohz_full"));
        let (cause, example) = match (is_set(&isolated), is_set(&tickless)) {
            (true, true) => {
                return Ok(format!(
                    "CPUs {isolated} are isolated, and {tickless} tickless"
                ));
            }
            (true, false) => (
                format!("CPUs {isolated} are isolated, but the timer tick still interrupts them"),
                isolated,
            ),
            (false, _) => {
                let online = cpus("online");
                let last = online.rsplit([',', '-']).next().unwrap_or_default();
                (
                    "no CPU is isolated, so other work can delay a polling core".to_owned(),
                    last.to_owned(),
                )
            }
        };
        Err(Problem::new(
            cause,
            format!(
                "For the lowest latency, boot with the polling cores set aside, as in \
                 `isolcpus={example} nohz_full={example}`"
            ),
        ))
    }
}
