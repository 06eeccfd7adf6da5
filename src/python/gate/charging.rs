//! The charge loop of every gate: for each stage, read its limits' options and charge them.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use pyo3::{IntoPyObjectExt, PyTraverseError, PyVisit};

use super::admission::RequestAdmission;
use super::request::Request;
use super::stage::{Reading, Stage};
use crate::admission::Machine;
use crate::clock::Micros;
use crate::python::hooks;
use crate::python::task::{Driver, Object, Polled, Work, sleep_for};

/// How often a task looks whether another task of its request has done charging.
const BUSY_POLL: Micros = 1000;

pub struct Charging {
    pub request: Py<RequestAdmission>,
    pub stages: Py<PyList>,
    /// The environ or the scope, and what the app's functions are given.
    pub raw: Py<PyDict>,
    pub argument: Py<PyAny>,
    pub is_asgi: bool,
    pub progress: Progress,
}

#[derive(Default)]
pub struct Progress {
    nth_stage: usize,
    reading: Reading,
    /// What a function returned, until its result has come.
    awaitable: Option<Py<PyAny>>,
    /// Whether the request's admission has this stage's claims, and no other task may poll it.
    has_admission: bool,
    is_cancelled: bool,
}

impl Charging {
    /// Whether the stage is admitted.
    #[inline]
    fn poll_stage<'py>(
        &mut self,
        stage: &Bound<'py, Stage>,
        driver: &mut Driver,
        awaited: Option<Object<'py>>,
    ) -> PyResult<Polled<bool>> {
        let (py, progress) = (stage.py(), &mut self.progress);
        if !progress.has_admission && !progress.is_cancelled {
            if let Some(awaitable) = progress.awaitable.as_ref().filter(|_| awaited.is_none()) {
                return Ok(Polled::Waiting(awaitable.clone_ref(py)));
            }
            progress.awaitable = None;
            // The app's functions may use the request's admission, so it is not borrowed yet.
            let (request, argument) =
                (Request { raw: self.raw.bind(py), asgi: self.is_asgi }, self.argument.bind(py));
            if let Polled::Waiting(it) =
                progress.reading.resume(stage.get(), request, argument, awaited)?
            {
                return Ok(Polled::Waiting(progress.awaitable.insert(it).clone_ref(py)));
            }
        }
        let request = &mut *self.request.try_borrow_mut(py)?;
        if !progress.has_admission {
            if request.is_charging && progress.is_cancelled {
                return Ok(Polled::Done(false));
            } else if request.is_charging {
                return sleep_for(py, BUSY_POLL);
            }
            (request.is_charging, progress.has_admission) = (true, true);
            request.add(stage, std::mem::take(&mut progress.reading).claims);
        }
        if progress.is_cancelled {
            request.admission.cancel();
        }
        let polled = driver.poll(py, &mut request.admission, &request.clocks);
        for line in std::mem::take(&mut request.admission.log) {
            hooks::log(py, "info", &line)?;
        }
        if let Ok(Polled::Done(is_admitted)) = polled {
            (request.is_charging, progress.has_admission) = (false, false);
            request.is_open |= request.admission.is_open();
            if !is_admitted {
                request.refused_by = Some(stage.get().gate.clone_ref(py));
            }
        }
        polled
    }
}

impl Work for Charging {
    #[inline]
    fn poll<'py>(
        &mut self,
        py: Python<'py>,
        driver: &mut Driver,
        mut awaited: Option<Object<'py>>,
    ) -> PyResult<Polled<Object<'py>>> {
        let stages = self.stages.bind(py).clone();
        while self.progress.nth_stage < stages.len() {
            let stage = stages.get_item(self.progress.nth_stage)?;
            match self.poll_stage(stage.cast_exact()?, driver, awaited.take())? {
                Polled::Done(true) => self.progress.nth_stage += 1,
                polled => return polled.then(|is_admitted| is_admitted.into_bound_py_any(py)),
            }
        }
        true.into_bound_py_any(py).map(Polled::Done)
    }

    fn cancel(&mut self, _: Python<'_>) -> PyResult<()> {
        self.progress.is_cancelled = true;
        Ok(())
    }

    fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.request)?;
        visit.call(&self.stages)?;
        visit.call(&self.raw)?;
        visit.call(&self.argument)?;
        visit.call(&self.progress.awaitable)
    }
}
