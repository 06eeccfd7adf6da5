//! One outgoing call, through all of its tries.
//!
//! Poll it until it is done, send the request, give it the response, and poll it until it is done
//! again. Then `release` it. If `plan_retry` said so, start over.

use std::sync::Arc;

use super::Policy;
use super::margin::is_our_own;
use super::pause::{self, Pause};
use crate::admission::queue::Waker;
use crate::admission::{Admission, Budget, Claim, Machine, Sleep, Step};
use crate::algorithm::Op;
use crate::clock::{Micros, NEVER, SECOND};
use crate::decision::Outcome;
use crate::http::advice::{Advice, Quota};
use crate::key::Digest;
use crate::rule::{DAY, Kind, Rule};
use crate::store::{Answer, Command, Order, Outcomes, Request, StoreError};

const IDEMPOTENT: [&str; 7] = ["GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY"];
const RETRIED: [u16; 2] = [429, 503];
/// Some APIs refuse with 403. On any other status, `Retry-After` is about one resource.
const REFUSALS: [u16; 3] = [403, 429, 503];
const MAX_BACKOFF: Micros = 30 * SECOND;
/// A longer wait is more likely a mistake than meant, and nobody waits for it.
const MAX_CREDIBLE: Micros = DAY;

pub struct OutgoingCall {
    policy: Arc<Policy>,
    budget: Arc<Budget>,
    host: Digest,
    is_idempotent: bool,
    /// These two are on the limiter's clock.
    deadline: Micros,
    sent_at: Micros,
    slow_after: Micros,
    tries: u64,
    state: State,
    /// The token, and any slot, of the present try.
    turn: Admission,
    waker: Waker,
    pause: Pause,
    response: Response,
}

enum State {
    /// Until this time, which is given on the limiter's clock and in uptime.
    BackingOff(Micros, Micros),
    AwaitingTurn,
    /// Since this time. It comes after the turn, since a pause may have begun during the wait.
    CheckingPause(Micros),
    /// The turn is being given back, since a pause has `left` to run and lasts `until` then.
    Paused {
        left: Micros,
        until: Micros,
    },
    /// The store failed after the turn had come, and the turn is being given back.
    Failed(StoreError),
    Sent,
    SharingPause,
    ComparingUsage,
    /// A slow request is counted once more, from now, and its first token is then given back.
    Recounting(Arc<[Rule]>),
    Refunding(Box<Admission>),
    Cancelled,
}

#[derive(Default)]
struct Response {
    is_retried: bool,
    /// Quotas whose exhaustion may or may not be news.
    exhausted: Vec<Quota>,
    is_slow: bool,
    /// The rules that the host's tokens are counted under, once the store has told.
    rules: Option<Arc<[Rule]>>,
    /// How long the server asked us to wait.
    wait: Micros,
}

impl OutgoingCall {
    pub fn new(
        policy: Arc<Policy>,
        budget: Arc<Budget>,
        host: Digest,
        (method, has_idempotency_key): (&str, bool),
        uptime: Micros,
    ) -> OutgoingCall {
        let now = budget.store.clock.given().unwrap_or(uptime);
        OutgoingCall {
            host,
            is_idempotent: has_idempotency_key || IDEMPOTENT.contains(&method),
            deadline: if policy.deadline == NEVER {
                NEVER
            } else {
                now.saturating_add(policy.deadline)
            },
            sent_at: now,
            slow_after: 0,
            tries: 0,
            state: State::BackingOff(now, uptime),
            turn: Admission::default(),
            waker: Waker::default(),
            pause: Pause::of(&budget.store, host),
            response: Response::default(),
            policy,
            budget,
        }
    }

    /// After `Done(false)`, the rules that refused and what they said.
    pub fn refusal(&self) -> (Arc<[Rule]>, Vec<Outcome>) {
        match (&self.state, self.turn.claims()) {
            (State::AwaitingTurn, [claim]) => (claim.rules().clone(), claim.outcomes.to_vec()),
            (state, _) => {
                let left = if let State::Paused { left, .. } = state { *left } else { 0 };
                let outcome =
                    Outcome { retry_after: left, reset_after: left, ..Outcome::default() };
                (pause::rules(0), vec![outcome])
            }
        }
    }

