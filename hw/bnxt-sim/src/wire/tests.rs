use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use super::*;

const BROADCAST: Mac = [0xff; 6];

fn mac(host: u16) -> Mac {
    let [high, low] = host.to_be_bytes();
    [2, 0, 0, 0, high, low]
}

fn plug(medium: &Medium, host: u16) -> Port {
    Port::open(&Config {
        medium: medium.clone(),
        mac: mac(host),
        ..Config::default()
    })
    .unwrap()
}

fn switch<const N: usize>(name: &str) -> [Port; N] {
    std::array::from_fn(|host| plug(&Medium::Switch(name.into()), host as u16))
}

/// An IPv4 frame that carries `number`, with a length that depends on it.
fn frame(destination: Mac, source: Mac, number: u32) -> Vec<u8> {
    let mut frame = [&destination[..], &source, &[8, 0], &number.to_be_bytes()].concat();
    frame.resize(60 + number as usize * 97 % 9000, number as u8);
    frame
}

fn drain(port: &mut Port) -> Vec<Vec<u8>> {
    let mut frames = Vec::new();
    port.rx
        .poll(usize::MAX, |frame| frames.push(frame.to_vec()));
    frames
}

#[test]
fn a_switch_floods_until_it_has_learned() {
    let [mut a, mut b, mut c] = switch("learning");
    let (stranger, broadcast) = (frame(mac(9), mac(0), 1), frame(BROADCAST, mac(9), 2));
    assert!(a.tx.send(&stranger) && b.tx.send(&broadcast) && a.tx.send(&stranger));
    assert_eq!(drain(&mut a), [&broadcast[..]]);
    assert_eq!(drain(&mut b), [&stranger[..], &stranger]);
    assert_eq!(drain(&mut c), [stranger, broadcast]);
}

#[test]
fn a_switch_follows_a_host_that_restarts() {
    let [mut a, b] = switch("restart");
    let hello = frame(mac(1), mac(0), 1);
    assert!(a.tx.send(&hello));
    drop(b);
    let mut b = plug(&Medium::Switch("restart".into()), 1);
    assert!(a.tx.send(&hello));
    assert_eq!(drain(&mut b), [hello]);
}

#[test]
fn a_switch_serves_a_thousand_ports() {
    let medium = Medium::Switch("thousand".into());
    let mut ports: Vec<_> = (0..1000).map(|host| plug(&medium, host)).collect();
    assert!((1..1000).all(|host| ports[0].tx.send(&frame(mac(host), mac(0), host.into()))));
    for host in 1..1000 {
        assert_eq!(
            drain(&mut ports[usize::from(host)]),
            [frame(mac(host), mac(0), host.into())]
        );
    }
}

#[test]
fn two_senders_on_threads_lose_nothing() {
    const EACH: u32 = 3000;
    let [mut sink, a, b] = switch("threads");
    let start = Instant::now();
    std::thread::scope(|scope| {
        for (host, mut port) in [(1, a), (2, b)] {
            scope.spawn(move || {
                for frame in (0..EACH).map(|number| frame(mac(0), mac(host), number)) {
                    while port
                        .tx
                        .reserve(mac(0), frame.len())
                        .map(|room| room.copy_from_slice(&frame))
                        .is_none()
                    {
                        port.tx.flush(start);
                        std::thread::yield_now();
                    }
                    port.tx.commit();
                }
                port.tx.flush(start);
            });
        }
        let mut next = [EACH, 0, 0];
        while next != [EACH; 3] {
            sink.rx.poll(16, |got| {
                let host = got[11];
                assert_eq!(
                    got,
                    frame(mac(0), mac(host.into()), next[usize::from(host)])
                );
                next[usize::from(host)] += 1;
            });
            std::thread::yield_now();
        }
    });
}

#[test]
fn a_stuck_port_pushes_back_and_is_then_given_up() {
    let [mut a, mut b] = switch("stuck");
    let (start, big) = (Instant::now(), frame(mac(1), mac(0), 90));
    a.tx.flush(start);
    let accepted = (0..1000).take_while(|_| a.tx.send(&big)).count();
    assert!(accepted < 1000 && a.tx.counters().discarded == 0);
    a.tx.flush(start + STALL_LIMIT);
    assert!((0..10).all(|_| a.tx.send(&big)));
    assert_eq!(
        (drain(&mut b).len() as u64 + a.tx.counters().discarded),
        accepted as u64 + 10
    );
    assert!(a.tx.counters().discarded > 0 && a.tx.send(&big));
    assert_eq!(drain(&mut b), [big]);
}

