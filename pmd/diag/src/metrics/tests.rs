use std::io::{Read, Write};
use std::net::TcpStream;

use super::*;
use crate::{Class, Direction, DropReason, Hub, RETRANSMISSIONS, State};

fn fetch(server: &HttpServer, request_line: &str) -> String {
    let mut stream = TcpStream::connect(server.address()).unwrap();
    write!(stream, "{request_line} HTTP/1.1\r\nHost: test\r\n\r\n").unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    response
}

#[test]
fn a_scraper_gets_the_counters() {
    let hub = Hub::new();
    hub.update_status(|status| {
        status.state = State::Up;
        status.device = "sim:pcap=a\"b\\c".into();
    });
    hub.set_device_counters([(RETRANSMISSIONS, 9)]);
    let probe = hub.core_probe(0);
    probe.completed(Direction::Send, Class::Success, 32);
    probe.dropped(DropReason::TooBig, 2);
    let server = HttpServer::start(hub, parse_address("0").unwrap()).unwrap();

    let page = fetch(&server, "GET /metrics?x=1");
    for expected in [
        "HTTP/1.1 200 OK\r\n",
        "\npmd_up 1\n",
        r#"device="sim:pcap=a\"b\\c""#,
        r#"pmd_completions_total{core="0",direction="send",class="success"} 32"#,
        r#"pmd_drops_total{reason="too_big"} 2"#,
        r#"pmd_device_events_total{counter="retransmissions"} 9"#,
    ] {
        assert!(page.contains(expected), "no {expected} in {page}");
    }
    assert!(fetch(&server, "HEAD /metrics").ends_with("\r\n\r\n"));
    assert!(fetch(&server, "GET /").starts_with("HTTP/1.1 404"));
    assert!(fetch(&server, "POST /metrics").starts_with("HTTP/1.1 405"));
}

#[test]
fn a_bare_port_means_loopback() {
    for text in ["9464", ":9464", " localhost:9464", "127.0.0.1:9464"] {
        assert_eq!(parse_address(text).unwrap().to_string(), "127.0.0.1:9464");
    }
    assert_eq!(parse_address("[2001:db8::1]:80").unwrap().port(), 80);
    for text in ["", "70000", "192.0.2.1", "localhost80"] {
        assert!(parse_address(text).is_err(), "{text}");
    }
}
