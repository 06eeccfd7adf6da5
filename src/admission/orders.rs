//! Telling a store of refunds, debts and freed slots.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Claim, queue};
use crate::key::Digest;
use crate::store::leases::Renewal;
use crate::store::{Answer, Command, Request, Store, StoreError};

/// What is left to do once a call that charges nothing has been answered.
pub enum FollowUp {
    /// The answer is the one claim's.
    NotePeek,
    /// Tokens or slots may have come back, so these keys' waiters should decide again.
    Notify { store: Arc<Store>, keys: SmallVec<Digest, 2>, freed: Vec<Renewal> },
}

impl FollowUp {
    pub fn of(request: &Request, freed: Vec<Renewal>) -> FollowUp {
        let keys = request.charges.iter().map(|(_, key, _)| *key).collect();
        match request.command {
            Command::Peek => FollowUp::NotePeek,
            _ => FollowUp::Notify { store: request.store.clone(), keys, freed },
        }
    }

    pub fn run(self, answer: Answer, claims: &mut [Claim]) -> Result<(), StoreError> {
        match self {
            FollowUp::NotePeek => {
                answer.map(|answer| claims[0].note_answer(&answer, &mut answer.iter()))
            }
            FollowUp::Notify { store, keys, freed } => {
                freed.into_iter().for_each(Renewal::end);
                keys.into_iter().for_each(|key| queue::notify(&store, key));
                answer.map(drop)
            }
        }
    }
}

/// The calls that send all that is due on `claims`. Each has claims on one store and different
/// keys.
pub fn take_due(claims: &mut [Claim], is_leaving: bool) -> Vec<(Request, FollowUp)> {
    let mut calls = Vec::new();
    while let Some(first) = claims.iter().find(|claim| claim.is_due(is_leaving)) {
        let (store, is_degraded) = (first.budget.store.clone(), first.is_degraded());
        let (mut orders, mut freed) = (Vec::new(), Vec::new());
        let mut charges = SmallVec::<_, 2>::new();
        for claim in claims.iter_mut().filter(|claim| claim.is_due(is_leaving)) {
            if Arc::ptr_eq(&claim.budget.store, &store)
                && claim.is_degraded() == is_degraded
                && charges.iter().all(|(_, key, _)| *key != claim.key)
            {
                freed.extend(claim.take_orders(is_leaving, &mut orders));
                charges.push((claim.rules().clone(), claim.key, claim.tokens));
            }
        }
        freed.iter().for_each(Renewal::prepare_to_end);
        let request = Request { store, command: Command::Each(orders), charges };
        let follow_up = FollowUp::of(&request, freed);
        calls.push((request, follow_up));
    }
    calls
}
