//! One host writes to another's memory, which runs no code for it. Both are software NICs.

mod two_hosts;

use pmd::Result;
use pmd::verbs::{Access, QpOptions, Request};
use two_hosts::TwoHosts;

/// The region holds the text's length, which is written last, and then the text.
const LENGTH_AT: usize = 0;
const TEXT_AT: usize = 8;

fn main() -> Result<()> {
    // Remote access is off unless both the connection and the region allow it.
    let options = QpOptions::reliable()
        .remote_access(Access::WRITE)
        .inline(64);
    let TwoHosts {
        mut client,
        mut server,
    } = TwoHosts::connect(options)?;
    let mailbox = server.core.register(4096, Access::WRITE)?;

    // The server would send this to the client in a message.
    let remote = mailbox.remote();
    let text = "written without the server's help";
    let mut sends = client.core.sends(client.qp)?;
    sends.post_inline(
        Request::write(remote.offset(TEXT_AT as u64)),
        text.as_bytes(),
    )?;
    let length = (text.len() as u64).to_le_bytes();
    sends.post_inline(Request::write(remote.offset(LENGTH_AT as u64)), &length)?;
    drop(sends);

    while mailbox.load(LENGTH_AT)? == 0 {
        client.poll()?;
    }
    // A peer can write any length, so it is checked like any other input.
    let mut bytes = vec![0; mailbox.size().min(mailbox.load(LENGTH_AT)? as usize)];
    mailbox.read(TEXT_AT, &mut bytes)?;
    println!("{}", String::from_utf8_lossy(&bytes));
    assert!(server.poll()?.is_empty(), "the server saw no completion");
    Ok(())
}
