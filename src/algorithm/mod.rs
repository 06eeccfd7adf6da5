//! The algorithms: pure functions of a rule, a state, the time and an operation.
//!
//! A state is a few plain words, all zero for an unused key. Its first word is a time that the
//! clock has reached; if the clock is now behind it, the usage moves back with the clock, so that
//! nobody is freed or locked out. States may come from shared memory, so no content may panic.

mod bucket;
mod log;
mod slots;
pub mod snapshot;
#[cfg(test)]
mod tests;
mod weighted;
mod window;

use crate::clock::{Micros, NEVER};
use crate::decision::{Outcome, Receipt, Usage};
use crate::rule::{Kind, MAX_AMOUNT, Rule};

pub use log::{backfill as backfill_log, coarse, max_entries, portable, shortcut, slice};
pub use slots::LEASE;
pub use window::bounds as window_bounds;

/// The most words that an unused key's state takes.
pub const MAX_FRESH_WORDS: usize = slots::FRESH_WORDS;
/// A step changes only this many words at the start of a state, and words not yet in use.
/// (Entries are also edited, by refunds, steps back and slots. A cut there can miscount only
/// those tokens, and only until they expire.)
pub const HEAD_WORDS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// Spends the tokens if they fit.
    Take,
    Peek,
    /// Gives back as many of the tokens as still count.
    Refund(Receipt),
    /// Spends the tokens even if they do not fit.
    Owe,
    /// Takes concurrency slots in this holder's name, if they fit.
    Hold(u64),
    /// Extends this holder's lease on its slots. Any tokens are slots that it holds but the store
    /// has lost, and they count again even if they do not fit.
    Renew(u64),
}

pub struct Step {
    /// Only `fits` and `remaining` are filled in, unless details were asked for.
    pub outcome: Outcome,
    /// Set if the state changed: how long it must now be kept.
    pub keep_for: Option<Micros>,
    /// The state should go through [`repack`] before the next step.
    pub needs_repack: bool,
}

/// One key's usage under one rule, brought up to the present.
trait Meter<'a>: Sized {
    /// `None` if `state` is too short or does not hold together.
    fn load(rule: &'a Rule, state: &'a mut [u64], now: Micros) -> Option<Self>;
    fn used(&self) -> u64;
    /// How long until at most `level` tokens count. Called only while more than that do.
    fn time_to(&self, level: u64) -> Micros;
    fn take(&mut self, tokens: u64);
    fn refund(&mut self, tokens: u64, receipt: Receipt);
    /// Returns whether the state needs a repack.
    fn save(self) -> bool;
    fn usage(&self) -> Usage;

    #[inline(always)]
    fn time_to_empty(&self) -> Micros {
        if self.used() == 0 { 0 } else { self.time_to(0) }
    }

    /// No less than `time_to_empty`, where a bound is quicker to find.
    #[inline(always)]
    fn keep_for(&self) -> Micros {
        self.time_to_empty()
    }
}

/// The length of an unused key's state.
pub fn fresh_words(rule: &Rule) -> usize {
    match rule.kind {
        Kind::SlidingLog | Kind::SlidingCounter => log::FRESH_WORDS,
        Kind::TokenBucket | Kind::LeakyBucket => 4,
        Kind::Concurrent => slots::FRESH_WORDS,
        _ => 3,
    }
}

/// The same state, with room to grow.
pub fn repack(rule: &Rule, state: &mut [u64], now: Micros) -> Option<Vec<u64>> {
    match rule.kind {
        Kind::Concurrent => Some(slots::repack(state)),
        _ => log::repack(rule, state, now),
    }
}

/// Applies `op` for `tokens`. `None` means that `state` is not a state of this rule.
#[inline(always)]
pub fn step(
    rule: &Rule,
    state: &mut [u64],
    now: Micros,
    op: Op,
    tokens: u64,
    details: bool,
) -> Option<Step> {
    match rule.kind {
        Kind::SlidingLog | Kind::SlidingCounter => {
            step_with::<log::Log>(rule, state, now, op, tokens, details)
        }
        Kind::TokenBucket | Kind::LeakyBucket => {
            step_with::<bucket::Bucket>(rule, state, now, op, tokens, details)
        }
        Kind::FixedWindow | Kind::Calendar | Kind::CalendarMonths | Kind::HitCounter => {
            step_with::<window::Window>(rule, state, now, op, tokens, details)
        }
        Kind::WeightedCounter | Kind::FlooredCounter => {
            step_with::<weighted::Weighted>(rule, state, now, op, tokens, details)
        }
        Kind::Concurrent => slots::step(rule, state, now, op, tokens),
    }
}

#[inline(always)]
fn step_with<'a, M: Meter<'a>>(
    rule: &'a Rule,
    state: &'a mut [u64],
    now: Micros,
    op: Op,
    tokens: u64,
    details: bool,
) -> Option<Step> {
    let mut changed = now < instant(*state.first()?);
    let mut meter = M::load(rule, state, now)?;
    // The most that may count already, for these tokens to fit.
    let room = rule.limit.checked_sub(tokens).filter(|_| rule.limit > 0);
    let fits = room.is_some_and(|room| meter.used() <= room);
    let mut outcome = Outcome { fits, ..Outcome::default() };
    if details && !fits {
        outcome.retry_after = room.map_or(NEVER, |room| meter.time_to(room));
    }
    match op {
        Op::Take if (fits || rule.kind == Kind::HitCounter) && tokens > 0 => {
            if details && rule.kind == Kind::LeakyBucket {
                outcome.delay = meter.time_to_empty();
            }
            meter.take(tokens);
            changed = true;
        }
        // Debts stop growing where stores that compute in doubles would lose count.
        Op::Owe if tokens > 0 && meter.used() <= MAX_AMOUNT => {
            meter.take(tokens.min(MAX_AMOUNT + 1));
            changed = true;
        }
        Op::Refund(receipt) if meter.used() > 0 => {
            meter.refund(tokens, receipt);
            changed = true;
        }
        _ => {}
    }
    outcome.remaining = rule.limit.saturating_sub(meter.used());
    if details {
        outcome.reset_after = meter.time_to_empty();
        outcome.receipt = Receipt { at: now, usage: meter.usage() };
    }
    let keep_for = changed.then(|| meter.keep_for());
    Some(Step { outcome, keep_for, needs_repack: changed && meter.save() })
}

/// Far past any real time or count, yet safe to add up.
const SANE: u64 = 1 << 60;

/// A stored time. Real ones lose nothing.
#[inline(always)]
fn instant(word: u64) -> Micros {
    (word as Micros) << 3 >> 3
}

/// A stored count. Real ones lose nothing.
#[inline(always)]
fn count(word: u64) -> u64 {
    word % SANE
}

#[inline(always)]
fn wide(value: u64) -> u128 {
    value.into()
}
