//! Each algorithm against a naive model that remembers every charge.

use fastrand::Rng;

use super::*;
use crate::clock::SECOND;
use crate::rate;
use crate::rule::{DAY, MAX_AMOUNT};

/// One key under one rule, held as a store would hold it.
#[derive(Clone)]
pub struct Subject {
    pub rule: Rule,
    pub state: Vec<u64>,
}

impl Subject {
    pub fn new(rate: &str, kind: Kind) -> Subject {
        let rule = rate::parse(rate, kind).unwrap().remove(0);
        Subject { state: vec![0; fresh_words(&rule)], rule }
    }

    pub fn apply(&mut self, now: Micros, op: Op, tokens: u64) -> Outcome {
        let step = step(&self.rule, &mut self.state, now, op, tokens, true).unwrap();
        assert!(step.keep_for.is_none_or(|keep_for| keep_for >= step.outcome.reset_after));
        if step.needs_repack {
            self.state = repack(&self.rule, &mut self.state, now).unwrap();
        }
        step.outcome
    }

    fn peek(&self, now: Micros, tokens: u64) -> Outcome {
        self.clone().apply(now, Op::Peek, tokens)
    }
}

/// The tokens that count at `now`, straight from each algorithm's definition.
fn model(rule: &Rule, charges: &[(Micros, u64)], now: Micros) -> u64 {
    let sum = |from: Micros, to: Micros| -> u64 {
        charges.iter().filter(|(at, _)| (from..to).contains(at)).map(|(_, tokens)| tokens).sum()
    };
    let start = now.div_euclid(rule.span) * rule.span;
    match rule.kind {
        Kind::SlidingLog | Kind::SlidingCounter => sum(now - rule.span + 1, NEVER),
        Kind::FixedWindow | Kind::Calendar => sum(start, NEVER),
        Kind::WeightedCounter | Kind::FlooredCounter => {
            let faded = wide(sum(start - rule.span, start)) * (start + rule.span - now) as u128;
            let round_up = if rule.kind == Kind::WeightedCounter { rule.span - 1 } else { 0 };
            sum(start, NEVER) + ((faded + round_up as u128) / rule.span as u128) as u64
        }
        Kind::TokenBucket | Kind::LeakyBucket => {
            let (mut level, mut last) = (0u128, charges.first().map_or(now, |(at, _)| *at));
            for &(at, tokens) in charges.iter().chain(&[(now, 0)]) {
                level = level.saturating_sub((at - last) as u128 * wide(rule.refill.tokens));
                level += wide(tokens) * wide(rule.refill.period);
                last = at;
            }
            level.div_ceil(wide(rule.refill.period)) as u64
        }
        Kind::CalendarMonths | Kind::HitCounter | Kind::Concurrent => {
            unreachable!("these have tests of their own")
        }
    }
}

const KINDS: [Kind; 7] = [
    Kind::SlidingLog,
    Kind::SlidingCounter,
    Kind::WeightedCounter,
    Kind::FlooredCounter,
    Kind::FixedWindow,
    Kind::TokenBucket,
    Kind::LeakyBucket,
];
const RATES: [&str; 8] = [
    "1/second",
    "7/minute",
    "50/3ms",
    "1000000000000000/3650 days",
    "100/minute burst 7",
    "1.5/second",
    "20/calendar day",
    "0/second",
];

fn subjects() -> impl Iterator<Item = (Subject, Rng)> {
    let all = KINDS.iter().flat_map(|kind| RATES.map(|rate| Subject::new(rate, *kind)));
    all.zip(0..).map(|(subject, seed)| (subject, Rng::with_seed(seed)))
}

fn random_gap(random: &mut Rng, span: Micros) -> Micros {
    match random.u8(..20) {
        0 => span,
        1 => random.i64(0..3 * span),
        2..8 => 0,
        8 => 1,
        _ => random.i64(0..span / 8),
    }
}

#[test]
fn decisions_match_the_model_and_waits_are_exact() {
    for (mut subject, mut random) in subjects() {
        let rule = subject.rule.clone();
        let mut now = random.i64(-DAY..DAY);
        let mut charges = Vec::new();
        for _ in 0..600 {
            now += random_gap(&mut random, rule.span);
            let tokens =
                random.choice([0, 1, 1, rule.limit / 3, rule.limit, rule.limit + 1]).unwrap();
            let fits = rule.limit > 0 && model(&rule, &charges, now) + tokens <= rule.limit;
            let outcome = subject.apply(now, Op::Take, tokens);
            if fits {
                charges.push((now, tokens));
            }
            let used_after = |wait| model(&rule, &charges, now + wait);
            assert_eq!(outcome.fits, fits, "{rule:?}");
            assert_eq!(outcome.remaining, rule.limit - used_after(0), "{rule:?}");
            assert_eq!(used_after(outcome.reset_after), 0, "{rule:?}");
            assert!(outcome.reset_after == 0 || used_after(outcome.reset_after - 1) > 0);
            if fits {
                assert_eq!(outcome.retry_after, 0);
            } else if tokens > rule.limit || rule.limit == 0 {
                assert_eq!(outcome.retry_after, NEVER);
            } else {
                assert!(used_after(outcome.retry_after) + tokens <= rule.limit, "{rule:?}");
                assert!(used_after(outcome.retry_after - 1) + tokens > rule.limit, "{rule:?}");
            }
        }
    }
}

