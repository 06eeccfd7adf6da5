//! What every store on another machine needs: sparing it traffic, and doing without it.

mod backfill;
mod breaker;
pub mod fallback;
mod prefetch;
mod refusals;
pub mod threads;

use std::fmt::{Display, Write};
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::io::{BoxFuture, Io};
use super::lock::PerProcess;
pub use super::lock::generation;
use super::notice::{Event, Notices};
use super::overrides::Known;
use super::shared::Shared;
use super::{Action, Charge, Order, Outcomes, all_fit};
use crate::clock::{self, Micros};
use crate::key::Digest;
use backfill::Backlog;
use breaker::Outages;
use fallback::Fallback;
use prefetch::Stashes;
use refusals::Refusals;
use threads::Threads;

/// A long batch goes in parts, each of which the server answers well within the time-out.
const CALLS_IN_ONE_TRIP: usize = 2000;

#[derive(Clone)]
pub enum Failure {
    /// It may pass by itself, and `on_error` applies meanwhile. The call was not applied.
    Outage(String),
    /// An outage that began after the call was sent, so the server may have applied it.
    Unanswered(String),
    /// `on_error` applies to this call alone, since the server itself works.
    Unserved(String),
    /// The caller has an exception of its own to raise, such as Ctrl-C.
    Interrupted,
    /// It will not pass, so it is an error whatever `on_error` says.
    Misconfigured(String),
    /// Nothing was applied, since these keys' overrides are not the ones that the call went by.
    /// Empty text means none.
    Overridden(Vec<(Digest, String)>),
}

impl Failure {
    pub fn timed_out() -> Failure {
        Failure::Outage("it did not answer in time".into())
    }

    /// This failure, as one of a call that has been sent.
    pub fn after_sending(self) -> Failure {
        match self {
            Failure::Outage(why) => Failure::Unanswered(why),
            other => other,
        }
    }

    /// The cause, if this is an outage of either kind.
    pub fn outage(&self) -> Option<&String> {
        match self {
            Failure::Outage(why) | Failure::Unanswered(why) => Some(why),
            _ => None,
        }
    }

    pub fn at(self, server: &impl Display) -> Failure {
        let failed = |why| format!("the store at {server} has failed: {why}");
        match self {
            Failure::Outage(why) => Failure::Outage(failed(why)),
            Failure::Unanswered(why) => Failure::Unanswered(failed(why)),
            Failure::Misconfigured(why) => {
                Failure::Misconfigured(format!("cannot use the store at {server}: {why}"))
            }
            Failure::Unserved(why) => {
                Failure::Unserved(format!("the store at {server} cannot serve every call: {why}"))
            }
            other => other,
        }
    }
}

#[derive(Clone)]
pub struct Call<'a> {
    pub action: Action<'a>,
    pub charges: SmallVec<Charge<'a>, 2>,
    /// The caller's time, to use in place of the server's.
    pub given_time: Option<Micros>,
    /// How many tokens a take should fetch at once.
    pub prefetch: u64,
}

impl Call<'_> {
    pub fn with<'a>(&self, action: Action<'a>, charge: Charge<'a>) -> Call<'a> {
        Call {
            action,
            charges: [charge][..].into(),
            given_time: self.given_time,
            prefetch: self.prefetch,
        }
    }

    fn now(&self) -> Micros {
        self.given_time.unwrap_or_else(clock::uptime)
    }
}

/// What a key is called on a server.
pub fn hex(key: Digest) -> String {
    let mut hex = String::with_capacity(32);
    _ = write!(hex, "{:032x}", u128::from(key.0) << 64 | u128::from(key.1));
    hex
}

/// The calls that have a gap in `known`.
fn still_open<'a, T>(calls: &[Call<'a>], known: &[Option<T>]) -> Vec<Call<'a>> {
    let open = calls.iter().zip(known).filter(|(_, known)| known.is_none());
    open.map(|(call, _)| call.clone()).collect()
}

/// Fills the gaps in `known` with `answers`, in order.
pub fn fill_gaps<T>(
    known: Vec<Option<T>>,
    answers: impl IntoIterator<Item = T>,
) -> impl Iterator<Item = T> {
    let mut answers = answers.into_iter();
    known.into_iter().map_while(move |known| known.or_else(|| answers.next()))
}

pub type Results = Vec<Result<Outcomes, Failure>>;

/// How an event loop should batch the calls that it has for a server.
#[derive(Clone, Copy)]
pub struct Batching {
    pub max_in_flight: usize,
    /// Whether only calls on the same keys gain from going together.
    pub is_by_key: bool,
}

