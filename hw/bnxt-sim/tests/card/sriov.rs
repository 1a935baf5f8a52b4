//! Virtual functions, alone and beside their physical one.

use bnxt_hsi::doorbell::Kind;
use bnxt_hsi::hwrm::*;
use bnxt_hsi::l2::TxDescriptor;
use bnxt_sim::wire::{self, Mac, Medium, Port};
use bnxt_sim::{Card, Fault, PfDriver, ViolationKind};

use crate::bench::{Bench, MAC, Rings};

const OTHER: Mac = [2, 0, 0, 0, 0, 9];
const DENIED: Option<u16> = Some(status::RESOURCE_ACCESS_DENIED);
const UNAVAILABLE: Option<u16> = Some(status::PF_UNAVAILABLE);
const FRAME_LENGTH: usize = 60;

fn capabilities(bench: &Bench) -> FuncQcapsResponse {
    bench.call(FuncQcapsRequest {
        fid: SELF_ID.into(),
        ..Default::default()
    })
}

fn proposal(mac: Mac) -> FuncVfCfgRequest {
    FuncVfCfgRequest {
        enables: FuncVfCfgRequest::ENABLES_DFLT_MAC_ADDR.into(),
        dflt_mac_addr: mac,
        ..Default::default()
    }
}

fn frame(to: Mac, from: Mac) -> Vec<u8> {
    let mut frame = [to, from].concat();
    frame.resize(FRAME_LENGTH, 0);
    frame
}

/// Sends the function's `index`th frame.
fn send(bench: &Bench, rings: &Rings, index: usize, to: Mac) {
    let buffer = bench.alloc(FRAME_LENGTH);
    buffer.copy_in(0, &frame(to, bench.card.mac()));
    let flags =
        TxDescriptor::TYPE_SHORT | TxDescriptor::PACKET_END | 1 << TxDescriptor::COUNT_SHIFT;
    let descriptor = TxDescriptor {
        flags_type: flags.into(),
        length: (FRAME_LENGTH as u16).into(),
        address: buffer.iova().into(),
        ..Default::default()
    };
    rings
        .tx
        .memory
        .write(index * size_of_val(&descriptor), &descriptor);
    bench.ring(bench.doorbell(Kind::Sq, &rings.tx, index as u32 + 1));
    bench.settle();
}

/// How many frames the function's filters have let through. It has no buffers for them.
fn received(bench: &Bench) -> u64 {
    bench.settle();
    bench.card.counters().rx_no_buffer
}

fn far_end(wire: &str) -> Port {
    let medium = Medium::Switch(wire.to_owned());
    Port::open(&wire::Config {
        medium,
        mac: OTHER,
        ..Default::default()
    })
    .unwrap()
}

fn arrivals(port: &mut Port) -> Vec<Vec<u8>> {
    let mut frames = Vec::new();
    port.rx.may_have_frames();
    port.rx.poll(8, |frame| frames.push(frame.to_vec()));
    frames
}

/// A physical function and two virtual ones, all up.
fn family(options: &str) -> [(Bench, Rings); 3] {
    let pf = Bench::new(&format!("vfs=2,{options}"));
    let [first, second] = pf.card.virtual_functions().try_into().unwrap();
    for (vf, last) in [(&first, 2), (&second, 3)] {
        vf.inject(Fault::VfMac([2, 0, 0, 0, 0, last]));
    }
    [pf, Bench::on(first), Bench::on(second)].map(|mut bench| {
        let rings = bench.bring_up();
        (bench, rings)
    })
}

#[test]
fn a_vf_may_not_do_what_is_the_pfs() {
    let started = || {
        let mut bench = Bench::new("function=vf");
        (bench.bring_up().vnic, bench)
    };
    let kind = ViolationKind::Privilege;
    started()
        .1
        .refused(FuncCfgRequest::default(), kind, "physical");
    started()
        .1
        .refused(FuncBackingStoreQcapsRequest::default(), kind, "physical");
    started()
        .1
        .refused(PortPhyCfgRequest::default(), kind, "physical");
    started()
        .1
        .refused(QueuePfcenableCfgRequest::default(), kind, "physical");
    let (vnic, bench) = started();
    let promiscuous = CfaL2SetRxMaskRequest {
        vnic_id: u32::from(vnic).into(),
        mask: CfaL2SetRxMaskRequest::MASK_PROMISCUOUS.into(),
        ..Default::default()
    };
    let too_many = Bench::vf_reservation(capabilities(&bench).max_vnics.get() + 1);
    assert_eq!(bench.try_call(too_many), Some(status::RESOURCE_ALLOC_ERROR));
    bench.refused(promiscuous, kind, "promiscuous");
    Bench::new("").refused(proposal(MAC), kind, "virtual");
}

