//! Seeing that no process starves on a hot key.
//!
//! The quickest writer wins each race, so a slow one could lose for ever. One that has lost for a
//! while therefore leaves a priority hint in a row beside the key's. Writers look there after
//! pressing on the key for a time, and stand back while a hint is older than their own call.

use std::time::Duration;

use super::driver::{Connection, Driver, Row, version_of};
use super::server_clock::ServerClock;
use crate::clock::{Micros, SECOND};
use crate::key::Digest;
use crate::store::remote::{Failure, hex};

/// How long a caller loses before it leaves a hint.
const HINT_AFTER: Micros = SECOND / 10;
/// The pressure at which a writer looks for a hint.
const LOOK_AT: Micros = SECOND / 5;
/// How much sooner it looks on a key that it knows to be fought over.
const URGENCY: Micros = 8;
/// The most that a write adds to the pressure unless it keeps losing, however far the server is.
const MOST_FOR_A_WRITE: Micros = LOOK_AT / 8;
/// A hint that is not renewed lapses after this and a few round trips: its process has died.
const HINT_LASTS: Micros = SECOND / 4;
/// A hint that claims longer is from before a step of the clock.
const LONGEST_HINT: Micros = 5 * SECOND;
const PAUSE: Duration = Duration::from_millis(4);

/// How long this process has spent writing a key since it last looked for a hint.
#[derive(Default)]
pub struct Pressure {
    time: Micros,
    /// Whether there was a hint then.
    is_fought_over: bool,
}

impl Pressure {
    /// For a key whose hint has been found by other means, and must be heeded now.
    pub const HINTED: Pressure = Pressure { time: LOOK_AT, is_fought_over: true };

    pub fn calls_for_a_look(&self) -> bool {
        self.time >= LOOK_AT
    }
}

/// One caller's efforts to write one key.
pub struct Contender<'a> {
    connection: &'a dyn Connection,
    clock: &'a ServerClock,
    key: Digest,
    since: Micros,
    losses: u32,
    last_trip: Micros,
    own_hint: Option<Row>,
}

/// A hint's value is when its caller began and when it lapses, as little-endian microseconds.
fn hint(row: &Option<Row>) -> Option<[Micros; 2]> {
    let value: [u8; 16] = row.as_ref()?.value[..].try_into().ok()?;
    Some(bytemuck::cast::<_, [Micros; 2]>(value).map(Micros::from_le))
}

fn hint_name(key: Digest) -> String {
    hex(Digest::new(!key.0, key.1))
}

fn is_live([_, lapses]: [Micros; 2], now: Micros) -> bool {
    (now..now + LONGEST_HINT).contains(&lapses)
}

/// Whether some caller has asked the others to stand back from `key`.
pub fn is_hinted(
    connection: &dyn Connection,
    clock: &ServerClock,
    key: Digest,
) -> Result<bool, Failure> {
    Ok(hint(&connection.read(&hint_name(key))?).is_some_and(|hint| is_live(hint, clock.now())))
}

impl<'a> Contender<'a> {
    pub fn new(connection: &'a dyn Connection, clock: &'a ServerClock, key: Digest) -> Self {
        let since = clock.now();
        Contender { connection, clock, key, since, losses: 0, last_trip: 0, own_hint: None }
    }

    /// Adds the time that a write took to the pressure that this process has put on the key.
    pub fn press(&mut self, pressure: &mut Pressure, trip: Micros, has_won: bool) {
        self.losses += u32::from(!has_won);
        self.last_trip = trip;
        pressure.time +=
            if self.keeps_losing() { URGENCY * trip } else { trip.min(MOST_FOR_A_WRITE) };
    }

    /// Whether there is any sign of another process that wants the key now.
    pub fn has_rivals(&self, pressure: &Pressure) -> bool {
        pressure.is_fought_over || self.keeps_losing()
    }

    /// A first loss shows only that the row has changed since it was last seen.
    fn keeps_losing(&self) -> bool {
        self.losses > 1
    }

    /// Waits for older callers, and leaves a hint if this one has been held up for long itself.
    /// Returns whether any of that was needed, in which case the key's row will have changed.
    pub fn give_way(
        &mut self,
        driver: &dyn Driver,
        pressure: &mut Pressure,
    ) -> Result<bool, Failure> {
        let (name, mut is_fought_over) = (hint_name(self.key), false);
        let mut row = self.connection.read(&name)?;
        loop {
            let now = self.clock.now();
            let is_ahead = |hint: [Micros; 2]| hint[0] < self.since && is_live(hint, now);
            if hint(&row).is_some_and(is_ahead) {
                is_fought_over = true;
                driver.parker()?.park(PAUSE)?;
                row = self.connection.read(&name)?;
                continue;
            }
            // On a distant server a call is this old after one round trip, with no rival at all.
            if now - self.since >= HINT_AFTER && (is_fought_over || self.keeps_losing()) {
                is_fought_over = true;
                let lapses = now + (HINT_LASTS + 6 * self.last_trip).min(LONGEST_HINT / 2);
                let value = [self.since, lapses].map(Micros::to_le_bytes).concat();
                let seconds = Some((LONGEST_HINT / SECOND) as u64);
                let (_, current) =
                    self.connection.replace(&name, version_of(&row), &value, seconds)?;
                let is_news = version_of(&current) != version_of(&row);
                row = current;
                if hint(&row).is_some_and(|[since, _]| since == self.since) {
                    self.own_hint = row;
                } else if is_news {
                    continue;
                }
            }
            let time = if is_fought_over { LOOK_AT - LOOK_AT / URGENCY } else { 0 };
            *pressure = Pressure { time, is_fought_over };
            return Ok(is_fought_over);
        }
    }

    pub fn withdraw(self) -> Result<(), Failure> {
        version_of(&self.own_hint).map_or(Ok(()), |version| {
            self.connection.replace(&hint_name(self.key), Some(version), b"", Some(1)).map(drop)
        })
    }
}
