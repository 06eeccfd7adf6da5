//! The HTTP side of a gate: who the client is, and what a response says about its limits.

pub mod address;
pub mod advice;
pub mod fields;
pub mod problem;

use crate::clock::{Micros, NEVER, SECOND};
use crate::decision::Outcome;
use crate::rule::{Kind, Rule};

/// What one rule of one limit said about a request.
#[derive(Clone, Copy)]
pub struct Verdict<'a> {
    /// The limit's name, if it was given one.
    pub name: Option<&'a str>,
    /// Whether the limit has other rules too.
    pub has_siblings: bool,
    pub rule: &'a Rule,
    pub outcome: &'a Outcome,
}

impl Verdict<'_> {
    /// As [`Outcome::slack`], but free slots say nothing about when to call next, so they come
    /// last.
    pub fn slack(&self) -> impl Ord + use<> {
        (self.outcome.fits && self.rule.kind == Kind::Concurrent, self.outcome.slack())
    }

    /// Seconds for `Retry-After`, if waiting would help.
    pub fn retry_after(&self) -> Option<u64> {
        (!self.outcome.fits && self.outcome.retry_after != NEVER)
            .then(|| whole_seconds(self.outcome.retry_after))
    }

    /// On a refusal every field points at the same moment as `Retry-After`.
    fn reset_after(&self) -> Micros {
        self.retry_after().map_or(self.outcome.reset_after, |_| self.outcome.retry_after)
    }
}

/// Rounds up, so that a client that waits this long has waited long enough.
fn whole_seconds(time: Micros) -> u64 {
    (time.max(0) as u64).div_ceil(SECOND as u64)
}
