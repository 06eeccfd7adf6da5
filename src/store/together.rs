//! Sending many callers' requests to a remote store at once, and making each answer the caller's.

use std::sync::Arc;

use super::overrides::Overridden;
use super::remote::{Call, Failure, Remote};
use super::{Action, Charge, Outcomes, Report, Request, Store, StoreError};
use crate::clock::{self, Clock};

/// A cluster tells of one key's override at a time.
const MAX_OVERRIDE_CHANGES: usize = 32;

impl Store {
    /// Applies each request, all of whose stores are on `remote`, in one round trip.
    pub fn apply_together(
        remote: &Arc<Remote>,
        requests: &[Request],
    ) -> Vec<Result<Outcomes, StoreError>> {
        let mut answers: Vec<_> = requests.iter().map(|_| None).collect();
        // A call that finds its override out of date goes again.
        for _ in 0..MAX_OVERRIDE_CHANGES {
            let mut sent = Vec::with_capacity(requests.len());
            let open = requests.iter().zip(&mut answers).filter(|(_, answer)| answer.is_none());
            for (&(store, action, charges), answer) in open {
                match store.overridden_remotely(&remote.overrides, action, charges) {
                    _ if action.is_for_the_fallback() => {
                        *answer = Some(store.apply_to_fallback(action, charges));
                    }
                    Ok(overridden) => sent.push((store, overridden, charges, answer)),
                    Err(error) => *answer = Some(Err(error)),
                }
            }
            if sent.is_empty() {
                break;
            }
            let calls: Vec<_> =
                sent.iter().map(|(store, call, charges, _)| store.call(call, charges)).collect();
            let start = clock::uptime();
            let results = remote.apply(&calls);
            let took = clock::uptime() - start;
            drop(calls);
            for ((store, call, charges, answer), result) in sent.into_iter().zip(results) {
                if let (Some(metrics), Ok(_)) = (&store.metrics, &result) {
                    metrics.note_latency(took);
                }
                *answer = store.answer(remote, call, charges, result);
            }
        }
        let unsettled = || Err(StoreError("this key's override keeps changing".into()));
        answers.into_iter().map(|answer| answer.unwrap_or_else(unsettled)).collect()
    }

    /// What a server's result means to the caller. `None` if the call has to go again.
    fn answer(
        &self,
        remote: &Remote,
        call: Overridden,
        charges: &[Charge],
        result: Result<Outcomes, Failure>,
    ) -> Option<Result<Outcomes, StoreError>> {
        let mut outcomes = match result {
            Ok(outcomes) => Ok(outcomes),
            Err(Failure::Outage(why)) => {
                self.fail_over(StoreError(why), call.action, &call.charges(charges))
            }
            Err(Failure::Misconfigured(why)) => {
                self.metrics.iter().for_each(|metrics| metrics.note_error());
                Err(StoreError(why))
            }
            Err(Failure::Overridden(texts)) => {
                texts.iter().for_each(|(key, text)| remote.overrides.learn(*key, text));
                return None;
            }
        };
        if let Ok(outcomes) = &mut outcomes {
            outcomes.note_overrides(call.overrides);
            if let Action::Override(text) = call.action {
                remote.overrides.learn(charges[0].key, text);
            }
        }
        Some(outcomes)
    }

    pub(super) fn call<'a>(&self, call: &'a Overridden, charges: &[Charge<'a>]) -> Call<'a> {
        let given_time = matches!(self.clock, Clock::Given(_)).then(|| self.clock.wall());
        let (action, charges) = (call.action, call.charges(charges));
        Call { action, charges, given_time, prefetch: self.prefetch }
    }
}
