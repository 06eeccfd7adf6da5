//! Stores. Each has one call: apply an action to these charges, all or nothing.

mod failover;
pub mod leases;
mod local;
mod location;
mod lock;
mod memory;
mod notice;
pub mod redis;
pub mod remote;
pub mod shared;
mod table;

use std::sync::Arc;

use smallvec::SmallVec;

use crate::algorithm::Op;
use crate::clock::Clock;
use crate::decision::Outcome;
use crate::key::{Digest, Key};
use crate::rule::{Kind, Rule};
pub use failover::OnError;
pub use local::MIN_BYTES;
use local::Shards;
pub use location::Location;
use lock::persist;
pub use memory::{DEFAULT_BYTES as DEFAULT_MEMORY_BYTES, Memory};
use notice::Notices;
use remote::{Call, Failure, Remote};
use shared::{Shared, Vigil};

/// Enough to spread the cost of the locks, while others wait only microseconds.
const KEYS_IN_ONE_STAY: usize = 256;

/// Tokens for one key of one limit. No two charges of a call may have the same key.
#[derive(Clone, Copy)]
pub struct Charge<'a> {
    pub rules: &'a [Rule],
    pub key: Digest,
    pub tokens: u64,
}

#[derive(Clone, Copy)]
pub enum Action<'a> {
    Take,
    Peek,
    /// A take that may be given back, with any concurrency slots in this holder's name.
    Hold(u64),
    /// An order for each rule of each charge, none of which can be refused.
    Each(&'a [Order]),
    Reset,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Order {
    pub op: Op,
    pub tokens: u64,
    /// It concerns tokens that a stand-in granted, and so goes there.
    pub stood_in: bool,
}

impl Order {
    pub fn refund(taken: &Outcome, tokens: u64) -> Order {
        Order { op: Op::Refund(taken.receipt), tokens, stood_in: taken.stood_in }
    }
}

/// Receives an outcome for each rule of each charge, in order. `()` asks for none, which is faster.
pub trait Report: Default + Send {
    const DETAILS: bool;
    fn push(&mut self, outcome: Outcome);
    fn clear(&mut self);

    /// Reports all of `outcomes`, and returns whether they all fit.
    fn fill(&mut self, outcomes: &Outcomes) -> bool {
        outcomes.iter().for_each(|outcome| self.push(*outcome));
        all_fit(outcomes)
    }
}

pub type Outcomes = SmallVec<[Outcome; 2]>;

pub fn all_fit(outcomes: &Outcomes) -> bool {
    outcomes.iter().all(|outcome| outcome.fits)
}

impl Report for () {
    const DETAILS: bool = false;
    fn push(&mut self, _: Outcome) {}
    fn clear(&mut self) {}
}

impl Report for Outcomes {
    const DETAILS: bool = true;

    fn push(&mut self, outcome: Outcome) {
        SmallVec::push(self, outcome);
    }

    fn clear(&mut self) {
        SmallVec::clear(self);
    }
}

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
}

/// One call to one store, among others that go out together.
pub type Request<'a> = (&'a Store, Action<'a>, &'a [Charge<'a>]);

impl Action<'_> {
    /// What this means for the `nth` rule of a call, whose charge is for `tokens`.
    fn op(self, nth: usize, rule: &Rule, tokens: u64) -> (Op, u64) {
        match self {
            Action::Each(orders) => (orders[nth].op, orders[nth].tokens),
            Action::Hold(holder) if rule.kind == Kind::Concurrent => {
                (Op::Hold(holder), rule.cost(tokens))
            }
            Action::Take | Action::Hold(_) => (Op::Take, tokens),
            Action::Peek | Action::Reset => (Op::Peek, rule.cost(tokens)),
        }
    }

    fn takes(self) -> bool {
        matches!(self, Action::Take | Action::Hold(_))
    }

    fn is_for_the_stand_in(self) -> bool {
        matches!(self, Action::Each([Order { stood_in: true, .. }, ..]))
    }
}

