//! The pause that a server asks for, kept in the limiter's store for every caller to see.
//!
//! It is a bucket under a key of its own, whose tokens are microseconds: the pause lasts until the
//! bucket has drained.

use std::sync::Arc;

use crate::clock::{Micros, SECOND};
use crate::decision::Outcome;
use crate::key::{Digest, Key};
use crate::rule::{Kind, Rule};
use crate::store::{Command, Request, Store};

/// One bad header can keep the others out for this long at most. Then they ask the server again.
const LONGEST: Micros = 3600 * SECOND;

pub struct Pause {
    store: Arc<Store>,
    key: Digest,
    /// How long the store is to be told that it lasts, and how much of that it is known to have.
    wanted: Micros,
    stored: Micros,
}

/// A bucket that holds `length` microseconds.
pub fn rules(length: Micros) -> Arc<[Rule]> {
    let text = "the pause that the server asked for".into();
    let rule = Rule::bucket(Kind::TokenBucket, length as u64, SECOND as f64, SECOND, text);
    [rule.expect("the length is at most an hour")].into()
}

impl Pause {
    pub fn of(store: &Store, host: Digest) -> Pause {
        // A pause is not to be fetched in batches.
        let store = Arc::new(Store { prefetch: 0, ..store.clone() });
        Pause { store, key: host.of(&Key::text(&b"pause"[..])), wanted: 0, stored: 0 }
    }

    fn request(&self, command: Command, tokens: Micros) -> Request {
        let charges = [(rules(self.wanted), self.key, tokens as u64)].into();
        Request { store: self.store.clone(), command, charges }
    }

    /// The call whose `reset_after` is what is left of the pause.
    pub fn peek(&self) -> Request {
        self.request(Command::Peek, 0)
    }

    pub fn ask_for(&mut self, length: Micros) {
        (self.wanted, self.stored) = (length.min(LONGEST), 0);
    }

    /// The call that tops the bucket up to the wanted length, if it is not there yet. It never goes
    /// past that length, so pauses do not add up.
    pub fn top_up(&self) -> Option<Request> {
        (self.stored < self.wanted).then(|| self.request(Command::Take, self.wanted - self.stored))
    }

    /// If the bucket held more than was known, the take was refused and the next one knows better.
    pub fn note_top_up(&mut self, outcome: Outcome) {
        // A failed store under on_error="deny" refuses for ever, and tells nothing new.
        let knows_better = !outcome.fits && outcome.reset_after > self.stored;
        self.stored = if knows_better { outcome.reset_after } else { self.wanted };
    }
}
