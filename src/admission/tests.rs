use super::simulation::{Caller, START, World};
use super::*;
use crate::clock::{NEVER, SECOND};
use crate::rule::Kind;

const WINDOWS: [Kind; 3] = [Kind::SlidingLog, Kind::SlidingCounter, Kind::FixedWindow];
const BUCKETS: [Kind; 2] = [Kind::TokenBucket, Kind::LeakyBucket];

fn crowd(world: &mut World, claim: impl Fn(&mut World) -> Claim) -> Vec<Caller<Admission>> {
    let mut at = START;
    let mut caller = |_| {
        at += world.random.i64(1..SECOND / 5);
        Caller::new(Admission::of(claim(world)), at)
    };
    (0..40).map(&mut caller).collect()
}

fn cancel_some(world: &mut World, callers: &mut [Caller<Admission>], within: Micros) {
    for caller in callers {
        if world.random.u8(..3) == 0 {
            caller.cancels_at = caller.arrives_at + world.random.i64(0..within);
        }
    }
}

/// When each admitted caller left, and with how many tokens.
fn departures(callers: &[Caller<Admission>]) -> Vec<(Micros, u64)> {
    let admitted = callers.iter().filter(|caller| caller.is_admitted());
    admitted.map(|caller| (caller.done.unwrap().1, caller.machine.claims()[0].tokens)).collect()
}

#[test]
fn no_span_holds_more_than_the_limit_whoever_cancels() {
    for seed in 0..200 {
        let mut world = World::new(seed);
        let mut callers = crowd(&mut world, |world| {
            let (tokens, timeout) = (world.random.u64(1..4), world.random.i64(0..9 * SECOND));
            world.claim("5/second", Kind::SlidingLog, "a", tokens).waiting_up_to(timeout)
        });
        cancel_some(&mut world, &mut callers, 2 * SECOND);
        world.run(&mut callers);
        let left = departures(&callers);
        assert!(left.len() >= 5, "seed {seed}");
        for (start, _) in &left {
            let within = left.iter().filter(|(at, _)| (*start..start + SECOND).contains(at));
            assert!(within.map(|(_, tokens)| tokens).sum::<u64>() <= 5, "seed {seed}");
        }
    }
}

#[test]
fn waiters_leave_in_order_of_arrival_at_the_full_rate() {
    for (seed, kind) in (0..200).zip([&WINDOWS[..], &BUCKETS].concat().into_iter().cycle()) {
        let mut world = World::new(seed);
        let rate = if kind == Kind::LeakyBucket { "2/second burst 50" } else { "2/second" };
        let mut callers =
            crowd(&mut world, |world| world.claim(rate, kind, "a", 1).waiting_up_to(NEVER));
        world.run(&mut callers);
        let left = departures(&callers);
        assert!(left.len() == 40 && left.is_sorted(), "seed {seed}");
        assert!((18 * SECOND..21 * SECOND).contains(&(left[39].0 - left[0].0)), "seed {seed}");
        // Only the first in the queue asks, so a crowd costs no more calls for each than a few do.
        assert!(callers.iter().all(|caller| caller.calls <= 3), "seed {seed}");
    }
}

#[test]
fn nobody_waits_past_their_timeout() {
    for (seed, kind) in (0..200).zip([&WINDOWS[..], &BUCKETS].concat().into_iter().cycle()) {
        let mut world = World::new(seed);
        let timeout = world.random.i64(0..3 * SECOND);
        let mut callers = crowd(&mut world, |world| {
            let tokens = world.random.u64(1..3);
            world.claim("4/second", kind, "a", tokens).waiting_up_to(timeout)
        });
        world.run(&mut callers);
        for caller in &callers {
            assert!(caller.done.unwrap().1 - caller.arrives_at <= timeout, "seed {seed}");
        }
        assert!(callers.iter().any(|caller| !caller.is_admitted()), "seed {seed}");
    }
}

