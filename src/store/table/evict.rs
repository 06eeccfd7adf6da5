//! What a full shard gives up: precision before counts, and only from the limits that take most.
//!
//! The keys that were seen last are set aside. The rest of the room is shared out evenly among the
//! limits, and what a small limit leaves goes to the others. A limit that is over its share has its
//! logs coarsened, and only if that is not enough does it lose its least used keys.

use std::cmp::Reverse;
use std::ops::{Range, RangeInclusive};

use super::{HAS_DROPPED, Region, Table, journal, kill, record};
use crate::algorithm::coarse::{self, COARSEST, FINE_ENOUGH};
use crate::clock::Micros;

/// A shard keeps one recent key for each so many of its words. In 48 MB that is 113,000 keys, so
/// that every shard has its part of the last 100,000 even if chance gives it more than others.
const WORDS_FOR_A_RECENT_KEY: usize = 52;

/// A sixteenth of a limit. Dropping a key that has used less errs no more than a log that is fine
/// enough does.
const BARELY_USED: u16 = u16::MAX / 16;

/// What an eviction cost.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Evicted {
    /// Exact logs that became coarse.
    pub coarsened: u64,
    /// Records that were dropped before they expired.
    pub dropped: u64,
}

/// The order in which records are dropped, from the first to never.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Priority {
    Ordinary,
    Recent,
    Override,
}

/// A live record. Its sizes include its word of the index.
struct Candidate {
    at: usize,
    /// Zero once it has been dropped.
    size: usize,
    least_size: usize,
    is_log: bool,
    limit: u16,
    share: u16,
    last_access: u64,
    priority: Priority,
}

impl Candidate {
    fn extent(&self) -> Range<usize> {
        self.at..self.at + self.size - 1
    }
}

/// The records of one limit.
struct Limit<'a> {
    records: &'a mut [Candidate],
    size: usize,
    /// What its recent keys and its overrides need.
    floor: usize,
}

impl<'a> Limit<'a> {
    fn of(records: &'a mut [Candidate]) -> Self {
        let kept = records.iter().filter(|record| record.priority > Priority::Ordinary);
        let floor = kept.map(|record| record.least_size).sum();
        Limit { size: records.iter().map(|record| record.size).sum(), floor, records }
    }

    /// What it may keep if each limit's share is `share`.
    fn allowance(&self, share: usize) -> usize {
        share.clamp(self.floor, self.size)
    }
}

/// The greatest share at which the limits fit in `room`.
fn fair_share(limits: &[Limit], room: usize) -> usize {
    let (mut fits, mut too_much) = (0, room + 1);
    while fits + 1 < too_much {
        let share = fits.midpoint(too_much);
        match limits.iter().map(|limit| limit.allowance(share)).sum::<usize>() <= room {
            true => fits = share,
            false => too_much = share,
        }
    }
    fits
}

/// Marks the records of the last keys seen, as many as fit in most of `room`. `records` are in
/// the order of their last accesses, the latest first.
fn mark_recent(records: &mut [Candidate], room: usize) {
    let overrides = records.iter().filter(|record| record.priority == Priority::Override);
    let mut size: usize = overrides.map(|record| record.size).sum();
    let keys = records.chunk_by_mut(|one, other| one.last_access == other.last_access);
    for key in
        keys.filter(|key| key[0].priority != Priority::Override).take(room / WORDS_FOR_A_RECENT_KEY)
    {
        size += key.iter().map(|record| record.least_size).sum::<usize>();
        if size > room - room / 16 {
            return;
        }
        key.iter_mut().for_each(|record| record.priority = record.priority.max(Priority::Recent));
    }
}

impl<R: Region> Table<R> {
    /// Brings the live records down to seven eighths of `room`, or as near as the recent keys
    /// allow.
    #[cold]
    pub(super) fn evict(&mut self, room: usize, now: Micros) -> Option<Evicted> {
        let mut records = self.candidates(now)?;
        records.sort_unstable_by_key(|record| Reverse(record.last_access));
        mark_recent(&mut records, room);
        // Among equally used keys the newer half is spared, since its clients may still be at it.
        // Of the others the newest go first, so that a flood displaces only its own keys.
        let middle = records.get(records.len() / 2).map_or(0, |record| record.last_access);
        records.sort_by_key(|it| (it.limit, it.priority, it.share, it.last_access > middle));

        let by_limit = records.chunk_by_mut(|one, other| one.limit == other.limit);
        let mut limits: Vec<Limit> = by_limit.map(Limit::of).collect();
        let floor: usize = limits.iter().map(|limit| limit.floor).sum();
        let share = fair_share(&limits, (room - room / 8).max(floor + room / 32));
        let mut evicted = Evicted::default();
        for limit in &mut limits {
            self.reduce(limit, limit.allowance(share), &mut evicted)?;
        }
        Some(evicted)
    }

