//! The row that each key last had. It is only ever a guess, which the server then checks.

use std::collections::HashMap;

use super::driver::{Row, version_of};
use crate::clock::{self, Micros};
use crate::key::Digest;

const BYTES_IN_A_GENERATION: usize = 8 << 20;
/// What an entry takes besides its value.
const OVERHEAD: usize = 200;

#[derive(Default)]
pub struct Sighting {
    pub row: Option<Row>,
    /// The uptime at which this version was first seen.
    pub first_seen: Micros,
    /// See `Contender::press`.
    pub pressure: Micros,
}

impl Sighting {
    pub fn see(&mut self, row: Option<Row>) {
        if version_of(&row) != version_of(&self.row) {
            self.first_seen = clock::uptime();
        }
        self.row = row;
    }

    fn bytes(&self) -> usize {
        OVERHEAD + self.row.as_ref().map_or(0, |row| row.value.len() + row.version.len())
    }
}

/// When the newer generation is full, the keys that were not used during it are forgotten.
#[derive(Default)]
pub struct Sightings {
    newer: HashMap<Digest, Sighting>,
    older: HashMap<Digest, Sighting>,
    newer_bytes: usize,
}

impl Sightings {
    pub fn take(&mut self, key: Digest) -> Sighting {
        let newer = self.newer.remove(&key).inspect(|taken| self.newer_bytes -= taken.bytes());
        newer.or_else(|| self.older.remove(&key)).unwrap_or_default()
    }

    /// Returns what was forgotten, to be dropped with no lock held.
    pub fn keep(&mut self, key: Digest, sighting: Sighting) -> Option<HashMap<Digest, Sighting>> {
        sighting.row.as_ref()?;
        self.newer_bytes += sighting.bytes();
        self.newer.insert(key, sighting);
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
        let sighting = || Sighting { row: row.clone(), ..Sighting::default() };
        let (mut sightings, busy) = (Sightings::default(), Digest::new(1, 0));
        sightings.keep(busy, sighting());
        for nth in 0..50_000 {
            sightings.keep(Digest::new(0, nth), sighting());
            let known = sightings.take(busy);
            assert!(known.row.is_some());
            sightings.keep(busy, known);
        }
        assert!((sightings.newer.len() + sightings.older.len()) * 1000 < 2 * BYTES_IN_A_GENERATION);
    }
}
