//! What is particular to the log: its forms, its shortcuts, and being coarsened.

use fastrand::Rng;

use super::*;
use crate::algorithm::Op;
use crate::algorithm::tests::Subject;
use crate::clock::SECOND;
use crate::rule::DAY;

const HOUR: Micros = 3600 * SECOND;

/// Gaps that fill a log, burst within a microsecond, and now and then let it empty.
fn random_gap(random: &mut Rng, rule: &Rule) -> Micros {
    match random.u16(..2000) {
        0 => random.i64(0..2 * rule.span),
        1..200 => 0,
        _ => random.i64(0..=(3 * rule.span / 2) / rule.limit.min(3000) as Micros),
    }
}

#[test]
fn a_shortcut_does_just_what_the_general_step_does() {
    let mut shortcuts = 0;
    for (rate, seed) in
        ["1/second", "5/hour", "300/minute", "1125/hour", "9000/minute"].into_iter().zip(0..)
    {
        let (mut subject, mut random) =
            (Subject::new(rate, Kind::SlidingLog), Rng::with_seed(seed));
        let mut now = -DAY;
        for _ in 0..20_000 {
            now += random_gap(&mut random, &subject.rule) - i64::from(random.u16(..3000) == 0);
            let (op, mut quick) =
                (random.choice([Op::Take, Op::Take, Op::Peek]).unwrap(), subject.state.clone());
            let Some(step) = shortcut::step(&subject.rule, &mut quick, now, op == Op::Take) else {
                assert_eq!(quick, subject.state);
                subject.apply(now, op, random.choice([1, 1, 1, 2]).unwrap());
                continue;
            };
            shortcuts += 1;
            let general =
                crate::algorithm::step(&subject.rule, &mut subject.state, now, op, 1, false)
                    .unwrap();
            assert_eq!(
                (step.outcome, step.keep_for, step.needs_repack),
                (general.outcome, general.keep_for, general.needs_repack)
            );
            assert_eq!(portable::write(&mut quick), portable::write(&mut subject.state));
        }
    }
    assert!(shortcuts > 40_000, "{shortcuts}");
}

#[test]
fn every_form_decides_alike() {
    for (rate, seed) in ["9/hour", "700/day", "5000/minute", "70000/3650 days"].into_iter().zip(0..)
    {
        let (mut kept, mut random) = (Subject::new(rate, Kind::SlidingLog), Rng::with_seed(seed));
        // As in a database, this one is packed anew for each step.
        let (mut converted, mut now, mut open) = (kept.clone(), 0, Vec::new());
        for round in 0..6000 {
            now += random_gap(&mut random, &kept.rule);
            let tokens = if round % 2000 < 1500 { 1 } else { random.u64(1..9) };
            let (op, tokens) = match random.u8(..30) {
                0 if !open.is_empty() => open.swap_remove(random.usize(..open.len())),
                1 => (Op::Owe, tokens),
                _ => (Op::Take, tokens),
            };
            let outcome = kept.apply(now, op, tokens);
            let other = converted.apply(now, op, tokens);
            assert_eq!((outcome.fits, outcome.remaining), (other.fits, other.remaining), "{rate}");
            assert_eq!(
                (outcome.retry_after, outcome.reset_after),
                (other.retry_after, other.reset_after)
            );
            if op == Op::Take && outcome.fits && kept.rule.limit < 1000 {
                open.push((Op::Refund(outcome.receipt), tokens));
            }
            if let Some(words) = portable::write(&mut converted.state) {
                converted.state = portable::read(&converted.rule, &words).unwrap();
            }
        }
    }
}

#[test]
fn a_full_log_of_single_tokens_takes_four_bytes_for_each_and_stays_in_place() {
    let mut subject = Subject::new("1000/hour", Kind::SlidingLog);
    for nth in 0..5000 {
        assert!(subject.apply(nth * HOUR / 1000, Op::Take, 1).fits);
        assert!(nth < 1000 || subject.state.len() == HEAD_WORDS + 500);
    }
}

