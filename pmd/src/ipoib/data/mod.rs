//! One core's side of the link. Once it is made, nothing here allocates, locks or waits.

mod congestion;
mod copies;
mod echo;
mod ports;
mod receive;
mod refill;
mod route;
mod send;
mod sockets;
mod waiting;

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv6Addr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bnxt_diag::DropReason;
use bnxt_fabric::Clock;
use bnxt_ipoib::link::{MAX_NEIGHBOURS, MAX_PEERS, Resolution};
use bnxt_ipoib::{Gid, Routes};
use foldhash::fast::RandomState;
use indexmap::IndexMap;
pub(super) use ports::PortTable;
pub(super) use sockets::Limit;

use super::live::Tables;
use super::mailbox::{self, Mailbox, Notice, Peer, Request};
use super::sizes::Sizes;
use crate::Packet;
use crate::poller::{IdlePoller, Poller, QueueHandle};
use crate::pools::Pools;

/// The most completions that one poll reaps.
const POLL_BUDGET: usize = 64;
/// The longest sleep while the application holds every buffer, as freeing one wakes nobody.
const STARVED_SLEEP: Duration = Duration::from_millis(5);
/// More than any CQ needs to run empty, yet a faulty card cannot keep a closing core for ever.
const MAX_CLOSING_POLLS: usize = 1 << 16;
/// The control path's table, and the requests that it has not seen yet.
const MAX_CORE_NEIGHBOURS: usize = MAX_NEIGHBOURS + mailbox::DEPTH;

/// A data path on its way to the thread that will poll it.
#[derive(Debug)]
pub(crate) struct IdleDataPath {
    pub(super) poller: IdlePoller,
    pub(super) datagram_qp: QueueHandle,
    pub(super) srq: Option<QueueHandle>,
    pub(super) mailbox: Arc<Mailbox>,
    pub(super) tables: Arc<Tables>,
    pub(super) sizes: Sizes,
    pub(super) datagram_mtu: usize,
    pub(super) is_interface: bool,
    pub(super) first_fragment_id: u32,
    pub(super) answers_ping: bool,
}

pub(crate) struct DataPath {
    poller: Poller,
    pools: Rc<Pools>,
    datagram_qp: QueueHandle,
    srq: Option<QueueHandle>,
    mailbox: Arc<Mailbox>,
    sizes: Sizes,
    datagram_mtu: usize,
    inbound: receive::Inbound,

    tables: Arc<Tables>,
    neighbours: IndexMap<IpAddr, Resolution, RandomState>,
    peers: IndexMap<Gid, Peer, RandomState>,
    /// Spares the three lookups above for a packet that goes where the last one went.
    last: Option<send::Shortcut>,
    /// The last link-local source address that the control path was told of.
    claimed: Option<Ipv6Addr>,

    /// The QPs that have been posted to since their last doorbell.
    unrung: Vec<QueueHandle>,
    /// What the current call of `send` has no room for.
    refused: Vec<Packet>,
    waiting: waiting::Queue,
    copying: VecDeque<copies::Job>,
    group_ready: bool,

    /// Whether it carries a kernel interface, whose one queue all destinations share.
    is_interface: bool,
    congestion: congestion::Congestion,
    next_fragment_id: u32,
    /// When the control path will next send [`Notice::Alarm`].
    alarm: Option<Instant>,
    /// What was looped back, or done on the way to a wait. The next poll counts it.
    unreported_work: usize,

    /// Whether any of the next three may take packets out of the backlog.
    sorts_packets: bool,
    sockets: Option<Box<sockets::Sockets>>,
    answers_ping: bool,
    watched_echo_id: Option<u16>,
    /// Never read for a packet that can be posted at once.
    clock: Clock,
}

impl DataPath {
    /// Binds the data path to the calling thread, and posts its receive buffers.
    pub(crate) fn new(idle: IdleDataPath, pools: Rc<Pools>, clock: Clock) -> Self {
        let IdleDataPath {
            poller,
            datagram_qp,
            srq,
            mailbox,
            tables,
            sizes,
            datagram_mtu,
            is_interface,
            first_fragment_id,
            answers_ping,
        } = idle;
        let mut this = Self {
            poller: Poller::new(poller),
            pools,
            datagram_qp,
            srq,
            mailbox,
            sizes,
            datagram_mtu,
            inbound: receive::Inbound::new(Arc::clone(&tables), sizes),
            tables,
            neighbours: fixed_table(MAX_CORE_NEIGHBOURS),
            peers: fixed_table(MAX_PEERS),
            last: None,
            claimed: None,
            unrung: Vec::with_capacity(send::MAX_UNRUNG),
            refused: Vec::with_capacity(send::MAX_REFUSED),
            waiting: waiting::Queue::new(sizes.waiting),
            copying: VecDeque::with_capacity(sizes.copying),
            group_ready: false,
            is_interface,
            congestion: congestion::Congestion::new(),
            next_fragment_id: first_fragment_id,
            alarm: None,
            unreported_work: 0,
            sorts_packets: answers_ping,
            sockets: None,
            answers_ping,
            watched_echo_id: None,
            clock,
        };
        this.poller.catch_up();
        this.refill();
        this
    }

