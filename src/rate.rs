//! Rate strings, such as `10/second; 100/minute burst 20; 1M/month`.

use crate::clock::{Micros, SECOND};
use crate::rule::{DAY, Kind, MONTH, Rule, WEEK};

const MAX_RULES: usize = 16;
const MAX_CHARS: usize = 1024;
const HOUR: Micros = 3600 * SECOND;

/// The rules of a rate. `algorithm` says what a plain rule means.
pub fn parse(rate: &str, algorithm: Kind) -> Result<Vec<Rule>, String> {
    if is_too_long(rate) {
        return Err(format!("invalid rate: it is over the maximum of {MAX_CHARS} characters"));
    }
    let invalid = |why: String| format!("invalid rate {rate:?}: {why}");
    let texts = split(rate);
    if texts.is_empty() {
        return Err(invalid("it is empty; write one like \"100/minute\"".into()));
    }
    if texts.len() > MAX_RULES {
        return Err(invalid(format!("it has {} rules; the maximum is {MAX_RULES}", texts.len())));
    }
    let mut rules = Vec::with_capacity(texts.len());
    for text in &texts {
        let rule = parse_rule(text, algorithm).map_err(|why| match texts.len() {
            1 => invalid(why),
            _ => invalid(format!("in {text:?}, {why}")),
        })?;
        rules.push(rule.under(algorithm).apart_from(&rules));
    }
    if !rules.iter().all(|rule| rule.kind == Kind::Concurrent) {
        rules.iter_mut().for_each(|rule| rule.counts_requests = rule.kind == Kind::Concurrent);
    }
    Ok(rules)
}

/// Rules for a reset or an override, which concern all of a key's rules, so that any will do.
pub fn any() -> std::sync::Arc<[Rule]> {
    parse("1/second", Kind::SlidingLog).expect("it is a valid rate").into()
}

pub fn are_alike(one: &[Rule], other: &[Rule]) -> bool {
    one.len() == other.len() && one.iter().all(|rule| other.contains(rule))
}

pub fn has_slots(rules: &[Rule]) -> bool {
    rules.iter().any(|rule| rule.kind == Kind::Concurrent)
}

/// The rate that `rules` were read from. It can be read again, as a stored override is.
pub fn text(rules: &[Rule]) -> String {
    let texts: Vec<_> = rules.iter().map(|rule| rule.text.as_str()).collect();
    let spaced = texts.join("; ");
    if is_too_long(&spaced) { texts.join(";") } else { spaced }
}

fn is_too_long(rate: &str) -> bool {
    rate.chars().nth(MAX_CHARS).is_some()
}

/// Includes the invisible marks that come along with pasted text.
fn is_space(c: char) -> bool {
    c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}')
}

/// Splits at each `;`, and at each `,` that is not part of a number.
fn split(rate: &str) -> Vec<&str> {
    let is_digit = |c: char| c.is_ascii_digit();
    let mut texts = Vec::new();
    let mut start = 0;
    for (at, mark) in rate.match_indices([';', ',']) {
        let (before, after) = (&rate[start..at], &rate[at + 1..]);
        let between_digits = before.ends_with(is_digit) && after.starts_with(is_digit);
        // In "burst 20,100/hour" the digits after the comma can only start the next rule.
        let ends_burst = || {
            let next = after.split([';', ',']).next().unwrap_or(after).to_ascii_lowercase();
            before.to_ascii_lowercase().contains("burst")
                && !next.starts_with('0')
                && (next.contains('/') || next.contains("per"))
        };
        if mark == ";" || !between_digits || ends_burst() {
            texts.push(before);
            start = at + 1;
        }
    }
    texts.push(&rate[start..]);
    texts.iter().map(|text| text.trim_matches(is_space)).filter(|text| !text.is_empty()).collect()
}

