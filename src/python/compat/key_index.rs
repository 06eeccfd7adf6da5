//! An index of a private store's keys. A store cannot list its keys, but limits needs them for
//! pickles and resets, and token-bucket needs each key's rule.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::clocked_store::RuleSpec;
use crate::clock::Micros;
use crate::key::Digest;
use crate::rule::Kind;

/// The index is split into many small maps, so that pruning one is a short pause.
const SHARDS: usize = 64;
/// A smaller shard is not pruned, so a few thousand idle keys are remembered.
const MIN_SHARD_LEN: usize = 100;
/// Full shards hold more keys in all than a store of the default size does.
const MAX_SHARD_LEN: usize = 100_000;
const RECENT: usize = 4096;
/// 2^20 microseconds are about a second.
const SECOND_BITS: u32 = 20;

struct IndexedKey {
    key: Digest,
    spec: Arc<RuleSpec>,
    expires: Micros,
}

type Shard = HashMap<u64, IndexedKey, BuildHasherDefault<AlreadyHashed>>;

/// A thread holds a shard's lock only while it is attached to Python, and never during a call into
/// Python. So no lock is held across a fork.
pub struct KeyIndex {
    shards: Box<[Mutex<Shard>]>,
    /// Stamps of the keys that were recorded in this second, which let a busy key skip the lock.
    recent: Box<[AtomicU64; RECENT]>,
}

impl Default for KeyIndex {
    fn default() -> Self {
        KeyIndex {
            shards: (0..SHARDS).map(|_| Mutex::default()).collect(),
            recent: Box::new([const { AtomicU64::new(0) }; RECENT]),
        }
    }
}

impl KeyIndex {
    #[inline(always)]
    pub fn record(&self, key: Digest, spec: &Arc<RuleSpec>, now: Micros) {
        let stamp =
            key.0 ^ Arc::as_ptr(spec) as u64 ^ ((now >> SECOND_BITS) as u64).rotate_right(16);
        let cell = &self.recent[key.1 as usize % RECENT];
        if cell.load(Relaxed) != stamp {
            let expires = now.saturating_add(spec.lifetime).saturating_add(1 << SECOND_BITS);
            self.add(IndexedKey { key, spec: spec.clone(), expires }, now);
            cell.store(stamp, Relaxed);
        }
    }

    #[inline(never)]
    fn add(&self, entry: IndexedKey, now: Micros) {
        let (shard, hash) = self.locate(entry.key, entry.spec.rule.kind);
        let mut shard = shard.lock();
        if shard.len() >= MIN_SHARD_LEN && shard.len() == shard.capacity() {
            prune(&mut shard, now);
        }
        shard.insert(hash, entry);
    }

    pub fn bucket_of(&self, key: Digest) -> Option<Arc<RuleSpec>> {
        let (shard, hash) = self.locate(key, Kind::TokenBucket);
        shard.lock().get(&hash).map(|entry| entry.spec.clone())
    }

    /// Every key that may be in use.
    pub fn keys(&self) -> Vec<(Digest, Arc<RuleSpec>)> {
        let copy = |entry: &IndexedKey| (entry.key, entry.spec.clone());
        self.shards
            .iter()
            .flat_map(|shard| shard.lock().values().map(copy).collect::<Vec<_>>())
            .collect()
    }

    pub fn clear(&self) {
        self.shards.iter().for_each(|shard| *shard.lock() = Shard::default());
        self.recent.iter().for_each(|stamp| stamp.store(0, Relaxed));
    }

    #[inline(always)]
    fn locate(&self, key: Digest, kind: Kind) -> (&Mutex<Shard>, u64) {
        (&self.shards[key.1 as usize % SHARDS], key.0 ^ kind as u64)
    }
}

/// Drops the expired keys, and leaves enough room that the next pruning is far off.
fn prune(shard: &mut Shard, now: Micros) {
    shard.retain(|_, entry| entry.expires > now);
    // With this many keys the store is evicting too. The index drops those that expire soonest.
    if shard.len() > MAX_SHARD_LEN {
        let mut expiries: Vec<Micros> = shard.values().map(|entry| entry.expires).collect();
        let cut = *expiries.select_nth_unstable(MAX_SHARD_LEN / 8).1;
        shard.retain(|_, entry| entry.expires > cut);
    }
    let wanted = (2 * shard.len()).min(MAX_SHARD_LEN);
    shard.shrink_to(wanted);
    shard.reserve(wanted.saturating_sub(shard.len()));
}

#[derive(Default)]
struct AlreadyHashed(u64);

impl Hasher for AlreadyHashed {
    fn write(&mut self, bytes: &[u8]) {
        self.0 = bytes.first_chunk().map_or(0, |word| u64::from_ne_bytes(*word));
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
