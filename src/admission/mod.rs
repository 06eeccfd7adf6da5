//! The one way from a caller to a store: charge, wait for a turn, refuse, refund and settle.
//!
//! An [`Admission`] does no I/O and never sleeps. `poll` says what it needs next, and the caller
//! makes that call or sleeps that long, and polls again. Limiters, reservations, gates and
//! transports all go through it, on threads and on event loops alike.

mod budget;
mod claim;
mod orders;
pub mod queue;
mod response;
#[cfg(test)]
pub mod simulation;
mod step;
#[cfg(test)]
mod tests;
mod wait;

use std::ops::Range;
use std::sync::Arc;

use crate::clock::Micros;
use crate::store::{Answer, Command, Request, StoreError};
pub use budget::{Adaptive, Budget};
pub use claim::Claim;
use orders::FollowUp;
use queue::Waker;
pub use step::{Machine, Sleep, Step};
use wait::{Progress, Wait};

/// All that one caller or one request asks of its limits.
#[derive(Default)]
pub struct Admission {
    claims: Vec<Claim>,
    /// The claims from here on have not been charged.
    charged: usize,
    state: State,
    /// For the claims that are being charged, if they may have to wait their turn.
    wait: Option<Box<Wait>>,
    waker: Waker,
    /// Calls that are made before anything else, the last one first.
    outbox: Vec<(Request, FollowUp)>,
    awaited: Option<Awaited>,
    /// It is returned once nothing is left charged.
    error: Option<StoreError>,
    /// The adaptive limit that is timing the app's response, and since when.
    timed: Option<(Arc<Budget>, Micros)>,
    /// Lines for the log, for the caller to take.
    pub log: Vec<String>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Charging,
    /// It refunds as soon as no call is under way.
    Cancelling,
    /// All that was charged has been refunded, or is in the outbox.
    Refused,
}

/// What the call that is under way is for.
enum Awaited {
    Charge,
    Outbox(FollowUp),
}

impl Admission {
    pub fn of(claim: Claim) -> Admission {
        Admission { claims: vec![claim], ..Admission::default() }
    }

    /// Makes one call about the claim's key, which charges nothing: a peek, a reset or an override.
    pub fn of_command(claim: Claim, command: Command) -> Admission {
        let request = claim::request(std::slice::from_ref(&claim), command);
        let follow_up = FollowUp::of(&request, Vec::new());
        Admission {
            outbox: vec![(request, follow_up)],
            state: State::Refused,
            ..Admission::of(claim)
        }
    }

    /// Adds claims on one store, for `poll` to charge together. If they are refused, those that
    /// were added earlier are refunded too. `paid` are the same request's, in another admission.
    pub fn add(&mut self, mut claims: Vec<Claim>, paid: &[Claim]) {
        match self.claims.is_empty() {
            true => self.claims = claims,
            false => self.claims.append(&mut claims),
        }
        // A budget that a request meets twice, by name, is charged once, at the higher cost.
        let mut nth = self.charged;
        while let Some((earlier, [claim, ..])) = self.claims.split_at_mut_checked(nth) {
            let twins = paid.iter().chain(&*earlier).filter(|earlier| earlier.pays_for(claim));
            match twins.map(|twin| twin.tokens).reduce(u64::saturating_add) {
                Some(paid) if paid >= claim.tokens => drop(self.claims.remove(nth)),
                paid => (claim.tokens, nth) = (claim.tokens - paid.unwrap_or(0), nth + 1),
            }
        }
        // A request that is refused must not count in a shadow.
        self.claims[self.charged..].sort_by_key(|claim| claim.budget.is_shadow);
    }

    /// Takes over the claims of another, once both are admitted.
    #[inline]
    pub fn join(&mut self, other: &mut Admission) {
        match self.claims.is_empty() {
            true => std::mem::swap(&mut self.claims, &mut other.claims),
            false => self.claims.append(&mut other.claims),
        }
        (self.charged, other.charged) = (self.claims.len(), 0);
        self.start_timing();
    }

    /// Those that are charged or, after a refusal, those that were refused.
    pub fn claims(&self) -> &[Claim] {
        &self.claims
    }

    /// Notes the true cost of what `budget` was charged. Fails with an earlier, different one.
    pub fn settle(&mut self, budget: &Budget, mut actual: u64) -> Result<(), u64> {
        let charged = self.claims[..self.charged].iter_mut();
        // A budget that was met twice has the whole cost put on its first charge.
        charged
            .filter(|claim| claim.budget.digest == budget.digest)
            .try_for_each(|claim| claim.settle(std::mem::take(&mut actual)))
    }

    pub fn has_charged(&self, budget: &Arc<Budget>) -> bool {
        self.claims[..self.charged].iter().any(|claim| Arc::ptr_eq(&claim.budget, budget))
    }

    /// Notes a refund of what this very limit was charged, unless that has been settled.
    pub fn refund(&mut self, budget: &Arc<Budget>) {
        let charged = self.claims[..self.charged].iter_mut();
        charged.filter(|claim| Arc::ptr_eq(&claim.budget, budget)).for_each(Claim::refund);
    }

    /// Notes a refund of all that has not been settled.
    pub fn refund_all(&mut self) {
        self.claims[..self.charged].iter_mut().for_each(Claim::refund);
    }

    /// Stops timing the app, which is not going to answer.
    pub fn stop_timing(&mut self) {
        self.timed = None;
    }

    /// Whether anything has to be done when the caller leaves.
    pub fn is_open(&self) -> bool {
        self.timed.is_some() || self.claims[..self.charged].iter().any(|claim| claim.is_due(true))
    }