#[test]
fn only_what_was_admitted_stays_charged() {
    const QUOTA: &str = "1000/hour; 1000 concurrent";
    for (seed, kind) in (0..300).zip([&WINDOWS[..], &BUCKETS].concat().into_iter().cycle()) {
        let mut world = World::new(seed);
        let mut callers =
            crowd(&mut world, |world| world.claim(QUOTA, Kind::SlidingLog, "quota", 2));
        // The quota is charged first, so a refusal by the second limit has to give it back.
        for caller in &mut callers {
            assert!(world.finish(&mut caller.machine));
            let claim = world.claim("3/second", kind, "pace", 1);
            let timeout = world.random.i64(-SECOND..2 * SECOND);
            let mut machine = std::mem::take(&mut caller.machine);
            machine.add(vec![if timeout < 0 { claim } else { claim.waiting_up_to(timeout) }], &[]);
            *caller = Caller::new(machine, caller.arrives_at);
        }
        (world.max_latency, world.failures) = (SECOND / 10, 0.1);
        cancel_some(&mut world, &mut callers, SECOND / 2);
        world.run(&mut callers);

        let admitted = callers.iter().filter(|caller| caller.is_admitted()).count() as u64;
        assert!((1..40).contains(&admitted), "seed {seed}");
        let left = world.remaining(QUOTA, Kind::SlidingLog, "quota");
        assert_eq!(left, [1000 - 2 * admitted, 1000 - admitted], "seed {seed}");
        for mut release in callers.iter_mut().filter_map(|caller| caller.machine.flush(true)) {
            world.finish(&mut release);
        }
        assert_eq!(world.remaining(QUOTA, Kind::SlidingLog, "quota")[1], 1000, "seed {seed}");
    }
}

#[test]
fn a_caller_that_is_cancelled_in_mid_call_is_refunded_from_the_answer() {
    for kind in [&WINDOWS[..], &BUCKETS].concat() {
        let mut world = World::new(0);
        let mut admission = Admission::of(world.claim("5/hour", kind, "a", 3).waiting_up_to(NEVER));
        let Ok(Step::Call(take)) = admission.poll(None, START) else { panic!("it made no call") };
        let answer = take.apply();
        admission.cancel();
        assert_eq!(world.remaining("5/hour", kind, "a"), [2]);
        let Ok(Step::Call(refund)) = admission.poll(Some(answer), START) else {
            panic!("no refund")
        };
        assert!(matches!(admission.poll(Some(refund.apply()), START), Ok(Step::Done(false))));
        assert_eq!(world.remaining("5/hour", kind, "a"), [5]);
    }
}

#[test]
fn a_settlement_is_sent_once_and_wakes_the_first_waiter() {
    let mut world = World::new(0);
    let claim = |world: &World, tokens| world.claim("10/hour", Kind::SlidingLog, "a", tokens);
    let mut reserved = Admission::of(claim(&world, 10));
    assert!(world.finish(&mut reserved));
    assert_eq!(reserved.settle(&world.budget, 4), Ok(()));
    assert_eq!(reserved.settle(&world.budget, 5), Err(4));
    let refund = reserved.flush(false).unwrap();
    assert!(reserved.flush(true).is_none());

    let waiter = Admission::of(claim(&world, 6).waiting_up_to(NEVER));
    let mut callers = [Caller::new(waiter, START), Caller::new(refund, START + SECOND)];
    world.run(&mut callers);
    assert_eq!(callers[0].done, Some((true, START + SECOND)));
}

#[test]
fn a_budget_that_is_met_twice_is_charged_the_higher_cost() {
    for costs in [[2, 5], [5, 2], [5, 5]] {
        let (mut world, mut admission) = (World::new(0), Admission::default());
        admission
            .add(costs.map(|cost| world.claim("9/hour", Kind::SlidingLog, "a", cost)).into(), &[]);
        assert!(world.finish(&mut admission));
        assert_eq!(world.remaining("9/hour", Kind::SlidingLog, "a"), [4]);
    }
}

#[test]
fn a_shadow_refuses_nothing_and_counts_only_what_is_admitted() {
    let mut world = World::new(0);
    let plain = Budget::new((*world.budget.store).clone(), world.budget.digest);
    let shadow = Arc::new(Budget { is_shadow: true, ..plain });
    let mut admit = |shadow_rate| {
        let (mut in_shadow, mut admission) =
            (world.claim(shadow_rate, Kind::SlidingLog, "shadow", 1), Admission::default());
        in_shadow.budget = shadow.clone();
        admission.add(vec![in_shadow, world.claim("3/hour", Kind::SlidingLog, "real", 1)], &[]);
        world.finish(&mut admission)
    };
    assert_eq!(["1/hour", "1/hour", "9/hour", "9/hour"].map(&mut admit), [true, true, true, false]);
    assert_eq!(world.remaining("9/hour", Kind::SlidingLog, "shadow"), [7]);
}
