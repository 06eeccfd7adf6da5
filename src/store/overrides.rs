//! Keys that have a rate of their own. A store keeps its text, and each process parses that.
//!
//! A store turns a call back, with nothing changed, if a key has an override that the call did not
//! go by. The caller then reads the text, or is sent it, and calls again.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use smallvec::SmallVec;

use super::local::{self, Blocked, Busy, Shards};
use super::lock::Striped;
use super::remote::Call;
use super::table::{Id, Region, Table};
use super::{Action, Charge, Report, Store, StoreError, leases};
use crate::clock::{Clock, Micros};
use crate::key::Digest;
use crate::rate;
use crate::rule::{Kind, Rule};

const MAX_PARSED: usize = 4096;
const MAX_KNOWN: usize = 100_000;

/// The rules that stood in place of the limit's own, by key.
pub type Overrides = Vec<(Digest, Arc<[Rule]>)>;

/// What this process last heard of a remote store's overrides.
#[derive(Default)]
pub struct Known {
    any: AtomicBool,
    texts: Striped<HashMap<Digest, Arc<str>>>,
}

impl Known {
    fn text(&self, key: Digest) -> Option<Arc<str>> {
        self.any.load(Relaxed).then(|| self.texts.with(|texts| texts.get(&key).cloned()))?
    }

    /// Empty text means no override.
    pub fn learn(&self, key: Digest, text: &str) {
        self.any.fetch_or(!text.is_empty(), Relaxed);
        self.texts.with(|texts| {
            if texts.len() >= MAX_KNOWN {
                texts.clear();
            }
            match text {
                "" => texts.remove(&key),
                text => texts.insert(key, text.into()),
            }
        });
    }
}

fn parsed(text: Arc<str>, algorithm: Kind) -> Result<Arc<[Rule]>, StoreError> {
    type Parsed = HashMap<(Arc<str>, u8), Arc<[Rule]>>;
    static PARSED: LazyLock<Striped<Parsed>> = LazyLock::new(Striped::default);
    let id = (text, algorithm as u8);
    if let Some(rules) = PARSED.with(|parsed| parsed.get(&id).cloned()) {
        return Ok(rules);
    }
    let mut rules = rate::parse(&id.0, algorithm)
        .map_err(|why| StoreError(format!("this key's override has an {why}")))?;
    rules.iter_mut().for_each(|rule| rule.overriding = Some(id.0.clone()));
    let rules: Arc<[Rule]> = rules.into();
    PARSED.with(|parsed| {
        if parsed.len() >= MAX_PARSED {
            parsed.clear();
        }
        parsed.insert(id, rules.clone());
    });
    Ok(rules)
}

/// A call as its keys' overrides make it.
pub struct Overridden<'a> {
    pub action: Action<'a>,
    pub overrides: Overrides,
}

impl Overridden<'_> {
    pub fn charges<'a>(&'a self, written: &[Charge<'a>]) -> SmallVec<Charge<'a>, 2> {
        let own = |key| self.overrides.iter().find(|(other, _)| *other == key);
        let overridden = |charge: &Charge<'a>| Charge {
            rules: own(charge.key).map_or(charge.rules, |(_, rules)| rules),
            ..*charge
        };
        written.iter().map(overridden).collect()
    }
}

impl Store {
    /// `texts` has the override of each charge, if it has one.
    fn overridden<'a>(
        &self,
        mut action: Action<'a>,
        charges: &[Charge],
        texts: impl IntoIterator<Item = Option<Arc<str>>>,
    ) -> Result<Overridden<'a>, StoreError> {
        let mut overrides = Overrides::new();
        for (charge, text) in charges.iter().zip(texts).filter(|_| action.heeds_overrides()) {
            if let Some(text) = text {
                overrides.push((charge.key, parsed(text, charge.rules[0].algorithm)?));
            }
        }
        if matches!(action, Action::Take) && overrides.iter().any(|(_, own)| rate::has_slots(own)) {
            if !self.frees_slots {
                return Err(StoreError(
                    "this key's override has a concurrency rule, which needs `reserve`".into(),
                ));
            }
            action = Action::Hold(leases::holder());
        }
        Ok(Overridden { action, overrides })
    }

    pub(super) fn overridden_remotely<'a>(
        &self,
        known: &Known,
        action: Action<'a>,
        charges: &[Charge],
    ) -> Result<Overridden<'a>, StoreError> {
        self.overridden(action, charges, charges.iter().map(|charge| known.text(charge.key)))
    }

    /// What a remote store is sent.
    pub(super) fn call<'a>(&self, call: &'a Overridden, charges: &[Charge<'a>]) -> Call<'a> {
        let (action, charges) = (call.action, call.charges(charges));
        Call { action, charges, given_time: self.clock.given(), prefetch: self.prefetch }
    }

    /// `local::try_apply`, by the overrides of any keys that have them.
    pub(super) fn try_apply_locally(
        &self,
        shards: &impl Shards,
        action: Action,
        charges: &[Charge],
        report: &mut impl Report,
    ) -> Result<Result<bool, StoreError>, Busy> {
        if let Action::Override(text) = action {
            return try_override(shards, &self.clock, charges[0].key, text);
        }
        // It goes round again if the call finds an override that the reading did not.
        loop {
            let heeded = charges.iter().filter(|_| action.heeds_overrides());
            let texts = heeded.map(|charge| try_read_override(shards, charge.key));
            let texts = texts.collect::<Result<SmallVec<_, 2>, _>>()?;
            let call = match self.overridden(action, charges, texts) {
                Ok(call) => call,
                Err(error) => return Ok(Err(error)),
            };
            let applied =
                local::try_apply(shards, &self.clock, call.action, &call.charges(charges), report);
            match applied {
                Ok(fits) => {
                    report.note_overrides(call.overrides);
                    return Ok(Ok(fits));
                }
                Err(Blocked::Busy(busy)) => return Err(busy),
                Err(Blocked::ByAnOverride) => {}
            }
        }
    }
}

/// An override's state is its text, padded with zeros.
pub(super) fn text_of(state: &[u64]) -> Arc<str> {
    String::from_utf8_lossy(bytemuck::cast_slice(state)).trim_end_matches('\0').into()
}

fn try_read_override(shards: &impl Shards, key: Digest) -> Result<Option<Arc<str>>, Busy> {
    Ok(shards.try_lock(local::shard_of(shards, key))?.override_of(key).map(text_of))
}

fn try_override<S: Shards>(
    shards: &S,
    clock: &Clock,
    key: Digest,
    text: &str,
) -> Result<Result<bool, StoreError>, Busy> {
    let (mut table, now) = local::try_open(shards, clock, local::shard_of(shards, key))?;
    Ok(store(shards, &mut table, key, text, now).map(|()| true))
}

/// Empty text ends the key's override.
pub(super) fn store(
    shards: &impl Shards,
    table: &mut Table<impl Region>,
    key: Digest,
    text: &str,
    now: Micros,
) -> Result<(), StoreError> {
    if text.is_empty() {
        table.remove(Id::of_override(key));
        return Ok(());
    }
    let mut state = vec![0; text.len().div_ceil(8).max(3)];
    bytemuck::cast_slice_mut(&mut state)[..text.len()].copy_from_slice(text.as_bytes());
    let stored = table.put_override(key, &state, now).map(|evicted| shards.count_evicted(evicted));
    let full = "the store has no room for another override; end some, or raise max_memory";
    stored.ok_or(StoreError(full.into()))
}