    pub fn note_response(&mut self, status: u16, fields: &[(String, String)], uptime: Micros) {
        let round_trip = (self.now(uptime) - self.sent_at).clamp(0, DAY);
        self.policy.round_trips.note(self.host, round_trip);
        // A token that has expired would not be moved, but spent twice.
        let timed = self.policy.written.iter().filter(|rule| rule.kind != Kind::Concurrent);
        let shortest = timed.map(|rule| rule.span).min().unwrap_or(0);
        let is_slow = (self.slow_after..shortest).contains(&round_trip);
        let Advice { retry_after, exhausted } =
            Advice::read(fields, self.budget.store.clock.wall());
        self.response =
            Response { is_retried: RETRIED.contains(&status), is_slow, ..Response::default() };
        if REFUSALS.contains(&status) {
            let reset = exhausted.iter().map(|quota| quota.reset_after).max();
            self.ask_for(retry_after.or(reset).unwrap_or(0));
        } else {
            self.response.exhausted = exhausted;
            self.ask_for(0);
        }
        self.state = State::SharingPause;
    }

    /// Whether the request may go again. If so, the next poll waits for that try.
    pub fn plan_retry(&mut self, uptime: Micros) -> bool {
        if !(self.response.is_retried && self.is_idempotent && self.tries < self.policy.tries) {
            return false;
        }
        let wait = self.response.wait.max(backoff(self.tries));
        let until = self.now(uptime).saturating_add(wait);
        let goes_again = wait <= MAX_CREDIBLE && until <= self.deadline;
        if goes_again {
            self.state = State::BackingOff(until, uptime + wait);
        }
        goes_again
    }

    /// What frees the slot of the present try, if it has one.
    pub fn release(&mut self) -> Option<Admission> {
        self.turn.flush(true)
    }

    fn now(&self, uptime: Micros) -> Micros {
        self.budget.store.clock.given().unwrap_or(uptime)
    }

    fn ask_for(&mut self, wait: Micros) {
        self.response.wait = wait;
        self.pause.ask_for(if wait <= MAX_CREDIBLE { wait } else { 0 });
    }

    fn request(&self, command: Command, rules: &Arc<[Rule]>) -> Request {
        let charges = [(rules.clone(), self.host, 0)].into();
        Request { store: self.budget.store.clone(), command, charges }
    }

    fn start_turn(&mut self, uptime: Micros) {
        let mut claim =
            Claim::new(self.budget.clone(), self.policy.with_margin.clone(), self.host, 1);
        claim.is_refundable = true;
        self.turn = Admission::of(match self.deadline.saturating_sub(self.now(uptime)) {
            _ if self.deadline == NEVER => claim.waiting_up_to(NEVER),
            left @ 1.. => claim.waiting_up_to(left),
            _ => claim,
        });
        self.turn.set_waker(self.waker.clone());
        self.state = State::AwaitingTurn;
    }

    /// Takes the answer to a call that this made for itself, and not for its turn.
    fn note_answer(&mut self, outcomes: Outcomes, uptime: Micros) -> State {
        let first = outcomes.first().copied().unwrap_or_default();
        match self.state {
            State::CheckingPause(since) if first.reset_after > 0 => {
                self.turn.cancel();
                State::Paused { left: first.reset_after, until: since + first.reset_after }
            }
            State::CheckingPause(_) => {
                self.sent_at = self.now(uptime);
                self.slow_after = self.policy.round_trips.slow_after(self.host);
                self.tries += 1;
                State::Sent
            }
            State::SharingPause => {
                self.pause.note_top_up(first);
                State::SharingPause
            }
            State::ComparingUsage => {
                self.compare_with(&outcomes);
                State::SharingPause
            }
            _ => {
                self.turn.refund(&self.budget);
                State::Refunding(self.turn.flush(false).unwrap_or_default().into())
            }
        }
    }

    /// Compares the response with our own count.
    fn compare_with(&mut self, usage: &Outcomes) {
        let overriding = usage.overriding(self.host);
        let written = overriding.unwrap_or(&self.policy.written);
        let explains = |quota, (rule, usage): (&Rule, &Outcome)| is_our_own(quota, rule, usage);
        let news = (self.response.exhausted.iter())
            .filter(|quota| !written.iter().zip(&**usage).any(|own| explains(quota, own)));
        if let Some(wait) = news.map(|quota| quota.reset_after).max() {
            self.ask_for(wait);
        }
        // What a fallback granted cannot be moved in the store.
        self.response.is_slow &= usage.iter().all(|outcome| !outcome.degraded);
        self.response.rules = Some(overriding.unwrap_or(&self.policy.with_margin).clone());
    }
}