impl Backend {
    fn address(&self) -> usize {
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

    /// What the keys of the limit called `name` are digested with.
    pub fn limit_digest(&self, name: &Key) -> Digest {
        match &self.backend {
            Backend::Memory(memory) => memory.secret.of(name),
            Backend::Shared(shared) => shared.secret.of(name),
            Backend::Remote(_) => Digest::PUBLIC.of(name),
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
        match &self.backend {
            Backend::Memory(memory) => {
                local::try_apply(&**memory, &self.clock, action, charges, report).ok()
            }
            _ => self.try_apply_elsewhere(action, charges, report),
        }
    }

    #[inline(never)]
    fn try_apply_elsewhere<R: Report>(
        &self,
        action: Action,
        charges: &[Charge],
        report: &mut R,
    ) -> Option<bool> {
        match &self.backend {
            Backend::Shared(shared) if !action.is_for_the_stand_in() => {
                let fits = local::try_apply(&**shared, &self.clock, action, charges, report);
                shared.check_for_recovery();
                fits.ok()
            }
            Backend::Remote(remote) => {
                Some(report.fill(&remote.recall(&self.call(action, charges), R::DETAILS)?))
            }
            _ => None,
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
        let outcomes = match &self.backend {
            _ if action.is_for_the_stand_in() => self.stand_in(action, charges),
            Backend::Memory(_) => return Ok(persist(|| self.try_apply(action, charges, report))),
            Backend::Shared(shared) => {
                let mut vigil = Vigil::default();
                let waited = persist(|| {
                    match local::try_apply(&**shared, &self.clock, action, charges, report) {
                        Ok(fits) => Some(Ok(fits)),
                        Err(busy) => shared.watch(busy, &mut vigil).err().map(Err),
                    }
                });
                match waited {
                    Ok(fits) => return Ok(fits),
                    Err(error) => self.fail_over(error, action, charges),
                }
            }
            Backend::Remote(remote) => {
                Store::apply_together(remote, &[(self, action, charges)]).remove(0)
            }
        };
        Ok(report.fill(&outcomes?))
    }

    /// Applies each request, all of whose stores are on `remote`, in one round trip.
    pub fn apply_together(
        remote: &Arc<Remote>,
        requests: &[Request],
    ) -> Vec<Result<Outcomes, StoreError>> {
        let sent = requests.iter().filter(|(_, action, _)| !action.is_for_the_stand_in());
        let calls: Vec<Call> =
            sent.map(|(store, action, charges)| store.call(*action, charges)).collect();
        let mut answers = remote.apply(&calls).into_iter();
        let result = |&(store, action, charges): &Request| {
            if action.is_for_the_stand_in() {
                return Some(store.stand_in(action, charges));
            }
            Some(answers.next()?.or_else(|failure| match failure {
                Failure::Outage(why) => store.fail_over(StoreError(why), action, charges),
                Failure::Misconfigured(why) => Err(StoreError(why)),
            }))
        };
        requests.iter().map_while(result).collect()
    }

    fn call<'a>(&self, action: Action<'a>, charges: &[Charge<'a>]) -> Call<'a> {
        let given_time = matches!(self.clock, Clock::Given(_)).then(|| self.clock.wall());
        Call { action, charges: SmallVec::from_slice(charges), given_time, prefetch: self.prefetch }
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
            let known: Vec<_> = charges
                .iter()
                .map(|charge| self.try_apply(Action::Take, charge, &mut ()))
                .collect();
            let unknown = charges.iter().zip(&known).filter(|(_, known)| known.is_none());
            let requests: Vec<Request> =
                unknown.map(|(charge, _)| (self, Action::Take, &charge[..])).collect();
            let mut answers = Store::apply_together(remote, &requests)
                .into_iter()
                .map(|answer| Ok(all_fit(&answer?)));
            return known
                .into_iter()
                .map_while(|known| known.map(Ok).or_else(|| answers.next()))
                .collect();
        }
        for keys in keys.chunks(KEYS_IN_ONE_STAY) {
            let in_one_stay = match (&self.backend, rules) {
                (Backend::Memory(memory), [rule]) => {
                    local::try_take_each(&**memory, &self.clock, rule, keys, tokens, &mut fits)
                        .is_ok()
                }
                (Backend::Shared(shared), [rule]) => {
                    local::try_take_each(&**shared, &self.clock, rule, keys, tokens, &mut fits)
                        .is_ok()
                }
                _ => false,
            };
            for &key in keys.iter().filter(|_| !in_one_stay) {
                fits.push(self.apply(Action::Take, &[Charge { rules, key, tokens }], &mut ())?);
            }
        }
        Ok(fits)
    }

    #[inline(always)]
    pub fn notices(&self) -> &Notices {
        match &self.backend {
            Backend::Memory(memory) => memory.notices(),
            Backend::Shared(shared) => shared.notices(),
            Backend::Remote(remote) => &remote.notices,
        }
    }
}
