//! The server's time, kept here so that a decision need not ask for it.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use super::driver::Connection;
use crate::clock::{self, Micros, SECOND};
use crate::store::remote::Failure;

const SET_EVERY: Micros = 10 * SECOND;
const NO_OFFSET: Micros = Micros::MIN;

pub struct ServerClock {
    /// What to add to the uptime.
    offset: AtomicI64,
    /// The uptime at which to ask again.
    due: AtomicI64,
    error: Micros,
}

impl ServerClock {
    pub fn new(error: Micros) -> ServerClock {
        ServerClock { offset: NO_OFFSET.into(), due: 0.into(), error }
    }

    /// This machine's time, if the server has none.
    pub fn now(&self) -> Micros {
        match self.offset.load(Relaxed) {
            NO_OFFSET => clock::system_time(),
            offset => clock::uptime() + offset,
        }
    }

    pub fn is_due(&self) -> bool {
        clock::uptime() >= self.due.load(Relaxed)
    }

    pub fn has_been_set(&self) -> bool {
        self.due.load(Relaxed) != 0
    }

    /// Moves only as far as the reading proves that it must, so that a slow reply does not shake
    /// it.
    pub fn set(&self, connection: &dyn Connection) -> Result<(), Failure> {
        let (asked, reading, answered) = (clock::uptime(), connection.now()?, clock::uptime());
        if let Some(reading) = reading {
            let offset = self.now() - clock::uptime();
            let (least, most) = (reading - answered - self.error, reading - asked + self.error);
            self.offset.store(offset.max(least).min(most), Relaxed);
        }
        self.due.store(answered + SET_EVERY, Relaxed);
        Ok(())
    }
}
