//! The sliding log, and the sliding counter, which is the same with fewer entries.
//!
//! A log is exact until it has its most entries, or a full store coarsens it. Neighbours then merge
//! forwards in time, which can bring a token back late but never early.

pub mod coarse;
mod entries;
pub mod portable;
pub mod shortcut;
#[cfg(test)]
mod tests;

use std::ops::RangeInclusive;

use super::{HEAD_WORDS, Meter};
use crate::clock::Micros;
use crate::decision::{Receipt, Usage};
use crate::rule::{Kind, Rule};
use entries::{Entries, Entry, Shape};

/// Room for six single tokens.
pub const FRESH_WORDS: usize = HEAD_WORDS + 3;
/// A larger cost is not written out as that many single tokens.
const MOST_SINGLES_AT_ONCE: u64 = 4;

pub struct Log<'a> {
    rule: &'a Rule,
    entries: Entries<'a>,
    now: Micros,
}

/// Into how many slices the window is cut once a log has its most entries.
#[inline(always)]
fn slices(kind: Kind) -> usize {
    if kind == Kind::SlidingLog { 1000 } else { 60 }
}

pub fn slice(rule: &Rule) -> Micros {
    (rule.span as u64).div_ceil(slices(rule.kind) as u64) as Micros
}

/// The margin above the number of slices spreads the cost of merging.
#[inline(always)]
pub fn max_entries(kind: Kind) -> usize {
    slices(kind) + slices(kind) / 8
}

/// Whether two times lie in the same slice. Slices count from the Unix epoch.
#[inline(always)]
fn share_a_slice(earlier: Micros, later: Micros, slice: Micros) -> bool {
    later - earlier <= later.rem_euclid(slice)
}

/// Moves the tokens of each entry into the next, where `may_move` allows that.
fn merge_forwards(list: &mut Vec<Entry>, may_move: impl Fn(Entry, Entry) -> bool) {
    list.dedup_by(|later, earlier| {
        let moves = may_move(*earlier, *later);
        if moves {
            *earlier = (later.0, earlier.1 + later.1);
        }
        moves
    });
}

/// The same log with room to grow, and with neighbours merged if it has its most entries.
pub fn repack(rule: &Rule, state: &mut [u64], now: Micros) -> Option<Vec<u64>> {
    let old = Log::load(rule, state, now)?.entries;
    let shape = Shape::new(rule.span, rule.limit).at_level(old.shape.level());
    let shape = shape.merging(old.shape.is_merging());
    let are_singles = !old.has_totals() && old.tokens_in_newest() <= MOST_SINGLES_AT_ONCE;
    if are_singles && old.used <= max_entries(rule.kind) as u64 && shape.level() == 0 {
        return Some(old.resized(shape, capacity(rule, shape, old.used as usize)));
    }
    pack(rule, shape, old.list())
}

/// The same log with more tokens, each given with the time for which it still counts.
pub fn backfill(
    rule: &Rule,
    state: &mut [u64],
    now: Micros,
    tokens: &[(Micros, u64)],
) -> Option<Vec<u64>> {
    let old = Log::load(rule, state, now)?.entries;
    let mut list = old.list();
    list.extend(tokens.iter().map(|(left, tokens)| (now - (rule.span - left).max(0), *tokens)));
    pack_unsorted(rule, old.shape.is_merging(), list)
}

/// The log in `own` as it was `then`, with a total in `used`. Tokens that it has too many are taken
/// from its oldest, and those that it lacks are given the time `newest`.
pub fn level(
    rule: &Rule,
    own: &mut [u64],
    then: Micros,
    used: RangeInclusive<u64>,
    newest: Micros,
) -> Option<Vec<u64>> {
    let mut list = Entries::of(own).map(|own| own.list()).unwrap_or_default();
    list.retain(|(time, _)| *time > then - rule.span);
    let total: u64 = list.iter().map(|(_, tokens)| tokens).sum();
    let mut excess = total.saturating_sub(*used.end());
    for (_, tokens) in &mut list {
        (*tokens, excess) = (tokens.saturating_sub(excess), excess.saturating_sub(*tokens));
    }
    list.push((newest, used.start().saturating_sub(total)));
    pack_unsorted(rule, false, list)
}

fn pack_unsorted(rule: &Rule, is_merging: bool, mut list: Vec<Entry>) -> Option<Vec<u64>> {
    list.retain(|(_, tokens)| *tokens > 0);
    list.sort_unstable();
    merge_forwards(&mut list, |earlier, later| earlier.0 == later.0);
    let newest = list.last().map_or(0, |(time, _)| *time);
    list.retain(|(time, _)| *time > newest - rule.span);
    pack(rule, Shape::new(rule.span, rule.limit).merging(is_merging), list)
}

