//! Waiting for a turn.
//!
//! Only the first in a key's queue asks the store. If a lone bucket refuses, it books the turn
//! there, which keeps the pace exact and orders it among other processes. Under any other rule it
//! sleeps uncharged, and asks again. At a leaky bucket everyone books on arrival, so that the store
//! can say when it is full.

mod answers;
mod forecast;

use std::sync::Arc;

use super::queue::{self, Entry, OVERDUE, Position, Waker};
use super::{Claim, Sleep, claim};
use crate::clock::{Micros, NEVER};
use crate::rule::{Kind, Rule};
use crate::store::{Outcomes, Request, Store};

/// A leaky bucket makes up for waking this late, but lets no burst out after a longer stall.
const CATCH_UP: Micros = 2_000;
/// Nothing tells one process that another has freed a slot, so it asks this often.
const SLOT_POLL: Micros = 20_000;

pub enum Progress {
    Call(Request),
    Sleep(Sleep),
    /// The claims are charged, and their slots held.
    Admitted,
    /// Nothing is charged, and the claims' outcomes say why.
    Refused,
    /// The same, except that the claims are charged for a turn that is too far off.
    BookedInVain,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Arriving,
    /// Finding out whether the `nth` claim's turn, behind `queued` tokens, can come in time.
    Forecasting {
        nth: usize,
        queued: u128,
    },
    /// Uncharged, until it is first and this time has come.
    Queued {
        until: Micros,
        slack: Micros,
    },
    /// First in the queue, and about to sleep for this long before it asks for a slot again.
    OutOfSlots(Micros),
    Taking,
    Booking,
    /// Charged, until its turn.
    Booked,
    Admitted,
    Refused,
    BookedInVain,
}

impl Phase {
    const UNTIL_FIRST: Phase = Phase::Queued { until: Micros::MIN, slack: 0 };
}

/// Each method is given the same claims, which are on one store and have different keys.
pub struct Wait {
    store: Arc<Store>,
    /// The uptime, as the caller last gave it.
    uptime: Micros,
    /// On the wait's own clock, and in uptime.
    started: (Micros, Micros),
    number: u64,
    phase: Phase,
    entry: Option<Entry>,
    waker: Waker,
    /// Tokens have come back, so a refusal that this process remembers may be out of date.
    was_notified: bool,
    /// A manual clock moves only after the caller's other tasks have had a chance to run.
    has_yielded: bool,
}

impl Wait {
    pub fn new(claims: &[Claim], waker: &Waker, uptime: Micros) -> Wait {
        let store = claims[0].budget.store.clone();
        Wait {
            started: (store.clock.manual().map_or(uptime, |time| time.now()), uptime),
            store,
            uptime,
            number: number_for(waker),
            phase: Phase::Arriving,
            entry: None,
            waker: waker.clone(),
            was_notified: false,
            has_yielded: false,
        }
    }

    pub fn set_waker(&mut self, waker: &Waker) {
        if waker.goes_first {
            self.number = number_for(waker);
        }
        self.entry.iter_mut().for_each(|entry| entry.set_waker(waker, self.number));
        (self.waker, self.has_yielded) = (waker.clone(), false);
    }

    /// Goes as far as it can by itself.
    pub fn advance(&mut self, claims: &[Claim], uptime: Micros) -> Progress {
        self.uptime = uptime;
        loop {
            self.phase = match self.phase {
                Phase::Arriving => self.arrive(claims),
                Phase::Queued { .. } | Phase::Booked => match self.check_position(claims) {
                    Ok(phase) => phase,
                    Err(sleep) => return Progress::Sleep(sleep),
                },
                Phase::OutOfSlots(time) => {
                    self.phase = Phase::UNTIL_FIRST;
                    return Progress::Sleep(self.sleep(Sleep::at_least(time)));
                }
                Phase::Forecasting { nth, queued } => {
                    return Progress::Call(forecast::request(&claims[nth], queued));
                }
                Phase::Taking => {
                    // Prefetched tokens have no turns of their own.
                    let must_ask = self.was_notified || claims.iter().any(Claim::leaks);
                    return Progress::Call(claim::take(claims, must_ask));
                }
                Phase::Booking => return Progress::Call(answers::booking(&claims[0])),
                Phase::Admitted => return Progress::Admitted,
                Phase::Refused => return Progress::Refused,
                Phase::BookedInVain => return Progress::BookedInVain,
            }
        }
    }

    /// Takes the answer to the last `Progress::Call`.
    pub fn note_answer(&mut self, claims: &mut [Claim], answer: &Outcomes, uptime: Micros) {
        self.uptime = uptime;
        self.phase = match self.phase {
            Phase::Forecasting { nth, queued } => self.forecast(&mut claims[nth], queued, answer),
            Phase::Booking => self.note_booking(claims, answer),
            _ if claim::note_take(claims, answer) => self.await_turn(claims),
            _ => self.note_refusal(claims),
        };
    }

    /// Leaves the queue. Returns whether the claims are charged, and so have to be refunded.
    pub fn leave(self, claims: &[Claim]) -> bool {
        if let (Phase::Booked, Some(entry)) = (self.phase, &self.entry) {
            entry.give_up(leaking_time(claims));
        }
        matches!(self.phase, Phase::Booked | Phase::Admitted | Phase::BookedInVain)
    }

    /// The time on the wait's own clock.
    fn now(&self) -> Micros {
        self.store.clock.manual().map_or(self.uptime, |time| time.now())
    }

