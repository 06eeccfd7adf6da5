//! Calls to other people's servers: when each may go out, and what its response means.

mod call;
mod margin;
mod pause;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use crate::clock::Micros;
use crate::rule::Rule;
pub use call::OutgoingCall;
use margin::{RoundTrips, with_margin};

/// What all the calls of one transport share.
pub struct Policy {
    pub written: Arc<[Rule]>,
    /// The same rules, a little stricter.
    with_margin: Arc<[Rule]>,
    tries: u64,
    deadline: Micros,
    round_trips: RoundTrips,
}

impl Policy {
    /// A call goes out at most `tries` times, and no wait ends more than `deadline` after it began.
    pub fn new(written: Arc<[Rule]>, tries: u64, deadline: Micros) -> Policy {
        let with_margin = written.iter().map(with_margin).collect();
        Policy { written, with_margin, tries, deadline, round_trips: RoundTrips::new() }
    }
}
