//! One key's usage under one rule, as a shard holds it.
//!
//! ```text
//! [ rule and length | key | expiry and share | limit and last access | state... ]
//! ```
//!
//! A dead record, or any other gap, is just a first word with a length and no `LIVE` bit.

use std::ops::Range;

use super::HEADER_WORDS;
use crate::clock::{Micros, NEVER};
use crate::key::Digest;
use crate::rule::Rule;

pub const USAGE: usize = 2;
pub const ACCESS: usize = 3;
pub const HEAD: usize = 4;
pub const MIN_WORDS: usize = HEAD + 3;
pub const MAX_WORDS: usize = LOW as usize;

const LOW: u64 = 0xffff;
const LIVE: u64 = 1 << 63;
const IS_LOG: u64 = 1 << 62;
const IS_OVERRIDE: u64 = 1 << 61;
const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;

/// Names a record, by 109 bits of its key's digest mixed with its rule.
#[derive(Clone, Copy)]
pub struct Id {
    pub(super) key: u64,
    rule: u64,
}

impl Id {
    #[inline(always)]
    pub fn new(key: Digest, rule: &Rule) -> Id {
        let mixed = key.1 ^ rule.id.wrapping_mul(MIXER);
        Id::of_mixed(key.0, mixed, rule.kind.is_log())
    }

    /// For a record that is no rule's state. `note` must not be the id of a rule.
    pub fn of_note(key: Digest, note: u64) -> Id {
        Id::of_mixed(key.0, key.1 ^ note.wrapping_mul(MIXER), false)
    }

    /// For a digest whose second word has the rule mixed into it already.
    #[inline(always)]
    pub fn of_mixed(key: u64, mixed: u64, is_log: bool) -> Id {
        Id { key, rule: mixed & (IS_OVERRIDE - 1) & !LOW | LIVE | if is_log { IS_LOG } else { 0 } }
    }

    #[inline(always)]
    pub fn of_override(key: Digest) -> Id {
        Id { key: key.0, rule: Id::of_mixed(key.0, key.1, false).rule | IS_OVERRIDE }
    }

    /// The id of the record that starts with these words.
    pub(super) fn of_record([first, key]: [u64; 2]) -> Id {
        Id { key, rule: first & !LOW }
    }

    /// The bits that the index holds.
    #[inline(always)]
    pub(super) fn tag(self) -> u8 {
        (self.rule >> 16) as u8
    }

    #[inline(always)]
    pub(super) fn first_word(self, len: usize) -> u64 {
        self.rule | len as u64
    }

    /// The extent of the record at `at`, if it is the one that this names.
    #[inline(always)]
    pub(super) fn extent_at(self, words: &[u64], at: usize) -> Option<Range<usize>> {
        let [first, key] = *words.get(at..at + 2)? else { return None };
        let len = first ^ self.rule;
        (key == self.key && len <= LOW).then_some(at..at + len as usize)
    }
}

/// What a sweep needs to know of a state: when it expires, and how much of its limit is used.
#[derive(Clone, Copy)]
pub struct Usage(pub u64);

impl Usage {
    pub const OF_AN_OVERRIDE: Usage = Usage::new(NEVER, u16::MAX);

    #[inline(always)]
    pub const fn new(expires: Micros, share: u16) -> Usage {
        let rounded_up = if expires < 1 << 54 { expires } else { 1 << 54 } + 255;
        Usage((rounded_up << 8) as u64 & !LOW | share as u64)
    }

    pub fn expires(self) -> Micros {
        (self.0 & !LOW) as Micros >> 8
    }

    pub fn share(self) -> u16 {
        self.0 as u16
    }
}

/// Which limit a record belongs to, and the number of the last access to it in its shard.
#[derive(Clone, Copy)]
pub struct Access(pub(super) u64);

impl Access {
    #[inline(always)]
    pub(super) fn new(limit: u16, number: u64) -> Access {
        Access(number << 16 | u64::from(limit))
    }

    pub(super) fn limit(self) -> u16 {
        self.0 as u16
    }

    pub(super) fn number(self) -> u64 {
        self.0 >> 16
    }
}

/// A record that is not dead, though it may have expired.
pub struct Record<'a>(pub(super) &'a mut [u64]);

impl Record<'_> {
    pub fn usage(&self) -> Usage {
        Usage(self.0[USAGE])
    }

    pub fn access(&self) -> Access {
        Access(self.0[ACCESS])
    }

    pub fn is_override(&self) -> bool {
        is_override(self.0[0])
    }

    /// Its state, if it is a log.
    pub fn log(&mut self) -> Option<&mut [u64]> {
        (self.0[0] & IS_LOG != 0).then(|| &mut self.0[HEAD..])
    }
}

pub(super) fn is_live(first_word: u64) -> bool {
    first_word & LIVE != 0
}

pub(super) fn is_override(first_word: u64) -> bool {
    first_word & IS_OVERRIDE != 0
}

/// The first word of the same record at another length.
pub(super) fn with_len(first_word: u64, len: usize) -> u64 {
    first_word & !LOW | len as u64
}

/// The extent of the record or the gap that starts at `at`.
#[inline(always)]
pub(super) fn extent(records: &[u64], at: usize) -> Option<Range<usize>> {
    let first = *records.get(at)?;
    let (len, least) = if is_live(first) { (first & LOW, MIN_WORDS) } else { (first, 1) };
    let len = len as usize;
    (len >= least && at >= HEADER_WORDS && len <= records.len() - at).then(|| at..at + len)
}
