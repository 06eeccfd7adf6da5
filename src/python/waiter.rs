//! A limiter's wait, for `sluicegate._waiting` to sleep through.

use std::sync::Arc;

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use super::clock::to_seconds;
use super::decision::Decision;
use super::reservation::{Reservation, exceeded, send_orders};
use super::store::PyStore;
use crate::claim::Claim;
use crate::clock::{self, Micros, NEVER, SECOND};
use crate::waiting::line::Bell;
use crate::waiting::{Verdict, Wait};

/// How late a sleeper usually wakes, and the tick to which an event loop rounds its timers up.
const WAKING: Micros = 200;
const LOOP_TICK: Micros = 1000;
/// Only a bell ends a pause as long as this.
const ENDLESS: Micros = NEVER / 2;
/// Far below the longest time-out that any platform takes.
const LONGEST_SLEEP: Micros = 3600 * SECOND;

/// Whether a request is admitted, or else the seconds to sleep before asking again.
#[derive(IntoPyObject)]
pub enum Answer {
    Final(bool),
    Pause(f64),
}

/// Advances `wait`. Where a sleep would end late enough to lower the rate, it is cut short, and
/// the last of it is spent here or, on an event loop, in rounds of that loop.
pub fn advance(
    py: Python<'_>,
    store: &PyStore,
    wait: &mut Wait,
    claims: &mut [&mut Claim],
) -> PyResult<Answer> {
    let mut ask = store.asking(py);
    loop {
        let (time, slack) = match wait.advance(claims, &mut ask)? {
            Verdict::Admitted => return Ok(Answer::Final(true)),
            Verdict::Refused => return Ok(Answer::Final(false)),
            Verdict::Pause { time: ENDLESS.., .. } => return Ok(Answer::Pause(f64::INFINITY)),
            Verdict::Pause { time, slack } => (time.clamp(0, LONGEST_SLEEP), slack),
        };
        let tick = if wait.is_on_a_loop() { LOOP_TICK } else { 1 };
        if (-time).rem_euclid(tick) + WAKING <= slack {
            return Ok(Answer::Pause(to_seconds(time)));
        }
        if time > WAKING || wait.is_on_a_loop() {
            return Ok(Answer::Pause(to_seconds((time - WAKING).max(0) / tick * tick)));
        }
        let until = clock::uptime() + time;
        py.detach(|| while clock::uptime() < until {});
    }
}

/// `home` names the caller's event loop, or is zero.
pub fn bell(ring: Py<PyAny>, home: usize) -> Bell {
    let ring = move || {
        Python::try_attach(|py| ring.call0(py).map_err(|error| error.write_unraisable(py, None)));
    };
    Bell { ring: Some(Arc::new(ring)), home }
}

#[pyclass(module = "sluicegate._native")]
pub struct Waiter {
    store: PyStore,
    /// Until a reservation takes it over.
    claim: Option<Claim>,
    /// Until it is admitted or refused.
    wait: Option<Wait>,
    is_reserving: bool,
    is_charged: bool,
}

impl Waiter {
    pub fn new(py: Python<'_>, store: &PyStore, claim: Claim, is_reserving: bool) -> Waiter {
        let wait = Some(store.start_waiting(is_reserving));
        let (store, claim) = (store.clone_ref(py), Some(claim));
        Waiter { store, claim, wait, is_reserving, is_charged: false }
    }

    /// Sleeps on this thread until it is admitted or refused.
    pub fn block(this: &Bound<'_, Waiter>) -> PyResult<bool> {
        let py = this.py();
        let answer = this.try_borrow_mut()?.resume(py)?;
        match answer {
            Answer::Final(admitted) => Ok(admitted),
            _ => py.import("sluicegate._waiting")?.call_method1("wait", (this,))?.extract(),
        }
    }
}

#[pymethods]
impl Waiter {
    /// `ring` is called, from any thread, when it is time to `resume` early.
    fn listen(&mut self, ring: Py<PyAny>, home: usize) {
        if let Some(wait) = &mut self.wait {
            wait.set_bell(bell(ring, home));
        }
    }

    fn resume(&mut self, py: Python<'_>) -> PyResult<Answer> {
        let (Some(wait), Some(claim)) = (&mut self.wait, &mut self.claim) else {
            return Ok(Answer::Final(self.is_charged));
        };
        let answer = advance(py, &self.store, wait, &mut [claim])?;
        if let Answer::Final(admitted) = answer {
            (self.wait, self.is_charged) = (None, admitted);
            if !self.is_reserving && claim.outcomes.iter().any(|rule| rule.retry_after == NEVER) {
                return Err(PyValueError::new_err(format!(
                    "a cost of {} can never fit under {:?}",
                    claim.tokens,
                    Decision::new(claim.rules(), &claim.outcomes).rule()
                )));
            }
        }
        Ok(answer)
    }

    /// Leaves the line, and gives back whatever was charged.
    fn abandon(&mut self, py: Python<'_>) -> PyResult<()> {
        let Some(claim) = &mut self.claim else { return Ok(()) };
        self.is_charged |= self.wait.take().is_some_and(|wait| wait.abandon(&mut [claim]));
        if !self.is_charged {
            return Ok(());
        }
        _ = claim.settle(0);
        send_orders(py, &self.store, &mut [claim], true)
    }

    /// What it was granted. Raises `RateLimitExceeded` if it was refused.
    pub fn reservation(&mut self, py: Python<'_>) -> PyResult<Reservation> {
        match self.claim.take() {
            Some(claim) if self.is_charged => Ok(Reservation::of(py, &self.store, claim)),
            Some(claim) => Err(exceeded(py, &claim)),
            None => Err(PyRuntimeError::new_err("this reservation was already handed over")),
        }
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.store.traverse(visit)
    }
}
