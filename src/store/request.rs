//! Calls that own their parts, so that they can wait, and go to a remote store together.

use std::sync::Arc;

use smallvec::SmallVec;

use super::io::Io;
use super::overrides::Overridden;
use super::remote::{Failure, Remote};
use super::{Action, Charge, Command, Outcomes, Reached, Report, Store, StoreError};
use crate::clock;
use crate::key::Digest;
use crate::rule::Rule;

/// A cluster tells of one key's override at a time.
const MAX_OVERRIDE_CHANGES: usize = 32;

pub type Answer = Result<Outcomes, StoreError>;

/// The rules, the key and the tokens.
type OwnedCharge = (Arc<[Rule]>, Digest, u64);

pub struct Request {
    pub store: Arc<Store>,
    pub command: Command,
    pub charges: SmallVec<OwnedCharge, 2>,
}

impl Request {
    pub fn new(store: &Store, action: Action, charges: &[Charge]) -> Request {
        let charges = charges.iter().map(|charge| (charge.rules.into(), charge.key, charge.tokens));
        Request { store: store.clone().into(), command: action.into(), charges: charges.collect() }
    }

    #[inline]
    pub fn action(&self) -> Action<'_> {
        self.command.action()
    }

    #[inline]
    pub fn charges(&self) -> SmallVec<Charge<'_>, 2> {
        let mut charges = SmallVec::new();
        for (rules, key, tokens) in &self.charges {
            charges.push(Charge { rules, key: *key, tokens: *tokens });
        }
        charges
    }

    /// `None` if finding out would mean waiting.
    #[inline]
    pub fn try_apply(&self) -> Option<Outcomes> {
        let mut outcomes = Outcomes::new();
        self.store.try_apply(self.action(), &self.charges(), &mut outcomes).map(|_| outcomes)
    }

    /// Waits as long as it must.
    pub fn apply(&self) -> Answer {
        let mut outcomes = Outcomes::new();
        self.store.apply(self.action(), &self.charges(), &mut outcomes).map(|_| outcomes)
    }

    /// What a server's result means to the caller. `None` if the call has to go again.
    fn answer(
        &self,
        remote: &Remote,
        call: Overridden,
        result: Result<Outcomes, Failure>,
    ) -> Option<Answer> {
        Some(match result {
            Ok(mut outcomes) => {
                outcomes.note_overrides(call.overrides);
                if let Action::Override(text) = call.action {
                    remote.overrides.learn(self.charges[0].1, text);
                }
                Ok(outcomes)
            }
            Err(Failure::Outage(why)) => self.fail_over(remote, why, Reached::No),
            Err(Failure::Unanswered(why)) => self.fail_over(remote, why, Reached::Maybe),
            Err(Failure::Unserved(why)) => {
                remote.notices.unserved(&why);
                self.fail_over(remote, why, Reached::No)
            }
            Err(Failure::Interrupted) => Err(StoreError("the call was interrupted".into())),
            Err(Failure::Misconfigured(why)) => {
                self.store.metrics.iter().for_each(|metrics| metrics.note_error());
                Err(StoreError(why))
            }
            Err(Failure::Overridden(texts)) => {
                texts.iter().for_each(|(key, text)| remote.overrides.learn(*key, text));
                return None;
            }
        })
    }

    /// It goes by the overrides that any process of this machine has met.
    fn fail_over(&self, remote: &Remote, why: String, reached: Reached) -> Answer {
        let (store, charges) = (&self.store, self.charges());
        for charge in &charges {
            let text = remote.fallback.override_of(charge.key, store.clock.given());
            text.inspect(|text| remote.overrides.learn(charge.key, text));
        }
        let call = store.overridden_remotely(&remote.overrides, self.action(), &charges)?;
        let mut outcomes =
            store.fail_over(StoreError(why), reached, call.action, &call.charges(&charges))?;
        outcomes.note_overrides(call.overrides);
        Ok(outcomes)
    }
}

/// Applies requests that all have the same backend. A remote one gets them in one round trip.
pub async fn apply_all(requests: &[Request], io: &Io) -> Vec<Answer> {
    let Some(remote) = requests.first().and_then(|first| first.store.remote()) else {
        return requests.iter().map(Request::apply).collect();
    };
    let mut answers: Vec<_> = requests.iter().map(|_| None).collect();
    // A call that finds its override out of date goes again.
    for _ in 0..MAX_OVERRIDE_CHANGES {
        let mut sent = Vec::new();
        for (request, answer) in requests.iter().zip(&mut answers) {
            let (store, action, charges) = (&request.store, request.action(), request.charges());
            if answer.is_none() && action.is_for_the_fallback() {
                *answer = Some(store.apply_to_fallback(action, &charges));
            } else if answer.is_none() {
                match store.overridden_remotely(&remote.overrides, action, &charges) {
                    Ok(overridden) => sent.push((request, overridden, answer)),
                    Err(error) => *answer = Some(Err(error)),
                }
            }
        }
        if sent.is_empty() {
            break;
        }
        let calls: Vec<_> = sent
            .iter()
            .map(|(request, call, _)| request.store.call(call, &request.charges()))
            .collect();
        let start = clock::uptime() - io.queued_for.unwrap_or(0);
        let results = remote.apply(&calls, io).await;
        let took = clock::uptime() - start;
        drop(calls);
        for ((request, call, answer), result) in sent.into_iter().zip(results) {
            if let (Some(metrics), Ok(_)) = (&request.store.metrics, &result) {
                metrics.note_latency(took);
            }
            *answer = request.answer(remote, call, result);
        }
    }
    let unsettled = || Err(StoreError("this key's override keeps changing".into()));
    answers.into_iter().map(|answer| answer.unwrap_or_else(unsettled)).collect()
}
