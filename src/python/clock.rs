//! Clocks that the caller supplies.

use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use super::args::{number, seconds, wrong_value};
use super::invoke::Invoke;
use crate::clock::{GivenTime, Micros, NEVER, SECOND};

/// A clock that moves only when it is told to.
#[pyclass(frozen, module = "sluicegate")]
pub struct ManualClock(pub Arc<GivenTime>);

#[pymethods]
impl ManualClock {
    #[new]
    #[pyo3(signature = (start=None), text_signature = "(start=0.0)")]
    fn new(start: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        let time = GivenTime::manual();
        time.follow(|| start.map_or(Ok(0), |start| unix_nanos("start", start)))?;
        Ok(ManualClock(Arc::new(time)))
    }

    /// Moves the clock on by a number of seconds or a timedelta, or back if that is negative.
    fn advance(&self, seconds: &Bound<'_, PyAny>) -> PyResult<()> {
        let step = self::seconds("seconds", seconds)?;
        // A float holds long waits to the microsecond, but not to the nanosecond.
        let nanos =
            if step.abs() < 1e6 { Some((step * 1e9).round() as i64) } else { to_nanos(step) };
        match nanos.is_some_and(|nanos| self.0.advance(nanos)) {
            true => Ok(()),
            false => Err(PyValueError::new_err(
                "that would take the clock outside the years 1678 to 2262",
            )),
        }
    }

    fn __call__(&self) -> f64 {
        to_seconds(self.0.now())
    }

    fn __getnewargs__(&self) -> (f64,) {
        (self.__call__(),)
    }

    fn __repr__(&self) -> String {
        format!("ManualClock({:?})", self.__call__())
    }
}

/// The clocks that have to be called before each decision, and the times that follow them. There
/// is seldom one, and there are more only where a request meets several gates.
#[derive(Default)]
pub struct Clocks(Vec<(Py<PyAny>, Arc<GivenTime>)>);

impl Clocks {
    pub fn of(callable: Py<PyAny>, time: Arc<GivenTime>) -> Clocks {
        Clocks(vec![(callable, time)])
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline(always)]
    pub fn read(&self, py: Python<'_>) -> PyResult<()> {
        self.0.iter().try_for_each(|(callable, time)| {
            time.follow(|| unix_nanos("the clock's result", &callable.bind(py).invoke(())?))
        })
    }

    #[inline]
    pub fn include(&mut self, py: Python<'_>, others: &Clocks) {
        for (callable, time) in &others.0 {
            if !self.0.iter().any(|(_, known)| Arc::ptr_eq(known, time)) {
                self.0.push((callable.clone_ref(py), time.clone()));
            }
        }
    }

    #[inline]
    pub fn clone_ref(&self, py: Python<'_>) -> Clocks {
        let mut copy = Clocks::default();
        copy.include(py, self);
        copy
    }

    pub fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.0.iter().try_for_each(|(callable, _)| visit.call(callable))
    }
}

/// A reading of a clock.
pub fn unix_nanos(name: &str, value: &Bound<'_, PyAny>) -> PyResult<i64> {
    const WANTED: &str = "Unix seconds, in the years 1678 to 2262";
    to_nanos(number(name, WANTED, value)?).ok_or_else(|| wrong_value(name, WANTED, value))
}

/// Rounded to the microsecond.
fn to_nanos(seconds: f64) -> Option<i64> {
    (seconds.abs() < 9.2e9).then(|| (seconds * 1e6).round() as i64 * 1000)
}

pub fn to_seconds(time: Micros) -> f64 {
    if time == NEVER { f64::INFINITY } else { time as f64 / SECOND as f64 }
}