fn parse_rule(text: &str, algorithm: Kind) -> Result<Rule, String> {
    let mut input = Input(text);
    let amount = input.amount()?;
    if input.take(&["concurrent"]) {
        input.take(&["requests", "request"]);
        return match input.rest().is_empty() && amount.fract() == 0.0 {
            true => Rule::new(Kind::Concurrent, amount as u64, SECOND, text.into()),
            false => {
                Err("a concurrency rule is a whole number and the word, as in \"2 concurrent\""
                    .into())
            }
        };
    }
    input.take(&["requests", "request", "reqs", "req", "r"]);
    if !input.take(&["/", "per"]) {
        return Err(input.expected("\"/\" or \"per\" and a unit, as in \"100/minute\""));
    }
    let (span, calendar) = input.span()?;
    let burst = input.take(&["burst"]).then(|| input.amount()).transpose()?;
    if !input.rest().is_empty() {
        return Err(input.expected("the end of the rule, or \";\" before the next"));
    }

    let text = text.to_owned();
    if burst.is_none() && amount.fract() == 0.0 {
        return Rule::new(calendar.unwrap_or(algorithm), amount as u64, span, text);
    }
    if calendar.is_some() {
        return Err("a calendar quota takes a whole amount and no burst; \
                    for a bucket, use a span such as \"30 days\""
            .into());
    }
    if burst.is_some_and(|burst| burst.fract() != 0.0) {
        return Err("the burst must be a whole number".into());
    }
    let kind = if algorithm.is_bucket() { algorithm } else { Kind::TokenBucket };
    Rule::bucket(kind, burst.unwrap_or(amount.ceil()) as u64, amount, span, text)
}

/// What is left to read of one rule.
struct Input<'a>(&'a str);

impl<'a> Input<'a> {
    fn rest(&mut self) -> &'a str {
        self.0 = self.0.trim_start_matches(is_space);
        self.0
    }

    fn expected(&mut self, what: &str) -> String {
        match self.rest() {
            "" => format!("expected {what}"),
            rest => format!("found {rest:?} but expected {what}"),
        }
    }

    /// Reads the first of `words` that comes next, in any letter case.
    fn take(&mut self, words: &[&str]) -> bool {
        let rest = self.rest();
        let is_next =
            |word: &&&str| rest.get(..word.len()).is_some_and(|s| s.eq_ignore_ascii_case(word));
        words.iter().find(is_next).map(|word| self.0 = &rest[word.len()..]).is_some()
    }

    fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        let rest = self.rest();
        let (taken, left) = rest.split_at(rest.find(|c| !wanted(c)).unwrap_or(rest.len()));
        self.0 = left;
        taken
    }

    /// A number with an optional `k` or `M`.
    fn amount(&mut self) -> Result<f64, String> {
        let Some(digits) = self.digits()? else {
            return Err(self.expected("a number, 0 or more"));
        };
        let exponent = [("k", 3), ("m", 6)].iter().find(|(suffix, _)| self.take(&[suffix]));
        to_float(&digits, exponent.map_or(0, |(_, exponent)| *exponent))
    }

    /// The next number, without the marks that group its thousands.
    fn digits(&mut self) -> Result<Option<String>, String> {
        let is_group_mark = |c| c == ',' || is_space(c);
        let number = self.take_while(|c| matches!(c, '0'..='9' | '.' | '_') || is_group_mark(c));
        let number = number.trim_end_matches(is_space);
        let (whole, decimals) = number.split_once('.').unwrap_or((number, ""));
        let groups: Vec<&str> = whole.split(is_group_mark).collect();
        let could_lead = (1..=3).contains(&groups[0].len()) && !whole.starts_with('0');
        let well_grouped = could_lead && groups[1..].iter().all(|group| group.len() == 3);
        // "1.500" is fifteen hundred in much of the world, and nobody's way to write 1.5.
        let dot_may_group = could_lead && decimals.len() == 3 && decimals.ends_with('0');
        if (groups.len() > 1 && !well_grouped) || decimals.contains(is_group_mark) || dot_may_group
        {
            return Err(format!(
                "the number {number:?} is ambiguous; write a fraction as 1.5, \
                 thousands as 1500 or 1,500, and \";\" between rules"
            ));
        }
        Ok((!number.is_empty()).then(|| number.replace(|c| c == '_' || is_group_mark(c), "")))
    }

    /// A span, and its kind if it follows the calendar.
    fn span(&mut self) -> Result<(Micros, Option<Kind>), String> {
        let mut on_calendar = self.take(&["calendar"]);
        let count = self.digits()?.map_or(Ok(1.0), |digits| to_float(&digits, 0))?;
        on_calendar |= self.take(&["calendar"]);
        let unit = self.unit()?;
        let calendar = match unit {
            MONTH.. => Some(Kind::CalendarMonths),
            _ => on_calendar.then_some(Kind::Calendar),
        };
        if calendar.is_some() && (unit < HOUR || count.fract() != 0.0) {
            return Err("a calendar quota takes whole hours, days, weeks, months or years".into());
        }
        Ok(((count * unit as f64).round() as Micros, calendar))
    }

    fn unit(&mut self) -> Result<Micros, String> {
        const UNITS: &str = "ms, second, minute, hour, day, week, month or year";
        let rest = self.rest();
        let word = self.take_while(char::is_alphabetic);
        let word = &word[..word.to_ascii_lowercase().find("burst").unwrap_or(word.len())];
        self.0 = &rest[word.len()..];
        if word == "M" {
            return Err("the unit \"M\" is ambiguous; write minute or month".into());
        }
        Ok(match word.to_ascii_lowercase().as_str() {
            "ms" | "msec" | "millisecond" | "milliseconds" => SECOND / 1000,
            "s" | "sec" | "secs" | "second" | "seconds" => SECOND,
            "m" | "min" | "mins" | "minute" | "minutes" => 60 * SECOND,
            "h" | "hr" | "hrs" | "hour" | "hours" => HOUR,
            "d" | "day" | "days" => DAY,
            "w" | "wk" | "week" | "weeks" => WEEK,
            "mo" | "month" | "months" => MONTH,
            "y" | "yr" | "year" | "years" => 12 * MONTH,
            "" => return Err(self.expected(&format!("a unit: {UNITS}"))),
            _ => return Err(format!("unknown unit {word:?}; use {UNITS}")),
        })
    }
}

