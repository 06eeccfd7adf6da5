//! Deciding on one server: read a key's row, apply the calls, and write it back if it is unchanged.

use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed};

use super::driver::{Connection, Driver, version_of};
use super::fairness::Contender;
use super::format::{self, Unreadable};
use super::pool::Pool;
use super::record::{Record, Update};
use super::row_cache::{CachedRow, RowCache};
use super::server_clock::ServerClock;
use crate::clock::{self, Micros, SECOND};
use crate::key::Digest;
use crate::store::lock::Striped;
use crate::store::remote::{Call, Failure, Results, hex};

/// A row from further ahead than this shows a step of the clock, and not two machines' readings.
const MOST_SKEW: Micros = 5 * SECOND;
const SWEEP_EVERY: Micros = 10 * SECOND;
/// Each sweep can remove more rows than were added since the last, so it always catches up.
const NEW_ROWS_PER_SWEEP: u64 = 250;
const MOST_IN_A_SWEEP: u64 = 500;
/// A write may be turned down with the row unchanged, to end a deadlock, but not time after time.
const MOST_UNEXPLAINED_LOSSES: u32 = 100;

pub struct Database {
    pub driver: Box<dyn Driver>,
    pub found_damage: AtomicBool,
    pool: Pool,
    clock: ServerClock,
    row_cache: Striped<RowCache>,
    /// The uptime at which to sweep next.
    sweep_due: AtomicI64,
    new_rows: AtomicU64,
}

impl Database {
    pub fn new(driver: Box<dyn Driver>) -> Database {
        let pool = Pool::new(driver.max_connections());
        let clock = ServerClock::new(driver.clock_error());
        let (found_damage, row_cache, sweep_due, new_rows) = Default::default();
        Database { driver, found_damage, pool, clock, row_cache, sweep_due, new_rows }
    }

    /// Applies calls that all have one charge on the same key, in order and in one write.
    ///
    /// An event loop's calls could queue without bound, so the time that they have `queued_for`
    /// counts towards the time-out. Refunds and other changes have no fallback, and always go.
    pub fn apply(&self, calls: &[Call], queued_for: Option<Micros>) -> Result<Results, Failure> {
        let (key, driver) = (calls[0].charges[0].key, &*self.driver);
        let timeout = queued_for.map(|queued_for| driver.timeout() - queued_for);
        let timeout = timeout.filter(|_| calls.iter().all(|call| call.action.has_a_fallback()));
        self.pool.apply(driver, calls, timeout, |connection, calls| {
            self.maintain(connection)?;
            let mut contender = Contender::new(connection, &self.clock, key);
            let mut cached = self.row_cache.with(|row_cache| row_cache.take(key));
            let results = self.write(connection, &mut contender, &mut cached, calls)?;
            let _forgotten = self.row_cache.with(|row_cache| row_cache.keep(key, cached));
            // What was written stands, even if the connection fails afterwards.
            Ok((results, contender.withdraw().is_ok()))
        })
    }

    /// Checks on a new connection that the server can take a write. The connection is not kept,
    /// so that a process which only opens the store and then forks has none to hand down.
    pub fn probe(&self) -> Result<(), Failure> {
        let connection = self.driver.connect()?;
        self.clock.set(&*connection)?;
        connection.replace(&hex(Digest::random()), None, b"", Some(1)).map(drop)
    }

    fn maintain(&self, connection: &dyn Connection) -> Result<(), Failure> {
        if self.clock.is_due() {
            self.clock.set(connection)?;
        }
        let now = clock::uptime();
        if now >= self.sweep_due.load(Relaxed) || self.new_rows.load(Relaxed) >= NEW_ROWS_PER_SWEEP
        {
            self.sweep_due.store(now + SWEEP_EVERY, Relaxed);
            self.new_rows.store(0, Relaxed);
            if connection.remove_expired(MOST_IN_A_SWEEP)? >= MOST_IN_A_SWEEP {
                self.sweep_due.store(now + SWEEP_EVERY / 100, Relaxed);
            }
        }
        Ok(())
    }

    /// Goes again only when the server has said that nothing was written. Any failure ends it.
    fn write(
        &self,
        connection: &dyn Connection,
        contender: &mut Contender,
        cached: &mut CachedRow,
        calls: &[Call],
    ) -> Result<Results, Failure> {
        let name = hex(calls[0].charges[0].key);
        let (mut is_verified, mut unexplained_losses) = (false, 0);
        while unexplained_losses < MOST_UNEXPLAINED_LOSSES {
            let mut update = self.update(connection, cached)?;
            let results = calls.iter().map(|call| update.apply(call)).collect();
            if !update.is_changed && is_verified {
                return Ok(results);
            }
            if !update.is_changed || contender.give_way(&*self.driver, &mut cached.pressure)? {
                cached.see(connection.read(&name)?);
                is_verified = true;
                continue;
            }
            let (value, version) = (format::encode(&update.record), version_of(&cached.row));
            let sent = clock::uptime();
            let (has_won, row) = connection
                .replace(&name, version, &value, update.lifetime())
                .map_err(Failure::after_sending)?;
            self.new_rows.fetch_add(u64::from(has_won && version.is_none()), Relaxed);
            unexplained_losses =
                if version_of(&row) == version { unexplained_losses + 1 } else { 0 };
            contender.press(&mut cached.pressure, clock::uptime() - sent, has_won);
            cached.see(row);
            if has_won {
                return Ok(results);
            }
            is_verified = true;
        }
        Err(Failure::Misconfigured("it turns down writes to a row that has not changed".into()))
    }

    fn update(&self, connection: &dyn Connection, cached: &CachedRow) -> Result<Update, Failure> {
        let record = match cached.row.as_ref().map(|row| format::decode(&row.value)) {
            None => return Ok(Update::new(Record::default(), self.clock.now())),
            Some(Ok(record)) => record,
            Some(Err(Unreadable::Damaged)) => {
                self.found_damage.store(true, Relaxed);
                return Ok(Update {
                    is_changed: true,
                    ..Update::new(Record::default(), self.clock.now())
                });
            }
            Some(Err(Unreadable::Newer(version))) => {
                return Err(Failure::Misconfigured(format!(
                    "a key there is in format {version}, which needs a newer sluicegate"
                )));
            }
        };
        // The last writer's reading of the server's clock may be ahead of ours. Taken as a step
        // back, that would age the usage a little at each change of writer.
        let at_least = record.written_at.saturating_add(clock::uptime() - cached.first_seen);
        if at_least > self.clock.now() + MOST_SKEW {
            self.clock.set(connection)?;
        }
        let now = self.clock.now();
        Ok(Update::new(record, if at_least > now + MOST_SKEW { now } else { now.max(at_least) }))
    }
}