#[test]
fn a_refund_never_frees_more_than_if_the_charge_had_not_been_made() {
    for (mut subject, mut random) in subjects() {
        let rule = subject.rule.clone();
        let (mut now, mut charges) = (0, Vec::new());
        let mut open = Vec::new();
        for _ in 0..600 {
            now += random_gap(&mut random, rule.span);
            let tokens = random.u64(1..=rule.limit / 3 + 1);
            let outcome = subject.apply(now, Op::Take, tokens);
            if outcome.fits {
                open.push((charges.len(), outcome.receipt));
                charges.push((now, tokens));
            }
            if open.len() > random.usize(..4) {
                let (charge, receipt) = open.swap_remove(random.usize(..open.len()));
                subject.apply(now, Op::Refund(receipt), std::mem::take(&mut charges[charge].1));
            }
            let (left, ideal) =
                (subject.peek(now, 0).remaining, rule.limit - model(&rule, &charges, now));
            assert!(left == ideal || (rule.kind.is_bucket() && left < ideal), "{rule:?}");
        }
    }
}

#[test]
fn a_prompt_refund_undoes_the_charge() {
    for (mut subject, mut random) in subjects() {
        let mut now = 0;
        for _ in 0..300 {
            now += random_gap(&mut random, subject.rule.span);
            subject.apply(now, Op::Take, random.u64(..=1));
            let before = subject.peek(now, 1);
            let outcome = subject.apply(now, Op::Take, 1);
            if outcome.fits {
                subject.apply(now, Op::Refund(outcome.receipt), 1);
            }
            let after = Outcome { receipt: before.receipt, ..subject.peek(now, 1) };
            assert_eq!(after, before, "{:?}", subject.rule);
        }
    }
}

#[test]
fn a_merged_log_never_over_admits_and_is_at_most_one_slice_late() {
    for (kind, slices) in [(Kind::SlidingLog, 1000), (Kind::SlidingCounter, 60)] {
        let mut subject = Subject::new("5000/minute", kind);
        let span = subject.rule.span;
        let mut random = Rng::with_seed(7);
        let (mut now, mut admitted) = (0, Vec::new());
        for round in 0..200_000 {
            now += random.i64(0..[20_000, 90_000, 2_000, 50_000][round / 4000 % 4]);
            let outcome = subject.apply(now, Op::Take, 1);
            admitted.extend(outcome.fits.then_some(now));
            let newer_than =
                |time| (admitted.len() - admitted.partition_point(|at| *at <= time)) as u64;
            let used = 5000 - outcome.remaining;
            assert!(
                newer_than(now - span) <= used && used <= newer_than(now - span - span / slices)
            );
            assert!(subject.state.len() < 4 * slices as usize);
        }
    }
}

#[test]
fn a_step_back_neither_frees_nor_locks_out() {
    for (mut subject, _) in subjects().filter(|(subject, _)| subject.rule.limit > 0) {
        let (limit, span) = (subject.rule.limit, subject.rule.span);
        subject.apply(100 * span + 5, Op::Take, limit / 2);
        subject.apply(100 * span + 9, Op::Take, limit - limit / 2);
        let refusal = subject.apply(40 * span + 9, Op::Take, limit);
        assert!(!refusal.fits && refusal.retry_after <= 2 * span, "{:?}", subject.rule);
        assert!(subject.apply(40 * span + 9 + refusal.retry_after, Op::Take, limit).fits);
    }
}

#[test]
fn a_hit_counter_opens_at_its_first_hit_and_counts_refusals() {
    let (mut subject, mut random) = (Subject::new("7/minute", Kind::HitCounter), Rng::with_seed(1));
    let span = subject.rule.span;
    let (mut now, mut end, mut hits) = (-DAY, Micros::MIN, 0);
    for _ in 0..3000 {
        now += random_gap(&mut random, span);
        if now >= end {
            (end, hits) = (now + span, 0);
        }
        let tokens = random.u64(1..4);
        hits += tokens;
        let outcome = subject.apply(now, Op::Take, tokens);
        assert_eq!((outcome.fits, outcome.receipt.usage.count()), (hits <= 7, hits));
        assert_eq!((outcome.remaining, outcome.reset_after), (7 - hits.min(7), end - now));
    }
    assert_eq!(subject.apply(now, Op::Take, u64::MAX).receipt.usage.count(), MAX_AMOUNT + 1);
    assert_eq!(subject.apply(now - DAY, Op::Peek, 1).retry_after, span);
}

