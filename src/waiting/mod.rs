//! Waiting for a turn. The caller does the sleeping; this says for how long, and asks the store.
//!
//! The first in a key's line asks. If a lone bucket refuses, it books the turn there, which keeps
//! the pace exact and orders it among other processes; elsewhere it sleeps uncharged and asks
//! again. At a leaky bucket everyone books on arrival, so that the store can say when it is full.

mod forecast;
pub mod line;

use std::sync::Arc;

use crate::algorithm::Op;
use crate::claim::{Ask, Claim};
use crate::clock::{self, GivenTime, Micros, NEVER};
use crate::rule::{Kind, Rule};
use crate::store::{Action, Charge, Order, Store, leases};
use line::{Bell, OVERDUE, Spot, Standing};

/// Nothing tells one process that another has freed a slot.
const SLOT_POLL: Micros = 20_000;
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
                Phase::GivingBack(wait) => Some(give_back(claims, wait, &mut ask)?),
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
            true => Phase::InLine { until: Micros::MIN, slack: 0 },
            false => self.forecasting(nth),
        }
    }

    fn forecasting(&self, nth: usize) -> Phase {
        Phase::Forecasting(nth, self.spot.as_ref().map_or(0, Spot::queued))
    }

    fn forecast<E>(
        &mut self,
        claim: &mut Claim,
        queued: u128,
        ask: &mut impl Ask<E>,
    ) -> Result<Option<Verdict>, E> {
        let probed = forecast::probe(claim.charge().rules, queued);
        let answer = ask(Action::Peek, &[Charge { tokens: probed, ..claim.charge() }])?;
        claim.note_answer(&answer, &mut answer.iter());
        let (left, is_late) = (self.left(claim), self.really_left(claim) <= 0);
        let (rules, is_full) = (claim.rules().clone(), self.queue_is_full(claim));
        for (rule, outcome) in rules.iter().zip(&mut claim.outcomes) {
            outcome.retry_after = match rule.limit {
                limit if limit < rule.cost(claim.tokens).max(1) => NEVER,
                _ if rule.kind == Kind::Concurrent && is_late => outcome.reset_after,
                _ => forecast::least_wait(rule, outcome, probed, queued),
            };
            outcome.fits = outcome.retry_after == 0;
        }
        let wait = claim.outcomes.iter().map(|outcome| outcome.retry_after).max().unwrap_or(0);
        if wait == NEVER || (wait > 0 && (wait > left || is_late || is_full)) {
            return Ok(Some(Verdict::Refused));
        }
        // With no time left and room for everyone ahead, going first harms nobody.
        self.phase =
            if is_late { Phase::Taking } else { Phase::InLine { until: Micros::MIN, slack: 0 } };
        Ok(None)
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

    fn take<E>(&mut self, claims: Claims, ask: &mut impl Ask<E>) -> Result<Option<Verdict>, E> {
        // Prefetched tokens have no turns of their own.
        let holds = self.holds || claims.iter().any(|claim| claim.leaks());
        let action = if holds { Action::Hold(leases::holder()) } else { Action::Take };
        Ok(match Claim::take(claims, &self.store, action, ask)? {
            true => self.await_turn(claims),
            false => self.bear_refusal(claims),
        })
    }

    fn bear_refusal(&mut self, claims: Claims) -> Option<Verdict> {
        // Of the rules that refused, the one with the longest wait. Slots have none that is known.
        let mut longest: Option<(Micros, &Claim, &Rule)> = None;
        for claim in claims.iter() {
            for (rule, outcome) in claim.rules().iter().zip(&claim.outcomes) {
                let (wait, left) = match rule.kind {
                    _ if outcome.fits => continue,
                    _ if outcome.retry_after == NEVER => return Some(Verdict::Refused),
                    Kind::Concurrent => (0, self.really_left(claim) - 1),
                    // The level counts one that is on its way out, and is not waiting.
                    Kind::LeakyBucket if outcome.receipt.mark[0] > rule.limit => {
                        return Some(Verdict::Refused);
                    }
                    _ => (outcome.retry_after, self.left(claim)),
                };
                if wait > left {
                    return Some(Verdict::Refused);
                }
                if longest.is_none_or(|(longest, ..)| wait > longest) {
                    longest = Some((wait, claim, rule));
                }
            }
        }
        let (wait, claim, rule) = longest?;
        if self.queue_is_full(claim) {
            return Some(Verdict::Refused);
        }
        self.join(claim);
        let is_first = self.spot.as_ref()?.close_line();
        let is_lone_bucket = claims.len() == 1 && claim.rules().len() == 1 && rule.kind.is_bucket();
        if is_lone_bucket && (is_first || claim.leaks()) {
            self.phase = Phase::Booking;
            return None;
        }
        if !is_first {
            let nth = claims.iter().position(|other| other.key == claim.key)?;
            self.phase = self.behind_others(nth, claim);
            return None;
        }
        self.phase = Phase::InLine { until: self.now() + wait, slack: rule.span / 200 };
        (wait == 0).then(|| self.sleep(SLOT_POLL.min(self.really_left(claim)), NEVER))
    }

    fn book<E>(&mut self, claims: Claims, ask: &mut impl Ask<E>) -> Result<Option<Verdict>, E> {
        let claim = &mut *claims[0];
        let refusal = claim.outcomes[0];
        let order = Order { op: Op::Owe, tokens: claim.tokens, stood_in: refusal.stood_in };
        let answer = ask(Action::Each(&[order]), &[claim.as_charged()])?;
        let Some(&(mut booked)) = answer.first() else {
            // The store has failed.
            self.phase = Phase::InLine { until: self.now() + refusal.retry_after, slack: NEVER };
            return Ok(None);
        };
        let rule = &claim.rules()[0];
        let is_leaky = rule.kind == Kind::LeakyBucket;
        let overflows = is_leaky && booked.receipt.mark[0] > rule.limit + claim.tokens;
        booked.delay = match is_leaky {
            true => (booked.reset_after - rule.refill.time_for(claim.tokens.into())).max(0),
            false => booked.retry_after,
        };
        (booked.fits, booked.retry_after) = (true, 0);
        claim.outcomes[0] = booked;
        if overflows {
            self.phase = Phase::GivingBack(refusal.retry_after);
            return Ok(None);
        }
        Ok(self.await_turn(claims))
    }

    /// The claims are charged, perhaps for a turn that lies ahead.
    fn await_turn(&mut self, claims: Claims) -> Option<Verdict> {
        let delay = |claim: &Claim| claim.outcomes.iter().map(|taken| taken.delay).max();
        let slowest = claims.iter().max_by_key(|claim| (delay(claim), claim.leaks()))?;
        let (delay, left) = (delay(slowest).unwrap_or(0), self.left(slowest));
        let has_line = || line::inspect(&self.store, slowest.key, |_| ()).is_some();
        match slowest.patience {
            // A test of a gate's leaky bucket sends its burst one request after another.
            None if self.manual.is_some() => return Some(Verdict::Admitted),
            _ if delay == 0 && !(slowest.leaks() && has_line()) => return Some(Verdict::Admitted),
            Some(patience) if delay > left.max(0) => {
                self.phase = Phase::GivingBack((delay - patience).max(1));
                return None;
            }
            // Only a stall of this process can leave more here than the store has room for.
            _ if self.queue_is_full(slowest) => {
                self.phase = Phase::GivingBack(leaking_time(claims).max(1));
                return None;
            }
            _ => {}
        }
        if self.spot.is_none() {
            self.number = line::take_a_number();
        }
        self.join(slowest);
        let turn = self.now() + delay;
        self.spot.as_mut()?.book(turn);
        self.phase = Phase::Booked;
        None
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

fn give_back<E>(claims: Claims, wait: Micros, ask: &mut impl Ask<E>) -> Result<Verdict, E> {
    claims.iter_mut().for_each(|claim| _ = claim.settle(0));
    Claim::send(claims, true, ask)?;
    for claim in claims {
        let rules = claim.rules().clone();
        for (rule, outcome) in rules.iter().zip(&mut claim.outcomes) {
            if rule.kind.is_bucket() {
                (outcome.fits, outcome.retry_after) = (false, wait);
            }
        }
    }
    Ok(Verdict::Refused)
}
