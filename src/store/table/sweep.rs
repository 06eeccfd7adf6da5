//! Making room in a shard: growing it, closing its gaps, and dropping what has expired.

use super::record::{self, Record};
use super::{
    END, GARBAGE, HAS_DROPPED, HAS_OVERRIDES, HEADER_WORDS, INDEX, SWEEP_AT, TOP, VACANCIES,
};
use super::{Evicted, Id, Region, Table, index, join, journal};
use crate::algorithm::coarse;
use crate::clock::{Micros, SECOND};

/// Gaps may take an eighth of a shard, or this many words.
const MIN_GARBAGE: usize = 512;
/// While any log is coarse, a sweep looks this often whether there is room again.
const LOOK_FOR_ROOM_EVERY: Micros = 60 * SECOND;
/// The median expiry is taken from about this many records.
const SAMPLE: usize = 32;

/// The words at the end of a shard that no record may take. The journal works there.
fn reserve(end: usize) -> usize {
    end / 128 + 8
}

/// How many more records a new index is made for. A large one stays tight, to stay in the cache.
fn newcomers(records: usize) -> usize {
    12 + records.min(512).max(records / 3)
}

/// The records that have yet to expire.
#[derive(Default)]
struct Stats {
    records: usize,
    words: usize,
    has_coarse_logs: bool,
}

impl<R: Region> Table<R> {
    /// Whether a record of `len` words can be added as things are.
    pub(super) fn has_room(&mut self, len: usize) -> bool {
        let end = self.header(END).min(self.0.words().len());
        let free = end.saturating_sub(reserve(end)).saturating_sub(self.header(TOP));
        len <= free.min(record::MAX_WORDS) && self.header(VACANCIES) > 0
    }

    /// Tries to bring about `has_room`, by growing if that will do, and else by a sweep.
    pub(super) fn make_room(&mut self, len: usize, now: Micros) -> Option<Evicted> {
        let top = self.header(TOP).min(index::MAX_WORDS);
        if self.header(VACANCIES) > 0 && self.header(GARBAGE) <= MIN_GARBAGE.max(top / 8) {
            if !self.has_room(len) {
                self.grow(top + len);
            }
            if self.has_room(len) {
                return Some(Evicted::default());
            }
        }
        self.sweep(len, now)
    }

    /// Grows to hold `words` and a little more, or as far as it may. False if memory has run out.
    fn grow(&mut self, words: usize) -> bool {
        let (end, wanted) = (self.header(END), self.end_for(words));
        if words + reserve(end) <= end || wanted <= end {
            return true;
        }
        let has_grown = self.0.resize(end, wanted);
        if has_grown {
            self.0.words()[END] = wanted as u64;
        }
        has_grown
    }

    fn end_for(&self, words: usize) -> usize {
        (words + words / 16 + reserve(words) + words.min(256)).min(self.0.max_words())
    }

    /// Tries to leave room for `wanted` more words.
    #[cold]
    pub fn sweep(&mut self, wanted: usize, now: Micros) -> Option<Evicted> {
        (self.header(END) <= self.0.words().len()).then_some(())?;
        let mut live = self.stats(now)?;
        let index = index::words_for(live.records + newcomers(live.records));
        let can_grow = self.grow(HEADER_WORDS + live.words + index + 1 + wanted);
        let end = if can_grow { self.0.max_words() } else { self.header(END) };
        let Some(room) = end.checked_sub(HEADER_WORDS + reserve(end)) else {
            return Some(Evicted::default());
        };

        // Each record also needs a word of the index. Evicting well before the very last word
        // keeps sweeps far enough apart to be cheap for each call.
        let mut evicted = Evicted::default();
        if live.words + live.records + wanted > room - room / 16 {
            evicted = self.evict(room.saturating_sub(wanted), now)?;
            live = self.stats(now)?;
        } else if live.has_coarse_logs {
            live.has_coarse_logs = !self.restore_precision(room / 2, now)?;
        }

        let top = self.header(TOP).max(HEADER_WORDS);
        let words = self.0.words();
        words[TOP] = top as u64;
        journal::compact::<R>(words, |record| record.usage().expires() > now)?;
        words[GARBAGE] = 0;
        words[HAS_DROPPED] =
            (evicted.dropped > 0 || words[HAS_DROPPED] != 0 && live.words > room / 2).into();
        let median_expiry = self.build_index(live.records, wanted, end)?;

        // By the median expiry half of the records are gone or renewed, which pays for a sweep.
        let latest = if live.has_coarse_logs { now + LOOK_FOR_ROOM_EVERY } else { Micros::MAX };
        self.0.words()[SWEEP_AT] = median_expiry.unwrap_or(now).clamp(now + SECOND, latest) as u64;
        self.shrink(wanted);
        Some(evicted)
    }

