//! The ends' own messages in parts, for when they do not fit in one datagram.

/// What a UDP datagram holds at the least path MTU, 256, less a part's header.
const PART_LEN: usize = 216;
/// The message's id, the part's index and the number of parts.
const HEADER_LEN: usize = 6;

/// The payloads that carry `message`. `id` tells it from the sender's last.
pub(super) fn split(id: u16, message: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let count = message.len().div_ceil(PART_LEN) as u16;
    (0..)
        .zip(message.chunks(PART_LEN))
        .map(move |(index, part)| {
            let header = [id, index, count].map(u16::to_be_bytes);
            [header.as_flattened(), part].concat()
        })
}

/// The parts of one message so far. Those that were lost come when it is repeated.
#[derive(Default)]
pub(super) struct Assembly {
    id: u16,
    parts: Vec<Option<Vec<u8>>>,
}

impl Assembly {
    /// Takes a payload, and gives the message if that completes it.
    pub(super) fn add(&mut self, payload: &[u8]) -> Option<Vec<u8>> {
        let (header, part) = payload.split_first_chunk::<HEADER_LEN>()?;
        let [id, index, count] =
            [0, 2, 4].map(|at| u16::from_be_bytes([header[at], header[at + 1]]));
        if (id, usize::from(count)) != (self.id, self.parts.len()) {
            (self.id, self.parts) = (id, vec![None; count.into()]);
        }
        *self.parts.get_mut(usize::from(index))? = Some(part.to_vec());
        let is_whole = self.parts.iter().all(Option::is_some);
        is_whole.then(|| self.parts.drain(..).flatten().flatten().collect())
    }
}
