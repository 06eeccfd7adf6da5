//! How long a waiter at the back of a line must wait at the least, from one look at the store.

use crate::clock::{Micros, NEVER};
use crate::decision::Outcome;
use crate::rule::{Kind, Rule};

/// The whole limits that `queued` tokens fill, and what is left over, which is at most one more.
fn rounds(rule: &Rule, queued: u128) -> (u128, u64) {
    let limit = u128::from(rule.limit.max(1));
    let whole = queued.saturating_sub(1) / limit;
    (whole, (queued - whole * limit) as u64)
}

/// The cost to peek at: what is left over under the rule that will take longest.
pub fn probe(rules: &[Rule], queued: u128) -> u64 {
    let windows = rules.iter().filter(|rule| !rule.kind.is_bucket());
    let slowest = windows
        .filter(|rule| rule.kind != Kind::Concurrent)
        .max_by_key(|rule| (rounds(rule, queued).0 * rule.span as u128, u64::MAX - rule.limit));
    slowest.map_or(0, |rule| rounds(rule, queued).1)
}

/// The least wait for the last of `queued` tokens, given the outcome of a peek at `probed`.
pub fn least_wait(rule: &Rule, peeked: &Outcome, probed: u64, queued: u128) -> Micros {
    let (whole, rest) = rounds(rule, queued);
    let is_telling = rest >= probed && peeked.retry_after != NEVER;
    let first_round = if is_telling { peeked.retry_after } else { 0 };
    let spans = |count: u128| count.saturating_mul(rule.span as u128).min(1 << 60) as Micros;
    match rule.kind {
        Kind::Concurrent => 0,
        Kind::TokenBucket | Kind::LeakyBucket => {
            let all_drained = peeked.reset_after + rule.refill.time_for(queued);
            (all_drained - rule.refill.time_for(rule.limit.into()) - 1).max(0)
        }
        Kind::SlidingLog | Kind::SlidingCounter => spans(whole) + first_round,
        // The present window may be about to end, and months differ in length.
        Kind::CalendarMonths => spans(whole.saturating_sub(1)) / 10 * 9 + first_round,
        Kind::FixedWindow | Kind::Calendar if first_round > 0 => spans(whole) + first_round,
        _ if whole == 0 => first_round,
        _ => spans(whole - 1),
    }
}
