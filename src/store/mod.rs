//! Stores. Each has one call: apply an action to these charges, all or nothing.

mod local;
mod location;
mod memory;
mod notice;
pub mod shared;
mod table;

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use crate::clock::{Clock, SECOND};
use crate::decision::Outcome;
use crate::key::{Digest, Key};
use crate::rule::Rule;
use local::Shards;
pub use local::{Busy, MIN_BYTES};
pub use location::Location;
pub use memory::{DEFAULT_BYTES as DEFAULT_MEMORY_BYTES, Memory};
use notice::Notices;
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
    /// Undoes the `Take` that had these outcomes.
    Refund(&'a [Outcome]),
    Reset,
}

/// Receives an outcome for each rule of each charge, in order. `()` asks for none, which is faster.
pub trait Report: Default + Send {
    const DETAILS: bool;
    fn push(&mut self, outcome: Outcome);
    fn clear(&mut self);
}

pub type Outcomes = SmallVec<[Outcome; 2]>;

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

/// What to do while a store fails.
#[derive(Clone, Copy, Default)]
pub enum OnError {
    #[default]
    Local,
    Allow,
    Deny,
    Raise,
}

#[derive(Clone)]
pub enum Backend {
    Memory(Arc<Memory>),
    Shared(Arc<Shared>),
}

#[derive(Clone)]
pub struct Store {
    pub backend: Backend,
    pub clock: Clock,
    pub on_error: OnError,
}

impl Store {
    /// What the keys of the limit called `name` are digested with.
    pub fn limit_digest(&self, name: &Key) -> Digest {
        match &self.backend {
            Backend::Memory(memory) => memory.secret.of(name),
            Backend::Shared(shared) => shared.secret.of(name),
        }
    }

    /// Whether every rule had room. Does nothing if that would mean waiting.
    #[inline(always)]
    pub fn try_apply(
        &self,
        action: Action,
        charges: &[Charge],
        report: &mut impl Report,
    ) -> Result<bool, Busy> {
        match &self.backend {
            Backend::Memory(memory) => {
                local::try_apply(&**memory, &self.clock, action, charges, report)
            }
            Backend::Shared(shared) => self.try_apply_shared(shared, action, charges, report),
        }
    }

    #[inline(never)]
    fn try_apply_shared(
        &self,
        shared: &Shared,
        action: Action,
        charges: &[Charge],
        report: &mut impl Report,
    ) -> Result<bool, Busy> {
        if let Action::Refund([Outcome { stood_in: true, .. }, ..]) = action {
            return local::try_apply(&shared.stand_in, &self.clock, action, charges, report);
        }
        let fits = local::try_apply(shared, &self.clock, action, charges, report);
        shared.check_for_recovery();
        fits
    }

    /// The same, waiting as long as it must. If the store fails, `on_error` decides.
    #[cold]
    pub fn apply(
        &self,
        action: Action,
        charges: &[Charge],
        report: &mut impl Report,
    ) -> Result<bool, StoreError> {
        let (mut tries, mut vigil) = (0, Vigil::default());
        loop {
            match (self.try_apply(action, charges, report), &self.backend) {
                (Ok(fits), _) => return Ok(fits),
                (Err(_), Backend::Memory(_)) => {}
                (Err(busy), Backend::Shared(shared)) => {
                    if let Err(error) = shared.watch(busy, &mut vigil) {
                        return self.stand_in(&shared.stand_in, error, action, charges, report);
                    }
                }
            }
            back_off(&mut tries);
        }
    }

    /// Decides as `on_error` says.
    fn stand_in(
        &self,
        memory: &Memory,
        error: StoreError,
        action: Action,
        charges: &[Charge],
        report: &mut impl Report,
    ) -> Result<bool, StoreError> {
        let rules = charges.iter().flat_map(|charge| charge.rules);
        let mut outcomes = Outcomes::new();
        match (self.on_error, action) {
            // The charge is out of reach, and expires by itself.
            (_, Action::Refund(_)) => {}
            (OnError::Raise, _) => return Err(error),
            (OnError::Allow, _) => {
                outcomes.extend(rules.map(|rule| Outcome {
                    fits: true,
                    remaining: rule.limit,
                    ..Outcome::default()
                }));
            }
            (OnError::Deny, _) => {
                outcomes.extend(rules.map(|_| Outcome {
                    retry_after: SECOND,
                    reset_after: SECOND,
                    ..Outcome::default()
                }));
            }
            (OnError::Local, _) => {
                let mut tries = 0;
                while local::try_apply(memory, &self.clock, action, charges, &mut outcomes).is_err()
                {
                    back_off(&mut tries);
                }
            }
        }
        outcomes.iter().for_each(|outcome| report.push(Outcome { stood_in: true, ..*outcome }));
        Ok(outcomes.iter().all(|outcome| outcome.fits))
    }

    /// Takes `tokens` for each key in turn, waiting where it must.
    pub fn take_each(
        &self,
        rules: &[Rule],
        keys: &[Digest],
        tokens: u64,
    ) -> Result<Vec<bool>, StoreError> {
        let mut fits = Vec::with_capacity(keys.len());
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
        }
    }
}

/// Waits a little longer each time. It never parks, since that is not safe across a fork.
fn back_off(tries: &mut u32) {
    match *tries {
        0..8 => (0..2 << *tries).for_each(|_| std::hint::spin_loop()),
        8..16 => std::thread::yield_now(),
        _ => std::thread::sleep(Duration::from_micros(50)),
    }
    *tries = 16.min(*tries + 1);
}
