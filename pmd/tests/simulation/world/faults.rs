//! What befalls a network.

use std::time::Duration;

use bnxt_rig::Net;
use bnxt_sim::wire::Faults;
use bnxt_sim::{CqeDamage, Fault, RdmaFault, Which};

use super::World;
use super::hosts::stop;

impl World {
    pub(super) fn strike(&mut self) {
        self.faults += 1;
        let host = self.any_host();
        if self.net.hosts[host].is_none() {
            return self.start(host);
        }
        let random = &mut self.random;
        let time = Duration::from_millis(1 << random.u8(..12));
        let soon = Which::Nth(random.u32(..20));
        let fault = match random.u8(..20) {
            0 => return self.retire(host, stop),
            1 => return self.retire(host, Net::kill),
            2 => {
                self.retire(host, Net::kill);
                return self.start(host);
            }
            3 | 4 => Fault::LinkFlap(time),
            5 => Fault::FirmwareReset,
            6 => Fault::FatalError,
            7 => Fault::FirmwareHang,
            8 => Fault::LateAnswer(soon, time),
            9 => Fault::FailCommand(soon),
            10..14 => {
                let qpn = self.verbs.any_qpn(host).filter(|_| random.u8(..4) > 0);
                Fault::Rdma(completion_fault(random, qpn))
            }
            _ => {
                let mut chance = || [0.0, 0.001, 0.02, 0.1][random.usize(..4)];
                Fault::Wire(Faults {
                    loss: chance(),
                    reorder: chance(),
                    dup: chance(),
                    corrupt: chance(),
                })
            }
        };
        self.note(host, format_args!("{fault:?}"));
        if !matches!(fault, Fault::Wire(_) | Fault::LinkFlap(_)) {
            self.verbs.distrust(host);
        }
        self.net[host].card.inject(fault);
    }

    pub(super) fn end_faults(&mut self) {
        for host in self.hosts() {
            self.machines[host].reads = true;
            if self.net.hosts[host].is_none() {
                self.start(host);
            }
            self.net[host].card.inject(Fault::Wire(Faults::default()));
            self.net[host].card.inject(Fault::FirmwareResume);
        }
    }
}

/// A CQE that is replaced by one of no QP would be a silent loss, which no driver can notice.
fn completion_fault(random: &mut fastrand::Rng, qpn: Option<u32>) -> RdmaFault {
    let damage = random
        .choice([CqeDamage::Index, CqeDamage::Length])
        .unwrap();
    match random.u8(..6) {
        0 => RdmaFault::CqOverrun { qpn },
        1 => RdmaFault::CorruptCqe { qpn, damage },
        2 => {
            let wild = CqeDamage::Handle(random.u64(..));
            let damage = random
                .choice([wild, CqeDamage::DestroyedQp, CqeDamage::Kind])
                .unwrap();
            RdmaFault::ExtraCqe { qpn, damage }
        }
        3 if let Some(qpn) = qpn => RdmaFault::QpError(qpn),
        _ => RdmaFault::ExtraCqe { qpn, damage },
    }
}
