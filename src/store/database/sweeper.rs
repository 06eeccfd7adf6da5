//! When a server's expired rows are next to be removed.

use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};

use super::driver::Connection;
use crate::clock::{self, Micros, SECOND};
use crate::store::remote::Failure;

const SWEEP_EVERY: Micros = 10 * SECOND;
/// Each sweep can remove more rows than were added since the last, so it always catches up.
const NEW_ROWS_PER_SWEEP: u64 = 250;
const MOST_IN_A_SWEEP: u64 = 500;

#[derive(Default)]
pub struct Sweeper {
    /// The uptime at which to sweep next.
    due: AtomicI64,
    new_rows: AtomicU64,
}

impl Sweeper {
    pub fn note_new_row(&self) {
        self.new_rows.fetch_add(1, Relaxed);
    }

    pub fn is_due(&self) -> bool {
        clock::uptime() >= self.due.load(Relaxed)
            || self.new_rows.load(Relaxed) >= NEW_ROWS_PER_SWEEP
    }

    pub fn sweep(&self, connection: &dyn Connection) -> Result<(), Failure> {
        let now = clock::uptime();
        self.due.store(now + SWEEP_EVERY, Relaxed);
        self.new_rows.store(0, Relaxed);
        if connection.remove_expired(MOST_IN_A_SWEEP)? >= MOST_IN_A_SWEEP {
            self.due.store(now + SWEEP_EVERY / 100, Relaxed);
        }
        Ok(())
    }
}
