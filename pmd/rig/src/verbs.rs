//! Connected queue pairs.

use std::time::Duration;

use pmd::verbs::{Completion, QpOptions, QueuePair};

use crate::Net;

impl Net {
    /// Makes a reliable queue pair on each of two hosts, and connects them by hand.
    ///
    /// Neither host may have completions waiting.
    pub fn connect(&mut self, ends: [(usize, QpOptions); 2]) -> [QueuePair; 2] {
        let [first, second] = ends.map(|(host, options)| {
            let core = self[host].core();
            let qp = core.create_qp(options).expect("the QP is made");
            (host, qp, core.endpoint(qp).expect("the QP exists"))
        });
        for ((host, qp, _), (.., peer)) in [(first, second), (second, first)] {
            self[host]
                .core()
                .connect_qp(qp, peer)
                .expect("the QP is new");
        }
        let mut connected = 0;
        let both_connected = self.run_until(Duration::from_secs(5), |net| {
            for (host, ..) in [first, second] {
                let count = |completion| match completion {
                    Completion::Connected { .. } => connected += 1,
                    other => panic!("host {host} got {other:?} while connecting"),
                };
                net[host].core().poll_with(count).expect("the device works");
            }
            connected == 2
        });
        assert!(both_connected, "the QPs did not connect");
        [first.1, second.1]
    }
}
