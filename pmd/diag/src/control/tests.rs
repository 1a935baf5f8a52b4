use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use nix::unistd::Uid;
use proptest::prelude::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::dump::RING_RECORDS;
use crate::{
    Class, CompletionStatus, Direction, Error, Hub, PingOutcome, QpRecord, QueueRecord, State,
    TraceClasses,
};

const PATIENCE: Duration = Duration::from_secs(60);

struct Instance {
    hub: Arc<Hub>,
    server: Server,
    _directory: TempDir,
}

impl Instance {
    fn start() -> Self {
        Self::with(server::is_owner_or_root, PATIENCE)
    }

    fn with(admits: fn(Uid) -> bool, timeout: Duration) -> Self {
        let (hub, directory) = (Hub::new(), TempDir::new().unwrap());
        let listener = Server::bind(directory.path().join("pmd.sock")).unwrap();
        Self {
            server: listener.serve_with(hub.clone(), admits, timeout).unwrap(),
            hub,
            _directory: directory,
        }
    }

    fn client(&self) -> Client {
        Client::connect(self.server.path()).unwrap()
    }

    fn raw(&self, bytes: &[u8]) -> BufReader<UnixStream> {
        let mut stream = UnixStream::connect(self.server.path()).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        // The server hangs up on some of what the tests send.
        let _ = stream.write_all(bytes);
        BufReader::new(stream)
    }
}

fn next_answer(stream: &mut impl BufRead) -> Value {
    serde_json::from_str(&stream.lines().next().unwrap().unwrap()).unwrap()
}

fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn version_1_requests_keep_their_answers() {
    let instance = Instance::start();
    let exchanges = [
        (r#""request":"dump_level""#, json!("err")),
        (
            r#""request":"dump_level","set":"all","extra":1"#,
            json!("all"),
        ),
        (r#""request":"neighbours""#, json!([])),
        (
            r#""request":"trace_classes""#,
            json!([["send", "error"], ["receive", "error"]]),
        ),
        (
            r#""request":"trace_start","classes":[["send","flush"]]"#,
            json!(null),
        ),
        (
            r#""request":"trace_read""#,
            json!({"records": [], "overruns": 0}),
        ),
        (r#""request":"capture_start","snap_len":128"#, json!(null)),
        (
            r#""request":"capture_read""#,
            json!({"packets": [], "missed": 0}),
        ),
        (
            r#""request":"ping_start","address":"192.0.2.2","size":56"#,
            json!(null),
        ),
        (r#""request":"ping_read""#, json!(null)),
        (
            r#""request":"dump""#,
            json!({"records": [], "overwritten": 0, "next": 0, "end": 0}),
        ),
    ];
    let line = |(fields, _): &(&str, Value)| format!("{{\"version\":1,{fields}}}\n");
    let mut stream = instance.raw(String::from_iter(exchanges.iter().map(line)).as_bytes());
    for (_, expected) in exchanges {
        assert_eq!(
            next_answer(&mut stream),
            json!({"version": 1, "ok": expected})
        );
    }
}

#[test]
fn a_storm_of_errors_during_reads_tears_and_loses_nothing() {
    let instance = Instance::start();
    let record = |qpn: u32| {
        let queue = QueueRecord {
            entries: qpn.to_le_bytes().repeat(4),
            ..QueueRecord::default()
        };
        instance.hub.record_qp(QpRecord {
            qpn,
            status: CompletionStatus::RetryExcErr,
            queues: vec![queue],
            ..QpRecord::default()
        });
    };
    let mut client = instance.client();
    let mut read_and_check = || {
        let dump = client.dump().unwrap();
        assert!(dump.entries.len() <= RING_RECORDS);
        assert!(dump.entries.is_sorted_by(|a, b| a.qpn < b.qpn));
        let is_whole = |qp: &QpRecord| qp.queues[0].entries == qp.qpn.to_le_bytes().repeat(4);
        assert!(dump.entries.iter().all(is_whole));
        let accounted = dump.overwritten + dump.entries.len() as u64;
        assert!(
            dump.entries
                .last()
                .is_none_or(|last| accounted > last.qpn.into())
        );
        dump
    };
    thread::scope(|scope| {
        let storm = scope.spawn(|| {
            for qpn in 0..3000 {
                record(qpn);
                thread::sleep(Duration::from_micros(50));
            }
        });
        while !storm.is_finished() {
            read_and_check();
        }
    });
    let dump = read_and_check();
    assert_eq!((dump.overwritten, dump.entries.len()), (1976, RING_RECORDS));
    assert_eq!(dump.entries[0].qpn, 1976);
}

#[test]
fn junk_and_huge_lines_get_one_error_and_are_dropped() {
    let instance = Instance::start();
    let cases: [(&[u8], &str); 5] = [
        (b"\xff\x00junk\n", "not a request"),
        (
            b"{\"version\":1,\"request\":\"reboot\"}\n",
            "unknown variant",
        ),
        (
            b"{\"version\":2,\"request\":\"reboot\"}\n",
            "version 1, not 2",
        ),
        (
            b"{\"version\":1,\"request\":\"trace_read\"}\n",
            "trace_start",
        ),
        (&vec![b'['; 1 << 20], "4096 bytes at most"),
    ];
    for (request, reason) in cases {
        let mut stream = instance.raw(request);
        let answer = next_answer(&mut stream);
        assert!(
            answer["error"].as_str().unwrap().contains(reason),
            "{answer}"
        );
        assert_eq!(stream.read(&mut [0]).unwrap_or(0), 0);
    }
}

#[test]
fn two_hundred_stalled_clients_do_not_keep_the_owner_out() {
    let instance = Instance::start();
    instance
        .hub
        .update_status(|status| status.state = State::Up);
    let mut tracer = instance.client();
    tracer.start_trace(TraceClasses::ERRORS, false).unwrap();

    let half_requests = [&b""[..], b"{\"version\":1,"].into_iter().cycle();
    let stalled: Vec<_> = half_requests
        .take(200)
        .map(|bytes| instance.raw(bytes))
        .collect();
    let never_reads = "{\"version\":1,\"request\":\"stats\"}\n".repeat(1000);
    let _deaf = instance.raw(never_reads.as_bytes());
    assert_eq!(instance.client().status().unwrap().state, State::Up);
    tracer
        .read_trace()
        .expect("a working client keeps its place");

    let is_open = |stream: &&BufReader<UnixStream>| {
        stream.get_ref().set_nonblocking(true).unwrap();
        let read = stream.get_ref().read(&mut [0]);
        read.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
    };
    assert!(stalled.iter().filter(is_open).count() < MAX_CLIENTS);
}

#[test]
fn a_flood_of_garbage_does_not_keep_the_owner_out() {
    let instance = Instance::start();
    let done = AtomicBool::new(false);
    let answers = thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                let garbage = [&b"junk"[..], b"junk\n"].into_iter().cycle().take(200);
                drop(Vec::from_iter(garbage.map(|bytes| instance.raw(bytes))));
            }
        });
        let answers = (0..10)
            .filter(|_| instance.client().stats().is_ok())
            .count();
        done.store(true, Ordering::Relaxed);
        answers
    });
    assert_eq!(answers, 10);
}

