//! A policy file is refused with one of its own lines, or gives limits that can all be used.
#![no_main]

use libfuzzer_sys::fuzz_target;
use sluicegate::rule::Kind;
use sluicegate::{policy, rate};
use sluicegate_fuzz::in_linear_time;

fuzz_target!(|file: &[u8]| {
    let limits = match in_linear_time(file.len(), || policy::parse(file)) {
        Ok(limits) => limits,
        Err(fault) => {
            let message = fault.message(file);
            let (line, why) = message.strip_prefix("line ").unwrap().split_once(": ").unwrap();
            let lines = file.split(|byte| *byte == b'\n').count();
            return assert!((1..=lines).contains(&line.parse().unwrap()) && !why.is_empty());
        }
    };
    for (nth, limit) in limits.iter().enumerate() {
        assert!(limits[..nth].iter().all(|earlier| earlier.name != limit.name));
        assert!(file.get(limit.rate.span()).is_some());
        let algorithm = limit.algorithm.as_deref().map_or(Ok(Kind::SlidingLog), Kind::named);
        rate::parse(limit.rate.get_ref(), algorithm.unwrap()).unwrap();
    }
});
