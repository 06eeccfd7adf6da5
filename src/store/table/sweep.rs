//! Making room in a shard: dropping what has expired, resizing, and evicting at the cap.

use super::*;
use crate::clock::{NEVER, SECOND};

/// Room for a few keys, beyond the share by which a shard grows.
const MIN_SPARE: usize = 16;

/// Calls `visit` on each record.
fn for_each_record(words: &mut [u64], mut visit: impl FnMut(usize, &mut [u64])) -> Option<()> {
    let top = words.get(TOP).map_or(0, |top| *top as usize);
    let records = words.get_mut(..top)?;
    let mut at = HEADER_WORDS;
    while at < top {
        let record = record_at(records, at)?;
        visit(at, &mut records[record.clone()]);
        at = record.end;
    }
    Some(())
}

impl<R: Region> Table<R> {
    /// Tries to leave room for `wanted` more words. Returns the number of live records dropped.
    #[cold]
    pub fn sweep(&mut self, wanted: usize, now: Micros) -> Option<u64> {
        let words = self.0.words();
        let old_end = split(words)?.0.len();
        let mut expiries = Vec::new();
        let mut needed = wanted;
        for_each_record(words, |_, record| {
            let expires = Worth(record[2]).expires();
            if expires > now {
                expiries.push(expires);
                needed += record.len();
            }
        })?;

        let top = words.get(TOP).map_or(0, |top| *top as usize);
        // A shard that has been leaving gaps will go on doing so, and gets more room for them.
        let freed = (top + wanted).saturating_sub(HEADER_WORDS + needed);
        let max_end = self.0.max_words() / 9 * 8;
        let mut end =
            (HEADER_WORDS + needed + needed / 2 + freed.min(needed) + MIN_SPARE).min(max_end);
        if end > old_end && !self.0.resize(end + index_words(end), top) {
            end = old_end;
        }
        let Some(room) = end.checked_sub(HEADER_WORDS) else { return Some(0) };

        // Evicting in batches keeps the next sweep far enough off to be cheap for each call.
        let full = needed > room - room / 16;
        let dropped = if full { self.evict(needed - (room - room / 8), now)? } else { 0 };

        let words = self.0.words();
        words[TOP] = top.max(HEADER_WORDS) as u64;
        journal::compact::<R>(words, |record| Worth(record[2]).expires() > now)?;
        words[END] = end as u64;
        // By the median expiry half of the records are gone or renewed, which pays for a sweep.
        let half = expiries.len() / 2;
        let median = if expiries.is_empty() { now } else { *expiries.select_nth_unstable(half).1 };
        words[SWEEP_AT] = median.max(now + SECOND) as u64;
        if end < old_end {
            let top = words[TOP] as usize;
            self.0.resize(end + index_words(end), top);
        }
        self.reindex()?;
        Some(dropped)
    }

    /// `put` for a record that is never to expire or be evicted. `None` if there is no room for it.
    pub fn pin(&mut self, id: Id, state: &[u64], now: Micros) -> Option<u64> {
        let pinned = Worth::new(NEVER, u16::MAX);
        let mut dropped = 0;
        if self.free_words() < RECORD_HEAD + state.len() {
            dropped = self.sweep(RECORD_HEAD + state.len(), now)?;
        }
        // Eviction never comes near a shard's more valued half.
        let (mut words, half) = (RECORD_HEAD + state.len(), self.0.max_words() / 2);
        if self.0.words().get(TOP).is_some_and(|top| *top as usize + words > half) {
            for_each_record(self.0.words(), |_, record| {
                words += if record[2] == pinned.0 { record.len() } else { 0 };
            })?;
        }
        let has_room = words <= half && self.free_words() >= RECORD_HEAD + state.len();
        has_room.then(|| Some(dropped + self.put(id, state, pinned, now)?))?
    }

    /// How many records have yet to expire.
    pub fn live_records(&mut self, now: Micros) -> Option<u64> {
        let mut live = 0;
        for_each_record(self.0.words(), |_, record| {
            live += u64::from(Worth(record[2]).expires() > now);
        })?;
        Some(live)
    }

    /// Kills `excess` words of live records: the least used, and on a tie the newest.
    fn evict(&mut self, excess: usize, now: Micros) -> Option<u64> {
        let words = self.0.words();
        let mut candidates = Vec::new();
        for_each_record(words, |at, record| {
            let worth = Worth(record[2]);
            if worth.expires() > now {
                candidates.push(worth.share() << 32 | u64::from(!(at as u32)));
            }
        })?;
        let at_most = excess.div_ceil(MIN_RECORD);
        if at_most < candidates.len() {
            candidates.select_nth_unstable(at_most);
            candidates.truncate(at_most);
        }
        candidates.sort_unstable();
        let (mut freed, mut dropped) = (0, 0);
        for at in candidates.into_iter().map(|candidate| !(candidate as u32) as usize) {
            if freed >= excess {
                break;
            }
            freed += record_at(words, at)?.len();
            words[at + 2] = DEAD;
            dropped += 1;
        }
        Some(dropped)
    }

    pub(super) fn reindex(&mut self) -> Option<()> {
        let (records, index) = split(self.0.words())?;
        index.fill(0);
        let mut linked = Some(());
        for_each_record(records, |at, record| {
            linked = linked.and_then(|()| link(index, record[0], at, None))
        })?;
        linked
    }
}
