//! Saving, restoring and resetting all of a private store's counts.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::clocked_store::{ClockedStore, outcome};
use super::counters::{WindowKind, rule_spec};
use super::key_index::KeyIndex;
use crate::clock::Micros;
use crate::decision::Usage;
use crate::key::Digest;
use crate::rule::{MAX_AMOUNT, Rule};
use crate::store::Action;

/// A time, a key's digest, a kind, a span and the tokens to take.
type SavedCharge = (Micros, u64, u64, u8, Micros, u64);
/// The root digest, the generation, and the charges that rebuild each count. Pickles hold this.
pub type Snapshot = (u64, u64, u64, Vec<SavedCharge>);

pub fn take(
    py: Python<'_>,
    clocked: &ClockedStore,
    root: Digest,
    generation: u64,
) -> PyResult<Snapshot> {
    clocked.read_clock(py)?;
    let mut all = Vec::new();
    for (key, known) in clocked.key_index.iter().flat_map(KeyIndex::keys) {
        let (kind, span) = (known.rule.kind, known.rule.span);
        let found = charges(py, clocked, &rule_spec(kind, MAX_AMOUNT, span)?.rule, key)?;
        let found = found.into_iter().filter(|(_, tokens)| *tokens > 0);
        all.extend(found.map(|(at, tokens)| (at, key.0, key.1, kind as u8, span, tokens)));
    }
    all.sort_unstable();
    Ok((root.0, root.1, generation, all))
}

/// Returns the times and amounts that rebuild one key's count. `rule` must have the greatest
/// limit, so that any count can be read from it.
fn charges(
    py: Python<'_>,
    clocked: &ClockedStore,
    rule: &Rule,
    key: Digest,
) -> PyResult<Vec<(Micros, u64)>> {
    let peek = |tokens| outcome(py, &clocked.on_user_clock, Action::Peek, rule, key, tokens);
    let found = peek(0)?;
    let a_span_ago = found.receipt.at - rule.span;
    match found.receipt.usage {
        Usage::Window { used } => return Ok(vec![(a_span_ago + found.reset_after, used)]),
        Usage::Weighted { current, previous, left } => {
            let start = a_span_ago + left;
            return Ok(vec![(start - rule.span, previous), (start, current)]);
        }
        _ => {}
    }
    // A peek shows when a log's nth oldest token was admitted. A run of tokens is split in half
    // until its first and last token have the same time.
    let admitted_at =
        |nth| peek(found.remaining + nth).map(|it| it.receipt.at + it.retry_after - rule.span);
    let (mut entries, mut runs) = (Vec::new(), vec![(1, MAX_AMOUNT - found.remaining)]);
    while let Some((first, last)) = runs.pop().filter(|(first, last)| first <= last) {
        match admitted_at(last)? {
            at if first == last || at == admitted_at(first)? => {
                entries.push((at, last - first + 1))
            }
            _ => runs.extend([(first, first.midpoint(last)), (first.midpoint(last) + 1, last)]),
        }
    }
    Ok(entries)
}

/// Replays the snapshot's charges, and returns its root digest and generation.
pub fn restore(
    py: Python<'_>,
    clocked: &ClockedStore,
    snapshot: Snapshot,
) -> PyResult<(Digest, u64)> {
    let (root_0, root_1, generation, charges) = snapshot;
    for (at, key_0, key_1, kind, span, tokens) in charges {
        let kind =
            WindowKind::ALL.map(WindowKind::kind).into_iter().find(|known| *known as u8 == kind);
        let kind = kind.ok_or_else(|| PyValueError::new_err("this pickle is damaged"))?;
        clocked.time.follow(|| PyResult::Ok(at.saturating_mul(1000)))?;
        let spec = rule_spec(kind, MAX_AMOUNT, span)?;
        clocked.take(
            py,
            &clocked.on_user_clock,
            &spec,
            Digest::new(key_0, key_1),
            tokens,
            &mut (),
        )?;
    }
    Ok((Digest::new(root_0, root_1), generation))
}

/// Returns the number of keys that were in use.
pub fn forget_all(py: Python<'_>, clocked: &ClockedStore) -> PyResult<usize> {
    clocked.read_clock(py)?;
    let mut in_use = 0;
    for (key, known) in clocked.key_index.iter().flat_map(KeyIndex::keys) {
        let apply = |action| outcome(py, &clocked.on_user_clock, action, &known.rule, key, 0);
        in_use += usize::from(apply(Action::Peek)?.reset_after > 0);
        apply(Action::Reset)?;
    }
    clocked.key_index.iter().for_each(KeyIndex::clear);
    Ok(in_use)
}
