//! What a waiter makes of the store's answers.

use super::{Phase, SLOT_POLL, Wait, leaking_time, number_for};
use crate::admission::{Claim, queue};
use crate::algorithm::Op;
use crate::clock::{Micros, NEVER};
use crate::rule::{Kind, Rule};
use crate::store::{Command, Order, Outcomes, Request};

/// The call that books a turn at a lone bucket which has refused the claim.
pub(super) fn booking(claim: &Claim) -> Request {
    let order = Order { op: Op::Owe, tokens: claim.tokens, degraded: claim.is_degraded() };
    Request {
        store: claim.budget.store.clone(),
        command: Command::Each(vec![order]),
        charges: [(claim.rules().clone(), claim.key, claim.tokens)].into(),
    }
}

impl Wait {
    pub(super) fn note_refusal(&mut self, claims: &[Claim]) -> Phase {
        // Of the rules that refused, the one with the longest wait. Slots have none that is known.
        let mut longest: Option<(Micros, usize, &Rule)> = None;
        for (nth, claim) in claims.iter().enumerate() {
            for (rule, outcome) in claim.rules().iter().zip(&claim.outcomes) {
                let (wait, left) = match rule.kind {
                    _ if outcome.fits => continue,
                    _ if outcome.retry_after == NEVER => return Phase::Refused,
                    Kind::Concurrent => (0, self.really_left(claim) - 1),
                    // The count includes one that is on its way out, and is not waiting.
                    Kind::LeakyBucket if outcome.receipt.usage.count() > rule.limit => {
                        return Phase::Refused;
                    }
                    _ => (outcome.retry_after, self.left(claim)),
                };
                if wait > left {
                    return Phase::Refused;
                }
                if longest.is_none_or(|(longest, ..)| wait > longest) {
                    longest = Some((wait, nth, rule));
                }
            }
        }
        let Some((wait, nth, rule)) = longest else { return Phase::Taking };
        let claim = &claims[nth];
        if self.queue_is_full(claim) {
            return Phase::Refused;
        }
        self.join(claim);
        let is_first = self.entry.as_ref().is_some_and(|entry| entry.close_queue());
        let is_lone_bucket = claims.len() == 1 && claim.rules().len() == 1 && rule.kind.is_bucket();
        match is_first {
            _ if is_lone_bucket && (is_first || claim.leaks()) => Phase::Booking,
            false if self.really_left(claim) <= 0 => Phase::Refused,
            false => self.behind_others(nth, claim),
            true if wait == 0 => Phase::OutOfSlots(SLOT_POLL.min(self.really_left(claim))),
            true => Phase::Queued { until: self.now() + wait, slack: rule.span / 200 },
        }
    }

    pub(super) fn note_booking(&mut self, claims: &mut [Claim], answer: &Outcomes) -> Phase {
        let claim = &mut claims[0];
        let refusal = claim.outcomes[0];
        let Some(&(mut booked)) = answer.first() else {
            // The store has failed.
            return Phase::Queued { until: self.now() + refusal.retry_after, slack: NEVER };
        };
        let rule = &claim.rules()[0];
        let is_leaky = rule.kind == Kind::LeakyBucket;
        let overflows = is_leaky && booked.receipt.usage.count() > rule.limit + claim.tokens;
        booked.delay = match is_leaky {
            true => (booked.reset_after - rule.refill.time_for(claim.tokens.into())).max(0),
            false => booked.retry_after,
        };
        (booked.fits, booked.retry_after) = (true, 0);
        claim.outcomes[0] = booked;
        if overflows { in_vain(claims, refusal.retry_after) } else { self.await_turn(claims) }
    }

    /// The claims are charged, perhaps for a turn that lies ahead.
    pub(super) fn await_turn(&mut self, claims: &mut [Claim]) -> Phase {
        let delay = |claim: &Claim| claim.outcomes.iter().map(|taken| taken.delay).max();
        let Some(slowest) = claims.iter().max_by_key(|claim| (delay(claim), claim.leaks())) else {
            return Phase::Admitted;
        };
        let delay = delay(slowest).unwrap_or(0);
        let has_queue = || queue::inspect(&self.store, slowest.key, |_| ()).is_some();
        match slowest.timeout {
            // A test of a gate's leaky bucket sends its burst one request after another.
            None if self.store.clock.manual().is_some() => return Phase::Admitted,
            _ if delay == 0 && !(slowest.leaks() && has_queue()) => return Phase::Admitted,
            Some(timeout) if delay > self.left(slowest).max(0) => {
                return in_vain(claims, delay - timeout);
            }
            // Only a stall of this process can leave more here than the store has room for.
            _ if self.queue_is_full(slowest) => return in_vain(claims, leaking_time(claims)),
            _ => {}
        }
        if self.entry.is_none() {
            self.number = number_for(&self.waker);
        }
        self.join(slowest);
        let turn = self.now() + delay;
        self.entry.iter_mut().for_each(|entry| entry.book(turn));
        Phase::Booked
    }
}

/// Has the buckets' outcomes say that they refused, and for how long.
fn in_vain(claims: &mut [Claim], retry_after: Micros) -> Phase {
    for claim in claims {
        let rules = claim.rules().clone();
        let outcomes = rules.iter().zip(&mut claim.outcomes);
        for (_, outcome) in outcomes.filter(|(rule, _)| rule.kind.is_bucket()) {
            (outcome.fits, outcome.retry_after) = (false, retry_after.max(1));
        }
    }
    Phase::BookedInVain
}
