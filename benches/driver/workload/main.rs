//! Traffic for callgrind: `workload KIND CHIP BATCH [PEERS]` prints how many messages it carried.
//! `workload ipoib-memory CHIP PEERS` prints the bytes that each connected peer takes.
//!
//! Every call into the library that the traffic needs is inside a function named `measured_*`: one
//! turn of an application's loop. It polls only when the completions are already waiting.

mod ipoib;
mod verbs;

use std::process::ExitCode;

use pmd::Mode;

/// The size of each message or packet.
const MESSAGE_LEN: usize = 64;
/// Enough to go round every ring, so that wraps, CQ doorbells and pacing count.
const MESSAGES: usize = 32_768;

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let words: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let numbers: Vec<usize> = words
        .iter()
        .skip(2)
        .map_while(|word| word.parse().ok())
        .collect();
    let messages = match (&words[..], &numbers[..]) {
        (["rc", chip, _], [1]) => verbs::with_regions::<1>(chip),
        (["rc", chip, _], [32]) => verbs::with_regions::<32>(chip),
        (["rc-packets", chip, _], &[batch]) => verbs::with_packets(chip, batch),
        (["ipoib-ud", chip, _, _], &[batch, peers]) => {
            ipoib::run(chip, Mode::Datagram, batch, peers)
        }
        (["ipoib-cm", chip, _, _], &[batch, peers]) => {
            ipoib::run(chip, Mode::Connected, batch, peers)
        }
        (["ipoib-memory", chip, _], &[peers]) => ipoib::memory_per_peer(chip, peers),
        _ => {
            eprintln!(
                "usage: workload rc|rc-packets CHIP 1|32, ipoib-ud|ipoib-cm CHIP BATCH PEERS, \
                 or ipoib-memory CHIP PEERS"
            );
            return ExitCode::from(2);
        }
    };
    println!("{messages}");
    ExitCode::SUCCESS
}
