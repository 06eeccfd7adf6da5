//! One rule of a rate: how many tokens, over what span, counted by which algorithm.

use std::sync::Arc;

use crate::clock::{Micros, SECOND};

pub const MAX_AMOUNT: u64 = 1_000_000_000_000_000;
pub const DAY: Micros = 86_400 * SECOND;
pub const WEEK: Micros = 7 * DAY;
/// The mean month. It stands for one calendar month in a rule's span.
pub const MONTH: Micros = 2_629_746 * SECOND;
pub const MIN_SPAN: Micros = 1000;
pub const MAX_SPAN: Micros = 3653 * DAY;
/// A rule's id, divided by this, leaves its kind, which is never zero.
pub const RULE_KINDS: u64 = 64;

/// The numbers are part of the stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    SlidingLog = 1,
    SlidingCounter = 2,
    WeightedCounter = 3,
    FixedWindow = 4,
    TokenBucket = 5,
    LeakyBucket = 6,
    /// Hours, days or weeks of the UTC calendar.
    Calendar = 7,
    CalendarMonths = 8,
    /// A window that opens at its first hit, and counts refused hits too.
    HitCounter = 9,
    /// The weighted counter, rounded down and not up.
    FlooredCounter = 10,
    Concurrent = 11,
}

impl Kind {
    const NAMES: [(&str, Kind); 6] = [
        ("sliding-log", Kind::SlidingLog),
        ("sliding-counter", Kind::SlidingCounter),
        ("weighted-counter", Kind::WeightedCounter),
        ("fixed-window", Kind::FixedWindow),
        ("token-bucket", Kind::TokenBucket),
        ("leaky-bucket", Kind::LeakyBucket),
    ];

    /// The kind that `algorithm=` names.
    pub fn named(name: &str) -> Result<Kind, String> {
        let wanted = name.trim().to_ascii_lowercase().replace(['_', ' '], "-");
        let found = Kind::NAMES.iter().find(|(name, _)| *name == wanted);
        found.map(|(_, kind)| *kind).ok_or_else(|| {
            let names = Kind::NAMES.map(|(name, _)| name).join(", ");
            format!("unknown algorithm {name:?}; use one of {names}")
        })
    }

    #[inline(always)]
    pub fn is_log(self) -> bool {
        matches!(self, Kind::SlidingLog | Kind::SlidingCounter)
    }

    pub fn is_bucket(self) -> bool {
        matches!(self, Kind::TokenBucket | Kind::LeakyBucket)
    }
}

/// A bucket gets `tokens` back in every `period` microseconds, exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refill {
    pub tokens: u64,
    pub period: u64,
    /// The time for one token, rounded up.
    pub longest_gap: u64,
}

#[derive(Clone, Debug)]
pub struct Rule {
    pub kind: Kind,
    /// The most tokens that can be in use at once.
    pub limit: u64,
    pub span: Micros,
    pub refill: Refill,
    /// What this rule's usage is stored under: its kind and span, not its amount. Never zero.
    pub id: u64,
    share_of_a_token: u64,
    /// Set on a concurrency rule beside others: those count the cost, and this the requests.
    pub counts_requests: bool,
    /// What a plain rule means in the rate that this one is part of.
    pub algorithm: Kind,
    /// The override that this rule was read from, if it is not the limit's own.
    pub overriding: Option<Arc<str>>,
    /// As the user wrote it.
    pub text: String,
}

impl Rule {
    /// At most `amount` in `span`.
    pub fn new(kind: Kind, amount: u64, span: Micros, text: String) -> Result<Rule, String> {
        if amount > MAX_AMOUNT {
            return Err("the amount is over the maximum of 10^15".into());
        }
        if !(MIN_SPAN..=MAX_SPAN).contains(&span) {
            return Err("the span must be from 1 ms to 10 years".into());
        }
        let refill = Refill::new(amount.max(1), span as u64);
        let id = (span as u64) << 12 | kind as u64;
        let share_of_a_token = (u64::MAX - (1 << 48)) / amount.max(1);
        Ok(Rule {
            kind,
            limit: amount,
            span,
            refill,
            id,
            share_of_a_token,
            counts_requests: false,
            algorithm: kind,
            overriding: None,
            text,
        })
    }

