//! A process's connections to one server. Its callers take turns at each key, first come first
//! served, since they would only spoil each other's writes.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::driver::{Connection, Driver, Parker};
use crate::clock::{Micros, SECOND};
use crate::key::Digest;
use crate::store::lock::PerProcess;
use crate::store::remote::Failure;

/// A thread that has waited this long goes out of turn, which is safe.
const LONGEST_WAIT: Micros = 30 * SECOND;

pub struct Pool {
    size: usize,
    state: PerProcess<State>,
}

#[derive(Default)]
struct State {
    idle: Vec<Box<dyn Connection>>,
    busy: Vec<Turn>,
    /// None of them could begin now.
    waiting: VecDeque<Arc<Waiter>>,
}

#[derive(Clone, Copy, PartialEq)]
struct Turn {
    key: Digest,
    caller: u64,
}

struct Waiter {
    turn: Turn,
    parker: Box<dyn Parker>,
    verdict: OnceLock<Result<(), Failure>>,
}

impl State {
    fn has_room_for(&self, key: Digest, size: usize) -> bool {
        self.busy.len() < size && self.busy.iter().all(|turn| turn.key != key)
    }

    /// A signal handler goes out of turn, since the call that it interrupted cannot end before it.
    fn try_begin(&mut self, turn: Turn, size: usize) -> bool {
        let mut turns = self.busy.iter().chain(self.waiting.iter().map(|waiter| &waiter.turn));
        let may_begin =
            self.has_room_for(turn.key, size) || turns.any(|other| other.caller == turn.caller);
        self.busy.extend(may_begin.then_some(turn));
        may_begin
    }
}

impl Pool {
    pub fn new(size: usize) -> Pool {
        Pool { size, state: PerProcess::default() }
    }

    /// Runs `work` on a connection, once it is `key`'s turn. One that has failed is never reused.
    ///
    /// An event loop's calls could queue without bound, so they say how long they have
    /// `queued_for`, and their queueing counts towards the time-out.
    pub fn in_turn<T>(
        &self,
        driver: &dyn Driver,
        key: Digest,
        queued_for: Option<Micros>,
        work: impl FnOnce(&dyn Connection) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let turn = Turn { key, caller: driver.caller()? };
        self.begin(driver, turn, queued_for.map(|queued| driver.timeout() - queued))?;
        let result = self.connection(driver).and_then(|connection| {
            let done = work(&*connection)?;
            self.state.with(|state| state.idle.push(connection));
            Ok(done)
        });
        if let Err(outage @ Failure::Outage(_)) = &result {
            self.give_up(outage);
        }
        self.end(turn);
        result
    }

    fn connection(&self, driver: &dyn Driver) -> Result<Box<dyn Connection>, Failure> {
        while let Some(idle) = self.state.with(|state| state.idle.pop()) {
            if !idle.is_stale()? {
                return Ok(idle);
            }
        }
        driver.connect()
    }

    fn begin(
        &self,
        driver: &dyn Driver,
        turn: Turn,
        timeout: Option<Micros>,
    ) -> Result<(), Failure> {
        let too_slow = || Failure::Outage("calls queue for longer than its time-out".into());
        if timeout.is_some_and(|timeout| timeout <= 0) {
            return Err(too_slow());
        }
        if self.state.with(|state| state.try_begin(turn, self.size)) {
            return Ok(());
        }
        let waiter = Arc::new(Waiter { turn, parker: driver.parker()?, verdict: OnceLock::new() });
        let has_begun = self.state.with(|state| {
            let has_begun = state.try_begin(turn, self.size);
            state.waiting.extend((!has_begun).then(|| waiter.clone()));
            has_begun
        });
        if has_begun {
            return Ok(());
        }
        let waited =
            waiter.parker.park(Duration::from_micros(timeout.unwrap_or(LONGEST_WAIT) as u64));
        self.state.with(|state| {
            waiter.verdict.get().cloned().unwrap_or_else(|| {
                state.waiting.retain(|other| !Arc::ptr_eq(other, &waiter));
                if timeout.is_some() {
                    return Err(too_slow());
                }
                state.busy.push(turn);
                Ok(())
            })
        })?;
        waited.inspect_err(|_| self.end(turn))
    }

    fn end(&self, turn: Turn) {
        let next = self.state.with(|state| {
            state.busy.swap_remove(state.busy.iter().position(|busy| *busy == turn)?);
            let mut waiting = state.waiting.iter();
            let place =
                waiting.position(|waiter| state.has_room_for(waiter.turn.key, self.size))?;
            let next = state.waiting.remove(place)?;
            state.busy.push(next.turn);
            _ = next.verdict.set(Ok(()));
            Some(next)
        });
        next.inspect(|next| next.parker.unpark());
    }

    /// Those who wait have waited for this failure too, and must not each wait for one more.
    fn give_up(&self, outage: &Failure) {
        let (waiting, _in_doubt) = self.state.with(|state| {
            state.waiting.iter().for_each(|waiter| _ = waiter.verdict.set(Err(outage.clone())));
            (std::mem::take(&mut state.waiting), std::mem::take(&mut state.idle))
        });
        waiting.iter().for_each(|waiter| waiter.parker.unpark());
    }
}
