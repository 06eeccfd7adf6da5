//! The two usual ways in which one token meets a sliding log, in a third of the instructions.
//!
//! Each gives up, with nothing changed, at anything unusual and wherever the log would then need a
//! repack. A test holds them equal to the general step.

use super::entries::Shape;
use super::{HEAD_WORDS, max_entries};
use crate::algorithm::Step;
use crate::clock::Micros;
use crate::decision::Outcome;
use crate::rule::{Kind, Rule};

/// A take of one token, or a peek at one, with no details.
#[inline(always)]
pub fn step(rule: &Rule, state: &mut [u64], now: Micros, takes: bool) -> Option<Step> {
    let shape = Shape::of(state).filter(|_| rule.kind == Kind::SlidingLog)?;
    let (head, ring) = state.split_first_chunk_mut()?;
    let (fits, used) = match (now as u64).wrapping_sub(head[0]) {
        age if age < rule.span as u64 && shape.is_plain() => {
            on_plain_times(rule, head, bytemuck::cast_slice_mut(ring), shape, age, takes)?
        }
        0 => in_the_same_microsecond(rule, head, shape, takes)?,
        _ => return None,
    };
    let outcome =
        Outcome { fits, remaining: rule.limit.saturating_sub(used), ..Outcome::default() };
    Some(Step { outcome, keep_for: (takes && fits).then_some(rule.span), needs_repack: false })
}

/// The log is exact, its ring is a 32-bit time for each token, and its newest entry is `age` old.
#[inline(always)]
fn on_plain_times(
    rule: &Rule,
    [newest, stored_used, _, shape_word]: &mut [u64; HEAD_WORDS],
    ring: &mut [u32],
    shape: Shape,
    age: u64,
    takes: bool,
) -> Option<(bool, u64)> {
    let ((mut first, mut older), mut used) = (shape.ring(), *stored_used as usize);
    (older < used && used <= ring.len()).then_some(())?;
    while older > 0 {
        let before_newest = (*newest as u32).wrapping_sub(u32::from_le(*ring.get(first)?));
        if age + u64::from(before_newest) < rule.span as u64 {
            break;
        }
        first = if first + 1 < ring.len() { first + 1 } else { 0 };
        (older, used) = (older - 1, used - 1);
    }
    let fits = (used as u64) < rule.limit;
    if !(takes && fits) {
        return Some((fits, used as u64));
    }
    (used < ring.len() && used < max_entries(Kind::SlidingLog)).then_some(())?;
    while age > 0 && older < used {
        let end =
            if first + older < ring.len() { first + older } else { first + older - ring.len() };
        *ring.get_mut(end)? = (*newest as u32).to_le();
        older += 1;
    }
    (*newest, *stored_used) = (newest.wrapping_add(age), used as u64 + 1);
    *shape_word = shape.with_ring(first, older).word();
    Some((true, *stored_used))
}

/// A very busy key. Nothing has expired since its last take, and the token joins the newest entry.
#[inline(always)]
fn in_the_same_microsecond(
    rule: &Rule,
    [_, used, ..]: &mut [u64; HEAD_WORDS],
    shape: Shape,
    takes: bool,
) -> Option<(bool, u64)> {
    let fits = *used < rule.limit;
    if takes && fits {
        (*used < shape.widths().most_tokens()).then_some(())?;
        *used += 1;
    }
    Some((fits, *used))
}