/// Scales before rounding, so that `1.1k` is exactly 1100.
fn to_float(digits: &str, exponent: u32) -> Result<f64, String> {
    format!("{digits}e{exponent}").parse().map_err(|_| format!("{digits:?} is not a number"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_parses_or_is_refused_with_its_cause() {
        let pieces = [
            "0",
            "1",
            "10",
            "000",
            "999999999",
            ".",
            ",",
            ";",
            "_",
            " ",
            "/",
            "/",
            "per",
            "k",
            "M",
            "s",
            "minute",
            "month",
            "calendar",
            "burst",
            "é",
            "İ",
            "\u{a0}",
            "-",
        ];
        let mut random = fastrand::Rng::with_seed(1);
        let mut parsed = 0;
        for _ in 0..200_000 {
            let length = random.usize(..9);
            let rate: String = (0..length).filter_map(|_| random.choice(pieces)).collect();
            match parse(&rate, Kind::SlidingLog) {
                Ok(rules) => {
                    parsed += 1;
                    assert_eq!(parse(&text(&rules), Kind::SlidingLog), Ok(rules));
                }
                Err(error) => assert!(error.starts_with("invalid rate"), "{error}"),
            }
        }
        assert!(parsed > 50);
    }

    #[test]
    fn the_text_of_the_longest_rate_can_be_read_again() {
        let rate = format!("1/s,2/m,3{}/h", " ".repeat(MAX_CHARS - 11));
        let rules = parse(&rate, Kind::SlidingLog).unwrap();
        assert_eq!(parse(&text(&rules), Kind::SlidingLog), Ok(rules));
    }
}
