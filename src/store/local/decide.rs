//! Running the algorithms on the records of shards that are locked.

use super::{Blocked, Shards};
use crate::algorithm::{self, MAX_FRESH_WORDS, Op, Step, shortcut};
use crate::clock::{Clock, Micros};
use crate::decision::Outcome;
use crate::key::Digest;
use crate::rule::{Kind, Rule};
use crate::store::notice::Event;
use crate::store::table::{Access, Fixed, Id, Open, Region, Table, Usage};
use crate::store::{Charge, Report};

/// Lasts while a call holds its locks. The time is read then, so no later call has an earlier one.
pub struct Decider<'a, S> {
    shards: &'a S,
    clock: &'a Clock,
    pub now: Micros,
    date: Option<Micros>,
}

#[inline(always)]
pub fn check_override(table: &mut Table<impl Region>, charge: &Charge) -> Result<(), Blocked> {
    match table.override_of(charge.key).is_some() && charge.rules[0].overriding.is_none() {
        true => Err(Blocked::ByAnOverride),
        false => Ok(()),
    }
}

impl<'a, S: Shards> Decider<'a, S> {
    #[inline(always)]
    pub fn new(shards: &'a S, clock: &'a Clock) -> Self {
        match clock {
            Clock::Steady => Decider { shards, clock, now: shards.now(), date: None },
            Clock::Given(time) => {
                let now = time.now();
                Decider { shards, clock, now, date: Some(now) }
            }
        }
    }

    /// Comes before any other use of a shard's index.
    #[inline(always)]
    pub fn sweep_if_due(&self, table: &mut Table<impl Region>) {
        if table.is_due(self.now) {
            sweep(self.shards, table, self.now);
        }
    }

    /// The first half of a take for one key, which is all of it in the usual case: one rule, a key
    /// that is known and has no override, and a shard that needs no sweep.
    #[inline(always)]
    pub fn start_take(
        &self,
        table: &mut Table<impl Region>,
        charge: Charge,
        report: &mut impl Report,
    ) -> Progress {
        if let [rule] = charge.rules
            && let Some(mut table) = table.fixed()
            && !table.is_due(self.now)
            && table.override_of(charge.key).is_none()
        {
            let access = table.access(charge.key);
            return step_known::<true, _>(
                table,
                rule,
                charge.key,
                access,
                self.now,
                charge.tokens,
                report,
            );
        }
        Progress::NotStarted
    }

    /// The second half. With several rules it is only for callers that want no details.
    #[inline(never)]
    pub fn finish_take(
        &mut self,
        table: &mut Table<impl Region>,
        rules: &[Rule],
        key: Digest,
        tokens: u64,
        progress: Progress,
        report: &mut impl Report,
    ) -> Result<bool, Blocked> {
        if let Some(fits) = self.finish_step(table, &rules[0], key, progress) {
            return Ok(fits);
        }
        self.sweep_if_due(table);
        check_override(table, &Charge { rules, key, tokens })?;
        let access = table.access(key);
        if let [rule] = rules {
            let outcome = self.step(table, rule, key, access, (Op::Take, tokens));
            report.push(outcome);
            return Ok(outcome.fits);
        }
        // The last rule need not be checked first, since a take that does not fit changes nothing.
        // Every rule is looked at even after a refusal, so that its record counts as seen.
        let mut all_fit = true;
        for (nth, rule) in rules.iter().enumerate() {
            if nth + 1 < rules.len() || !all_fit {
                all_fit &= self.fits::<false>(table, rule, key, access, tokens);
            }
        }
        for rule in rules.iter().rev() {
            all_fit = all_fit && self.fits::<true>(table, rule, key, access, tokens);
        }
        Ok(all_fit)
    }

    /// A take or a peek, with no details.
    #[inline(always)]
    fn fits<const TAKES: bool>(
        &mut self,
        table: &mut Table<impl Region>,
        rule: &Rule,
        key: Digest,
        access: Access,
        tokens: u64,
    ) -> bool {
        let progress = match table.fixed().filter(|_| keeps_the_stores_time(rule)) {
            Some(table) => {
                step_known::<TAKES, _>(table, rule, key, access, self.now, tokens, &mut ())
            }
            None => Progress::NotStarted,
        };
        match self.finish_step(table, rule, key, progress) {
            Some(fits) => fits,
            None => self.step(table, rule, key, access, (op(TAKES), tokens)).fits,
        }
    }

    /// Whether the tokens fitted, if the step was made.
    #[inline(always)]
    fn finish_step(
        &self,
        table: &mut Table<impl Region>,
        rule: &Rule,
        key: Digest,
        progress: Progress,
    ) -> Option<bool> {
        match progress {
            Progress::Done { fits } => Some(fits),
            Progress::NeedsRepack { fits } => {
                repack(self.shards, table, rule, Id::new(key, rule), self.now, self.now);
                Some(fits)
            }
            Progress::NotStarted => None,
        }
    }

    /// The time that `rule` goes by.
    #[inline(always)]
    pub fn time_for(&mut self, rule: &Rule) -> Micros {
        match rule.kind {
            Kind::Calendar | Kind::CalendarMonths => {
                *self.date.get_or_insert_with(|| self.clock.wall())
            }
            // Leases are renewed in real time, whatever clock the limiter has.
            Kind::Concurrent => self.shards.now(),
            _ => self.now,
        }
    }

