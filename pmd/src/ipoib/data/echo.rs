//! Answering ping, and sending it for `pmd-ctl`.

use bnxt_diag::DropReason;
use bnxt_ipoib::Destination;
use bnxt_ipoib::ip::icmp::{Echo, Outgoing};

use super::DataPath;
use crate::Packet;
use crate::ipoib::mailbox::{Ping, Request};

impl DataPath {
    /// Takes out of the received packets, from `index` on, the echo requests that the link answers
    /// and the replies to `pmd-ctl ping`.
    pub(super) fn take_echoes(&mut self, mut index: usize) {
        while let Some(packet) = self.inbound.packets.get(index) {
            match Echo::parse(packet) {
                Some(echo) if echo.is_request && self.should_answer(&echo) => {
                    let request = self.inbound.packets.remove(index);
                    self.answer(&echo, request);
                }
                Some(echo) if !echo.is_request && Some(echo.id) == self.watched_echo_id => {
                    self.inbound.packets.remove(index);
                    self.ask(Request::PingAnswered {
                        sequence: echo.sequence,
                        at: self.clock.now(),
                    });
                }
                _ => index += 1,
            }
        }
        self.ring();
    }

    fn should_answer(&self, echo: &Echo) -> bool {
        let (source, destination) = (echo.envelope.source, echo.envelope.destination);
        let is_own_ping = Some(echo.id) == self.watched_echo_id && self.routes().is_local(source);
        (self.answers_ping || is_own_ping)
            && self.routes().is_host(source)
            && matches!(
                self.routes().lookup(destination),
                Destination::Local | Destination::Group(_)
            )
    }

    fn answer(&mut self, echo: &Echo, Packet(mut packet): Packet) {
        let (source, destination) = (echo.envelope.source, echo.envelope.destination);
        let own = if self.routes().is_local(destination) {
            Some(destination)
        } else {
            self.routes().source_for(source)
        };
        let Some(own) = own else {
            return self.count_drop(DropReason::NotForUs);
        };
        let reply = echo.answer(&mut packet, own);
        let is_whole = packet.set_window(packet.headroom() + reply.start, reply.len());
        if !is_whole || self.route(Packet(packet)).is_err() {
            self.count_drop(DropReason::SendQueueFull);
        }
    }

    pub(super) fn send_ping(
        &mut self,
        Ping {
            from,
            to,
            id,
            sequence,
            size,
        }: Ping,
    ) {
        let request = Outgoing::echo_request(from, to, id, sequence);
        let len = request.packet_len() + size;
        let Some(mut packet) = self.pools.alloc(len).map(Packet) else {
            return self.count_drop(DropReason::NoBuffer);
        };
        if packet.resize(len).is_ok() {
            request.write(&mut packet);
            self.ask(Request::PingSent {
                sequence,
                at: self.clock.now(),
            });
            if self.route(packet).is_err() {
                self.count_drop(DropReason::SendQueueFull);
            }
        }
    }
}
