//! A process's connections to one server. Its callers take turns at each key, first come first
//! served, since they would only spoil each other's writes.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::driver::{Connection, Driver, Parker};
use crate::key::Digest;
use crate::store::lock::PerProcess;
use crate::store::remote::Failure;

/// Going out of turn is safe, and ends the wait of a signal handler that interrupted the holder.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

pub struct Pool {
    size: usize,
    state: PerProcess<State>,
}

#[derive(Default)]
struct State {
    idle: Vec<Box<dyn Connection>>,
    /// The keys whose turn it is.
    busy: Vec<Digest>,
    /// None of them could begin now.
    waiting: VecDeque<Arc<Waiter>>,
}

struct Waiter {
    key: Digest,
    parker: Box<dyn Parker>,
    verdict: OnceLock<Result<(), Failure>>,
}

impl State {
    fn has_room_for(&self, key: Digest, size: usize) -> bool {
        self.busy.len() < size && !self.busy.contains(&key)
    }

    fn try_begin(&mut self, key: Digest, size: usize) -> bool {
        let has_room = self.has_room_for(key, size);
        self.busy.extend(has_room.then_some(key));
        has_room
    }
}

impl Pool {
    pub fn new(size: usize) -> Pool {
        Pool { size, state: PerProcess::default() }
    }

    /// Runs `work` on a connection, once it is `key`'s turn. One that has failed is never reused.
    pub fn in_turn<T>(
        &self,
        driver: &dyn Driver,
        key: Digest,
        work: impl FnOnce(&dyn Connection) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        self.begin(driver, key)?;
        let result = self.connection(driver).and_then(|connection| {
            let done = work(&*connection)?;
            self.state.with(|state| state.idle.push(connection));
            Ok(done)
        });
        if let Err(outage @ Failure::Outage(_)) = &result {
            self.give_up(outage);
        }
        self.end(key);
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

    fn begin(&self, driver: &dyn Driver, key: Digest) -> Result<(), Failure> {
        if self.state.with(|state| state.try_begin(key, self.size)) {
            return Ok(());
        }
        let waiter = Arc::new(Waiter { key, parker: driver.parker()?, verdict: OnceLock::new() });
        let has_begun = self.state.with(|state| {
            let has_begun = state.try_begin(key, self.size);
            state.waiting.extend((!has_begun).then(|| waiter.clone()));
            has_begun
        });
        if has_begun {
            return Ok(());
        }
        let waited = waiter.parker.park(LONGEST_WAIT);
        self.state.with(|state| {
            waiter.verdict.get().cloned().unwrap_or_else(|| {
                state.waiting.retain(|other| !Arc::ptr_eq(other, &waiter));
                state.busy.push(key);
                Ok(())
            })
        })?;
        waited.inspect_err(|_| self.end(key))
    }

    fn end(&self, key: Digest) {
        let next = self.state.with(|state| {
            state.busy.swap_remove(state.busy.iter().position(|busy| *busy == key)?);
            let mut waiting = state.waiting.iter();
            let place = waiting.position(|waiter| state.has_room_for(waiter.key, self.size))?;
            let next = state.waiting.remove(place)?;
            state.busy.push(next.key);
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
