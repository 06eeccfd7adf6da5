//! What a response says about when to call next. Whatever cannot be read says nothing.

use std::collections::HashMap;
use std::time::UNIX_EPOCH;

use super::whole_seconds;
use crate::clock::{Micros, SECOND};

/// As a count of seconds this is 31 years, and as a Unix time it is long past.
const LEAST_UNIX_TIME: f64 = 1e9;
/// `Date` is rounded down, and servers keep one for up to a second.
const DATE_LAG: Micros = 2 * SECOND;

#[derive(Debug, Default, PartialEq)]
pub struct Advice {
    pub retry_after: Option<Micros>,
    pub exhausted: Vec<Quota>,
}

/// A quota of which nothing is left.
#[derive(Debug, PartialEq)]
pub struct Quota {
    pub limit: Option<u64>,
    pub reset_after: Micros,
    /// Whether `reset_after` was worked out from a date, and so may be further off.
    pub is_dated: bool,
}

impl Quota {
    /// Whether a server would say this of a quota that comes back within `span`.
    pub fn resets_within(&self, span: Micros) -> bool {
        let rounding = if self.is_dated { SECOND + DATE_LAG } else { 0 };
        whole_seconds(self.reset_after.saturating_sub(rounding)) <= whole_seconds(span)
    }
}

impl Advice {
    /// Reads a response that arrived at the date `now`. A field may be repeated, or already joined.
    pub fn read(fields: &[(String, String)], now: Micros) -> Advice {
        let mut response = Response { fields, now };
        if let Some(date) = response.members("date").into_iter().find_map(http_date)
            && !(date..date + DATE_LAG).contains(&now)
        {
            response.now = date;
        }
        // Servers say the same thing in several styles, of which the first are the most exact.
        let styles: [&dyn Fn() -> Vec<Quota>; 5] = [
            &|| response.named_quotas(),
            &|| response.quota_as_a_dictionary().into_iter().collect(),
            &|| response.quotas("ratelimit"),
            &|| response.quotas("x-ratelimit"),
            &|| response.quotas("x-rate-limit"),
        ];
        let exhausted = styles.iter().map(|style| style()).find(|quotas| !quotas.is_empty());
        Advice { retry_after: response.retry_after(), exhausted: exhausted.unwrap_or_default() }
    }
}

struct Response<'a> {
    fields: &'a [(String, String)],
    /// By the server's clock.
    now: Micros,
}

impl Response<'_> {
    fn members(&self, name: &str) -> Vec<&str> {
        let fields = self.fields.iter().filter(|(field, _)| field.eq_ignore_ascii_case(name));
        fields.flat_map(|(_, value)| split(value, ',')).collect()
    }

    fn until(&self, date: Micros) -> Micros {
        date.saturating_sub(self.now).max(0)
    }

    fn retry_after(&self) -> Option<Micros> {
        let wait = |text| number(text).map(micros).or_else(|| Some(self.until(http_date(text)?)));
        self.members("retry-after").into_iter().filter_map(wait).max()
    }

    fn quota(&self, limit: Option<&str>, remaining: &str, reset: &str) -> Option<Quota> {
        // Some servers go on counting below zero.
        number(remaining.trim_start_matches('-'))
            .filter(|left| *left < 1.0 || remaining.starts_with('-'))?;
        let (reset_after, is_dated) = match number(reset) {
            Some(seconds @ ..LEAST_UNIX_TIME) => (micros(seconds), false),
            Some(time) if time < 1000.0 * LEAST_UNIX_TIME => (self.until(micros(time)), true),
            Some(milliseconds) => (self.until(micros(milliseconds / 1000.0)), true),
            None => (self.until(http_date(reset)?), true),
        };
        Some(Quota { limit: limit.and_then(|limit| limit.parse().ok()), reset_after, is_dated })
    }

    /// Drafts 8 to 12: `RateLimit: "day";r=0;t=30`, where draft 12 writes `a` and `w`.
    fn named_quotas(&self) -> Vec<Quota> {
        let items = |name| self.members(name).into_iter().map(|item| split(item, ';'));
        // In reverse, so that of two policies with one name the first stands.
        let policies = items("ratelimit-policy").rev();
        let limits: HashMap<_, _> =
            policies.map(|policy| (policy[0], value_of(&policy, &["q"]))).collect();
        let quota = |usage: Vec<&str>| {
            self.quota(
                limits.get(usage[0]).copied().flatten(),
                value_of(&usage, &["r", "a"])?,
                value_of(&usage, &["t", "w"])?,
            )
        };
        items("ratelimit").filter_map(quota).collect()
    }

    /// Draft 7: `RateLimit: limit=100, remaining=0, reset=30`.
    fn quota_as_a_dictionary(&self) -> Option<Quota> {
        let members = self.members("ratelimit");
        let value = |key| value_of(&members, &[key]);
        self.quota(value("limit"), value("remaining")?, value("reset")?)
    }

    /// A field for each figure. Several quotas are listed in the same order in each.
    fn quotas(&self, prefix: &str) -> Vec<Quota> {
        let [limits, remaining, resets, delays] = ["limit", "remaining", "reset", "reset-after"]
            .map(|figure| self.members(&format!("{prefix}-{figure}")));
        let resets = if delays.is_empty() { resets } else { delays };
        let quota = |(nth, left): (usize, &&str)| {
            self.quota(limits.get(nth).copied(), left, resets.get(nth).or(resets.last())?)
        };
        remaining.iter().enumerate().filter_map(quota).collect()
    }
}

