//! One shard of a local store: a hash table in plain words, the same on the heap and in a file.
//!
//! ```text
//! [ header | records, in the order that they came | free | index ]
//!                                                TOP    END
//! ```
//!
//! Records are only ever appended. When the room runs out, or half of them are due to expire, a
//! sweep closes the gaps, resizes the shard and rebuilds the index.
//!
//! The words may have been written by anyone, so every offset is checked, and `None` means that
//! they do not hold together.

mod journal;
mod sweep;
#[cfg(test)]
mod tests;

use std::ops::Range;

use crate::clock::Micros;
use crate::key::Digest;
use crate::rule::Rule;

/// Where the records end.
const TOP: usize = 0;
/// Where the room for records ends. Zero in a shard that has never been used.
const END: usize = 1;
const SWEEP_AT: usize = 2;
const HEADER_WORDS: usize = journal::JOURNAL.end;

/// A record is `[key, rule and length, expiry and share, state...]`.
const RECORD_HEAD: usize = 3;
const MIN_RECORD: usize = RECORD_HEAD + 3;
/// The length and the share are the low bits of their words.
const LOW: u64 = 0xffff;
/// In place of the expiry and share. It reads as having expired long ago.
const DEAD: u64 = 1 << 63;

/// An index slot is a record's offset above eight bits of its key, or zero.
const SLOT_TAG_BITS: u32 = 8;
pub const MAX_WORDS: usize = 1 << (32 - SLOT_TAG_BITS);

/// The memory under one shard, to which the holder has sole access.
pub trait Region {
    /// Whether the words outlive a process that is killed while it writes them.
    const DURABLE: bool;
    fn words(&mut self) -> &mut [u64];
    fn max_words(&self) -> usize;
    /// Makes sure of `len` words, keeping the first `kept`. False if there is no memory for them.
    fn resize(&mut self, len: usize, kept: usize) -> bool;
}

/// Names one key's usage under one rule.
#[derive(Clone, Copy)]
pub struct Id {
    key: u64,
    rule: u64,
}

impl Id {
    #[inline(always)]
    pub fn new(key: Digest, rule: &Rule) -> Id {
        Id { key: key.0, rule: (key.1 ^ rule.id.wrapping_mul(0x9e37_79b9_7f4a_7c15)) & !LOW }
    }

    /// No rule's id is zero.
    pub fn of_no_rule(key: Digest) -> Id {
        Id { key: key.0, rule: key.1 & !LOW }
    }
}

/// What a sweep needs to know about a record: when it expires, and how much of its limit is used.
#[derive(Clone, Copy)]
pub struct Worth(u64);

impl Worth {
    #[inline(always)]
    pub fn new(expires: Micros, share: u16) -> Worth {
        let rounded_up = expires.min(1 << 54) + 255;
        Worth((rounded_up << 8) as u64 & !LOW | u64::from(share))
    }

    fn expires(self) -> Micros {
        (self.0 & !LOW) as Micros >> 8
    }

    fn share(self) -> u64 {
        self.0 & LOW
    }
}

pub struct Table<R>(pub R);

/// Two slots a word, so the index is at most two thirds full.
#[inline(always)]
fn index_words(end: usize) -> usize {
    end / 8
}

/// The records and the index.
#[inline(always)]
fn split(words: &mut [u64]) -> Option<(&mut [u64], &mut [u32])> {
    let end = words.get(END).map_or(0, |end| *end as usize);
    let (records, rest) = words.split_at_mut_checked(end)?;
    Some((records, bytemuck::cast_slice_mut(rest.get_mut(..index_words(end))?)))
}

/// Walks the slots for `key` up to the first that is free, or whose record `stop_at` accepts.
/// All of a key's rules lie on this one walk.
#[inline(always)]
fn probe(index: &[u32], key: u64, mut stop_at: impl FnMut(usize) -> bool) -> Option<usize> {
    let mut slot = (((key >> 32) * index.len() as u64) >> 32) as usize;
    for _ in 0..index.len() {
        let entry = *index.get(slot)?;
        if entry == 0 || (entry as u8 == key as u8 && stop_at((entry >> SLOT_TAG_BITS) as usize)) {
            return Some(slot);
        }
        slot = if slot + 1 == index.len() { 0 } else { slot + 1 };
    }
    None
}

#[inline(always)]
fn holds(records: &[u64], at: usize, id: Id) -> bool {
    matches!(records.get(at..), Some(&[key, rule, worth, ..])
        if key == id.key && rule & !LOW == id.rule && worth != DEAD)
}

