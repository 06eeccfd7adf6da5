//! What a caller asks of one limit, and what came of it.

use std::slice::Iter;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Budget;
use crate::algorithm::Op;
use crate::clock::Micros;
use crate::decision::{self, Outcome};
use crate::key::Digest;
use crate::rate;
use crate::rule::{Kind, Rule};
use crate::store::leases::{self, Renewal};
use crate::store::{Command, Order, Outcomes, Request, all_fit};

pub struct Claim {
    pub budget: Arc<Budget>,
    pub key: Digest,
    pub tokens: u64,
    /// Whether it waits for its turn: at a leaky bucket that admits it, or for up to `timeout`.
    pub waits: bool,
    pub timeout: Option<Micros>,
    /// Whether its tokens may come back. The store then neither prefetches nor remembers refusals.
    pub is_refundable: bool,
    written: Arc<[Rule]>,
    scaled: Option<Arc<[Rule]>>,
    overriding: Option<Arc<[Rule]>>,
    /// Empty until the store has answered.
    pub outcomes: SmallVec<Outcome, 2>,
    settlement: Option<Settlement>,
    renewals: Vec<Renewal>,
}

#[derive(Clone, Copy)]
struct Settlement {
    actual: u64,
    is_sent: bool,
}

impl Claim {
    #[inline]
    pub fn new(budget: Arc<Budget>, written: Arc<[Rule]>, key: Digest, tokens: u64) -> Claim {
        let adaptive = budget.adaptive.as_ref();
        Claim {
            scaled: adaptive.and_then(|adaptive| adaptive.scaled(&budget.store, &written, tokens)),
            budget,
            key,
            tokens,
            waits: false,
            timeout: None,
            is_refundable: false,
            written,
            overriding: None,
            outcomes: SmallVec::new(),
            settlement: None,
            renewals: Vec::new(),
        }
    }

    pub fn waiting_up_to(self, timeout: Micros) -> Claim {
        Claim { waits: true, timeout: Some(timeout), ..self }
    }

    /// The rules that the store is asked about.
    pub(super) fn asked_rules(&self) -> &Arc<[Rule]> {
        self.scaled.as_ref().unwrap_or(&self.written)
    }

    /// The rules that `outcomes` are of.
    pub fn rules(&self) -> &Arc<[Rule]> {
        self.overriding.as_ref().unwrap_or(self.asked_rules())
    }

    pub fn is_overridden(&self) -> bool {
        self.overriding.is_some()
    }

    /// Whether its limit is a leaky bucket, at which even an admitted request waits.
    pub fn leaks(&self) -> bool {
        self.written[0].algorithm == Kind::LeakyBucket
    }

    pub(super) fn pays_for(&self, other: &Claim) -> bool {
        self.key == other.key
            && rate::are_alike(&self.written, &other.written)
            && self.budget.is_shadow <= other.budget.is_shadow
    }

    /// Takes its share of `outcomes`, which are what is left of the store's `answer`.
    pub(super) fn note_answer(&mut self, answer: &Outcomes, outcomes: &mut Iter<Outcome>) {
        self.overriding = answer.overriding(self.key).cloned();
        self.outcomes.clear();
        self.outcomes.extend(outcomes.take(self.rules().len()).copied());
    }

    /// Counts the decision in the metrics. Now and then a refusal gives a line for the log.
    pub(super) fn count(&self, is_admitted: bool) -> Option<String> {
        let counters = self.budget.counters.as_ref()?;
        if is_admitted {
            counters.allow();
            return None;
        }
        let (nth, _) = Some(decision::decisive(&self.outcomes)?).filter(|(_, it)| !it.fits)?;
        let ((label, count), rule) = (counters.refuse()?, &self.rules()[nth].text);
        let verb = if self.budget.is_shadow { "would have refused" } else { "refused" };
        Some(format!("the limit {label:?} {verb} a request under {rule:?}; {count} so far"))
    }

