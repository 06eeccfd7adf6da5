//! The core of sluicegate. `docs/architecture.md` follows one request through it.

pub mod algorithm;
pub mod claim;
pub mod clock;
pub mod decision;
pub mod exec;
pub mod http;
pub mod key;
pub mod metrics;
pub mod policy;
pub mod rate;
pub mod replay;
pub mod rule;
pub mod store;
pub mod waiting;

#[cfg(feature = "python")]
mod python;
