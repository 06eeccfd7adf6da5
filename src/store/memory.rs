//! The store in this process's own memory.

use std::sync::atomic::AtomicU64;

use memmap2::MmapMut;

use super::local::{self, Busy, Shards};
use super::lock::{Guard, Striped};
use super::notice::Notices;
use super::table::{self, Region, Table};
use crate::clock::{self, Micros};
use crate::key::Digest;

pub const DEFAULT_BYTES: u64 = 256_000_000;
/// Larger shards get a mapping of their own, whose untouched pages cost nothing, which grows in
/// place, and which goes back to the system when it is freed.
const MAX_VEC_WORDS: usize = 2048;

pub struct Memory {
    pub secret: Digest,
    pub max_bytes: u64,
    notices: Notices,
    dropped: AtomicU64,
    override_flag: AtomicU64,
    boot_time: Micros,
    shard_words: usize,
    shards: Box<[Striped<Option<Box<Heap>>>]>,
}

impl Memory {
    pub fn new(max_bytes: u64) -> Memory {
        let count = local::shard_count(max_bytes);
        Memory {
            secret: Digest::random(),
            max_bytes,
            notices: Notices::default(),
            dropped: AtomicU64::new(0),
            override_flag: AtomicU64::new(0),
            boot_time: clock::boot_time(),
            shard_words: (max_bytes / 8 / count as u64).min(table::MAX_WORDS as u64) as usize,
            shards: (0..count).map(|shard| Striped::new(shard, None)).collect(),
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
        let guard = self.shards[shard].try_lock().ok_or(Busy(shard))?;
        let heap = guard.map(|heap| &mut **heap.get_or_insert_default());
        Ok(Table(Locked { heap, max_words: self.shard_words }))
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

    fn dropped(&self) -> &AtomicU64 {
        &self.dropped
    }

    #[inline(always)]
    fn override_flag(&self) -> &AtomicU64 {
        &self.override_flag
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
    heap: Guard<'a, Heap>,
    max_words: usize,
}

impl Region for Locked<'_> {
    const DURABLE: bool = false;

    #[inline(always)]
    fn words(&mut self) -> &mut [u64] {
        match &mut *self.heap {
            Heap { mapped: Some(mapped), .. } => bytemuck::cast_slice_mut(mapped),
            Heap { small, .. } => small,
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
        let old = &mut std::mem::replace(&mut *self.heap, heap);
        let old = old.mapped.as_deref().map_or(&*old.small, bytemuck::cast_slice);
        self.words()[..kept].copy_from_slice(&old[..kept]);
        true
    }
}
