//! The weighted counter. The state is `[window start, tokens in it, tokens in the one before]`.
//!
//! The earlier window counts in proportion to how much of it a sliding window would still cover.

use super::{Meter, count, instant, wide, window};
use crate::clock::Micros;
use crate::decision::{Receipt, Usage};
use crate::rule::{Kind, Rule};

pub struct Weighted<'a> {
    state: &'a mut [u64; 3],
    span: Micros,
    start: Micros,
    /// Until this window ends.
    left: Micros,
    current: u64,
    previous: u64,
    /// The most of a token, in `span`ths, that rounding may drop.
    slack: u64,
}

impl Weighted<'_> {
    /// How long before a window's end `tokens` have faded to `level`, which is less.
    fn lead(&self, tokens: u64, level: u64) -> Micros {
        ((wide(level) * wide(self.span as u64) + wide(self.slack)) / wide(tokens)) as Micros
    }
}

impl<'a> Meter<'a> for Weighted<'a> {
    #[inline(always)]
    fn load(rule: &'a Rule, state: &'a mut [u64], now: Micros) -> Option<Self> {
        let state: &mut [u64; 3] = state.first_chunk_mut()?;
        let (span, mut start) = (rule.span, instant(state[0]));
        let (current, previous) = match now - start {
            age if age < span => (count(state[1]), count(state[2])),
            age if age < 2 * span => (0, count(state[1])),
            _ => (0, 0),
        };
        if !(start..start + span).contains(&now) {
            (start, _) = window::bounds(rule, now)?;
        }
        let slack = if rule.kind == Kind::FlooredCounter { span as u64 - 1 } else { 0 };
        Some(Weighted { state, span, start, left: start + span - now, current, previous, slack })
    }

    #[inline(always)]
    fn used(&self) -> u64 {
        if self.previous == 0 {
            return self.current;
        }
        let weighted =
            (wide(self.previous) * wide(self.left as u64)).saturating_sub(wide(self.slack));
        self.current + weighted.div_ceil(wide(self.span as u64)) as u64
    }

    #[inline]
    fn time_to(&self, level: u64) -> Micros {
        match level.checked_sub(self.current) {
            Some(for_previous) => self.left - self.lead(self.previous, for_previous),
            None => self.left + self.span - self.lead(self.current, level),
        }
    }

    #[inline(always)]
    fn keep_for(&self) -> Micros {
        self.left + self.span
    }

    #[inline(always)]
    fn take(&mut self, tokens: u64) {
        self.current += tokens;
    }

    fn usage(&self) -> Usage {
        Usage::Weighted { current: self.current, previous: self.previous, left: self.left }
    }

    fn refund(&mut self, tokens: u64, receipt: Receipt) {
        if receipt.at >= self.start {
            self.current = self.current.saturating_sub(tokens);
        } else if receipt.at >= self.start - self.span {
            self.previous = self.previous.saturating_sub(tokens);
        }
    }

    #[inline(always)]
    fn save(self) -> bool {
        *self.state = [self.start as u64, self.current, self.previous];
        false
    }
}
