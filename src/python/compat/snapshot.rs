//! All of a private store's counts at once: for pickles, and for a reset.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::counters::{Method, measure};
use super::ledger::{Ledger, outcome};
use super::roster::Roster;
use crate::clock::Micros;
use crate::decision::Usage;
use crate::key::Digest;
use crate::rule::{MAX_AMOUNT, Rule};
use crate::store::Action;

/// A time, a key's digest, a kind, a span and the tokens to take.
type Charge = (Micros, u64, u64, u8, Micros, u64);
/// The digest behind the keys, their generation, and charges that would bring back each count.
pub type Snapshot = (u64, u64, u64, Vec<Charge>);

pub fn take(py: Python<'_>, ledger: &Ledger, root: Digest, generation: u64) -> PyResult<Snapshot> {
    ledger.tick(py)?;
    let mut all = Vec::new();
    for (key, known) in ledger.roster.iter().flat_map(Roster::keys) {
        let (kind, span) = (known.rule.kind, known.rule.span);
        let found = charges(py, ledger, &measure(kind, MAX_AMOUNT, span)?.rule, key)?;
        let found = found.into_iter().filter(|(_, tokens)| *tokens > 0);
        all.extend(found.map(|(at, tokens)| (at, key.0, key.1, kind as u8, span, tokens)));
    }
    all.sort_unstable();
    Ok((root.0, root.1, generation, all))
}

/// `rule` has the greatest limit, so that any count can be read from it.
fn charges(
    py: Python<'_>,
    ledger: &Ledger,
    rule: &Rule,
    key: Digest,
) -> PyResult<Vec<(Micros, u64)>> {
    let peek = |tokens| outcome(py, &ledger.told, Action::Peek, rule, key, tokens);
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
    // A log shows when its nth oldest token came. Runs of tokens are halved until they agree.
    let came =
        |nth| peek(found.remaining + nth).map(|it| it.receipt.at + it.retry_after - rule.span);
    let (mut entries, mut runs) = (Vec::new(), vec![(1, MAX_AMOUNT - found.remaining)]);
    while let Some((first, last)) = runs.pop().filter(|(first, last)| first <= last) {
        match came(last)? {
            at if first == last || at == came(first)? => entries.push((at, last - first + 1)),
            _ => runs.extend([(first, first.midpoint(last)), (first.midpoint(last) + 1, last)]),
        }
    }
    Ok(entries)
}

/// Returns the digest behind the keys, and their generation.
pub fn restore(py: Python<'_>, ledger: &Ledger, snapshot: Snapshot) -> PyResult<(Digest, u64)> {
    let (root_0, root_1, generation, charges) = snapshot;
    for (at, key_0, key_1, kind, span, tokens) in charges {
        let kind = Method::ALL.map(Method::kind).into_iter().find(|known| *known as u8 == kind);
        let kind = kind.ok_or_else(|| PyValueError::new_err("this pickle is damaged"))?;
        ledger.time.follow(|| PyResult::Ok(at.saturating_mul(1000)))?;
        let measure = measure(kind, MAX_AMOUNT, span)?;
        ledger.take(py, &ledger.told, &measure, Digest::new(key_0, key_1), tokens, &mut ())?;
    }
    Ok((Digest::new(root_0, root_1), generation))
}

/// Returns the number of keys that were in use.
pub fn forget_all(py: Python<'_>, ledger: &Ledger) -> PyResult<usize> {
    ledger.tick(py)?;
    let mut in_use = 0;
    for (key, known) in ledger.roster.iter().flat_map(Roster::keys) {
        let apply = |action| outcome(py, &ledger.told, action, &known.rule, key, 0);
        in_use += usize::from(apply(Action::Peek)?.reset_after > 0);
        apply(Action::Reset)?;
    }
    ledger.roster.iter().for_each(Roster::clear);
    Ok(in_use)
}
