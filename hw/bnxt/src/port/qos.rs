//! RoCE's priority, its queue, its DSCP and its flow control.
//!
//! These are settings of the port. As under Linux, they outlive the driver.

use std::iter::once;

use bnxt_dma::{DmaBuf, PAGE_SIZE};
use bnxt_hsi::hwrm::{
    AppPriority, Bandwidth, CosQueue, DscpMapping, FwGetStructuredDataRequest,
    FwSetStructuredDataRequest, QueueBandwidth, QueueCos2bwCfgRequest, QueueDscp2priCfgRequest,
    QueueDscpQcapsRequest, QueuePfcenableCfgRequest, QueuePri2cosCfgRequest, QueueQportcfgRequest,
    QueueQportcfgResponse, StructureHeader,
};
use zerocopy::IntoBytes;

use crate::firmware::Firmware;
use crate::{Config, Error};

const ROCE_UDP_PORT: u16 = 4791;
const PRIORITIES: usize = 8;
const DSCP_BITS: u8 = 6;
/// Each of the two queues is promised this percentage of the link, and may borrow the rest.
const SHARE: u8 = 50;
const HUNDREDTHS: u32 = 100;

/// A class-of-service queue.
#[derive(Clone, Copy)]
struct Queue {
    id: u8,
    /// Its place in firmware's list, not counting the queue of congestion notifications.
    place: usize,
    is_lossless: bool,
    is_for_roce: bool,
}

/// The port's class-of-service queues.
pub(crate) struct Queues {
    count: usize,
    ethernet: Queue,
    /// The queue that RoCE can be given, if the port has a second one.
    roce: Option<Queue>,
}

impl Queues {
    pub(crate) fn query(firmware: &mut Firmware, config: &Config) -> Result<Self, Error> {
        let reply = firmware.call(QueueQportcfgRequest::default())?;
        Self::choose(&reply, config.pfc)
            .ok_or_else(|| firmware.implausible("the port has no queue to send from"))
    }

    fn choose(reply: &QueueQportcfgResponse, pfc: bool) -> Option<Self> {
        let has = |flag: u8| reply.queue_cfg_info & flag != 0;
        let is_typed = has(QueueQportcfgResponse::QUEUE_CFG_INFO_USE_PROFILE_TYPE);
        let count = reply.queues.len().min(reply.max_configurable_queues.into());
        let types = once(reply.queue_id0_service_profile_type).chain(reply.service_profile_types);
        let listed = reply.queues[..count].iter().zip(types);
        let mut places = 0..;
        let usable: Vec<Queue> = listed
            .filter_map(|(queue, kind)| {
                let is_lossless = queue.service_profile == CosQueue::LOSSLESS_ROCE;
                let (is_for_roce, is_for_cnps) = match is_typed {
                    true => (
                        kind & CosQueue::TYPE_ROCE != 0,
                        kind & CosQueue::TYPE_CNP != 0,
                    ),
                    false => (
                        is_lossless,
                        queue.service_profile == CosQueue::LOSSY_ROCE_CNP,
                    ),
                };
                if is_for_cnps && !is_for_roce {
                    return None;
                }
                Some(Queue {
                    id: queue.id,
                    place: places.next()?,
                    is_lossless,
                    is_for_roce,
                })
            })
            .collect();
        // RoCE is the second traffic class, unless firmware's types or PFC call for another queue.
        let suits =
            |queue: &&Queue| (queue.is_for_roce || !is_typed) && (queue.is_lossless || !pfc);
        let second = usable.get(1);
        let roce = second
            .filter(suits)
            .or_else(|| usable.iter().find(suits))
            .or(second);
        let other = usable
            .iter()
            .find(|queue| roce.is_some_and(|roce| roce.place != queue.place));
        let is_symmetric = !has(QueueQportcfgResponse::QUEUE_CFG_INFO_ASYM_CFG);
        Some(Self {
            count,
            ethernet: *other.or(usable.first())?,
            roce: roce.copied().filter(|_| other.is_some() && is_symmetric),
        })
    }

    pub(crate) fn count(&self) -> usize {
        self.count
    }

    /// The id of the queue that Ethernet frames are sent from.
    pub(crate) fn ethernet_queue(&self) -> u8 {
        self.ethernet.id
    }

