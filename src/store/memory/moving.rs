//! Moving stores from the heap to a file, while other threads go on calling them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Heap, MAX_VEC_WORDS, Memory};
use crate::clock;
use crate::store::local::{self, Shards};
use crate::store::lock::AllLocks;
use crate::store::shared::Shared;
use crate::store::table::{Records, Table};

/// Records are written out when this many words of them have gathered.
const MAX_GATHERED: usize = 1 << 15;
/// There may be very many small stores, and the processor can wait for this many at once.
const PREFETCHED: usize = 32;

/// Moves the stores' records to a file with the same boot time. Their callers wait meanwhile.
pub fn move_to(file: &Arc<Shared>, memories: &[Arc<Memory>]) {
    clock::recent::refresh();
    let mut by_shard: Vec<Records> = (0..file.count()).map(|_| Records::default()).collect();
    let (mut locks, mut gathered) = (AllLocks::take(), 0);
    for memories in memories.chunks(PREFETCHED) {
        memories.iter().for_each(|memory| memory.is_closed.store(true, Relaxed));
        let shards = || memories.iter().flat_map(|memory| shards_in_use(memory));
        shards().for_each(|(memory, nth)| Table(locks.get(&memory.shards, nth)).prefetch_start());
        for (memory, nth) in shards() {
            let heap = locks.get(&memory.shards, nth);
            Table(&mut *heap).for_each_live(memory.now(), |key, record| {
                gathered += by_shard[local::shard_of(&**file, key)].push(record);
            });
            // Freeing very many small shards would take as long as all the rest, so they stay.
            if heap.words.len() > MAX_VEC_WORDS {
                *heap = Heap::default();
            }
            if gathered > MAX_GATHERED {
                // Writing to the file may wait, which no holder of these locks may do.
                drop(locks);
                write(file, &mut by_shard);
                (locks, gathered) = (AllLocks::take(), 0);
            }
        }
    }
    drop(locks);
    write(file, &mut by_shard);
    memories.iter().for_each(|memory| _ = memory.moved_to.set(file.clone()));
}

fn shards_in_use(memory: &Memory) -> impl Iterator<Item = (&Memory, usize)> {
    let mut left = memory.shards_in_use.load(Relaxed);
    std::iter::from_fn(move || {
        let lowest = (left != 0).then(|| left.trailing_zeros() as usize)?;
        left &= left - 1;
        Some((memory, lowest))
    })
}

fn write(file: &Shared, by_shard: &mut [Records]) {
    for (shard, records) in by_shard.iter_mut().enumerate().filter(|(_, it)| !it.is_empty()) {
        // If a stopped process holds the shard, the records are out of reach like the rest of it.
        if let Ok(mut table) = local::wait_for(file, || file.try_lock(shard)) {
            file.count_evicted(table.put_all(records, file.now()));
        }
        records.clear();
    }
}
