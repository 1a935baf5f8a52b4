//! Defaults that grow on demand, or name the setting to raise.

use pmd::ErrorKind;
use pmd::verbs::{Completion, QpOptions, Request};

use crate::pair::{A, B, on_both_chips, on_both_chips_with};

#[test]
fn a_core_has_1024_default_qps_and_loses_no_completion_as_its_cq_grows() {
    on_both_chips_with(
        |net, host| net.builder(host).queue_pairs(4096),
        |pair| {
            let [a, b] = pair.connect(QpOptions::reliable());
            for count in 2..=1024_u32 {
                // The CQ grows just after each power of two.
                let sends = (count - 1).is_power_of_two();
                if sends {
                    pair.fill(B, b, 1, 8);
                    pair.post(A, a, Request::send(), &count.to_le_bytes());
                    pair.net.run_for(std::time::Duration::from_millis(5));
                }
                pair.core(B).create_qp(QpOptions::reliable()).unwrap();
                if sends {
                    assert_eq!(pair.message(B).1, count.to_le_bytes());
                }
            }
            let error = pair.core(B).create_qp(QpOptions::reliable()).unwrap_err();
            assert!(
                error.to_string().contains("NicBuilder::work_requests"),
                "{error}"
            );
        },
    );
}

#[test]
fn try_fill_gives_ids_or_names_the_pool_that_falls_short() {
    on_both_chips(|pair| {
        let [a, b] = pair.connect(QpOptions::reliable().receive_depth(600));
        let mut receives = pair.core(B).receives(b).unwrap();
        for (count, capacity, kind, remedy) in [
            (600, 4096, ErrorKind::Exhausted, "NicBuilder::buffers"),
            (16, 8192, ErrorKind::Exhausted, "NicBuilder::large_buffers"),
            (1, usize::MAX, ErrorKind::InvalidInput, "slices of a region"),
        ] {
            let error = receives.try_fill(0, count, capacity).unwrap_err();
            assert!(
                error.kind() == kind && error.to_string().contains(remedy),
                "{error}"
            );
            assert_eq!(receives.room(), 600);
        }
        assert_eq!(receives.try_fill(40, 2, 64).unwrap(), 2);
        drop(receives);
        for id in [40, 41] {
            pair.post(A, a, Request::send(), b"x");
            assert!(matches!(pair.next(B), Completion::Received { id: got, .. } if got == id));
        }
    });
}

#[test]
fn a_rejected_packet_in_an_anyhow_error_returns_to_its_pool_only_on_its_own_thread() {
    on_both_chips(|pair| {
        let qp = pair.core(A).create_qp(QpOptions::datagram(1)).unwrap();
        let post = |core: &mut pmd::Core| -> anyhow::Result<()> {
            let packet = core.alloc(8).unwrap();
            Ok(core.sends(qp)?.post(Request::send(), packet)?)
        };
        drop(post(pair.core(A)).unwrap_err());
        pair.assert_at_rest(A);

        let error = post(pair.core(A)).unwrap_err();
        let message = std::thread::spawn(move || error.to_string())
            .join()
            .unwrap();
        assert!(message.contains("Request::send_to"), "{message}");
        pair.settle();
        let buffers = pair.net[A].hub.stats().total.buffers;
        assert_eq!(buffers.free, buffers.total - 1);
    });
}
