//! Applying operations to sharded tables, wherever their memory lies.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use smallvec::SmallVec;

use super::lock::persist;
use super::notice::{Event, Notices};
use super::table::{Id, Region, Table, Worth};
use super::{Action, Charge, Report, StoreError};
use crate::algorithm::{self, MAX_FRESH_WORDS, Op, Step};
use crate::clock::{Clock, Micros, NEVER};
use crate::decision::Outcome;
use crate::key::Digest;
use crate::rule::{Kind, Rule};

pub const MAX_SHARDS: usize = 64;
/// A shard has room for the longest log twice over, as it must while that is repacked.
pub const MIN_BYTES: u64 = 64 << 10;

/// Another caller holds this shard.
pub struct Busy(pub usize);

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
    /// For the part of reading the time that need not hold anyone up.
    fn before_locking(&self) {}
    fn try_lock(&self, shard: usize) -> Result<Table<Self::Locked<'_>>, Busy>;
    /// Looks at a busy shard before the next try, and fails if its holder will not let go.
    fn watch(&self, _: Busy, _: &mut Watchdog) -> Result<(), StoreError> {
        Ok(())
    }
    /// Never goes back from one holder of a shard to the next.
    fn now(&self) -> Micros;
    fn notices(&self) -> &Notices;
    /// How many live records it has evicted.
    fn dropped(&self) -> &AtomicU64;
    /// Not zero once any key has had an override.
    fn override_flag(&self) -> &AtomicU64;

    #[inline(always)]
    fn has_overrides(&self) -> bool {
        self.override_flag().load(Relaxed) != 0
    }

    #[inline(always)]
    fn count_evicted(&self, keys: u64) {
        if keys > 0 {
            self.notices().evicted(self.dropped().fetch_add(keys, Relaxed) + keys);
        }
    }
}

/// How many shards `bytes` are split into.
pub fn shard_count(bytes: u64) -> usize {
    1 << (bytes / (4 * MIN_BYTES)).clamp(1, MAX_SHARDS as u64).ilog2()
}

/// Tries until no shard is busy.
pub fn wait_for<T>(
    shards: &impl Shards,
    mut attempt: impl FnMut() -> Result<T, Busy>,
) -> Result<T, StoreError> {
    let mut watchdog = Watchdog::default();
    persist(|| match attempt() {
        Ok(done) => Some(Ok(done)),
        Err(busy) => shards.watch(busy, &mut watchdog).err().map(Err),
    })
}

/// Applies `action` to every charge or to none, unless a shard is busy. Never waits, so no order
/// of locks can deadlock and a stalled holder stalls only its own shards.
#[inline(always)]
pub fn try_apply<S: Shards, R: Report>(
    shards: &S,
    clock: &Clock,
    action: Action,
    charges: &[Charge],
    report: &mut R,
) -> Result<bool, Busy> {
    shards.before_locking();
    if let (Action::Take, [Charge { rules: [rule], key, tokens }]) = (action, charges) {
        let mut table = shards.try_lock(shard_of(shards, *key))?;
        return Ok(Visit::new(shards, clock).take(&mut table, rule, *key, *tokens, report));
    }
    try_apply_layers(shards, clock, action, charges, report)
}

#[inline(never)]
fn try_apply_layers<S: Shards, R: Report>(
    shards: &S,
    clock: &Clock,
    action: Action,
    charges: &[Charge],
    report: &mut R,
) -> Result<bool, Busy> {
    let mut tables = Tables::try_lock(shards, charges.iter().map(|charge| charge.key))?;
    let mut visit = Visit::new(shards, clock);
    let mut pass = |action: Action| {
        report.clear();
        let layers =
            charges.iter().flat_map(|charge| charge.rules.iter().map(move |rule| (charge, rule)));
        layers.enumerate().fold(true, |all_fit, (nth, (charge, rule))| {
            let (op, tokens) = action.op(nth, rule, charge.tokens);
            let outcome = visit.step(tables.of(charge.key), rule, charge.key, op, tokens);
            report.push(outcome);
            all_fit && outcome.fits
        })
    };
    Ok(match action {
        Action::Peek | Action::Each(_) | Action::Override(_) => pass(action),
        Action::Take | Action::Hold(_) => pass(Action::Peek) && pass(action),
        Action::Reset => {
            charges.iter().for_each(|charge| tables.of(charge.key).forget(charge.key));
            true
        }
    })
}

/// Takes `tokens` under one rule for each key in turn, in one stay under the locks.
pub fn try_take_each<S: Shards>(
    shards: &S,
    clock: &Clock,
    rule: &Rule,
    keys: &[Digest],
    tokens: u64,
    fits: &mut Vec<bool>,
) -> Result<(), Busy> {
    shards.before_locking();
    let mut tables = Tables::try_lock(shards, keys.iter().copied())?;
    // Looking every key up first lets the processor wait for many cache misses at once.
    if tables.locked.first_mut().is_some_and(|table| table.is_large()) {
        let found = keys.iter().filter_map(|&key| tables.of(key).find(Id::new(key, rule)));
        std::hint::black_box(found.count());
    }
    let mut visit = Visit::new(shards, clock);
    for &key in keys {
        fits.push(visit.take(tables.of(key), rule, key, tokens, &mut ()));
    }
    Ok(())
}

/// The records that are live, and those that were dropped while they were. A shard whose holder
/// has stopped is left out.
pub fn census(shards: &impl Shards, clock: &Clock) -> (u64, u64) {
    let live = (0..shards.count()).filter_map(|shard| {
        shards.before_locking();
        wait_for(shards, || shards.try_lock(shard)).ok()?.live_records(now(shards, clock))
    });
    (live.sum(), shards.dropped().load(Relaxed))
}

