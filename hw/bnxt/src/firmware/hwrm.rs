//! HWRM, the channel to the card's main firmware: one request at a time, answered by DMA.

use std::time::Duration;

use bnxt_dma::{DmaBuf, DmaSpace, PAGE_SIZE};
use bnxt_hsi::hwrm::{
    COPROCESSOR_ID, Command, DEFAULT_WINDOW_LENGTH, FuncResetRequest, FwResetRequest,
    INTERFACE_VERSION, NO_RING, RequestHeader, ResponseHeader, SELF_ID, ShortRequest,
    VerGetRequest, VerGetResponse, read_padded, status,
};
use bnxt_hsi::regs::{COPROCESSOR_TRIGGER, COPROCESSOR_WINDOW, HWRM_TRIGGER, HWRM_WINDOW};
use zerocopy::IntoBytes;

use super::{BUG_REMEDY, Firmware, Outcome, RESOURCES_REMEDY};
use crate::{Error, Failure};

const REQUEST_AT: usize = 0;
const REPLY_AT: usize = PAGE_SIZE;
const WORD: usize = size_of::<u32>();

/// For each `VER_GET` while firmware may still be starting.
const FIRST_TIMEOUT: Duration = Duration::from_millis(500);
/// Between those attempts.
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// How long firmware may take to start, after a reset of the function or of itself.
const READY_TIMEOUT: Duration = Duration::from_secs(10);
/// Replaces a shorter timeout of firmware's: other functions can keep it busy.
const MIN_TIMEOUT: Duration = Duration::from_secs(3);
/// For `FUNC_RESET`, which may have to destroy all the QPs of a driver that was killed.
const RESET_TIMEOUT: Duration = Duration::from_secs(40);
/// For a RoCE command, if firmware does not say how long its slowest command takes.
const DEFAULT_LONGEST_TIMEOUT: Duration = Duration::from_secs(40);
/// Replaces a longer one of firmware's.
const MAX_LONGEST_TIMEOUT: Duration = Duration::from_secs(300);
/// After this many unanswered requests, each of which costs a buffer, the device is given up.
const MAX_UNANSWERED: u32 = 3;

pub(super) struct Mailbox {
    /// The request, for the short form, and the reply.
    buffer: DmaBuf,
    sequence: u16,
    window: usize,
    max_request: usize,
    always_short: bool,
    timeout: Duration,
    /// For the slowest commands, such as destroying a QP just after the link has changed.
    pub(super) longest_timeout: Duration,
    pub(super) has_coprocessor: bool,
    unanswered: u32,
}

impl Mailbox {
    pub(super) fn new(dma: &DmaSpace) -> Result<Self, Error> {
        Ok(Self {
            buffer: Self::new_buffer(dma)?,
            sequence: 0,
            window: DEFAULT_WINDOW_LENGTH,
            max_request: DEFAULT_WINDOW_LENGTH,
            always_short: false,
            timeout: FIRST_TIMEOUT,
            longest_timeout: DEFAULT_LONGEST_TIMEOUT,
            has_coprocessor: false,
            unanswered: 0,
        })
    }

    fn new_buffer(dma: &DmaSpace) -> Result<DmaBuf, Error> {
        Ok(dma.alloc(REPLY_AT + PAGE_SIZE, "firmware commands")?)
    }

    fn adopt(&mut self, version: &VerGetResponse) {
        const SHORT_ONLY: u32 = VerGetResponse::DEV_CAPS_CFG_SHORT_CMD_SUPPORTED
            | VerGetResponse::DEV_CAPS_CFG_SHORT_CMD_REQUIRED;
        let words = |length: u16| usize::from(length) / WORD * WORD;
        self.window =
            words(version.max_req_win_len.get()).clamp(size_of::<ShortRequest>(), HWRM_TRIGGER);
        self.max_request = words(version.max_ext_req_len.get())
            .max(self.window)
            .max(DEFAULT_WINDOW_LENGTH);
        self.always_short = version.dev_caps_cfg.get() & SHORT_ONLY == SHORT_ONLY;
        self.timeout = Duration::from_millis(version.def_req_timeout.get().into()).max(MIN_TIMEOUT);
        self.longest_timeout = match version.max_req_timeout.get() {
            0 => DEFAULT_LONGEST_TIMEOUT,
            seconds => Duration::from_secs(seconds.into()).clamp(MIN_TIMEOUT, MAX_LONGEST_TIMEOUT),
        };
        self.has_coprocessor =
            version.dev_caps_cfg.get() & VerGetResponse::DEV_CAPS_CFG_KONG_MB_CHNL_SUPPORTED != 0;
    }

