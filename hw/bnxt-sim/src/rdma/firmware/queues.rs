//! Commands about completion queues and shared receive queues.

use bnxt_hsi::rcfw::{
    CreateCq, CreateSrq, DestroyCq, DestroyCqReply, DestroySrq, Paging, QuerySrq, ResizeCq,
    SrqAttributes, status,
};
use bnxt_hsi::wqe::{SLOT_SIZE, STATIC_SLOTS};
use bnxt_hsi::{cqe, doorbell};
use zerocopy::transmute;

use super::function::limits;
use super::{Outcome, Refusal, answer, done, require};
use crate::host::{Host, PageList, PageListKind};
use crate::profile;
use crate::rdma::Engine;
use crate::rdma::cq::{Cq, Notifier};
use crate::rdma::receive_queue::{ReceiveQueue, Srq};

/// A ring keeps one entry free.
pub(super) const FEWEST_ENTRIES: u32 = 2;

impl Engine {
    pub(super) fn create_cq(&mut self, host: &mut Host, command: &CreateCq) -> Outcome {
        let (size, dpi) = (command.cq_size.get(), checked_dpi(host, command.dpi.get())?);
        let notifier = notifier(host, command.fco_nq_id.get(), command.handle.get())?;
        let pages = cq_pages(host, command.pbl.get(), command.pg_size_lvl.get(), size)?;
        if self.shared.cqs.table.count() >= limits(host)?.cqs as usize {
            return Err(Refusal::FULL);
        }
        let detects_overrun =
            command.header.flags.get() & CreateCq::FLAG_NO_OVERFLOW_DETECTION == 0;
        done(
            self.shared
                .cqs
                .table
                .insert(Cq::new(pages, size, dpi, notifier, detects_overrun)),
        )
    }

    pub(super) fn resize_cq(&mut self, host: &mut Host, command: &ResizeCq) -> Outcome {
        let (id, field) = (command.cq_id.get(), command.size_pg_size_lvl.get());
        let cq = self
            .shared
            .cqs
            .table
            .get_mut(id)
            .ok_or_else(|| Refusal::unknown("CQ", id))?;
        require!(
            command.fco == 0,
            "a first entry that is not at the start of its page is not modelled"
        );
        let (size, paging) = (field >> ResizeCq::SIZE_AT, field % (1 << ResizeCq::SIZE_AT));
        let pages = cq_pages(host, command.pbl.get(), paging, size)?;
        if !cq.resize(host, pages, size) {
            return Err(Refusal::blameless(status::INVALID_COMMAND));
        }
        done(id)
    }

    pub(super) fn destroy_cq(&mut self, command: &DestroyCq) -> Outcome {
        let id = command.cq_id.get();
        if let Some(qp) = self.qps.iter_mut().find(|qp| qp.uses_cq(id)) {
            return Err(Refusal::in_use(format!(
                "QP {} still uses CQ {id}",
                qp.identity.number
            )));
        }
        let cq = self
            .shared
            .cqs
            .table
            .remove(id)
            .ok_or_else(|| Refusal::unknown("CQ", id))?;
        let total_nq_events = cq.notifier.sent.into();
        Ok(transmute!(DestroyCqReply {
            xid: id.into(),
            total_nq_events,
            ..DestroyCqReply::default()
        }))
    }

    pub(super) fn create_srq(&mut self, host: &mut Host, command: &CreateSrq) -> Outcome {
        let (size, dpi) = (
            u32::from(command.srq_size.get()),
            checked_dpi(host, command.dpi.get())?,
        );
        require!(
            (FEWEST_ENTRIES..=profile::MAX_QUEUE_ENTRIES.into()).contains(&size),
            "it asks for {size} entries"
        );
        require!(
            command.srq_fwo == 0,
            "a first entry that is not at the start of its page is not modelled"
        );
        let notifier = notifier(host, command.nq_id.get().into(), command.handle.get())?;
        let paging = Paging::from_queue_field(command.pg_size_lvl.get().into());
        let bytes = u64::from(size) * (STATIC_SLOTS * SLOT_SIZE) as u64;
        let queue = ReceiveQueue::new(
            ring_pages(host, command.pbl.get(), paging, bytes, "an SRQ")?,
            size,
            STATIC_SLOTS as u32,
        );
        if self.shared.srqs.count() >= limits(host)?.srqs as usize {
            return Err(Refusal::FULL);
        }
        done(self.shared.srqs.insert(Srq {
            queue,
            pd: command.pd_id.get(),
            dpi,
            notifier,
            limit: 0,
        }))
    }

    pub(super) fn query_srq(&mut self, host: &mut Host, command: QuerySrq) -> Outcome {
        let srq = self
            .shared
            .srqs
            .get(command.srq_id.get())
            .ok_or_else(|| Refusal::unknown("SRQ", command.srq_id))?;
        let srq_limit = (srq.limit as u16).into();
        answer(
            host,
            command,
            SrqAttributes {
                xid: command.srq_id,
                srq_limit,
                ..SrqAttributes::default()
            },
        )
    }

    pub(super) fn destroy_srq(&mut self, command: &DestroySrq) -> Outcome {
        let id = command.srq_id.get();
        if let Some(qp) = self.qps.iter_mut().find(|qp| qp.receiver.srq() == Some(id)) {
            return Err(Refusal::in_use(format!(
                "QP {} still uses SRQ {id}",
                qp.identity.number
            )));
        }
        self.shared
            .srqs
            .remove(id)
            .ok_or_else(|| Refusal::unknown("SRQ", id))?;
        done(id)
    }
}

pub(super) fn checked_dpi(host: &Host, dpi: u32) -> Result<u32, Refusal> {
    let pages = (profile::DOORBELL_BAR_SIZE - host.role.first_doorbell_page(host.chip))
        / doorbell::PAGE_SIZE;
    require!(
        (dpi as usize) < pages,
        "doorbell page {dpi} is not among the {pages} in the BAR"
    );
    Ok(dpi)
}

pub(super) fn ring_pages(
    host: &mut Host,
    base: u64,
    paging: Option<Paging>,
    bytes: u64,
    what: &'static str,
) -> Result<PageList, Refusal> {
    let paging =
        paging.ok_or_else(|| Refusal::invalid(format!("{what} has an unknown page size")))?;
    Ok(host.memory.page_list(
        base,
        paging.level,
        paging.page_shift as u8,
        bytes,
        PageListKind::Ring,
        what,
    )?)
}

fn cq_pages(host: &mut Host, base: u64, paging: u32, size: u32) -> Result<PageList, Refusal> {
    require!(
        (FEWEST_ENTRIES..=profile::MAX_CQ_ENTRIES + 1).contains(&size),
        "it asks for {size} entries"
    );
    let bytes = u64::from(size) * cqe::SIZE as u64;
    ring_pages(host, base, Paging::from_queue_field(paging), bytes, "a CQ")
}

fn notifier(host: &Host, nq: u32, handle: u64) -> Result<Notifier, Refusal> {
    let known = u16::try_from(nq).ok().filter(|nq| host.is_nq(*nq));
    Ok(Notifier::new(
        known.ok_or_else(|| Refusal::unknown("notification queue", nq))?,
        handle,
    ))
}
