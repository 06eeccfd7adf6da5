use std::cell::Cell;
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use fastrand::Rng;

use super::*;
use crate::algorithm::{self, Op};
use crate::clock::SECOND;
use crate::key::Key;
use crate::rule::{Kind, Rule};

thread_local!(static NOTES_TO_LIVE: Cell<u64> = const { Cell::new(u64::MAX) });

/// Stands in for a kill, just before the journal's next note.
pub fn maybe_die() {
    if NOTES_TO_LIVE.replace(NOTES_TO_LIVE.get().wrapping_sub(1)) == 0 {
        resume_unwind(Box::new(()));
    }
}

struct File(Vec<u64>);

impl Region for File {
    const DURABLE: bool = true;

    fn words(&mut self) -> &mut [u64] {
        &mut self.0
    }

    fn max_words(&self) -> usize {
        self.0.len()
    }

    fn resize(&mut self, from: usize, to: usize) -> bool {
        from < to
    }
}

fn digest(limit: u64, key: u64) -> Digest {
    Digest::new(limit << 48, 0).of(&Key::text(&key.to_le_bytes()[..]))
}

fn id(key: Digest) -> Id {
    Id::of_mixed(key.0, key.1, false)
}

impl Table<File> {
    fn of(words: usize) -> Self {
        Table(File(vec![0; words]))
    }

    fn read(&mut self, id: Id) -> Option<Vec<u64>> {
        let record = self.find(id)?;
        Some(self.0.0.get(record)?.get(record::HEAD..)?.to_vec())
    }

    /// Adds a record of three words that lasts an hour. Returns how many others were dropped.
    fn add(&mut self, key: Digest, share: u16, now: Micros) -> u64 {
        let marks = (Usage::new(now + 3600 * SECOND, share), self.access(key));
        self.put(id(key), &[0; 3], marks, now).unwrap().dropped
    }

    fn has(&mut self, key: Digest) -> bool {
        self.find(id(key)).is_some()
    }

    /// Runs `work`, which may die at a note. Returns whether it lived.
    fn risk(&mut self, random: &mut Rng, work: impl FnOnce(&mut Self)) -> bool {
        NOTES_TO_LIVE.set(random.choice([0, 1, 2, 3, 5, 9, 40, 150, u64::MAX, u64::MAX]).unwrap());
        let has_lived = catch_unwind(AssertUnwindSafe(|| work(self))).is_ok();
        if !has_lived {
            // The one who takes over may die too.
            NOTES_TO_LIVE.set(random.u64(..9));
            _ = catch_unwind(AssertUnwindSafe(|| self.recover().and_then(|()| self.sweep(0, 0))));
        }
        NOTES_TO_LIVE.set(u64::MAX);
        if !has_lived {
            self.recover().unwrap();
            assert!(self.is_due(0));
            assert_eq!(self.sweep(0, 0).unwrap().dropped, 0);
        }
        has_lived
    }
}

#[test]
fn a_death_at_any_point_leaves_every_key_whole() {
    let (mut table, mut random) = (Table::of(8192), Rng::with_seed(3));
    let mut model: HashMap<u64, Vec<u64>> = HashMap::new();
    let mut deaths = 0;
    for round in 0..4000 {
        let nth = random.u64(..60);
        let key = digest(0, nth);
        let found = table.find(id(key)).filter(|_| random.bool());
        let mut state = vec![round; random.usize(3..40)];
        if found.is_some() {
            state = model[&nth].clone();
            state[..3].fill(round);
        }
        let access = table.access(key);
        let has_lived = table.risk(&mut random, |table| match found {
            Some(record) => table.open(record, access).unwrap().state().copy_from_slice(&state),
            None => {
                let evicted = table.put(id(key), &state, (Usage::new(SECOND, 1), access), 0);
                assert_eq!(evicted, Some(Evicted::default()));
            }
        });
        deaths += u32::from(!has_lived);
        model.extend(has_lived.then_some((nth, state)));
        for nth in 0..60 {
            assert_eq!(table.read(id(digest(0, nth))).as_ref(), model.get(&nth), "round {round}");
        }
    }
    assert!(deaths > 800, "{deaths}");
}

