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
        self.meters.iter().for_each(|meters| meters.note_error());
        if matches!(action, Action::Hold(_) | Action::Each(_)) {
            leases::change_holder();
        }
        let rules = charges.iter().flat_map(|charge| charge.rules);
        let unknown = Outcome { stood_in: true, ..Outcome::default() };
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
            (OnError::Local, _) => self.stand_in(action, charges)?,
        })
    }

    /// Applies the action to the local store that stands in for this one.
    #[cold]
    pub(super) fn stand_in(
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
            Current::Shared(shared) => Backend::Memory(shared.stand_in.clone()),
            Current::Remote(remote) => remote.stand_in.clone(),
        };
        let store = Store { backend, ..self.clone() };
        // A remote store's digests are no secret, so clients could crowd them into one shard.
        let rekeyed = |key: Digest| {
            store.backend.limit_digest(&Key::text(bytemuck::bytes_of(&[key.0, key.1]))).beside(key)
        };
        let charges: SmallVec<[Charge; 2]> =
            charges.iter().map(|charge| Charge { key: rekeyed(charge.key), ..*charge }).collect();
        let mut outcomes = Outcomes::new();
        match action {
            // To the stand-in, these orders are its own.
            Action::Each(orders) => {
                let own: Vec<Order> =
                    orders.iter().map(|order| Order { stood_in: false, ..*order }).collect();
                store.apply(Action::Each(&own), &charges, &mut outcomes)?
            }
            _ => store.apply(action, &charges, &mut outcomes)?,
        };
        outcomes.iter_mut().for_each(|outcome| outcome.stood_in = true);
        Ok(outcomes)
    }
}
