//! One turn of the control thread, and the clients that take part in it.

use std::any::Any;
use std::time::Instant;

use bnxt_ibcm::Owner;

use crate::publish::Publisher;
use crate::{Result, Services, Sleep, TURN_BUDGET};

/// What a user of the device does on the control thread. A turn calls the first four in order.
#[allow(unused_variables)]
pub trait Client: Any + Send {
    /// Firmware has reported something, perhaps about another client's object.
    fn on_device_event(&mut self, services: &mut Services, event: &bnxt_driver::Event) {}

    /// Something has happened to a listener, connection or lookup of [`Owner::of::<Self>`].
    fn on_cm_event(&mut self, services: &mut Services, event: bnxt_ibcm::Event) {}

    /// Does what is due, and returns whether there was anything. An error loses the device.
    fn step(&mut self, services: &mut Services) -> Result<bool> {
        Ok(false)
    }

    /// Sends what must not overtake this turn's management datagrams, and returns whether there
    /// was anything.
    fn transmit(&mut self, services: &Services) -> bool {
        false
    }

    /// A turn has found nothing to do: arm the client's own interrupts, and say how long the thread
    /// may rest.
    fn prepare_sleep(&mut self, services: &mut Services) -> Sleep {
        Sleep::Tick
    }

    /// The device is being given up although firmware has reported no failure: flush all work.
    /// Other threads hear of the loss only after this.
    fn on_give_up(&mut self, services: &mut Services) {}

    /// The session is closing: end every connection. Turns go on while peers answer.
    fn begin_close(&mut self, services: &mut Services) {}

    /// The last call before the device closes.
    fn close(self: Box<Self>, services: &mut Services) -> Result<()> {
        Ok(())
    }
}

/// The state of the control thread. Set-up calls borrow it on their own threads.
pub(crate) struct Control {
    pub services: Services,
    clients: Vec<(Owner, Box<dyn Client>)>,
    publisher: Publisher,
}

impl Control {
    pub(crate) fn new(services: Services) -> Self {
        Self {
            publisher: Publisher::new(&services),
            services,
            clients: Vec::new(),
        }
    }

    pub(crate) fn attach<C: Client>(&mut self, client: C) {
        self.clients.push((Owner::of::<C>(), Box::new(client)));
    }

    pub(crate) fn client<C: Client>(&mut self) -> Option<(&mut C, &mut Services)> {
        let mut clients = self.clients.iter_mut();
        let client = clients.find_map(|(_, client)| (&mut **client as &mut dyn Any).downcast_mut());
        Some((client?, &mut self.services))
    }

    /// One turn. Returns whether there was anything to do.
    pub(crate) fn step(&mut self) -> bool {
        let mut busy = self.services.begin_turn();
        busy |= self.hear_device();
        let is_usable = self.services.device.failure().is_none();
        busy |= is_usable && self.services.receive();
        busy |= self.hear_cm();
        for index in 0..self.clients.len() {
            let outcome = self.clients[index].1.step(&mut self.services);
            busy |= self.give_up_on_error(outcome);
        }
        if is_usable {
            let outcome = self.services.transmit();
            busy |= self.give_up_on_error(outcome);
            self.each(|client, services| busy |= client.transmit(services));
        }
        if self.services.condition.end().is_none() {
            self.publisher.step(&mut self.services);
        }
        busy
    }

    /// When the next turn is due, with interrupts armed. None if a client needs the tick.
    pub(crate) fn prepare_sleep(&mut self) -> Option<Instant> {
        let mut sleep = Sleep::UntilWoken;
        self.each(|client, services| sleep = sleep.min(client.prepare_sleep(services)));
        match sleep {
            Sleep::Tick => None,
            Sleep::Until(deadline) => Some(deadline.min(self.services.prepare_sleep())),
            Sleep::UntilWoken => Some(self.services.prepare_sleep()),
        }
    }

    /// Ends the use of a device that has not failed by itself.
    pub(crate) fn give_up(&mut self, reason: String) {
        self.each(|client, services| client.on_give_up(services));
        self.services.lose_device(reason);
    }

    pub(crate) fn begin_close(&mut self) {
        self.services.begin_turn();
        self.each(|client, services| client.begin_close(services));
    }

    pub(crate) fn close(mut self) -> Result<()> {
        let clients = self.clients.into_iter();
        let outcomes: Vec<_> = clients
            .map(|(_, client)| client.close(&mut self.services))
            .collect();
        self.services.close().and(outcomes.into_iter().collect())
    }

    fn each(&mut self, mut call: impl FnMut(&mut dyn Client, &mut Services)) {
        for (_, client) in &mut self.clients {
            call(&mut **client, &mut self.services);
        }
    }

    fn give_up_on_error(&mut self, busy: Result<bool>) -> bool {
        busy.unwrap_or_else(|error| {
            self.give_up(error.message);
            false
        })
    }

    fn hear_device(&mut self) -> bool {
        let mut busy = false;
        for _ in 0..TURN_BUDGET {
            let Some(event) = self.services.device.poll_event() else {
                break;
            };
            // Clients first: a thread that hears of a loss expects its work to have been flushed.
            self.each(|client, services| client.on_device_event(services, &event));
            self.services.on_device_event(event);
            busy = true;
        }
        busy
    }

    fn hear_cm(&mut self) -> bool {
        let mut busy = false;
        for _ in 0..TURN_BUDGET {
            let Some(event) = self.services.cm.poll_event() else {
                break;
            };
            let mut clients = self.clients.iter_mut();
            if let Some((_, client)) = clients.find(|(owner, _)| *owner == event.owner) {
                client.on_cm_event(&mut self.services, event);
            }
            busy = true;
        }
        busy
    }
}
