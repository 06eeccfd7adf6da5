//! Waiting for a turn. The caller does the sleeping; this says for how long, and asks the store.
//!
//! The first in a key's line asks. If a lone bucket refuses, it books the turn there, which keeps
//! the pace exact and orders it among other processes; elsewhere it sleeps uncharged and asks
//! again. At a leaky bucket everyone books on arrival, so that the store can say when it is full.

mod asking;
mod forecast;
pub mod line;

use std::sync::Arc;

use crate::claim::{Ask, Claim};
use crate::clock::{self, GivenTime, Micros, NEVER};
use crate::rule::{Kind, Rule};
use crate::store::Store;
use line::{Bell, OVERDUE, Spot, Standing};

/// A leaky bucket makes up for waking this late, but lets no burst out after a longer stall.
const CATCH_UP: Micros = 2_000;

pub enum Verdict {
    /// The claims are charged, and their slots held.
    Admitted,
    /// Nothing is charged, and the claims' outcomes say why.
    Refused,
    /// Sleep this long, or until the bell rings. Waking later than `slack` would lower the rate.
    Pause { time: Micros, slack: Micros },
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Arriving,
    /// Finding out whether this claim's turn, behind this many tokens, can come in time.
    Forecasting(usize, u128),
    /// Uncharged, until it is first and this time has come.
    InLine {
        until: Micros,
        slack: Micros,
    },
    Taking,
    Booking,
    /// Charged, until its turn.
    Booked,
    /// Charged for a turn that is too far off, and refused with this wait once that is undone.
    GivingBack(Micros),
}

impl Phase {
    const UNTIL_FIRST: Phase = Phase::InLine { until: Micros::MIN, slack: 0 };
}

pub struct Wait {
    store: Store,
    /// A manual clock, which a wait moves on where it would sleep.
    manual: Option<Arc<GivenTime>>,
    /// Whether the tokens may be given back, or have slots with them.
    holds: bool,
    number: u64,
    /// On the wait's own clock, and in uptime.
    started: (Micros, Micros),
    phase: Phase,
    spot: Option<Spot>,
    bell: Bell,
    /// A manual clock moves only after the caller's other tasks have had a chance to run.
    has_yielded: bool,
}

type Claims<'a, 'b> = &'a mut [&'b mut Claim];

impl Wait {
    pub fn new(store: &Store, manual: Option<Arc<GivenTime>>, holds: bool) -> Wait {
        let uptime = clock::uptime();
        Wait {
            store: store.clone(),
            started: (manual.as_ref().map_or(uptime, |time| time.now()), uptime),
            manual,
            holds,
            number: line::take_a_number(),
            phase: Phase::Arriving,
            spot: None,
            bell: Bell::default(),
            has_yielded: false,
        }
    }

    pub fn set_bell(&mut self, bell: Bell) {
        self.spot.iter_mut().for_each(|spot| spot.set_bell(&bell));
        self.bell = bell;
    }

    pub fn is_on_a_loop(&self) -> bool {
        self.bell.home != 0
    }

    /// Goes as far as it can without sleeping. `claims` are the same each time, on different keys.
    /// After an error, it starts with the same call to the store.
    pub fn advance<E>(&mut self, claims: Claims, mut ask: impl Ask<E>) -> Result<Verdict, E> {
        loop {
            let verdict = match self.phase {
                Phase::Arriving => self.arrive(claims),
                Phase::Forecasting(nth, queued) => self.forecast(claims[nth], queued, &mut ask)?,
                Phase::InLine { .. } | Phase::Booked => self.stand(claims),
                Phase::Taking => self.take(claims, &mut ask)?,
                Phase::Booking => self.book(claims, &mut ask)?,
                Phase::GivingBack(wait) => Some(asking::give_back(claims, wait, &mut ask)?),
            };
            if let Some(verdict) = verdict {
                if !matches!(verdict, Verdict::Pause { .. }) {
                    self.spot = None;
                }
                return Ok(verdict);
            }
        }
    }

    /// Leaves the line. Returns whether the claims are charged, and so have to be refunded.
    pub fn abandon(self, claims: Claims) -> bool {
        if let (Phase::Booked, Some(spot)) = (self.phase, &self.spot) {
            spot.give_up(leaking_time(claims));
        }
        matches!(self.phase, Phase::Booked | Phase::GivingBack(_))
    }

    fn now(&self) -> Micros {
        self.manual.as_ref().map_or_else(clock::uptime, |time| time.now())
    }

    /// What is left of a claim's patience.
    fn left(&self, claim: &Claim) -> Micros {
        claim.patience.unwrap_or(0).saturating_sub((self.now() - self.started.0).max(0))
    }

    /// The same in real time, which is what slots and other waiters take, whatever the clock.
    fn really_left(&self, claim: &Claim) -> Micros {
        claim.patience.unwrap_or(0) - (clock::uptime() - self.started.1)
    }

