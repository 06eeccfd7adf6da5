//! The store in this process's own memory.

mod moving;

use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use memmap2::MmapMut;

use super::StoreError;
use super::local::{self, Busy, Seed, Shards, Watchdog};
use super::lock::{Guard, Stripes};
use super::notice::Notices;
use super::shared::Shared;
use super::table::{self, Region, Table};
use crate::clock::{self, Micros};
use crate::key::Digest;
pub use moving::move_to;

pub const DEFAULT_BYTES: u64 = 256_000_000;
/// Larger shards get a mapping of their own, whose untouched pages cost nothing, which grows in
/// place, and which goes back to the system when it is freed.
const MAX_VEC_WORDS: usize = 1024;

pub struct Memory {
    pub secret: Digest,
    pub max_bytes: u64,
    /// Whether it is moved to a file before a fork, where any other is copied by the fork.
    pub is_movable: bool,
    notices: Notices,
    evictions: [AtomicU64; 2],
    boot_time: Micros,
    shard_words: usize,
    shards: Stripes<Heap>,
    /// A bit for each shard that has memory.
    shards_in_use: AtomicU64,
    /// Set as a move begins. From then on no shard can be locked.
    is_closed: AtomicBool,
    /// Set as a move ends.
    moved_to: OnceLock<Arc<Shared>>,
}

impl Memory {
    pub fn new(max_bytes: u64) -> Memory {
        Memory { is_movable: false, ..Memory::movable(max_bytes, Seed::new()) }
    }

    pub fn movable(max_bytes: u64, Seed { secret, boot_time }: Seed) -> Memory {
        let count = local::shard_count(max_bytes);
        Memory {
            secret,
            max_bytes,
            is_movable: true,
            notices: Notices::default(),
            evictions: Default::default(),
            boot_time,
            shard_words: (max_bytes / 8 / count as u64).min(table::MAX_WORDS as u64) as usize,
            shards: Stripes::new(count),
            shards_in_use: 0.into(),
            is_closed: false.into(),
            moved_to: OnceLock::new(),
        }
    }

    /// The file that has taken its place.
    #[inline(always)]
    pub fn moved_to(&self) -> Option<&Arc<Shared>> {
        self.moved_to.get()
    }
}

impl Shards for Memory {
    type Locked<'a> = Locked<'a>;

    #[inline(always)]
    fn count(&self) -> usize {
        self.shards.count()
    }

    #[inline(always)]
    fn try_lock(&self, shard: usize) -> Result<Table<Locked<'_>>, Busy> {
        let heap = self.shards.try_lock(shard).filter(|_| !self.is_closed.load(Relaxed));
        Ok(Table(Locked { heap: heap.ok_or(Busy(shard))?, shard, memory: self }))
    }

    fn watch(&self, _: Busy, _: &mut Watchdog) -> Result<(), StoreError> {
        self.moved_to().map_or(Ok(()), |_| Err(StoreError("the store has moved".into())))
    }

    #[inline(always)]
    fn now(&self) -> Micros {
        self.boot_time + clock::recent::uptime()
    }

    #[inline(always)]
    fn notices(&self) -> &Notices {
        &self.notices
    }

    fn evictions(&self) -> [&AtomicU64; 2] {
        self.evictions.each_ref()
    }
}

/// A shard's words. A decision reaches them without asking what kind of memory they are in.
struct Heap {
    words: NonNull<[u64]>,
    owner: Option<Box<Owner>>,
}

enum Owner {
    Vec(#[expect(dead_code, reason = "it is only held")] Vec<u64>),
    Mapping(#[expect(dead_code, reason = "it is only held")] MmapMut),
}

// SAFETY: `words` points only into `owner`, which may be sent.
unsafe impl Send for Heap {}

impl Default for Heap {
    fn default() -> Heap {
        Heap { words: NonNull::slice_from_raw_parts(NonNull::dangling(), 0), owner: None }
    }
}

impl Heap {
    fn small(len: usize) -> Heap {
        let mut words = vec![0; len];
        Heap { words: words.as_mut_slice().into(), owner: Some(Owner::Vec(words).into()) }
    }

    fn mapped(shard: usize, max_words: usize) -> Option<Heap> {
        // Otherwise every header would fall in one set of the cache, which holds only a few.
        let start = 8 * shard;
        let mut mapping = MmapMut::map_anon((start + max_words) * 8).ok()?;
        // A huge page would make a small shard take two megabytes.
        #[cfg(target_os = "linux")]
        let _ = mapping.advise(memmap2::Advice::NoHugePage);
        let words: &mut [u64] = bytemuck::cast_slice_mut(&mut mapping);
        Some(Heap {
            words: (&mut words[start..]).into(),
            owner: Some(Owner::Mapping(mapping).into()),
        })
    }

    #[inline(always)]
    fn words(&mut self) -> &mut [u64] {
        // SAFETY: the owner keeps the memory in place as long as `self` lives, and is never used
        // to reach it, so this is the only reference.
        unsafe { self.words.as_mut() }
    }
}

/// A shard that is only being read.
impl Region for &mut Heap {
    const DURABLE: bool = false;

    fn words(&mut self) -> &mut [u64] {
        Heap::words(self)
    }

    fn max_words(&self) -> usize {
        self.words.len()
    }

    fn resize(&mut self, _: usize, _: usize) -> bool {
        false
    }
}

pub struct Locked<'a> {
    heap: Guard<'a, Heap>,
    shard: usize,
    memory: &'a Memory,
}

impl Region for Locked<'_> {
    const DURABLE: bool = false;

    #[inline(always)]
    fn words(&mut self) -> &mut [u64] {
        self.heap.words()
    }

    fn max_words(&self) -> usize {
        self.memory.shard_words
    }

    fn resize(&mut self, from: usize, to: usize) -> bool {
        if from < to && matches!(self.heap.owner.as_deref(), Some(Owner::Mapping(_))) {
            return true;
        }
        let heap = match to {
            ..=MAX_VEC_WORDS => Some(Heap::small(to)),
            _ => Heap::mapped(self.shard, self.max_words()),
        };
        let Some(mut heap) = heap else { return false };
        let kept = from.min(to);
        heap.words()[..kept].copy_from_slice(&self.heap.words()[..kept]);
        *self.heap = heap;
        if from == 0 {
            self.memory.shards_in_use.fetch_or(1 << self.shard, Relaxed);
        }
        true
    }
}
