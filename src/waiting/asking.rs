//! A waiter's calls to the store, and what it makes of each answer.

use super::{Claims, Phase, Verdict, Wait, leaking_time, line};
use crate::algorithm::Op;
use crate::claim::{Ask, Claim};
use crate::clock::{Micros, NEVER};
use crate::rule::{Kind, Rule};
use crate::store::{Action, Order, leases};

/// Nothing tells one process that another has freed a slot.
const SLOT_POLL: Micros = 20_000;

impl Wait {
    pub(super) fn take<E>(
        &mut self,
        claims: Claims,
        ask: &mut impl Ask<E>,
    ) -> Result<Option<Verdict>, E> {
        // Prefetched tokens have no turns of their own.
        let holds = self.holds || claims.iter().any(|claim| claim.leaks());
        let action = if holds { Action::Hold(leases::holder()) } else { Action::Take };
        Ok(match Claim::take(claims, &self.store, action, ask)? {
            true => self.await_turn(claims),
            false => self.bear_refusal(claims),
        })
    }

    fn bear_refusal(&mut self, claims: Claims) -> Option<Verdict> {
        // Of the rules that refused, the one with the longest wait. Slots have none that is known.
        let mut longest: Option<(Micros, &Claim, &Rule)> = None;
        for claim in claims.iter() {
            for (rule, outcome) in claim.rules().iter().zip(&claim.outcomes) {
                let (wait, left) = match rule.kind {
                    _ if outcome.fits => continue,
                    _ if outcome.retry_after == NEVER => return Some(Verdict::Refused),
                    Kind::Concurrent => (0, self.really_left(claim) - 1),
                    // The level counts one that is on its way out, and is not waiting.
                    Kind::LeakyBucket if outcome.receipt.usage.count() > rule.limit => {
                        return Some(Verdict::Refused);
                    }
                    _ => (outcome.retry_after, self.left(claim)),
                };
                if wait > left {
                    return Some(Verdict::Refused);
                }
                if longest.is_none_or(|(longest, ..)| wait > longest) {
                    longest = Some((wait, claim, rule));
                }
            }
        }
        let (wait, claim, rule) = longest?;
        if self.queue_is_full(claim) {
            return Some(Verdict::Refused);
        }
        self.join(claim);
        let is_first = self.spot.as_ref()?.close_line();
        let is_lone_bucket = claims.len() == 1 && claim.rules().len() == 1 && rule.kind.is_bucket();
        if is_lone_bucket && (is_first || claim.leaks()) {
            self.phase = Phase::Booking;
            return None;
        }
        if !is_first && self.really_left(claim) <= 0 {
            return Some(Verdict::Refused);
        }
        if !is_first {
            let nth = claims.iter().position(|other| other.key == claim.key)?;
            self.phase = self.behind_others(nth, claim);
            return None;
        }
        self.phase = Phase::InLine { until: self.now() + wait, slack: rule.span / 200 };
        (wait == 0).then(|| self.sleep(SLOT_POLL.min(self.really_left(claim)), NEVER))
    }

    pub(super) fn book<E>(
        &mut self,
        claims: Claims,
        ask: &mut impl Ask<E>,
    ) -> Result<Option<Verdict>, E> {
        let claim = &mut *claims[0];
        let refusal = claim.outcomes[0];
        let order = Order { op: Op::Owe, tokens: claim.tokens, degraded: refusal.degraded };
        let answer = ask(Action::Each(&[order]), &[claim.as_charged()])?;
        let Some(&(mut booked)) = answer.first() else {
            // The store has failed.
            self.phase = Phase::InLine { until: self.now() + refusal.retry_after, slack: NEVER };
            return Ok(None);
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
        if overflows {
            self.phase = Phase::GivingBack(refusal.retry_after);
            return Ok(None);
        }
        Ok(self.await_turn(claims))
    }

    /// The claims are charged, perhaps for a turn that lies ahead.
    fn await_turn(&mut self, claims: Claims) -> Option<Verdict> {
        let delay = |claim: &Claim| claim.outcomes.iter().map(|taken| taken.delay).max();
        let slowest = claims.iter().max_by_key(|claim| (delay(claim), claim.leaks()))?;
        let (delay, left) = (delay(slowest).unwrap_or(0), self.left(slowest));
        let has_line = || line::inspect(&self.store, slowest.key, |_| ()).is_some();
        match slowest.patience {
            // A test of a gate's leaky bucket sends its burst one request after another.
            None if self.manual.is_some() => return Some(Verdict::Admitted),
            _ if delay == 0 && !(slowest.leaks() && has_line()) => return Some(Verdict::Admitted),
            Some(patience) if delay > left.max(0) => {
                self.phase = Phase::GivingBack((delay - patience).max(1));
                return None;
            }
            // Only a stall of this process can leave more here than the store has room for.
            _ if self.queue_is_full(slowest) => {
                self.phase = Phase::GivingBack(leaking_time(claims).max(1));
                return None;
            }
            _ => {}
        }
        if self.spot.is_none() {
            self.number = line::take_a_number();
        }
        self.join(slowest);
        let turn = self.now() + delay;
        self.spot.as_mut()?.book(turn);
        self.phase = Phase::Booked;
        None
    }
}

pub(super) fn give_back<E>(
    claims: Claims,
    wait: Micros,
    ask: &mut impl Ask<E>,
) -> Result<Verdict, E> {
    claims.iter_mut().for_each(|claim| _ = claim.settle(0));
    Claim::send(claims, true, ask)?;
    for claim in claims {
        let rules = claim.rules().clone();
        for (rule, outcome) in rules.iter().zip(&mut claim.outcomes) {
            if rule.kind.is_bucket() {
                (outcome.fits, outcome.retry_after) = (false, wait);
            }
        }
    }
    Ok(Verdict::Refused)
}
