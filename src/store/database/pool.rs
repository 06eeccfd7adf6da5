//! A process's callers take turns at each key of a server, first come first served, since they
//! would only spoil each other's writes. Those who wait for one key share a write.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::connections::Connections;
use super::driver::{Connection, Driver, Parker};
use crate::clock::{self, Micros, SECOND};
use crate::key::Digest;
use crate::rule::Rule;
use crate::store::lock::PerProcess;
use crate::store::remote::{Call, Failure, Results};
use crate::store::{Charge, Command};

/// A caller with no time-out goes out of turn after this long, which is safe.
const LONGEST_WAIT: Micros = 30 * SECOND;
/// Callers who have shared a write tend to call again at once, and would just miss the next one.
/// So that waits for them, for this fraction of the time that theirs took, within these bounds.
const GATHERING_FRACTION: Micros = 10;
const SHORTEST_GATHERING: Micros = SECOND / 1000;
const LONGEST_GATHERING: Micros = SECOND / 200;

pub struct Pool {
    pub connections: Arc<Connections>,
    size: usize,
    state: PerProcess<State>,
}

#[derive(Default)]
struct State {
    busy: Vec<Turn>,
    /// None of them could begin now.
    waiting: VecDeque<Arc<Waiter>>,
    /// Keys whose next write waits until this uptime.
    gathering: Vec<(Digest, Micros)>,
}

#[derive(Clone, Copy, PartialEq)]
struct Turn {
    key: Digest,
    caller: u64,
}

struct Waiter {
    turn: Turn,
    /// Copies, since another greenlet cannot read this one's stack.
    calls: Vec<OwnedCall>,
    parker: Box<dyn Parker>,
    /// `None` if it is this waiter's turn, and else what came of its calls.
    verdict: OnceLock<Option<Result<Results, Failure>>>,
}

struct OwnedCall {
    command: Command,
    rules: Vec<Rule>,
    tokens: u64,
    given_time: Option<Micros>,
}

impl Waiter {
    fn new(turn: Turn, calls: &[Call], parker: Box<dyn Parker>) -> Waiter {
        let owned = |call: &Call| OwnedCall {
            command: call.action.into(),
            rules: call.charges[0].rules.into(),
            tokens: call.charges[0].tokens,
            given_time: call.given_time,
        };
        Waiter { turn, calls: calls.iter().map(owned).collect(), parker, verdict: OnceLock::new() }
    }