    /// An admission that sends the settlements noted so far, and frees the slots if `is_leaving`.
    /// It is apart from this one, so that it can go on after its caller has gone.
    pub fn flush(&mut self, is_leaving: bool) -> Option<Admission> {
        let outbox = orders::take_due(&mut self.claims[..self.charged], is_leaving);
        (!outbox.is_empty()).then(|| Admission { outbox, ..Admission::default() })
    }

    /// Tells an adaptive limit how the app has answered.
    #[inline]
    pub fn note_response(&mut self, status: u16) {
        if let Some((budget, since)) = self.timed.take()
            && let Some(adaptive) = &budget.adaptive
        {
            adaptive.controller.note_response(budget.store.clock.stopwatch() - since, status);
        }
    }

    /// The claims that go in the next call, in which no key may repeat. A shadow goes alone, since
    /// its refusal is nobody else's.
    fn batch(&self) -> Range<usize> {
        let goes_apart = |nth: &usize| {
            let (claim, earlier) = (&self.claims[*nth], &self.claims[self.charged..*nth]);
            claim.budget.is_shadow || earlier.iter().any(|earlier| earlier.key == claim.key)
        };
        let end = (self.charged + 1..self.claims.len()).find(goes_apart);
        self.charged..end.unwrap_or(self.claims.len())
    }

    /// `None` if the batch has been decided.
    fn charge_batch(&mut self, now: Micros) -> Option<Step> {
        let batch = self.batch();
        let claims = &mut self.claims[batch];
        if !claims.iter().any(|claim| claim.waits) {
            self.awaited = Some(Awaited::Charge);
            return Some(Step::Call(claim::take(claims, false)));
        }
        let wait = self.wait.get_or_insert_with(|| Wait::new(claims, &self.waker, now).into());
        match wait.advance(claims, now) {
            Progress::Call(request) => {
                self.awaited = Some(Awaited::Charge);
                return Some(Step::Call(request));
            }
            Progress::Sleep(sleep) => return Some(Step::Sleep(sleep)),
            Progress::Admitted => self.end_batch(true),
            Progress::Refused => self.end_batch(false),
            Progress::BookedInVain => {
                claims.iter_mut().for_each(Claim::refund);
                self.outbox = orders::take_due(claims, true);
                self.end_batch(false);
            }
        }
        None
    }

    fn note_charge(&mut self, answer: Answer, now: Micros) {
        let batch = self.batch();
        let claims = &mut self.claims[batch];
        match (answer, &mut self.wait) {
            (Ok(outcomes), Some(wait)) => wait.note_answer(claims, &outcomes, now),
            (Ok(outcomes), None) => {
                let fits = claim::note_take(claims, &outcomes);
                self.end_batch(fits);
            }
            (Err(_), _) if claims[0].budget.is_shadow => self.end_batch(false),
            (Err(error), _) => {
                self.error = Some(error);
                self.refuse();
            }
        }
    }

    fn end_batch(&mut self, fits: bool) {
        let batch = self.batch();
        self.wait = None;
        for claim in &self.claims[batch.clone()] {
            self.log.extend(claim.count(fits));
        }
        if fits {
            self.charged = batch.end;
        } else if self.claims[batch.start].budget.is_shadow {
            self.claims.remove(batch.start);
        } else {
            self.claims.truncate(batch.end);
            self.refuse();
        }
    }

    /// Leaves any queue, and refunds all that was charged.
    fn refuse(&mut self) {
        if let Some(wait) = self.wait.take() {
            let batch = self.batch();
            if wait.leave(&self.claims[batch.clone()]) {
                self.charged = batch.end;
            }
        }
        self.refund_all();
        self.outbox.extend(orders::take_due(&mut self.claims[..self.charged], true));
        self.claims.drain(..std::mem::take(&mut self.charged));
        self.state = State::Refused;
    }

    /// An adaptive gate times the app from the last of the limits to the response.
    fn start_timing(&mut self) {
        let mut budgets = self.claims.iter().map(|claim| &claim.budget);
        if let Some(budget) = budgets.find(|budget| budget.adaptive.is_some())
            && self.timed.replace((budget.clone(), budget.store.clock.stopwatch())).is_none()
        {
            budget.adaptive.iter().for_each(|adaptive| adaptive.controller.note_admission());
        }
    }
}

impl Machine for Admission {
    fn poll(&mut self, answer: Option<Answer>, now: Micros) -> Result<Step, StoreError> {
        match (self.awaited.take(), answer) {
            (Some(Awaited::Charge), Some(answer)) => self.note_charge(answer, now),
            (Some(Awaited::Outbox(follow_up)), Some(answer)) => {
                let error = follow_up.run(answer, &mut self.claims).err();
                self.error = self.error.take().or(error);
            }
            _ => {}
        }
        if self.state == State::Cancelling {
            self.refuse();
        }
        loop {
            if let Some((request, follow_up)) = self.outbox.pop() {
                self.awaited = Some(Awaited::Outbox(follow_up));
                return Ok(Step::Call(request));
            } else if let Some(error) = self.error.take() {
                return Err(error);
            } else if self.state == State::Refused {
                return Ok(Step::Done(false));
            } else if self.charged == self.claims.len() {
                return Ok(Step::Done(true));
            } else if let Some(step) = self.charge_batch(now) {
                return Ok(step);
            }
        }
    }

    fn cancel(&mut self) {
        self.state = State::Cancelling;
    }

    fn set_waker(&mut self, waker: Waker) {
        self.wait.iter_mut().for_each(|wait| wait.set_waker(&waker));
        self.waker = waker;
    }

    fn is_waiting(&self) -> bool {
        self.wait.is_some()
    }
}
