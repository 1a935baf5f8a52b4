//! Applies a changed configuration file to the running link.

use std::fs;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail, ensure};
use bnxt_diag::Hub;
use pmd::internal::{LinkControl, Route};

use super::interface::Interface;
use super::settings::Settings;
use super::{Args, lock};
use crate::logging::Logging;

/// The keys that can change without a restart.
const LIVE_KEYS: [&str; 5] = ["peer", "allow", "ipoib", "route", "log-level"];

pub(super) struct Reloader {
    pub args: Args,
    /// Those in force.
    pub settings: Mutex<Settings>,
    pub link: LinkControl,
    pub interface: Option<Mutex<Interface>>,
    pub logging: Logging,
    pub hub: Arc<Hub>,
}

impl Reloader {
    /// Lets `pmd-ctl reload` reach it.
    pub(super) fn serve_requests(self: &Arc<Self>) {
        let this = Arc::downgrade(self);
        let reload = move |()| this.upgrade().ok_or("pmd is stopping")?.reload();
        self.hub.handlers.reload.get_or_init(|| Box::new(reload));
    }

    /// Gives the keys that have changed, or says why nothing has. The log is told the same.
    pub(super) fn reload(&self) -> Result<Vec<String>, String> {
        let describe =
            |error| format!("the settings were not reloaded, and nothing changed: {error:#}");
        let outcome = self.apply().map_err(describe);
        match &outcome {
            Ok(keys) if keys.is_empty() => tracing::info!("reloaded the settings: no change"),
            Ok(keys) => tracing::info!("reloaded the settings: {} changed", keys.join(", ")),
            Err(reason) => tracing::error!("{reason}"),
        }
        if self.args.config.is_some() {
            self.hub.set_warning("reload", outcome.clone().err());
        }
        outcome
    }

    fn apply(&self) -> Result<Vec<String>> {
        let path = self.args.config.as_ref();
        let path = path.context("pmd was started without --config, so there is no file to read")?;
        if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
            bail!(
                "{} is not a plain file, so it cannot be read again",
                path.display()
            );
        }
        let mut settings = lock(&self.settings);
        let new = Settings::load(&self.args)?;
        let mut changed = new.differences(&settings);
        let fixed = changed
            .iter()
            .filter(|key| !LIVE_KEYS.contains(&key.as_str()));
        let fixed: Vec<_> = fixed.map(|key| format!("`{key}`")).collect();
        ensure!(
            fixed.is_empty(),
            "a change of {} needs a restart; restart pmd, or undo that in {}",
            fixed.join(", "),
            path.display()
        );
        // The file also overrules what `pmd-ctl peer` has done.
        let is_relisted = self.link.settings().peers != new.listed_peers();
        changed.retain(|key| key != "peer");
        changed.extend(is_relisted.then(|| "peer".to_owned()));

        let update_link = || {
            let route = |&(range, router)| Route {
                range,
                router: Some(router),
            };
            Ok(self.link.update(|link| {
                (link.peers, link.allowed) = (new.listed_peers(), new.allowed.clone());
                if self.interface.is_none() {
                    link.addresses.clone_from(&new.ipoib);
                    link.routes = new.routes.iter().map(route).collect();
                }
            })?)
        };
        match &self.interface {
            Some(interface) => lock(interface).change(&new, update_link)?,
            None => update_link()?,
        }
        self.logging.set_level(new.log_level);
        for key in &new.overruled {
            tracing::warn!(
                "`{key}` in {} has no effect, as --{key} was given",
                path.display()
            );
        }
        *settings = new;
        Ok(changed)
    }
}
