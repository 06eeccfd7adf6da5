//! Staying under a server that enforces the very rate that we keep to.
//!
//! The server counts a request when it arrives. After a slow one, a quick one that left on time
//! arrives early, and is refused. A margin covers the usual jitter, and a request that was
//! unusually slow is counted anew from its response.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use crate::clock::{Micros, SECOND};
use crate::decision::Outcome;
use crate::http::advice::Quota;
use crate::key::Digest;
use crate::rule::{Kind, Refill, Rule};

/// Jitter does not grow with a rule's span, so no margin need be longer than this.
const MAX_MARGIN: Micros = SECOND / 5;
const SPANS_PER_MARGIN: Micros = 40;
/// A round trip varies this much even on loopback.
const NOISE: Micros = SECOND / 200;

/// The rule, made a little stricter. It keeps its id, and so shares the original's usage.
pub fn with_margin(rule: &Rule) -> Rule {
    let stretched = rule.span + (rule.span / SPANS_PER_MARGIN).min(MAX_MARGIN);
    let in_hand = refilled_in(rule, MAX_MARGIN).min(rule.limit / 2);
    let mut rule = rule.clone();
    match rule.kind {
        Kind::SlidingLog | Kind::SlidingCounter => rule.span = stretched,
        // Tokens that the server's bucket always has left over cost nothing in the long run.
        Kind::TokenBucket if in_hand > 0 => rule.limit -= in_hand,
        Kind::TokenBucket | Kind::LeakyBucket => {
            let Refill { tokens, period, .. } = rule.refill;
            let period = scaled(period, stretched as u64, rule.span as u64).min(1 << 53);
            rule.refill = Refill { tokens, period, longest_gap: period.div_ceil(tokens) };
        }
        _ => {}
    }
    rule
}

/// Whether the server's exhausted quota is just `rule`, used up by our own calls. The limiter then
/// knows when the next token comes, where the server gives only a rounded time for the last.
pub fn is_our_own(quota: &Quota, rule: &Rule, usage: &Outcome) -> bool {
    let Some(limit) = quota.limit else { return false };
    let (is_same_amount, span) = match rule.kind {
        Kind::Concurrent => return false,
        kind if kind.is_bucket() => (
            limit == rule.limit || limit == refilled_in(rule, rule.span),
            rule.refill.time_for(limit.into()),
        ),
        _ => (limit == rule.limit, rule.span),
    };
    is_same_amount && quota.resets_within(span) && usage.remaining <= rule.limit / 2
}

fn refilled_in(rule: &Rule, time: Micros) -> u64 {
    scaled(time as u64, rule.refill.tokens, rule.refill.period)
}

fn scaled(value: u64, times: u64, over: u64) -> u64 {
    (u128::from(value) * u128::from(times) / u128::from(over)).min(Micros::MAX as u128) as u64
}

/// The usual round trip to each host, or 0. Hosts may share a place, which keeps memory bounded.
pub struct RoundTrips([AtomicI64; 256]);

impl RoundTrips {
    pub fn new() -> RoundTrips {
        RoundTrips([const { AtomicI64::new(0) }; 256])
    }

    fn of(&self, host: Digest) -> &AtomicI64 {
        &self.0[host.1 as usize % self.0.len()]
    }

    /// How long a response may take before it counts as unusually slow.
    pub fn slow_after(&self, host: Digest) -> Micros {
        2 * self.of(host).load(Relaxed) + NOISE
    }

    pub fn note(&self, host: Digest, round_trip: Micros) {
        let usual = self.of(host).load(Relaxed);
        // Quick to fall, since a first trip also connects, and slow to rise.
        let weight = if usual == 0 {
            1
        } else if round_trip < usual {
            2
        } else {
            8
        };
        self.of(host).store(usual + (round_trip - usual) / weight, Relaxed);
    }
}
