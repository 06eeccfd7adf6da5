//! One shard of a local store: a hash table in plain words, the same on the heap and in a file.
//!
//! ```text
//! [ header | records | index | records added since the last sweep | free ]
//!                                                                TOP    END
//! ```
//!
//! A record holds its whole state, so a decision reads one slot of the index and one record. A
//! state that outgrows its record moves to a new one at the top, and leaves a gap. A sweep closes
//! the gaps, drops what has expired and builds a new index. If the shard is full it also evicts.
//!
//! The words may have been written by anyone, so every offset is checked, and `None` means that
//! they do not hold together.

mod copy;
mod evict;
mod index;
mod journal;
mod record;
mod sweep;
#[cfg(test)]
mod tests;

use std::marker::PhantomData;
use std::num::NonZeroUsize;
use std::ops::Range;

use crate::algorithm::HEAD_WORDS;
use crate::clock::Micros;
use crate::key::Digest;
pub use copy::Records;
pub use evict::Evicted;
pub use index::MAX_WORDS;
pub use journal::Open;
pub use record::{Access, Id, Usage};

/// Where the records end.
const TOP: usize = 0;
/// How many words have memory behind them. Zero in a shard that has never been used.
const END: usize = 1;
/// Where the index starts, above its number of slots.
const INDEX: usize = 2;
/// How many more records the index can take.
const VACANCIES: usize = 3;
/// The words in gaps.
const GARBAGE: usize = 4;
const SWEEP_AT: usize = 5;
/// Counts the accesses to the shard.
const ACCESSES: usize = 6;
/// Not zero if a key here may have an override.
const HAS_OVERRIDES: usize = 7;
/// Not zero if it has dropped a key since it was last half empty.
const HAS_DROPPED: usize = 8;
pub const HEADER_WORDS: usize = journal::WORDS.end;

/// The memory under one shard, to which the holder has sole access.
pub trait Region {
    /// Whether the words outlive a process that is killed while it writes them.
    const DURABLE: bool;
    fn words(&mut self) -> &mut [u64];
    fn max_words(&self) -> usize;
    /// Changes how many words have memory behind them, and keeps the content of those that stay.
    /// False if there is no more memory.
    fn resize(&mut self, from: usize, to: usize) -> bool;
}

pub struct Table<R>(pub R);

/// A region's words as they are now. It cannot be resized, so they need not be looked up again.
pub struct Fixed<'a, R>(&'a mut [u64], PhantomData<R>);

impl<R: Region> Region for Fixed<'_, R> {
    const DURABLE: bool = R::DURABLE;

    #[inline(always)]
    fn words(&mut self) -> &mut [u64] {
        self.0
    }

    fn max_words(&self) -> usize {
        self.0.len()
    }

    fn resize(&mut self, _: usize, _: usize) -> bool {
        false
    }
}

/// Two numbers in a word.
#[inline(always)]
fn join(high: usize, low: usize) -> u64 {
    (high as u64) << 32 | low as u64
}

#[inline(always)]
fn split(word: u64) -> (usize, usize) {
    ((word >> 32) as usize, word as u32 as usize)
}

