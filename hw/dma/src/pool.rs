//! Packet buffers that belong to one thread.
//!
//! A buffer is either in its pool's free stack or owned by exactly one [`Packet`]. Neither pool
//! nor packet can leave its thread, so the stack needs no atomics. All metadata is in ordinary
//! memory, out of the device's reach.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::{fmt, slice};

use crate::{CACHE_LINE, DmaBuf, DmaSpace, Error, ForeignBuf, PAGE_SIZE, SpaceId, Unpinned};

/// One buffer. Always `start <= data <= data + len <= end`.
#[repr(C, align(64))]
struct Meta {
    data: *mut u8,
    len: usize,
    start: *mut u8,
    end: *mut u8,
    /// Added to a host address, gives the device's.
    to_iova: u64,
    home: NonNull<Home>,
    space: SpaceId,
}

/// What a pool and its packets share. The last of them to go frees it.
struct Home {
    /// The free stack is `bottom..top`, inside `stack`.
    top: Cell<*mut NonNull<Meta>>,
    bottom: *mut NonNull<Meta>,
    /// Null while the pool lives; afterwards, where `top` is once every packet is back.
    free_at: Cell<*mut NonNull<Meta>>,
    headroom: usize,
    buffer_len: usize,
    space: SpaceId,
    stack: *mut [NonNull<Meta>],
    metas: *mut [Meta],
    memory: Memory,
}

/// What a pool's buffers lie in.
#[derive(Debug)]
enum Memory {
    Driver(DmaBuf),
    Application(ForeignBuf),
}

/// Frees a pool's bookkeeping and lets go of its memory, which it returns if that is the
/// application's.
///
/// # Safety
///
/// No pool or packet may refer to `home` afterwards.
#[cold]
unsafe fn take_home(home: NonNull<Home>) -> Option<Unpinned> {
    // SAFETY: all three came from `Box::into_raw` in `Pool::new`, and the caller is the last user.
    let home = unsafe {
        let home = Box::from_raw(home.as_ptr());
        drop(Box::from_raw(home.stack));
        drop(Box::from_raw(home.metas));
        home
    };
    match home.memory {
        Memory::Driver(_) => None,
        // Every packet is back, so no request names it.
        Memory::Application(memory) => Some(memory.unpin(true)),
    }
}

/// As [`take_home`], and drops the memory. Out of line, since every packet's drop has this call.
///
/// # Safety
///
/// As for [`take_home`].
// `extern "C"` cannot unwind, so a packet's drop needs no clean-up path where it is inlined.
#[cold]
#[inline(never)]
unsafe extern "C" fn free_home(home: NonNull<Home>) {
    if let Some(mut homes) = DEFERRED.take() {
        homes.push(home);
        return DEFERRED.set(Some(homes));
    }
    // SAFETY: the caller's promise.
    drop(unsafe { take_home(home) });
}

type Homes = ManuallyDrop<Vec<NonNull<Home>>>;

thread_local! {
    /// The homes that wait for [`deferring_release`] to end. With no destructor of its own, it can
    /// be used while the thread's other variables are dropped.
    static DEFERRED: Cell<Option<Homes>> = const { Cell::new(None) };
}

/// Runs `call`, and only then releases the memory of pools whose last packet it has dropped.
///
/// That runs the application's code and may take seconds, so it must not happen under a lock.
pub fn deferring_release<T>(call: impl FnOnce() -> T) -> T {
    struct Scope(Option<Homes>);

    impl Drop for Scope {
        fn drop(&mut self) {
            let homes = DEFERRED.replace(self.0.take());
            for home in homes.into_iter().flat_map(ManuallyDrop::into_inner) {
                // SAFETY: `free_home` was promised this, and has left the home untouched.
                unsafe { free_home(home) }
            }
        }
    }

    let _scope = Scope(DEFERRED.replace(Some(Homes::default())));
    call()
}

