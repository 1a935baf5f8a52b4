//! RoCE's priority, its queue, its DSCP and its flow control.
//!
//! These are settings of the port. As under Linux, they outlive the driver.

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

/// The port's class-of-service queues, without the one for congestion notifications.
pub(crate) struct Queues {
    usable: Vec<CosQueue>,
    /// With that one.
    count: usize,
    configurable: bool,
    /// Indexes into `usable`.
    ethernet: usize,
    roce: usize,
}

impl Queues {
    pub(crate) fn query(firmware: &mut Firmware, config: &Config) -> Result<Self, Error> {
        let reply = firmware.call(QueueQportcfgRequest::default())?;
        let all = reply
            .queues
            .iter()
            .take(reply.max_configurable_queues.into());
        let usable: Vec<_> = all
            .clone()
            .filter(|queue| queue.service_profile != CosQueue::LOSSY_ROCE_CNP)
            .copied()
            .collect();
        if usable.is_empty() {
            return Err(firmware.implausible("the port has no queue to send from"));
        }
        // RoCE is the second traffic class, which moves to a lossless queue if it needs one.
        let is_lossless = |queue: &CosQueue| queue.service_profile == CosQueue::LOSSLESS_ROCE;
        let roce = match usable.iter().position(is_lossless) {
            Some(lossless) if config.pfc && !usable.get(1).is_some_and(is_lossless) => lossless,
            _ => 1,
        };
        Ok(Self {
            configurable: usable.len() > 1
                && reply.queue_cfg_info & QueueQportcfgResponse::QUEUE_CFG_INFO_ASYM_CFG == 0,
            count: all.count(),
            ethernet: usize::from(roce == 0 && usable.len() > 1),
            roce,
            usable,
        })
    }

    pub(crate) fn count(&self) -> usize {
        self.count
    }

    /// The id of the queue that Ethernet frames are sent from.
    pub(crate) fn ethernet_queue(&self) -> u8 {
        self.usable[self.ethernet].id
    }

    /// Gives RoCE `priority`, and whatever else `config` asks for with it.
    pub(crate) fn configure(
        &self,
        firmware: &mut Firmware,
        config: &Config,
        priority: u8,
    ) -> Result<(), Error> {
        const REMEDY: &str = "Enable more queues in the card's firmware settings, or do without";
        if !self.configurable {
            return Err(
                firmware.unsupported("the port has no second queue to give a priority", REMEDY)
            );
        }
        if config.pfc && self.usable[self.roce].service_profile != CosQueue::LOSSLESS_ROCE {
            return Err(firmware.unsupported("the port has no lossless queue for PFC", REMEDY));
        }
        self.share_link(firmware)?;
        let mut cos_queue_ids = [self.ethernet_queue(); PRIORITIES];
        cos_queue_ids[usize::from(priority)] = self.usable[self.roce].id;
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

    fn share_link(&self, firmware: &mut Firmware) -> Result<(), Error> {
        let bandwidth = Bandwidth {
            min_bw: ((u32::from(SHARE) * HUNDREDTHS) | Bandwidth::UNIT_PERCENT_1_100).into(),
            tsa_assign: Bandwidth::TSA_ETS,
            bw_weight: SHARE,
            ..Default::default()
        };
        let mut request = QueueCos2bwCfgRequest::default();
        for index in [self.ethernet, self.roce] {
            let queue_id = self.usable[index].id;
            request.enables |= 1 << index;
            match index.checked_sub(1) {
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