#[test]
fn a_death_while_logs_are_coarsened_loses_no_token() {
    let rule = Rule::new(Kind::SlidingLog, 400, 3600 * SECOND, String::new()).unwrap();
    let mut log = vec![0; algorithm::fresh_words(&rule)];
    for second in 0..400 {
        let step = algorithm::step(&rule, &mut log, second * SECOND, Op::Take, 1, false).unwrap();
        if step.needs_repack {
            log = algorithm::repack(&rule, &mut log, second * SECOND).unwrap();
        }
    }
    let (mut random, mut deaths) = (Rng::with_seed(4), 0);
    for _ in 0..40 {
        let (mut table, mut stored) = (Table::of(8192), Vec::new());
        for key in (0..100).map(|nth| digest(0, nth)) {
            let (id, marks) =
                (Id::new(key, &rule), (Usage::new(4000 * SECOND, 1), table.access(key)));
            match table.risk(&mut random, |table| _ = table.put(id, &log, marks, 0).unwrap()) {
                true => stored.push(id),
                false => deaths += 1,
            }
        }
        assert!(stored.len() * log.len() > 8192, "they do not fit as they are");
        for id in stored {
            let state = &mut table.read(id).unwrap();
            let step = algorithm::step(&rule, state, 3599 * SECOND, Op::Peek, 0, true).unwrap();
            assert_eq!((step.outcome.remaining, step.outcome.reset_after), (0, 400 * SECOND));
        }
    }
    assert!(deaths > 800, "{deaths}");
}

#[test]
fn the_expired_go_first_and_then_the_least_used() {
    let (mut table, later) = (Table::of(2048), 3601 * SECOND);
    (0..200).for_each(|nth| _ = table.add(digest(0, nth), 10, 0));
    let dropped: u64 = (200..300).map(|nth| table.add(digest(0, nth), 2, later)).sum();
    assert_eq!(dropped, 0);
    let dropped: u64 = (300..5000).map(|nth| table.add(digest(0, nth), 1, later)).sum();
    let held = (200..5000).filter(|nth| table.has(digest(0, *nth))).count();
    assert_eq!(dropped + held as u64, 4800);
    assert!((200..300).all(|nth| table.has(digest(0, nth))));
}

#[test]
fn the_last_keys_seen_stay_however_little_they_have_used() {
    let mut table = Table::of(8192);
    let client = digest(0, u64::MAX);
    table.add(client, 1, 0);
    for nth in 0..20_000 {
        table.add(digest(0, nth), 9, 0);
        if nth % 150 == 0 {
            let (record, access) = (table.find(id(client)).unwrap(), table.access(client));
            table.open(record, access).unwrap();
        }
    }
    assert!((19_850..20_000).all(|nth| table.has(digest(0, nth))));
}

#[test]
fn a_flood_takes_only_from_limits_that_are_over_their_share() {
    let mut table = Table::of(8192);
    (0..200).for_each(|nth| _ = table.add(digest(1, nth), 1, 0));
    (0..600).for_each(|nth| _ = table.add(digest(2, nth), 1, 0));
    (0..20_000).for_each(|nth| _ = table.add(digest(3, nth), 9, 0));
    let mut held = |limit| (0..20_000).filter(|nth| table.has(digest(limit, *nth))).count();
    // Seven eighths of the shard hold about 880 records, and the small limit leaves 680 of them.
    assert_eq!(held(1), 200);
    assert!((330..350).contains(&held(2)), "{}", held(2));
}

#[test]
fn an_override_outlasts_floods_and_resets() {
    let (mut table, key) = (Table::of(2048), digest(0, u64::MAX));
    table.put_override(key, &[7; 3], 0).unwrap();
    table.add(key, 1, 0);
    table.forget(key);
    assert!(!table.has(key));
    (0..5000).for_each(|nth| _ = table.add(digest(0, nth), u16::MAX, 0));
    assert_eq!(table.override_of(key), Some(&[7; 3][..]));
    table.remove(Id::of_override(key));
    assert_eq!(table.override_of(key), None);
}

#[test]
fn no_content_panics_or_hangs() {
    let (mut table, mut random) = (Table::of(512), Rng::with_seed(5));
    let mut faults = 0;
    for now in 0..300_000 {
        let place = random.usize(..512) >> random.u8(..6);
        table.0.0[place] = random.u64(..) >> random.choice([0, 0, 30, 55, 58, 63]).unwrap();
        let key = digest(random.u64(..3), random.u64(..40));
        let (id, access) = (Id::of_mixed(key.0, key.1, random.bool()), table.access(key));
        if let Some(mut record) = table.find(id).and_then(|record| table.open(record, access)) {
            record.state()[0] = 1;
        }
        table.override_of(key);
        table.forget(digest(0, random.u64(..40)));
        let state = [(); 9].map(|()| random.u64(..) >> random.u8(..64));
        let worked = match random.u8(..12) {
            0 => table.recover(),
            1 => table.sweep(0, now).map(drop),
            2 => table.put_override(key, &state, now).map(drop),
            _ => table.put(id, &state, (Usage::new(now + 5000, 1), access), now).map(drop),
        };
        if worked.is_none() {
            faults += 1;
            table.clear();
        }
    }
    assert!(faults > 100);
}