/// Taking over the slot of the record that it replaces spares each lookup a cache miss.
#[inline(always)]
fn link(index: &mut [u32], key: u64, at: usize, replaced: Option<usize>) -> Option<()> {
    index[probe(index, key, |other| Some(other) == replaced)?] =
        (at as u32) << SLOT_TAG_BITS | u32::from(key as u8);
    Some(())
}

/// The extent of the record that starts at `at`.
#[inline(always)]
fn record_at(records: &[u64], at: usize) -> Option<Range<usize>> {
    let len = (*records.get(at + 1)? & LOW) as usize;
    (len >= MIN_RECORD && at >= HEADER_WORDS && at + len <= records.len()).then_some(at..at + len)
}

impl<R: Region> Table<R> {
    /// The offset of the record for `id`, which is good until the next `put` or `sweep`.
    #[inline(always)]
    pub fn find(&mut self, id: Id) -> Option<usize> {
        let (records, index) = split(self.0.words())?;
        let entry = index[probe(index, id.key, |at| holds(records, at, id))?];
        (entry != 0).then_some((entry >> SLOT_TAG_BITS) as usize)
    }

    pub fn read(&mut self, id: Id) -> Option<&[u64]> {
        let at = self.find(id)?;
        let words = self.0.words();
        words.get(at + RECORD_HEAD..record_at(words, at)?.end)
    }

    /// Edits a record's state in place. `change` also gives its new worth, if it has one.
    #[inline(always)]
    pub fn update<T>(
        &mut self,
        at: usize,
        change: impl FnOnce(&mut [u64]) -> Option<(T, Option<Worth>)>,
    ) -> Option<T> {
        let words = self.0.words();
        let record = record_at(words, at)?;
        journal::begin::<R>(words, Some(at));
        let (head, state) = words[record].split_at_mut(RECORD_HEAD);
        let (result, worth) = change(state)?;
        if let Some(worth) = worth {
            head[2] = worth.0;
        }
        journal::commit::<R>(words);
        Some(result)
    }

    /// Stores a state in a new record, in place of any older one for `id`. Returns the number of
    /// live records that had to be dropped.
    pub fn put(&mut self, id: Id, state: &[u64], worth: Worth, now: Micros) -> Option<u64> {
        let len = RECORD_HEAD + state.len();
        let dropped = if self.free_words() < len { self.sweep(len, now)? } else { 0 };
        if self.free_words() < len {
            return Some(dropped + u64::from(self.find(id).is_none()));
        }
        let older = self.find(id);
        let words = self.0.words();
        journal::begin::<R>(words, older);
        let (records, index) = split(words)?;
        let at = records[TOP] as usize;
        let (head, body) = records.get_mut(at..at + len)?.split_at_mut(RECORD_HEAD);
        head.copy_from_slice(&[id.key, id.rule | len as u64, worth.0]);
        body.copy_from_slice(state);
        records[TOP] = (at + len) as u64;
        link(index, id.key, at, older)?;
        if let Some(older) = older {
            records[older + 2] = DEAD;
        }
        journal::commit::<R>(words);
        Some(dropped)
    }

    /// Forgets a key under every rule.
    pub fn forget(&mut self, key: Digest) {
        let Some((records, index)) = split(self.0.words()) else { return };
        probe(index, key.0, |at| {
            if let Some([stored, _, worth, ..]) = records.get_mut(at..)
                && *stored == key.0
            {
                *worth = DEAD;
            }
            false
        });
    }

    /// Whether enough records may have expired to be worth a sweep.
    #[inline(always)]
    pub fn is_due(&mut self, now: Micros) -> bool {
        self.0.words().get(SWEEP_AT).is_some_and(|due| now >= *due as Micros)
    }

    /// Whether a store of such shards outgrows the processor's nearer caches.
    pub fn is_large(&mut self) -> bool {
        self.0.words().get(TOP).is_some_and(|top| *top > 8192)
    }

    /// Forgets everything.
    #[cold]
    pub fn clear(&mut self) {
        if let Some(header) = self.0.words().get_mut(..HEADER_WORDS) {
            header.fill(0);
        }
    }

    fn free_words(&mut self) -> usize {
        match *self.0.words() {
            [top, end, ..] => end.saturating_sub(top) as usize,
            _ => 0,
        }
    }
}
