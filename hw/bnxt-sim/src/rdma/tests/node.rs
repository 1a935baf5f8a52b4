//! An engine with its memory and firmware channel, and the least of a driver.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use bnxt_dma::Mapping;
use bnxt_hsi::cqe;
use bnxt_hsi::doorbell::{Doorbell, Kind};
use bnxt_hsi::rcfw::*;
use bnxt_hsi::regs::Chip;
use zerocopy::{FromBytes, IntoBytes, transmute};

use crate::host::{ContextLimits, Host, NotificationQueue, PageList, Ring, StatContext, Writer};
use crate::rdma::position::Position;
use crate::rdma::{Engine, has_msn_table};
use crate::role::Role;
use crate::violation::ViolationKind;
use crate::wire::{self, Medium, Port};

pub const CHIPS: [Chip; 2] = [Chip::P5, Chip::P7];
pub const CQ_SIZE: u32 = 32;
pub const PD: u32 = 3;
/// Every ring is one page of this size.
pub const PAGING: Paging = Paging {
    level: 0,
    page_shift: 16,
};
const ROLE: Role = Role::Physical { vfs: 0 };
const PAGE: u64 = 1 << PAGING.page_shift;
const FIRST_IOVA: u64 = 1 << 30;
const CMDQ_DEPTH: u16 = 16;
const NQ_SIZE: u32 = 4096;

/// A ring that the card fills, read up to `position`.
pub struct Reader {
    pub id: u32,
    pub address: u64,
    pub position: Position,
}

pub struct Node {
    pub host: Host,
    pub engine: Engine,
    pub port: Port,
    pub gid: Ipv6Addr,
    pub gid_index: u16,
    pub cq: Reader,
    pub nq: Reader,
    /// What came on the CREQ besides replies.
    pub events: Vec<Reply>,
    creq: Reader,
    cmdq: u64,
    cmdq_producer: u16,
    next_iova: u64,
}

/// Two started nodes on a switch of their own.
pub fn pair(chip: Chip) -> [Node; 2] {
    static SWITCHES: AtomicU32 = AtomicU32::new(0);
    let medium = Medium::Switch(format!(
        "engine-{}",
        SWITCHES.fetch_add(1, Ordering::Relaxed)
    ));
    [1, 2].map(|number| Node::new(chip, number, medium.clone()).started())
}

pub fn single(chip: Chip) -> Node {
    Node::new(chip, 1, Medium::Unplugged).started()
}

/// Steps the nodes until none has work.
pub fn settle(nodes: &mut [&mut Node]) {
    while nodes.iter_mut().fold(false, |any, node| node.step() | any) {}
}

/// As [`settle`], while `duration` passes.
pub fn run_for(nodes: &mut [&mut Node], duration: Duration) {
    const TICKS: u32 = 200;
    for _ in 0..TICKS {
        settle(nodes);
        nodes
            .iter_mut()
            .for_each(|node| node.host.now += duration / TICKS);
    }
}

impl Node {
    /// A node whose firmware channel works, before `INITIALIZE_FW`.
    pub fn new(chip: Chip, number: u8, medium: Medium) -> Self {
        let mac = [2, 1, 0, 0, 0, number];
        let mut host = Host::new(chip, ROLE, mac, 9000);
        host.memory.map(
            FIRST_IOVA,
            Arc::new(Mapping::anonymous(64 * PAGE as usize).unwrap()),
        );
        host.context_limits = Some(ContextLimits {
            qps: 4,
            srqs: 2,
            cqs: 4,
            mrs: 4,
            ahs: 4,
        });
        let [creq, nq] = [FIRST_IOVA, FIRST_IOVA + PAGE].map(|address| {
            let ring = Ring::new(
                "test queue",
                Writer::Card,
                PageList::contiguous(address, PAGE),
                NQ_SIZE,
            );
            let id = host
                .notification_queues
                .insert(NotificationQueue::new(ring, None))
                .into();
            Reader {
                id,
                address,
                position: Position::default(),
            }
        });
        let (mut engine, cmdq) = (Engine::new(ROLE), FIRST_IOVA + 2 * PAGE);
        let words: [u32; 4] = transmute!(CmdqInit::contiguous(cmdq, CMDQ_DEPTH, creq.id as u16));
        for (index, word) in words.into_iter().enumerate() {
            engine.write_register(&mut host, mailbox::INIT + 4 * index, word);
        }
        engine.write_register(&mut host, mailbox::PRODUCER, mailbox::PRODUCER_FIRST);
        engine.write_register(&mut host, mailbox::TRIGGER, mailbox::TRIGGER_VALUE);
        Self {
            host,
            engine,
            port: Port::open(&wire::Config {
                medium,
                mac,
                ..wire::Config::default()
            })
            .unwrap(),
            gid: Ipv4Addr::new(192, 0, 2, number).to_ipv6_mapped(),
            gid_index: 0,
            cq: Reader {
                id: 0,
                address: 0,
                position: Position::default(),
            },
            nq,
            events: Vec::new(),
            creq,
            cmdq,
            cmdq_producer: 0,
            next_iova: cmdq + PAGE,
        }
    }