/// The memory of a pool, on its way to the thread that will use it.
#[derive(Debug)]
pub struct PoolMemory {
    memory: Memory,
    space: SpaceId,
    count: usize,
    buffer_len: usize,
    headroom: usize,
}

impl PoolMemory {
    /// `count` buffers of at least `buffer_len` bytes, `headroom` included, on cache lines.
    pub fn new(
        space: &DmaSpace,
        count: usize,
        buffer_len: usize,
        headroom: usize,
    ) -> Result<Self, Error> {
        assert!(headroom <= buffer_len);
        let len = Self::size(count, buffer_len);
        Ok(Self {
            memory: Memory::Driver(space.alloc_fresh(len, PAGE_SIZE, "packet buffers")?),
            space: space.id(),
            count,
            buffer_len: Self::stride(buffer_len),
            headroom,
        })
    }

    /// How much DMA memory such a pool takes.
    pub fn size(count: usize, buffer_len: usize) -> usize {
        count.saturating_mul(Self::stride(buffer_len))
    }

    /// An odd number of cache lines, so that the buffers' headers spread over all cache sets.
    fn stride(buffer_len: usize) -> usize {
        (buffer_len.div_ceil(CACHE_LINE) | 1).saturating_mul(CACHE_LINE)
    }
}

/// A stack of free packet buffers of one size.
pub struct Pool(NonNull<Home>);

impl Pool {
    /// Binds the memory to the calling thread.
    pub fn new(memory: PoolMemory) -> Self {
        let PoolMemory {
            memory,
            space,
            count,
            buffer_len,
            headroom,
        } = memory;
        let (first, iova) = match &memory {
            Memory::Driver(memory) => (memory.as_ptr(), memory.iova()),
            Memory::Application(memory) => (memory.as_ptr(), memory.pinned().iova()),
        };
        let to_iova = iova.wrapping_sub(first.addr() as u64);
        let home = NonNull::from(Box::leak(Box::<Home>::new_uninit())).cast::<Home>();
        let meta = |index: usize| {
            let start = first.wrapping_add(index * buffer_len);
            let end = start.wrapping_add(buffer_len);
            Meta {
                data: start,
                len: 0,
                start,
                end,
                to_iova,
                home,
                space,
            }
        };
        let metas: *mut [Meta] = Box::into_raw((0..count).map(meta).collect());
        let free = (0..count)
            .rev()
            .map(|index| metas.cast::<Meta>().wrapping_add(index));
        let stack: *mut [NonNull<Meta>] = Box::into_raw(free.filter_map(NonNull::new).collect());
        let bottom = stack.cast::<NonNull<Meta>>();
        let contents = Home {
            top: Cell::new(bottom.wrapping_add(count)),
            bottom,
            free_at: Cell::new(ptr::null_mut()),
            headroom,
            buffer_len,
            space,
            stack,
            metas,
            memory,
        };
        // SAFETY: `home` is a fresh allocation for one `Home`.
        unsafe { home.write(contents) };
        Self(home)
    }

    /// Cuts writable memory of the application's into buffers of `buffer_len` bytes, with no
    /// headroom. The device must not have been told of it.
    pub fn of_foreign(memory: ForeignBuf, buffer_len: usize) -> Self {
        assert!(memory.is_writable(), "the memory is shared");
        Self::new(PoolMemory {
            space: memory.pinned().space_id,
            count: memory.pinned().size() / buffer_len,
            memory: Memory::Application(memory),
            buffer_len,
            headroom: 0,
        })
    }

    /// Undoes [`of_foreign`](Self::of_foreign), if every packet is back.
    pub fn into_foreign(self) -> Result<Unpinned, Self> {
        if self.free() < self.total() || matches!(self.home().memory, Memory::Driver(_)) {
            return Err(self);
        }
        // SAFETY: no packet is out, and the pool is forgotten.
        let memory = unsafe { take_home(std::mem::ManuallyDrop::new(self).0) };
        Ok(memory.expect("it is the application's"))
    }