    /// Reaps completions, posts buffers and moves waiting packets on. Returns how much it did.
    #[inline(never)]
    pub(crate) fn poll(&mut self) -> usize {
        let first_new = self.inbound.packets.len();
        let mut work = self.reap();
        if self.inbound.is_woken || self.waiting.may_move || !self.copying.is_empty() {
            work += self.slow_path();
        }
        if self.inbound.packets.len() > first_new && self.sorts_packets {
            self.sort_packets(first_new);
        }
        if work > 0 || self.inbound.lacks_buffers {
            self.refill();
        }
        work
    }

    /// Polls, and arms its CQ. Returns false if there is something to do or to receive already.
    pub(crate) fn prepare_wait(&mut self) -> bool {
        // A program may read packets only after a poll of its own has reported work.
        let work = self.poll();
        self.unreported_work += work;
        self.inbound.is_woken |= self.unreported_work > 0;
        if self.is_starved() && !self.set_alarm(self.clock.now() + STARVED_SLEEP) {
            return false;
        }
        !self.inbound.is_woken && self.poller.prepare_wait()
    }

    pub(super) fn mtu(&self) -> usize {
        self.tables.mtu
    }

    pub(super) fn routes(&self) -> &Routes {
        &self.tables.routes
    }

    /// How many buffers the card holds.
    #[inline]
    pub(crate) fn posted_packets(&self) -> usize {
        self.poller.posted_packets()
    }

    /// Whether some packet that `send` took has not left yet.
    pub(crate) fn is_sending(&mut self) -> bool {
        self.poller.posted_packets() > self.posted_receives()
            || !self.waiting.is_empty()
            || !self.copying.is_empty()
    }

    #[inline(never)]
    fn sort_packets(&mut self, first_new: usize) {
        self.take_datagrams(first_new);
        if self.answers_ping || self.watched_echo_id.is_some() {
            self.take_echoes(first_new);
        }
    }

    #[cold]
    #[inline(never)]
    fn slow_path(&mut self) -> usize {
        let mut work = 0;
        while work < mailbox::DEPTH
            && let Some(notice) = self.mailbox.notices.pop()
        {
            self.take_notice(notice);
            work += 1;
        }
        self.inbound.is_woken = work == mailbox::DEPTH;
        if work > 0 || self.waiting.may_move {
            work += self.release_waiting();
        }
        work += self.make_copies();
        self.ring();
        work + std::mem::take(&mut self.unreported_work)
    }

    fn take_notice(&mut self, notice: Notice) {
        self.last = None;
        // It may name a QP that is newer than the last poll.
        self.poller.catch_up();
        match notice {
            Notice::Peer(host, Some(peer)) => drop(self.peers.insert(host, peer)),
            Notice::Peer(host, None) => drop(self.peers.swap_remove(&host)),
            Notice::Neighbour(ip, Some(resolution)) => {
                if self.neighbours.len() < MAX_CORE_NEIGHBOURS || self.neighbours.contains_key(&ip)
                {
                    self.neighbours.insert(ip, resolution);
                }
            }
            Notice::Neighbour(ip, None) => drop(self.neighbours.swap_remove(&ip)),
            Notice::GroupReady => self.group_ready = true,
            Notice::Tables => {
                if let Some(tables) = self.mailbox.tables.pop() {
                    self.inbound.set_tables(Arc::clone(&tables));
                    self.tables = tables;
                    // The control path may have dropped the address along with the old tables.
                    self.claimed = None;
                }
            }
            Notice::Alarm => {
                self.alarm = None;
                self.expire_fragments();
            }
            Notice::DatagramQp(qp) => self.datagram_qp = qp,
            Notice::Keepalive(qp) => self.send_keepalive(qp),
            Notice::WatchEchoes(id) => {
                self.watched_echo_id = id;
                self.sorts_packets = id.is_some() || self.answers_ping || self.sockets.is_some();
            }
            Notice::Ping(ping) => self.send_ping(ping),
        }
    }

    /// Returns whether the control path's queue had room.
    fn ask(&self, request: Request) -> bool {
        self.mailbox.requests.push(request).is_ok()
    }

    /// Has the slow path run at `at` or before. Returns false if that must be asked for again.
    fn set_alarm(&mut self, at: Instant) -> bool {
        if self.alarm.is_none_or(|alarm| at < alarm) {
            if !self.ask(Request::Alarm(at)) {
                return false;
            }
            self.alarm = Some(at);
        }
        true
    }

    fn count_drop(&self, reason: DropReason) {
        self.poller.probe().dropped(reason, 1);
    }

    /// Reports what the stopped QPs had outstanding, and counts what never got that far.
    pub(crate) fn close(mut self) {
        for _ in 0..MAX_CLOSING_POLLS {
            if self
                .poller
                .poll(POLL_BUDGET, self.inbound.sink(&self.pools))
                == 0
            {
                break;
            }
        }
        self.poller.publish();
        self.inbound.publish(self.poller.probe());
        let stranded = self.waiting.len() + self.copying.len() + self.inbound.packets.len();
        self.poller
            .probe()
            .dropped(DropReason::LinkDown, stranded as u64);
    }
}

/// A table that holds `entries` without allocating again. While it is at most half full, it
/// clears the marks of removed entries in place instead of growing.
fn fixed_table<K, V>(entries: usize) -> IndexMap<K, V, RandomState> {
    IndexMap::with_capacity_and_hasher(2 * (entries + 1), RandomState::default())
}