#[test]
fn a_silent_client_is_dropped_and_ours_reconnects() {
    let instance = Instance::with(server::is_owner_or_root, Duration::from_millis(200));
    let mut client = instance.client();
    assert_eq!(instance.raw(b"{").read(&mut [0]).unwrap_or(0), 0);
    assert_eq!(client.status().unwrap().pid, std::process::id());
}

#[test]
fn another_user_is_turned_away() {
    assert!(!server::is_owner_or_root(
        (Uid::effective().as_raw() + 1).into()
    ));
    let instance = Instance::with(|_| false, PATIENCE);
    let mode = fs::metadata(instance.server.path())
        .unwrap()
        .permissions()
        .mode();
    assert_eq!(mode & 0o777, 0o600);
    let error = instance.client().status().unwrap_err();
    assert!(error.to_string().contains("another user"), "{error}");
}

#[test]
fn a_path_has_one_instance_and_only_a_stale_socket_is_replaced() {
    let instance = Instance::start();
    let error = Server::bind(instance.server.path())
        .unwrap_err()
        .to_string();
    assert!(
        error.contains(&format!("pid {}", std::process::id())),
        "{error}"
    );
    instance.client().status().expect("the first is unharmed");

    let directory = TempDir::new().unwrap();
    let path = directory.path().join("pmd.sock");
    fs::write(&path, "precious").unwrap();
    assert!(matches!(Server::bind(&path), Err(Error::Occupied(_))));
    fs::remove_file(&path).unwrap();
    let other_program = UnixListener::bind(&path).unwrap();
    assert!(matches!(Server::bind(&path), Err(Error::Occupied(_))));
    drop(other_program);
    drop(Server::bind(&path).expect("the socket is stale now"));
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
}

