//! Seeing that no process starves on a hot key.
//!
//! The quickest writer wins each race, so a slow one could lose for ever. One that has lost for a
//! while therefore leaves a plea in a row beside the key's. Writers look there after pressing on
//! the key for a time, and stand back while a plea is older than their own call.

use std::time::Duration;

use super::driver::{Connection, Driver, Row, version_of};
use super::server_clock::ServerClock;
use crate::clock::{Micros, SECOND};
use crate::key::Digest;
use crate::store::remote::{Failure, hex};

/// How long a caller loses before it pleads.
const PATIENCE: Micros = SECOND / 10;
/// The pressure at which a writer looks for a plea.
const LOOK_AT: Micros = SECOND / 5;
/// How much sooner it looks on a key that it knows to be fought over.
const URGENCY: Micros = 8;
/// A plea that is not renewed lapses after this and a few round trips: its process has died.
const PLEA_LASTS: Micros = SECOND / 4;
/// A plea that claims longer is from before a step of the clock.
const LONGEST_PLEA: Micros = 5 * SECOND;
const PAUSE: Duration = Duration::from_millis(4);

/// One caller's efforts to write one key.
pub struct Contender<'a> {
    connection: &'a dyn Connection,
    clock: &'a ServerClock,
    key: Digest,
    since: Micros,
    losses: u32,
    last_trip: Micros,
    own_plea: Option<Row>,
}

/// A plea's value is when its caller began and when it lapses, as little-endian microseconds.
fn plea(row: &Option<Row>) -> Option<[Micros; 2]> {
    let value: [u8; 16] = row.as_ref()?.value[..].try_into().ok()?;
    Some(bytemuck::cast::<_, [Micros; 2]>(value).map(Micros::from_le))
}

impl<'a> Contender<'a> {
    pub fn new(connection: &'a dyn Connection, clock: &'a ServerClock, key: Digest) -> Self {
        let since = clock.now();
        Contender { connection, clock, key, since, losses: 0, last_trip: 0, own_plea: None }
    }

    /// Adds the time that a write took to the pressure that this process has put on the key.
    pub fn press(&mut self, pressure: &mut Micros, trip: Micros, has_won: bool) {
        // A first loss shows only that the row has changed since it was last seen.
        self.losses += u32::from(!has_won);
        self.last_trip = trip;
        *pressure += if self.losses > 1 { URGENCY * trip } else { trip };
    }

    /// If it is time to look, waits for older callers, and pleads if this one is old itself.
    /// Returns whether any of that was needed, in which case the key's row will have changed.
    pub fn give_way(
        &mut self,
        driver: &dyn Driver,
        pressure: &mut Micros,
    ) -> Result<bool, Failure> {
        if *pressure < LOOK_AT {
            return Ok(false);
        }
        let (name, mut is_fought_over) = (self.plea_name(), false);
        let mut row = self.connection.read(&name)?;
        loop {
            let now = self.clock.now();
            let is_ahead = |[since, lapses]: [Micros; 2]| {
                since < self.since && (now..now + LONGEST_PLEA).contains(&lapses)
            };
            if plea(&row).is_some_and(is_ahead) {
                is_fought_over = true;
                driver.bell()?.wait(PAUSE)?;
                row = self.connection.read(&name)?;
                continue;
            }
            if now - self.since >= PATIENCE {
                is_fought_over = true;
                let lapses = now + (PLEA_LASTS + 6 * self.last_trip).min(LONGEST_PLEA / 2);
                let value = [self.since, lapses].map(Micros::to_le_bytes).concat();
                let seconds = Some((LONGEST_PLEA / SECOND) as u64);
                let (_, current) =
                    self.connection.replace(&name, version_of(&row), &value, seconds)?;
                let is_news = version_of(&current) != version_of(&row);
                row = current;
                if plea(&row).is_some_and(|[since, _]| since == self.since) {
                    self.own_plea = row;
                } else if is_news {
                    continue;
                }
            }
            *pressure = if is_fought_over { LOOK_AT - LOOK_AT / URGENCY } else { 0 };
            return Ok(is_fought_over);
        }
    }

    pub fn withdraw(self) -> Result<(), Failure> {
        version_of(&self.own_plea).map_or(Ok(()), |version| {
            self.connection.replace(&self.plea_name(), Some(version), b"", Some(1)).map(drop)
        })
    }

    fn plea_name(&self) -> String {
        hex(Digest::new(!self.key.0, self.key.1))
    }
}
