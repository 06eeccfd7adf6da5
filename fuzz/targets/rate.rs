//! A rate is refused with its cause, or gives rules that work and that its own text gives again.
#![no_main]

use libfuzzer_sys::fuzz_target;
use sluicegate::algorithm::{self, Op};
use sluicegate::rate;
use sluicegate_fuzz::{Algorithm, in_linear_time};

const MAX_CHARS: usize = 1024;

fuzz_target!(|input: (Algorithm, bool, &str)| {
    let (Algorithm(algorithm), is_longest, text) = input;
    let padding = if is_longest { MAX_CHARS.saturating_sub(text.chars().count()) } else { 0 };
    let text = &text.replacen('/', &format!("{:padding$}/", ""), 1);
    let rules = match in_linear_time(text.len(), || rate::parse(text, algorithm)) {
        Ok(rules) => rules,
        Err(why) => return assert!(why.starts_with("invalid rate"), "{why}"),
    };
    // An override is stored as this text, and read back by every process.
    for spelling in [rate::text(&rules), text.to_ascii_lowercase()] {
        assert_eq!(rate::parse(&spelling, algorithm).as_ref(), Ok(&rules), "{spelling:?}");
    }
    for (nth, rule) in rules.iter().enumerate() {
        assert!(rules[..nth].iter().all(|earlier| earlier.id != rule.id));
        let fits = |tokens| {
            let state = &mut vec![0; algorithm::fresh_words(rule)];
            algorithm::step(rule, state, 1 << 50, Op::Take, tokens, true).unwrap().outcome.fits
        };
        assert_eq!([fits(rule.limit), fits(rule.limit + 1)], [rule.limit > 0, false]);
    }
});
