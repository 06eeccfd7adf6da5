//! What a rule says about one request, and which of several rules speaks for them all.

use std::cmp::Reverse;

use crate::clock::Micros;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Outcome {
    pub fits: bool,
    pub remaining: u64,
    /// Zero if the request fits, and `NEVER` if it cannot.
    pub retry_after: Micros,
    /// Until nothing counts against the key any more.
    pub reset_after: Micros,
    /// Until this request's turn to leave a leaky bucket.
    pub delay: Micros,
    pub receipt: Receipt,
    /// The store had failed, and `on_error` decided in its place.
    pub stood_in: bool,
}

/// Enough to tell later how much of a charge still counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Receipt {
    pub at: Micros,
    /// Whatever else the algorithm needs to remember.
    pub mark: [u64; 3],
}

impl Outcome {
    /// The least of these marks the rule that refused for longest, or else has least left.
    pub fn slack(&self) -> impl Ord + use<> {
        (self.fits, Reverse(self.retry_after), self.remaining, Reverse(self.reset_after))
    }
}
