//! Keys, and the digests that stores hold in their place.

use std::borrow::Cow;
use std::hash::{BuildHasher, RandomState};

use sha2::{Digest as _, Sha256};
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

/// What a store holds in place of a key. Clients cannot make two collide.
///
/// Digests nest: a store's gives each limit's, and that gives its keys'. Under a secret one they
/// are SipHash. Under [`Digest::PUBLIC`], on which all machines agree, they have to be SHA-256.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Digest(pub u64, pub u64);

/// The bit of the first word that tells the two apart.
const IS_PUBLIC: u64 = 1 << 8;

impl Digest {
    pub const PUBLIC: Digest = Digest(IS_PUBLIC, 0);

    pub fn random() -> Digest {
        let seeded_by_the_system = RandomState::new();
        Digest(seeded_by_the_system.hash_one(0) & !IS_PUBLIC, seeded_by_the_system.hash_one(1))
    }

    #[inline(always)]
    pub fn of(self, key: &Key) -> Digest {
        if self.0 & IS_PUBLIC != 0 {
            return self.public_of(key);
        }
        let hash = SipHasher13::new_with_keys(self.0, self.1 ^ key.form as u64).hash(&key.bytes);
        Digest(hash.h1 & !IS_PUBLIC, hash.h2)
    }

    #[inline(never)]
    fn public_of(self, key: &Key) -> Digest {
        let mut hasher = Sha256::new();
        for part in
            [&self.0.to_le_bytes()[..], &self.1.to_le_bytes(), &[key.form as u8], &key.bytes]
        {
            hasher.update(part);
        }
        let [high, low, ..]: [[u8; 8]; 4] = bytemuck::cast(<[u8; 32]>::from(hasher.finalize()));
        Digest(u64::from_le_bytes(high) | IS_PUBLIC, u64::from_le_bytes(low))
    }
}
