//! The traits that each type has, those that the compiler gives it included.

use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::ops::{BitOr, Deref, DerefMut};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::str::FromStr;

use pmd::verbs::*;
use pmd::*;

trait AllAutoTraits: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe {}

impl<T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe> AllAutoTraits for T {}

implements! {
    Batch: [Debug + Default + Deref<Target = [Packet]> + DerefMut + Unpin];
    Cidr: [AllAutoTraits + Copy + Debug + Display + Eq + FromStr<Err = Error> + Hash];
    Core: [Debug + Unpin];
    Error: [AllAutoTraits + Clone + Debug + Display + From<Rejected> + From<Status> + std::error::Error];
    ErrorKind: [AllAutoTraits + Copy + Debug + Eq + Hash];
    Event: [AllAutoTraits + Clone + Debug];
    Ipoib: [AllAutoTraits + Clone + Debug];
    Mode: [AllAutoTraits + Copy + Debug + Default + Display + Eq + FromStr<Err = Error> + Hash];
    Nic: [Debug + Send + Sync + Unpin];
    NicBuilder: [AllAutoTraits + Clone + Debug];
    Packet: [Debug + Deref<Target = [u8]> + DerefMut + Unpin];
    Port: [Debug + Send + Unpin];
    Stopper: [AllAutoTraits + Clone + Debug];
    UdpDatagram: [Debug + Unpin];
    cache::Counters: [AllAutoTraits + Clone + Debug];
    cache::DomainError: [AllAutoTraits + Copy + Debug + Display + Eq + std::error::Error];
    cache::Group: [Debug + Send + Sync + Unpin];
    cache::Monitor: [Clone + Debug + Send + Sync + Unpin];
    cache::MonitorBuilder: [AllAutoTraits + Clone + Debug];
    cache::Reading: [AllAutoTraits + Clone + Debug + Eq];
    cache::Sampler: [Debug + Send + Sync + Unpin];
    cache::Source: [AllAutoTraits + Copy + Debug + Default + Eq + Hash];
    cache::Summary: [AllAutoTraits + Copy + Debug + Eq];
    Access: [AllAutoTraits + BitOr<Output = Access> + Copy + Debug + Default + Eq + Hash];
    Address<'_>: [AllAutoTraits + Copy + Debug];
    Completion: [Debug + Unpin];
    Endpoint: [AllAutoTraits + Copy + Debug + Eq + Hash];
    Host: [AllAutoTraits + Clone + Debug];
    Incoming: [AllAutoTraits + Debug];
    Listener: [AllAutoTraits + Copy + Debug + Hash + Ord];
    Operation: [AllAutoTraits + Copy + Debug + Eq + Hash];
    QpOptions: [AllAutoTraits + Clone + Debug];
    QueuePair: [AllAutoTraits + Copy + Debug + Hash + Ord];
    Receives<'_>: [Debug + Unpin];
    Region: [Debug + Send + Unpin];
    Rejected: [Debug + Display + Unpin + std::error::Error];
    Remote: [AllAutoTraits + Copy + Debug + Eq + Hash];
    Request<'_>: [AllAutoTraits + Copy + Debug];
    Sends<'_>: [Debug + Unpin];
    SharedQueue: [AllAutoTraits + Copy + Debug + Hash + Ord];
    Slice<'_>: [Copy + Debug + Unpin];
    Source: [AllAutoTraits + Copy + Debug + Eq + Hash];
    Status: [AllAutoTraits + Copy + Debug + Display + Eq + std::error::Error];
}
