//! Requests and responses over a reliable connection, between two software NICs.

mod two_hosts;

use pmd::Result;
use pmd::verbs::{Completion, QpOptions, Request};
use two_hosts::TwoHosts;

const REQUESTS: [&str; 3] = ["kernel", "bypass", "verbs"];

fn main() -> Result<()> {
    let TwoHosts {
        mut client,
        mut server,
    } = TwoHosts::connect(QpOptions::reliable())?;
    client.core.receives(client.qp)?.fill(REQUESTS.len(), 256);
    server.core.receives(server.qp)?.fill(REQUESTS.len(), 256);

    // One batch, and so one doorbell.
    let mut sends = client.core.sends(client.qp)?;
    for request in REQUESTS {
        sends.post_inline(Request::send(), request.as_bytes())?;
    }
    drop(sends);

    let mut responses = 0;
    while responses < REQUESTS.len() {
        for completion in server.poll()? {
            // The request's buffer becomes the response, with no copy.
            if let Completion::Received {
                qp,
                packet: Some(mut packet),
                ..
            } = completion
            {
                packet.make_ascii_uppercase();
                server.core.sends(qp)?.post(Request::send(), packet)?;
            }
        }
        for completion in client.poll()? {
            if let Completion::Received {
                packet: Some(packet),
                ..
            } = completion
            {
                println!(
                    "{} -> {}",
                    REQUESTS[responses],
                    String::from_utf8_lossy(&packet)
                );
                responses += 1;
            }
        }
    }
    Ok(())
}
