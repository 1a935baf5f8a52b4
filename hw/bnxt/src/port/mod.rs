//! The physical port, which the function may share with others: its link and its queues.

mod link;
mod qos;

pub(crate) use link::Phy;
pub(crate) use qos::Queues;
