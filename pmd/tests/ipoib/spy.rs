//! Reading, changing and forging what a software NIC sends.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use bnxt_ibcm::mad::{Mad, Message};
use bnxt_roce::{Envelope, Flow, Header, Packet};
use bnxt_sim::Card;
use bnxt_sim::wire::Verdict;

/// A RoCE frame, taken apart.
#[derive(Clone)]
pub struct Frame {
    pub flow: Flow,
    pub header: Header,
    pub payload: Vec<u8>,
}

impl Frame {
    pub fn management(&self) -> Option<Message> {
        let mad = Mad::parse(&self.payload)
            .ok()
            .filter(|_| self.header.dest_qpn == bnxt_ibcm::GSI_QPN);
        mad.map(|mad| mad.message)
    }

    pub fn encode(&self) -> Vec<u8> {
        let envelope = Envelope::new(&self.flow);
        let mut frame = vec![0; envelope.frame_length(self.header.opcode, self.payload.len())];
        let fill = |room: &mut [u8]| {
            room.copy_from_slice(&self.payload);
            Ok::<_, Infallible>(())
        };
        let Ok(()) = envelope.write(&mut frame, &self.header, self.payload.len(), fill);
        frame
    }
}

/// The RoCE frames that a card has sent, the lost ones included.
pub struct Spy(Arc<Mutex<Vec<Frame>>>);

impl Spy {
    pub fn on(card: &Card) -> Self {
        Self::deciding(card, |_| Verdict::Pass)
    }

    pub fn deciding(
        card: &Card,
        mut decide: impl FnMut(&Frame) -> Verdict + Send + 'static,
    ) -> Self {
        let frames = Arc::<Mutex<Vec<Frame>>>::default();
        let seen = Arc::clone(&frames);
        card.set_tap(Some(Box::new(move |bytes| {
            let Ok(packet) = Packet::parse(bytes) else {
                return Verdict::Pass;
            };
            let frame = Frame {
                flow: packet.flow(),
                header: packet.header,
                payload: packet.payload.into(),
            };
            let verdict = decide(&frame);
            seen.lock().unwrap().push(frame);
            verdict
        })));
        Self(frames)
    }

    pub fn frames(&self) -> Vec<Frame> {
        self.0.lock().unwrap().clone()
    }

    /// The last frame whose payload starts with this EtherType.
    pub fn last_with(&self, ether_type: u16) -> Frame {
        self.frames()
            .into_iter()
            .rfind(|frame| frame.payload.starts_with(&ether_type.to_be_bytes()))
            .unwrap()
    }

    pub fn management(&self) -> Vec<Message> {
        self.frames().iter().filter_map(Frame::management).collect()
    }
}
