//! How long a waiter at the back of a queue must wait at the least, from one look at the store.

use super::{Phase, Wait};
use crate::admission::{Claim, claim};
use crate::clock::{Micros, NEVER};
use crate::decision::Outcome;
use crate::rule::{Kind, Rule};
use crate::store::{Command, Outcomes, Request};

/// The peek that `forecast` needs.
pub(super) fn request(claim: &Claim, queued: u128) -> Request {
    let mut request = claim::request(std::slice::from_ref(claim), Command::Peek);
    request.charges[0].2 = probe(claim.asked_rules(), queued);
    request
}

impl Wait {
    /// Refuses the claim if its turn, as the last of `queued` tokens, cannot come in time.
    pub(super) fn forecast(&self, claim: &mut Claim, queued: u128, answer: &Outcomes) -> Phase {
        let probed = probe(claim.asked_rules(), queued);
        claim.note_answer(answer, &mut answer.iter());
        let (left, is_late) = (self.left(claim), self.really_left(claim) <= 0);
        let (rules, is_full) = (claim.rules().clone(), self.queue_is_full(claim));
        for (rule, outcome) in rules.iter().zip(&mut claim.outcomes) {
            outcome.retry_after = match rule.limit {
                limit if limit < rule.cost(claim.tokens).max(1) => NEVER,
                _ if rule.kind == Kind::Concurrent && is_late => outcome.reset_after,
                _ => least_wait(rule, outcome, probed, queued),
            };
            outcome.fits = outcome.retry_after == 0;
        }
        let wait = claim.outcomes.iter().map(|outcome| outcome.retry_after).max().unwrap_or(0);
        if wait == NEVER || (wait > 0 && (wait > left || is_late || is_full)) {
            return Phase::Refused;
        }
        // With no time left and room for everyone ahead, going first harms nobody.
        if is_late { Phase::Taking } else { Phase::UNTIL_FIRST }
    }
}

/// The whole limits that `queued` tokens fill, and what is left over, which is at most one more.
fn rounds(rule: &Rule, queued: u128) -> (u128, u64) {
    let limit = u128::from(rule.limit.max(1));
    let whole = queued.saturating_sub(1) / limit;
    (whole, (queued - whole * limit) as u64)
}

/// The cost to peek at: what is left over under the rule that will take longest.
fn probe(rules: &[Rule], queued: u128) -> u64 {
    let windows = rules.iter().filter(|rule| !rule.kind.is_bucket());
    let slowest = windows
        .filter(|rule| rule.kind != Kind::Concurrent)
        .max_by_key(|rule| (rounds(rule, queued).0 * rule.span as u128, u64::MAX - rule.limit));
    slowest.map_or(0, |rule| rounds(rule, queued).1)
}

/// The least wait for the last of `queued` tokens, given the outcome of a peek at `probed`.
fn least_wait(rule: &Rule, peeked: &Outcome, probed: u64, queued: u128) -> Micros {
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