    /// Starts firmware, and makes a GID and a CQ.
    fn started(mut self) -> Self {
        let context =
            self.host
                .stat_contexts
                .insert(StatContext::new(0, Duration::ZERO, self.host.now));
        let mut command = InitializeFw {
            stat_ctx_id: u32::from(context).into(),
            ..Default::default()
        };
        if has_msn_table(self.host.chip) {
            command.header.flags = InitializeFw::FLAG_HW_REQUESTER_RETX.into();
        }
        self.run(command);
        self.use_gid(self.gid, None);
        self.cq = self.create_cq();
        self
    }

    pub fn use_gid(&mut self, gid: Ipv6Addr, vlan: Option<u16>) {
        let entry = GidEntry::new(gid.octets(), self.host.mac, vlan);
        (self.gid, self.gid_index) = (
            gid,
            self.run(AddGid {
                entry,
                ..Default::default()
            }) as u16,
        );
    }

    pub fn create_cq(&mut self) -> Reader {
        let address = self.page();
        let id = self.run(CreateCq {
            handle: address.into(),
            pg_size_lvl: u32::from(PAGING.to_queue_field().unwrap()).into(),
            fco_nq_id: self.nq.id.into(),
            cq_size: CQ_SIZE.into(),
            pbl: address.into(),
            ..Default::default()
        });
        Reader {
            id,
            address,
            position: Position::default(),
        }
    }

    pub fn network(&self) -> u8 {
        self.gid
            .to_ipv4_mapped()
            .map_or(network::IPV6, |_| network::IPV4)
    }

    pub fn ah_command(&self, gid: Ipv6Addr, mac: wire::Mac) -> CreateAh {
        CreateAh {
            dgid: gid.octets(),
            network: self.network(),
            hop_limit: 64,
            sgid_index: self.gid_index.into(),
            pd_id: PD.into(),
            dest_mac: mac,
            ..Default::default()
        }
    }

    /// Registers `length` bytes from `address` on, within one page, and returns the key.
    pub fn register(&mut self, address: u64, length: u64, access: u8) -> u32 {
        let key = self.run(AllocateMrw {
            pd_id: PD.into(),
            ..Default::default()
        });
        let mut command = RegisterMr {
            access,
            log2_pbl_pg_size: 12.into(),
            key: key.into(),
            pbl: (address & !(PAGE - 1)).into(),
            va: address.into(),
            mr_size: length.into(),
            ..Default::default()
        };
        command.set_paging(PAGING);
        self.run(command)
    }

    /// A fresh page of zeros.
    pub fn page(&mut self) -> u64 {
        self.next_iova += PAGE;
        self.next_iova - PAGE
    }

    pub fn write(&mut self, address: u64, bytes: &[u8]) {
        self.host.memory.write(address, bytes, "test data").unwrap();
    }

    pub fn read(&mut self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.host
            .memory
            .read(address, &mut bytes, "test data")
            .unwrap();
        bytes
    }

    pub fn ring(&mut self, kind: Kind, id: u32, to: Position) {
        self.doorbell(
            Doorbell::roce(kind, id)
                .with_index(to.index)
                .with_epoch(to.epoch),
        );
    }

    pub fn doorbell(&mut self, doorbell: Doorbell) {
        self.engine.doorbell(&mut self.host, 0, doorbell);
    }

    pub fn step(&mut self) -> bool {
        let has_worked = self.engine.step(&mut self.host, &mut self.port.tx);
        self.port.tx.flush(self.host.now);
        self.port.rx.poll(32, |frame| {
            assert!(self.engine.receive(&mut self.host, frame))
        }) > 0
            || has_worked
    }

