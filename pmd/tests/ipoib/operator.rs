//! What `pmd-ctl` sees and does, through a real control socket.

use std::thread;

use bnxt_diag::control::Client;
use bnxt_diag::{Layer, PingOutcome};

use super::*;

#[test]
fn neighbours_show_their_peer_and_transport() {
    for (mode, transport, mtu) in [(Mode::Datagram, "ud", 4092), (Mode::Connected, "cm", 65520)] {
        let mut net = star("p5", mode, 1);
        carries(&mut net, 0, (1, v4(1)), 1, 8);
        Flow::new(v4(9), 1, 8).offer(net[0].core());
        net.run_for(seconds(1));
        let neighbours = net[0].hub.neighbours();
        let entry = |address| {
            neighbours
                .iter()
                .find(|entry| (entry.layer, entry.address) == (Layer::Ipoib, address))
                .unwrap()
        };
        let known = entry(v4(1));
        assert_eq!(
            (
                &*known.state,
                known.peer,
                known.transport.as_deref(),
                known.mtu
            ),
            ("reachable", Some(underlay(1)), Some(transport), Some(mtu))
        );
        assert_eq!(
            (&*entry(v6(1)).state, &*entry(v4(9)).state),
            ("stale", "incomplete")
        );
        let status = net[0].hub.status();
        assert_eq!(
            (status.mode.as_deref(), status.mtu),
            (Some(transport), Some(mtu))
        );
    }
}

#[test]
fn ping_is_sent_timed_and_kept_from_the_application() {
    for mode in MODES {
        let (mut net, folder) = (Net::new("p7"), tempfile::tempdir().unwrap());
        let socket = folder.path().join("control");
        let builder = with_link(net.builder(0), link(0, mode))
            .cpus([0, 1])
            .control_socket_at(&socket);
        net.start(0, builder);
        start(
            &mut net,
            1,
            link(1, mode).peer(underlay(0)).answer_ping(true),
        );
        net.run_for(MOMENT);
        let targets = [
            (v4(1), 56),
            (v6(1), 4000),
            (v4(0), 0),
            (underlay(1), 56),
            (v4(1), 65_500),
        ];
        let operator = thread::spawn(move || {
            let mut client = Client::connect(socket).unwrap();
            targets.map(|(to, size)| client.ping(to, size, seconds(10)).unwrap().unwrap())
        });
        while !operator.is_finished() {
            net.step();
        }
        let [
            replies @ ..,
            PingOutcome::Failed(off_link),
            PingOutcome::Failed(too_long),
        ] = operator.join().unwrap()
        else {
            panic!("the last two cannot be sent");
        };
        assert!(
            replies
                .iter()
                .all(|outcome| matches!(outcome, PingOutcome::Reply(time) if *time < MOMENT)),
            "{replies:?}"
        );
        assert!(off_link.contains("outside the IPoIB link") && too_long.contains("do not fit"));
        assert!(
            net[0]
                .cores
                .iter_mut()
                .all(|core| take_all(core).is_empty())
        );
    }
}

#[test]
fn a_capture_has_both_directions() {
    let (mut net, folder) = (star("p5", Mode::Connected, 0), tempfile::tempdir().unwrap());
    let socket = folder.path().join("control");
    let builder = with_link(net.builder(1), link(1, Mode::Connected).peer(underlay(0)));
    net.start(1, builder.control_socket_at(&socket));
    carries(&mut net, 1, (0, v4(0)), 5, 8);
    let mut client = Client::connect(socket).unwrap();
    client.start_capture(128).unwrap();
    carries(&mut net, 1, (0, v4(0)), 3, 8);
    carries(&mut net, 0, (1, v6(1)), 2, 8);
    assert_eq!(client.read_capture().unwrap().packets.len(), 5);
}