#[test]
fn marks_give_the_oldest_entry_and_both_counters() {
    let log = |oldest_expires_in| Usage::Log { oldest_expires_in };
    let weighted = |current, previous, left| Usage::Weighted { current, previous, left };
    for (kind, empty, used) in [
        (Kind::SlidingLog, log(0), log(500)),
        (Kind::FlooredCounter, weighted(0, 0, 1000), weighted(3, 2, 800)),
    ] {
        let mut subject = Subject::new("9/ms", kind);
        assert_eq!(subject.peek(0, 0).receipt.usage, empty);
        subject.apply(700, Op::Take, 2);
        assert_eq!(subject.apply(1200, Op::Take, 3).receipt.usage, used);
    }
}

#[test]
fn calendar_windows_follow_utc() {
    let window =
        |rate, now| window_bounds(&Subject::new(rate, Kind::SlidingLog).rule, now * SECOND);
    let seconds = |start: i64, end: i64| Some((start * SECOND, end * SECOND));
    let leap_day_2024 = 1_709_208_000;
    assert_eq!(window("1/month", leap_day_2024), seconds(1_706_745_600, 1_709_251_200));
    assert_eq!(window("1/3 months", leap_day_2024), seconds(1_704_067_200, 1_711_929_600));
    assert_eq!(window("1/year", leap_day_2024), seconds(1_704_067_200, 1_735_689_600));
    assert_eq!(window("1/calendar week", leap_day_2024), seconds(1_708_905_600, 1_709_510_400));
    assert_eq!(window("1/month", -1), seconds(-31 * 86_400, 0));
}

#[test]
fn no_stored_content_panics() {
    let mut read = 0;
    for (subject, mut random) in subjects() {
        for _ in 0..3000 {
            let mut word = || random.u64(..) >> random.choice([0, 0, 4, 30, 61, 63]).unwrap();
            let mut state: Vec<u64> = (0..word() % 16).map(|_| word()).collect();
            let now = (word() >> 12) as Micros;
            let receipt =
                Receipt { at: now - 1, usage: Usage::Bucket { used: 3, credit: 0, refunded: 0 } };
            for op in [Op::Peek, Op::Take, Op::Refund(receipt)] {
                read += step(&subject.rule, &mut state, now, op, 1, true).iter().count();
            }
            repack(&subject.rule, &mut state, now);
        }
    }
    assert!(read > 100_000);
}

#[test]
fn a_damaged_time_neither_shuts_a_key_out_nor_gives_a_wait_below_zero() {
    let now = 20_000 * DAY;
    let rates = KINDS.into_iter().chain([Kind::HitCounter]).map(|kind| ("5/minute", kind));
    for (rate, kind) in rates.chain([("5/month", Kind::SlidingLog)]) {
        let mut sound = Subject::new(rate, kind);
        (0..5).for_each(|nth| _ = sound.apply(now + nth, Op::Take, 1));
        let longest = if kind == Kind::HitCounter { NEVER } else { 2 * sound.rule.span };
        // A log's shape is no time, and damage to it is reported.
        let is_shape = |place| sound.rule.kind.is_log() && place == HEAD_WORDS - 1;
        let times = (0..sound.state.len())
            .filter(|&place| sound.state[place] >= DAY as u64 && !is_shape(place));
        for (place, time) in times.flat_map(|place| [(place, 0), (place, 1 << 58)]) {
            let mut damaged = sound.clone();
            damaged.state[place] = time;
            for outcome in (1..=5).map(|tokens| damaged.peek(now + 9, tokens)) {
                let is_bounded = (1..=longest).contains(&outcome.retry_after);
                assert!(outcome.fits || is_bounded, "{kind:?}, word {place}: {outcome:?}");
            }
        }
    }
}

#[test]
fn slots_last_while_their_holder_renews_them() {
    let mut subject = Subject::new("5 concurrent", Kind::SlidingLog);
    let taken: Vec<_> = (1..=6).map(|holder| subject.apply(0, Op::Hold(holder), 1)).collect();
    assert_eq!(taken.iter().filter(|outcome| outcome.fits).count(), 5);
    // A holder can free only its own.
    assert_eq!(subject.apply(1, Op::Refund(taken[0].receipt), 3).remaining, 1);
    subject.apply(LEASE - 1, Op::Renew(2), 0);
    assert_eq!([LEASE - 1, LEASE, 2 * LEASE].map(|now| subject.peek(now, 1).remaining), [1, 4, 5]);
}

#[test]
fn a_renewal_tells_of_lost_slots_and_takes_them_back_even_over_the_limit() {
    let mut subject = Subject::new("3 concurrent", Kind::SlidingLog);
    subject.apply(0, Op::Hold(1), 2);
    assert_eq!(subject.apply(1, Op::Renew(1), 0).receipt.usage.count(), 2);
    let other = subject.apply(2 * LEASE, Op::Hold(2), 3);
    assert_eq!(subject.apply(2 * LEASE, Op::Renew(1), 0).receipt.usage.count(), 0);
    assert_eq!(subject.apply(2 * LEASE, Op::Renew(1), 2).receipt.usage.count(), 2);
    assert_eq!(subject.apply(2 * LEASE, Op::Refund(other.receipt), 3).remaining, 1);
}