    #[inline]
    fn home(&self) -> &Home {
        // SAFETY: the home outlives the pool, and changes only through its cells.
        unsafe { self.0.as_ref() }
    }

    /// An empty packet that starts after the pool's headroom, unless none is free.
    #[inline]
    pub fn alloc(&self) -> Option<Packet> {
        self.alloc_at(self.home().headroom)
    }

    /// Up to `count` empty packets that start `offset` bytes into their buffers, or at their ends.
    #[inline(always)]
    pub fn alloc_many(&self, count: usize, offset: usize) -> impl Iterator<Item = Packet> {
        let offset = offset.min(self.buffer_len());
        (0..count).map_while(move |_| self.alloc_at(offset))
    }

    /// `offset` is at most the buffers' length.
    #[inline(always)]
    fn alloc_at(&self, offset: usize) -> Option<Packet> {
        let home = self.home();
        if home.top.get() == home.bottom {
            return None;
        }
        home.top.set(home.top.get().wrapping_sub(1));
        // SAFETY: the stack was not empty, so this was its top entry, which nothing else owns.
        let mut packet = Packet(unsafe { home.top.get().read() });
        let meta = packet.meta_mut();
        meta.data = meta.start.wrapping_add(offset);
        meta.len = 0;
        Some(packet)
    }

    /// How many buffers are free.
    #[inline]
    pub fn free(&self) -> usize {
        (self.home().top.get().addr() - self.home().bottom.addr()) / size_of::<NonNull<Meta>>()
    }

    /// How many buffers there are.
    pub fn total(&self) -> usize {
        self.home().metas.len()
    }

    /// The size of each buffer, headroom included.
    #[inline]
    pub fn buffer_len(&self) -> usize {
        self.home().buffer_len
    }

    /// The space that the buffers are mapped in.
    #[inline]
    pub fn space(&self) -> SpaceId {
        self.home().space
    }

    /// Whether `packet` came from this pool.
    #[inline]
    pub fn owns(&self, packet: &Packet) -> bool {
        packet.meta().home == self.0
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if self.free() == self.total() {
            // SAFETY: no packet is out, and the pool is going.
            unsafe { free_home(self.0) }
        } else {
            self.home()
                .free_at
                .set(self.home().bottom.wrapping_add(self.total()));
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pool({} of {} free)", self.free(), self.total())
    }
}

/// A window onto one buffer, which goes back to its pool on drop.
///
/// Whoever gives [`iova`](Self::iova) to a device must keep the packet untouched until the
/// device is done with it, as a QP's queues do.
pub struct Packet(NonNull<Meta>);

impl Packet {
    #[inline]
    fn meta(&self) -> &Meta {
        // SAFETY: the metadata lives while any packet is out, and this packet alone owns its entry.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    fn meta_mut(&mut self) -> &mut Meta {
        // SAFETY: as in `meta`.
        unsafe { self.0.as_mut() }
    }

    /// The device's address of the window's first byte.
    #[inline]
    pub fn iova(&self) -> u64 {
        self.meta()
            .to_iova
            .wrapping_add(self.meta().data.addr() as u64)
    }

    /// The space in which [`iova`](Self::iova) holds.
    #[inline]
    pub fn space(&self) -> SpaceId {
        self.meta().space
    }

    /// The bytes before the window.
    #[inline]
    pub fn headroom(&self) -> usize {
        self.meta().data.addr() - self.meta().start.addr()
    }

    /// The most that the window can hold from where it starts.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.meta().end.addr() - self.meta().data.addr()
    }

    /// Moves the window to `len` bytes at `offset` in the buffer. False if they do not fit.
    ///
    /// Like [`set_len`](Self::set_len) and [`push`](Self::push), this uncovers old contents.
    #[inline]
    #[must_use]
    pub fn set_window(&mut self, offset: usize, len: usize) -> bool {
        let meta = self.meta_mut();
        let buffer_len = meta.end.addr() - meta.start.addr();
        let fits = offset.checked_add(len).is_some_and(|end| end <= buffer_len);
        if fits {
            meta.data = meta.start.wrapping_add(offset);
            meta.len = len;
        }
        fits
    }

