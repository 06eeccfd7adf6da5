//! Stores. Each has one call: apply an action to these charges, all or nothing.

mod action;
pub mod database;
pub mod descriptor;
mod fallback;
pub mod lasting;
pub mod leases;
mod local;
mod location;
pub mod lock;
mod memory;
mod notice;
mod overrides;
pub mod program;
pub mod redis;
pub mod remote;
mod report;
pub mod shared;
mod table;
mod together;

use std::sync::Arc;

use crate::clock::Clock;
use crate::key::{Digest, Key};
use crate::metrics::Metrics;
use crate::rule::Rule;
pub use action::{Action, Charge, Order};
pub use fallback::OnError;
use local::Shards;
pub use local::{MIN_BYTES, Seed};
pub use location::Location;
pub use memory::{DEFAULT_BYTES as DEFAULT_MEMORY_BYTES, Memory};
use notice::Notices;
use remote::{Remote, answer_the_rest};
pub use report::{Outcomes, Report, all_fit};
use shared::Shared;
pub use table::Evicted;

/// Enough to spread the cost of the locks, while others wait only microseconds.
const KEYS_IN_A_BATCH: usize = 256;

#[derive(Debug)]
pub struct StoreError(pub String);

#[derive(Clone)]
pub enum Backend {
    Memory(Arc<Memory>),
    Shared(Arc<Shared>),
    Remote(Arc<Remote>),
}

#[derive(Clone)]
pub struct Store {
    pub backend: Backend,
    pub clock: Clock,
    pub on_error: OnError,
    /// How many tokens to take from a remote store at once.
    pub prefetch: u64,
    /// Whether the caller will free any slots that an override adds to its takes.
    pub frees_slots: bool,
    pub metrics: Option<Arc<Metrics>>,
}

/// One call to one store, among others that go out together.
pub type Request<'a> = (&'a Store, Action<'a>, &'a [Charge<'a>]);

/// A backend as it is now: a store on the heap may have moved to a file.
enum Current<'a> {
    Memory(&'a Memory),
    Shared(&'a Shared),
    Remote(&'a Arc<Remote>),
}

impl Backend {
    #[inline(always)]
    fn current(&self) -> Current<'_> {
        match self {
            Backend::Memory(memory) => match memory.moved_to() {
                None => Current::Memory(memory),
                Some(shared) => Current::Shared(shared),
            },
            Backend::Shared(shared) => Current::Shared(shared),
            Backend::Remote(remote) => Current::Remote(remote),
        }
    }

    /// The shared memory that it is, or that is its fallback.
    pub fn file(&self) -> Option<&Arc<Shared>> {
        match self {
            Backend::Memory(memory) => memory.moved_to(),
            Backend::Shared(shared) => Some(shared),
            Backend::Remote(remote) => remote.fallback.file(),
        }
    }

    /// What the keys of the limit called `name` are digested with.
    pub fn limit_digest(&self, name: &Key) -> Digest {
        match self {
            Backend::Memory(memory) => memory.secret.of(name),
            Backend::Shared(shared) => shared.secret.of(name),
            Backend::Remote(_) => Digest::PUBLIC.of(name),
        }
    }

    pub fn address(&self) -> usize {
        match self {
            Backend::Memory(memory) => Arc::as_ptr(memory).addr(),
            Backend::Shared(shared) => Arc::as_ptr(shared).addr(),
            Backend::Remote(remote) => Arc::as_ptr(remote).addr(),
        }
    }
}

impl Store {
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
                    Err(error) => self.fail_over(error, action, charges),
                }
            }
            Current::Remote(remote) => {
                Store::apply_together(remote, &[(self, action, charges)]).remove(0)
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
        if let Backend::Remote(remote) = &self.backend {
            let charges: Vec<_> = keys.iter().map(|&key| [Charge { rules, key, tokens }]).collect();
            let requests: Vec<Request> =
                charges.iter().map(|charge| (self, Action::Take, &charge[..])).collect();
            let known = charges.iter().map(|charge| self.try_apply(Action::Take, charge, &mut ()));
            let ask = |unknown: &[Request]| {
                let answers = Store::apply_together(remote, unknown).into_iter();
                answers.map(|answer| Ok(all_fit(&answer?))).collect()
            };
            return answer_the_rest(&requests, known.map(|known| known.map(Ok)).collect(), ask)
                .into_iter()
                .collect();
        }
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
