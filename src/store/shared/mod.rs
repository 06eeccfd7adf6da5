//! The store that the processes of one machine share, through a mapped file.
//!
//! A shard's lock is one word that names its holder's membership, which ends when that process
//! does. So taking a lock costs one atomic instruction, and a waiter can still tell a dead holder
//! from a slow one.

mod fallback;
mod file;
mod format_1;
mod layout;
mod membership;
pub mod registry;
mod system;
#[cfg(all(test, unix))]
mod tests;
mod upgrade;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

use super::local::{Busy, Seed, Shards, Watchdog};
use super::notice::{Event, Notices};
use super::table::{Region, Table};
use super::{Memory, StoreError};
use crate::clock::{self, Micros};
use crate::key::Digest;
pub use fallback::open as open_fallback;
pub use file::{Opened, folders, open, open_seeded, rejoin_all, remove_if_unused};
use membership::Membership;
use system::{HOLDER, Mapping, ShardGuard};

pub const DEFAULT_BYTES: u64 = 48_000_000;
/// No decision takes this long, so it is time to ask whether the holder is alive.
const SUSPECT_AFTER: Micros = 5_000;
const GIVE_UP_AFTER: Micros = 400_000;

const STALLED: &str = "a process has stopped while it holds part of the shared store";

pub struct Shared {
    pub secret: Digest,
    /// Decides for this process while a shard is out of reach.
    pub fallback: Arc<Memory>,
    mapping: Mapping,
    boot_time: Micros,
    membership: Membership,
    /// The lock word of a holder that was given up on, or zero, and its shard.
    stalled: (AtomicU64, AtomicUsize),
    /// So that this is logged only once.
    has_failed_to_lock: AtomicBool,
    notices: Notices,
}

impl Shared {
    pub fn seed(&self) -> Seed {
        Seed { secret: self.secret, boot_time: self.boot_time }
    }

    pub fn backfills(&self) -> [&AtomicU64; 2] {
        layout::BACKFILLS.map(|word| &self.mapping.atomics()[word])
    }

    /// Whether another process has it open.
    pub fn has_other_users(&self) -> io::Result<bool> {
        self.membership.is_any_held_but(self.ensure_member()?)
    }

    #[inline(always)]
    fn lock_word(&self, shard: usize) -> u64 {
        self.mapping.atomics()[layout::lock(shard)].load(Relaxed)
    }

    /// This process's membership. It takes one on opening the file, and again after a fork.
    fn ensure_member(&self) -> io::Result<u32> {
        let take = || self.membership.take(&self.mapping.atomics()[layout::NEXT_MEMBER]);
        self.membership.number().map_or_else(take, Ok)
    }

    #[inline(always)]
    fn acquire(&self, shard: usize, seen: u64) -> Option<Table<Locked<'_>>> {
        let start = self.mapping.layout().shard(shard).start;
        let held = self.mapping.acquire(shard, seen, self.membership.number()?)?;
        Some(Table(Locked { held, shared: self, start }))
    }

    fn is_stalled(&self) -> bool {
        let word = self.stalled.0.load(Relaxed);
        word != 0 && word == self.lock_word(self.stalled.1.load(Relaxed))
    }

    /// Notes the end of a stall.
    #[inline(always)]
    pub fn check_for_recovery(&self) {
        if self.stalled.0.load(Relaxed) != 0
            && !self.is_stalled()
            && self.stalled.0.swap(0, Relaxed) != 0
        {
            self.notices.note(Event::Recovered);
        }
    }
}

impl Shards for Shared {
    type Locked<'a> = Locked<'a>;

    #[inline(always)]
    fn count(&self) -> usize {
        self.mapping.layout().shards
    }

    #[inline(always)]
    fn try_lock(&self, shard: usize) -> Result<Table<Locked<'_>>, Busy> {
        self.acquire(shard, self.lock_word(shard) & !HOLDER).ok_or(Busy(shard))
    }

    /// Frees the shard if its holder has died, and fails if that one has stopped.
    fn watch(&self, Busy(shard): Busy, watchdog: &mut Watchdog) -> Result<(), StoreError> {
        if let Err(error) = self.ensure_member() {
            let why = format!("cannot lock the shared store: {error}");
            if !self.has_failed_to_lock.swap(true, Relaxed) {
                self.notices.failed(why.clone());
            }
            return Err(StoreError(why));
        }
        let (word, now) = (self.lock_word(shard), clock::uptime());
        // Time for which this process was itself stopped is not held against the holder.
        let waited = watchdog.waited + (now - watchdog.looked_at).min(GIVE_UP_AFTER / 8);
        *watchdog = Watchdog {
            lock_word: word,
            looked_at: now,
            waited: if word == watchdog.lock_word { waited } else { 0 },
        };
        let given_up = self.is_stalled() && self.stalled.0.load(Relaxed) & HOLDER == word & HOLDER;
        if word & HOLDER == 0 || (watchdog.waited < SUSPECT_AFTER && !given_up) {
            return Ok(());
        }

        // A holder about whom nothing can be learned may be alive.
        if !self.membership.is_alive((word >> 32) as u32).unwrap_or(true) {
            if let Some(mut table) = self.acquire(shard, word)
                && table.recover().is_none()
            {
                table.clear();
                self.notices.note(Event::Damaged);
            }
            return Ok(());
        }
        if !given_up && watchdog.waited < GIVE_UP_AFTER {
            return Ok(());
        }
        if !given_up {
            self.stalled.1.store(shard, Relaxed);
            if self.stalled.0.swap(word, Relaxed) == 0 {
                self.notices.failed(STALLED.into());
            }
        }
        Err(StoreError(STALLED.into()))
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
        [layout::COARSENED, layout::DROPPED].map(|word| &self.mapping.atomics()[word])
    }
}

pub struct Locked<'a> {
    held: ShardGuard<'a>,
    shared: &'a Shared,
    start: usize,
}

impl Region for Locked<'_> {
    const DURABLE: bool = true;

    #[inline(always)]
    fn words(&mut self) -> &mut [u64] {
        self.held.words()
    }

    fn max_words(&self) -> usize {
        self.shared.mapping.layout().shard(0).len()
    }

    /// A file's memory is never given back.
    fn resize(&mut self, from: usize, to: usize) -> bool {
        if to <= from {
            return false;
        }
        let words = self.start + from..self.start + to;
        let through_the_file = || layout::reserve(&*self.shared.membership.file()?, words.clone());
        self.shared.mapping.populate(words.clone()).unwrap_or_else(through_the_file).is_ok()
    }
}