#[test]
fn faults_repeat_with_the_seed_and_add_up() {
    let run = |seed| {
        let medium = Medium::Switch("faults".into());
        let faults = Faults {
            loss: 0.1,
            reorder: 0.1,
            dup: 0.1,
            corrupt: 0.1,
        };
        let mut a = Port::open(&Config {
            medium: medium.clone(),
            faults,
            seed,
            ..Config::default()
        })
        .unwrap();
        let (mut b, mut got) = (plug(&medium, 1), Vec::new());
        for number in 0..500 {
            assert!(a.tx.send(&frame(mac(1), mac(0), number)));
            got.extend(drain(&mut b));
        }
        a.tx.flush(Instant::now() + STALL_LIMIT);
        got.extend(drain(&mut b));
        let counters = a.tx.counters();
        assert_eq!(
            got.len() as u64,
            counters.sent - counters.lost + counters.duplicated
        );
        let hits = [
            counters.lost,
            counters.reordered,
            counters.duplicated,
            counters.corrupted,
        ];
        assert!(
            hits.iter().all(|hits| (20..80).contains(hits)),
            "{counters:?}"
        );
        got
    };
    assert!(run(1) == run(1) && run(1) != run(2));
}

#[test]
fn a_tap_chooses_frames_and_a_link_that_is_down_loses_them() {
    let [mut a, mut b] = switch("tap");
    let mut verdicts = [Verdict::Drop, Verdict::Delay, Verdict::Duplicate].into_iter();
    a.tx.set_tap(Some(Box::new(move |_| {
        verdicts.next().unwrap_or(Verdict::Pass)
    })));
    let numbered = |number| frame(mac(1), mac(0), number);
    assert!((0..4).all(|number| a.tx.send(&numbered(number))));
    b.rx.inject(&numbered(9));
    assert_eq!(
        [drain(&mut b), drain(&mut b)].concat(),
        [9, 2, 2, 1, 3].map(numbered)
    );
    a.set_link(false);
    assert!(a.tx.send(&numbered(4)) && b.tx.send(&frame(mac(0), mac(1), 5)));
    assert!(drain(&mut a).is_empty() && drain(&mut b).is_empty());
}

#[test]
fn a_capture_holds_both_directions() {
    let folder = tempfile::tempdir().unwrap();
    let (medium, path) = (
        Medium::Switch("capture".into()),
        folder.path().join("wire.pcap"),
    );
    let config = Config {
        medium: medium.clone(),
        pcap: Some(path.clone()),
        ..Config::default()
    };
    let (mut a, mut b) = (Port::open(&config).unwrap(), plug(&medium, 1));
    let frames = [frame(mac(1), mac(0), 1), frame(mac(0), mac(1), 2)];
    assert!(a.tx.send(&frames[0]) && b.tx.send(&frames[1]) && drain(&mut a).len() == 1);
    let mut reader = pcap_file::pcap::PcapReader::new(std::fs::File::open(path).unwrap()).unwrap();
    for frame in frames {
        assert_eq!(reader.next_packet().unwrap().unwrap().data, frame);
    }
}

/// Steps `ports` until a broadcast from the last has reached all the others.
fn assert_connected(ports: &mut [&mut Port], now: &mut Instant) {
    let hello = frame(BROADCAST, mac(0), 7);
    let mut heard = vec![false; ports.len() - 1];
    for _ in 0..1000 {
        *now += STALL_LIMIT;
        ports.last_mut().unwrap().tx.send(&hello);
        for (index, port) in ports.iter_mut().enumerate() {
            if drain(port).contains(&hello) {
                heard[index] = true;
            }
            port.tx.flush(*now);
        }
        if heard.iter().all(|heard| *heard) {
            return;
        }
    }
    panic!("heard: {heard:?}");
}

#[test]
fn a_socket_joins_several_and_survives_its_listener() {
    let folder = tempfile::tempdir().unwrap();
    let medium = Medium::Socket(folder.path().join("wire"));
    let [mut a, mut b, mut c] = [0, 1, 2].map(|host| plug(&medium, host));
    let mut now = Instant::now();
    assert_connected(&mut [&mut a, &mut b, &mut c], &mut now);
    drop(a);
    assert_connected(&mut [&mut b, &mut c], &mut now);
    assert_connected(&mut [&mut b, &mut c, &mut plug(&medium, 0)], &mut now);
}

#[test]
fn a_socket_is_framed_as_qemu_does_and_drops_a_peer_that_is_not() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("wire");
    let mut port = plug(&Medium::Socket(path.clone()), 0);
    let mut qemu = UnixStream::connect(path).unwrap();
    let hello = frame(BROADCAST, mac(0), 1);
    let record = [&(hello.len() as u32).to_be_bytes()[..], &hello].concat();
    qemu.write_all(&record[..9]).unwrap();
    assert!(drain(&mut port).is_empty());
    qemu.write_all(&record[9..]).unwrap();
    assert_eq!(drain(&mut port), [&hello[..]]);
    qemu.write_all(b"junk").unwrap();
    assert!(port.tx.send(&hello) && drain(&mut port).is_empty());
    port.tx.flush(Instant::now());
    let mut echoed = Vec::new();
    qemu.read_to_end(&mut echoed).unwrap();
    assert_eq!(echoed, record);
}

#[test]
fn open_errors_name_the_thing_and_the_remedy() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let error = |medium| {
        Port::open(&Config {
            medium,
            ..Config::default()
        })
        .err()
        .unwrap()
        .to_string()
    };
    assert!(error(Medium::Socket(file.path().into())).contains("not a socket; give socket="));
    assert!(file.path().exists());
    assert!(error(Medium::Iface("no-such-port".into())).contains("\"no-such-port\""));
}
