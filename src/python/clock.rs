//! Clocks that the caller supplies.

use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::args::{number, seconds, wrong_value};
use crate::clock::{GivenTime, Micros, NEVER, SECOND};

/// A clock that moves only when it is told to.
#[pyclass(frozen, module = "sluicegate")]
pub struct ManualClock(pub Arc<GivenTime>);

#[pymethods]
impl ManualClock {
    #[new]
    #[pyo3(signature = (start=None), text_signature = "(start=0.0)")]
    fn new(start: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        let time = GivenTime::default();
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
