//! Two software NICs in this process, with a reliable connection between them.
//!
//! With real cards each host opens its own by PCI address, and the endpoints travel by any means.

use pmd::verbs::{Completion, QpOptions, QueuePair};
use pmd::{Core, Nic, Result};

pub struct Host {
    pub core: Core,
    pub qp: QueuePair,
    _nic: Nic,
}

impl Host {
    fn open(ip: &str, options: QpOptions) -> Result<Self> {
        let nic = Nic::builder("sim:wire=example", ip.parse()?).open()?;
        let mut core = nic.ports()?.remove(0).start()?;
        Ok(Self {
            qp: core.create_qp(options)?,
            core,
            _nic: nic,
        })
    }

    /// Polls once. Any failure becomes an error.
    pub fn poll(&mut self) -> Result<Vec<Completion>> {
        let mut completions = Vec::new();
        self.core
            .poll_with(|completion| completions.push(completion))?;
        let check = |completion| match completion {
            Completion::Failed { status, .. } => Err(status.into()),
            Completion::ConnectFailed { error, .. } => Err(error),
            completion => Ok(completion),
        };
        completions.into_iter().map(check).collect()
    }
}

pub struct TwoHosts {
    pub client: Host,
    pub server: Host,
}

impl TwoHosts {
    pub fn connect(options: QpOptions) -> Result<Self> {
        let mut client = Host::open("192.0.2.1/24", options.clone())?;
        let mut server = Host::open("192.0.2.2/24", options)?;
        client
            .core
            .connect_qp(client.qp, server.core.endpoint(server.qp)?)?;
        server
            .core
            .connect_qp(server.qp, client.core.endpoint(client.qp)?)?;
        for host in [&mut client, &mut server] {
            while !matches!(host.poll()?[..], [Completion::Connected { .. }]) {}
        }
        Ok(Self { client, server })
    }
}
