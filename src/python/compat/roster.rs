//! The keys of a private store. A store cannot list them, and two of the packages need that.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::ledger::Measure;
use crate::clock::Micros;
use crate::key::Digest;
use crate::rule::Kind;

/// Many small maps, so that pruning one is a short pause.
const PAGES: usize = 64;
/// Below this a page is not pruned, so a few thousand idle keys are remembered.
const MIN_PAGE: usize = 100;
/// Together, more keys than a store of the default size holds.
const MAX_PAGE: usize = 100_000;
const FRESH: usize = 4096;
/// A second, near enough, is this power of two of microseconds.
const SECOND_BITS: u32 = 20;

struct Entry {
    key: Digest,
    measure: Arc<Measure>,
    expires: Micros,
}

type Page = HashMap<u64, Entry, BuildHasherDefault<AlreadyHashed>>;

/// Its locks are held only while attached to Python and never over a call, so not across a fork.
pub struct Roster {
    pages: Box<[Mutex<Page>]>,
    /// Stamps of the keys that were noted in this second, so that a busy one takes no lock.
    fresh: Box<[AtomicU64; FRESH]>,
}

impl Default for Roster {
    fn default() -> Self {
        Roster {
            pages: (0..PAGES).map(|_| Mutex::default()).collect(),
            fresh: Box::new([const { AtomicU64::new(0) }; FRESH]),
        }
    }
}

impl Roster {
    #[inline(always)]
    pub fn note(&self, key: Digest, measure: &Arc<Measure>, now: Micros) {
        let stamp =
            key.0 ^ Arc::as_ptr(measure) as u64 ^ ((now >> SECOND_BITS) as u64).rotate_right(16);
        let slot = &self.fresh[key.1 as usize % FRESH];
        if slot.load(Relaxed) != stamp {
            let expires = now.saturating_add(measure.lifetime).saturating_add(1 << SECOND_BITS);
            self.add(Entry { key, measure: measure.clone(), expires }, now);
            slot.store(stamp, Relaxed);
        }
    }

    #[inline(never)]
    fn add(&self, entry: Entry, now: Micros) {
        let (page, line) = self.place(entry.key, entry.measure.rule.kind);
        let mut page = page.lock();
        if page.len() >= MIN_PAGE && page.len() == page.capacity() {
            prune(&mut page, now);
        }
        page.insert(line, entry);
    }

    pub fn bucket_of(&self, key: Digest) -> Option<Arc<Measure>> {
        let (page, line) = self.place(key, Kind::TokenBucket);
        page.lock().get(&line).map(|entry| entry.measure.clone())
    }

    /// Every key that may be in use.
    pub fn keys(&self) -> Vec<(Digest, Arc<Measure>)> {
        let copy = |entry: &Entry| (entry.key, entry.measure.clone());
        self.pages
            .iter()
            .flat_map(|page| page.lock().values().map(copy).collect::<Vec<_>>())
            .collect()
    }

    pub fn clear(&self) {
        self.pages.iter().for_each(|page| *page.lock() = Page::default());
        self.fresh.iter().for_each(|stamp| stamp.store(0, Relaxed));
    }

    #[inline(always)]
    fn place(&self, key: Digest, kind: Kind) -> (&Mutex<Page>, u64) {
        (&self.pages[key.1 as usize % PAGES], key.0 ^ kind as u64)
    }
}

/// Leaves enough room that the next call is far off.
fn prune(page: &mut Page, now: Micros) {
    page.retain(|_, entry| entry.expires > now);
    // The store is dropping keys by now. Here, those nearest to their expiry go.
    if page.len() > MAX_PAGE {
        let mut expiries: Vec<Micros> = page.values().map(|entry| entry.expires).collect();
        let cut = *expiries.select_nth_unstable(MAX_PAGE / 8).1;
        page.retain(|_, entry| entry.expires > cut);
    }
    let wanted = (2 * page.len()).min(MAX_PAGE);
    page.shrink_to(wanted);
    page.reserve(wanted.saturating_sub(page.len()));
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
