//! The bindings: the only files that know PyO3.

mod algorithms;
mod args;
mod cli;
mod client;
mod clock;
mod compat;
mod database;
mod decision;
mod driver_io;
mod fastcall;
mod gate;
mod hooks;
mod host;
mod invoke;
mod key;
mod limiter;
mod options;
mod pending;
mod redis_client;
mod remote;
mod reservation;
mod store;
mod task;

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
        clock::ManualClock,
        database::database_of,
        decision::Decision,
        gate::admission::{RequestAdmission, start_upkeep},
        gate::budget::{Budget, check_cost, check_on_error, read_max_wait},
        gate::monitor::{Adaptive, Monitor, PyRegistry},
        gate::rate::Rate,
        gate::request::{HttpOptions, KeySource},
        gate::stage::Stage,
        hooks::set_hooks,
        host::testing::set_test_clock,
        host::{
            after_fork, exec_id, fingerprint, remove_if_unused, share_limiters,
            shared_path_prefixes,
        },
        limiter::Limiter,
        options::{parse_hosts, parse_url},
        pending::{Batch, PendingCall, Socket},
        remote::forget_recent_stores,
        reservation::{RateLimitExceeded, Reservation},
        store::{PyStore, StoreError},
        task::Task,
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
