//! Locks within one process, which a fork can never leave held.
//!
//! They are only ever tried, since parking is not safe across a fork. Their holders neither wait,
//! nor run Python code, nor take another of them except by trying.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

/// One for each shard, so that a caller can hold all of a store.
const STRIPES: usize = super::local::MAX_SHARDS;

/// Everything shares these few. That keeps an idle limiter small, and lets a fork find them all.
static LOCKS: [Lock; STRIPES] = [const { Lock(AtomicBool::new(false)) }; STRIPES];
static GENERATION: AtomicU32 = AtomicU32::new(1);

/// With nobody parked there is nobody to wake, so unlocking is a plain store.
#[repr(align(128))]
struct Lock(AtomicBool);

/// Unlocks when it is dropped.
struct LockGuard(&'static Lock);

impl Lock {
    #[inline(always)]
    fn try_lock(&'static self) -> Option<LockGuard> {
        (!self.0.swap(true, Acquire)).then(|| LockGuard(self))
    }
}

impl Drop for LockGuard {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.0.store(false, Release);
    }
}

/// A value under one of the locks.
pub struct Striped<T> {
    stripe: u8,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through `try_lock`, and so by one thread at a time.
unsafe impl<T: Send> Sync for Striped<T> {}

pub struct Guard<'a, T> {
    value: &'a mut T,
    _lock: LockGuard,
}

impl<T> Striped<T> {
    pub fn new(stripe: usize, value: T) -> Self {
        watch_forks();
        Striped { stripe: (stripe % STRIPES) as u8, value: UnsafeCell::new(value) }
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        let lock = LOCKS[usize::from(self.stripe) % STRIPES].try_lock()?;
        // SAFETY: this value's lock is held, and the guard keeps it as long as the reference.
        Some(Guard { value: unsafe { &mut *self.value.get() }, _lock: lock })
    }

    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        work(&mut retry(|| self.try_lock()))
    }
}

impl<T: Default> Default for Striped<T> {
    fn default() -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        Striped::new(MADE.fetch_add(1, Relaxed) as usize, T::default())
    }
}

/// Values under one lock each, so that a caller can hold any set of them.
pub struct Stripes<T>(Box<[UnsafeCell<T>]>);

// SAFETY: each value is reached only through `try_lock`, and so by one thread at a time.
unsafe impl<T: Send> Sync for Stripes<T> {}

impl<T: Default> Stripes<T> {
    pub fn new(count: usize) -> Self {
        watch_forks();
        Stripes((0..count).map(|_| UnsafeCell::default()).collect())
    }

    #[inline(always)]
    pub fn count(&self) -> usize {
        self.0.len()
    }

    #[inline(always)]
    pub fn try_lock(&self, nth: usize) -> Option<Guard<'_, T>> {
        let (value, lock) = (self.0.get(nth)?, LOCKS[nth % STRIPES].try_lock()?);
        // SAFETY: this value's lock is held, and the guard keeps it as long as the reference.
        Some(Guard { value: unsafe { &mut *value.get() }, _lock: lock })
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        self.value
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        self.value
    }
}

/// A value that a forked child does not inherit, but starts anew.
#[derive(Default)]
pub struct PerProcess<T>(Striped<(u32, T)>);

impl<T: Default> PerProcess<T> {
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        // Declared first, so that it is dropped after the lock is released.
        let _inherited;
        let mut guard = retry(|| self.0.try_lock());
        if guard.0 != generation() {
            _inherited = std::mem::replace(&mut *guard, (generation(), T::default()));
        }
        work(&mut guard.1)
    }
}

/// Every lock at once.
pub struct AllLocks(#[expect(dead_code, reason = "they are only held")] [LockGuard; STRIPES]);

impl AllLocks {
    pub fn take() -> AllLocks {
        AllLocks(LOCKS.each_ref().map(|lock| retry(|| lock.try_lock())))
    }

    pub fn get<'a, T>(&'a mut self, values: &'a Stripes<T>, nth: usize) -> &'a mut T {
        // SAFETY: this value's lock is held, and `self` lends out only one value at a time.
        unsafe { &mut *values.0[nth].get() }
    }
}

/// Tries until it succeeds, waiting a little longer each time.
pub fn retry<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let mut tries = 0;
    loop {
        match (attempt(), tries) {
            (Some(done), _) => return done,
            (None, 0..8) => (0..2 << tries).for_each(|_| std::hint::spin_loop()),
            (None, 8..16) => std::thread::yield_now(),
            (None, _) => std::thread::sleep(Duration::from_micros(50)),
        }
        tries = 16.min(tries + 1);
    }
}

/// Differs between a process and its forked child, once any `Striped` exists. Never zero.
#[inline(always)]
pub fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

/// Holds every lock across a fork, so that the child finds each value whole and unlocked.
fn watch_forks() {
    #[cfg(unix)]
    {
        extern "C" fn before() {
            std::mem::forget(AllLocks::take());
        }
        extern "C" fn in_parent() {
            LOCKS.iter().for_each(|lock| drop(LockGuard(lock)));
        }
        extern "C" fn in_child() {
            GENERATION.fetch_add(1, Relaxed);
            in_parent();
        }
        static REGISTERED: std::sync::Once = std::sync::Once::new();
        // SAFETY: the handlers take no arguments, and Python never unloads an extension.
        REGISTERED.call_once(|| unsafe {
            libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child));
        });
    }
}
