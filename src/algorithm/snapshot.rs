//! Rebuilding a key's state from what a remote store said of it.
//!
//! An outcome gives the whole state of a window, a weighted counter or a bucket. Of a log or of
//! slots it gives only a total. Those are rebuilt from the part that this machine took itself, and
//! the rest counts for as long as it possibly can.

use super::{LEASE, Op, count, instant, log, slots};
use crate::clock::Micros;
use crate::decision::{Outcome, Usage};
use crate::rule::{Kind, Rule};

/// For a log or slots: the time, the total, the time of the newest token, and whether the total may
/// be higher. For the others: the state.
pub type Snapshot = [u64; 4];

/// Whether `restore` needs a state with this machine's own takes.
pub fn needs_own_state(rule: &Rule) -> bool {
    rule.kind.is_log() || rule.kind == Kind::Concurrent
}

/// The snapshot of an outcome that has arrived at `now`, and for how long it matters.
pub fn of(rule: &Rule, outcome: &Outcome, now: Micros) -> (Snapshot, Micros) {
    let end = now.saturating_add(outcome.reset_after);
    let start = |end: Micros| now.min(end - rule.span) as u64;
    let snapshot = match outcome.receipt.usage {
        Usage::Window { used } => [start(end), end as u64, used, 0],
        Usage::Weighted { current, previous, left } => [start(now + left), current, previous, 0],
        Usage::Bucket { used, credit, refunded } => [now as u64, used, credit, refunded],
        _ => {
            let used = rule.limit.saturating_sub(outcome.remaining);
            [now as u64, used, start(end), u64::from(outcome.remaining == 0)]
        }
    };
    let is_held = rule.kind == Kind::Concurrent && outcome.reset_after > 0;
    (snapshot, if is_held { LEASE } else { outcome.reset_after })
}

/// The state at the snapshot, with `unsent` tokens more that the store had not heard of. `own` is
/// empty if this machine has taken nothing, and has the unsent tokens already.
pub fn restore(
    rule: &Rule,
    snapshot: Snapshot,
    own: &mut [u64],
    unsent: u64,
    now: Micros,
) -> Option<Vec<u64>> {
    let [then, used, newest, may_be_more] = snapshot;
    let (then, used) = (instant(then), count(used) + unsent);
    if rule.kind.is_log() {
        let most = if may_be_more == 0 { used } else { u64::MAX };
        return log::level(rule, own, then, used..=most, instant(newest));
    } else if rule.kind == Kind::Concurrent {
        return Some(slots::fill_up(own, then, used));
    }
    let mut state = snapshot[..super::fresh_words(rule)].to_vec();
    super::step(rule, &mut state, now, Op::Owe, unsent, false).map(|_| state)
}
