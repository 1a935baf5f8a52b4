//! The card as the bus sees it.

mod config;
mod frontend;
mod function;
#[allow(unsafe_code)]
mod iommu;
mod vpd;

pub(crate) use config::ConfigSpace;
pub(crate) use frontend::{Frontend, grc};
pub(crate) use function::Function;
pub(crate) use iommu::Domain;
