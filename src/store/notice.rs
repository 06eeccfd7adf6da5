//! What a store has to tell the log. It is kept here until a caller holds no lock and can say it.

use std::sync::atomic::{AtomicI64, AtomicU32, AtomicU64, Ordering::Relaxed};

use super::lock::Striped;
use crate::clock::{self, SECOND};

#[derive(Clone, Copy)]
pub enum Event {
    Full = 1,
    Damaged = 2,
    Failed = 4,
    Recovered = 8,
    Unserved = 16,
    FallbackFull = 32,
}

#[derive(Default)]
pub struct Notices {
    unsaid: AtomicU32,
    evicted: AtomicU64,
    quiet_until: AtomicI64,
    cause: Striped<String>,
    unserved: Striped<String>,
}

impl Notices {
    #[cold]
    pub fn note(&self, event: Event) {
        self.unsaid.fetch_or(event as u32, Relaxed);
    }

    #[cold]
    pub fn failed(&self, cause: String) {
        self.cause.with(|last| *last = cause);
        // A recovery that nobody has heard of yet would be said last, and be untrue.
        self.unsaid.fetch_and(!(Event::Recovered as u32), Relaxed);
        self.note(Event::Failed);
    }

    /// Has the number of live keys dropped so far said, at most once a minute.
    #[cold]
    pub fn evicted(&self, keys: u64) {
        self.evicted.store(keys, Relaxed);
        self.note_now_and_then(Event::Full);
    }

    /// Has it said, at most once a minute, that `on_error` has decided a call to a working store.
    #[cold]
    pub fn unserved(&self, cause: &str) {
        self.unserved.with(|last| cause.clone_into(last));
        self.note_now_and_then(Event::Unserved);
    }

    /// Whether live keys have been dropped since this was last asked. It is for a store whose own
    /// notices nobody logs.
    pub fn has_dropped_keys(&self) -> bool {
        self.any() && self.unsaid.swap(0, Relaxed) & Event::Full as u32 != 0
    }

    fn note_now_and_then(&self, event: Event) {
        let now = clock::uptime();
        if now >= self.quiet_until.load(Relaxed) {
            self.quiet_until.store(now + 60 * SECOND, Relaxed);
            self.note(event);
        }
    }

    #[inline(always)]
    pub fn any(&self) -> bool {
        self.unsaid.load(Relaxed) != 0
    }

    #[cold]
    pub fn take(&self) -> Vec<String> {
        let unsaid = self.unsaid.swap(0, Relaxed);
        let events = [
            Event::Full,
            Event::Damaged,
            Event::Unserved,
            Event::Failed,
            Event::FallbackFull,
            Event::Recovered,
        ];
        events
            .into_iter()
            .filter(|event| unsaid & *event as u32 != 0)
            .map(|event| self.line(event))
            .collect()
    }

    fn line(&self, event: Event) -> String {
        match event {
            Event::Full => format!(
                "the store is full, and has dropped {} live keys so far, the least used first; \
                 a larger max_memory would keep them",
                self.evicted.load(Relaxed)
            ),
            Event::FallbackFull => {
                "the fallback is full, and has dropped the counts of some keys, \
                the least used first; a larger max_memory would keep them"
                    .into()
            }
            Event::Damaged => "part of the store was damaged, so its keys start afresh".into(),
            Event::Failed => {
                self.cause.with(|cause| format!("{cause}; on_error applies meanwhile"))
            }
            Event::Unserved => {
                self.unserved.with(|cause| format!("{cause}; on_error applies to those calls"))
            }
            Event::Recovered => "the store has recovered".into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_line_gives_the_present_state() {
        let notices = Notices::default();
        notices.note(Event::Recovered);
        notices.failed("down".into());
        assert_eq!(notices.take(), ["down; on_error applies meanwhile"]);
        notices.failed("down".into());
        notices.note(Event::Recovered);
        assert_eq!(notices.take()[1], "the store has recovered");
    }
}