#[test]
fn the_pf_approves_an_address_as_linux_does() {
    for (options, given, answer) in [
        ("", [0; 6], Some(status::SUCCESS)),
        ("approve=off", [0; 6], DENIED),
        ("mac=02:00:00:00:00:01", MAC, DENIED),
        ("mac=02:00:00:00:00:01,trust=on", MAC, Some(status::SUCCESS)),
    ] {
        let options = format!("function=vf,{options}").parse().unwrap();
        let mut bench = Bench::on(Card::new(&options).unwrap());
        bench.prepare();
        assert_eq!(capabilities(&bench).mac_address, given);
        assert_eq!(bench.try_call(proposal(OTHER)), answer);
        bench.assert_clean();
    }
    let mut bench = Bench::new("function=vf");
    let vnic = bench.bring_up().vnic;
    assert_eq!(bench.try_call(Bench::filter(OTHER, vnic)), DENIED);
}

#[test]
fn an_administered_vlan_tags_what_leaves_and_filters_what_comes() {
    let mut far = far_end("administered");
    let mut bench = Bench::new("function=vf,wire=administered");
    let rings = bench.bring_up();
    bench.card.inject(Fault::VfVlan(100));
    send(&bench, &rings, 0, OTHER);
    assert_eq!(
        rings.events(),
        [(AsyncEvent::VF_CFG_CHANGE, AsyncEvent::VF_VLAN_CHANGE)]
    );
    let mut tagged = arrivals(&mut far).remove(0);
    assert_eq!(tagged[12..16], [0x81, 0, 0, 100]);

    bench.card.inject_frame(&frame(MAC, OTHER));
    assert_eq!(received(&bench), 0);
    tagged[..6].copy_from_slice(&MAC);
    bench.card.inject_frame(&tagged);
    assert_eq!(received(&bench), 1);
}

#[test]
fn without_the_pfs_driver_nothing_is_approved() {
    let mut bench = Bench::new("function=vf");
    let rings = bench.bring_up();
    bench.card.inject(Fault::Pf(PfDriver::Down));
    assert_eq!(bench.try_call(proposal(MAC)), UNAVAILABLE);
    assert_eq!(rings.events(), []);
    bench.card.inject(Fault::Pf(PfDriver::Unloaded));
    assert_eq!(bench.try_call(VnicAllocRequest::default()), UNAVAILABLE);
    assert_eq!(rings.events()[0].0, AsyncEvent::PF_DRVR_UNLOAD);
    bench.card.inject(Fault::Pf(PfDriver::Up));
    bench.call(FuncResetRequest::default());
    bench.bring_up();
    bench.assert_clean();
}

#[test]
fn the_functions_of_a_card_share_its_resources_and_its_switch() {
    let mut far = far_end("family");
    let [
        (pf, pf_rings),
        (mut first, first_rings),
        (second, second_rings),
    ] = family("wire=family");
    let mut whole = Bench::new("");
    whole.register();
    let rings = |bench: &Bench| capabilities(bench).max_tx_rings.get();
    assert_eq!(rings(&pf) + rings(&first) + rings(&second), rings(&whole));
    assert!(pf_rings.tx.id < second_rings.tx.id && second_rings.tx.id < first_rings.tx.id);

    send(&second, &second_rings, 0, pf.card.mac());
    send(&first, &first_rings, 0, second.card.mac());
    assert_eq!([&pf, &first, &second].map(received), [1, 0, 1]);
    assert!(arrivals(&mut far).is_empty());

    first.function.reset().unwrap();
    send(&second, &second_rings, 1, OTHER);
    assert!(far.tx.send(&frame(second.card.mac(), OTHER)));
    pf.settle();
    assert_eq!((arrivals(&mut far).len(), received(&second)), (1, 2));
}

#[test]
fn the_functions_of_a_card_share_its_link_and_its_firmware() {
    let [
        (mut pf, _),
        (first, first_rings),
        (mut second, second_rings),
    ] = family("chip=p7");
    first.card.inject(Fault::LinkDown);
    first.card.inject(Fault::FirmwareReset);
    pf.pass(100);
    first.settle();
    second.settle();
    let expected = [
        (AsyncEvent::LINK_STATUS_CHANGE, 0),
        (
            AsyncEvent::RESET_NOTIFY,
            AsyncEvent::RESET_REASON_MANAGEMENT,
        ),
    ];
    let mut events = second_rings.events();
    events.sort_unstable();
    assert_eq!((events, first_rings.events().len()), (expected.to_vec(), 2));

    // Firmware waits for every driver.
    pf.call(FuncDrvUnrgtrRequest::default());
    first.call(FuncDrvUnrgtrRequest::default());
    pf.pass(100);
    second.call(FuncDrvUnrgtrRequest::default());
    pf.pass(100);
    assert_eq!(second.try_call(Bench::greeting()), None);
    pf.pass(1000);
    second.function.set_bus_master(true).unwrap();
    second.register();
    assert_eq!(second.try_call(proposal(OTHER)), UNAVAILABLE);
}

#[test]
fn a_vf_hears_that_its_pfs_driver_has_gone() {
    let [(pf, _), (first, rings), _] = family("");
    pf.call(FuncDrvUnrgtrRequest::default());
    assert_eq!(rings.events()[0].0, AsyncEvent::PF_DRVR_UNLOAD);
    assert_eq!(first.try_call(VnicAllocRequest::default()), UNAVAILABLE);
}
