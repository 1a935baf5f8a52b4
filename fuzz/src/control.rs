//! Requests on the control socket.

use bnxt_diag::Hub;
use bnxt_diag::control::Session;
use serde_json::Value;

/// Each line gets one line of JSON, which ends the connection if it is an error.
pub fn run(lines: &[u8]) {
    let hub = Hub::new();
    let _core = hub.core_probe(0);
    let mut session = Session::new(hub);
    for line in lines.split(|&byte| byte == b'\n') {
        let answer = session.answer(line);
        let body = answer.bytes.strip_suffix(b"\n").expect("a whole line");
        assert!(!body.contains(&b'\n'));
        let fields: Value = serde_json::from_slice(body).expect("JSON");
        assert_eq!(fields.get("error").is_some(), answer.last);
        assert_eq!(fields.get("ok").is_none(), answer.last);
        if answer.last {
            break;
        }
    }
}

/// Every request.
pub fn seeds() -> Vec<Vec<u8>> {
    let conversations: [&[&str]; 6] = [
        &[r#""status""#, r#""stats""#, r#""neighbours""#],
        &[r#""dump_level","set":"all""#, r#""dump","from":0"#],
        &[r#""trace_classes","set":[["send","flush"]]"#],
        &[
            r#""trace_start","classes":[],"history":true"#,
            r#""trace_read""#,
        ],
        &[r#""capture_start","snap_len":96"#, r#""capture_read""#],
        &[
            r#""ping_start","address":"2001:db8::1","size":56"#,
            r#""ping_read""#,
        ],
    ];
    let line = |request: &&str| format!("{{\"version\":1,\"request\":{request}}}\n").into_bytes();
    let seed = |requests: &[&str]| requests.iter().flat_map(line).collect();
    conversations.map(seed).into()
}