    /// Moves the window's end. False if `len` is above the capacity.
    #[inline]
    #[must_use]
    pub fn set_len(&mut self, len: usize) -> bool {
        let fits = len <= self.capacity();
        if fits {
            self.meta_mut().len = len;
        }
        fits
    }

    /// Moves the window's end to `len`, or to the buffer's end if that comes first.
    #[inline(always)]
    pub fn set_len_clamped(&mut self, len: usize) {
        self.meta_mut().len = len.min(self.capacity());
    }

    /// Widens the window by `N` bytes of headroom, for the caller to fill.
    #[inline]
    pub fn push<const N: usize>(&mut self) -> Option<&mut [u8; N]> {
        self.push_and_pull::<N, 0>()
    }

    /// As [`push`](Self::push), and then [`pull`](Self::pull) of the first `PULLED` of those bytes.
    #[inline]
    pub fn push_and_pull<const N: usize, const PULLED: usize>(&mut self) -> Option<&mut [u8; N]> {
        let kept = const { N.strict_sub(PULLED) };
        if self.headroom() < N {
            return None;
        }
        let meta = self.meta_mut();
        let pushed = meta.data.wrapping_sub(N);
        meta.data = meta.data.wrapping_sub(kept);
        meta.len += kept;
        // SAFETY: these bytes were headroom, and the buffer stays borrowed as in `deref_mut`.
        Some(unsafe { lend(pushed) })
    }

    /// Takes the first `N` bytes out of the window, unless it is shorter.
    #[inline]
    pub fn pull<const N: usize>(&mut self) -> Option<&mut [u8; N]> {
        let meta = self.meta_mut();
        meta.len = meta.len.checked_sub(N)?;
        let pulled = meta.data;
        meta.data = pulled.wrapping_add(N);
        // SAFETY: these bytes were in the window, and the buffer stays borrowed.
        Some(unsafe { lend(pulled) })
    }

    /// Adds `bytes` at the end. False if they do not fit.
    #[inline]
    #[must_use]
    pub fn append(&mut self, bytes: &[u8]) -> bool {
        let old_len = self.len();
        let fits = self.set_len(old_len + bytes.len());
        if fits {
            self[old_len..].copy_from_slice(bytes);
        }
        fits
    }
}

/// Says that `bytes` is not null, which spares callers a test of the `Option` around it.
///
/// # Safety
///
/// The `N` bytes must be inside a buffer that stays borrowed for `'a`.
#[inline(always)]
unsafe fn lend<'a, const N: usize>(bytes: *mut u8) -> &'a mut [u8; N] {
    // SAFETY: no buffer is at address zero, and the caller has the borrow.
    unsafe {
        std::hint::assert_unchecked(!bytes.is_null());
        &mut *bytes.cast()
    }
}

impl Deref for Packet {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the window is inside a mapped buffer that this packet alone owns; the device
        // uses a buffer only while a queue holds its packet.
        unsafe { slice::from_raw_parts(self.meta().data, self.meta().len) }
    }
}

impl DerefMut for Packet {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { slice::from_raw_parts_mut(self.meta().data, self.meta().len) }
    }
}

impl Drop for Packet {
    #[inline]
    fn drop(&mut self) {
        let home = self.meta().home;
        // SAFETY: the home lives while this packet is out, and so the stack has room for it.
        let was_last = unsafe {
            let home = home.as_ref();
            home.top.get().write(self.0);
            home.top.set(home.top.get().add(1));
            home.top.get() == home.free_at.get()
        };
        if was_last {
            // SAFETY: the pool is gone and every packet is back.
            unsafe { free_home(home) }
        }
    }
}

impl fmt::Debug for Packet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Packet({} bytes)", self.len())
    }
}
