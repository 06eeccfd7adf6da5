//! What the stores on this machine have in common: shards, and locking those that a call needs.

mod decide;
mod records;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use smallvec::SmallVec;

use super::lock::retry;
use super::notice::Notices;
use super::table::{Evicted, Id, Region, Table};
use super::{Action, Charge, Report, StoreError};
use crate::clock::{self, Clock, Micros};
use crate::key::Digest;
use crate::rule::Rule;
use decide::{Decider, Progress};
pub use records::{KeyRecords, find_notes};

pub const MAX_SHARDS: usize = 64;
/// A shard has room for the longest log twice over, as it must while that is repacked.
pub const MIN_BYTES: u64 = 64 << 10;

/// What a local store's digests and times depend on. Records can move between stores that share it.
#[derive(Clone, Copy)]
pub struct Seed {
    pub secret: Digest,
    pub boot_time: Micros,
}

impl Seed {
    #[expect(clippy::new_without_default, reason = "each one is different")]
    pub fn new() -> Seed {
        Seed { secret: Digest::random(), boot_time: clock::boot_time() }
    }
}

/// Another caller holds this shard.
pub struct Busy(pub usize);

/// Why a call was not applied.
pub enum Blocked {
    Busy(Busy),
    /// A key has an override, and the call goes by its limit's own rules.
    ByAnOverride,
}

impl From<Busy> for Blocked {
    #[inline(always)]
    fn from(busy: Busy) -> Blocked {
        Blocked::Busy(busy)
    }
}

/// How long one caller has seen a shard's lock stay the same.
#[derive(Default)]
pub struct Watchdog {
    pub lock_word: u64,
    pub looked_at: Micros,
    pub waited: Micros,
}

pub trait Shards {
    /// Holds the shard's lock until it is dropped.
    type Locked<'a>: Region
    where
        Self: 'a;

    /// A power of two.
    fn count(&self) -> usize;
    fn try_lock(&self, shard: usize) -> Result<Table<Self::Locked<'_>>, Busy>;
    /// Looks at a busy shard before the next try, and fails if its holder will not let go.
    fn watch(&self, _: Busy, _: &mut Watchdog) -> Result<(), StoreError> {
        Ok(())
    }
    /// Never goes back from one holder of a shard to the next.
    fn now(&self) -> Micros;
    fn notices(&self) -> &Notices;
    /// How many logs it has coarsened, and how many live records it has dropped.
    fn evictions(&self) -> [&AtomicU64; 2];

    #[inline(always)]
    fn count_evicted(&self, evicted: Evicted) {
        if evicted != Evicted::default() {
            let [coarsened, dropped] = self.evictions();
            coarsened.fetch_add(evicted.coarsened, Relaxed);
            if evicted.dropped > 0 {
                let before = dropped.fetch_add(evicted.dropped, Relaxed);
                self.notices().evicted(before.wrapping_add(evicted.dropped));
            }
        }
    }
}

/// How many shards `bytes` are split into.
pub fn shard_count(bytes: u64) -> usize {
    1 << (bytes / (4 * MIN_BYTES)).clamp(1, MAX_SHARDS as u64).ilog2()
}

#[inline(always)]
pub fn shard_of(shards: &impl Shards, key: Digest) -> usize {
    shard_among(shards.count(), key)
}

/// The index uses other bits of the same word.
#[inline(always)]
pub fn shard_among(count: usize, key: Digest) -> usize {
    (key.0 >> 16) as usize & (count - 1)
}

/// Tries until no shard is busy.
pub fn wait_for<T>(
    shards: &impl Shards,
    mut attempt: impl FnMut() -> Result<T, Busy>,
) -> Result<T, StoreError> {
    let mut watchdog = Watchdog::default();
    retry(|| match attempt() {
        Ok(done) => Some(Ok(done)),
        Err(busy) => shards.watch(busy, &mut watchdog).err().map(Err),
    })
}

/// Applies `action` to every charge or to none. Never waits, so no order of locks can deadlock
/// and a stalled holder stalls only its own shards.
#[inline(always)]
pub fn try_apply<S: Shards, R: Report>(
    shards: &S,
    clock: &Clock,
    action: Action,
    charges: &[Charge],
    report: &mut R,
) -> Result<bool, Blocked> {
    clock::recent::refresh();
    match (action, charges) {
        (Action::Take, &[charge]) if charge.rules.len() == 1 || !R::DETAILS => {
            try_take(shards, clock, charge, report)
        }
        _ => try_apply_all(shards, clock, action, charges, report),
    }
}

/// The usual case of `try_apply`. The caller has refreshed the recent time.
#[inline(always)]
pub fn try_take<S: Shards, R: Report>(
    shards: &S,
    clock: &Clock,
    charge: Charge,
    report: &mut R,
) -> Result<bool, Blocked> {
    let Charge { rules, key, tokens } = charge;
    let mut table = shards.try_lock(shard_of(shards, key))?;
    let decider = Decider::new(shards, clock);
    match decider.start_take(&mut table, charge, report) {
        Progress::Done { fits } => Ok(fits),
        // Only these copies go to memory, so the usual case keeps the originals in registers.
        progress => { decider }.finish_take(&mut { table }, rules, key, tokens, progress, report),
    }
}