    /// Gives RoCE `priority`, and whatever else `config` asks for with it.
    pub(crate) fn configure(
        &self,
        firmware: &mut Firmware,
        config: &Config,
        priority: u8,
    ) -> Result<(), Error> {
        const REMEDY: &str = "Enable more queues in the card's firmware settings, or do without";
        let Some(roce) = self.roce else {
            return Err(
                firmware.unsupported("the port has no second queue to give a priority", REMEDY)
            );
        };
        if config.pfc && !roce.is_lossless {
            return Err(firmware.unsupported("the port has no lossless queue for PFC", REMEDY));
        }
        self.share_link(firmware, roce)?;
        let mut cos_queue_ids = [self.ethernet_queue(); PRIORITIES];
        cos_queue_ids[usize::from(priority)] = roce.id;
        firmware.call(QueuePri2cosCfgRequest {
            flags: (QueuePri2cosCfgRequest::FLAGS_PATH_BIDIR | QueuePri2cosCfgRequest::FLAGS_IVLAN)
                .into(),
            enables: u32::from(u8::MAX).into(),
            cos_queue_ids,
            ..Default::default()
        })?;
        if config.pfc {
            firmware.call(QueuePfcenableCfgRequest {
                flags: (1 << priority).into(),
                ..Default::default()
            })?;
        }
        let buffer = firmware
            .dma
            .alloc(PAGE_SIZE, "the port's priority tables")?;
        set_app_priority(firmware, &buffer, priority)?;
        if let Some(dscp) = config.dscp {
            map_dscp(firmware, &buffer, dscp, priority)?;
        }
        buffer.release();
        Ok(())
    }

    fn share_link(&self, firmware: &mut Firmware, roce: Queue) -> Result<(), Error> {
        let bandwidth = Bandwidth {
            min_bw: ((u32::from(SHARE) * HUNDREDTHS) | Bandwidth::UNIT_PERCENT_1_100).into(),
            tsa_assign: Bandwidth::TSA_ETS,
            bw_weight: SHARE,
            ..Default::default()
        };
        let mut request = QueueCos2bwCfgRequest::default();
        for Queue {
            id: queue_id,
            place,
            ..
        } in [self.ethernet, roce]
        {
            request.enables |= 1 << place;
            match place.checked_sub(1) {
                None => (request.queue_id0, request.queue0) = (queue_id, bandwidth),
                Some(other) => {
                    request.others[other] = QueueBandwidth {
                        queue_id,
                        bandwidth,
                    }
                }
            }
        }
        firmware.call(request).map(drop)
    }
}

/// Puts RoCE's UDP port in the table of applications, in place of any earlier entry for it.
fn set_app_priority(firmware: &mut Firmware, buffer: &DmaBuf, priority: u8) -> Result<(), Error> {
    firmware.call(FwGetStructuredDataRequest {
        dest_data_addr: buffer.iova().into(),
        structure_id: StructureHeader::DCBX_APP.into(),
        subtype: StructureHeader::HOST_OPERATIONAL.into(),
        ..Default::default()
    })?;
    let mut header: StructureHeader = buffer.read(0);
    if header.struct_id != StructureHeader::DCBX_APP {
        return Err(
            firmware.implausible("firmware did not give its table of application priorities")
        );
    }
    let roce = AppPriority {
        protocol_id: ROCE_UDP_PORT.to_be_bytes(),
        protocol_selector: AppPriority::UDP_PORT,
        priority,
        valid: 1,
        ..Default::default()
    };
    let mut table: Vec<AppPriority> = (0..usize::from(header.count).min(u8::MAX as usize - 1))
        .map(|index| buffer.read(size_of::<StructureHeader>() + index * size_of::<AppPriority>()))
        .collect();
    table.retain(|app| {
        (app.protocol_id, app.protocol_selector) != (roce.protocol_id, roce.protocol_selector)
    });
    table.push(roce);

    header.count = table.len() as u8;
    header.len = (table.as_bytes().len() as u16).into();
    header.subtype = StructureHeader::HOST_OPERATIONAL.into();
    let data = [header.as_bytes(), table.as_bytes()].concat();
    buffer.copy_in(0, &data);
    let request = FwSetStructuredDataRequest {
        src_data_addr: buffer.iova().into(),
        data_len: (data.len() as u16).into(),
        hdr_cnt: 1,
        ..Default::default()
    };
    firmware.call(request).map(drop)
}

fn map_dscp(firmware: &mut Firmware, buffer: &DmaBuf, dscp: u8, priority: u8) -> Result<(), Error> {
    if firmware
        .call(QueueDscpQcapsRequest::default())?
        .num_dscp_bits
        < DSCP_BITS
    {
        return Err(firmware.unsupported(
            "the port cannot map a DSCP to a priority",
            "Give the priority or the DSCP, but not both",
        ));
    }
    buffer.write(
        0,
        &DscpMapping {
            dscp,
            mask: DscpMapping::EXACT_MASK,
            priority,
        },
    );
    let request = QueueDscp2priCfgRequest {
        src_data_addr: buffer.iova().into(),
        entry_cnt: 1.into(),
        ..Default::default()
    };
    firmware.call(request).map(drop)
}
