//! A process's connections to one server.
//!
//! Each is made in the background. A caller takes whichever comes first, a new connection or one
//! that is freed, and a handshake that outlasts its caller's time-out is kept for later callers.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::driver::{Connection, Deferred, Driver, Parker};
use crate::clock::{self, Micros, SECOND};
use crate::store::lock::PerProcess;
use crate::store::remote::Failure;

/// A server that has turned one more connection away is not asked for another this soon.
const PAUSE_AFTER_FAILING: Micros = SECOND;

pub type Job = Box<dyn FnOnce(&dyn Connection) -> Result<(), Failure> + Send>;

/// What became of a job that was meant for a spare connection.
pub enum Delegated {
    Started,
    /// A spare connection is on its way, so the job should be offered again.
    NotYet,
    /// The caller has to do it on its own connection.
    No,
}

pub struct Connections {
    driver: Arc<dyn Driver>,
    state: PerProcess<State>,
}

/// Connections are handed out of it to be dropped, since closing one runs Python code.
#[derive(Default)]
struct State {
    idle: Vec<Box<dyn Connection>>,
    /// How many callers have a connection.
    in_use: usize,
    /// How many threads in the background will each bring a connection, or else a failure.
    coming: usize,
    waiting: VecDeque<Arc<Waiter>>,
    /// The uptime until which the connections in use have to be enough.
    paused_until: Micros,
    /// Whether the last work in the background failed.
    has_failed: bool,
    /// An unexpected exception from the background, which no caller was waiting for.
    exception: Option<Deferred>,
}

struct Waiter {
    parker: Box<dyn Parker>,
    /// It is set as the waiter leaves the queue. `None` then means that it should try again.
    verdict: Mutex<Option<Result<Box<dyn Connection>, Deferred>>>,
}

impl State {
    fn lend(&mut self) -> Option<Result<Box<dyn Connection>, Deferred>> {
        let idle = || self.idle.pop().inspect(|_| self.in_use += 1).map(Ok);
        self.exception.take().map(Err).or_else(idle)
    }

    fn needs_another(&self, most: usize) -> bool {
        let is_paused = self.in_use > 0 && clock::uptime() < self.paused_until;
        self.coming < self.waiting.len() && self.in_use + self.coming < most && !is_paused
    }

    /// Empties the queue. The waiters share an outage, and after any other failure they try again.
    fn dismiss(&mut self, outage: Option<&String>) -> VecDeque<Arc<Waiter>> {
        for waiter in &self.waiting {
            let failure = outage.cloned().map(Failure::Outage);
            *waiter.verdict.lock() = failure.map(|it| Err(Box::new(|| it) as Deferred));
        }
        std::mem::take(&mut self.waiting)
    }
}

impl Connections {
    pub fn new(driver: Arc<dyn Driver>) -> Arc<Connections> {
        Arc::new(Connections { driver, state: PerProcess::default() })
    }

    /// Waits up to `timeout` for a connection, which must then go to `free` or `discard`. It opens
    /// one only if there are fewer than `most`.
    pub fn take(
        self: &Arc<Self>,
        timeout: Micros,
        most: usize,
    ) -> Result<Box<dyn Connection>, Failure> {
        let mut deadline = None;
        loop {
            if let Some(idle) = self.state.with(State::lend) {
                let idle = idle.map_err(|raise| raise())?;
                match idle.is_stale() {
                    Ok(false) => return Ok(idle),
                    Ok(true) => self.discard(idle, None),
                    Err(failure) => {
                        self.discard(idle, Some(&failure));
                        return Err(failure);
                    }
                }
                continue;
            }
            let deadline = *deadline.get_or_insert_with(|| clock::uptime() + timeout);
            if let Some(connection) = self.wait(deadline, most)? {
                return Ok(connection);
            }
        }
    }

    pub fn free(&self, connection: Box<dyn Connection>) {
        self.pass_on(connection, |state| state.in_use = state.in_use.saturating_sub(1));
    }

    /// After an outage the idle connections are in doubt too, and so they go with this one.
    pub fn discard(&self, connection: Box<dyn Connection>, failure: Option<&Failure>) {
        drop(connection);
        let outage = failure.and_then(Failure::outage);
        let (waiters, _in_doubt) = self.state.with(|state| {
            state.in_use = state.in_use.saturating_sub(1);
            (state.dismiss(outage), outage.map(|_| std::mem::take(&mut state.idle)))
        });
        waiters.iter().for_each(|waiter| waiter.parker.unpark());
    }

    /// Runs `job` in the background, on a connection other than the one that the caller holds.
    /// After a failure there, a caller does the next job itself, and so meets any lasting error.
    pub fn delegate(self: &Arc<Self>, job: Job) -> Result<Delegated, Failure> {
        let most = self.driver.max_connections();
        let spare = self.state.with(|state| {
            let has_room = state.in_use < most && clock::uptime() >= state.paused_until;
            if std::mem::take(&mut state.has_failed) || !has_room {
                return Err(Delegated::No);
            }
            if state.coming > 0 {
                return Err(Delegated::NotYet);
            }
            state.coming += 1;
            Ok(state.idle.pop())
        });
        match spare {
            Ok(idle) => self.start(idle, job).map(|()| Delegated::Started),
            Err(otherwise) => Ok(otherwise),
        }
    }