#[inline(never)]
fn try_apply_all<S: Shards, R: Report>(
    shards: &S,
    clock: &Clock,
    action: Action,
    charges: &[Charge],
    report: &mut R,
) -> Result<bool, Blocked> {
    let mut tables = Tables::try_lock(shards, charges.iter().map(|charge| charge.key))?;
    let mut decider = Decider::new(shards, clock);
    for charge in charges {
        decider.sweep_if_due(tables.of(charge.key));
        if action.heeds_overrides() {
            decide::check_override(tables.of(charge.key), charge)?;
        }
    }
    let mut pass = |action: Action| {
        report.clear();
        let (mut all_fit, mut nth) = (true, 0);
        for charge in charges {
            let table = tables.of(charge.key);
            let access = table.access(charge.key);
            for rule in charge.rules {
                let order = action.op(nth, rule, charge.tokens);
                let outcome = decider.step(table, rule, charge.key, access, order);
                report.push(outcome);
                (all_fit, nth) = (all_fit && outcome.fits, nth + 1);
            }
        }
        all_fit
    };
    Ok(match action {
        Action::Peek | Action::Each(_) | Action::Override(_) | Action::Backfill(_) => pass(action),
        Action::Take | Action::Hold(_) => pass(Action::Peek) && pass(action),
        Action::Reset => {
            charges.iter().for_each(|charge| tables.of(charge.key).forget(charge.key));
            true
        }
    })
}

/// Takes `tokens` for each key in turn, locking the shards only once. Returns how many keys it
/// got through before one was blocked.
pub fn take_each<S: Shards>(
    shards: &S,
    clock: &Clock,
    rules: &[Rule],
    keys: &[Digest],
    tokens: u64,
    fits: &mut Vec<bool>,
) -> usize {
    clock::recent::refresh();
    let Ok(mut tables) = Tables::try_lock(shards, keys.iter().copied()) else { return 0 };
    // Looking every key up first lets the processor wait for many cache misses at once.
    if tables.locked.first_mut().is_some_and(|table| table.is_large()) {
        for &key in keys {
            let table = tables.of(key);
            rules.iter().for_each(|rule| _ = table.prefetch(Id::new(key, rule)));
        }
    }
    let (mut decider, before) = (Decider::new(shards, clock), fits.len());
    for &key in keys {
        let (table, charge) = (tables.of(key), Charge { rules, key, tokens });
        fits.push(match decider.start_take(table, charge, &mut ()) {
            Progress::Done { fits } => fits,
            progress => match decider.finish_take(table, rules, key, tokens, progress, &mut ()) {
                Ok(fits) => fits,
                Err(_) => break,
            },
        });
    }
    fits.len() - before
}

/// Locks one shard, and gives it with the time.
pub fn try_open<'a, S: Shards>(
    shards: &'a S,
    clock: &Clock,
    shard: usize,
) -> Result<(Table<S::Locked<'a>>, Micros), Busy> {
    clock::recent::refresh();
    let mut table = shards.try_lock(shard)?;
    let decider = Decider::new(shards, clock);
    decider.sweep_if_due(&mut table);
    Ok((table, decider.now))
}

/// The records that are live, and all that has been evicted. A shard whose holder has stopped is
/// left out.
pub fn stats(shards: &impl Shards, clock: &Clock) -> (u64, Evicted) {
    let live = (0..shards.count()).filter_map(|shard| {
        clock::recent::refresh();
        let mut table = wait_for(shards, || shards.try_lock(shard)).ok()?;
        table.live_records(Decider::new(shards, clock).now)
    });
    let [coarsened, dropped] = shards.evictions().map(|count| count.load(Relaxed));
    (live.sum(), Evicted { coarsened, dropped })
}

/// Several shards, locked together.
struct Tables<'a, S: Shards> {
    shards: &'a S,
    locked: SmallVec<Table<S::Locked<'a>>, 4>,
    /// For each shard, its place in `locked`.
    places: [u8; MAX_SHARDS],
}

impl<'a, S: Shards> Tables<'a, S> {
    /// Locks go in order, so that of two callers one always gets through.
    #[inline]
    fn try_lock(shards: &'a S, keys: impl Iterator<Item = Digest>) -> Result<Self, Busy> {
        let mut wanted = keys.fold(0u64, |set, key| set | 1 << shard_of(shards, key));
        let locked = SmallVec::with_capacity(wanted.count_ones() as usize);
        let mut tables = Tables { shards, locked, places: [0; MAX_SHARDS] };
        while wanted != 0 {
            let shard = wanted.trailing_zeros() as usize;
            tables.places[shard] = tables.locked.len() as u8;
            tables.locked.push(shards.try_lock(shard)?);
            wanted &= wanted - 1;
        }
        Ok(tables)
    }

    #[inline(always)]
    fn of(&mut self, key: Digest) -> &mut Table<S::Locked<'a>> {
        &mut self.locked[usize::from(self.places[shard_of(self.shards, key)])]
    }
}
