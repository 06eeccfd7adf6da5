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
    pub degraded: bool,
}

/// Enough to tell later how much of a charge still counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Receipt {
    pub at: Micros,
    pub usage: Usage,
}

/// A key's state just after a call, in its algorithm's own terms.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Usage {
    /// The store had failed.
    #[default]
    Unknown,
    Log {
        /// Zero if the log is empty.
        oldest_expires_in: Micros,
    },
    Window {
        used: u64,
    },
    Weighted {
        current: u64,
        previous: u64,
        /// Until the current window ends.
        left: Micros,
    },
    Bucket {
        used: u64,
        /// The parts of a token that have drained.
        credit: u64,
        /// All that has been refunded so far. It wraps around.
        refunded: u64,
    },
    Slots {
        holder: u64,
        held: u64,
    },
}

impl Usage {
    /// The tokens in a window or a bucket, even past its limit, or the slots that a holder has.
    pub fn count(self) -> u64 {
        match self {
            Usage::Window { used } | Usage::Bucket { used, .. } => used,
            Usage::Weighted { current, .. } => current,
            Usage::Slots { held, .. } => held,
            Usage::Unknown | Usage::Log { .. } => 0,
        }
    }

    /// In whose name the slots were taken.
    pub fn holder(self) -> u64 {
        match self {
            Usage::Slots { holder, .. } => holder,
            _ => 0,
        }
    }
}

impl Outcome {
    /// The least of these marks the rule that refused for longest, or else has least left.
    pub fn slack(&self) -> impl Ord + use<> {
        (self.fits, Reverse(self.retry_after), self.remaining, Reverse(self.reset_after))
    }
}

/// The outcome that speaks for them all, and its place among them.
pub fn decisive(outcomes: &[Outcome]) -> Option<(usize, Outcome)> {
    outcomes.iter().copied().enumerate().min_by_key(|(_, outcome)| outcome.slack())
}