/// 1, 2, 4 s and so on, and up to a quarter more.
fn backoff(tries: u64) -> Micros {
    let least = SECOND << (tries - 1).min(8);
    (least + (Digest::random().1 % (least as u64 / 4)) as Micros).min(MAX_BACKOFF)
}

fn recount(rule: &Rule) -> Order {
    let (op, tokens) = if rule.kind == Kind::Concurrent { (Op::Peek, 0) } else { (Op::Owe, 1) };
    Order { op, tokens, degraded: false }
}

impl Machine for OutgoingCall {
    fn poll(&mut self, mut answer: Option<Answer>, uptime: Micros) -> Result<Step, StoreError> {
        loop {
            self.state = match (&mut self.state, answer.take()) {
                (&mut State::BackingOff(time, until), _) => {
                    // A manual clock is moved on in place of the sleep.
                    match self.budget.store.clock.manual() {
                        Some(clock) => _ = clock.advance_to(time),
                        None if until > uptime => {
                            return Ok(Step::Sleep(Sleep::at_least(until - uptime)));
                        }
                        None => {}
                    }
                    self.start_turn(uptime);
                    continue;
                }
                (State::AwaitingTurn, answer) => match self.turn.poll(answer, uptime)? {
                    Step::Done(true) => State::CheckingPause(self.now(uptime)),
                    step => return Ok(step),
                },
                (&mut State::Paused { left, until }, answer) => {
                    match self.turn.poll(answer, uptime)? {
                        Step::Done(_) if until <= self.deadline => {
                            State::BackingOff(until, uptime + left)
                        }
                        step => return Ok(step),
                    }
                }
                (State::Failed(error), answer) => match self.turn.poll(answer, uptime)? {
                    Step::Done(_) => return Err(StoreError(std::mem::take(&mut error.0))),
                    step => return Ok(step),
                },
                (State::Refunding(refund), answer) => return refund.poll(answer, uptime),
                (State::Cancelled, _) => return Ok(Step::Done(false)),
                (State::Sent, _) => return Ok(Step::Done(true)),
                (State::CheckingPause(_), Some(Err(error))) => {
                    self.turn.cancel();
                    State::Failed(error)
                }
                (_, Some(answer)) => self.note_answer(answer?, uptime),
                (State::CheckingPause(_), None) => return Ok(Step::Call(self.pause.peek())),
                (State::SharingPause, None) => {
                    let Response { is_slow, exhausted, rules, .. } = &self.response;
                    match (self.pause.top_up(), rules) {
                        (Some(request), _) => return Ok(Step::Call(request)),
                        (_, None) if *is_slow || !exhausted.is_empty() => State::ComparingUsage,
                        (_, Some(rules)) if *is_slow => State::Recounting(rules.clone()),
                        _ => State::Sent,
                    }
                }
                (State::ComparingUsage, None) => {
                    return Ok(Step::Call(self.request(Command::Peek, &self.policy.with_margin)));
                }
                (State::Recounting(rules), None) => {
                    let (orders, rules) = (rules.iter().map(recount).collect(), rules.clone());
                    return Ok(Step::Call(self.request(Command::Each(orders), &rules)));
                }
            };
        }
    }

    /// Once the request has gone out its token is spent, and what its response said is still
    /// shared.
    fn cancel(&mut self) {
        self.deadline = Micros::MIN;
        match self.state {
            State::BackingOff(..) => self.state = State::Cancelled,
            State::AwaitingTurn => self.turn.cancel(),
            State::CheckingPause(until) => {
                self.turn.cancel();
                self.state = State::Paused { left: 0, until };
            }
            _ => {}
        }
    }

    fn set_waker(&mut self, waker: Waker) {
        self.turn.set_waker(waker.clone());
        self.waker = waker;
    }

    fn is_waiting(&self) -> bool {
        self.turn.is_waiting()
    }
}
