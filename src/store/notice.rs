//! What a store has to tell the log. It is kept here until a caller holds no lock and can say it.

use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed};

use crate::clock::{self, SECOND};

/// Live keys that a store has lost.
#[derive(Default)]
pub struct Losses {
    evicted: AtomicU64,
    damaged: AtomicBool,
    unreported: AtomicBool,
    quiet_until: AtomicI64,
}

impl Losses {
    #[cold]
    pub fn evicted(&self, keys: u64) {
        self.evicted.fetch_add(keys, Relaxed);
        if clock::uptime() >= self.quiet_until.load(Relaxed) {
            self.unreported.store(true, Relaxed);
        }
    }

    #[cold]
    pub fn damaged(&self) {
        self.damaged.store(true, Relaxed);
        self.evicted(0);
    }

    #[inline(always)]
    pub fn has_notice(&self) -> bool {
        self.unreported.load(Relaxed)
    }

    /// A line for the log, at most once a minute.
    pub fn take_notice(&self) -> Option<String> {
        if !self.unreported.swap(false, Relaxed) {
            return None;
        }
        self.quiet_until.store(clock::uptime() + 60 * SECOND, Relaxed);
        Some(if self.damaged.swap(false, Relaxed) {
            "part of the store was damaged and has been emptied; its keys start afresh".into()
        } else {
            format!(
                "the store is full, and has dropped {} live keys so far, the least used first; \
                 a larger max_memory would keep them",
                self.evicted.load(Relaxed)
            )
        })
    }
}