    fn stats(&mut self, now: Micros) -> Option<Stats> {
        let mut live = Stats::default();
        self.for_each(|_, mut record| {
            if record.usage().expires() > now {
                live.records += 1;
                live.words += record.0.len();
                live.has_coarse_logs |= record.log().is_some_and(|log| coarse::level(log) > 0);
            }
        })?;
        Some(live)
    }

    /// Lets every log be exact again, if no more than `most` words are really in use.
    fn restore_precision(&mut self, most: usize, now: Micros) -> Option<bool> {
        let mut in_use = 0;
        self.for_each(|_, mut record| {
            if record.usage().expires() > now {
                let len = record.0.len();
                in_use += record.log().map_or(len, |log| record::HEAD + coarse::words_in_use(log));
            }
        })?;
        if in_use <= most {
            self.for_each(|_, mut record| {
                record.log().into_iter().for_each(|log| coarse::refine(log, 0))
            })?;
        }
        Some(in_use <= most)
    }

    /// Puts an index after the records, with slots for as many newcomers as a shard of `most`
    /// words could hold. Returns their median expiry, if there are any.
    fn build_index(
        &mut self,
        records: usize,
        wanted: usize,
        most: usize,
    ) -> Option<Option<Micros>> {
        let (top, end) = (self.header(TOP), self.header(END));
        let spare = |end: usize| end.saturating_sub(top + 1 + reserve(end) + wanted);
        let more = newcomers(records).min(spare(most) / record::MIN_WORDS + 1);
        let len = index::words_for(records + more).min(records + spare(most) / 4).min(spare(end));
        let words = self.0.words();
        let (gap, slots) = words.get_mut(top..=top + len)?.split_first_mut()?;
        *gap = 1 + len as u64;
        slots.fill(0);
        journal::publish(words, TOP, (top + 1 + len) as u64);
        words[INDEX] = join(top + 1, len);
        words[VACANCIES] = more.min(index::capacity(len).saturating_sub(records)) as u64;

        let (mut at, mut has_overrides) = (HEADER_WORDS, false);
        let (mut expiries, mut to_skip) = (Vec::with_capacity(SAMPLE + 1), 0);
        while at < top {
            let extent = record::extent(words, at).filter(|it| it.len() >= record::MIN_WORDS)?;
            index::link(words, Id::of_record([words[at], words[at + 1]]), at, None)?;
            let record = Record(&mut words[extent.clone()]);
            has_overrides |= record.is_override();
            if to_skip == 0 {
                expiries.push(record.usage().expires());
                to_skip = 1 + records / SAMPLE;
            }
            (at, to_skip) = (extent.end, to_skip - 1);
        }
        words[HAS_OVERRIDES] = has_overrides.into();
        let half = expiries.len() / 2;
        Some((!expiries.is_empty()).then(|| *expiries.select_nth_unstable(half).1))
    }

    /// Gives memory back once less than half of it is needed.
    fn shrink(&mut self, wanted: usize) {
        let (end, top) = (self.header(END), self.header(TOP));
        let needed = self.end_for(top + wanted);
        if needed < end / 2 && self.0.resize(end, needed) {
            self.0.words()[END] = needed as u64;
        }
    }
}
