//! The charge loop of every gate: for each stage, read its limits' options and charge them.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use pyo3::{IntoPyObjectExt, PyTraverseError, PyVisit};

use super::admission::RequestAdmission;
use super::request::Request;
use super::stage::{Reading, Stage};
use crate::admission::{Admission, Machine};
use crate::python::hooks;
use crate::python::task::{Driver, Object, Polled, Work};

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
    /// It joins the request's only at the end, since a request's tasks may charge side by side.
    admission: Admission,
    nth_stage: usize,
    reading: Reading,
    /// What a function returned, until its result has come.
    awaitable: Option<Py<PyAny>>,
    /// Whether `admission` has all that it is to be given of this stage.
    has_claims: bool,
    is_cancelled: bool,
}

impl Charging {
    /// Whether the stage is admitted.
    #[inline]
    fn poll_stage<'py>(
        &mut self,
        py: Python<'py>,
        stage: &Stage,
        driver: &mut Driver,
        awaited: Option<Object<'py>>,
    ) -> PyResult<Polled<bool>> {
        let progress = &mut self.progress;
        if !progress.has_claims {
            if let Some(awaitable) = progress.awaitable.as_ref().filter(|_| awaited.is_none()) {
                return Ok(Polled::Waiting(awaitable.clone_ref(py)));
            }
            progress.awaitable = None;
            let (request, argument) =
                (Request { raw: self.raw.bind(py), asgi: self.is_asgi }, self.argument.bind(py));
            if let Polled::Waiting(it) =
                progress.reading.resume(stage, request, argument, awaited)?
            {
                return Ok(Polled::Waiting(progress.awaitable.insert(it).clone_ref(py)));
            }
            let claims = std::mem::take(&mut progress.reading).claims;
            let mut request = self.request.try_borrow_mut(py)?;
            request.note_stage(py, stage);
            progress.admission.add(claims, request.admission.claims());
            progress.has_claims = true;
        }
        let polled = driver.poll(py, &mut progress.admission, stage.clocks());
        for line in std::mem::take(&mut progress.admission.log) {
            hooks::log(py, "info", &line)?;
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
            let stage = stage.cast_exact::<Stage>()?.get();
            match self.poll_stage(py, stage, driver, awaited.take())? {
                Polled::Waiting(step) => return Ok(Polled::Waiting(step)),
                Polled::Done(true) => {
                    self.progress.nth_stage += 1;
                    self.progress.has_claims = false;
                }
                Polled::Done(false) => {
                    let Progress { admission, is_cancelled, .. } = &mut self.progress;
                    let refused = (!*is_cancelled).then(|| std::mem::take(admission));
                    self.request.try_borrow_mut(py)?.note_failure(py, stage, refused);
                    return false.into_bound_py_any(py).map(Polled::Done);
                }
            }
        }
        self.request.try_borrow_mut(py)?.note_admitted(&mut self.progress.admission);
        true.into_bound_py_any(py).map(Polled::Done)
    }

    fn cancel(&mut self, _: Python<'_>) -> PyResult<()> {
        (self.progress.is_cancelled, self.progress.has_claims) = (true, true);
        self.progress.admission.cancel();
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
