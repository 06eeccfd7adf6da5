//! Stores. Each has one call: apply an action to these charges, all or nothing.
//!
//! A call passes through two layers on its way to the backend. `overrides` swaps in a key's own
//! rules, and `on_error` answers when the backend fails. [`Store::try_apply`] makes the call if
//! that needs no waiting, and [`Store::apply`] waits. [`apply_all`] makes many in one round trip.

mod action;
mod backend;
pub mod database;
pub mod descriptor;
pub mod io;
pub mod lasting;
pub mod leases;
mod local;
pub mod location;
pub mod lock;
mod memory;
mod notice;
mod on_error;
mod overrides;
pub mod program;
pub mod redis;
pub mod remote;
mod report;
mod request;
pub mod shared;
mod table;
pub mod url;

use std::sync::Arc;

use crate::clock::{Clock, Micros};
use crate::key::Digest;
use crate::rule::Rule;
pub use action::{Action, Backfill, Charge, Command, Order};
pub use backend::Backend;
use backend::Current;
use io::{Io, block_on};
use local::Shards;
pub use local::{MIN_BYTES, Seed};
pub use location::Location;
pub use memory::{DEFAULT_BYTES as DEFAULT_MEMORY_BYTES, Memory};
use notice::Notices;
pub use on_error::OnError;
use on_error::Reached;
use remote::{Remote, fill_gaps};
pub use report::{Outcomes, Report, all_fit};
pub use request::{Answer, Request, apply_all};
pub use table::Evicted;

/// Enough to spread the cost of the locks, while others wait only microseconds.
const KEYS_IN_A_BATCH: usize = 256;

#[derive(Debug)]
pub struct StoreError(pub String);

#[derive(Clone)]
pub struct Store {
    pub backend: Backend,
    pub clock: Clock,
    pub on_error: OnError,
    /// For a call whose charges do not all have that `on_error`.
    pub on_error_by_key: Vec<(Digest, OnError)>,
    /// How many tokens to take from a remote store at once.
    pub prefetch: u64,
    /// Whether the caller will free any slots that an override adds to its takes.
    pub frees_slots: bool,
    pub metrics: Option<Arc<dyn StoreMetrics>>,
}

pub trait StoreMetrics: Send + Sync {
    fn note_error(&self);
    fn note_latency(&self, took: Micros);
}

impl Store {
    pub fn new(backend: Backend, clock: Clock, on_error: OnError) -> Store {
        let (on_error_by_key, prefetch, frees_slots, metrics) = Default::default();
        Store { backend, clock, on_error, on_error_by_key, prefetch, frees_slots, metrics }
    }

    pub fn remote(&self) -> Option<&Arc<Remote>> {
        match &self.backend {
            Backend::Remote(remote) => Some(remote),
            _ => None,
        }
    }

    /// Whether every rule had room, or `None` if finding out would mean waiting.
    #[inline(always)]
    pub fn try_apply(
        &self,
        action: Action,
        charges: &[Charge],
        report: &mut impl Report,
    ) -> Option<bool> {
        let usual = match self.backend.current() {
            _ if !action.heeds_overrides() => None,
            Current::Memory(memory) => {
                local::try_apply(memory, &self.clock, action, charges, report).ok()
            }
            Current::Shared(shared) => {
                shared.check_for_recovery();
                local::try_apply(shared, &self.clock, action, charges, report).ok()
            }
            Current::Remote(_) => None,
        };
        usual.or_else(|| self.try_apply_in_general(action, charges, report))
    }

    /// The usual take, for a caller that has refreshed the recent time. `None`, with nothing spent,
    /// if the store is remote or busy, or the key has an override.
    #[inline(always)]
    pub fn try_take_locally(&self, charge: Charge) -> Option<bool> {
        match self.backend.current() {
            Current::Memory(memory) => local::try_take(memory, &self.clock, charge, &mut ()).ok(),
            Current::Shared(shared) => {
                shared.check_for_recovery();
                local::try_take(shared, &self.clock, charge, &mut ()).ok()
            }
            Current::Remote(_) => None,
        }
    }

