//! Deciding while a store cannot.

use smallvec::SmallVec;

use super::notice::Event;
use super::remote::Call;
use super::remote::fallback::Fallback;
use super::{Action, Backend, Charge, Current, Order, Outcomes, Store, StoreError, leases};
use crate::algorithm::Op;
use crate::clock::SECOND;
use crate::decision::Outcome;
use crate::key::Digest;
use crate::rule::Kind;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum OnError {
    #[default]
    Local,
    Allow,
    Deny,
    Raise,
}

/// Whether the store may have applied a call that failed. If so, it is not told of it again.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reached {
    No,
    Maybe,
}

impl Store {
    fn on_error_for(&self, key: Digest) -> OnError {
        let own = self.on_error_by_key.iter().find(|(other, _)| *other == key);
        own.map_or(self.on_error, |(_, on_error)| *on_error)
    }

    /// Decides as each charge's `on_error` says, all or nothing.
    #[cold]
    pub(super) fn fail_over(
        &self,
        error: StoreError,
        reached: Reached,
        action: Action,
        charges: &[Charge],
    ) -> Result<Outcomes, StoreError> {
        self.metrics.iter().for_each(|metrics| metrics.note_error());
        if matches!(action, Action::Hold(_) | Action::Each(_)) {
            leases::change_holder();
        }
        let any = |on_error| charges.iter().any(|charge| self.on_error_for(charge.key) == on_error);
        match action {
            Action::Each(orders) => return self.fail_over_orders(reached, orders, charges),
            _ if any(OnError::Raise) => return Err(error),
            Action::Override(_) | Action::Backfill(_) => return Err(error),
            // Forgetting twice does no harm.
            Action::Reset => return self.decide_in_fallback(Reached::No, action, charges),
            _ => {}
        }
        let is_local = |charge: &&Charge| self.on_error_for(charge.key) == OnError::Local;
        let local: SmallVec<Charge, 2> = charges.iter().filter(is_local).copied().collect();
        let action = if any(OnError::Deny) { Action::Peek } else { action };
        let decided = self.decide_in_fallback(reached, action, &local)?;
        let (mut decided, unknown) =
            (decided.iter(), Outcome { degraded: true, ..Outcome::default() });
        let rules =
            charges.iter().flat_map(|charge| charge.rules.iter().map(|rule| (charge.key, rule)));
        let outcomes = rules.map(|(key, rule)| match self.on_error_for(key) {
            OnError::Local => decided.next().copied().unwrap_or(unknown),
            OnError::Allow => Outcome { fits: true, remaining: rule.limit, ..unknown },
            _ => Outcome { retry_after: SECOND, reset_after: SECOND, ..unknown },
        });
        Ok(outcomes.collect())
    }

    /// For orders about what the store itself has granted. Refunds wait for it to come back. Debts
    /// and slots go on in the fallback.
    fn fail_over_orders(
        &self,
        reached: Reached,
        orders: &[Order],
        charges: &[Charge],
    ) -> Result<Outcomes, StoreError> {
        let Some(remote) = self.remote() else { return Ok(Outcomes::new()) };
        let rules = charges.iter().flat_map(|it| it.rules.iter().map(|rule| (it.key, rule)));
        let mut local = orders.to_vec();
        let refunds = local.iter_mut().zip(rules).filter(|(it, _)| matches!(it.op, Op::Refund(_)));
        for (order, (key, rule)) in refunds {
            if reached == Reached::No {
                remote.refund_later(rule, key, *order, self.clock.given());
            }
            if rule.kind != Kind::Concurrent {
                order.op = Op::Peek;
            }
        }
        match self.on_error {
            OnError::Local => self.decide_in_fallback(reached, Action::Each(&local), charges),
            _ => Ok(Outcomes::new()),
        }
    }

    /// For orders about what `on_error` has granted.
    #[cold]
    pub(super) fn apply_to_fallback(
        &self,
        action: Action,
        charges: &[Charge],
    ) -> Result<Outcomes, StoreError> {
        let (Action::Each(orders), OnError::Local) = (action, self.on_error) else {
            // Whatever was allowed was never counted.
            return Ok(Outcomes::new());
        };
        // To the fallback, these orders are its own.
        let own: Vec<_> = orders.iter().map(|order| Order { degraded: false, ..*order }).collect();
        self.decide_in_fallback(Reached::No, Action::Each(&own), charges)
    }

    /// Applies the action to the local store that is this one's fallback.
    fn decide_in_fallback(
        &self,
        reached: Reached,
        action: Action,
        charges: &[Charge],
    ) -> Result<Outcomes, StoreError> {
        let mut outcomes = Outcomes::new();
        if charges.is_empty() {
            return Ok(outcomes);
        }
        let (backend, secret, notes) = match self.backend.current() {
            Current::Memory(memory) => (self.backend.clone(), memory.secret, None),
            Current::Shared(shared) => {
                (Backend::Memory(shared.fallback.clone()), shared.fallback.secret, None)
            }
            Current::Remote(remote) => {
                let file = &remote.fallback.0;
                (Backend::Shared(file.clone()), file.secret, Some(&remote.fallback))
            }
        };
        let given_time = self.clock.given();
        for charge in charges {
            notes.inspect(|notes| notes.restore(charge, given_time));
        }
        let own = |charge: &Charge<'_>| Fallback::own_key(secret, charge.key);
        let rekeyed: SmallVec<Charge, 2> =
            charges.iter().map(|charge| Charge { key: own(charge), ..*charge }).collect();
        let store = Store { backend, on_error: OnError::Local, metrics: None, ..self.clone() };
        store.apply(action, &rekeyed, &mut outcomes)?;
        if let (Some(notes), Reached::No) = (notes, reached) {
            let call = Call { action, charges: charges.into(), given_time, prefetch: 0 };
            notes.note_change(&call, &outcomes);
        }
        if let Some(remote) = self.remote().filter(|_| store.notices().has_dropped_keys()) {
            remote.notices.note(Event::FallbackFull);
        }
        outcomes.iter_mut().for_each(|outcome| outcome.degraded = true);
        Ok(outcomes)
    }
}
