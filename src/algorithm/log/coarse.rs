//! Making a log smaller when its store is full. A sweep does that, with no rule at hand.
//!
//! Level 0 only gives up spare room. Levels 1 to 5 each have a fraction: 1/256, 1/64, 1/16, 1/4
//! and 1. Tokens move forwards only within a slice that is that fraction of the window, and only
//! while they are at most that fraction of the limit. So the fraction bounds both how late a
//! token comes back, and how many can be late at once. The slices of each level lie inside those
//! of the next, so the bounds hold however often a log is coarsened.

use super::entries::{Entries, Entry, Shape};
use super::{HEAD_WORDS, merge_forwards, share_a_slice};
use crate::clock::Micros;

/// Up to here, a client that stays a sixteenth under its limit is never refused.
pub const FINE_ENOUGH: u8 = 3;
pub const COARSEST: u8 = 5;

pub(super) struct Bounds {
    slice: Micros,
    tokens: u64,
}

impl Bounds {
    #[inline(always)]
    pub fn at(level: u8, span: u64, limit: u64) -> Bounds {
        let level = level.min(COARSEST);
        let finest_slice = (span >> (2 * COARSEST)).max(1);
        Bounds {
            slice: (finest_slice << (2 * level)) as Micros,
            tokens: limit >> (2 * (COARSEST - level)),
        }
    }

    /// Whether an entry's tokens may move forwards to `later`.
    #[inline(always)]
    pub fn allow(&self, (time, tokens): Entry, later: Micros) -> bool {
        tokens <= self.tokens && share_a_slice(time, later, self.slice)
    }
}

/// The room to give a log while memory is short.
pub(super) fn capacity(needed: usize) -> usize {
    needed + needed / 4
}

pub fn level(state: &[u64]) -> u8 {
    Shape::of(state).map_or(0, Shape::level)
}

/// The state's length without its spare room.
pub fn words_in_use(state: &mut [u64]) -> usize {
    let len = state.len();
    Entries::of(state).map_or(len, |log| log.shape.widths().words_for(log.older() + 1).min(len))
}

/// About the length that the state would have at the coarsest level.
pub fn least_words(state: &mut [u64]) -> usize {
    words_in_use(state).min(HEAD_WORDS + 3)
}

/// The log at `level`. `None` unless that makes it shorter.
pub fn coarsen(state: &mut [u64], level: u8) -> Option<Vec<u64>> {
    let len = state.len();
    let log = Entries::of(state)?;
    let Entries { shape, used, .. } = log;
    if level == 0 {
        let capacity = capacity(log.needed().min(8 * len as u64) as usize);
        return (shape.widths().words_for(capacity) < len).then(|| log.resized(shape, capacity));
    }
    let bounds = Bounds::at(level, shape.span(), shape.limit());
    if level <= shape.level() || bounds.tokens == 0 || len <= HEAD_WORDS + 1 {
        return None;
    }
    let mut list = log.list();
    // All but one of the later entry's tokens may have been moved there already.
    merge_forwards(&mut list, |(time, tokens), later| {
        bounds.allow((time, tokens + later.1 - 1), later.0)
    });
    let widths = shape.widths().with_totals_up_to(used.max(shape.limit()));
    let capacity = capacity(list.len());
    let is_shorter = widths.words_for(capacity) < len;
    is_shorter.then(|| Entries::pack(shape.with_widths(widths).at_level(level), capacity, &list))?
}

/// Keeps new entries at `level` or finer. Those that have merged stay so until they expire.
pub fn refine(state: &mut [u64], level: u8) {
    if let Some(shape) = Shape::of(state).filter(|shape| shape.level() > level) {
        shape.at_level(level).write_to(state);
    }
}
