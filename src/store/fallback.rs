//! Deciding while a store cannot.

use smallvec::SmallVec;

use super::{Action, Backend, Charge, Current, Order, Outcomes, Store, StoreError, leases};
use crate::clock::SECOND;
use crate::decision::Outcome;
use crate::key::{Digest, Key};

#[derive(Clone, Copy, Default)]
pub enum OnError {
    #[default]
    Local,
    Allow,
    Deny,
    Raise,
}

impl Store {
    /// Decides as `on_error` says.
    #[cold]
    pub(super) fn fail_over(
        &self,
        error: StoreError,
        action: Action,
        charges: &[Charge],
    ) -> Result<Outcomes, StoreError> {
        self.metrics.iter().for_each(|metrics| metrics.note_error());
        if matches!(action, Action::Hold(_) | Action::Each(_)) {
            leases::change_holder();
        }
        let rules = charges.iter().flat_map(|charge| charge.rules);
        let unknown = Outcome { degraded: true, ..Outcome::default() };
        Ok(match (self.on_error, action) {
            // The charge is out of reach, and expires by itself.
            (_, Action::Each(_)) => Outcomes::new(),
            (OnError::Raise, _) | (_, Action::Override(_)) => return Err(error),
            (OnError::Allow, _) => {
                rules.map(|rule| Outcome { fits: true, remaining: rule.limit, ..unknown }).collect()
            }
            (OnError::Deny, _) => rules
                .map(|_| Outcome { retry_after: SECOND, reset_after: SECOND, ..unknown })
                .collect(),
            (OnError::Local, _) => self.apply_to_fallback(action, charges)?,
        })
    }

    /// Applies the action to the local store that is this one's fallback.
    #[cold]
    pub(super) fn apply_to_fallback(
        &self,
        action: Action,
        charges: &[Charge],
    ) -> Result<Outcomes, StoreError> {
        if !matches!(self.on_error, OnError::Local) {
            // Whatever was allowed was never counted.
            return Ok(Outcomes::new());
        }
        let backend = match self.backend.current() {
            Current::Memory(_) => self.backend.clone(),
            Current::Shared(shared) => Backend::Memory(shared.fallback.clone()),
            Current::Remote(remote) => remote.fallback.clone(),
        };
        let store = Store { backend, ..self.clone() };
        // A remote store's digests are no secret, so clients could crowd them into one shard.
        let rekeyed = |key: Digest| {
            store.backend.limit_digest(&Key::text(bytemuck::bytes_of(&[key.0, key.1]))).beside(key)
        };
        let charges: SmallVec<Charge, 2> =
            charges.iter().map(|charge| Charge { key: rekeyed(charge.key), ..*charge }).collect();
        let mut outcomes = Outcomes::new();
        match action {
            // To the fallback, these orders are its own.
            Action::Each(orders) => {
                let own: Vec<Order> =
                    orders.iter().map(|order| Order { degraded: false, ..*order }).collect();
                store.apply(Action::Each(&own), &charges, &mut outcomes)?
            }
            _ => store.apply(action, &charges, &mut outcomes)?,
        };
        outcomes.iter_mut().for_each(|outcome| outcome.degraded = true);
        Ok(outcomes)
    }
}
