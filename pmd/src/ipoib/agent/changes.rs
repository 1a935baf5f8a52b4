//! Passing the settings of a [`LinkControl`] on to the link and the cores.

use std::sync::Arc;

use bnxt_fabric::Services;

use super::Agent;
use crate::ipoib::LinkControl;
use crate::ipoib::live::Tables;

pub(super) struct Changes {
    pub control: LinkControl,
    /// The tables in force.
    pub tables: Arc<Tables>,
    /// Earlier ones that a core may still hold. They are freed here, since that can take long.
    retired: Vec<Arc<Tables>>,
}

impl Changes {
    pub fn new(services: &Services, control: LinkControl, tables: Arc<Tables>) -> Self {
        publish(services, &tables);
        Self {
            control,
            tables,
            retired: Vec::new(),
        }
    }
}

/// A [`LinkControl`] may outlive the device, and must not keep it.
impl Drop for Changes {
    fn drop(&mut self) {
        self.control.set_control_thread(None);
    }
}

impl Agent {
    /// Returns whether there were any.
    pub(super) fn apply_changes(&mut self, services: &Services) -> bool {
        let changes = &mut self.changes;
        changes.retired.retain(|old| Arc::strong_count(old) > 1);
        let tables = changes.control.tables();
        if Arc::ptr_eq(&tables, &changes.tables) {
            return false;
        }
        self.link.set_routes(tables.routes.clone(), services.now);
        if tables.admission != changes.tables.admission {
            (self.link).set_admission(tables.admission.clone(), services.now);
        }
        for lane in &mut self.lanes {
            lane.mailbox.tables.force_push(Arc::clone(&tables));
            lane.has_new_tables = true;
        }
        publish(services, &tables);
        let old = std::mem::replace(&mut changes.tables, tables);
        changes.retired.push(old);
        true
    }
}

fn publish(services: &Services, tables: &Tables) {
    services.hub.update_status(|status| {
        let addresses = tables.routes.addresses().iter();
        status.ipoib = addresses.map(ToString::to_string).collect();
        status.mtu = Some(tables.mtu as u32);
    });
}