    /// The bytes for the window. `request` has all but its header.
    fn frame(&mut self, code: u16, target: u16, request: &[u8]) -> Vec<u8> {
        self.sequence = self.sequence.wrapping_add(1);
        let header = RequestHeader {
            req_type: code.into(),
            cmpl_ring: NO_RING.into(),
            seq_id: self.sequence.into(),
            target_id: target.into(),
            resp_addr: (self.buffer.iova() + REPLY_AT as u64).into(),
        };
        [header.as_bytes(), &request[size_of::<RequestHeader>()..]].concat()
    }

    /// The whole reply to the latest request, once it is there.
    fn reply(&self) -> Option<Vec<u8>> {
        let header = self.buffer.load_u64(REPLY_AT).to_le_bytes();
        let header: ResponseHeader = read_padded(&header);
        let length = usize::from(header.resp_len.get());
        let plausible = size_of::<ResponseHeader>() < length && length <= PAGE_SIZE;
        if !plausible
            || header.seq_id != self.sequence
            || self.buffer.load_u8(REPLY_AT + length - 1) == 0
        {
            return None;
        }
        // Without the valid byte: where an old firmware has it, a newer layout has a field.
        let mut reply = vec![0; length - 1];
        self.buffer.copy_out(REPLY_AT, &mut reply);
        Some(reply)
    }
}

impl Firmware {
    /// Waits until firmware answers and says that it is ready, and learns its message sizes.
    pub(crate) fn greet(&mut self) -> Result<VerGetResponse, Error> {
        let [hwrm_intf_maj, hwrm_intf_min, hwrm_intf_upd] = INTERFACE_VERSION;
        let request = VerGetRequest {
            hwrm_intf_maj,
            hwrm_intf_min,
            hwrm_intf_upd,
            ..Default::default()
        };
        let deadline = self.now() + READY_TIMEOUT;
        loop {
            match self.exchange(request, FIRST_TIMEOUT) {
                Ok(version) if version.flags & VerGetResponse::FLAGS_DEV_NOT_RDY == 0 => {
                    self.hwrm.adopt(&version);
                    self.locate_status();
                    return Ok(version);
                }
                Ok(_) | Err(Error::Timeout { .. } | Error::Refused { .. })
                    if self.now() < deadline =>
                {
                    self.wait(RETRY_PAUSE, |_| None::<()>)?;
                }
                Ok(_) => return Err(self.not_ready("says that it is not ready")),
                Err(Error::Timeout { .. }) => return Err(self.not_ready("does not answer VER_GET")),
                Err(error) => return Err(error),
            }
        }
    }

    fn not_ready(&mut self, symptom: &str) -> Error {
        self.locate_status();
        let status = self.describe_status();
        self.unsupported(
            format!("after {READY_TIMEOUT:?} firmware still {symptom}, and its status word shows that it {status}"),
            "If firmware is running, its replies do not reach memory: look for IOMMU faults in \
             `dmesg`. Otherwise wait, or turn the server off and on",
        )
    }

    /// Has firmware free all that an earlier driver left.
    pub(crate) fn reset_function(&mut self) -> Result<(), Error> {
        self.exchange(FuncResetRequest::default(), RESET_TIMEOUT)
            .map(drop)
    }

    /// Has the coprocessor reset the chip. The card cannot reach memory by now, so it cannot reply.
    pub(super) fn ask_coprocessor_for_reset(&mut self) {
        let request = FwResetRequest {
            embedded_proc_type: FwResetRequest::EMBEDDED_PROC_TYPE_CHIP,
            selfrst_status: FwResetRequest::SELFRST_STATUS_SELFRSTASAP,
            flags: FwResetRequest::FLAGS_RESET_GRACEFUL,
            ..Default::default()
        };
        let mut window =
            (self.hwrm).frame(FwResetRequest::CODE, COPROCESSOR_ID, request.as_bytes());
        window.resize(self.hwrm.window, 0);
        self.write_words(COPROCESSOR_WINDOW, &window);
        self.control.write32(COPROCESSOR_TRIGGER, 1);
    }

