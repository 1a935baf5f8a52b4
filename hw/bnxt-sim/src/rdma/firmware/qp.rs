//! Commands that create, describe and destroy queue pairs.

use bnxt_hsi::rcfw::{CreateQp, DestroyQp, Paging, QpAttributes, QueryQp, qp_flags, qp_kind};
use bnxt_hsi::regs::Chip;
use bnxt_hsi::wqe::{
    HEADER_SLOTS, SLOT_SIZE, STATIC_MAX_SGES, VARIABLE_MAX_SGES, VARIABLE_SLOT_ALIGN,
};

use super::function::{check_extended_stats, limits};
use super::queues::{FEWEST_ENTRIES, checked_dpi, ring_pages};
use super::{Outcome, Refusal, answer, done, require};
use crate::host::Host;
use crate::profile;
use crate::rdma::qp::{GSI_QPN, Identity, Qp, Service};
use crate::rdma::receive_queue::{ReceiveQueue, Receiver, Source};
use crate::rdma::schedule::Booking;
use crate::rdma::send_queue::{Geometry, SearchTable, SendQueue};
use crate::rdma::{Engine, has_msn_table};

/// A doorbell's index has 16 bits.
const MAX_RING_SIZE: u32 = 1 << 16;
/// What Linux's table holds where there is no GID.
const NO_GID: u16 = 0xffff;

impl Engine {
    pub(super) fn create_qp(&mut self, host: &mut Host, command: &CreateQp) -> Outcome {
        if ![qp_kind::RC, qp_kind::UD, qp_kind::GSI].contains(&command.kind) {
            return Err(Refusal::NOT_IMPLEMENTED);
        }
        let has = |flag| command.qp_flags.get() & flag != 0;
        if has(qp_flags::EXT_STATS) {
            check_extended_stats(host)?;
        }
        let identity = Identity {
            number: GSI_QPN,
            handle: command.handle.get(),
            is_rc: command.kind == qp_kind::RC,
            pd: command.pd_id.get(),
            dpi: checked_dpi(host, command.dpi.get())?,
            has_reserved_lkey: has(qp_flags::RESERVED_LKEY_ENABLE),
            is_exposed: host.is_served || !has(qp_flags::RESERVED_LKEY_ENABLE),
            orrq: command.orrq_addr.get(),
            irrq: command.irrq_addr.get(),
        };
        for id in [command.send_cq_id, command.recv_cq_id] {
            if self
                .shared
                .cqs
                .table
                .get(id.get())
                .ok_or_else(|| Refusal::unknown("CQ", id))?
                .has_failed
            {
                return Err(Refusal::blameless(bnxt_hsi::rcfw::status::FAIL));
            }
        }
        let geometry = send_geometry(host.chip, command)?;
        let paging = Paging::from_qp_field(command.sq_pg_size_lvl);
        let pages = ring_pages(
            host,
            command.sq_pbl.get(),
            paging,
            geometry.bytes(),
            "a send queue",
        )?;
        let source = if has(qp_flags::SRQ_USED) {
            let id = command.srq_id.get();
            Source::Shared {
                id,
                pd: self
                    .shared
                    .srqs
                    .get(id)
                    .ok_or_else(|| Refusal::unknown("SRQ", id))?
                    .pd,
            }
        } else {
            Source::Own(receive_queue(host, command, geometry.is_variable)?)
        };
        let qp = Qp {
            identity,
            attributes: QpAttributes {
                sq_size: command.sq_size,
                rq_size: command.rq_size,
                sq_sge: command.sq_fwo_sge,
                rq_sge: command.rq_fwo_sge,
                src_mac: host.mac,
                ..QpAttributes::default()
            },
            service: Service::Closed,
            sq: SendQueue::new(
                pages,
                geometry,
                command.send_cq_id.get(),
                has(qp_flags::FORCE_COMPLETION),
            ),
            receiver: Receiver::new(source, command.recv_cq_id.get()),
            booking: Booking::default(),
        };
        done(self.insert_qp(host, qp, command.kind)?)
    }

    fn insert_qp(&mut self, host: &Host, qp: Qp, kind: u8) -> Result<u32, Refusal> {
        let count = self.qps.others.count();
        self.schedule.reserve(count + 2);
        if kind == qp_kind::GSI {
            require!(self.qps.gsi.is_none(), "QP1 exists already");
            self.qps.gsi = Some(qp);
            return Ok(GSI_QPN);
        }
        if count >= limits(host)?.qps as usize {
            return Err(Refusal::FULL);
        }
        let number = self.qps.others.insert(qp).into();
        if let Some(qp) = self.qps.get_mut(number) {
            qp.identity.number = number;
        }
        Ok(number)
    }