    /// Notes the true cost. Fails with the earlier one if that was different.
    pub(super) fn settle(&mut self, actual: u64) -> Result<(), u64> {
        let is_sent = actual == self.tokens;
        let earlier = self.settlement.get_or_insert(Settlement { actual, is_sent }).actual;
        if earlier == actual { Ok(()) } else { Err(earlier) }
    }

    pub(super) fn refund(&mut self) {
        _ = self.settle(0);
    }

    /// Whether the store has anything to be told. A caller that leaves frees its slots.
    pub(super) fn is_due(&self, is_leaving: bool) -> bool {
        self.settlement.is_some_and(|it| !it.is_sent) || (is_leaving && self.has_slots())
    }

    /// Whether the fallback granted it, so that its orders go there too.
    pub(super) fn is_degraded(&self) -> bool {
        self.outcomes.iter().any(|outcome| outcome.degraded)
    }

    fn has_slots(&self) -> bool {
        self.renewals.iter().any(Renewal::is_ours)
    }

    /// Hands over what is due, rule by rule. It is never due again, whatever comes of the call.
    pub(super) fn take_orders(
        &mut self,
        is_leaving: bool,
        orders: &mut Vec<Order>,
    ) -> Vec<Renewal> {
        let frees_slots = is_leaving && self.has_slots();
        let actual = self.settlement.filter(|it| !it.is_sent).map(|it| it.actual);
        orders.extend(self.rules().iter().zip(&self.outcomes).map(|(rule, taken)| {
            let (op, tokens) = match (rule.kind, actual) {
                (Kind::Concurrent, _) if frees_slots => {
                    (Op::Refund(taken.receipt), rule.cost(self.tokens))
                }
                (Kind::Concurrent, _) | (_, None) => (Op::Peek, 0),
                (_, Some(actual)) if actual < self.tokens => {
                    (Op::Refund(taken.receipt), self.tokens - actual)
                }
                (_, Some(actual)) => (Op::Owe, actual - self.tokens),
            };
            Order { op, tokens, degraded: taken.degraded }
        }));
        self.settlement.iter_mut().for_each(|settlement| settlement.is_sent = true);
        if is_leaving { std::mem::take(&mut self.renewals) } else { Vec::new() }
    }
}

/// A call about claims on one store.
#[inline]
pub(super) fn request(claims: &[Claim], command: Command) -> Request {
    let mut charges = SmallVec::new();
    for claim in claims {
        charges.push((claim.asked_rules().clone(), claim.key, claim.tokens));
    }
    let mut store = claims[0].budget.store.clone();
    if claims[1..].iter().any(|claim| claim.budget.store.on_error != store.on_error) {
        let by_key = claims.iter().map(|claim| (claim.key, claim.budget.store.on_error));
        Arc::make_mut(&mut store).on_error_by_key = by_key.collect();
    }
    Request { store, command, charges }
}

/// The call that charges all of `claims` or none. If `must_ask`, only the store itself may answer.
#[inline]
pub(super) fn take(claims: &[Claim], must_ask: bool) -> Request {
    let may_come_back = |claim: &Claim| claim.is_refundable || rate::has_slots(&claim.written);
    let holds = must_ask || claims.iter().any(may_come_back);
    request(claims, if holds { Command::Hold(leases::holder()) } else { Command::Take })
}

/// Notes the answer to `take`, and keeps any slots alive. Returns whether the claims are charged.
pub(super) fn note_take(claims: &mut [Claim], answer: &Outcomes) -> bool {
    let (fits, mut outcomes) = (all_fit(answer), answer.iter());
    for claim in claims {
        claim.note_answer(answer, &mut outcomes);
        if fits && rate::has_slots(claim.rules()) {
            let taken = claim.rules().iter().zip(&claim.outcomes);
            let slots = taken.filter(|(rule, _)| rule.kind == Kind::Concurrent);
            let renew = |(rule, taken): (&Rule, &Outcome)| {
                claim.budget.store.keep_renewing(rule, claim.key, taken, rule.cost(claim.tokens))
            };
            claim.renewals = slots.map(renew).collect();
        }
    }
    fits
}