    /// A bucket that holds `capacity`, and gets `amount` back in each `span`.
    pub fn bucket(
        kind: Kind,
        capacity: u64,
        amount: f64,
        span: Micros,
        text: String,
    ) -> Result<Rule, String> {
        let rule = Rule::new(kind, capacity, span, text)?;
        if !(amount > 0.0 && amount <= MAX_AMOUNT as f64) {
            return Err("a bucket's rate must be above 0 and at most 10^15".into());
        }
        let (tokens, spans) = simplest_fraction(amount, EXACT_IN_A_DOUBLE / span as u64)
            .ok_or("the rate is too slow, or too fine a fraction, to be counted exactly")?;
        Ok(Rule { refill: Refill::new(tokens, spans * span as u64), ..rule })
    }

    /// A bucket whose tokens can be split, and the number of parts that it counts for each.
    pub fn fine_bucket(capacity: f64, per_second: f64) -> Result<(Rule, u64), String> {
        let most = MAX_AMOUNT as f64;
        let Refill { tokens, period, .. } =
            Rule::bucket(Kind::TokenBucket, 1, per_second.min(most), SECOND, String::new())?.refill;
        // The period is whole seconds, so any power of ten up to a million divides it.
        let parts = 10u64.pow((most / capacity).log10().clamp(0.0, 6.0) as u32);
        let limit = whole_parts(capacity, parts).min(MAX_AMOUNT);
        let rule = Rule::new(Kind::TokenBucket, limit, SECOND, String::new())?;
        Ok((Rule { refill: Refill::new(tokens, period / parts), ..rule }, parts))
    }

    /// What a request of `tokens` spends under this rule.
    #[inline(always)]
    pub fn cost(&self, tokens: u64) -> u64 {
        if self.counts_requests { 1 } else { tokens }
    }

    /// How much of the limit is in use, in 65,536ths. Only held slots reach the top.
    #[inline(always)]
    pub fn share_used(&self, remaining: u64) -> u16 {
        match self.kind {
            Kind::Concurrent => u16::MAX,
            _ => (((self.limit - remaining) * self.share_of_a_token) >> 48) as u16,
        }
    }

    /// This rule at a share of its rate, with the same usage. A cost of `least` can still fit.
    /// Calendar quotas say what a client has bought, not what the app can bear, and stay whole.
    pub fn scaled(&self, share: f64, least: u64) -> Rule {
        let limit = ((self.limit as f64 * share).round() as u64).max(self.cost(least).max(1));
        let text = format!("{} at {:.0}%", self.text, (share * 100.0).ceil());
        let scaled = Rule::new(self.kind, limit.min(self.limit), self.span, text);
        let (Ok(scaled), false) =
            (scaled, matches!(self.kind, Kind::Calendar | Kind::CalendarMonths))
        else {
            return self.clone();
        };
        let period = ((self.refill.period as f64 / share) as u64).min(EXACT_IN_A_DOUBLE);
        let Rule { id, counts_requests, algorithm, .. } = *self;
        let refill = Refill::new(self.refill.tokens, period);
        Rule { id, counts_requests, algorithm, refill, ..scaled }
    }

    /// All that decides how it counts.
    pub fn to_words(&self) -> [u64; 6] {
        let Refill { tokens, period, .. } = self.refill;
        [self.kind as u64, self.id, self.limit, self.span as u64, tokens, period]
    }

    /// `None` if `to_words` cannot have given these.
    pub fn from_words([kind, id, limit, span, tokens, period]: [u64; 6]) -> Option<Rule> {
        use Kind::*;
        let windows = [FixedWindow, Calendar, CalendarMonths, HitCounter, Concurrent];
        let others =
            [SlidingLog, SlidingCounter, WeightedCounter, FlooredCounter, TokenBucket, LeakyBucket];
        let kind = windows.into_iter().chain(others).find(|known| *known as u64 == kind)?;
        let rule = Rule::new(kind, limit, span as Micros, String::new()).ok()?;
        let is_sound =
            [tokens, period].iter().all(|number| (1..=EXACT_IN_A_DOUBLE).contains(number))
                && id % RULE_KINDS == kind as u64
                && (kind != CalendarMonths || rule.span >= MONTH);
        is_sound.then(|| Rule { id, refill: Refill::new(tokens, period), ..rule })
    }