    /// Sends a request, whose header is filled in here, and waits for its reply.
    pub(crate) fn call<C>(&mut self, request: C) -> Result<C::Response, Error>
    where
        C: Command<Response: Send> + Send + 'static,
    {
        let result = self.exchange(request, self.hwrm.timeout);
        if let Err(Error::Timeout { .. }) = result {
            self.hwrm.unanswered += 1;
            if self.hwrm.unanswered == MAX_UNANSWERED {
                self.fail(Failure::Stalled(C::NAME));
            }
        }
        result
    }

    fn exchange<C>(&mut self, request: C, timeout: Duration) -> Result<C::Response, Error>
    where
        C: Command<Response: Send> + Send + 'static,
    {
        self.check_alive()?;
        let outcome = self
            .submit(C::CODE, request.as_bytes(), timeout)
            .map(|reply| {
                let Some(reply) = reply else {
                    return Outcome::TimedOut(timeout);
                };
                match read_padded::<ResponseHeader>(&reply).error_code.get() {
                    status::SUCCESS => Outcome::Answered(read_padded::<C::Response>(&reply)),
                    status => Outcome::Refused {
                        status,
                        reason: status::describe(status),
                        remedy: remedy(status),
                    },
                }
            });
        self.conclude(C::NAME, Box::new(request), outcome, |reply| {
            Box::new(*reply)
        })
    }

    fn submit(
        &mut self,
        code: u16,
        request: &[u8],
        timeout: Duration,
    ) -> Result<Option<Vec<u8>>, Error> {
        // Requests have grown at their ends, so an older firmware takes the part that it knows.
        let (request, unknown) = request.split_at(request.len().min(self.hwrm.max_request));
        if unknown.iter().any(|&byte| byte != 0) {
            return Err(self.implausible(format!(
                "firmware takes requests of only {} bytes",
                request.len()
            )));
        }
        let mailbox = &mut self.hwrm;
        let mut window = mailbox.frame(code, SELF_ID, request);
        if mailbox.always_short || window.len() > mailbox.window {
            mailbox.buffer.copy_in(REQUEST_AT, &window);
            let short = ShortRequest {
                req_type: code.into(),
                signature: ShortRequest::SIGNATURE.into(),
                size: (window.len() as u16).into(),
                req_addr: (mailbox.buffer.iova() + REQUEST_AT as u64).into(),
                ..Default::default()
            };
            window = short.as_bytes().into();
        } else {
            window.resize(mailbox.window, 0);
        }
        mailbox.buffer.fill(REPLY_AT, PAGE_SIZE, 0);
        self.write_words(HWRM_WINDOW, &window);
        self.control.write32(HWRM_TRIGGER, 1);

        let reply = self.wait(timeout, |firmware| firmware.hwrm.reply())?;
        if reply.is_none() {
            // The reply may still come: the old buffer is dropped, and so never used again.
            self.hwrm.buffer = Mailbox::new_buffer(&self.dma)
                .inspect_err(|_| self.fail(Failure::Stalled("a request")))?;
        }
        Ok(reply)
    }

    pub(super) fn write_words(&self, offset: usize, bytes: &[u8]) {
        for (index, word) in bytes.as_chunks::<WORD>().0.iter().enumerate() {
            self.control
                .write32(offset + index * WORD, u32::from_le_bytes(*word));
        }
    }
}

fn remedy(status: u16) -> &'static str {
    match status {
        status::RESOURCE_ALLOC_ERROR => RESOURCES_REMEDY,
        status::RESOURCE_ACCESS_DENIED => {
            "Use the function that owns the port, or allow it in the card's firmware settings"
        }
        status::PF_UNAVAILABLE => {
            "Load bnxt_en and bnxt_re, and bring up the physical function's interface, which \
             `pmd-ctl devices` shows"
        }
        status::HOT_RESET_PROGRESS | status::BUSY | status::RESOURCE_LOCKED => {
            "Try again in a few seconds"
        }
        _ => BUG_REMEDY,
    }
}
