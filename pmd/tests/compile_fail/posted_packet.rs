use pmd::Packet;
use pmd::verbs::{Receives, Request, Sends};

fn write_after_send(sends: &mut Sends<'_>, mut packet: Packet) {
    let _ = sends.post(Request::send(), packet);
    packet[0] = 1;
}

fn keep_a_slice_across_a_receive(receives: &mut Receives<'_>, packet: Packet) -> u8 {
    let bytes: &[u8] = &packet;
    let _ = receives.post(0, packet);
    bytes[0]
}

fn main() {}
