//! The threads through which an operator sees a NIC. They outlive a reopened device.

use std::sync::Arc;

use bnxt_diag::Hub;
use bnxt_diag::control::{self, Server};
use bnxt_diag::dump::FileWriter;
use bnxt_diag::metrics::HttpServer;

use crate::{ControlSocket, DeviceName, Error, Result, Settings, affinity};

/// Each stops when it is dropped.
pub(crate) struct Observers {
    _dump_file: Option<FileWriter>,
    _metrics: Option<HttpServer>,
    _control_socket: Option<Server>,
}

impl Observers {
    /// Comes before the device is touched: the socket's lock keeps a second instance out, and
    /// `pmd-ctl` can tell how far a hanging bring-up has come.
    pub(crate) fn start(settings: &Settings, hub: &Arc<Hub>) -> Result<Self> {
        let serve = |socket: &ControlSocket| {
            let path = match (socket, &settings.device) {
                (ControlSocket::At(path), _) => path.clone(),
                (_, DeviceName::Pci(address)) => control::default_path(&address.to_string())?,
                _ => control::default_path(&format!("sim-{}", settings.ip.addr()))?,
            };
            Server::bind(path)?.serve(Arc::clone(hub))
        };
        let serve_if_disk_allows = |socket| match serve(socket) {
            Err(error) if error.is_disk_fault() => {
                tracing::warn!("there is no control socket until the next start: {error}");
                Ok(None)
            }
            served => served.map(Some),
        };
        let keep_dumps = |directory| FileWriter::start(Arc::clone(hub), directory);
        let serve_metrics = |address| HttpServer::start(Arc::clone(hub), address);
        let start = || -> Result<Self, bnxt_diag::Error> {
            Ok(Self {
                _control_socket: settings
                    .control_socket
                    .as_ref()
                    .map_or(Ok(None), serve_if_disk_allows)?,
                _dump_file: settings.state_dir.as_deref().map(keep_dumps).transpose()?,
                _metrics: settings.metrics.map(serve_metrics).transpose()?,
            })
        };
        affinity::start_aside(&settings.cpus, start).map_err(Error::host)
    }
}
