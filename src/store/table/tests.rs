use std::cell::Cell;
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use fastrand::Rng;

use super::*;
use crate::clock::SECOND;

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

    fn resize(&mut self, len: usize, _kept: usize) -> bool {
        len <= self.0.len()
    }
}

fn id(key: u64) -> Id {
    Id { key: Rng::with_seed(key).u64(..), rule: 1 << 20 }
}

fn read(table: &mut Table<File>, key: u64) -> Option<Vec<u64>> {
    let at = table.find(id(key))?;
    table.update(at, |state| Some((state.to_vec(), None)))
}

#[test]
fn a_death_at_any_point_leaves_every_key_whole() {
    let mut table = Table(File(vec![0; 8192]));
    let mut model: HashMap<u64, Vec<u64>> = HashMap::new();
    let mut random = Rng::with_seed(3);
    let mut deaths = 0;
    for round in 0..4000 {
        let key = random.u64(..60);
        let found = table.find(id(key)).filter(|_| random.bool());
        let mut state = vec![round; random.usize(3..40)];
        if found.is_some() {
            state = model[&key].clone();
            state[..3].fill(round);
        }
        NOTES_TO_LIVE.set(random.choice([0, 1, 2, 9, 40, 150, u64::MAX]).unwrap());
        let finished = catch_unwind(AssertUnwindSafe(|| match found {
            Some(at) => table.update(at, |stored| {
                stored.copy_from_slice(&state);
                Some((0, None))
            }),
            None => table.put(id(key), &state, Worth::new(SECOND, 1), 0),
        }));
        if let Ok(dropped) = finished {
            assert_eq!(dropped, Some(0));
            model.insert(key, state);
        } else {
            deaths += 1;
            // The one who takes over may die too.
            NOTES_TO_LIVE.set(random.u64(..4));
            let _ = catch_unwind(AssertUnwindSafe(|| table.recover()));
            NOTES_TO_LIVE.set(u64::MAX);
            table.recover().unwrap();
        }
        NOTES_TO_LIVE.set(u64::MAX);
        for key in 0..60 {
            assert_eq!(read(&mut table, key).as_ref(), model.get(&key), "round {round}");
        }
    }
    assert!(deaths > 1000);
}

#[test]
fn the_expired_go_first_then_the_least_used_then_the_newest() {
    let mut table = Table(File(vec![0; 1024]));
    let put = |table: &mut Table<File>, key, expires, used, now| {
        table.put(id(key), &[0; 3], Worth::new(expires, used), now).unwrap()
    };
    for key in 0..100 {
        put(&mut table, key, SECOND, 10, 0);
    }
    let dropped: u64 = (100..200).map(|key| put(&mut table, key, 9 * SECOND, 1, 2 * SECOND)).sum();
    assert_eq!(dropped, 0);
    put(&mut table, 200, 9 * SECOND, 2, 2 * SECOND);
    let dropped: u64 = (201..5000).map(|key| put(&mut table, key, 9 * SECOND, 1, 2 * SECOND)).sum();
    let held = (100..5000).filter(|key| table.find(id(*key)).is_some()).count();
    assert_eq!(dropped + held as u64, 4900);
    assert!((100..=200).chain([4999]).all(|key| table.find(id(key)).is_some()));
}

#[test]
fn no_content_panics_or_hangs() {
    let mut random = Rng::with_seed(5);
    let mut table = Table(File(vec![0; 512]));
    let mut faults = 0;
    for now in 0..100_000 {
        let place = random.usize(..512) >> random.u8(..6);
        table.0.0[place] = random.u64(..) >> random.choice([0, 30, 55, 58, 63]).unwrap();
        let key = random.u64(..40);
        read(&mut table, key);
        table.forget(Digest(id(key + 1).key, 0));
        let worked = match random.u8(..8) {
            0 => table.recover(),
            1 => table.sweep(0, now).map(drop),
            _ => table.put(id(key), &[1; 4], Worth::new(now + 50, 1), now).map(drop),
        };
        if worked.is_none() {
            faults += 1;
            table.clear();
        }
    }
    assert!(faults > 100);
}
