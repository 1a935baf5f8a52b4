pub(super) use crate::nic::devices;