#[test]
fn a_coarse_log_is_late_by_at_most_its_fraction_of_the_window_and_of_the_limit() {
    for (rate, level) in ["1000/hour", "300/day"]
        .into_iter()
        .flat_map(|rate| (1..=coarse::COARSEST).map(move |level| (rate, level)))
    {
        let (mut subject, mut random) =
            (Subject::new(rate, Kind::SlidingLog), Rng::with_seed(level.into()));
        let (Rule { span, limit, .. }, parts) = (subject.rule.clone(), 1024 >> (2 * level));
        let (mut now, mut admitted, mut merges) = (0, Vec::new(), 0);
        for round in 0..30_000 {
            now += random_gap(&mut random, &subject.rule) / [1, 1, 50][round / 500 % 3];
            let tokens = random.choice([1, 1, 1, 1, 1, 1, 1, 7]).unwrap();
            let outcome = subject.apply(now, Op::Take, tokens);
            admitted.extend((0..tokens).filter(|_| outcome.fits).map(|_| now));
            let newer_than =
                |time| (admitted.len() - admitted.partition_point(|at| *at <= time)) as u64;
            let (used, truth) = (limit - outcome.remaining, newer_than(now - span));
            assert!(truth <= used && used <= truth + limit / parts as u64, "{rate} at {level}");
            assert!(used <= newer_than(now - span - span / parts), "{rate} at {level}");
            merges += u32::from(used > truth);
            match random.u8(..100) {
                0 => coarse::refine(&mut subject.state, random.u8(..=level)),
                1..9 => {
                    let shorter = coarse::coarsen(&mut subject.state, random.u8(..=level));
                    subject.state = shorter.unwrap_or(subject.state);
                }
                _ => {}
            }
        }
        assert!(merges > 0, "{rate} at {level}");
    }
}

#[test]
fn a_log_that_is_fine_enough_stays_small() {
    let mut subject = Subject::new("1000/hour", Kind::SlidingLog);
    (0..100).for_each(|nth| _ = subject.apply(nth * SECOND, Op::Take, 1));
    subject.state = coarse::coarsen(&mut subject.state, coarse::FINE_ENOUGH).unwrap();
    for nth in 100..20_000 {
        subject.apply(nth * SECOND, Op::Take, 1);
        assert!(subject.state.len() <= 36);
    }
}

#[test]
fn no_stored_content_panics() {
    let (rule, mut random) = (Subject::new("50/minute", Kind::SlidingLog).rule, Rng::with_seed(2));
    let mut sound = Subject { rule: rule.clone(), state: vec![0; FRESH_WORDS] };
    for now in (0..60_000).map(|nth| nth * SECOND) {
        sound.apply(now, Op::Take, if now / (200 * SECOND) % 2 == 0 { 1 } else { random.u64(..9) });
        let mut state = sound.state.clone();
        for _ in 0..random.u8(1..4) {
            let place = random.usize(..state.len()) >> random.u8(..3);
            state[place] ^= random.u64(..) >> random.u8(..64) << random.u8(..64);
        }
        let receipt = Receipt { at: now - random.i64(..60) % 60 * SECOND, ..Receipt::default() };
        shortcut::step(&rule, &mut state.clone(), now + 1, true);
        coarse::coarsen(&mut state.clone(), random.u8(..=coarse::COARSEST));
        coarse::least_words(&mut state);
        portable::read(&rule, &state);
        portable::write(&mut state);
        for op in [Op::Refund(receipt), Op::Take, Op::Owe] {
            let step = crate::algorithm::step(&rule, &mut state, now + 1, op, 2, true);
            assert!(step.is_none_or(|step| (0..=rule.span).contains(&step.outcome.reset_after)));
            repack(&rule, &mut state.clone(), now + 1);
        }
    }
}