/// Splits at `separator`, but not within a quoted string, nor after the weekday of a date.
fn split(text: &str, separator: char) -> Vec<&str> {
    let (mut parts, mut start, mut is_quoted, mut is_escaped) = (Vec::new(), 0, false, false);
    for (at, c) in text.char_indices() {
        match c {
            _ if is_escaped => is_escaped = false,
            '\\' => is_escaped = is_quoted,
            '"' => is_quoted = !is_quoted,
            _ if c == separator && !is_quoted && !is_weekday(text[start..at].trim()) => {
                parts.push(text[start..at].trim());
                start = at + 1;
            }
            _ => {}
        }
    }
    parts.push(text[start..].trim());
    parts
}

fn is_weekday(word: &str) -> bool {
    ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
        .iter()
        .any(|day| word == *day || word == &day[..3])
}

/// The value of the `key=value` pair that has one of these keys.
fn value_of<'a>(pairs: &[&'a str], keys: &[&str]) -> Option<&'a str> {
    let mut pairs = pairs.iter().filter_map(|pair| pair.split_once('='));
    pairs.find(|(key, _)| keys.contains(key)).map(|(_, value)| value)
}

/// Plain digits, with or without a fraction: no sign, exponent or NaN.
fn number(text: &str) -> Option<f64> {
    text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.').then(|| text.parse().ok())?
}

/// Saturates.
fn micros(seconds: f64) -> Micros {
    (seconds * SECOND as f64).round() as Micros
}

