//! The module `smoltcp`.

use std::fmt::Debug;

use pmd::smoltcp::{Device, RxToken, TxToken};
use pmd::{Core, Result};
use smoltcp::phy;

fn device<'a: 's, 's>() {
    let _: fn(&'a mut Core) -> Device<'a> = Device::new;
    let _: fn(&mut Device<'a>) -> Result<usize> = Device::poll;
    let _: fn(&'s mut Device<'a>) -> &'s mut Core = Device::core;
}

implements! {
    Device<'_>: [Debug + Unpin + phy::Device];
    RxToken: [Debug + Unpin + phy::RxToken];
    TxToken<'_>: [Debug + Unpin + phy::TxToken];
}

fn tokens<'a>() {
    let _: RxToken = crate::any::<<Device<'a> as phy::Device>::RxToken<'a>>();
    let _: TxToken<'a> = crate::any::<<Device<'a> as phy::Device>::TxToken<'a>>();
}
