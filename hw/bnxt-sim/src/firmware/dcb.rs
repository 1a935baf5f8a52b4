//! Priorities and flow control. They are checked and remembered; the wire has only one class.

use std::collections::BTreeMap;

use bnxt_hsi::hwrm::*;
use zerocopy::{FromZeros, IntoBytes};

use super::link::check_port;
use super::{Outcome, Refusal, Session, done, named, require};
use crate::host::Priorities;

const PRIORITIES: usize = 8;
const DSCP_BITS: u8 = 6;
const DSCP_VALUES: u16 = 1 << DSCP_BITS;
/// As many as Linux's buffer has room for.
const MAX_APPLICATIONS: usize = 8;
const QUEUES: [CosQueue; 4] = [
    CosQueue {
        id: 4,
        service_profile: CosQueue::LOSSY,
    },
    CosQueue {
        id: 2,
        service_profile: CosQueue::LOSSLESS_ROCE,
    },
    CosQueue {
        id: 1,
        service_profile: CosQueue::LOSSY_ROCE_CNP,
    },
    CosQueue {
        id: 5,
        service_profile: CosQueue::LOSSY,
    },
];

/// The same queues where firmware gives their types, as indices into [`QUEUES`].
const TYPED_QUEUES: [(usize, u8); 4] = [
    (0, CosQueue::TYPE_NIC),
    (2, CosQueue::TYPE_CNP),
    (3, CosQueue::TYPE_NIC),
    (1, CosQueue::TYPE_ROCE),
];
const NO_QUEUE: CosQueue = CosQueue {
    id: CosQueue::UNKNOWN,
    service_profile: CosQueue::UNKNOWN,
};

#[derive(Clone, Default)]
pub(crate) struct Dcb {
    /// An index into [`QUEUES`] for each priority.
    queue_of: [usize; PRIORITIES],
    /// A bit for each priority.
    flow_control: u8,
    bandwidths: [Bandwidth; QUEUES.len()],
    priority_of_dscp: BTreeMap<u8, u8>,
    applications: Vec<AppPriority>,
}

impl Dcb {
    /// An address handle names no priority, so it gets that of its DSCP, or else that of RoCE.
    fn priorities(&self) -> Priorities {
        let roce = self.applications.iter().find(|application| {
            application.protocol_selector == AppPriority::UDP_PORT
                && application.protocol_id == bnxt_roce::UDP_PORT.to_be_bytes()
        });
        let otherwise = roce.map_or(0, |application| application.priority);
        std::array::from_fn(|dscp| {
            *self
                .priority_of_dscp
                .get(&(dscp as u8))
                .unwrap_or(&otherwise)
        })
    }
}

pub(super) fn queue_index(id: impl Into<u16>) -> Outcome<usize> {
    let id = id.into();
    let index = QUEUES.iter().position(|queue| u16::from(queue.id) == id);
    named(index, "class-of-service queue", id)
}

fn check_priority(priority: u8) -> Outcome<()> {
    require!(
        usize::from(priority) < PRIORITIES,
        Command,
        "there is no priority {priority}"
    );
    Ok(())
}

fn bits_of(mask: u32) -> impl Iterator<Item = usize> {
    (0..PRIORITIES).filter(move |bit| mask >> bit & 1 == 1)
}

