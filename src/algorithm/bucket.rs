//! Token and leaky buckets. The state is `[time, tokens used, credit, tokens ever refunded]`.
//!
//! A token is `refill.period` parts, and each microsecond drains `refill.tokens` parts. Credit is
//! the parts drained of the next token; carrying it means that polling loses nothing to rounding.

use super::{Meter, SANE, count, instant, wide};
use crate::clock::Micros;
use crate::decision::{Receipt, Usage};
use crate::rule::{Refill, Rule};

pub struct Bucket<'a> {
    refill: &'a Refill,
    state: &'a mut [u64; 4],
    now: Micros,
    used: u64,
    credit: u64,
    refunded: u64,
}

impl Bucket<'_> {
    #[inline(always)]
    fn parts(&self, tokens: u64) -> u128 {
        wide(tokens) * wide(self.refill.period)
    }

    #[inline(always)]
    fn drained_since(&self, time: Micros) -> u128 {
        wide((self.now - time).max(0) as u64) * wide(self.refill.tokens)
    }

    #[inline(always)]
    fn drain(&mut self, parts: u128) {
        let (credit, token) = (parts + wide(self.credit), self.parts(1));
        (self.used, self.credit) = if credit >= self.parts(self.used) {
            (0, 0)
        } else if credit < token {
            (self.used, credit as u64)
        } else {
            (self.used - (credit / token) as u64, (credit % token) as u64)
        };
    }
}

impl<'a> Meter<'a> for Bucket<'a> {
    #[inline(always)]
    fn load(rule: &'a Rule, state: &'a mut [u64], now: Micros) -> Option<Self> {
        let state = state.first_chunk_mut()?;
        let [at, used, credit, refunded] = *state;
        // Credit can reach a whole token only if it was earned under another rate.
        let credit = if credit < rule.refill.period { credit } else { 0 };
        let mut bucket =
            Bucket { refill: &rule.refill, state, now, used: count(used), credit, refunded };
        bucket.drain(bucket.drained_since(instant(at)));
        Some(bucket)
    }

    #[inline(always)]
    fn used(&self) -> u64 {
        self.used
    }

    #[inline]
    fn time_to(&self, level: u64) -> Micros {
        let owed = self.parts(self.used - level) - wide(self.credit);
        owed.div_ceil(wide(self.refill.tokens)).min(wide(SANE)) as Micros
    }

    #[inline(always)]
    fn keep_for(&self) -> Micros {
        self.used.saturating_mul(self.refill.longest_gap).min(SANE) as Micros
    }

    #[inline(always)]
    fn take(&mut self, tokens: u64) {
        self.used += tokens;
    }

    fn usage(&self) -> Usage {
        Usage::Bucket { used: self.used, credit: self.credit, refunded: self.refunded }
    }

    /// A charge still counts up to the lowest level that the bucket has had since. That level is
    /// at least the one on the receipt, less all that has drained or been refunded meanwhile.
    fn refund(&mut self, tokens: u64, receipt: Receipt) {
        let Usage::Bucket { used, credit, refunded } = receipt.usage else { return };
        let not_refunded = used.saturating_sub(self.refunded.wrapping_sub(refunded));
        let level = self.parts(not_refunded).saturating_sub(wide(credit)).max(self.parts(tokens));
        self.drain(level.saturating_sub(self.drained_since(receipt.at)).min(self.parts(tokens)));
        self.refunded = self.refunded.wrapping_add(tokens);
    }

    #[inline(always)]
    fn save(self) -> bool {
        *self.state = [self.now as u64, self.used, self.credit, self.refunded];
        false
    }
}
