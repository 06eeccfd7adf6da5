//! What a store says about a call.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use smallvec::SmallVec;

use super::overrides::Overrides;
use crate::decision::Outcome;
use crate::key::Digest;
use crate::rule::Rule;

/// Receives an outcome for each rule of each charge, in order. `()` asks for none, which is faster.
pub trait Report: Default + Send {
    const DETAILS: bool;
    fn push(&mut self, outcome: Outcome);
    fn clear(&mut self);
    fn note_overrides(&mut self, overrides: Overrides);

    /// Reports all of `outcomes`, and returns whether they all fit.
    fn fill(&mut self, outcomes: Outcomes) -> bool {
        let fits = all_fit(&outcomes);
        outcomes.iter().for_each(|outcome| self.push(*outcome));
        self.note_overrides(outcomes.overrides);
        fits
    }
}

#[derive(Clone, Default)]
pub struct Outcomes {
    each: SmallVec<Outcome, 2>,
    overrides: Overrides,
}

pub fn all_fit(outcomes: &Outcomes) -> bool {
    outcomes.iter().all(|outcome| outcome.fits)
}

impl Outcomes {
    pub fn new() -> Outcomes {
        Outcomes::default()
    }

    /// The rules that `key`'s outcomes are of, if they are not its limit's own.
    #[inline]
    pub fn overriding(&self, key: Digest) -> Option<&Arc<[Rule]>> {
        self.overrides.iter().find(|(other, _)| *other == key).map(|(_, own)| own)
    }
}

impl Deref for Outcomes {
    type Target = [Outcome];

    #[inline]
    fn deref(&self) -> &[Outcome] {
        &self.each
    }
}

impl DerefMut for Outcomes {
    #[inline]
    fn deref_mut(&mut self) -> &mut [Outcome] {
        &mut self.each
    }
}

impl FromIterator<Outcome> for Outcomes {
    fn from_iter<I: IntoIterator<Item = Outcome>>(outcomes: I) -> Outcomes {
        Outcomes { each: outcomes.into_iter().collect(), overrides: Overrides::new() }
    }
}

impl Report for () {
    const DETAILS: bool = false;
    fn push(&mut self, _: Outcome) {}
    fn clear(&mut self) {}
    fn note_overrides(&mut self, _: Overrides) {}
}

impl Report for Outcomes {
    const DETAILS: bool = true;

    fn push(&mut self, outcome: Outcome) {
        self.each.push(outcome);
    }

    fn clear(&mut self) {
        self.each.clear();
    }

    fn note_overrides(&mut self, overrides: Overrides) {
        self.overrides = overrides;
    }
}