    #[inline(never)]
    fn try_apply_in_general<R: Report>(
        &self,
        action: Action,
        charges: &[Charge],
        report: &mut R,
    ) -> Option<bool> {
        match self.backend.current() {
            _ if action.is_for_the_fallback() => None,
            Current::Memory(memory) => {
                self.try_apply_locally(memory, action, charges, report).ok()?.ok()
            }
            Current::Shared(shared) => {
                let fits = self.try_apply_locally(shared, action, charges, report);
                shared.check_for_recovery();
                fits.ok()?.ok()
            }
            Current::Remote(remote) => {
                let call = self.overridden_remotely(&remote.overrides, action, charges).ok()?;
                let fits = report.fill(remote.recall(&self.call(&call, charges), R::DETAILS)?);
                report.note_overrides(call.overrides);
                Some(fits)
            }
        }
    }

    /// The same, waiting as long as it must. If the store fails, `on_error` decides.
    #[cold]
    pub fn apply(
        &self,
        action: Action,
        charges: &[Charge],
        report: &mut impl Report,
    ) -> Result<bool, StoreError> {
        let outcomes = match self.backend.current() {
            _ if action.is_for_the_fallback() => self.apply_to_fallback(action, charges),
            Current::Memory(memory) => {
                let attempt = || self.try_apply_locally(memory, action, charges, report);
                // It fails only by moving to a file.
                let fits = local::wait_for(memory, attempt);
                return fits.unwrap_or_else(|_| self.apply(action, charges, report));
            }
            Current::Shared(shared) => {
                let attempt = || self.try_apply_locally(shared, action, charges, report);
                match local::wait_for(shared, attempt) {
                    Ok(fits) => return fits,
                    Err(error) => self.fail_over(error, Reached::No, action, charges),
                }
            }
            Current::Remote(_) => {
                let request = Request::new(self, action, charges);
                block_on(apply_all(&[request], &Io::blocking())).remove(0)
            }
        };
        Ok(report.fill(outcomes?))
    }

    /// Takes `tokens` for each key in turn, waiting where it must.
    pub fn take_each(
        &self,
        rules: &[Rule],
        keys: &[Digest],
        tokens: u64,
    ) -> Result<Vec<bool>, StoreError> {
        let mut fits = Vec::with_capacity(keys.len());
        for batch in keys.chunks(KEYS_IN_A_BATCH) {
            let done = match self.backend.current() {
                Current::Memory(memory) => {
                    local::take_each(memory, &self.clock, rules, batch, tokens, &mut fits)
                }
                Current::Shared(shared) => {
                    local::take_each(shared, &self.clock, rules, batch, tokens, &mut fits)
                }
                Current::Remote(_) => 0,
            };
            for &key in &batch[done..] {
                fits.push(self.apply(Action::Take, &[Charge { rules, key, tokens }], &mut ())?);
            }
        }
        Ok(fits)
    }

    /// The same, with one call of `apply_all` for all the keys whose answer is not known already.
    pub fn take_each_remotely<E: From<StoreError>>(
        &self,
        rules: &[Rule],
        keys: &[Digest],
        tokens: u64,
        apply_all: impl FnOnce(Vec<Request>) -> Result<Vec<Answer>, E>,
    ) -> Result<Vec<bool>, E> {
        let (store, rules) = (Arc::new(self.clone()), Arc::<[Rule]>::from(rules));
        let (mut known, mut requests) = (Vec::with_capacity(keys.len()), Vec::new());
        for &key in keys {
            let fits =
                self.try_apply(Action::Take, &[Charge { rules: &rules, key, tokens }], &mut ());
            if fits.is_none() {
                let charges = [(rules.clone(), key, tokens)].into();
                requests.push(Request { store: store.clone(), command: Command::Take, charges });
            }
            known.push(fits.map(Ok));
        }
        let answers = apply_all(requests)?;
        fill_gaps(known, answers.into_iter().map(|answer| Ok(all_fit(&answer?)))).collect()
    }

    /// On a local store, the records that it holds and all that it has evicted.
    pub fn stats(&self) -> Option<(u64, Evicted)> {
        match self.backend.current() {
            Current::Memory(memory) => Some(local::stats(memory, &self.clock)),
            Current::Shared(shared) => Some(local::stats(shared, &self.clock)),
            Current::Remote(_) => None,
        }
    }

    #[inline(always)]
    pub fn notices(&self) -> &Notices {
        match self.backend.current() {
            Current::Memory(memory) => memory.notices(),
            Current::Shared(shared) => shared.notices(),
            Current::Remote(remote) => &remote.notices,
        }
    }
}
