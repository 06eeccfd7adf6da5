//! Copying records from one table to another.

use super::record::{self, Record};
use super::{Evicted, HAS_OVERRIDES, Id, Region, Table, prefetch};
use crate::clock::Micros;
use crate::key::Digest;

/// Records that are outside any table, end to end.
#[derive(Default)]
pub struct Records(Vec<u64>);

impl Records {
    /// Returns the record's length in words.
    pub fn push(&mut self, record: Record) -> usize {
        self.0.extend_from_slice(record.0);
        record.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    fn iter(&mut self) -> impl Iterator<Item = (Id, Record<'_>)> {
        let mut rest = &mut self.0[..];
        std::iter::from_fn(move || {
            let head = *rest.first_chunk()?;
            let words = rest.split_off_mut(..head[0] as usize & record::MAX_WORDS)?;
            Some((Id::of_record(head), Record(words)))
        })
    }
}

impl<R: Region> Table<R> {
    /// Starts to load its header and its first records into the cache.
    pub fn prefetch_start(&mut self) {
        (0..48).step_by(8).for_each(|word| prefetch(self.0.words(), word));
    }

    /// Calls `each` with every record that has yet to expire, and with enough of its key's digest
    /// to choose a shard by.
    pub fn for_each_live(&mut self, now: Micros, mut each: impl FnMut(Digest, Record)) {
        self.for_each(|_, record| {
            if record.usage().expires() > now {
                each(Digest::new(record.0[1], 0), record);
            }
        });
    }

    /// Stores each record, in place of any older one for its id.
    pub fn put_all(&mut self, records: &mut Records, now: Micros) -> Evicted {
        // Looking them all up first lets the processor wait for many cache misses at once.
        records.iter().for_each(|(id, _)| _ = self.prefetch(id));
        let mut all = Evicted::default();
        for (id, record) in records.iter() {
            let marks = (record.usage(), self.access_by(record.access().limit()));
            let evicted = self.put(id, &record.0[record::HEAD..], marks, now).unwrap_or_default();
            all.coarsened += evicted.coarsened;
            all.dropped += evicted.dropped;
            if let Some(flag) = self.0.words().get_mut(HAS_OVERRIDES) {
                *flag |= u64::from(record.is_override());
            }
        }
        all
    }
}