    /// Any operation under any rule, with all the details.
    #[inline(never)]
    pub fn step(
        &mut self,
        table: &mut Table<impl Region>,
        rule: &Rule,
        key: Digest,
        access: Access,
        order: (Op, u64),
    ) -> Outcome {
        let time = self.time_for(rule);
        // A damaged shard is emptied, after which the step cannot fail.
        for _ in 0..2 {
            match self.try_step(table, rule, Id::new(key, rule), access, time, order) {
                Some(outcome) => return outcome,
                None => start_afresh(self.shards, table),
            }
        }
        Outcome::default()
    }

    #[inline(always)]
    fn try_step(
        &self,
        table: &mut Table<impl Region>,
        rule: &Rule,
        id: Id,
        access: Access,
        time: Micros,
        (op, tokens): (Op, u64),
    ) -> Option<Outcome> {
        let mut fresh = [0; MAX_FRESH_WORDS];
        let mut record = match table.find(id) {
            Some(record) => Some(table.open(record, access)?),
            None => None,
        };
        let state = match &mut record {
            Some(record) => record.state(),
            None => &mut fresh[..algorithm::fresh_words(rule)],
        };
        let mut step = algorithm::step(rule, state, time, op, tokens, true)?;
        // A given clock may run ahead of the real time that leases keep.
        if let (Some(1..), Kind::Concurrent, Clock::Given(_)) =
            (step.keep_for, rule.kind, self.clock)
        {
            step.keep_for = Some(1 << 60);
        }
        let Some(usage) = usage(rule, &step, self.now) else { return Some(step.outcome) };
        let is_known = record.as_mut().map(|record| record.set_usage(usage)).is_some();
        drop(record);
        if !is_known && step.outcome.reset_after > 0 {
            let state = &fresh[..algorithm::fresh_words(rule)];
            self.shards.count_evicted(table.put(id, state, (usage, access), self.now)?);
        }
        if step.needs_repack {
            repack(self.shards, table, rule, id, time, self.now);
        }
        Some(step.outcome)
    }
}

/// How far `step_known` got.
#[derive(Clone, Copy)]
pub enum Progress {
    Done { fits: bool },
    NeedsRepack { fits: bool },
    NotStarted,
}

#[inline(always)]
fn keeps_the_stores_time(rule: &Rule) -> bool {
    !matches!(rule.kind, Kind::Calendar | Kind::CalendarMonths | Kind::Concurrent)
}

const fn op(takes: bool) -> Op {
    if takes { Op::Take } else { Op::Peek }
}

/// The usual cases of `Decider::step`: a take or a peek for a known key, on the store's time.
#[inline(always)]
fn step_known<const TAKES: bool, R: Report>(
    mut table: Table<Fixed<impl Region>>,
    rule: &Rule,
    key: Digest,
    access: Access,
    now: Micros,
    tokens: u64,
    report: &mut R,
) -> Progress {
    let Some(record) = table.find(Id::new(key, rule)) else { return Progress::NotStarted };
    let Some(mut record) = table.open(record, access) else { return Progress::NotStarted };
    if tokens == 1
        && !R::DETAILS
        && let Some(step) = shortcut::step(rule, record.state(), now, TAKES)
    {
        return conclude(&mut record, rule, now, step, report);
    }
    step_any::<TAKES, _>(record, rule, now, tokens, report).unwrap_or(Progress::NotStarted)
}

#[inline(never)]
fn step_any<const TAKES: bool, R: Report>(
    mut record: Open<impl Region>,
    rule: &Rule,
    now: Micros,
    tokens: u64,
    report: &mut R,
) -> Option<Progress> {
    keeps_the_stores_time(rule).then_some(())?;
    let step = algorithm::step(rule, record.state(), now, op(TAKES), tokens, R::DETAILS)?;
    Some(conclude(&mut record, rule, now, step, report))
}

#[inline(always)]
fn conclude(
    record: &mut Open<impl Region>,
    rule: &Rule,
    now: Micros,
    step: Step,
    report: &mut impl Report,
) -> Progress {
    if let Some(usage) = usage(rule, &step, now) {
        record.set_usage(usage);
    }
    report.push(step.outcome);
    let fits = step.outcome.fits;
    if step.needs_repack { Progress::NeedsRepack { fits } } else { Progress::Done { fits } }
}

/// What the record is to say after a step, if that changed it.
#[inline(always)]
fn usage(rule: &Rule, step: &Step, now: Micros) -> Option<Usage> {
    Some(Usage::new(now + step.keep_for?, rule.share_used(step.outcome.remaining)))
}

#[cold]
fn sweep(shards: &impl Shards, table: &mut Table<impl Region>, now: Micros) {
    match table.sweep(0, now) {
        Some(evicted) => shards.count_evicted(evicted),
        None => start_afresh(shards, table),
    }
}

/// Moves a state to a record with room to grow. `time` is its rule's, and `now` the store's.
#[cold]
fn repack(
    shards: &impl Shards,
    table: &mut Table<impl Region>,
    rule: &Rule,
    id: Id,
    time: Micros,
    now: Micros,
) {
    match table.repack(id, now, |state| algorithm::repack(rule, state, time)) {
        Some(evicted) => shards.count_evicted(evicted),
        None => start_afresh(shards, table),
    }
}

#[cold]
fn start_afresh(shards: &impl Shards, table: &mut Table<impl Region>) {
    table.clear();
    shards.notices().note(Event::Damaged);
}
