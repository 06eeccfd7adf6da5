//! Deciding on one server: read a key's row, apply the calls, and write it back if it is unchanged.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};

use super::connections::Delegated;
use super::driver::{Connection, Driver, version_of};
use super::fairness::{self, Contender, Pressure};
use super::format::{self, Unreadable};
use super::pool::Pool;
use super::record::{Record, Update};
use super::row_cache::{CachedRow, RowCache};
use super::server_clock::ServerClock;
use super::sweeper::Sweeper;
use crate::clock::{self, Micros, SECOND};
use crate::key::Digest;
use crate::store::lock::Striped;
use crate::store::remote::{Call, Failure, Results, hex};

/// A row from further ahead than this shows a step of the clock, and not two machines' readings.
const MOST_SKEW: Micros = 5 * SECOND;
/// A server that can write within this is near. One more round trip to it now and then costs a
/// caller less than a second connection from each process would cost the server.
const NEAR: Micros = SECOND / 200;
/// A probe waits for a handshake to end, and this only keeps it from waiting for ever.
const PROBE_TIMEOUT: Micros = 60 * SECOND;
/// Servers round a row's expiry up by less than this.
const EXPIRY_MARGIN: Micros = 2 * SECOND;
/// A write may be turned down with the row unchanged, to end a deadlock, but not time after time.
const MOST_UNEXPLAINED_LOSSES: u32 = 100;

pub struct Database {
    pub driver: Arc<dyn Driver>,
    pub found_damage: AtomicBool,
    pool: Pool,
    clock: ServerClock,
    row_cache: Striped<RowCache>,
    sweeper: Sweeper,
    /// The least time that a write has taken since the last probe.
    quickest_write: AtomicI64,
    /// A key on which the background has found a priority hint.
    hinted: Striped<Option<Digest>>,
}

impl Database {
    pub fn new(driver: Box<dyn Driver>) -> Arc<Database> {
        let driver: Arc<dyn Driver> = driver.into();
        Arc::new(Database {
            found_damage: false.into(),
            pool: Pool::new(driver.clone()),
            clock: ServerClock::new(driver.clock_error()),
            row_cache: Striped::default(),
            sweeper: Sweeper::default(),
            quickest_write: Micros::MAX.into(),
            hinted: Striped::default(),
            driver,
        })
    }

    /// Applies calls that all have one charge on the same key, in order and in one write.
    ///
    /// An event loop's calls could queue without bound, so the time that they have `queued_for`
    /// counts towards the time-out. Refunds and other changes have no fallback, and always go.
    pub fn apply(
        self: &Arc<Self>,
        calls: &[Call],
        queued_for: Option<Micros>,
    ) -> Result<Results, Failure> {
        let (key, driver) = (calls[0].charges[0].key, &*self.driver);
        let timeout = queued_for.map(|queued_for| driver.timeout() - queued_for);
        let timeout = timeout.filter(|_| calls.iter().all(|call| call.action.has_a_fallback()));
        self.pool.apply(driver, calls, timeout, |connection, calls| {
            self.maintain_if_due(connection)?;
            let mut contender = Contender::new(connection, &self.clock, key);
            let mut cached = self.row_cache.with(|row_cache| row_cache.take(key));
            // The row may have been removed or not, and this guess is right either way.
            if cached.expired_by.is_some_and(|time| time < clock::uptime()) {
                cached.see(None);
            }
            let results = self.write(connection, &mut contender, &mut cached, calls)?;
            let _forgotten = self.row_cache.with(|row_cache| row_cache.keep(key, cached));
            // What was written stands, even if the connection fails afterwards.
            Ok((results, contender.withdraw().is_ok()))
        })
    }

    /// Checks that the server can take a write, and leaves a connection ready for the next call.
    pub fn probe(&self) -> Result<(), Failure> {
        let connections = &self.pool.connections;
        let connection = connections.take(PROBE_TIMEOUT, self.driver.max_connections())?;
        let checked = self.check(&*connection);
        match &checked {
            Ok(()) => connections.free(connection),
            Err(failure) => connections.discard(connection, Some(failure)),
        }
        checked
    }