    fn calls(&self) -> impl Iterator<Item = Call<'_>> {
        self.calls.iter().map(|OwnedCall { command, rules, tokens, given_time }| Call {
            action: command.action(),
            charges: [Charge { rules, key: self.turn.key, tokens: *tokens }][..].into(),
            given_time: *given_time,
            prefetch: 0,
        })
    }

    fn tell(&self, verdict: Option<Result<Results, Failure>>) {
        _ = self.verdict.set(verdict);
        self.parker.unpark();
    }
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
    pub fn new(driver: Arc<dyn Driver>) -> Pool {
        let size = driver.max_connections();
        Pool { connections: Connections::new(driver), size, state: PerProcess::default() }
    }

    /// Has `write` apply `calls`, which are on one key, together with those that wait for that key.
    /// They may queue for up to `timeout`. A connection that has failed is never reused.
    pub fn apply(
        &self,
        driver: &dyn Driver,
        calls: &[Call],
        timeout: Option<Micros>,
        write: impl FnOnce(&dyn Connection, &[Call]) -> Written,
    ) -> Result<Results, Failure> {
        let turn = Turn { key: calls[0].charges[0].key, caller: driver.caller()? };
        if let Some(results) = self.begin(driver, turn, calls, timeout)? {
            return Ok(results);
        }
        let mut others = Vec::new();
        let mut result = self.connection(driver, turn.key).and_then(|connection| {
            others = self.take_waiters_for(turn.key);
            let own = calls.iter().map(|call| call.with(call.action, call.charges[0]));
            let all: Vec<_> = own.chain(others.iter().flat_map(|other| other.calls())).collect();
            let start = (!others.is_empty()).then(clock::uptime);
            let written = write(&*connection, &all);
            match &written {
                Ok((_, true)) => self.connections.free(connection),
                _ => self.connections.discard(connection, written.as_ref().err()),
            }
            start.inspect(|start| self.note_shared_write(turn.key, *start));
            written.map(|(results, _)| results)
        });
        for other in others.iter().rev() {
            other.tell(Some(match &mut result {
                Ok(results) => Ok(results.split_off(results.len() - other.calls.len())),
                // Ctrl-C or a bug of the driver's is for this caller alone to raise. The write may
                // have gone out, so the others' calls must not be sent again.
                Err(Failure::Interrupted) => {
                    Err(Failure::Unanswered("a shared write was interrupted".into()))
                }
                Err(failure) => Err(failure.clone()),
            }));
        }
        if let Some(why) = result.as_ref().err().and_then(Failure::outage) {
            self.give_up(&Failure::Outage(why.clone()));
        }
        self.end(turn);
        result
    }

    fn connection(&self, driver: &dyn Driver, key: Digest) -> Result<Box<dyn Connection>, Failure> {
        let (turns, gathering) = self.state.with(|state| {
            let place = state.gathering.iter().position(|(other, _)| *other == key);
            (state.busy.len(), place.map(|place| state.gathering.swap_remove(place).1))
        });
        if let Some(left @ 1..) = gathering.map(|until| until - clock::uptime()) {
            driver.threads().sleep(Duration::from_micros(left as u64))?;
        }
        // A caller that goes out of turn cannot wait for the others' connections either.
        self.connections.take(driver.timeout(), self.size.max(turns))
    }

    fn note_shared_write(&self, key: Digest, start: Micros) {
        let now = clock::uptime();
        let time = ((now - start) / GATHERING_FRACTION).min(LONGEST_GATHERING);
        if time >= SHORTEST_GATHERING {
            self.state.with(|state| {
                state.gathering.retain(|(_, until)| *until > now);
                state.gathering.push((key, now + time));
            });
        }
    }

    fn take_waiters_for(&self, key: Digest) -> Vec<Arc<Waiter>> {
        let mut taken = Vec::new();
        self.state.with(|state| {
            state.waiting.retain(|waiter| {
                taken.extend((waiter.turn.key == key).then(|| waiter.clone()));
                waiter.turn.key != key
            })
        });
        taken
    }

    /// `None` once it is the caller's turn, or the results if another caller has applied its calls.
    fn begin(
        &self,
        driver: &dyn Driver,
        turn: Turn,
        calls: &[Call],
        timeout: Option<Micros>,
    ) -> Result<Option<Results>, Failure> {
        let too_slow = || Failure::Unserved("calls queue for longer than its time-out".into());
        if timeout.is_some_and(|timeout| timeout <= 0) {
            return Err(too_slow());
        }
        if self.state.with(|state| state.try_begin(turn, self.size)) {
            return Ok(None);
        }
        let waiter = Arc::new(Waiter::new(turn, calls, driver.parker()?));
        let has_begun = self.state.with(|state| {
            let has_begun = state.try_begin(turn, self.size);
            state.waiting.extend((!has_begun).then(|| waiter.clone()));
            has_begun
        });
        if has_begun {
            return Ok(None);
        }
        let park = |time: Micros| waiter.parker.park(Duration::from_micros(time as u64));
        let mut parked = park(timeout.unwrap_or(LONGEST_WAIT));
        let was_waiting = self.state.with(|state| {
            let place = state.waiting.iter().position(|other| Arc::ptr_eq(other, &waiter));
            let was_waiting = place.and_then(|place| state.waiting.remove(place)).is_some();
            state.busy.extend(was_waiting.then_some(turn));
            was_waiting
        });
        // A write that has its calls may be under way, and its answer is the only true one.
        while !was_waiting && parked.is_ok() && waiter.verdict.get().is_none() {
            parked = park(LONGEST_WAIT);
        }
        if was_waiting && timeout.is_some() {
            parked = parked.and(Err(too_slow()));
        }
        match waiter.verdict.get() {
            Some(Some(result)) => result.clone().map(Some),
            None if !was_waiting => parked.map(|()| None),
            _ => parked.map(|()| None).inspect_err(|_| self.end(turn)),
        }
    }

    fn end(&self, turn: Turn) {
        let next = self.state.with(|state| {
            state.busy.swap_remove(state.busy.iter().position(|busy| *busy == turn)?);
            let mut waiting = state.waiting.iter();
            let place =
                waiting.position(|waiter| state.has_room_for(waiter.turn.key, self.size))?;
            let next = state.waiting.remove(place)?;
            state.busy.push(next.turn);
            _ = next.verdict.set(None);
            Some(next)
        });
        next.inspect(|next| next.parker.unpark());
    }

    /// Those who wait have waited for this failure too, and must not each wait for one more.
    fn give_up(&self, outage: &Failure) {
        let waiting = self.state.with(|state| std::mem::take(&mut state.waiting));
        waiting.iter().for_each(|waiter| waiter.tell(Some(Err(outage.clone()))));
    }
}

/// Each call's result, and whether the connection can be used again.
pub type Written = Result<(Results, bool), Failure>;
