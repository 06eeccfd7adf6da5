//! The native half of a gate.

pub mod admission;
pub mod budget;
mod charging;
pub mod monitor;
pub mod rate;
pub mod request;
mod response;
pub mod stage;
