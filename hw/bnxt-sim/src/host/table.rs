//! Objects that firmware names by number.

/// Hands out the lowest free id from `first_id` on. Callers bound its size.
pub(crate) struct Table<T> {
    first_id: u16,
    slots: Vec<Option<T>>,
}

impl<T> Table<T> {
    pub fn new(first_id: u16) -> Self {
        Self {
            first_id,
            slots: Vec::new(),
        }
    }

    pub fn insert(&mut self, object: T) -> u16 {
        let index = self
            .slots
            .iter()
            .position(Option::is_none)
            .unwrap_or_else(|| {
                self.slots.push(None);
                self.slots.len() - 1
            });
        self.slots[index] = Some(object);
        self.first_id + index as u16
    }

    #[inline]
    pub fn get(&self, id: u32) -> Option<&T> {
        self.slots.get(self.index_of(id))?.as_ref()
    }

    #[inline]
    pub fn get_mut(&mut self, id: u32) -> Option<&mut T> {
        let index = self.index_of(id);
        self.slots.get_mut(index)?.as_mut()
    }

    /// As `iter().any`, in a loop that is sure to be inlined.
    #[inline(always)]
    pub fn any(&self, test: impl Fn(&T) -> bool) -> bool {
        for slot in &self.slots {
            if slot.as_ref().is_some_and(&test) {
                return true;
            }
        }
        false
    }

    pub fn remove(&mut self, id: u32) -> Option<T> {
        let index = self.index_of(id);
        self.slots.get_mut(index)?.take()
    }

    /// The ring that a doorbell is for. One that has been freed is no error, since Linux's
    /// interrupt handlers race with its teardown.
    pub fn doorbell_target(&mut self, id: u32) -> Result<Option<&mut T>, &'static str> {
        let index = self.index_of(id);
        self.slots
            .get_mut(index)
            .map(Option::as_mut)
            .ok_or("names no ring of its kind")
    }

    /// Whether `id` has named an object since the table was last cleared.
    pub fn was_issued(&self, id: u32) -> bool {
        self.index_of(id) < self.slots.len()
    }

    pub fn count(&self) -> usize {
        self.iter().count()
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().flatten()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots.iter_mut().flatten()
    }

    pub fn clear(&mut self) {
        self.slots.clear();
    }

    #[inline]
    fn index_of(&self, id: u32) -> usize {
        id.wrapping_sub(self.first_id.into()) as usize
    }
}