    pub(super) fn query_qp(&mut self, host: &mut Host, command: QueryQp) -> Outcome {
        let qp = self
            .qps
            .get_mut(command.qp_id.get())
            .ok_or_else(|| Refusal::unknown("QP", command.qp_id))?;
        let mut attributes = QpAttributes {
            xid: command.qp_id,
            ..qp.attributes
        };
        match &qp.service {
            Service::Connected(connection) => {
                attributes.rq_psn = connection.responder.expected_psn().get().into();
                if let Some(requester) = &connection.requester {
                    attributes.sq_psn = requester.next_psn().get().into();
                }
            }
            Service::Datagram { endpoint, .. } => attributes.sq_psn = endpoint.psn.get().into(),
            Service::Closed => {}
        }
        // Linux warns about an index that is not in its table, even for a QP that has none yet.
        if self
            .shared
            .gids
            .get(attributes.sgid_index.get().into())
            .is_none()
        {
            let mut indices = (profile::FIRST_GID_INDEX..).take(profile::MAX_GIDS as usize);
            let first = indices.find(|index| self.shared.gids.get((*index).into()).is_some());
            attributes.sgid_index = first.unwrap_or(NO_GID).into();
        }
        answer(host, command, attributes)
    }

    pub(super) fn destroy_qp(&mut self, command: &DestroyQp) -> Outcome {
        let qp = self
            .qps
            .remove(command.qp_id.get())
            .ok_or_else(|| Refusal::unknown("QP", command.qp_id))?;
        self.shared.cqs.planned.last_destroyed_handle = qp.identity.handle;
        done(command.qp_id)
    }
}

fn send_geometry(chip: Chip, command: &CreateQp) -> Result<Geometry, Refusal> {
    let (size, is_variable) = (
        command.sq_size.get(),
        command.qp_flags.get() & qp_flags::VARIABLE_WQE != 0,
    );
    require!(
        !is_variable || chip == Chip::P7,
        "this chip has no variable-size work requests"
    );
    require!(
        (FEWEST_ENTRIES..MAX_RING_SIZE).contains(&size),
        "the send queue's size is {size}"
    );
    require!(
        !is_variable || (size as usize).is_multiple_of(VARIABLE_SLOT_ALIGN),
        "{size} send slots are not a multiple of {VARIABLE_SLOT_ALIGN}"
    );
    let table = match command.kind {
        qp_kind::RC if has_msn_table(chip) => SearchTable::Msn,
        qp_kind::RC => SearchTable::Psn,
        _ => SearchTable::None,
    };
    Ok(Geometry {
        size,
        is_variable,
        max_entries: checked_entries(command.sq_fwo_sge.get(), is_variable)?,
        table,
    })
}

fn receive_queue(
    host: &mut Host,
    command: &CreateQp,
    is_variable: bool,
) -> Result<ReceiveQueue, Refusal> {
    let (size, entries) = (
        command.rq_size.get(),
        checked_entries(command.rq_fwo_sge.get(), is_variable)?,
    );
    require!(
        (1..MAX_RING_SIZE).contains(&size),
        "the receive queue's size is {size}"
    );
    require!(
        is_variable || entries == STATIC_MAX_SGES,
        "static receives have {STATIC_MAX_SGES} entries, not {entries}"
    );
    let stride = HEADER_SLOTS + entries;
    let (paging, bytes) = (
        Paging::from_qp_field(command.rq_pg_size_lvl),
        u64::from(size) * (stride * SLOT_SIZE) as u64,
    );
    let pages = ring_pages(host, command.rq_pbl.get(), paging, bytes, "a receive queue")?;
    Ok(ReceiveQueue::new(pages, size, stride as u32))
}

/// The count of scatter/gather entries. An offset for the first request, above it, is not modelled.
fn checked_entries(field: u16, is_variable: bool) -> Result<usize, Refusal> {
    let most = if is_variable {
        VARIABLE_MAX_SGES
    } else {
        STATIC_MAX_SGES
    };
    require!(
        usize::from(field) <= most,
        "{field:#x} is not a count of at most {most} scatter/gather entries"
    );
    Ok(field.into())
}
