//! When a call may go out, and whether it goes again. A method makes at most one call to the store,
//! and changes nothing before it, so that each can be an errand.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{PyTraverseError, PyVisit};

use super::margin::{RoundTrips, is_our_own, with_margin};
use super::pause::Pause;
use crate::algorithm::Op;
use crate::clock::{Micros, NEVER, SECOND};
use crate::decision::Outcome;
use crate::http::advice::{Advice, Quota};
use crate::key::Digest;
use crate::python::args::{patience, whole, wrong_value};
use crate::python::clock::to_seconds;
use crate::python::limiter::{Limiter, StoreInUse};
use crate::rate;
use crate::rule::{DAY, Kind, Rule};
use crate::store::{Action, Charge, Order, Outcomes};

const IDEMPOTENT: [&str; 7] = ["GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY"];
const RETRIED: [u16; 2] = [429, 503];
/// Some APIs refuse with 403. On any other status, `Retry-After` is about one resource.
const REFUSALS: [u16; 3] = [403, 429, 503];
const MAX_BACKOFF: Micros = 30 * SECOND;
/// A longer wait is more likely a mistake than meant, and nobody waits for it.
const MAX_CREDIBLE: Micros = DAY;

/// What all the calls of one transport share.
#[pyclass(frozen, module = "sluicegate._client._native")]
pub struct Policy {
    /// What it was made from, for pickling.
    arguments: Py<PyTuple>,
    /// The limiter that was given, with a margin.
    #[pyo3(get)]
    limiter: Py<Limiter>,
    written: Py<Limiter>,
    tries: u64,
    deadline: Micros,
    round_trips: RoundTrips,
}

impl Policy {
    fn store(&self, py: Python<'_>) -> StoreInUse<'_> {
        self.written.get().store(py)
    }

    fn now(&self, py: Python<'_>) -> PyResult<Micros> {
        let store = self.store(py);
        store.read_clock(py)?;
        Ok(store.stopwatch())
    }
}

#[pymethods]
impl Policy {
    #[new]
    fn new(
        given: &Bound<'_, Limiter>,
        tries: &Bound<'_, PyAny>,
        deadline: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let arguments = (given, tries, deadline).into_pyobject(given.py())?.unbind();
        let (py, given) = (given.py(), given.get());
        let tries = match whole("tries", tries)? {
            0 => return Err(wrong_value("tries", "at least 1", tries)),
            tries => tries,
        };
        let deadline = deadline.map_or(Ok(NEVER), |value| patience("deadline", value))?;
        let (mut limiter, mut written) = (given.twin(py), given.twin(py));
        (limiter.rules, limiter.keep_gil) = (given.rules.iter().map(with_margin).collect(), false);
        // A pause is not to be fetched in batches.
        written.own_store.store.prefetch = 0;
        let (limiter, written) = (Py::new(py, limiter)?, Py::new(py, written)?);
        Ok(Policy { arguments, limiter, written, tries, deadline, round_trips: RoundTrips::new() })
    }

    fn __getnewargs__(&self) -> &Py<PyTuple> {
        &self.arguments
    }

    /// Whether a turn holds a slot, which has to be released.
    #[getter]
    fn has_slots(&self) -> bool {
        rate::has_slots(&self.written.get().rules)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.arguments)?;
        visit.call(&self.limiter)?;
        visit.call(&self.written)
    }
}

/// One request, through all of its tries.
#[pyclass(module = "sluicegate._client._native")]
pub struct Call {
    policy: Py<Policy>,
    host: Digest,
    is_idempotent: bool,
    deadline: Micros,
    tries: u64,
    pause: Pause,
    /// The next try waits until then.
    resume_at: Micros,
    sent_at: Micros,
    slow_after: Micros,
    answer: Answer,
}

/// The latest response, and what remains to be done about it.
#[derive(Default)]
struct Answer {
    is_retried: bool,
    /// Quotas whose exhaustion may or may not be news.
    exhausted: Vec<Quota>,
    is_slow: bool,
    /// The rules that the host's tokens are counted under, once the store has told.
    rules: Option<Arc<[Rule]>>,
    /// How long the server asked us to wait.
    wait: Micros,
    is_recounted: bool,
}

impl Call {
    fn ask_for(&mut self, wait: Micros) {
        self.answer.wait = wait;
        self.pause.ask_for(if wait <= MAX_CREDIBLE { wait } else { 0 });
    }

    fn apply(&self, py: Python<'_>, action: Action, rules: &[Rule]) -> PyResult<Outcomes> {
        self.policy.get().store(py).asking(py)(
            action,
            &[Charge { rules, key: self.host, tokens: 0 }],
        )
    }

    /// Compares the response with our own count.
    fn look_at_usage(&mut self, py: Python<'_>) -> PyResult<()> {
        let policy = self.policy.get();
        let ours = &policy.limiter.get().rules;
        let usage = self.apply(py, Action::Peek, ours)?;
        let rules = usage.overriding(self.host).unwrap_or(ours).clone();
        let written = usage.overriding(self.host).unwrap_or(&policy.written.get().rules);
        let explains = |quota, (rule, usage): (&Rule, &Outcome)| is_our_own(quota, rule, usage);
        let news = (self.answer.exhausted.iter())
            .filter(|quota| !written.iter().zip(&*usage).any(|own| explains(quota, own)));
        if let Some(wait) = news.map(|quota| quota.reset_after).max() {
            self.ask_for(wait);
        }
        // What a fallback granted cannot be moved in the store.
        self.answer.is_slow &= usage.iter().all(|outcome| !outcome.degraded);
        self.answer.rules = Some(rules);
        Ok(())
    }