fn http_date(text: &str) -> Option<Micros> {
    let since = httpdate::parse_http_date(text).ok()?.duration_since(UNIX_EPOCH).ok()?;
    Some(since.as_micros() as Micros)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fri, 15 Jan 2027 08:00:00 GMT, and half a second.
    const NOW: Micros = 1_800_000_000 * SECOND + SECOND / 2;

    fn read(lines: &str) -> Advice {
        let fields = lines.lines().filter_map(|line| line.split_once(':'));
        let fields: Vec<_> = fields.map(|(name, value)| (name.into(), value.into())).collect();
        Advice::read(&fields, NOW)
    }

    #[test]
    fn each_of_many_quotas_finds_its_policy_among_many() {
        let (quotas, policies) = ("a;r=0;t=1,".repeat(50_000), "b,".repeat(200_000));
        let advice = read(&format!("RateLimit:{quotas}\nRateLimit-Policy:{policies}a;q=7"));
        assert_eq!((advice.exhausted.len(), advice.exhausted[0].limit), (50_000, Some(7)));
    }

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        for (lines, seconds) in [
            ("Retry-After: 2", Some(2.0)),
            ("retry-after: 0.25", Some(0.25)),
            ("Retry-After: 2, 7\nRetry-After: soon", Some(7.0)),
            ("Retry-After: Fri, 15 Jan 2027 08:00:05 GMT", Some(4.5)),
            ("Retry-After: 1, Friday, 15-Jan-27 08:00:05 GMT, 2", Some(4.5)),
            ("Retry-After: Fri Jan 15 08:00:05 2027", Some(4.5)),
            ("Retry-After: Fri, 15 Jan 2027 07:00:00 GMT", Some(0.0)),
            ("Retry-After: -1", None),
            ("Retry-After: NaN", None),
            ("Retry-After: inf", None),
            ("Retry-After: 1e3", None),
            ("Retry-After: ", None),
            ("Retry-After: Fri, 99 Jan 2027 08:00:05 GMT", None),
        ] {
            assert_eq!(read(lines).retry_after, seconds.map(micros), "{lines}");
        }
        let absurd = format!("Retry-After: {}", "9".repeat(400));
        assert_eq!(read(&absurd).retry_after, Some(Micros::MAX));
    }

    #[test]
    fn dates_go_by_the_servers_clock_where_ours_differs() {
        let wait = |date, retry| {
            let day = "Fri, 15 Jan 2027";
            read(&format!("Date: {day} {date} GMT\nRetry-After: {day} {retry} GMT")).retry_after
        };
        assert_eq!(wait("07:00:00", "07:00:05"), Some(micros(5.0)));
        assert_eq!(wait("09:00:00", "09:00:05"), Some(micros(5.0)));
        assert_eq!(wait("07:59:59", "08:00:05"), Some(micros(4.5)));
    }

    #[test]
    fn each_style_tells_of_exhausted_quotas() {
        let x = |remaining: &str, reset: &str| {
            format!("X-RateLimit-Remaining: {remaining}\nX-RateLimit-Reset: {reset}")
        };
        let policy = "RateLimit-Policy: \"a,;\\\"\";q=5;w=60, \"day\";q=9;w=86400\nRateLimit:";
        for (lines, expected) in [
            (x("0", "30"), &[(None, 30.0)][..]),
            (x("0.0", "1800000030"), &[(None, 29.5)]),
            (x("-3", "1800000030250"), &[(None, 29.75)]),
            (x("0", "Fri, 15 Jan 2027 08:00:05 GMT"), &[(None, 4.5)]),
            (x("0", "1700000000"), &[(None, 0.0)]),
            (x("0", "1800000030\nX-RateLimit-Reset-After: 1.5"), &[(None, 1.5)]),
            (x("0, 70", "1, 9000\nX-RateLimit-Limit: 1, 100"), &[(Some(1), 1.0)]),
            (x("0", "1800000030\nRateLimit-Remaining: 0\nRateLimit-Reset: 3"), &[(None, 3.0)]),
            (x("1", "30"), &[]),
            (x("none", "30"), &[]),
            (x("0", "-30"), &[]),
            ("X-RateLimit-Remaining: 0".into(), &[]),
            ("X-Rate-Limit-Remaining: 0\nX-Rate-Limit-Reset: 4".into(), &[(None, 4.0)]),
            ("RateLimit: limit=10, remaining=0, reset=6".into(), &[(Some(10), 6.0)]),
            (format!("{policy} \"a,;\\\"\";r=0;t=24, \"day\";r=1;t=99"), &[(Some(5), 24.0)]),
            (
                format!("{policy} \"day\";a=0;w=99, other; a=0; w=2"),
                &[(Some(9), 99.0), (None, 2.0)],
            ),
            ("RateLimit: \"slots\";a=0".into(), &[]),
        ] {
            let quotas = read(&lines).exhausted.into_iter().map(|q| (q.limit, q.reset_after));
            let expected = expected.iter().map(|&(limit, seconds)| (limit, micros(seconds)));
            assert_eq!(quotas.collect::<Vec<_>>(), expected.collect::<Vec<_>>(), "{lines}");
        }
    }

    #[test]
    fn no_text_panics_or_gives_a_negative_wait() {
        let pieces =
            "0|9999999999999999999|.|-|,|;|\"|\\|é| |r=0|t=|Fri|Fri, 31 Dec 9999 23:59:59 GMT";
        let pieces: Vec<_> = pieces.split('|').collect();
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..20_000 {
            let names =
                ["Date", "Retry-After", "RateLimit", "RateLimit-Remaining", "RateLimit-Reset"];
            let fields = names.map(|name| {
                let value = (0..random.usize(..4)).map(|_| pieces[random.usize(..pieces.len())]);
                (name.to_string(), value.collect())
            });
            let advice = Advice::read(&fields, NOW);
            assert!(advice.retry_after.unwrap_or(0) >= 0);
            assert!(advice.exhausted.iter().all(|quota| quota.reset_after >= 0));
        }
    }
}