    fn check(&self, connection: &dyn Connection) -> Result<(), Failure> {
        self.clock.set(connection)?;
        let sent = clock::uptime();
        connection.replace(&hex(Digest::random()), None, b"", Some(1))?;
        self.quickest_write.store(clock::uptime() - sent, Relaxed);
        // A short job would end before a sweep in the background did.
        self.maintain(connection)
    }

    fn maintain_if_due(self: &Arc<Self>, connection: &dyn Connection) -> Result<(), Failure> {
        if !self.clock.has_been_set() {
            self.clock.set(connection)?;
        }
        if (self.clock.is_due() || self.sweeper.is_due())
            && let Delegated::No = self.delegate(Database::maintain)?
        {
            self.maintain(connection)?;
        }
        Ok(())
    }

    fn maintain(&self, connection: &dyn Connection) -> Result<(), Failure> {
        if self.clock.is_due() {
            self.clock.set(connection)?;
        }
        if self.sweeper.is_due() {
            self.sweeper.sweep(connection)?;
        }
        Ok(())
    }

    /// Keeps a round trip that is not the caller's own out of its way, if the server is far.
    fn delegate(
        self: &Arc<Self>,
        job: impl FnOnce(&Database, &dyn Connection) -> Result<(), Failure> + Send + 'static,
    ) -> Result<Delegated, Failure> {
        if self.quickest_write.load(Relaxed) < NEAR {
            return Ok(Delegated::No);
        }
        let this = self.clone();
        self.pool.connections.delegate(Box::new(move |connection| job(&this, connection)))
    }

    /// Looks for a priority hint when it is time to. Returns whether the caller has stood back.
    fn give_way(
        self: &Arc<Self>,
        key: Digest,
        contender: &mut Contender,
        pressure: &mut Pressure,
    ) -> Result<bool, Failure> {
        if self.hinted.with(|hinted| hinted.take_if(|hinted| *hinted == key)).is_some() {
            *pressure = Pressure::HINTED;
        }
        if !pressure.calls_for_a_look() {
            return Ok(false);
        }
        if contender.has_rivals(pressure) {
            return contender.give_way(&*self.driver, pressure);
        }
        let look = move |this: &Database, connection: &dyn Connection| {
            if fairness::is_hinted(connection, &this.clock, key)? {
                this.hinted.with(|hinted| *hinted = Some(key));
            }
            Ok(())
        };
        match self.delegate(look)? {
            Delegated::No => return contender.give_way(&*self.driver, pressure),
            Delegated::Started => *pressure = Pressure::default(),
            Delegated::NotYet => {}
        }
        Ok(false)
    }

    /// Goes again only when the server has said that nothing was written. Any failure ends it.
    fn write(
        self: &Arc<Self>,
        connection: &dyn Connection,
        contender: &mut Contender,
        cached: &mut CachedRow,
        calls: &[Call],
    ) -> Result<Results, Failure> {
        let key = calls[0].charges[0].key;
        let name = hex(key);
        let (mut is_verified, mut unexplained_losses) = (false, 0);
        while unexplained_losses < MOST_UNEXPLAINED_LOSSES {
            let mut update = self.update(connection, cached)?;
            let results = calls.iter().map(|call| update.apply(call)).collect();
            if !update.is_changed && is_verified {
                return Ok(results);
            }
            if !update.is_changed || self.give_way(key, contender, &mut cached.pressure)? {
                cached.see(connection.read(&name)?);
                is_verified = true;
                continue;
            }
            let (value, version) = (format::encode(&update.record), version_of(&cached.row));
            let sent = clock::uptime();
            let (has_won, row) = connection
                .replace(&name, version, &value, update.lifetime())
                .map_err(|failure| match connection.may_have_written() {
                    true => failure.after_sending(),
                    false => failure,
                })?;
            let trip = clock::uptime() - sent;
            self.quickest_write.fetch_min(trip, Relaxed);
            if has_won && version.is_none() {
                self.sweeper.note_new_row();
            }
            unexplained_losses =
                if version_of(&row) == version { unexplained_losses + 1 } else { 0 };
            contender.press(&mut cached.pressure, trip, has_won);
            cached.see(row);
            if has_won {
                let lifetime = update.lifetime().filter(|_| self.driver.replaces_expired_rows());
                cached.expired_by =
                    lifetime.map(|it| sent + trip + it as Micros * SECOND + EXPIRY_MARGIN);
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