    /// Counts the request once more, from now. The caller then gives its first token back.
    fn recount(&mut self, py: Python<'_>, rules: &[Rule]) -> PyResult<()> {
        let order = |rule: &Rule| {
            let (op, tokens) =
                if rule.kind == Kind::Concurrent { (Op::Peek, 0) } else { (Op::Owe, 1) };
            Order { op, tokens, degraded: false }
        };
        self.apply(py, Action::Each(&rules.iter().map(order).collect::<Vec<_>>()), rules)?;
        (self.answer.is_slow, self.answer.is_recounted) = (false, true);
        Ok(())
    }
}

/// 1, 2, 4 s and so on, and up to a quarter more.
fn backoff(tries: u64) -> Micros {
    let least = SECOND << (tries - 1).min(8);
    (least + (Digest::random().1 % (least as u64 / 4)) as Micros).min(MAX_BACKOFF)
}

#[pymethods]
impl Call {
    #[new]
    fn new(
        policy: Py<Policy>,
        host: &Bound<'_, PyAny>,
        method: &str,
        has_idempotency_key: bool,
    ) -> PyResult<Self> {
        let now = policy.get().now(host.py())?;
        let host = policy.get().limiter.get().digest_of(Some(host))?;
        Ok(Call {
            host,
            is_idempotent: has_idempotency_key || IDEMPOTENT.contains(&method),
            deadline: match policy.get().deadline {
                NEVER => NEVER,
                deadline => now.saturating_add(deadline),
            },
            tries: 0,
            pause: Pause::of(host),
            resume_at: now,
            sent_at: now,
            slow_after: 0,
            answer: Answer::default(),
            policy,
        })
    }

    /// Seconds until the deadline, if there is one.
    fn time_left(&self, py: Python<'_>) -> PyResult<Option<f64>> {
        let left = self.deadline.saturating_sub(self.policy.get().now(py)?).max(0);
        Ok((self.deadline != NEVER).then(|| to_seconds(left)))
    }

    /// Whether the request may go out now. Raises if the host is paused until past the deadline.
    fn depart(&mut self, py: Python<'_>) -> PyResult<bool> {
        let policy = self.policy.get();
        let left = self.pause.left(py, &policy.store(py))?;
        let now = policy.now(py)?;
        if left == 0 {
            (self.sent_at, self.slow_after) = (now, policy.round_trips.slow_after(self.host));
            self.tries += 1;
        } else if now + left > self.deadline {
            return Err(self.pause.too_long(py, left));
        }
        self.resume_at = now + left;
        Ok(left == 0)
    }

    /// Notes the response. `book` then acts on it.
    fn hear(&mut self, py: Python<'_>, status: u16, fields: Vec<(String, String)>) -> PyResult<()> {
        let policy = self.policy.get();
        let round_trip = (policy.now(py)? - self.sent_at).clamp(0, DAY);
        policy.round_trips.note(self.host, round_trip);
        // A token that has expired would not be moved, but spent twice.
        let timed = policy.written.get().rules.iter().filter(|rule| rule.kind != Kind::Concurrent);
        let shortest = timed.map(|rule| rule.span).min().unwrap_or(0);
        let is_slow = (self.slow_after..shortest).contains(&round_trip);
        let Advice { retry_after, exhausted } =
            Advice::read(&fields, policy.store(py).store.clock.wall());
        self.answer =
            Answer { is_retried: RETRIED.contains(&status), is_slow, ..Answer::default() };
        if REFUSALS.contains(&status) {
            let reset = exhausted.iter().map(|quota| quota.reset_after).max();
            self.ask_for(retry_after.or(reset).unwrap_or(0));
        } else {
            self.answer.exhausted = exhausted;
            self.ask_for(0);
        }
        Ok(())
    }

    /// Tells the store the next thing that the response means. False once there is nothing.
    fn book(&mut self, py: Python<'_>) -> PyResult<bool> {
        match self.answer.rules.clone() {
            _ if !self.pause.is_shared() => self.pause.share(py, &self.policy.get().store(py))?,
            None if self.answer.is_slow || !self.answer.exhausted.is_empty() => {
                self.look_at_usage(py)?
            }
            Some(rules) if self.answer.is_slow => self.recount(py, &rules)?,
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Whether `book` counted the request anew, so that its first token is to be given back.
    #[getter]
    fn is_recounted(&self) -> bool {
        self.answer.is_recounted
    }

    /// Whether the request is to go again, after a `rest`.
    fn plan_retry(&mut self, py: Python<'_>) -> PyResult<bool> {
        let policy = self.policy.get();
        if !(self.answer.is_retried && self.is_idempotent && self.tries < policy.tries) {
            return Ok(false);
        }
        let wait = self.answer.wait.max(backoff(self.tries));
        self.resume_at = policy.now(py)?.saturating_add(wait);
        Ok(wait <= MAX_CREDIBLE && self.resume_at <= self.deadline)
    }

    /// Seconds to sleep before the next turn. A manual clock is moved on instead.
    fn rest(&self, py: Python<'_>) -> PyResult<f64> {
        let policy = self.policy.get();
        let wait = (self.resume_at - policy.now(py)?).max(0);
        Ok(if policy.store(py).skip_ahead(wait) { 0.0 } else { to_seconds(wait) })
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.policy)
    }
}
