//! Calls to a store, and what must hold of its answers however its content was damaged.

use std::sync::Arc;

use arbitrary::Arbitrary;
use sluicegate::algorithm::Op;
use sluicegate::clock::{Clock, GivenTime};
use sluicegate::key::Digest;
use sluicegate::rate;
use sluicegate::rule::{Kind, Rule};
use sluicegate::store::{Action, Backend, Charge, OnError, Order, Outcomes, Store};

use crate::{Algorithm, Word};

const RATES: [&str; 6] = [
    "3/second",
    "2000/minute",
    "5/minute burst 2; 9/hour",
    "4/month; 2/calendar day",
    "2 concurrent; 50/day",
    "0/second",
];
/// The start of 2030.
const START_NANOS: i64 = 1_893_456_000_000_000_000;

#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Verb {
    Take,
    /// A take of one token with no details, which has a path of its own.
    Allow,
    Hold(u8),
    TakeAndRefund,
    Owe,
    Peek,
    Reset,
    Override(Option<u8>),
}

#[derive(Arbitrary, Debug)]
pub struct Call {
    verb: Verb,
    key: u8,
    rate: u8,
    algorithm: Algorithm,
    tokens: Word,
    /// Either way.
    nanos_later: Word,
}

pub struct Caller(Arc<GivenTime>);

impl Default for Caller {
    fn default() -> Caller {
        let time = GivenTime::default();
        time.advance(START_NANOS);
        Caller(time.into())
    }
}

fn rate(nth: u8) -> &'static str {
    RATES[usize::from(nth) % RATES.len()]
}

/// Spread over a table, and the same in each run.
pub fn key(nth: u16) -> Digest {
    Digest::new((u64::from(nth) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15), nth.into())
}

impl Caller {
    fn store(&self, backend: &Backend) -> Store {
        Store {
            backend: backend.clone(),
            clock: Clock::Given(self.0.clone()),
            on_error: OnError::Local,
            prefetch: 1,
            on_error_by_key: Vec::new(),
            frees_slots: true,
            metrics: None,
        }
    }

    /// `None` if the store failed, as it may for an override whose text is damaged.
    fn apply(&self, backend: &Backend, action: Action, charge: Charge) -> Option<Outcomes> {
        let mut outcomes = Outcomes::new();
        self.store(backend).apply(action, &[charge], &mut outcomes).ok()?;
        for outcome in outcomes.iter() {
            assert!(outcome.retry_after >= 0 && outcome.reset_after >= 0, "{outcome:?}");
        }
        Some(outcomes)
    }

    pub fn call(&self, backend: &Backend, key: Digest, call: &Call) -> Option<Outcomes> {
        self.0.advance(call.nanos_later.0 as i64);
        let rules = &rate::parse(rate(call.rate), call.algorithm.0).unwrap();
        let tokens = call.tokens.0;
        let apply = |action: Action| self.apply(backend, action, Charge { rules, key, tokens });
        match call.verb {
            Verb::Take => apply(Action::Take),
            Verb::Allow => {
                let charges = [Charge { rules, key, tokens: 1 }];
                self.store(backend).apply(Action::Take, &charges, &mut ()).ok()?;
                apply(Action::Peek)
            }
            Verb::Hold(holder) => apply(Action::Hold(holder.into())),
            Verb::Peek => apply(Action::Peek),
            Verb::Reset => apply(Action::Reset),
            Verb::Override(nth) => apply(Action::Override(nth.map_or("", rate))),
            Verb::Owe => {
                let debt = Order { op: Op::Owe, tokens, degraded: false };
                apply(Action::Each(&vec![debt; rules.len()]))
            }
            Verb::TakeAndRefund => {
                let taken =
                    apply(Action::Hold(1)).filter(|taken| taken.overriding(key).is_none())?;
                let refunds = taken.iter().map(|taken| Order::refund(taken, tokens));
                apply(Action::Each(&refunds.collect::<Vec<_>>()))
            }
        }
    }

    pub fn call_by_its_key(&self, backend: &Backend, call: &Call) {
        self.call(backend, key(call.key.into()), call);
    }

    /// A key that has no override is limited. Finding damage may start it afresh, but only once.
    pub fn check_is_limited(&self, backend: &Backend, key: Digest) {
        let rules = &[Rule::new(Kind::SlidingLog, 3, 77_000_000, String::new()).unwrap()];
        let take = |_| self.apply(backend, Action::Take, Charge { rules, key, tokens: 1 });
        let fits: Vec<bool> = (0..9).map(take).map(|taken| taken.unwrap()[0].fits).collect();
        let admitted = fits.iter().filter(|fits| **fits).count();
        assert!((3..=6).contains(&admitted), "admitted under a limit of 3: {fits:?}");
    }
}