/// The smaller of the two forms of a log of these entries, with room to grow.
fn pack(rule: &Rule, mut shape: Shape, mut list: Vec<Entry>) -> Option<Vec<u64>> {
    if list.len() > max_entries(rule.kind) {
        let newest = list.pop()?;
        merge_forwards(&mut list, |earlier, later| share_a_slice(earlier.0, later.0, slice(rule)));
        list.push(newest);
        shape = shape.merging(true);
    }
    let used: u64 = list.iter().map(|(_, tokens)| tokens).sum();
    let most_singles = (list.len() + list.len() / 2).min(max_entries(rule.kind)) as u64;
    if used <= most_singles && !shape.is_merging() && shape.level() == 0 {
        return Entries::pack(shape, capacity(rule, shape, used as usize), &list);
    }
    let most_used = if used <= rule.limit { rule.limit } else { 2 * used };
    let shape = shape.with_widths(shape.widths().with_totals_up_to(most_used));
    Entries::pack(shape, capacity(rule, shape, list.len()), &list)
}

/// The room to give a log that needs `needed` entries now. It doubles, unless memory is short.
fn capacity(rule: &Rule, shape: Shape, needed: usize) -> usize {
    let most = if needed as u64 <= rule.limit { rule.limit } else { u64::MAX };
    let wanted = if shape.level() == 0 { 2 * needed + 2 } else { coarse::capacity(needed) };
    (wanted.min(max_entries(rule.kind)) as u64).min(most).max(needed as u64) as usize
}

impl Log<'_> {
    /// Until an entry expires. Only a damaged one can lie outside the window.
    #[inline(always)]
    fn time_left(&self, nth: usize) -> Micros {
        (self.entries.time(nth) + self.rule.span - self.now).clamp(1, self.rule.span)
    }

    /// Whether the newest entry's tokens are to move forwards to now.
    #[inline(always)]
    fn newest_moves(&self) -> bool {
        let Entries { shape, newest, .. } = self.entries;
        if shape.is_merging() && share_a_slice(newest, self.now, slice(self.rule)) {
            return true;
        }
        shape.level() > 0
            && coarse::Bounds::at(shape.level(), shape.span(), self.rule.limit)
                .allow((newest, self.entries.tokens_in_newest()), self.now)
    }
}

impl<'a> Meter<'a> for Log<'a> {
    #[inline(always)]
    fn load(rule: &'a Rule, state: &'a mut [u64], now: Micros) -> Option<Self> {
        let shape = Shape::of(state).unwrap_or_else(|| Shape::new(rule.span, rule.limit));
        let mut entries = Entries::open(state, shape)?;
        if now < entries.newest {
            entries.move_back_to(now);
        }
        let has_expired = |time: Micros| time <= now - rule.span;
        if has_expired(entries.newest) {
            entries.clear();
        } else if has_expired(entries.time(0)) {
            entries.drop_oldest(entries.count_while(
                #[inline(always)]
                |nth| has_expired(entries.time(nth)),
            ));
        }
        Some(Log { rule, entries, now })
    }

    #[inline(always)]
    fn used(&self) -> u64 {
        self.entries.used
    }

    #[inline(always)]
    fn time_to(&self, level: u64) -> Micros {
        let last_to_go = self.entries.count_while(
            #[inline(always)]
            |nth| self.used() - self.entries.tokens_in(nth + 1) > level,
        );
        self.time_left(last_to_go)
    }

    /// The newest entry is never empty, so it is the last to go.
    #[inline(always)]
    fn time_to_empty(&self) -> Micros {
        if self.used() == 0 { 0 } else { self.time_left(self.entries.older()) }
    }

    #[inline(always)]
    fn take(&mut self, tokens: u64) {
        if self.now > self.entries.newest && !self.newest_moves() {
            self.entries.close_newest();
        }
        self.entries.newest = self.now;
        self.entries.used += tokens;
    }

    /// How long until the oldest entry goes.
    #[inline(always)]
    fn usage(&self) -> Usage {
        Usage::Log { oldest_expires_in: if self.used() == 0 { 0 } else { self.time_left(0) } }
    }

    fn refund(&mut self, tokens: u64, receipt: Receipt) {
        if receipt.at > self.now - self.rule.span {
            let holder = self.entries.count_while(|nth| self.entries.time(nth) < receipt.at);
            self.entries.remove(holder, tokens);
        }
    }

    #[inline(always)]
    fn save(self) -> bool {
        let needs_repack =
            !self.entries.has_room() || self.entries.needed() > max_entries(self.rule.kind) as u64;
        self.entries.save();
        needs_repack
    }
}