    fn candidates(&mut self, now: Micros) -> Option<Vec<Candidate>> {
        let mut candidates = Vec::new();
        self.for_each(|at, mut record| {
            if record.usage().expires() > now {
                let size = record.0.len() + 1;
                let least_log = record.log().map(coarse::least_words);
                candidates.push(Candidate {
                    at,
                    size,
                    least_size: least_log.map_or(size, |words| record::HEAD + words + 1),
                    is_log: least_log.is_some(),
                    limit: record.access().limit(),
                    share: record.usage().share(),
                    last_access: record.access().number(),
                    priority: if record.is_override() {
                        Priority::Override
                    } else {
                        Priority::Ordinary
                    },
                });
            }
        })?;
        Some(candidates)
    }

    /// Brings one limit down to `allowance`, by the mildest means that will do.
    fn reduce(&mut self, limit: &mut Limit, allowance: usize, evicted: &mut Evicted) -> Option<()> {
        // The harmful steps are taken only if the mild ones free less than half of the excess.
        let half_of_the_excess = (limit.size - allowance) / 2;
        let enough = allowance + half_of_the_excess;
        self.coarsen(limit, 0..=FINE_ENOUGH, allowance, evicted)?;
        // If keys are being dropped in any case, coarser logs would only hurt busy clients.
        if self.header(HAS_DROPPED) != 0 && limit.size > enough {
            let is_light =
                |it: &Candidate| it.priority == Priority::Ordinary && it.share <= BARELY_USED;
            self.drop_keys(limit, is_light, allowance, evicted);
            if limit.size <= enough {
                return self.refine(limit);
            }
        }
        // The coarsest levels are used only if they can free enough to spare the keys.
        let least_size: usize = limit.records.iter().map(|it| it.least_size.min(it.size)).sum();
        if least_size + half_of_the_excess <= limit.size {
            self.coarsen(limit, FINE_ENOUGH + 1..=COARSEST, enough, evicted)?;
        }
        if limit.size > enough {
            self.drop_keys(limit, |it| it.priority == Priority::Ordinary, allowance, evicted);
            self.coarsen(limit, FINE_ENOUGH + 1..=COARSEST, enough, evicted)?;
            self.drop_keys(limit, |it| it.priority == Priority::Recent, enough, evicted);
        }
        Some(())
    }

    /// Takes the logs through `levels`, one level at a time, until the limit is down to `goal`.
    fn coarsen(
        &mut self,
        limit: &mut Limit,
        levels: RangeInclusive<u8>,
        goal: usize,
        evicted: &mut Evicted,
    ) -> Option<()> {
        let words = self.0.words();
        for level in levels {
            let logs = limit.records.iter_mut().filter(|it| it.is_log && it.size > it.least_size);
            for log in logs {
                if limit.size <= goal {
                    return Some(());
                }
                let extent = log.extent();
                let state = words.get_mut(extent.clone())?.get_mut(record::HEAD..)?;
                let (old_len, was_exact) = (state.len(), coarse::level(state) == 0);
                if let Some(shorter) = coarse::coarsen(state, level)
                    && journal::shorten::<R>(words, extent, &shorter).is_some()
                {
                    log.size -= old_len - shorter.len();
                    limit.size -= old_len - shorter.len();
                    evicted.coarsened += u64::from(was_exact && level > 0);
                }
            }
        }
        Some(())
    }

    /// Brings the logs that were made coarsest back to being fine enough.
    fn refine(&mut self, limit: &Limit) -> Option<()> {
        for log in limit.records.iter().filter(|it| it.is_log && it.size > 0) {
            coarse::refine(
                self.0.words().get_mut(log.extent())?.get_mut(record::HEAD..)?,
                FINE_ENOUGH,
            );
        }
        Some(())
    }

    /// Drops records that `may_go`, the least used first, until the limit is down to `goal`.
    fn drop_keys(
        &mut self,
        limit: &mut Limit,
        may_go: impl Fn(&Candidate) -> bool,
        goal: usize,
        evicted: &mut Evicted,
    ) {
        for record in limit.records.iter_mut().filter(|it| it.size > 0 && may_go(it)) {
            if limit.size <= goal {
                return;
            }
            kill(self.0.words(), record.extent());
            limit.size -= std::mem::take(&mut record.size);
            evicted.dropped += 1;
        }
    }
}