    /// Moves to this claim's line, and says whether it may ask the store at once.
    fn join(&mut self, claim: &Claim) -> bool {
        if self.spot.as_ref().is_some_and(|spot| spot.key() == claim.key) {
            return false;
        }
        let (spot, may_ask) =
            Spot::join(&self.store, claim.key, self.number, claim.tokens, &self.bell);
        self.spot = Some(spot);
        may_ask
    }

    /// Whether as many tokens wait here as a leaky bucket holds.
    fn queue_is_full(&self, claim: &Claim) -> bool {
        let own = if self.spot.is_some() { 0 } else { u128::from(claim.tokens) };
        let waiting = line::inspect(&self.store, claim.key, |line| line.tokens + own);
        leaky(claim.rules()).any(|rule| waiting > Some(rule.limit.into()))
    }

    fn arrive(&mut self, claims: Claims) -> Option<Verdict> {
        self.phase = Phase::Taking;
        let uncharged =
            |claim: &Claim| line::inspect(&self.store, claim.key, |line| line.uncharged);
        let must_queue = |claim: &&mut Claim| match uncharged(claim) {
            _ if claim.patience.is_none() => false,
            ahead if claim.leaks() => ahead > Some(0),
            // Calls to a remote store overlap, and so need an order before any is refused.
            ahead => ahead.is_some() || self.store.remote().is_some(),
        };
        let nth = claims.iter().position(must_queue)?;
        if !self.join(claims[nth]) {
            self.phase = self.behind_others(nth, claims[nth]);
        }
        None
    }

    fn behind_others(&self, nth: usize, claim: &Claim) -> Phase {
        match claim.patience == Some(NEVER) && claim.tokens <= 1 && !claim.leaks() {
            true => Phase::UNTIL_FIRST,
            false => self.forecasting(nth),
        }
    }

    fn forecasting(&self, nth: usize) -> Phase {
        Phase::Forecasting(nth, self.spot.as_ref().map_or(0, Spot::queued))
    }

    fn stand(&mut self, claims: Claims) -> Option<Verdict> {
        let spot = self.spot.as_ref()?;
        let nth = claims.iter().position(|claim| claim.key == spot.key()).unwrap_or(0);
        let claim = &claims[nth];
        match (spot.standing(), self.phase) {
            (Standing::Behind { watching }, phase) => {
                let left = if phase == Phase::Booked { NEVER } else { self.really_left(claim) };
                if left <= 0 {
                    self.phase = self.forecasting(nth);
                    return None;
                }
                let time = left.min(if watching { OVERDUE / 4 } else { NEVER });
                Some(Verdict::Pause { time, slack: NEVER })
            }
            (Standing::First { nudged, .. }, Phase::InLine { until, slack }) => {
                // A refusal that this process remembers may be from before the tokens came back.
                self.holds |= nudged;
                let pause = if nudged { None } else { self.sleep_until(until, slack) };
                if pause.is_none() {
                    self.phase = Phase::Taking;
                }
                pause
            }
            (Standing::First { turn, .. }, _) => {
                let turn = turn.unwrap_or(0);
                // The bucket runs dry if the next booking comes later than this after the turn.
                let headroom = claim.outcomes.iter().map(|taken| taken.reset_after - taken.delay);
                self.sleep_until(turn, headroom.min().unwrap_or(0) / 4 * 3).or_else(|| {
                    if let (Some(spot), None, true) = (&self.spot, &self.manual, claim.leaks()) {
                        let left_at = turn.max(self.now() - CATCH_UP);
                        spot.hold_the_next_until(left_at + leaking_time(claims));
                    }
                    Some(Verdict::Admitted)
                })
            }
        }
    }

    /// `None` once the time has come.
    fn sleep_until(&mut self, until: Micros, slack: Micros) -> Option<Verdict> {
        let time = until.saturating_sub(self.now());
        if time <= 0 {
            return None;
        }
        let Some(manual) = &self.manual else { return Some(self.sleep(time, slack)) };
        self.has_yielded = !self.has_yielded;
        match self.has_yielded || !manual.advance_to(until) {
            true => Some(self.sleep(0, NEVER)),
            false => None,
        }
    }

    fn sleep(&self, time: Micros, slack: Micros) -> Verdict {
        self.spot.iter().for_each(|spot| spot.expect_in(time));
        Verdict::Pause { time, slack }
    }
}

fn leaky(rules: &[Rule]) -> impl Iterator<Item = &Rule> {
    rules.iter().filter(|rule| rule.kind == Kind::LeakyBucket)
}

/// How long the claims' own tokens take to leave their leaky buckets.
fn leaking_time(claims: &[&mut Claim]) -> Micros {
    let times = claims.iter().flat_map(|claim| {
        leaky(claim.rules()).map(|rule| rule.refill.time_for(claim.tokens.into()))
    });
    times.max().unwrap_or(0)
}
