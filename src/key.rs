//! Keys, and the digests that stores hold in their place.

use std::borrow::Cow;
use std::hash::{BuildHasher, RandomState};

use siphasher::sip128::SipHasher13;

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

/// A keyed hash. Clients do not know the secret behind it, so they cannot aim at a collision.
///
/// Digests nest: a store's secret gives each limit's digest, and that gives its keys' digests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Digest(pub u64, pub u64);

impl Digest {
    pub fn random() -> Digest {
        let seeded_by_the_system = RandomState::new();
        Digest(seeded_by_the_system.hash_one(0), seeded_by_the_system.hash_one(1))
    }

    #[inline(always)]
    pub fn of(self, key: &Key) -> Digest {
        let hash = SipHasher13::new_with_keys(self.0, self.1 ^ key.form as u64).hash(&key.bytes);
        Digest(hash.h1, hash.h2)
    }
}
