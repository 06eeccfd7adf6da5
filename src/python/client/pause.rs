//! The pause that a server asks for, kept in the limiter's store for every caller to see.
//!
//! It is a bucket under a key of its own, whose tokens are microseconds: the pause lasts until the
//! bucket has drained.

use pyo3::prelude::*;

use crate::claim::Claim;
use crate::clock::{Micros, SECOND};
use crate::decision::Outcome;
use crate::key::{Digest, Key};
use crate::python::reservation::exceeded;
use crate::python::store::PyStore;
use crate::rule::{Kind, Rule};
use crate::store::{Action, Charge};

/// One bad header can keep the others out for this long at most. Then they ask the server again.
const LONGEST: Micros = 3600 * SECOND;

pub struct Pause {
    key: Digest,
    /// How long the store is to be told that it lasts, and how much of that it is known to have.
    wanted: Micros,
    stored: Micros,
}

/// A bucket that holds `length` microseconds.
fn rule(length: Micros) -> [Rule; 1] {
    let text = "the pause that the server asked for".into();
    let rule = Rule::bucket(Kind::TokenBucket, length as u64, SECOND as f64, SECOND, text);
    [rule.expect("the length is at most an hour")]
}

impl Pause {
    pub fn of(host: Digest) -> Pause {
        Pause { key: host.of(&Key::text(&b"pause"[..])), wanted: 0, stored: 0 }
    }

    fn apply(
        &self,
        py: Python<'_>,
        store: &PyStore,
        action: Action,
        tokens: Micros,
    ) -> PyResult<Outcome> {
        let charge = Charge { rules: &rule(self.wanted), key: self.key, tokens: tokens as u64 };
        Ok(store.asking(py)(action, &[charge])?.first().copied().unwrap_or_default())
    }

    pub fn left(&self, py: Python<'_>, store: &PyStore) -> PyResult<Micros> {
        Ok(self.apply(py, store, Action::Peek, 0)?.reset_after)
    }

    pub fn ask_for(&mut self, length: Micros) {
        (self.wanted, self.stored) = (length.min(LONGEST), 0);
    }

    pub fn is_shared(&self) -> bool {
        self.stored >= self.wanted
    }

    /// Tops the bucket up to the wanted length, never past it, so that pauses do not add up. If it
    /// held more than was known, the take is refused and the next one knows better.
    pub fn share(&mut self, py: Python<'_>, store: &PyStore) -> PyResult<()> {
        let outcome = self.apply(py, store, Action::Take, self.wanted - self.stored)?;
        // A failed store under on_error="deny" refuses for ever, and tells nothing new.
        let knows_better = !outcome.fits && outcome.reset_after > self.stored;
        self.stored = if knows_better { outcome.reset_after } else { self.wanted };
        Ok(())
    }

    /// The error for a caller who cannot wait for `left`.
    pub fn too_long(&self, py: Python<'_>, left: Micros) -> PyErr {
        let mut claim = Claim::new(rule(0).into(), self.key, 1);
        claim.outcomes.push(Outcome { retry_after: left, reset_after: left, ..Outcome::default() });
        exceeded(py, &claim)
    }
}