impl Session<'_> {
    pub(super) fn queues(
        &mut self,
        request: &QueueQportcfgRequest,
    ) -> Outcome<QueueQportcfgResponse> {
        check_port(request.port_id)?;
        let mut reply = QueueQportcfgResponse {
            max_configurable_queues: QUEUES.len() as u8,
            max_configurable_lossless_queues: 1,
            queue_pfcenable_cfg_allowed: u8::MAX,
            queue_pri2cos_cfg_allowed: u8::MAX,
            queue_cos2bw_cfg_allowed: u8::MAX,
            queues: [NO_QUEUE; _],
            ..QueueQportcfgResponse::default()
        };
        reply.queues[..QUEUES.len()].copy_from_slice(&QUEUES);
        if self.firmware.has_typed_queues {
            reply.queue_cfg_info = QueueQportcfgResponse::QUEUE_CFG_INFO_USE_PROFILE_TYPE;
            for (queue, (index, kind)) in reply.queues.iter_mut().zip(TYPED_QUEUES) {
                *queue = QUEUES[index];
                if kind == CosQueue::TYPE_CNP {
                    queue.service_profile = CosQueue::LOSSY;
                }
            }
            let [first, others @ ..] = TYPED_QUEUES.map(|(_, kind)| kind);
            reply.queue_id0_service_profile_type = first;
            reply.service_profile_types[..others.len()].copy_from_slice(&others);
        }
        Ok(reply)
    }

    pub(super) fn priority_queues(
        &mut self,
        request: &QueuePri2cosQcfgRequest,
    ) -> Outcome<QueuePri2cosQcfgResponse> {
        check_port(request.port_id)?;
        let cos_queue_ids = self.firmware.dcb.queue_of.map(|index| QUEUES[index].id);
        Ok(QueuePri2cosQcfgResponse {
            cos_queue_ids,
            ..Default::default()
        })
    }

    pub(super) fn set_priority_queues(&mut self, request: &QueuePri2cosCfgRequest) -> Outcome {
        check_port(request.port_id)?;
        for priority in bits_of(request.enables.get()) {
            self.firmware.dcb.queue_of[priority] = queue_index(request.cos_queue_ids[priority])?;
        }
        done()
    }

    pub(super) fn flow_control(
        &mut self,
        request: &QueuePfcenableQcfgRequest,
    ) -> Outcome<QueuePfcenableQcfgResponse> {
        check_port(request.port_id)?;
        let flags = u32::from(self.firmware.dcb.flow_control).into();
        Ok(QueuePfcenableQcfgResponse {
            flags,
            ..Default::default()
        })
    }

    pub(super) fn set_flow_control(&mut self, request: &QueuePfcenableCfgRequest) -> Outcome {
        check_port(request.port_id)?;
        let dcb = &mut self.firmware.dcb;
        for priority in bits_of(request.flags.get()) {
            let is_lossless =
                QUEUES[dcb.queue_of[priority]].service_profile == CosQueue::LOSSLESS_ROCE;
            require!(
                is_lossless,
                Order,
                "priority {priority} is not on a lossless queue"
            );
        }
        dcb.flow_control = request.flags.get() as u8;
        done()
    }

    pub(super) fn bandwidths(
        &mut self,
        request: &QueueCos2bwQcfgRequest,
    ) -> Outcome<QueueCos2bwQcfgResponse> {
        check_port(request.port_id)?;
        let bandwidths = self.firmware.dcb.bandwidths;
        let mut reply = QueueCos2bwQcfgResponse {
            queue_id0: QUEUES[0].id,
            queue0: bandwidths[0],
            ..QueueCos2bwQcfgResponse::default()
        };
        for (index, other) in (1..QUEUES.len()).zip(&mut reply.others) {
            *other = QueueBandwidth {
                queue_id: QUEUES[index].id,
                bandwidth: bandwidths[index],
            };
        }
        Ok(reply)
    }

    pub(super) fn set_bandwidths(&mut self, request: &QueueCos2bwCfgRequest) -> Outcome {
        check_port(request.port_id)?;
        let first = QueueBandwidth {
            queue_id: request.queue_id0,
            bandwidth: request.queue0,
        };
        for place in bits_of(request.enables.get()) {
            let entry = place
                .checked_sub(1)
                .map_or(first, |index| request.others[index]);
            self.firmware.dcb.bandwidths[queue_index(entry.queue_id)?] = entry.bandwidth;
        }
        done()
    }

    pub(super) fn dscp_capabilities(
        &mut self,
        request: &QueueDscpQcapsRequest,
    ) -> Outcome<QueueDscpQcapsResponse> {
        check_port(request.port_id)?;
        Ok(QueueDscpQcapsResponse {
            num_dscp_bits: DSCP_BITS,
            max_entries: DSCP_VALUES.into(),
            ..QueueDscpQcapsResponse::default()
        })
    }

    pub(super) fn dscp_mappings(
        &mut self,
        request: &QueueDscp2priQcfgRequest,
    ) -> Outcome<QueueDscp2priQcfgResponse> {
        check_port(request.port_id)?;
        let mask = DscpMapping::EXACT_MASK;
        let mappings: Vec<_> = (self.firmware.dcb.priority_of_dscp.iter())
            .map(|(&dscp, &priority)| DscpMapping {
                dscp,
                mask,
                priority,
            })
            .collect();
        if mappings.as_bytes().len() > request.dest_data_buffer_size.into() {
            return Err(Refusal::plain(status::NO_BUFFER));
        }
        self.host.memory.write(
            request.dest_data_addr.get(),
            mappings.as_bytes(),
            "DSCP mappings",
        )?;
        let entry_cnt = (mappings.len() as u16).into();
        Ok(QueueDscp2priQcfgResponse {
            entry_cnt,
            ..Default::default()
        })
    }

    pub(super) fn set_dscp_mappings(&mut self, request: &QueueDscp2priCfgRequest) -> Outcome {
        check_port(request.port_id)?;
        let count = request.entry_cnt.get();
        require!(count <= DSCP_VALUES, Command, "has {count} entries");
        let mut mappings = vec![DscpMapping::new_zeroed(); count.into()];
        let address = request.src_data_addr.get();
        self.host
            .memory
            .read(address, mappings.as_mut_bytes(), "DSCP mappings")?;
        self.firmware.payload = Some(mappings.as_bytes().to_vec());
        for DscpMapping {
            dscp,
            mask,
            priority,
        } in mappings
        {
            require!(
                u16::from(dscp) < DSCP_VALUES,
                Command,
                "there is no DSCP {dscp}"
            );
            check_priority(priority)?;
            let table = &mut self.firmware.dcb.priority_of_dscp;
            if mask == 0 {
                table.remove(&dscp);
            } else {
                table.insert(dscp, priority);
            }
        }
        self.host.priorities = self.firmware.dcb.priorities();
        done()
    }

    pub(super) fn applications(
        &mut self,
        request: &FwGetStructuredDataRequest,
    ) -> Outcome<FwGetStructuredDataResponse> {
        if request.structure_id != StructureHeader::DCBX_APP {
            return Err(Refusal::plain(status::UNSUPPORTED_OPTION));
        }
        let applications = &self.firmware.dcb.applications;
        let header = StructureHeader {
            struct_id: request.structure_id,
            len: (applications.as_bytes().len() as u16).into(),
            count: applications.len() as u8,
            subtype: request.subtype,
            ..StructureHeader::default()
        };
        let table = [header.as_bytes(), applications.as_bytes()].concat();
        self.host.memory.write(
            request.dest_data_addr.get(),
            &table,
            "the application table",
        )?;
        Ok(FwGetStructuredDataResponse {
            hdr_cnt: 1,
            ..Default::default()
        })
    }

    pub(super) fn set_applications(&mut self, request: &FwSetStructuredDataRequest) -> Outcome {
        const WHAT: &str = "the application table";
        let address = request.src_data_addr.get();
        let header: StructureHeader = self.host.memory.read_obj(address, WHAT)?;
        if header.struct_id != StructureHeader::DCBX_APP || request.hdr_cnt != 1 {
            return Err(Refusal::plain(status::UNSUPPORTED_OPTION));
        }
        if usize::from(header.count) > MAX_APPLICATIONS {
            return Err(Refusal::plain(status::RESOURCE_ALLOC_ERROR));
        }
        let mut applications = vec![AppPriority::default(); header.count.into()];
        let (start, length) = (size_of_val(&header), applications.as_bytes().len());
        require!(
            usize::from(header.len) == length && usize::from(request.data_len) == start + length,
            Command,
            "the lengths do not fit {} entries",
            header.count
        );
        self.host
            .memory
            .read(address + start as u64, applications.as_mut_bytes(), WHAT)?;
        applications
            .iter()
            .try_for_each(|application| check_priority(application.priority))?;
        self.firmware.payload = Some([header.as_bytes(), applications.as_bytes()].concat());
        self.firmware.dcb.applications = applications;
        self.host.priorities = self.firmware.dcb.priorities();
        done()
    }
}
