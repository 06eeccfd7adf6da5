//! The store in this process's own memory.

use std::cell::UnsafeCell;

use memmap2::MmapMut;
use parking_lot::{Mutex, MutexGuard};

use super::local::{self, Busy, MAX_SHARDS, Shards};
use super::notice::Notices;
use super::table::{self, Region, Table};
use crate::clock::{self, Micros};
use crate::key::Digest;

pub const DEFAULT_BYTES: u64 = 256_000_000;
/// Larger shards get a mapping of their own, whose untouched pages cost nothing, which grows in
/// place, and which goes back to the system when it is freed.
const MAX_VEC_WORDS: usize = 2048;

/// Lock `n` guards shard `n` of every memory store. That keeps an idle limiter small, and lets a
/// fork find every lock. They are only ever tried, since parking is not safe across a fork.
static LOCKS: [Padded; MAX_SHARDS] = [const { Padded(Mutex::new(())) }; MAX_SHARDS];

#[repr(align(128))]
struct Padded(Mutex<()>);

pub struct Memory {
    pub secret: Digest,
    pub max_bytes: u64,
    notices: Notices,
    boot_time: Micros,
    shard_words: usize,
    shards: Box<[UnsafeCell<Option<Box<Heap>>>]>,
}

// SAFETY: a shard is reached only through `try_lock`, which holds its lock meanwhile.
unsafe impl Sync for Memory {}

impl Memory {
    pub fn new(max_bytes: u64) -> Memory {
        #[cfg(unix)]
        fork::guard();
        let count = local::shard_count(max_bytes);
        Memory {
            secret: Digest::random(),
            max_bytes,
            notices: Notices::default(),
            boot_time: clock::boot_time(),
            shard_words: (max_bytes / 8 / count as u64).min(table::MAX_WORDS as u64) as usize,
            shards: (0..count).map(|_| UnsafeCell::new(None)).collect(),
        }
    }
}

impl Shards for Memory {
    type Locked<'a> = Locked<'a>;

    #[inline(always)]
    fn count(&self) -> usize {
        self.shards.len()
    }

    #[inline(always)]
    fn try_lock(&self, shard: usize) -> Result<Table<Locked<'_>>, Busy> {
        let guard = LOCKS[shard].0.try_lock().ok_or(Busy(shard))?;
        // SAFETY: this shard's lock is held, and `Locked` keeps it as long as this reference.
        let heap = unsafe { &mut *self.shards[shard].get() }.get_or_insert_default();
        Ok(Table(Locked { heap, max_words: self.shard_words, _guard: guard }))
    }

    #[inline(always)]
    fn before_locking(&self) {
        clock::recent::refresh();
    }

    #[inline(always)]
    fn now(&self) -> Micros {
        self.boot_time + clock::recent::uptime()
    }

    #[inline(always)]
    fn notices(&self) -> &Notices {
        &self.notices
    }
}

#[derive(Default)]
struct Heap {
    small: Vec<u64>,
    mapped: Option<MmapMut>,
    /// The most words of `mapped` that have been in use.
    touched: usize,
}

pub struct Locked<'a> {
    heap: &'a mut Heap,
    max_words: usize,
    _guard: MutexGuard<'static, ()>,
}

impl Region for Locked<'_> {
    const DURABLE: bool = false;

    #[inline(always)]
    fn words(&mut self) -> &mut [u64] {
        match &mut self.heap.mapped {
            Some(mapped) => bytemuck::cast_slice_mut(mapped),
            None => &mut self.heap.small,
        }
    }

    fn max_words(&self) -> usize {
        self.max_words
    }

    fn resize(&mut self, len: usize, kept: usize) -> bool {
        if self.heap.mapped.is_some() && len > self.heap.touched / 2 {
            self.heap.touched = self.heap.touched.max(len);
            return true;
        }
        let mut heap = Heap { touched: len, ..Heap::default() };
        if len <= MAX_VEC_WORDS {
            heap.small = vec![0; len];
        } else if let Ok(mapped) = MmapMut::map_anon(self.max_words * 8) {
            // A huge page would make a small shard take two megabytes.
            #[cfg(target_os = "linux")]
            let _ = mapped.advise(memmap2::Advice::NoHugePage);
            heap.mapped = Some(mapped);
        } else {
            return false;
        }
        let old = &mut std::mem::replace(self.heap, heap);
        let old = old.mapped.as_deref().map_or(&*old.small, bytemuck::cast_slice);
        self.words()[..kept].copy_from_slice(&old[..kept]);
        true
    }
}

/// Holds every lock across a fork, so that the child finds each shard whole and unlocked.
#[cfg(unix)]
mod fork {
    use super::LOCKS;

    pub fn guard() {
        static REGISTERED: std::sync::Once = std::sync::Once::new();
        // SAFETY: the handlers take no arguments, and Python never unloads an extension.
        REGISTERED.call_once(|| unsafe {
            libc::pthread_atfork(Some(lock_all), Some(unlock_all), Some(unlock_all));
        });
    }

    /// A holder needs neither the GIL nor another lock to finish, so this cannot deadlock.
    extern "C" fn lock_all() {
        for lock in &LOCKS {
            while lock.0.try_lock().map(std::mem::forget).is_none() {
                std::thread::yield_now();
            }
        }
    }

    extern "C" fn unlock_all() {
        for lock in &LOCKS {
            // SAFETY: `lock_all` took this lock on this thread, and forgot its guard.
            unsafe { lock.0.force_unlock() };
        }
    }
}
