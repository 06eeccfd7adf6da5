//! A log in whole words, as databases hold it and as shared memory of format 1 did.
//!
//! ```text
//! [ newest time | its total | total expired | range | time, total | time, total... ]
//! ```
//!
//! Totals are running sums that wrap. The range is the first and the end of the older entries that
//! are live, in the high and low halves. There is room for one more entry after the end.

use super::super::{HEAD_WORDS, count, instant};
use super::entries::{Entries, Shape};
use crate::rule::Rule;

/// Set in the range while the log is merging.
const MERGING: u64 = 1 << 63;

/// The state that `words` stand for. `None` if they do not hold together.
pub fn read(rule: &Rule, words: &[u64]) -> Option<Vec<u64>> {
    let (&[newest, total, expired, range], older) = words.split_first_chunk()?;
    let live = ((range & !MERGING) >> 32) as usize..range as u32 as usize;
    let (used, mut before) = (count(total.wrapping_sub(expired)), 0);
    let mut list = Vec::new();
    for &[time, total] in older.as_chunks().0.get(live)?.iter().chain(&[[newest, total]]) {
        let through = total.wrapping_sub(expired).clamp(before, used);
        list.extend((through > before).then(|| (instant(time), through - before)));
        before = through;
    }
    super::pack(rule, Shape::new(rule.span, rule.limit).merging(range & MERGING != 0), list)
}

pub fn write(state: &mut [u64]) -> Option<Vec<u64>> {
    let log = Entries::of(state)?;
    let mut older = log.list();
    older.pop();
    let range = older.len() as u64 | if log.shape.is_merging() { MERGING } else { 0 };
    let mut words = Vec::with_capacity(HEAD_WORDS + 2 * older.len() + 2);
    words.extend([log.newest as u64, log.used, 0, range]);
    let mut total = 0;
    for (time, tokens) in older {
        total += tokens;
        words.extend([time as u64, total]);
    }
    words.extend([0, 0]);
    Some(words)
}
