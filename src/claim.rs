//! Tokens and slots that were taken, and may yet be settled or given back.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::algorithm::Op;
use crate::decision::Outcome;
use crate::key::Digest;
use crate::rule::{Kind, Rule};
use crate::store::leases::Renewal;
use crate::store::{Charge, Order, Outcomes, Store};

pub type Orders = SmallVec<[Order; 4]>;

pub struct Claim {
    pub key: Digest,
    pub tokens: u64,
    /// The limit's, until the store answers with those of an override.
    pub rules: Arc<[Rule]>,
    /// Empty until the store has answered.
    pub outcomes: SmallVec<[Outcome; 2]>,
    /// The true cost, once it is known, and whether the store has been told.
    settlement: Option<(u64, bool)>,
    renewals: Vec<Renewal>,
}

impl Claim {
    pub fn new(rules: Arc<[Rule]>, key: Digest, tokens: u64) -> Claim {
        let (outcomes, renewals) = Default::default();
        Claim { key, tokens, rules, outcomes, settlement: None, renewals }
    }

    pub fn charge(&self) -> Charge<'_> {
        Charge { rules: &self.rules, key: self.key, tokens: self.tokens }
    }

    /// Shares out the store's answer to a call for `claims`.
    pub fn note_answer<'a>(claims: impl IntoIterator<Item = &'a mut Claim>, answer: &Outcomes) {
        let mut outcomes = answer.iter().copied();
        for claim in claims {
            let rules = answer.rules(claim.key, &claim.rules);
            if !Arc::ptr_eq(rules, &claim.rules) {
                claim.rules = rules.clone();
            }
            claim.outcomes = outcomes.by_ref().take(claim.rules.len()).collect();
        }
    }

    /// Keeps the slots alive, now that the store has granted the whole call. False if it has none.
    pub fn hold_slots(&mut self, store: &Store) -> bool {
        for (rule, outcome) in self.rules.iter().zip(&self.outcomes) {
            if rule.kind == Kind::Concurrent {
                let slots = rule.cost(self.tokens);
                self.renewals.push(store.keep_renewing(rule, self.key, outcome, slots));
            }
        }
        !self.renewals.is_empty()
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
        matches!(self.settlement, Some((_, false))) || (leaving && !self.renewals.is_empty())
    }

    /// What to tell it, rule by rule.
    pub fn orders(&self, leaving: bool) -> impl Iterator<Item = Order> {
        let frees_slots = leaving && !self.renewals.is_empty();
        self.rules.iter().zip(&self.outcomes).map(move |(rule, taken)| {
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
            Order { op, tokens, stood_in: taken.stood_in }
        })
    }

    /// The orders have been sent. They are never sent again, whatever came of it.
    pub fn sent(&mut self, leaving: bool) {
        self.settlement = self.settlement.map(|(actual, _)| (actual, true));
        if leaving {
            self.renewals.drain(..).for_each(Renewal::end);
        }
    }
}
