//! Tokens and slots that were taken, and may yet be settled or given back.

use std::slice::Iter;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::algorithm::Op;
use crate::clock::Micros;
use crate::decision::Outcome;
use crate::key::Digest;
use crate::rule::{Kind, Rule};
use crate::store::leases::Renewal;
use crate::store::{Action, Charge, Order, Outcomes, Store, all_fit};

/// The store's one call, as the caller makes it.
pub trait Ask<E>: FnMut(Action, &[Charge]) -> Result<Outcomes, E> {}
impl<E, F: FnMut(Action, &[Charge]) -> Result<Outcomes, E>> Ask<E> for F {}

pub struct Claim {
    pub key: Digest,
    pub tokens: u64,
    /// How long it may wait for its turn, if it waits at all.
    pub patience: Option<Micros>,
    written: Arc<[Rule]>,
    overriding: Option<Arc<[Rule]>>,
    /// Empty until the store has answered.
    pub outcomes: SmallVec<[Outcome; 2]>,
    /// The true cost, once it is known, and whether the store has been told.
    settlement: Option<(u64, bool)>,
    renewals: Vec<Renewal>,
}

impl Claim {
    pub fn new(written: Arc<[Rule]>, key: Digest, tokens: u64) -> Claim {
        let (patience, overriding, outcomes, settlement, renewals) = Default::default();
        Claim { key, tokens, patience, written, overriding, outcomes, settlement, renewals }
    }

    /// The rules that `outcomes` are of.
    pub fn rules(&self) -> &Arc<[Rule]> {
        self.overriding.as_ref().unwrap_or(&self.written)
    }

    /// Whether its limit is a leaky bucket, at which even an admitted request waits.
    pub fn leaks(&self) -> bool {
        self.written[0].algorithm == Kind::LeakyBucket
    }

    /// What to ask the store for.
    pub fn charge(&self) -> Charge<'_> {
        Charge { rules: &self.written, key: self.key, tokens: self.tokens }
    }

    /// What orders about its tokens refer to.
    pub fn as_charged(&self) -> Charge<'_> {
        Charge { rules: self.rules(), ..self.charge() }
    }

    /// Takes its share of `outcomes`, which are what is left of the store's `answer`.
    pub fn note_answer(&mut self, answer: &Outcomes, outcomes: &mut Iter<Outcome>) {
        self.overriding = answer.overriding(self.key).cloned();
        self.outcomes = outcomes.take(self.rules().len()).copied().collect();
    }

    /// Charges all of `claims` or none, and keeps their slots alive.
    #[inline]
    pub fn take<E>(
        claims: &mut [&mut Claim],
        store: &Store,
        action: Action,
        mut ask: impl Ask<E>,
    ) -> Result<bool, E> {
        let charges: SmallVec<[Charge; 4]> = claims.iter().map(|claim| claim.charge()).collect();
        let answer = ask(action, &charges)?;
        drop(charges);
        let (fits, mut outcomes) = (all_fit(&answer), answer.iter());
        for claim in claims {
            claim.note_answer(&answer, &mut outcomes);
            let rules = claim.overriding.as_ref().unwrap_or(&claim.written);
            for (rule, outcome) in rules.iter().zip(&claim.outcomes) {
                if fits && rule.kind == Kind::Concurrent {
                    let slots = rule.cost(claim.tokens);
                    claim.renewals.push(store.keep_renewing(rule, claim.key, outcome, slots));
                }
            }
        }
        Ok(fits)
    }

    /// Notes the true cost. Fails with the earlier one if that was different.
    pub fn settle(&mut self, actual: u64) -> Result<(), u64> {
        match *self.settlement.get_or_insert((actual, actual == self.tokens)) {
            (earlier, _) if earlier != actual => Err(earlier),
            _ => Ok(()),
        }
    }

    /// Whether the store has anything to be told, if `leaving` frees the slots.
    pub fn is_due(&self, leaving: bool) -> bool {
        matches!(self.settlement, Some((_, false))) || (leaving && self.has_slots())
    }

    fn has_slots(&self) -> bool {
        self.renewals.iter().any(Renewal::is_ours)
    }

    /// What to tell it, rule by rule.
    fn orders(&self, leaving: bool) -> impl Iterator<Item = Order> {
        let frees_slots = leaving && self.has_slots();
        self.rules().iter().zip(&self.outcomes).map(move |(rule, taken)| {
            let (op, tokens) = match (rule.kind, self.settlement) {
                (Kind::Concurrent, _) if frees_slots => {
                    (Op::Refund(taken.receipt), rule.cost(self.tokens))
                }
                (Kind::Concurrent, _) | (_, None | Some((_, true))) => (Op::Peek, 0),
                (_, Some((actual, _))) if actual < self.tokens => {
                    (Op::Refund(taken.receipt), self.tokens - actual)
                }
                (_, Some((actual, _))) => (Op::Owe, actual - self.tokens),
            };
            Order { op, tokens, degraded: taken.degraded }
        })
    }

    /// Tells the store what is due on `claims`, in one call. If that fails, it stays due.
    pub fn send<E>(
        claims: &mut [&mut Claim],
        leaving: bool,
        mut ask: impl Ask<E>,
    ) -> Result<(), E> {
        let due = || claims.iter().filter(|claim| claim.is_due(leaving));
        let orders: SmallVec<[Order; 4]> = due().flat_map(|claim| claim.orders(leaving)).collect();
        let charges: Vec<_> = due().map(|claim| claim.as_charged()).collect();
        if leaving {
            due().flat_map(|claim| &claim.renewals).for_each(Renewal::prepare_to_end);
        }
        if !charges.is_empty() {
            ask(Action::Each(&orders), &charges)?;
        }
        claims.iter_mut().for_each(|claim| claim.sent(leaving));
        Ok(())
    }

    /// The orders have been sent. They are never sent again, whatever came of it.
    pub fn sent(&mut self, leaving: bool) {
        self.settlement = self.settlement.map(|(actual, _)| (actual, true));
        if leaving {
            self.renewals.drain(..).for_each(Renewal::end);
        }
    }
}
