//! One key's records, for a caller that keeps notes of its own beside the rules' states.

use super::decide::Decider;
use super::{Shards, shard_of, wait_for};
use crate::algorithm::Op;
use crate::clock::{self, Clock, Micros};
use crate::decision::Outcome;
use crate::key::Digest;
use crate::rule::Rule;
use crate::store::overrides;
use crate::store::table::{Access, Id, Table, Usage};

/// Holds the lock of the key's shard.
pub struct KeyRecords<'a, S: Shards> {
    shards: &'a S,
    table: Table<S::Locked<'a>>,
    decider: Decider<'a, S>,
    key: Digest,
    access: Access,
}

impl<'a, S: Shards> KeyRecords<'a, S> {
    /// `None` if the shard's holder has stopped.
    pub fn lock(shards: &'a S, clock: &'a Clock, key: Digest) -> Option<Self> {
        clock::recent::refresh();
        let mut table = wait_for(shards, || shards.try_lock(shard_of(shards, key))).ok()?;
        let decider = Decider::new(shards, clock);
        decider.sweep_if_due(&mut table);
        let access = table.access(key);
        Some(KeyRecords { shards, table, decider, key, access })
    }

    pub fn now(&self) -> Micros {
        self.decider.now
    }

    pub fn time_for(&mut self, rule: &Rule) -> Micros {
        self.decider.time_for(rule)
    }

    pub fn step(&mut self, rule: &Rule, order: (Op, u64)) -> Outcome {
        self.decider.step(&mut self.table, rule, self.key, self.access, order)
    }

    /// Empty if there is no such record.
    pub fn read(&mut self, id: Id) -> &[u64] {
        self.table.state_of(id).unwrap_or_default()
    }

    /// Keeps at least three words for `keep_for`. Those with a higher `share` are evicted later.
    pub fn write(&mut self, id: Id, words: &[u64], keep_for: Micros, share: u16) {
        let usage = Usage::new(self.now().saturating_add(keep_for), share);
        let evicted = self.table.overwrite(id, words, (usage, self.access), self.decider.now);
        evicted.into_iter().for_each(|evicted| self.shards.count_evicted(evicted));
    }

    pub fn remove(&mut self, id: Id) {
        self.table.remove(id);
    }

    /// Forgets the key's usage and its notes. Its override stays.
    pub fn forget(&mut self) {
        self.table.forget(self.key);
    }

    /// Empty if the key has none.
    pub fn override_text(&mut self) -> String {
        self.table
            .override_of(self.key)
            .map(|it| overrides::text_of(it).to_string())
            .unwrap_or_default()
    }

    /// Empty text ends the override. With no room for it, the key has none.
    pub fn set_override(&mut self, text: &str) {
        if self.override_text() != text {
            self.table.remove(Id::of_override(self.key));
            _ = overrides::store(self.shards, &mut self.table, self.key, text, self.decider.now);
        }
    }
}

/// The words of each record that starts with `first_word`.
pub fn find_notes(shards: &impl Shards, first_word: u64) -> Vec<Vec<u64>> {
    let mut notes = Vec::new();
    for shard in 0..shards.count() {
        if let Ok(mut table) = wait_for(shards, || shards.try_lock(shard)) {
            table.for_each_state(|state| {
                notes.extend((state[0] == first_word).then(|| state.to_vec()))
            });
        }
    }
    notes
}