    /// Runs a command that must succeed, and returns the id in its reply.
    #[track_caller]
    pub fn run(&mut self, command: impl Command) -> u32 {
        let reply = self.try_run(command);
        assert_eq!(
            reply.status,
            status::SUCCESS,
            "{:?}",
            self.host.memory.violations.kept
        );
        reply.xid.get()
    }

    pub fn try_run<C: Command>(&mut self, mut command: C) -> Reply {
        let header = command.header_mut();
        (header.opcode, header.cmd_size) = (C::OPCODE, C::CMD_SIZE);
        self.submit(command.as_bytes())
    }

    pub fn query<Q: Query>(&mut self, mut query: Q) -> Q::Answer {
        let header = query.header_mut();
        let address = self.cmdq + PAGE / 2;
        (header.resp_addr, header.resp_size) = (address.into(), u8::MAX);
        self.run(query);
        self.host.memory.read_obj(address, "an answer").unwrap()
    }

    /// Runs the command in `bytes`, with a cookie that has its top bit set.
    pub fn submit(&mut self, bytes: &[u8]) -> Reply {
        let (mut bytes, cookie) = (bytes.to_vec(), self.cmdq_producer | 0x8000);
        bytes[std::mem::offset_of!(Header, cookie)..][..2].copy_from_slice(&cookie.to_le_bytes());
        for slot in bytes.chunks(SLOT_SIZE) {
            self.write(
                self.cmdq + u64::from(self.cmdq_producer % CMDQ_DEPTH) * SLOT_SIZE as u64,
                slot,
            );
            self.cmdq_producer = self.cmdq_producer.wrapping_add(1);
        }
        self.engine
            .write_register(&mut self.host, mailbox::PRODUCER, self.cmdq_producer.into());
        self.engine
            .write_register(&mut self.host, mailbox::TRIGGER, mailbox::TRIGGER_VALUE);
        self.step();
        self.read_events();
        let index = self
            .events
            .iter()
            .rposition(|reply| (reply.event, reply.cookie.get()) == (bytes[0], cookie));
        self.events.remove(index.expect("no reply"))
    }

    pub fn read_events(&mut self) -> &[Reply] {
        let entries: Vec<Reply> = self.creq.read(&mut self.host, NQ_SIZE, 8);
        self.events.extend(entries);
        let doorbell = Doorbell::roce(Kind::Nq, self.creq.id).with_index(self.creq.position.index);
        self.host
            .ring_nq(doorbell.with_epoch(self.creq.position.epoch))
            .unwrap();
        &self.events
    }

    pub fn notifications(&mut self) -> Vec<cqe::Notification> {
        self.nq.read(&mut self.host, NQ_SIZE, 8)
    }

    /// Reads the CQ without telling the card.
    pub fn peek_completions(&mut self) -> Vec<cqe::Base> {
        self.cq
            .read(&mut self.host, CQ_SIZE, cqe::TYPE_TOGGLE_OFFSET)
    }

    pub fn completions(&mut self) -> Vec<cqe::Base> {
        let entries = self.peek_completions();
        self.ring(Kind::Cq, self.cq.id, self.cq.position);
        entries
    }

    /// The kind and status of each new completion.
    pub fn outcomes(&mut self) -> Vec<(u8, u8)> {
        self.completions()
            .iter()
            .map(|entry| (entry.type_toggle & cqe::KIND_MASK, entry.status))
            .collect()
    }

    /// Takes the violations so far. A node that is dropped with any fails the test.
    pub fn violations(&mut self) -> Vec<ViolationKind> {
        self.host
            .memory
            .violations
            .kept
            .drain(..)
            .map(|violation| violation.kind)
            .collect()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        assert!(
            std::thread::panicking() || self.host.memory.violations.kept.is_empty(),
            "{:?}",
            self.host.memory.violations.kept
        );
    }
}

impl Reader {
    fn read<T: FromBytes + IntoBytes>(
        &mut self,
        host: &mut Host,
        size: u32,
        valid_at: usize,
    ) -> Vec<T> {
        let mut entries = Vec::new();
        loop {
            let address = self.address + u64::from(self.position.index) * size_of::<T>() as u64;
            let mut entry: T = host.memory.read_obj(address, "an entry").unwrap();
            if (entry.as_mut_bytes()[valid_at] & 1 == 1) == self.position.epoch {
                return entries;
            }
            entries.push(entry);
            self.position.advance(1, size);
        }
    }
}
