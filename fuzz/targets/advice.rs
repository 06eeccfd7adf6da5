//! No response's headers take long to read, or ask for a wait below zero.
#![no_main]

use libfuzzer_sys::fuzz_target;
use sluicegate::clock::{Micros, SECOND};
use sluicegate::http::advice::Advice;
use sluicegate_fuzz::in_linear_time;

const NOW: Micros = 1_700_000_000 * SECOND;
/// The longest line that Python's HTTP client accepts.
const LONGEST: usize = 64 << 10;

fuzz_target!(|head: &str| {
    // A head of two lines or fewer that starts with "*" has each value repeated to the full.
    let flood = head.strip_prefix('*').filter(|head| head.lines().count() <= 2);
    let field = |(name, value): (&str, &str)| {
        let copies = flood.map_or(1, |_| LONGEST / (value.len() + 1));
        (name.to_owned(), vec![value; copies].join(","))
    };
    let lines = flood.unwrap_or(head).lines().filter_map(|line| line.split_once(':'));
    let mut fields: Vec<_> = lines.map(field).collect();
    let bytes = fields.iter().map(|(name, value)| name.len() + value.len()).sum();
    let advice = in_linear_time(bytes, || Advice::read(&fields, NOW));

    assert!(advice.retry_after.is_none_or(|wait| wait >= 0));
    for quota in &advice.exhausted {
        assert!(quota.reset_after >= 0 && quota.resets_within(quota.reset_after));
    }
    // Neither the case of the names matters, nor the order of different fields.
    fields.iter_mut().for_each(|(name, _)| name.make_ascii_uppercase());
    fields.sort_by(|one, other| one.0.cmp(&other.0));
    assert_eq!(Advice::read(&fields, NOW), advice);
});
