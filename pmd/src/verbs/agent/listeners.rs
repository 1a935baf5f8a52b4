//! The ports on which cores listen.

use std::collections::BTreeMap;

use bnxt_diag::{ListenerResource, Listing};
use bnxt_fabric::Services;
use bnxt_ibcm::{Owner, rdma_cm};

use super::Agent;
use super::connections::refused;
use crate::verbs::Listener;
use crate::{Error, Result};

/// Whether other cores may listen on the same port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::verbs) enum Sharing {
    Exclusive,
    Shared,
}

struct Port {
    number: u16,
    sharing: Sharing,
    /// By core index. It is never empty.
    cores: BTreeMap<usize, Listing>,
}

#[derive(Default)]
pub(in crate::verbs) struct Listeners(BTreeMap<Listener, Port>);

impl Listeners {
    pub(in crate::verbs) fn listen(
        &mut self,
        services: &mut Services,
        core: usize,
        number: u16,
        sharing: Sharing,
    ) -> Result<Listener> {
        let step = format!("listening on port {number}");
        let refusal = |reason: &str| Err(Error::invalid(format!("{step}: {reason}")));
        let listener = match self.0.iter().find(|(_, port)| port.number == number) {
            _ if number == 0 => return refusal("choose one from 1 to 65535"),
            Some((_, port)) if port.cores.contains_key(&core) => {
                return refusal("this core listens there already. Choose another");
            }
            Some((&listener, port)) if [port.sharing, sharing] == [Sharing::Shared; 2] => listener,
            Some(_) => {
                return refusal(
                    "another core listens there. Choose another, or have each call `listen_shared`",
                );
            }
            None => {
                let id =
                    services
                        .cm
                        .listen(Owner::of::<Agent>(), rdma_cm::service_id(number), u64::MAX);
                Listener(id.map_err(|error| refused(&step, &error))?)
            }
        };
        let listing = services.hub.inventory.list_listener(ListenerResource {
            port: number,
            core: Some(core),
        });
        let port = self.0.entry(listener).or_insert(Port {
            number,
            sharing,
            cores: BTreeMap::new(),
        });
        port.cores.insert(core, listing);
        Ok(listener)
    }

    /// Takes `core` off the ports that `leaves` picks, and frees those that it was the last on.
    pub(in crate::verbs) fn leave(
        &mut self,
        services: &mut Services,
        core: usize,
        leaves: impl Fn(Listener) -> bool,
    ) {
        self.0.retain(|&listener, port| {
            if leaves(listener) {
                port.cores.remove(&core);
            }
            if port.cores.is_empty() {
                services.cm.unlisten(listener.0);
            }
            !port.cores.is_empty()
        });
    }

    pub(super) fn cores_of(&self, listener: Listener) -> impl Iterator<Item = usize> {
        self.0
            .get(&listener)
            .into_iter()
            .flat_map(|port| port.cores.keys().copied())
    }
}
