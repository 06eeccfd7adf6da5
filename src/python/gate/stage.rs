//! Limits that are charged together, and working out what they ask of one request.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyInt, PyString};
use pyo3::{PyTraverseError, PyVisit, intern};

use super::budget::Budget;
use super::rate::Rate;
use super::request::{KeySource, Request};
use crate::admission::Claim;
use crate::key::Digest;
use crate::python::args::whole;
use crate::python::clock::Clocks;
use crate::python::invoke::Invoke;
use crate::python::task::{Object, Polled};
use crate::rule::Rule;

pub struct Member {
    pub budget: Py<Budget>,
    /// Its `skip`, `rate`, `key` and `cost`, and whether each is a function of the request.
    options: [(Py<PyAny>, bool); 4],
    /// Makes a `Rate` of what a rate function returns.
    parse_rate: Py<PyAny>,
}

/// Limits of one gate that are charged together.
#[pyclass(frozen, module = "sluicegate._native")]
pub struct Stage {
    #[pyo3(get)]
    pub gate: Py<PyAny>,
    pub members: Vec<Member>,
    /// Whether it is on a helper, whose failure the view may catch and go on from.
    pub is_catchable: bool,
    /// Whether any of the app's functions has to be given the request.
    #[pyo3(get)]
    is_dynamic: bool,
}

impl Stage {
    pub fn clocks(&self) -> &Clocks {
        &self.members[0].budget.get().clocks
    }
}

#[pymethods]
impl Stage {
    /// Each member is a `Limit` and its budget. There is at least one.
    #[new]
    #[pyo3(signature = (members, gate, *, is_catchable=false))]
    fn new(
        members: Vec<(Object, Py<Budget>)>,
        gate: Py<PyAny>,
        is_catchable: bool,
    ) -> PyResult<Stage> {
        let member = |(limit, budget): (Object, _)| {
            let option = |name| {
                let value = limit.getattr(name)?;
                let is_function = value.is_callable() && !value.is_instance_of::<KeySource>();
                PyResult::Ok((value.unbind(), is_function))
            };
            let options = [option("skip")?, option("rate")?, option("key")?, option("cost")?];
            Ok(Member { budget, options, parse_rate: limit.getattr("parse_rate")?.unbind() })
        };
        let members: Vec<_> = members.into_iter().map(member).collect::<PyResult<_>>()?;
        let is_dynamic = members.iter().flat_map(|member| &member.options).any(|option| option.1);
        Ok(Stage { gate, members, is_catchable, is_dynamic })
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        for Member { budget, options, parse_rate } in &self.members {
            options.iter().try_for_each(|(option, _)| visit.call(option))?;
            visit.call(budget)?;
            visit.call(parse_rate)?;
        }
        visit.call(&self.gate)
    }
}

/// The option that is read next, and what the earlier ones gave.
#[derive(Default)]
enum Next {
    #[default]
    Skip,
    Rate,
    Key(Arc<[Rule]>),
    Cost(Arc<[Rule]>, Digest),
}

/// How far a stage's options have been read. It stops where a function returns an awaitable.
#[derive(Default)]
pub struct Reading {
    member: usize,
    next: Next,
    pub claims: Vec<Claim>,
}

impl Reading {
    /// `argument` is what the app's functions are given, and `awaited` what the last one came to.
    #[inline]
    pub fn resume<'py>(
        &mut self,
        stage: &Stage,
        request: Request<'_, 'py>,
        argument: &Object<'py>,
        mut awaited: Option<Object<'py>>,
    ) -> PyResult<Polled<()>> {
        let py = argument.py();
        while let Some(member) = stage.members.get(self.member) {
            let (option, is_function) = &member.options[match self.next {
                Next::Skip => 0,
                Next::Rate => 1,
                Next::Key(_) => 2,
                Next::Cost(..) => 3,
            }];
            let value = match awaited.take() {
                Some(value) => value,
                None if !is_function => option.bind(py).clone(),
                None => match option.bind(py).invoke((argument,))? {
                    result if is_awaitable(&result)? => {
                        return Ok(Polled::Waiting(result.unbind()));
                    }
                    result => result,
                },
            };
            let budget = member.budget.get();
            self.next = match std::mem::take(&mut self.next) {
                Next::Skip if value.is_none() || !value.is_truthy()? => Next::Rate,
                Next::Rate if !value.is_none() => Next::Key(member.rules(&value, *is_function)?),
                Next::Key(rules) => Next::Cost(
                    rules,
                    request.digest(budget.budget.digest, &value, budget.options.get())?,
                ),
                last => {
                    if let Next::Cost(rules, key) = last {
                        self.claims.reserve_exact(stage.members.len() - self.member);
                        self.claims.push(budget.claim(rules, key, whole("cost", &value)?));
                    }
                    self.member += 1;
                    Next::Skip
                }
            };
        }
        Ok(Polled::Done(()))
    }
}

impl Member {
    #[inline]
    fn rules(&self, rate: &Object, is_from_a_function: bool) -> PyResult<Arc<[Rule]>> {
        Ok(match rate {
            _ if !is_from_a_function => rate.cast_exact::<Rate>()?.get().0.clone(),
            // This raises the error for a wrong type, where the parser's cache would fail to hash.
            _ if !rate.is_instance_of::<PyString>() => Rate::new(rate, None)?.0,
            _ => self
                .parse_rate
                .bind(rate.py())
                .invoke((rate,))?
                .cast_exact::<Rate>()?
                .get()
                .0
                .clone(),
        })
    }
}

fn is_awaitable(value: &Object) -> PyResult<bool> {
    let is_plain = value.is_exact_instance_of::<PyString>()
        || value.is_exact_instance_of::<PyInt>()
        || value.is_exact_instance_of::<PyBool>();
    Ok(!is_plain && value.hasattr(intern!(value.py(), "__await__"))?)
}