pub trait Server: Send + Sync {
    /// Applies each call at most once, all or nothing, in as few round trips as it can.
    /// Where the action heeds overrides, each key's must be its charge's `Charge::override_text`.
    fn apply<'a>(&'a self, calls: &'a [Call], io: &'a Io) -> BoxFuture<'a, Results>;
    fn batching(&self) -> Batching;
    /// How long a caller waits for a connection or an answer.
    fn timeout(&self) -> Duration;
    /// Finds the server that holds `key` anew, and checks that it works. It runs in the
    /// background, so connecting may take as long as [`threads::HANDSHAKE_TIMEOUT`] allows.
    fn probe(&self, key: Digest) -> Result<(), Failure>;
    /// Whether a call can take only one key.
    fn is_sharded(&self) -> bool;
    fn same_shard(&self, one: Digest, other: Digest) -> bool;
    /// Whether it does its I/O through Python, which then releases the GIL by itself.
    fn needs_python(&self) -> bool;
    fn threads(&self) -> &'static dyn Threads;
    /// Tells this store from others, the same in every process, and holds no secret.
    fn describe(&self) -> String;
    /// What messages call it.
    fn name(&self) -> String;

    /// Whether a key has had to start afresh since this was last asked.
    fn has_found_damage(&self) -> bool {
        false
    }
}

pub struct Remote {
    pub server: Box<dyn Server>,
    /// Decides on this machine while the server cannot.
    pub fallback: Fallback,
    pub notices: Notices,
    pub(super) overrides: Known,
    outages: PerProcess<Outages>,
    refusals: PerProcess<Refusals>,
    stashes: PerProcess<Stashes>,
    backlog: PerProcess<Backlog>,
}

impl Remote {
    pub fn new(server: Box<dyn Server>, fallback: Arc<Shared>) -> Arc<Remote> {
        let (notices, overrides, outages, refusals, stashes, backlog) = Default::default();
        let fallback = Fallback(fallback);
        Arc::new(Remote {
            server,
            fallback,
            notices,
            overrides,
            outages,
            refusals,
            stashes,
            backlog,
        })
    }

    pub fn forget_refusals(&self) {
        self.refusals.with(|refusals| *refusals = Refusals::default());
    }

    /// The answer, if this process has it already. Without `details`, only `fits` need be right.
    pub fn recall(&self, call: &Call, details: bool) -> Option<Outcomes> {
        if !matches!(call.action, Action::Take) {
            return None;
        }
        let stashed = (call.prefetch > 1).then(|| self.stashes.with(|stashes| stashes.spend(call)));
        stashed.flatten().or_else(|| self.refusals.with(|refusals| refusals.recall(call, details)))
    }

    /// Asks the server.
    pub async fn apply(self: &Arc<Self>, calls: &[Call<'_>], io: &Io) -> Results {
        let mut results = Vec::with_capacity(calls.len());
        for calls in calls.chunks(CALLS_IN_ONE_TRIP) {
            results.extend(match calls.iter().any(|call| call.prefetch > 1) {
                true => self.apply_prefetching(calls, io).await,
                false => self.apply_remembering(calls, io).await,
            });
        }
        if self.server.has_found_damage() {
            self.notices.note(Event::Damaged);
        }
        results
    }

    async fn apply_remembering(self: &Arc<Self>, calls: &[Call<'_>], io: &Io) -> Results {
        let results =
            match self.server.is_sharded() && calls.iter().any(|call| call.charges.len() > 1) {
                true => self.apply_key_by_key(calls, io).await,
                false => self.apply_unless_down(calls, io).await,
            };
        self.refusals.with(|refusals| {
            calls
                .iter()
                .zip(&results)
                .for_each(|(call, result)| refusals.note(call, result.as_ref().ok()));
        });
        results
    }

    /// For keys that may lie on different servers: takes from each, and refunds if any refuses.
    async fn apply_key_by_key(self: &Arc<Self>, calls: &[Call<'_>], io: &Io) -> Results {
        let mut parts = Vec::new();
        for call in calls {
            let mut start = 0;
            for charge in &call.charges {
                let action = match call.action {
                    Action::Each(orders) => {
                        Action::Each(&orders[start..start + charge.rules.len()])
                    }
                    action => action,
                };
                start += charge.rules.len();
                parts.push(call.with(action, *charge));
            }
        }
        let results = self.apply_unless_down(&parts, io).await;

        let (mut merged, mut refunds, mut first) = (Vec::new(), Vec::new(), 0);
        for call in calls {
            let own = first..first + call.charges.len();
            first = own.end;
            let undo = call.action.takes()
                && !results[own.clone()].iter().all(|part| part.as_ref().is_ok_and(all_fit));
            let mut whole = Ok(Outcomes::new());
            for (part, result) in parts[own.clone()].iter().zip(&results[own]) {
                let (charge, mut outcomes) = (part.charges[0], result.clone());
                if let Some(taken) = outcomes.as_mut().ok().filter(|taken| undo && all_fit(taken)) {
                    let orders = charge.rules.iter().zip(taken.iter_mut()).map(|(rule, taken)| {
                        taken.remaining += rule.cost(charge.tokens);
                        Order::refund(taken, rule.cost(charge.tokens))
                    });
                    refunds.push((call, charge, orders.collect::<Vec<_>>()));
                }
                whole = whole.and_then(|whole: Outcomes| {
                    Ok(whole.iter().chain(&*outcomes?).copied().collect())
                });
            }
            merged.push(whole);
        }
        let refunds =
            refunds.iter().map(|(call, charge, orders)| call.with(Action::Each(orders), *charge));
        let refunds: Vec<_> = refunds.collect();
        self.apply_unless_down(&refunds, io).await;
        merged
    }
}
