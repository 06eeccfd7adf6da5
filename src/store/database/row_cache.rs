//! The row that each key last had. It is only ever a guess, which the server then checks.

use std::collections::HashMap;

use super::driver::{Row, version_of};
use super::fairness::Pressure;
use crate::clock::{self, Micros};
use crate::key::Digest;

const BYTES_IN_A_GENERATION: usize = 8 << 20;
/// What an entry takes besides its value.
const OVERHEAD: usize = 200;

#[derive(Default)]
pub struct CachedRow {
    pub row: Option<Row>,
    /// The uptime at which this version was first seen.
    pub first_seen: Micros,
    /// The uptime by which this version has expired for certain, if that is known.
    pub expired_by: Option<Micros>,
    pub pressure: Pressure,
}

impl CachedRow {
    pub fn see(&mut self, row: Option<Row>) {
        if version_of(&row) != version_of(&self.row) {
            (self.first_seen, self.expired_by) = (clock::uptime(), None);
        }
        self.row = row;
    }

    fn bytes(&self) -> usize {
        OVERHEAD + self.row.as_ref().map_or(0, |row| row.value.len() + row.version.len())
    }
}

/// When the newer generation is full, the keys that were not used during it are forgotten.
#[derive(Default)]
pub struct RowCache {
    newer: HashMap<Digest, CachedRow>,
    older: HashMap<Digest, CachedRow>,
    newer_bytes: usize,
}

impl RowCache {
    pub fn take(&mut self, key: Digest) -> CachedRow {
        let newer = self.newer.remove(&key).inspect(|taken| self.newer_bytes -= taken.bytes());
        newer.or_else(|| self.older.remove(&key)).unwrap_or_default()
    }

    /// Returns what was forgotten, to be dropped with no lock held.
    pub fn keep(&mut self, key: Digest, cached: CachedRow) -> Option<HashMap<Digest, CachedRow>> {
        cached.row.as_ref()?;
        self.newer_bytes += cached.bytes();
        self.newer.insert(key, cached);
        (self.newer_bytes >= BYTES_IN_A_GENERATION).then(|| {
            self.newer_bytes = 0;
            std::mem::replace(&mut self.older, std::mem::take(&mut self.newer))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_keys_is_bounded_and_a_busy_key_outlasts_it() {
        let row = Some(Row { value: vec![0; 1000], version: Vec::new() });
        let cached = || CachedRow { row: row.clone(), ..CachedRow::default() };
        let (mut row_cache, busy) = (RowCache::default(), Digest::new(1, 0));
        row_cache.keep(busy, cached());
        for nth in 0..50_000 {
            row_cache.keep(Digest::new(0, nth), cached());
            let known = row_cache.take(busy);
            assert!(known.row.is_some());
            row_cache.keep(busy, known);
        }
        assert!((row_cache.newer.len() + row_cache.older.len()) * 1000 < 2 * BYTES_IN_A_GENERATION);
    }
}