impl<R: Region> Table<R> {
    /// The same table, for quick use. `None` if it has no memory yet.
    #[inline(always)]
    pub fn fixed(&mut self) -> Option<Table<Fixed<'_, R>>> {
        let words = self.0.words();
        (words.len() >= HEADER_WORDS).then_some(Table(Fixed(words, PhantomData)))
    }

    /// A word of the header, which reads as zero in a shard that has no memory yet.
    #[inline(always)]
    fn header(&mut self, word: usize) -> usize {
        self.0.words().get(word).map_or(0, |word| *word as usize)
    }

    /// Whether it needs a sweep before anything else: many records have expired, or it has no
    /// index.
    #[inline(always)]
    pub fn is_due(&mut self, now: Micros) -> bool {
        self.0.words().get(SWEEP_AT).is_some_and(|due| now >= *due as Micros)
    }

    /// Counts one access to a key. All the records of its rules are stamped with the result.
    #[inline(always)]
    pub fn access(&mut self, key: Digest) -> Access {
        self.access_by(key.limit_tag())
    }

    #[inline(always)]
    fn access_by(&mut self, limit: u16) -> Access {
        let number = self.0.words().get_mut(ACCESSES).map_or(0, |accesses| {
            *accesses = accesses.wrapping_add(1);
            *accesses
        });
        Access::new(limit, number)
    }

    /// Starts to load what is most likely `id`'s record into the cache, and returns its offset.
    #[inline(always)]
    pub fn prefetch(&mut self, id: Id) -> Option<usize> {
        let words = self.0.words();
        let at = index::guess(words, id)?;
        // A log's head and its first entries come in the next two cache lines.
        [at, at + 8, at + 16].into_iter().for_each(|word| prefetch(words, word));
        Some(at)
    }

    /// Where the record for `id` is, until the next `put` or `sweep`.
    #[inline(always)]
    pub fn find(&mut self, id: Id) -> Option<Range<usize>> {
        if let Some(at) = self.prefetch(id)
            && let Some(record) = id.extent_at(self.0.words(), at)
        {
            return Some(record);
        }
        search(self.0.words(), id).map(|(at, len)| at.get()..at.get() + len)
    }

    /// The state of this key's override.
    #[inline(always)]
    pub fn override_of(&mut self, key: Digest) -> Option<&[u64]> {
        if self.header(HAS_OVERRIDES) == 0 {
            return None;
        }
        let words = self.0.words();
        let (at, len) = search(words, Id::of_override(key))?;
        words.get(at.get() + record::HEAD..at.get() + len)
    }

    /// Opens a record, for its state to be edited in place.
    #[inline(always)]
    pub fn open(&mut self, record: Range<usize>, access: Access) -> Option<Open<'_, R>> {
        Open::new(self.0.words(), record, access)
    }

    /// Moves `id`'s state to a new record, as `repack` gives it.
    pub fn repack(
        &mut self,
        id: Id,
        now: Micros,
        repack: impl FnOnce(&mut [u64]) -> Option<Vec<u64>>,
    ) -> Option<Evicted> {
        let Some(extent) = self.find(id) else { return Some(Evicted::default()) };
        let record = record::Record(
            self.0.words().get_mut(extent).filter(|it| it.len() >= record::MIN_WORDS)?,
        );
        let marks = (record.usage(), record.access());
        let state = repack(&mut record.0[record::HEAD..])?;
        self.put(id, &state, marks, now)
    }

    /// Stores a state in a new record, in place of any older one for `id`. If no room can be made,
    /// the older one stays, or else the new one counts as dropped.
    pub fn put(
        &mut self,
        id: Id,
        state: &[u64],
        (usage, access): (Usage, Access),
        now: Micros,
    ) -> Option<Evicted> {
        let len = record::HEAD + state.len();
        let mut evicted = self.make_room(len, now)?;
        let older = self.find(id);
        if !self.has_room(len) {
            evicted.dropped += u64::from(older.is_none());
            return Some(evicted);
        }
        let words = self.0.words();
        let (at, replaced) = (words[TOP] as usize, older.as_ref().map(|older| older.start));
        journal::begin::<R>(words, replaced);
        let (head, body) = words.get_mut(at..at + len)?.split_at_mut(record::HEAD);
        head.copy_from_slice(&[id.first_word(len), id.key, usage.0, access.0]);
        body.copy_from_slice(state);
        words[TOP] = (at + len) as u64;
        index::link(words, id, at, replaced)?;
        match older {
            Some(older) => kill(words, older),
            None => words[VACANCIES] = words[VACANCIES].saturating_sub(1),
        }
        journal::commit::<R>(words);
        Some(evicted)
    }

    /// Stores an override, which never expires and is never evicted. `None` if there is no room
    /// for it: overrides may take half of a shard.
    pub fn put_override(&mut self, key: Digest, state: &[u64], now: Micros) -> Option<Evicted> {
        let (mut words, half) = (record::HEAD + state.len(), self.0.max_words() / 2);
        if self.header(TOP).saturating_add(words) > half {
            self.for_each(|_, record| {
                words += if record.is_override() { record.0.len() } else { 0 }
            })?;
        }
        (words <= half).then_some(())?;
        let evicted = self.make_room(record::HEAD + state.len(), now)?;
        self.has_room(record::HEAD + state.len()).then_some(())?;
        let marks = (Usage::OF_AN_OVERRIDE, self.access(key));
        self.put(Id::of_override(key), state, marks, now)?;
        self.0.words()[HAS_OVERRIDES] = 1;
        Some(evicted)
    }

    pub fn state_of(&mut self, id: Id) -> Option<&[u64]> {
        let record = self.find(id)?;
        self.0.words().get(record.start + record::HEAD..record.end)
    }

    /// As `put`, but a short state is written in place. A kill can then leave its fifth word new.
    pub fn overwrite(
        &mut self,
        id: Id,
        state: &[u64],
        (usage, access): (Usage, Access),
        now: Micros,
    ) -> Option<Evicted> {
        let fits = |old: &Range<usize>| old.len() == record::HEAD + state.len();
        let Some(old) = self.find(id).filter(|old| fits(old) && state.len() <= HEAD_WORDS + 1)
        else {
            return self.put(id, state, (usage, access), now);
        };
        let mut record = self.open(old, access)?;
        record.state().copy_from_slice(state);
        record.set_usage(usage);
        Some(Evicted::default())
    }

    /// Calls `each` with the state of every record that is neither dead nor an override.
    pub fn for_each_state(&mut self, mut each: impl FnMut(&[u64])) {
        self.for_each(|_, record| {
            if !record.is_override() {
                each(&record.0[record::HEAD..]);
            }
        });
    }

    pub fn remove(&mut self, id: Id) {
        if let Some(record) = self.find(id) {
            kill(self.0.words(), record);
        }
    }

    /// Forgets a key's usage under every rule. Its override stays.
    pub fn forget(&mut self, key: Digest) {
        let words = self.0.words();
        let is_usage = |record: &Range<usize>| match words[record.clone()] {
            [first, other, ..] => {
                other == key.0 && record::is_live(first) && !record::is_override(first)
            }
            _ => false,
        };
        let records = index::walk(words, key.0).filter_map(|(_, at)| record::extent(words, at));
        let found: Vec<_> = records.filter(is_usage).collect();
        found.into_iter().for_each(|record| kill(words, record));
    }

    /// How many records have yet to expire.
    pub fn live_records(&mut self, now: Micros) -> Option<u64> {
        let mut live = 0;
        self.for_each(|_, record| live += u64::from(record.usage().expires() > now))?;
        Some(live)
    }

    /// Whether a store of such shards outgrows the processor's nearest cache.
    pub fn is_large(&mut self) -> bool {
        self.header(TOP) > 512
    }

    /// Forgets everything.
    #[cold]
    pub fn clear(&mut self) {
        if let Some(header) = self.0.words().get_mut(..HEADER_WORDS) {
            header.fill(0);
        }
    }

    /// Calls `each` with the offset of every record that is not dead, and the record.
    #[inline]
    fn for_each(&mut self, mut each: impl FnMut(usize, record::Record)) -> Option<()> {
        let top = self.header(TOP);
        let records = self.0.words().get_mut(..top)?;
        let mut at = HEADER_WORDS;
        while at < top {
            let extent = record::extent(records, at)?;
            if record::is_live(records[at]) {
                each(at, record::Record(&mut records[extent.clone()]));
            }
            at = extent.end;
        }
        Some(())
    }
}

/// The offset and the length of `id`'s record, in a form that is returned in registers.
#[inline(never)]
fn search(words: &[u64], id: Id) -> Option<(NonZeroUsize, usize)> {
    let mut candidates = index::walk(words, id.key).filter(|(tag, _)| *tag == id.tag());
    let record = candidates.find_map(|(_, at)| id.extent_at(words, at))?;
    Some((NonZeroUsize::new(record.start)?, record.len()))
}

/// Starts to load a word, which need not exist, into the cache.
#[inline(always)]
fn prefetch(_words: &[u64], _at: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has this instruction, and it is harmless at any address.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(_words.as_ptr().wrapping_add(_at).cast());
    }
}

/// Turns a record into a gap, with one write. Its slot in the index stays until the next sweep.
fn kill(words: &mut [u64], record: Range<usize>) {
    words[record.start] = record.len() as u64;
    words[GARBAGE] = words[GARBAGE].wrapping_add(record.len() as u64);
}
