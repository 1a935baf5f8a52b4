//! A card that lies to its driver, and a driver that lies to the software NIC.

use bnxt_hsi::doorbell::{Doorbell, Kind};
use bnxt_hsi::regs::{CONTROL_BAR, DOORBELL_BAR, HWRM_TRIGGER};
use bnxt_rig::Net;
use bnxt_sim::{Card, Transfer};

use crate::hosts;
use crate::input::Input;
use crate::tamper::{self, Tamper};

const CQE: &str = "a completion";
/// The transfers whose bytes mean nothing to the driver or the card.
const PAYLOADS: [&str; 4] = [
    "data to send",
    "received data",
    "an Ethernet transmit buffer",
    "an Ethernet receive buffer",
];
/// The kinds of register write.
const CONTROL: u8 = 1;
const DOORBELL: u8 = 2;
/// Four edits.
const EDITS_LEN: usize = 16;
/// Has the mailboxes of both firmware channels.
const MAILBOXES_END: usize = 0x800;
/// Has the first pages of doorbells.
const DOORBELLS_END: usize = 0x2_0000;

/// Has `tamper` change the DMA of the first host that `is_target` picks, during `body`.
fn with_tampering(
    mut net: Net,
    tamper: Tamper,
    is_target: fn(Transfer, &str) -> bool,
    body: impl FnOnce(&mut Net),
) {
    let (card, edits) = (net[0].card.clone(), tamper.clone());
    card.set_dma_tap(Some(Box::new(move |transfer, what, bytes| {
        if is_target(transfer, what) && !PAYLOADS.contains(&what) {
            edits.apply(bytes);
        }
    })));
    body(&mut net);
    card.set_dma_tap(None);
    tamper.assert_used();

    net[0].reopen().expect("a reset undoes any damage");
    // Who is lied to may well break the other's rules, so the rig must not look for that. Nor need
    // the hosts wait for each other's goodbye.
    for host in net.hosts.drain(..).flatten() {
        host.card.inject(bnxt_sim::Fault::Removal);
    }
}

/// CQEs, for verbs, IPoIB and QP1.
pub fn completions(bytes: &[u8]) {
    let mut input = Input(bytes);
    let net = hosts::start(&mut input);
    let body = |net: &mut Net| hosts::exercise(net, |_| ());
    with_tampering(net, Tamper::read(input), |_, what| what == CQE, body);
}

/// All else that a card writes, from bring-up on: replies, events and Ethernet completions.
pub fn firmware(bytes: &[u8]) {
    let mut input = Input(bytes);
    let net = hosts::start(&mut input);
    let is_target = |transfer, what: &str| transfer == Transfer::Write && what != CQE;
    with_tampering(net, Tamper::read(input), is_target, |net| {
        if net[0].reopen().is_ok() {
            hosts::exercise(net, |_| ());
        }
    });
}

/// The software NIC's registers, and all that it reads: WQEs, commands and page lists.
pub fn card(bytes: &[u8]) {
    let mut input = Input(bytes);
    let net = hosts::start(&mut input);
    // The edits come first, as for the other targets; a long input is also register writes.
    let (edits, writes) = input.0.split_at(input.0.len().min(EDITS_LEN));
    let mut writes = Input(writes);
    let meddle = |net: &mut Net| write_register(&net[0].card, &mut writes);
    let is_target = |transfer, _: &str| transfer == Transfer::Read;
    with_tampering(net, Tamper::read(Input(edits)), is_target, |net| {
        hosts::exercise(net, meddle);
    });
}

fn write_register(card: &Card, input: &mut Input) {
    let bar = |index| card.bar(index).expect("the card has this BAR");
    match input.byte() % 4 {
        CONTROL => {
            let offset = usize::from(u16::from_le_bytes(input.array())) * size_of::<u32>();
            bar(CONTROL_BAR).write32(offset % MAILBOXES_END, u32::from_le_bytes(input.array()));
        }
        DOORBELL => {
            let offset = usize::from(input.byte()) * bnxt_dma::PAGE_SIZE;
            bar(DOORBELL_BAR).write64(offset % DOORBELLS_END, u64::from_le_bytes(input.array()));
        }
        _ => {}
    }
}

/// Those of the other targets, and some with a register write in place of the edit.
pub fn card_seeds() -> Vec<Vec<u8>> {
    let trigger = (HWRM_TRIGGER / size_of::<u32>()) as u16;
    let mut writes = vec![[&[CONTROL][..], &trigger.to_le_bytes(), &[1]].concat()];
    for kind in [Kind::Sq, Kind::Rq, Kind::Srq, Kind::Cq] {
        let doorbell = Doorbell::roce(kind, 2).with_index(1).0;
        writes.push([&[DOORBELL, 16][..], &doorbell.to_le_bytes()].concat());
    }
    let seed = |write: Vec<u8>| [&[0][..], &[u8::MAX; EDITS_LEN], &write].concat();
    [tamper::seeds(), writes.into_iter().map(seed).collect()].concat()
}