#[test]
fn the_only_instance_is_found_and_several_are_listed() {
    let base = TempDir::new().unwrap();
    let directories = vec![base.path().join("shared"), base.path().join("private")];
    fs::create_dir(&directories[0]).unwrap();
    fs::set_permissions(&directories[0], Permissions::from_mode(0o777)).unwrap();
    let find = || paths::find_in(directories.clone());

    let path = paths::path_in(&directories, "sim:socket=../x").unwrap();
    assert_eq!(path, directories[1].join("sim:socket_.._x.sock"));
    drop(UnixListener::bind(directories[1].join("dead.sock")).unwrap());
    fs::write(directories[1].join("dead.sock.lock"), "1").unwrap();
    assert!(matches!(find(), Err(Error::NoInstance(_))));
    let _first = Server::bind(&path).unwrap();
    assert_eq!(find().unwrap(), path);
    let _second = Server::bind(directories[1].join("my unit/control.sock")).unwrap();
    assert!(matches!(find(), Err(Error::SeveralInstances(found)) if found.len() == 2));
    let quoted = format!(
        "--control '{}/my unit/control.sock'",
        directories[1].display()
    );
    assert!(find().unwrap_err().to_string().contains(&quoted));
}

#[test]
fn a_trace_and_a_capture_end_with_their_client() {
    let instance = Instance::start();
    let probe = instance.hub.core_probe(0);
    let mut client = instance.client();
    let sends = TraceClasses::NONE.with(Direction::Send, Class::Success);
    client.start_trace(sends, false).unwrap();
    client.start_capture(MAX_SNAP_LEN).unwrap();
    assert!(matches!(
        instance.client().start_capture(64),
        Err(Error::Refused(_))
    ));
    assert!(probe.capturing());

    (0..5000).for_each(|id| probe.trace_success(Direction::Send, 1, id));
    probe.capture(&[1; 20], 0x0800, b"payload");
    let trace = client.read_trace().unwrap();
    assert_eq!((trace.overruns, trace.records.len()), (905, 4095));
    assert_eq!(client.stats().unwrap().trace_overruns, 905);
    assert!(
        client.read_capture().unwrap().packets[0]
            .bytes
            .ends_with(b"payload")
    );

    drop(client);
    eventually(|| !probe.capturing() && probe.tracing() == TraceClasses::ERRORS);
}

#[test]
fn a_ping_is_answered_by_the_control_thread_or_times_out_without_it() {
    let instance = Instance::start();
    let (mut client, address) = (instance.client(), [198, 51, 100, 2].into());
    let reply = PingOutcome::Reply(Duration::from_micros(7));
    thread::scope(|scope| {
        scope.spawn(|| {
            let answer = |request: crate::PingRequest| {
                assert_eq!((request.address, request.size), (address, 56));
                instance.hub.finish_ping(request.id, reply.clone());
            };
            eventually(|| instance.hub.take_ping().map(answer).is_some());
        });
        assert_eq!(
            client.ping(address, 56, PATIENCE).unwrap(),
            Some(reply.clone())
        );
    });
    assert_eq!(client.ping(address, 56, Duration::ZERO).unwrap(), None);
    client
        .status()
        .expect("a hung control thread holds nothing up");
}

fn plausible_request() -> impl Strategy<Value = Vec<u8>> {
    let name = "status|stats|neighbours|dump|dump_level|trace_(classes|start|read)\
                |capture_(start|read)|ping_(start|read)";
    let field = "from|set|classes|history|snap_len|address|size";
    let value =
        r#"-?[0-9]{1,21}|18446744073709551615|null|true|"all"|"::1"|\[\["send","flush"\]\]"#;
    let pattern =
        format!(r#"\{{"version":1,"request":"({name})"(,"({field})":({value})){{0,3}}\}}"#);
    proptest::string::bytes_regex(&pattern).unwrap()
}

proptest! {
    #[test]
    fn any_request_gets_one_line_of_json(
        requests in prop::collection::vec(prop_oneof![any::<Vec<u8>>(), plausible_request()], 1..6),
    ) {
        let mut session = Session::new(Hub::new());
        for request in requests {
            let answer = session.answer(&request);
            prop_assert_eq!(answer.bytes.iter().filter(|&&byte| byte == b'\n').count(), 1);
            let fields = next_answer(&mut &answer.bytes[..]);
            prop_assert_eq!(fields.get("error").is_some(), answer.last);
            prop_assert_eq!(fields.get("ok").is_none(), answer.last);
        }
    }
}
