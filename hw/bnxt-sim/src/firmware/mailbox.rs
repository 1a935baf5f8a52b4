//! How HWRM requests come in and replies go out.

use std::collections::VecDeque;

use bnxt_hsi::hwrm::{
    self, Command, CommandDone, ErrorResponse, RequestHeader, ResponseHeader, ShortRequest,
    VerGetRequest, read_padded, status,
};
use bnxt_hsi::l2::kind;
use bnxt_hsi::layout::{Decode, Value};
use bnxt_hsi::regs::{self, Chip};
use zerocopy::{IntoBytes, transmute};

use super::{Outcome, Refusal, Session, require};
use crate::host::{Admission, Host};
use crate::{Channel, ViolationKind};

pub(super) const WINDOW_LENGTH: usize = hwrm::DEFAULT_WINDOW_LENGTH;
/// The longest request that may lie in host memory.
pub(super) const MAX_REQUEST_LENGTH: usize = 512;
/// Requests that a driver sends after giving up on a late one.
const MAX_WAITING: usize = 16;

pub(super) fn requires_short_form(chip: Chip) -> bool {
    chip == Chip::P7
}

type Window = [u8; WINDOW_LENGTH];

/// A reply that lacks only its last byte.
struct Unfinished {
    valid_address: u64,
    request: RequestHeader,
}

pub(crate) struct Mailbox {
    window: Window,
    waiting: VecDeque<Window>,
    unfinished: Option<Unfinished>,
    /// Whether a reply's last byte comes a step after the rest, as the bus may reorder them.
    pub splits_replies: bool,
}

impl Default for Mailbox {
    fn default() -> Self {
        Self {
            window: [0; WINDOW_LENGTH],
            waiting: VecDeque::new(),
            unfinished: None,
            splits_replies: true,
        }
    }
}

impl Mailbox {
    #[inline]
    pub fn has_work(&self) -> bool {
        !self.waiting.is_empty() || self.unfinished.is_some()
    }

    /// Takes a register write if it is to the window.
    pub fn write(&mut self, offset: usize, value: u32) -> bool {
        let place = self
            .window
            .get_mut(offset.wrapping_sub(regs::HWRM_WINDOW)..);
        place
            .and_then(<[u8]>::first_chunk_mut)
            .map(|word| *word = value.to_le_bytes())
            .is_some()
    }

    pub fn trigger(&mut self, host: &mut Host, value: u32) {
        if value != 1 {
            host.violation(
                ViolationKind::Register,
                format!("the HWRM trigger got {value:#x}"),
            );
        } else if self.has_work() && !host.gate.has_held_up_commands() {
            let message = "an HWRM request came before the last was answered".to_owned();
            host.violation(ViolationKind::Order, message);
        }
        if self.waiting.len() < MAX_WAITING {
            self.waiting.push_back(self.window);
        }
    }

    /// Drops all requests, and says whether there were any.
    pub fn discard(&mut self) -> bool {
        self.unfinished = None;
        self.waiting.drain(..).count() > 0
    }
}

