//! Concurrency. The state is the time, then `[holder, slots, lease end]` for each process.
//!
//! A holder renews its lease while it has slots, so those of a process that dies come back.

use super::{Op, Step, count, instant};
use crate::clock::{Micros, NEVER, SECOND};
use crate::decision::{Outcome, Receipt, Usage};
use crate::rule::Rule;

pub const LEASE: Micros = 10 * SECOND;
pub const FRESH_WORDS: usize = 7;
/// Nobody knows when a slot will be freed.
const HINT: Micros = SECOND;

#[inline(always)]
pub fn step(rule: &Rule, state: &mut [u64], now: Micros, op: Op, slots: u64) -> Option<Step> {
    let (time, entries) = state.split_first_mut()?;
    let (entries, _) = entries.as_chunks_mut::<3>();
    *time = now as u64;
    for [_, held, until] in entries.iter_mut() {
        *held = if instant(*until) > now { count(*held) } else { 0 };
        *until = instant(*until).min(now + LEASE) as u64;
    }
    let total =
        |entries: &[[u64; 3]]| entries.iter().fold(0u64, |sum, entry| sum.saturating_add(entry[1]));
    let room = rule.limit.checked_sub(slots).filter(|_| rule.limit > 0);
    let fits = room.is_some_and(|room| total(entries) <= room);

    let holder = match op {
        Op::Hold(holder) | Op::Renew(holder) => holder,
        Op::Refund(receipt) => receipt.usage.holder(),
        _ => 0,
    };
    let own = entries.iter().position(|&[id, held, _]| id == holder && held > 0);
    let free = entries.iter().position(|&[_, held, _]| held == 0);
    let lease_end = (now + LEASE) as u64;
    let mut changed = true;
    let takes = match op {
        Op::Hold(_) => fits,
        Op::Renew(_) => own.or(free).is_some(),
        _ => false,
    };
    match (op, own) {
        _ if takes && slots > 0 => {
            // With no room for an entry, the slots go to another holder, whose lease ends them.
            let entry = entries.get_mut(own.or(free).unwrap_or(0))?;
            *entry = [
                if entry[1] == 0 { holder } else { entry[0] },
                entry[1].saturating_add(slots),
                lease_end,
            ];
        }
        (Op::Renew(_), Some(own)) => entries[own][2] = lease_end,
        (Op::Refund(_), Some(own)) => entries[own][1] = entries[own][1].saturating_sub(slots),
        _ => changed = false,
    }

    let used = total(entries);
    let own = entries.iter().find(|&&[id, held, _]| id == holder && held > 0);
    let outcome = Outcome {
        fits,
        remaining: rule.limit.saturating_sub(used),
        retry_after: if fits { 0 } else { room.map_or(NEVER, |_| HINT) },
        reset_after: if used > 0 { HINT } else { 0 },
        receipt: Receipt {
            at: now,
            usage: Usage::Slots { holder, held: own.map_or(0, |own| own[1]) },
        },
        ..Outcome::default()
    };
    let keep_for = changed.then_some(if used > 0 { LEASE } else { 0 });
    Some(Step { outcome, keep_for, needs_repack: entries.iter().all(|entry| entry[1] > 0) })
}

/// The same state, with room for more holders.
pub fn repack(state: &[u64]) -> Vec<u64> {
    let mut packed = state.to_vec();
    packed.resize(state.len() + (state.len() / 3 * 3).min(96), 0);
    packed
}

/// The slots in `own` as they were `then`, and enough of an unknown holder's to make `used`.
pub fn fill_up(own: &[u64], then: Micros, used: u64) -> Vec<u64> {
    let entries = own.get(1..).unwrap_or_default().as_chunks::<3>().0.iter();
    let held: Vec<_> =
        entries.filter(|[_, held, until]| *held > 0 && instant(*until) > then).collect();
    let others = held.iter().fold(used, |others, entry| others.saturating_sub(entry[1]));
    let added = [0, others, (then + LEASE) as u64, 0, 0, 0];
    [then as u64].into_iter().chain(held.into_iter().flatten().copied()).chain(added).collect()
}