    /// `None` if the caller should try again.
    fn wait(
        self: &Arc<Self>,
        deadline: Micros,
        most: usize,
    ) -> Result<Option<Box<dyn Connection>>, Failure> {
        let waiter = Arc::new(Waiter { parker: self.driver.parker()?, verdict: Mutex::new(None) });
        let queued = self.state.with(|state| {
            state.idle.is_empty().then(|| {
                state.waiting.push_back(waiter.clone());
                let must_connect = state.needs_another(most);
                state.coming += usize::from(must_connect);
                must_connect
            })
        });
        let Some(must_connect) = queued else { return Ok(None) };
        let started = if must_connect { self.start(None, Box::new(|_| Ok(()))) } else { Ok(()) };
        let left = Duration::from_micros((deadline - clock::uptime()).max(0) as u64);
        let parked = started.and_then(|()| waiter.parker.park(left));
        let (was_waiting, others_work) = self.state.with(|state| {
            let place = state.waiting.iter().position(|other| Arc::ptr_eq(other, &waiter));
            (place.and_then(|place| state.waiting.remove(place)).is_some(), state.in_use > 0)
        });
        let verdict = waiter.verdict.lock().take();
        match (parked, verdict) {
            (Ok(()), Some(verdict)) => verdict.map(Some).map_err(|raise| raise()),
            (Ok(()), None) if !was_waiting => Ok(None),
            // If the connections in use have failed too, their own callers will say so.
            (Ok(()), None) if others_work => {
                Err(Failure::Unserved("no connection came free within its time-out".into()))
            }
            (Ok(()), None) => Err(Failure::timed_out()),
            (Err(interrupted), verdict) => {
                verdict.into_iter().flatten().for_each(|connection| self.free(connection));
                Err(interrupted)
            }
        }
    }

    /// Has a thread run `job` on `idle` or a new connection. The caller has counted it as coming.
    fn start(self: &Arc<Self>, idle: Option<Box<dyn Connection>>, job: Job) -> Result<(), Failure> {
        // A start that is interrupted may have made a thread or not, so either side can claim this.
        let work = Arc::new(Mutex::new(Some((idle, job))));
        let claim = move || work.lock().take();
        let (this, claim_there) = (self.clone(), claim.clone());
        let run = move || claim_there().into_iter().for_each(|(idle, job)| this.bring(idle, job));
        let Err(failure) = self.driver.threads().start(Box::new(run), Duration::ZERO) else {
            return Ok(());
        };
        match (failure, claim()) {
            // An interpreter that is exiting starts no threads, but its last calls still count.
            (Failure::Unserved(_), Some((idle, job))) => {
                self.bring(idle, job);
                Ok(())
            }
            (failure, Some(_unstarted)) => {
                let waiters = self.state.with(|state| {
                    state.coming = state.coming.saturating_sub(1);
                    state.dismiss(None)
                });
                waiters.iter().for_each(|waiter| waiter.parker.unpark());
                Err(failure)
            }
            (failure, None) => Err(failure),
        }
    }

    fn bring(&self, idle: Option<Box<dyn Connection>>, job: Job) {
        let work = || {
            let connection = match idle {
                Some(idle) if !idle.is_stale()? => idle,
                stale => {
                    drop(stale);
                    self.driver.connect()?
                }
            };
            job(&*connection).map(|()| connection)
        };
        match work() {
            Ok(connection) => self.pass_on(connection, |state| {
                state.coming = state.coming.saturating_sub(1);
                (state.has_failed, state.paused_until) = (false, 0);
            }),
            Err(failure) => self.note_failure(failure),
        }
    }

    /// Gives the connection to the caller who has waited longest, or else keeps it.
    fn pass_on(&self, connection: Box<dyn Connection>, count: impl FnOnce(&mut State)) {
        let most = self.driver.max_connections();
        let (next, _surplus) = self.state.with(|state| {
            count(state);
            let Some(next) = state.waiting.pop_front() else {
                state.idle.push(connection);
                return (None, (state.idle.len() > most).then(|| state.idle.remove(0)));
            };
            state.in_use += 1;
            *next.verdict.lock() = Some(Ok(connection));
            (Some(next), None)
        });
        next.inspect(|next| next.parker.unpark());
    }

    fn note_failure(&self, failure: Failure) {
        let (outage, is_exception) =
            (failure.outage().cloned(), matches!(failure, Failure::Interrupted));
        let mut deferred = Some(self.driver.defer(failure));
        let waiters = self.state.with(|state| {
            state.coming = state.coming.saturating_sub(1);
            (state.has_failed, state.paused_until) = (true, clock::uptime() + PAUSE_AFTER_FAILING);
            // A server at its limit of connections still serves those that it has.
            if outage.is_some() && state.in_use + state.coming > 0 {
                return VecDeque::new();
            }
            let waiters = state.dismiss(outage.as_ref());
            match waiters.front() {
                Some(first) => *first.verdict.lock() = deferred.take().map(Err),
                None if is_exception => std::mem::swap(&mut state.exception, &mut deferred),
                None => {}
            }
            waiters
        });
        waiters.iter().for_each(|waiter| waiter.parker.unpark());
    }
}
