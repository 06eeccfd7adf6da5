//! Stores for limiters whose usage has to outlive them, as a named limiter's does.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::{DEFAULT_MEMORY_BYTES, Memory};
use crate::key::Digest;

/// Source code has fewer names than this, so any more are made up at run time.
const MAX_KNOWN_SIZES: usize = 1 << 16;

/// A limiter's name is already in use with this other `max_memory`.
#[derive(Debug, PartialEq)]
pub struct OtherSize(pub u64);

/// One store for each size, so that memory stays bounded however many limiters come and go.
#[derive(Default)]
pub struct Lasting {
    stores: BTreeMap<u64, Arc<Memory>>,
    sizes: HashMap<Digest, u64>,
}

impl Lasting {
    /// The store for the limiter with this digest. `make` is given the size of one that is missing.
    pub fn store_for(
        &mut self,
        limiter: Digest,
        max_bytes: Option<u64>,
        make: impl FnOnce(u64) -> Arc<Memory>,
    ) -> Result<Arc<Memory>, OtherSize> {
        let size = match (self.sizes.get(&limiter.alone()), max_bytes) {
            (Some(&known), Some(wanted)) if known != wanted => return Err(OtherSize(known)),
            (Some(&known), _) => known,
            (None, _) => max_bytes.unwrap_or(DEFAULT_MEMORY_BYTES),
        };
        if self.sizes.len() < MAX_KNOWN_SIZES {
            self.sizes.insert(limiter.alone(), size);
        }
        Ok(self.stores.entry(size).or_insert_with(|| make(size)).clone())
    }

    pub fn is_in_use(&self) -> bool {
        self.stores.values().any(|store| Arc::strong_count(store) > 1)
    }
}