/// Several shards, locked together.
struct Tables<'a, S: Shards> {
    shards: &'a S,
    locked: SmallVec<[Table<S::Locked<'a>>; 4]>,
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

#[inline(always)]
pub fn shard_of(shards: &impl Shards, key: Digest) -> usize {
    key.1 as usize & (shards.count() - 1)
}

/// The time, for a caller that holds a shard.
pub fn now(shards: &impl Shards, clock: &Clock) -> Micros {
    Visit::new(shards, clock).now
}

/// One stay under the locks. The time is read there, so that no later caller has an earlier one.
struct Visit<'a, S> {
    shards: &'a S,
    clock: &'a Clock,
    now: Micros,
    date: Option<Micros>,
}

impl<'a, S: Shards> Visit<'a, S> {
    #[inline(always)]
    fn new(shards: &'a S, clock: &'a Clock) -> Self {
        match clock {
            Clock::Steady => Visit { shards, clock, now: shards.now(), date: None },
            Clock::Given(time) => {
                let now = time.now();
                Visit { shards, clock, now, date: Some(now) }
            }
        }
    }

    /// `step` for a take, with the usual case kept small enough to stay in registers: a known key,
    /// on the store's time, in a shard that is not due for a sweep.
    #[inline(always)]
    fn take<R: Report>(
        &mut self,
        table: &mut Table<S::Locked<'_>>,
        rule: &Rule,
        key: Digest,
        tokens: u64,
        report: &mut R,
    ) -> bool {
        let id = Id::new(key, rule);
        if !matches!(rule.kind, Kind::Calendar | Kind::CalendarMonths | Kind::Concurrent)
            && !table.is_due(self.now)
            && let Some(at) = table.find(id)
            && let Some((step, worth)) =
                self.update(table, at, rule, self.now, (Op::Take, tokens), R::DETAILS)
        {
            if let (true, Some(worth)) = (step.cramped, worth) {
                // If the shard is damaged, the next step finds that out.
                self.repack(table, rule, id, self.now, at, worth);
            }
            report.push(step.outcome);
            return step.outcome.fits;
        }
        let outcome = self.step(table, rule, key, Op::Take, tokens);
        report.push(outcome);
        outcome.fits
    }

    #[inline(never)]
    fn step(
        &mut self,
        table: &mut Table<S::Locked<'_>>,
        rule: &Rule,
        key: Digest,
        op: Op,
        tokens: u64,
    ) -> Outcome {
        let time = match rule.kind {
            Kind::Calendar | Kind::CalendarMonths => {
                *self.date.get_or_insert_with(|| self.clock.wall())
            }
            // Leases are renewed in real time, whatever clock the limiter has.
            Kind::Concurrent => self.shards.now(),
            _ => self.now,
        };
        // A damaged shard is emptied, after which the step cannot fail.
        for _ in 0..2 {
            match self.try_step(table, rule, Id::new(key, rule), time, (op, tokens)) {
                Some(outcome) => return outcome,
                None => table.clear(),
            }
            self.shards.notices().note(Event::Damaged);
        }
        Outcome::default()
    }

    #[inline(always)]
    fn try_step(
        &self,
        table: &mut Table<S::Locked<'_>>,
        rule: &Rule,
        id: Id,
        time: Micros,
        (op, tokens): (Op, u64),
    ) -> Option<Outcome> {
        if table.is_due(self.now) {
            self.shards.count_evicted(table.sweep(0, self.now)?);
        }
        let Some(at) = table.find(id) else {
            let state = &mut [0; MAX_FRESH_WORDS][..algorithm::fresh_words(rule)];
            let step = algorithm::step(rule, state, time, op, tokens, true)?;
            if let Some(worth) = self.worth(rule, &step).filter(|_| step.outcome.reset_after > 0) {
                self.shards.count_evicted(table.put(id, state, worth, self.now)?);
            }
            return Some(step.outcome);
        };
        let (step, worth) = self.update(table, at, rule, time, (op, tokens), true)?;
        if let (true, Some(worth)) = (step.cramped, worth) {
            self.repack(table, rule, id, time, at, worth)?;
        }
        Some(step.outcome)
    }

    #[inline(always)]
    fn update(
        &self,
        table: &mut Table<S::Locked<'_>>,
        at: usize,
        rule: &Rule,
        time: Micros,
        (op, tokens): (Op, u64),
        details: bool,
    ) -> Option<(Step, Option<Worth>)> {
        table.update(
            at,
            #[inline(always)]
            |state| {
                let step = algorithm::step(rule, state, time, op, tokens, details)?;
                let worth = self.worth(rule, &step);
                Some(((step, worth), worth))
            },
        )
    }

    #[inline(never)]
    fn repack(
        &self,
        table: &mut Table<S::Locked<'_>>,
        rule: &Rule,
        id: Id,
        time: Micros,
        at: usize,
        worth: Worth,
    ) -> Option<()> {
        let state =
            table.update(at, |state| Some((algorithm::repack(rule, state, time)?, None)))?;
        self.shards.count_evicted(table.put(id, &state, worth, self.now)?);
        Some(())
    }

    #[inline(always)]
    fn worth(&self, rule: &Rule, step: &Step) -> Option<Worth> {
        let expires = match (step.keep_for?, rule.kind, self.clock) {
            (1.., Kind::Concurrent, Clock::Given(_)) => NEVER,
            (keep_for, ..) => self.now + keep_for,
        };
        Some(Worth::new(expires, rule.share_used(step.outcome.remaining)))
    }
}
