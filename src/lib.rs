//! The core of sluicegate. `docs/architecture.md` follows one request through it.

pub mod admission;
pub mod algorithm;
pub mod clock;
pub mod decision;
pub mod exec;
pub mod http;
pub mod key;
pub mod key_text;
pub mod metrics;
pub mod outbound;
pub mod policy;
pub mod rate;
pub mod replay;
pub mod rule;
pub mod store;

#[cfg(feature = "python")]
mod python;
