//! The sliding log, and the sliding counter, which is the same with fewer entries.
//!
//! An entry is `[time, running total]`, so that any sum is one subtraction and any search is
//! binary. Totals wrap. The state is the newest entry, the total that has expired, the range of
//! older entries that are live, and then the room for those entries, oldest first.
//!
//! A log is exact until it fills up. From then until it next empties, entries in the same slice
//! of the window merge forwards in time, which can bring a token back late but never early.

use super::{HEAD_WORDS, Meter, count, instant};
use crate::clock::Micros;
use crate::decision::Receipt;
use crate::rule::{Kind, Rule};

type Entry = [u64; 2];

pub const FRESH_WORDS: usize = HEAD_WORDS + 2;

/// Set in the word that holds the range.
const MERGING: u64 = 1 << 63;

pub struct Log<'a> {
    rule: &'a Rule,
    head: &'a mut [u64; HEAD_WORDS],
    room: &'a mut [Entry],
    now: Micros,
    newest: Entry,
    expired: u64,
    first: usize,
    end: usize,
    merging: bool,
}

/// Into how many slices the window is cut when entries have to merge.
fn slices(rule: &Rule) -> usize {
    if rule.kind == Kind::SlidingLog { 1000 } else { 60 }
}

fn slice(rule: &Rule) -> Micros {
    (rule.span as u64).div_ceil(slices(rule) as u64) as Micros
}

/// A log with this many entries is full. The margin spreads the cost of merging them.
fn max_entries(rule: &Rule) -> usize {
    slices(rule) + slices(rule) / 8
}

/// The same log with room to grow, and with neighbours merged forwards if it is full.
pub fn repack(rule: &Rule, state: &mut [u64], now: Micros) -> Option<Vec<u64>> {
    let log = Log::load(rule, state, now)?;
    let mut packed = Vec::with_capacity(HEAD_WORDS + 4 * log.older().len() + 8);
    packed.extend([log.newest[0], log.newest[1], log.expired, 0]);
    let full = log.older().len() >= max_entries(rule);
    if !full {
        packed.extend(log.older().as_flattened());
    } else {
        let slice = slice(rule);
        let mut slice_end = Micros::MIN;
        for entry in log.older() {
            let at = instant(entry[0]);
            if at < slice_end {
                packed.truncate(packed.len() - 2);
            } else {
                slice_end = at - at.rem_euclid(slice) + slice;
            }
            packed.extend(entry);
        }
    }
    let entries = (packed.len() - HEAD_WORDS) / 2;
    packed[3] = entries as u64 | if full || log.merging { MERGING } else { 0 };
    let spare = (entries + 4).min(slices(rule) / 2);
    packed.resize(packed.len() + 2 * spare, 0);
    Some(packed)
}

impl Log<'_> {
    #[inline(always)]
    fn older(&self) -> &[Entry] {
        &self.room[self.first..self.end]
    }

    #[inline(always)]
    fn time_left(&self, entry: Entry) -> Micros {
        instant(entry[0]) + self.rule.span - self.now
    }

    /// The tokens that came after `total` was reached.
    #[inline(always)]
    fn since(&self, total: u64) -> u64 {
        count(self.newest[1].wrapping_sub(total))
    }
}

#[cold]
fn move_back(entries: &mut [Entry], step: Micros) {
    for entry in entries {
        entry[0] = entry[0].wrapping_sub(step as u64);
    }
}

impl<'a> Meter<'a> for Log<'a> {
    #[inline(always)]
    fn load(rule: &'a Rule, state: &'a mut [u64], now: Micros) -> Option<Self> {
        let (head, room) = state.split_first_chunk_mut()?;
        let [at, total, expired, range] = *head;
        let (room, _) = room.as_chunks_mut();
        let (first, end) = (((range & !MERGING) >> 32) as usize, range as u32 as usize);
        let older = room.get_mut(first..end)?;
        let newest = [instant(at).min(now) as u64, total];
        if now < instant(at) {
            move_back(older, instant(at) - now);
        }
        let merging = range & MERGING != 0;
        let mut log = Log { rule, head, room, now, newest, expired, first, end, merging };
        if log.time_left(newest) <= 0 {
            (log.expired, log.first, log.end, log.merging) = (total, 0, 0, false);
        } else if log.older().first().is_some_and(|oldest| log.time_left(*oldest) <= 0) {
            let gone = log.older().partition_point(|entry| log.time_left(*entry) <= 0);
            log.expired = log.older()[..gone].last()?[1];
            log.first += gone;
        }
        Some(log)
    }

    #[inline(always)]
    fn used(&self) -> u64 {
        self.since(self.expired)
    }

    /// Only a damaged entry can lie outside the window.
    #[inline]
    fn time_to(&self, level: u64) -> Micros {
        let last_to_go = self.older().partition_point(|entry| self.since(entry[1]) > level);
        let entry = *self.older().get(last_to_go).unwrap_or(&self.newest);
        self.time_left(entry).min(self.rule.span).max(1)
    }

    /// The newest entry is never empty, so it is the last to go.
    #[inline(always)]
    fn time_to_empty(&self) -> Micros {
        if self.used() == 0 { 0 } else { self.time_left(self.newest) }
    }

    /// With no room for the newest entry, its tokens move forwards, which never over-admits.
    #[inline(always)]
    fn take(&mut self, tokens: u64) {
        let age = self.now - instant(self.newest[0]);
        if age > 0
            && !(self.merging && age <= self.now.rem_euclid(slice(self.rule)))
            && self.used() > 0
            && let Some(free) = self.room.get_mut(self.end)
        {
            *free = self.newest;
            self.end += 1;
        }
        self.newest = [self.now as u64, self.newest[1].wrapping_add(tokens)];
    }

    /// How long until the oldest entry goes.
    fn mark(&self) -> [u64; 3] {
        let oldest = *self.older().first().unwrap_or(&self.newest);
        [if self.used() == 0 { 0 } else { self.time_left(oldest) as u64 }, 0, 0]
    }

    fn refund(&mut self, tokens: u64, receipt: Receipt) {
        if self.time_left([receipt.at as u64, 0]) <= 0 {
            return;
        }
        let holder = self.older().partition_point(|entry| instant(entry[0]) < receipt.at);
        let before = self.older()[..holder].last().map_or(self.expired, |entry| entry[1]);
        let held = self.older().get(holder).unwrap_or(&self.newest)[1].wrapping_sub(before);
        let tokens = tokens.min(held);
        for entry in self.room[self.first + holder..self.end].iter_mut().chain([&mut self.newest]) {
            entry[1] = entry[1].wrapping_sub(tokens);
        }
        while let Some(&entry) = self.older().last().filter(|entry| self.since(entry[1]) == 0) {
            self.newest = entry;
            self.end -= 1;
        }
    }

    #[inline(always)]
    fn save(self) -> bool {
        let range =
            (self.first as u64) << 32 | self.end as u64 | if self.merging { MERGING } else { 0 };
        *self.head = [self.newest[0], self.newest[1], self.expired, range];
        self.end == self.room.len() || self.end - self.first >= max_entries(self.rule)
    }
}
