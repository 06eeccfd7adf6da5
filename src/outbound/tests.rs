use super::*;
use crate::admission::simulation::{Caller, START, World};
use crate::clock::{NEVER, SECOND};
use crate::rate;
use crate::rule::Kind;

const RATE: &str = "100/hour; 5 concurrent";

fn call(world: &World, method: &str, deadline: Micros) -> OutgoingCall {
    let policy = Policy::new(rate::parse(RATE, Kind::SlidingLog).unwrap().into(), 4, deadline);
    let (budget, host) = (world.budget.clone(), world.key("host"));
    OutgoingCall::new(policy.into(), budget, host, (method, false), world.now())
}

/// Sends one try, and returns whether the call is to go again.
fn answer(world: &mut World, call: &mut OutgoingCall, status: u16, retry_after: &str) -> bool {
    call.note_response(status, &[("Retry-After".into(), retry_after.into())], world.now());
    world.finish(call);
    call.release().iter_mut().for_each(|release| _ = world.finish(release));
    call.plan_retry(world.now())
}

#[test]
fn retries_back_off_and_come_to_an_end() {
    let mut world = World::new(0);
    let (mut call, mut sent) = (call(&world, "GET", NEVER), Vec::new());
    while world.finish(&mut call) {
        sent.push(world.now());
        if !answer(&mut world, &mut call, 503, "") {
            break;
        }
    }
    assert_eq!(sent.len(), 4);
    for (times, least) in sent.windows(2).zip([SECOND, 2 * SECOND, 4 * SECOND]) {
        assert!((least..=least + least / 4).contains(&(times[1] - times[0])));
    }
}

#[test]
fn a_pause_holds_other_calls_and_costs_them_nothing() {
    let mut world = World::new(0);
    let mut first = call(&world, "POST", NEVER);
    assert!(world.finish(&mut first));
    assert!(!answer(&mut world, &mut first, 429, "30"), "a POST may have had its effect");

    let mut hurried = call(&world, "GET", 10 * SECOND);
    assert!(!world.finish(&mut hurried));
    assert_eq!((world.now(), hurried.refusal().1[0].retry_after), (START, 30 * SECOND));
    let mut patient = call(&world, "GET", NEVER);
    assert!(world.finish(&mut patient));
    assert_eq!(world.now(), START + 30 * SECOND);
    assert_eq!(world.remaining(RATE, Kind::SlidingLog, "host"), [98, 4]);
}

#[test]
fn only_the_calls_that_go_out_keep_a_token_and_a_slot() {
    for seed in 0..300 {
        let mut world = World::new(seed);
        (world.max_latency, world.failures) = (SECOND / 10, 0.1);
        let mut callers: Vec<_> =
            (0..5).map(|_| Caller::new(call(&world, "GET", NEVER), START)).collect();
        for caller in &mut callers {
            caller.cancels_at = START + world.random.i64(0..SECOND / 4);
        }
        world.run(&mut callers);
        let sent = callers.iter().filter(|caller| caller.is_admitted()).count() as u64;
        let left = world.remaining(RATE, Kind::SlidingLog, "host");
        assert_eq!(left, [100 - sent, 5 - sent], "seed {seed}");
    }
}
