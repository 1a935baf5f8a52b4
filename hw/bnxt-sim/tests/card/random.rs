//! Whatever a host writes, the card does not panic, comes to rest, and works after a reset.

use bnxt_hsi::doorbell::Doorbell;
use bnxt_hsi::hwrm::{COMMANDS, RequestHeader};
use bnxt_hsi::l2::ENTRY_SIZE;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::bench::{Bench, MAC, RING_LENGTH, Rings};

/// Eight bytes of a request or descriptor. Few random ones would get past the first check.
#[derive(Clone, Debug)]
enum Word {
    Plain(u64),
    Halves([Half; 4]),
    Address(u16),
}

#[derive(Clone, Debug)]
enum Half {
    Plain(u16),
    Id(Index),
}

#[derive(Clone, Debug)]
enum Action {
    Register {
        offset: usize,
        value: u32,
    },
    Config {
        offset: u16,
        bytes: Vec<u8>,
    },
    Doorbell {
        kind: u8,
        path: u8,
        ring: Index,
        low: u32,
        page: usize,
    },
    Command {
        code: u16,
        body: Vec<Word>,
    },
    /// A command that worked during bring-up, with one word changed.
    Replay {
        which: Index,
        place: Index,
        word: Word,
    },
    Descriptor {
        is_tx: bool,
        index: usize,
        words: [Word; 2],
    },
    Frame(Vec<u8>),
}

fn word() -> impl Strategy<Value = Word> + Clone {
    let half = prop_oneof![
        3 => Just(Half::Plain(0)),
        2 => (0..600u16).prop_map(Half::Plain),
        1 => any::<u16>().prop_map(Half::Plain),
        1 => Just(Half::Plain(u16::MAX)),
        2 => any::<Index>().prop_map(Half::Id),
    ];
    prop_oneof![
        1 => select(vec![0, u64::MAX, u64::MAX - 0xfff]).prop_map(Word::Plain),
        1 => any::<u64>().prop_map(Word::Plain),
        4 => proptest::array::uniform4(half).prop_map(Word::Halves),
        2 => (0..4096u16).prop_map(Word::Address),
    ]
}

fn action() -> impl Strategy<Value = Action> {
    let offset = prop_oneof![
        0..0x110usize,
        0x400..0x410usize,
        0x600..0x710usize,
        0..0x1_0000usize
    ];
    let value = || prop_oneof![0..=RING_LENGTH, any::<u32>()];
    prop_oneof![
        3 => (offset, value()).prop_map(|(offset, value)| Action::Register { offset: offset & !3, value }),
        1 => (0..0x1010u16, vec(any::<u8>(), 0..8)).prop_map(|(offset, bytes)| Action::Config { offset, bytes }),
        6 => (0..16u8, 0..3u8, any::<Index>(), value(), select(vec![0, 0, 0, 8, 4096]))
            .prop_map(|(kind, path, ring, low, page)| Action::Doorbell { kind, path, ring, low, page }),
        6 => (select(COMMANDS), prop_oneof![4 => vec(word(), 0..5), 1 => vec(word(), 0..42)]).prop_map(|((code, _), body)| Action::Command { code, body }),
        6 => (any::<Index>(), any::<Index>(), word()).prop_map(|(which, place, word)| Action::Replay { which, place, word }),
        4 => (any::<bool>(), 0..4usize, [word(), word()])
            .prop_map(|(is_tx, index, words)| Action::Descriptor { is_tx, index, words }),
        2 => vec(any::<u8>(), 0..400).prop_map(Action::Frame),
    ]
}

struct Target {
    bench: Bench,
    rings: Rings,
    scratch: u64,
    /// The requests of bring-up.
    history: Vec<Vec<u8>>,
}

impl Target {
    fn id(&self, index: Index) -> u16 {
        let Rings {
            stat_context,
            nq,
            completions,
            tx,
            rx,
            vnic,
        } = &self.rings;
        *index.get(&[
            *stat_context as u16,
            nq.id,
            completions.id,
            tx.id,
            rx.id,
            *vnic,
        ])
    }

    fn bytes(&self, words: &[Word]) -> Vec<u8> {
        let half = |half: &Half| match *half {
            Half::Plain(value) => value.to_le_bytes(),
            Half::Id(index) => self.id(index).to_le_bytes(),
        };
        let bytes = |word: &Word| match word {
            Word::Plain(value) => value.to_le_bytes().to_vec(),
            Word::Halves(halves) => halves.iter().flat_map(half).collect(),
            Word::Address(offset) => (self.scratch + u64::from(*offset)).to_le_bytes().to_vec(),
        };
        words.iter().flat_map(bytes).collect()
    }

    fn act(&mut self, action: Action) {
        const HEADER: usize = size_of::<RequestHeader>();
        match action {
            Action::Register { offset, value } => self.bench.registers.write32(offset, value),
            Action::Config { offset, bytes } => {
                self.bench.function.write_config(offset, &bytes).unwrap()
            }
            Action::Doorbell {
                kind,
                path,
                ring,
                low,
                page,
            } => {
                let high = u64::from(kind) << 28 | u64::from(path) << 24 | u64::from(self.id(ring));
                let doorbell = Doorbell(high << 32 | u64::from(low)).with_valid(true);
                let register = self
                    .bench
                    .doorbells
                    .doorbell(self.bench.doorbell_page + page);
                register.unwrap().ring(doorbell.0);
            }
            Action::Command { code, body } => {
                self.bench
                    .submit(code, &[&[0; HEADER][..], &self.bytes(&body)].concat());
            }
            Action::Replay { which, place, word } => {
                let mut request = which.get(&self.history).clone();
                let start = place.index(request.len() / 8) * 8;
                let code = u16::from_le_bytes([request[0], request[1]]);
                request[start..start + 8].copy_from_slice(&self.bytes(&[word]));
                self.bench.submit(code, &request);
            }
            Action::Descriptor {
                is_tx,
                index,
                words,
            } => {
                let ring = if is_tx {
                    &self.rings.tx
                } else {
                    &self.rings.rx
                };
                ring.memory.copy_in(index * ENTRY_SIZE, &self.bytes(&words));
            }
            Action::Frame(rest) => self.bench.card.inject_frame(&[&MAC[..], &rest].concat()),
        }
        self.bench.pass(10);
    }
}

proptest! {
    #[test]
    fn a_reset_undoes_any_abuse(chip in select(vec!["p5", "p7"]), actions in vec(action(), 1..50)) {
        let mut bench = Bench::new(&format!("chip={chip}"));
        let rings = bench.bring_up();
        let (scratch, history) = (bench.alloc(1 << 17).iova(), bench.history.take());
        let mut target = Target { bench, rings, scratch, history };
        for action in actions {
            target.act(action);
        }
        let mut bench = target.bench;
        let violations = bench.card.counters().violations;
        bench.function.reset().unwrap();
        bench.function.set_bus_master(true).unwrap();
        bench.bring_up();
        prop_assert_eq!(bench.card.counters().violations, violations);
    }
}
