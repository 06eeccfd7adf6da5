//! Every line of a log is accounted for, wherever the blocks that it is read in end.
#![no_main]

use std::convert::Infallible;

use libfuzzer_sys::fuzz_target;
use sluicegate::rate;
use sluicegate::replay::{self, Log, Traffic};
use sluicegate::rule::Kind;
use sluicegate_fuzz::in_linear_time;

fuzz_target!(|log: &[u8]| {
    let report = |block: usize| {
        let rates = ["1/minute", "2/month; 1/hour burst 1", "0/second"];
        let rates = rates.map(|rate| rate::parse(rate, Kind::SlidingLog).unwrap());
        let log = Log::new("log".into(), log.chunks(block).map(Ok::<_, Infallible>));
        replay::run(vec![log], Traffic::new(rates.into()).unwrap()).unwrap()
    };
    let whole = in_linear_time(log.len(), || report(usize::MAX));
    assert_eq!(report(1 + log.len() % 61), whole);

    let count = |path: &str| whole.pointer(path).unwrap().as_u64().unwrap();
    let lines = log.split(|byte| b"\r\n".contains(byte));
    let lines = lines.filter(|line| !line.trim_ascii().is_empty()).count() as u64;
    assert_eq!(count("/requests") + count("/unread_lines"), lines);
    assert!(count("/rates/0/refused_requests") <= count("/requests") - count("/clients"));
    assert_eq!(count("/rates/2/refused_requests"), count("/requests"));
});