impl Session<'_> {
    /// Does the next thing for the oldest request, and says whether there was one.
    pub fn serve(&mut self) -> bool {
        if let Some(reply) = self.firmware.mailbox.unfinished.take() {
            self.finish(&reply);
            return true;
        }
        let Some(window) = self.firmware.mailbox.waiting.front().copied() else {
            return false;
        };
        let code = read_padded::<RequestHeader>(&window).req_type.get();
        let known = hwrm::COMMANDS.iter().find(|(known, _)| *known == code);
        let name = known.map_or_else(|| format!("{code:#06x}"), |(_, name)| (*name).to_owned());
        let admission = self.host.admit_command(Channel::Hwrm, &name);
        if admission == Admission::Wait {
            return false;
        }
        self.firmware.mailbox.waiting.pop_front();
        match self.fetch(&window) {
            Ok(request) => self.answer(&name, &window, &request, admission),
            // Without the request there is no address to reply to.
            Err(refusal) => drop(self.blame(&name, refusal)),
        }
        true
    }

    fn fetch(&mut self, window: &Window) -> Outcome<Vec<u8>> {
        let Some(short) = short_form(window) else {
            return Ok(window.to_vec());
        };
        let length = usize::from(short.size.get());
        require!(
            (size_of::<RequestHeader>()..=MAX_REQUEST_LENGTH).contains(&length),
            Command,
            "cannot be {length} bytes long"
        );
        let mut request = vec![0; length];
        self.host
            .memory
            .read(short.req_addr.get(), &mut request, "an HWRM request")?;
        let code = read_padded::<RequestHeader>(&request).req_type;
        require!(
            code == short.req_type,
            Command,
            "points to a request of type {code:#x}"
        );
        Ok(request)
    }

    fn answer(&mut self, name: &str, window: &Window, request: &[u8], admission: Admission) {
        let header: RequestHeader = read_padded(request);
        let outcome = match admission {
            Admission::Fail => Err(Refusal::plain(status::FAIL)),
            _ => self
                .check_envelope(window, &header)
                .and_then(|()| self.execute(header.req_type.get(), request)),
        };
        let (status, reply) = match outcome {
            Ok(reply) => (status::SUCCESS, reply),
            Err(refusal) => (
                self.blame(name, refusal),
                ErrorResponse::default().as_bytes().to_vec(),
            ),
        };
        let mut fields = hwrm::decode_request(request).map_or_else(
            || {
                let mut fields = Vec::new();
                header.decode_into("header", &mut fields);
                let body = request[size_of::<RequestHeader>()..].to_vec();
                fields.push(("body".to_owned(), Value::Bytes(body)));
                fields
            },
            |(_, fields)| fields,
        );
        let payload = self.firmware.payload.take();
        fields.extend(payload.map(|bytes| ("data".to_owned(), Value::Bytes(bytes))));
        self.host.log_command(Channel::Hwrm, name, fields, status);
        self.reply(header, status, reply);
    }

    fn check_envelope(&self, window: &Window, header: &RequestHeader) -> Outcome<()> {
        let may_be_inline =
            !requires_short_form(self.host.chip) || header.req_type == VerGetRequest::CODE;
        require!(
            may_be_inline || short_form(window).is_some(),
            Command,
            "was written to the window, though VER_GET asks for the short form"
        );
        let target = header.target_id;
        require!(
            target == hwrm::SELF_ID,
            Command,
            "is for target {target:#x}, not this function"
        );
        let ring = header.cmpl_ring.get();
        require!(
            ring == hwrm::NO_RING || self.ethernet.completion_rings.get(ring.into()).is_some(),
            Command,
            "is to complete on ring {ring}, which does not exist"
        );
        Ok(())
    }

    /// Records a refusal's violation, and returns its status.
    fn blame(&mut self, name: &str, refusal: Refusal) -> u16 {
        if let Some((kind, problem)) = refusal.violation {
            self.host.violation(kind, format!("{name}: {problem}"));
        }
        refusal.status
    }

    fn reply(&mut self, request: RequestHeader, status: u16, mut reply: Vec<u8>) {
        let header = ResponseHeader {
            error_code: status.into(),
            req_type: request.req_type,
            seq_id: request.seq_id,
            resp_len: (reply.len() as u16).into(),
        };
        reply[..size_of::<ResponseHeader>()].copy_from_slice(header.as_bytes());
        let (address, last) = (request.resp_addr.get(), reply.len() - 1);
        let is_split = self.firmware.mailbox.splits_replies;
        if is_split {
            reply.truncate(last);
        } else {
            reply[last] = hwrm::RESPONSE_VALID;
        }
        if self
            .host
            .memory
            .publish(address, &reply, 0, "an HWRM reply")
            .is_err()
        {
            return;
        }
        if is_split {
            let valid_address = address + last as u64;
            self.firmware.mailbox.unfinished = Some(Unfinished {
                valid_address,
                request,
            });
        } else {
            self.complete(&request);
        }
    }

    fn finish(&mut self, reply: &Unfinished) {
        let valid = [hwrm::RESPONSE_VALID];
        if self
            .host
            .memory
            .write(reply.valid_address, &valid, "an HWRM reply")
            .is_ok()
        {
            self.complete(&reply.request);
        }
    }

    fn complete(&mut self, request: &RequestHeader) {
        if let Some(ring) = self
            .ethernet
            .completion_rings
            .get_mut(request.cmpl_ring.into())
        {
            let entry = CommandDone {
                kind: kind::COMMAND_DONE.into(),
                sequence_id: request.seq_id,
                ..CommandDone::default()
            };
            ring.post(self.host, &[transmute!(entry)]);
        }
    }
}

fn short_form(window: &Window) -> Option<ShortRequest> {
    Some(read_padded::<ShortRequest>(window))
        .filter(|short| short.signature == ShortRequest::SIGNATURE)
}
