//! Stores. Each has one call: apply an action to these charges, all or nothing.

mod local;
mod memory;
mod notice;
mod table;

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use crate::clock::Clock;
use crate::decision::Outcome;
use crate::key::{Digest, Key};
use crate::rule::Rule;
use local::Shards;
pub use local::{Busy, MIN_BYTES};
pub use memory::{DEFAULT_BYTES as DEFAULT_MEMORY_BYTES, Memory};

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

#[derive(Clone)]
pub struct Store {
    pub memory: Arc<Memory>,
    pub clock: Clock,
}

impl Store {
    /// What the keys of the limit called `name` are digested with.
    pub fn limit_digest(&self, name: &Key) -> Digest {
        self.memory.secret.of(name)
    }

    /// Whether every rule had room. Does nothing if that would mean waiting.
    #[inline(always)]
    pub fn try_apply(
        &self,
        action: Action,
        charges: &[Charge],
        report: &mut impl Report,
    ) -> Result<bool, Busy> {
        local::try_apply(&*self.memory, &self.clock, action, charges, report)
    }

    /// Carries on where `try_apply` found a shard busy, waiting as long as it must.
    #[cold]
    pub fn apply_when_free(
        &self,
        action: Action,
        charges: &[Charge],
        report: &mut impl Report,
    ) -> bool {
        let mut tries = 0;
        loop {
            match tries {
                0..8 => (0..2 << tries).for_each(|_| std::hint::spin_loop()),
                8..16 => std::thread::yield_now(),
                _ => std::thread::sleep(Duration::from_micros(50)),
            }
            tries = 16.min(tries + 1);
            if let Ok(fits) = self.try_apply(action, charges, report) {
                return fits;
            }
        }
    }

    /// Takes `tokens` for each key in turn, waiting where it must.
    pub fn take_each(&self, rules: &[Rule], keys: &[Digest], tokens: u64) -> Vec<bool> {
        let mut fits = Vec::with_capacity(keys.len());
        for keys in keys.chunks(KEYS_IN_ONE_STAY) {
            if let [rule] = rules
                && local::try_take_each(&*self.memory, &self.clock, rule, keys, tokens, &mut fits)
                    .is_ok()
            {
                continue;
            }
            for &key in keys {
                let charges = [Charge { rules, key, tokens }];
                let tried = self.try_apply(Action::Take, &charges, &mut ());
                fits.push(
                    tried.unwrap_or_else(|_| self.apply_when_free(Action::Take, &charges, &mut ())),
                );
            }
        }
        fits
    }

    #[inline(always)]
    pub fn has_notice(&self) -> bool {
        self.memory.losses().has_notice()
    }

    pub fn take_notice(&self) -> Option<String> {
        self.memory.losses().take_notice()
    }
}
