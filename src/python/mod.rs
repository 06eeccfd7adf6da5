//! The bindings: the only files that know PyO3.

mod algorithms;
mod args;
mod budget;
mod cli;
mod client;
mod clock;
mod compat;
mod database;
mod decision;
mod errand;
mod fastcall;
mod host;
mod key;
mod key_text;
mod limiter;
mod monitor;
mod options;
mod rate;
mod remote;
mod request;
mod reservation;
mod response;
mod store;
mod ticket;
mod upkeep;
mod waiter;

use pyo3::prelude::*;

#[pymodule(gil_used = false)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::{
        algorithms::{
            FixedWindow, LeakyBucket, RedisTokenBucket, SlidingWindowCounter, SlidingWindowLog,
            TokenBucket,
        },
        budget::{Budget, check_cost, read_max_wait},
        clock::ManualClock,
        decision::Decision,
        errand::{Errand, run_errands},
        host::testing::set_test_clock,
        host::{
            after_fork, exec_id, fingerprint, remove_if_unused, set_hooks, share_limiters,
            shared_path_prefixes,
        },
        limiter::Limiter,
        monitor::{Adaptive, Monitor, PyRegistry},
        rate::Rate,
        request::{HttpOptions, KeySource},
        reservation::{RateLimitExceeded, Reservation},
        store::{PyStore, StoreError},
        ticket::Ticket,
        upkeep::start_upkeep,
        waiter::Waiter,
    };

    /// The optional parts have modules of their own, each with its own stub.
    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        let py = module.py();
        super::host::refuse_a_second_interpreter(py)?;
        super::fastcall::install(py)?;
        let [policy, command] = super::cli::modules(py)?;
        let all = [policy, command, super::client::module(py)?, super::compat::module(py)?];
        let imported = py.import("sys")?.getattr("modules")?;
        all.iter().try_for_each(|module| imported.set_item(module.name()?, module))
    }

    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}

/// Writes to the `sluicegate` logger. Call it with no lock held.
#[cold]
fn log(py: Python<'_>, level: &str, message: &str) -> PyResult<()> {
    let logger = py.import("logging")?.call_method1("getLogger", ("sluicegate",))?;
    logger.call_method1(level, ("%s", message)).map(drop)
}

fn warn(py: Python<'_>, message: &str) -> PyResult<()> {
    log(py, "warning", message)
}