    /// What is left of a claim's time-out.
    fn left(&self, claim: &Claim) -> Micros {
        claim.timeout.unwrap_or(0).saturating_sub((self.now() - self.started.0).max(0))
    }

    /// The same in real time, which is what slots and other waiters take, whatever the clock.
    fn really_left(&self, claim: &Claim) -> Micros {
        claim.timeout.unwrap_or(0) - (self.uptime - self.started.1).max(0)
    }

    /// Moves to this claim's queue, and says whether it may ask the store at once.
    fn join(&mut self, claim: &Claim) -> bool {
        if self.entry.as_ref().is_some_and(|entry| entry.key() == claim.key) {
            return false;
        }
        let (entry, may_ask) =
            Entry::join(&self.store, claim.key, self.number, claim.tokens, &self.waker);
        self.entry = Some(entry);
        may_ask
    }

    /// Whether as many tokens wait here as a leaky bucket holds.
    fn queue_is_full(&self, claim: &Claim) -> bool {
        let own = if self.entry.is_some() { 0 } else { u128::from(claim.tokens) };
        let waiting = || queue::inspect(&self.store, claim.key, |queue| queue.tokens + own);
        leaky(claim.rules()).any(|rule| waiting() > Some(rule.limit.into()))
    }

    fn arrive(&mut self, claims: &[Claim]) -> Phase {
        let uncharged =
            |claim: &Claim| queue::inspect(&self.store, claim.key, |queue| queue.uncharged);
        let must_queue = |claim: &Claim| match uncharged(claim) {
            _ if claim.timeout.is_none() => false,
            ahead if claim.leaks() => ahead > Some(0),
            // Calls to a remote store overlap, and so need an order before any is refused.
            ahead => ahead.is_some() || self.store.remote().is_some(),
        };
        match claims.iter().position(must_queue) {
            Some(nth) if !self.join(&claims[nth]) => self.behind_others(nth, &claims[nth]),
            _ => Phase::Taking,
        }
    }

    fn behind_others(&self, nth: usize, claim: &Claim) -> Phase {
        match claim.timeout == Some(NEVER) && claim.tokens <= 1 && !claim.leaks() {
            true => Phase::UNTIL_FIRST,
            false => self.forecasting(nth),
        }
    }

    fn forecasting(&self, nth: usize) -> Phase {
        Phase::Forecasting { nth, queued: self.entry.as_ref().map_or(0, Entry::queued) }
    }

    /// The next phase, or how long to sleep in this one.
    fn check_position(&mut self, claims: &[Claim]) -> Result<Phase, Sleep> {
        let Some(entry) = &self.entry else { return Ok(Phase::Taking) };
        let nth = claims.iter().position(|claim| claim.key == entry.key()).unwrap_or(0);
        let claim = &claims[nth];
        match (entry.position(), self.phase) {
            (Position::Behind { is_watching }, phase) => {
                let left = if phase == Phase::Booked { NEVER } else { self.really_left(claim) };
                match left.min(if is_watching { OVERDUE / 4 } else { NEVER }) {
                    ..=0 => Ok(self.forecasting(nth)),
                    time => Err(Sleep::at_least(time)),
                }
            }
            (Position::First { was_notified: true, .. }, Phase::Queued { .. }) => {
                self.was_notified = true;
                Ok(Phase::Taking)
            }
            (Position::First { .. }, Phase::Queued { until, slack }) => {
                self.sleep_until(until, slack).map(|()| Phase::Taking)
            }
            (Position::First { turn, .. }, _) => {
                let turn = turn.unwrap_or(0);
                // The bucket runs dry if the next booking comes later than this after the turn.
                let reserve = claim.outcomes.iter().map(|taken| taken.reset_after - taken.delay);
                self.sleep_until(turn, reserve.min().unwrap_or(0) / 4 * 3)?;
                if let (Some(entry), None) = (&self.entry, self.store.clock.manual())
                    && claim.leaks()
                {
                    let left_at = turn.max(self.now() - CATCH_UP);
                    entry.hold_the_next_until(left_at + leaking_time(claims));
                }
                Ok(Phase::Admitted)
            }
        }
    }

    /// `Ok` once the time has come. A manual clock is moved on in place of a sleep.
    fn sleep_until(&mut self, until: Micros, slack: Micros) -> Result<(), Sleep> {
        let time = until.saturating_sub(self.now());
        if time <= 0 {
            return Ok(());
        }
        let Some(manual) = self.store.clock.manual() else {
            return Err(self.sleep(Sleep { time, slack }));
        };
        self.has_yielded = !self.has_yielded;
        match self.has_yielded || !manual.advance_to(until) {
            true => Err(self.sleep(Sleep::at_least(0))),
            false => Ok(()),
        }
    }

    fn sleep(&self, sleep: Sleep) -> Sleep {
        self.entry.iter().for_each(|entry| entry.expect_in(sleep.time));
        sleep
    }
}

fn number_for(waker: &Waker) -> u64 {
    if waker.goes_first { queue::first_number() } else { queue::next_number() }
}

fn leaky(rules: &[Rule]) -> impl Iterator<Item = &Rule> {
    rules.iter().filter(|rule| rule.kind == Kind::LeakyBucket)
}

/// How long the claims' own tokens take to leave their leaky buckets.
fn leaking_time(claims: &[Claim]) -> Micros {
    let times = claims.iter().flat_map(|claim| {
        leaky(claim.rules()).map(|rule| rule.refill.time_for(claim.tokens.into()))
    });
    times.max().unwrap_or(0)
}