    pub fn under(self, algorithm: Kind) -> Rule {
        Rule { algorithm, ..self }
    }

    /// Gives this rule usage of its own, beside `earlier` ones of the same kind and span.
    pub fn apart_from(mut self, earlier: &[Rule]) -> Rule {
        while earlier.iter().any(|rule| rule.id == self.id) {
            self.id += 1 << 6;
        }
        self
    }
}

/// Rules are equal when they decide alike, however they were spelled.
impl PartialEq for Rule {
    fn eq(&self, other: &Rule) -> bool {
        (self.id, self.limit, self.refill) == (other.id, other.limit, other.refill)
    }
}

impl Refill {
    /// How long `tokens` take to come back, rounded down.
    pub fn time_for(self, tokens: u128) -> Micros {
        (tokens.saturating_mul(self.period.into()) / u128::from(self.tokens)).min(1 << 60) as Micros
    }

    fn new(tokens: u64, period: u64) -> Refill {
        Refill { tokens, period, longest_gap: period.div_ceil(tokens) }
    }
}

/// `tokens` in `parts` of a token. It rounds down, so that three thirds fit in one, but never to 0.
#[inline]
pub fn whole_parts(tokens: f64, parts: u64) -> u64 {
    ((tokens * parts as f64 + 1e-3) as u64).max(u64::from(tokens > 0.0))
}

/// Stores that compute in doubles can hold a rule's numbers up to here.
const EXACT_IN_A_DOUBLE: u64 = 1 << 53;

/// The fraction that a positive float stands for, such as 1/60, by continued fractions.
fn simplest_fraction(value: f64, max_denominator: u64) -> Option<(u64, u64)> {
    const SCALE: f64 = (1u128 << 72) as f64;
    let (mut top, mut bottom) = ((value * SCALE) as u128, SCALE as u128);
    let (mut previous, mut best) = ((0u128, 1u128), (1u128, 0u128));
    let error = |(p, q): (u128, u128)| (p as f64 / q as f64 - value).abs();
    while bottom != 0 && error(best) != 0.0 {
        let whole = top / bottom;
        let next = (whole * best.0 + previous.0, whole * best.1 + previous.1);
        if next.0 > EXACT_IN_A_DOUBLE.into() || next.1 > max_denominator.into() {
            break;
        }
        (previous, best) = (best, next);
        (top, bottom) = (bottom, top % bottom);
    }
    (error(best) <= value * 1e-7).then_some((best.0 as u64, best.1 as u64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_float_is_the_fraction_that_it_stands_for() {
        let fraction = |value| simplest_fraction(value, 9_000_000_000);
        for denominator in 1..400u64 {
            for numerator in [1, 401, 1009, 1_000_003] {
                let value = numerator as f64 / denominator as f64;
                assert_eq!(fraction(value), Some((numerator, denominator)));
            }
        }
        assert_eq!(fraction(0.1 + 0.2), Some((3, 10)));
        assert_eq!(fraction(1e15), Some((MAX_AMOUNT, 1)));
        assert_eq!(fraction(1e-9), Some((1, 1_000_000_000)));
        assert_eq!(fraction(1e-300), None);
    }

    #[test]
    fn a_fine_bucket_keeps_its_rate_exact() {
        let sizes = |capacity, rate| {
            let (rule, parts) = Rule::fine_bucket(capacity, rate).unwrap();
            (parts, rule.limit, rule.refill.tokens, rule.refill.period)
        };
        assert_eq!(sizes(2.5, 1.0 / 60.0), (1_000_000, 2_500_000, 1, 60));
        assert_eq!(sizes(2e12, 0.3), (100, 200_000_000_000_000, 3, 100_000));
        assert_eq!(sizes(f64::INFINITY, f64::INFINITY), (1, MAX_AMOUNT, MAX_AMOUNT, 1_000_000));
        assert_eq!([0.0, 1e-9, 2.0 / 3.0, 1.001].map(|n| whole_parts(n, 1000)), [0, 1, 666, 1001]);
    }
}
