//! Keys, and the digests that stores hold in their place.

use std::borrow::Cow;
use std::hash::{BuildHasher, RandomState};

use sha2::{Digest as _, Sha256};
use siphasher::sip128::SipHasher13;

use crate::clock;

/// Keys of different forms never match, whatever their bytes.
#[derive(Clone, Copy)]
pub enum Form {
    Absent = 0,
    Text = 1,
    Tuple = 2,
    Address = 3,
}

pub struct Key<'a> {
    pub form: Form,
    pub bytes: Cow<'a, [u8]>,
}

impl<'a> Key<'a> {
    pub const ABSENT: Key<'static> = Key { form: Form::Absent, bytes: Cow::Borrowed(&[]) };

    #[inline]
    pub fn text(bytes: impl Into<Cow<'a, [u8]>>) -> Key<'a> {
        Key { form: Form::Text, bytes: bytes.into() }
    }

    pub fn empty_tuple() -> Key<'a> {
        Key { form: Form::Tuple, bytes: Vec::with_capacity(64).into() }
    }

    /// Adds a part to a tuple, with its length, so that no two tuples have the same bytes.
    pub fn push(&mut self, part: &Key) {
        let bytes = self.bytes.to_mut();
        bytes.extend(((part.bytes.len() as u64) << 8 | part.form as u64).to_le_bytes());
        bytes.extend_from_slice(&part.bytes);
    }
}

/// What a store holds in place of a key. Clients cannot make two collide.
///
/// Digests nest: a store's gives each limit's, and that gives its keys'. Under a secret one they
/// are SipHash. Under [`Digest::PUBLIC`], on which all machines agree, they have to be SHA-256.
///
/// The third field is no part of the hash. It is 16 bits of the digest that this one was made with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Digest(pub u64, pub u64, u64);

/// The bit of the first word that tells the two apart.
const IS_PUBLIC: u64 = 1 << 8;

impl Digest {
    pub const PUBLIC: Digest = Digest::new(IS_PUBLIC, 0);

    pub const fn new(first: u64, second: u64) -> Digest {
        Digest(first, second, 0)
    }

    pub fn random() -> Digest {
        // Forked children inherit the system's seed, so it alone would give them all one digest.
        let (seeded_by_the_system, process) = (RandomState::new(), std::process::id());
        let word = |nth: u8| seeded_by_the_system.hash_one((nth, process, clock::uptime()));
        Digest::new(word(0) & !IS_PUBLIC, word(1))
    }

    #[inline(always)]
    pub fn of(self, key: &Key) -> Digest {
        let (first, second) = match self.0 & IS_PUBLIC {
            0 => secret_hash(self.0, self.1 ^ key.form as u64, &key.bytes),
            _ => public_hash(self.0, self.1, key.form, &key.bytes),
        };
        Digest(first, second, self.0 >> 48)
    }

    /// For a key's digest, the same for all keys of its limit. A full store shares its room by it.
    #[inline(always)]
    pub fn limit_tag(self) -> u16 {
        self.2 as u16
    }

    /// This digest as it is read back from its two words.
    pub fn alone(self) -> Digest {
        Digest::new(self.0, self.1)
    }

    /// This digest, as a key of the limit that has this tag.
    pub fn with_limit_tag(self, tag: u16) -> Digest {
        Digest(self.0, self.1, tag.into())
    }
}

/// With this as its only caller, the library's code is compiled into one piece.
#[inline(never)]
fn secret_hash(first: u64, second: u64, bytes: &[u8]) -> (u64, u64) {
    let hash = SipHasher13::new_with_keys(first, second).hash(bytes);
    (hash.h1 & !IS_PUBLIC, hash.h2)
}

#[inline(never)]
fn public_hash(first: u64, second: u64, form: Form, bytes: &[u8]) -> (u64, u64) {
    let mut hasher = Sha256::new();
    for part in [&first.to_le_bytes()[..], &second.to_le_bytes(), &[form as u8], bytes] {
        hasher.update(part);
    }
    let [high, low, ..]: [[u8; 8]; 4] = bytemuck::cast(<[u8; 32]>::from(hasher.finalize()));
    (u64::from_le_bytes(high) | IS_PUBLIC, u64::from_le_bytes(low))
}
