//! The response header fields that describe a request's limits.

use std::fmt::Write;

use super::{Verdict, whole_seconds};
use crate::algorithm::window_bounds;
use crate::clock::Micros;
use crate::rule::{Kind, Rule};

/// The largest integer in an RFC 9651 structured field.
const MAX_INTEGER: u64 = 999_999_999_999_999;

#[derive(Clone, Copy)]
pub enum Field {
    XLimit,
    XRemaining,
    XReset,
    Limit,
    Remaining,
    Reset,
    Policy,
    RateLimit,
    RetryAfter,
}

#[derive(Clone, Copy)]
pub enum Value<'a> {
    Number(u64),
    Text(&'a str),
}

/// In the order of [`Field`].
pub const NAMES: [&str; 9] = [
    "X-RateLimit-Limit",
    "X-RateLimit-Remaining",
    "X-RateLimit-Reset",
    "RateLimit-Limit",
    "RateLimit-Remaining",
    "RateLimit-Reset",
    "RateLimit-Policy",
    "RateLimit",
    "Retry-After",
];

#[derive(Clone, Copy, PartialEq)]
enum Draft {
    Six,
    Eleven,
    Twelve,
}

#[derive(Clone, Copy, Default)]
pub struct Styles {
    x: bool,
    draft: Option<Draft>,
}

impl Styles {
    pub fn with(self, style: &str) -> Result<Styles, String> {
        let draft = match style.trim().to_ascii_lowercase().as_str() {
            "x" => return Ok(Styles { x: true, ..self }),
            "ietf-6" => Draft::Six,
            "ietf-11" => Draft::Eleven,
            "ietf-12" => Draft::Twelve,
            _ => {
                return Err(format!(
                    "unknown header style {style:?}; use x, ietf-6, ietf-11 or ietf-12"
                ));
            }
        };
        match self.draft {
            Some(other) if other != draft => {
                Err("headers takes at most one IETF draft, since their fields clash".into())
            }
            _ => Ok(Styles { draft: Some(draft), ..self }),
        }
    }

    /// The fields that every response gets.
    pub fn names(self) -> Vec<&'static str> {
        let x = if self.x { Field::XLimit as usize..Field::Limit as usize } else { 0..0 };
        let draft = match self.draft {
            None => 0..0,
            Some(Draft::Six) => Field::Limit as usize..Field::RateLimit as usize,
            Some(_) => Field::Policy as usize..Field::RetryAfter as usize,
        };
        [&NAMES[x], &NAMES[draft]].concat()
    }

    /// Whether the fields give each rule a name of its own.
    pub fn names_rules(self) -> bool {
        matches!(self.draft, Some(Draft::Eleven | Draft::Twelve))
    }

    /// Calls `emit` with each field for a request at the date `now`. `top` speaks for `verdicts`.
    #[inline]
    pub fn render<E>(
        self,
        verdicts: &[Verdict],
        top: Verdict,
        now: Micros,
        mut emit: impl FnMut(Field, Value) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut number = |field, value| emit(field, Value::Number(value));
        if let Some(seconds) = top.retry_after() {
            number(Field::RetryAfter, seconds)?;
        }
        if self.x {
            number(Field::XLimit, top.rule.limit)?;
            number(Field::XRemaining, top.outcome.remaining)?;
            number(Field::XReset, whole_seconds(now.saturating_add(top.reset_after())))?;
        }
        match self.draft {
            None => {}
            Some(Draft::Six) => {
                number(Field::Limit, top.rule.limit.min(MAX_INTEGER))?;
                number(Field::Remaining, top.outcome.remaining.min(MAX_INTEGER))?;
                number(Field::Reset, whole_seconds(top.reset_after()))?;
                emit(Field::Policy, Value::Text(&unnamed_policies(verdicts, top, now)))?;
            }
            Some(draft) => {
                let (left, span) = if draft == Draft::Eleven { ("r", "t") } else { ("a", "w") };
                let (mut policies, mut usage) = (String::new(), String::new());
                for (verdict, name) in verdicts.iter().zip(policy_names(verdicts)) {
                    push_item(&mut policies, &name, ("q", verdict.rule.limit));
                    push_item(&mut usage, &name, (left, verdict.outcome.remaining));
                    if verdict.rule.kind == Kind::Concurrent {
                        policies.push_str(";qu=\"concurrent-requests\"");
                        continue;
                    }
                    push_parameter(&mut policies, ("w", window(verdict.rule, now)));
                    // No span may end after `Retry-After`.
                    let seconds = whole_seconds(verdict.reset_after())
                        .min(top.retry_after().unwrap_or(u64::MAX));
                    push_parameter(&mut usage, (span, seconds.max(1)));
                }
                emit(Field::Policy, Value::Text(&policies))?;
                emit(Field::RateLimit, Value::Text(&usage))?;
            }
        }
        Ok(())
    }
}

/// The seconds in which a rule gives its whole limit back.
fn window(rule: &Rule, now: Micros) -> u64 {
    let span = match rule.kind {
        Kind::CalendarMonths => {
            window_bounds(rule, now).map_or(rule.span, |(start, end)| end - start)
        }
        Kind::TokenBucket | Kind::LeakyBucket => {
            let parts = u128::from(rule.limit) * u128::from(rule.refill.period);
            parts.div_ceil(rule.refill.tokens.into()).try_into().unwrap_or(Micros::MAX)
        }
        _ => rule.span,
    };
    whole_seconds(span).max(1)
}

/// Draft 6 tells policies apart by their quota, so each quota is listed once.
fn unnamed_policies(verdicts: &[Verdict], top: Verdict, now: Micros) -> String {
    let mut policies = String::with_capacity(32);
    let listed = || {
        verdicts
            .iter()
            .filter(|verdict| verdict.rule.kind != Kind::Concurrent || verdict.rule == top.rule)
    };
    for (nth, verdict) in listed().enumerate() {
        let limit = verdict.rule.limit;
        if listed().take(nth).all(|earlier| earlier.rule.limit != limit) {
            let rule = if limit == top.rule.limit { top.rule } else { verdict.rule };
            policies.push_str(if nth == 0 { "" } else { ", " });
            policies.push_str(itoa::Buffer::new().format(limit.min(MAX_INTEGER)));
            policies.push_str(";w=");
            policies.push_str(itoa::Buffer::new().format(window(rule, now)));
        }
    }
    policies
}

/// A name for each verdict, in printable ASCII, and differing by more than letter case.
pub fn policy_names(verdicts: &[Verdict]) -> Vec<String> {
    let mut names: Vec<String> = Vec::with_capacity(verdicts.len());
    for verdict in verdicts {
        let parts = match verdict.name {
            Some(name) if verdict.has_siblings => [name, ":", &verdict.rule.text],
            Some(name) => [name, "", ""],
            None => [&verdict.rule.text, "", ""],
        };
        let mut name = String::new();
        for byte in parts.iter().flat_map(|part| part.bytes()) {
            match byte {
                b' '..=b'~' => name.push(byte.into()),
                _ => _ = write!(name, "%{byte:02x}"),
            }
        }
        let stem = name.len();
        for twin in 2.. {
            if !names.iter().any(|taken| taken.eq_ignore_ascii_case(&name)) {
                break;
            }
            name.replace_range(stem.., &format!("-{twin}"));
        }
        names.push(name);
    }
    names
}

/// Appends to an RFC 9651 list.
fn push_item(list: &mut String, name: &str, parameter: (&str, u64)) {
    list.push_str(if list.is_empty() { "\"" } else { ", \"" });
    for c in name.chars() {
        list.extend(matches!(c, '"' | '\\').then_some('\\'));
        list.push(c);
    }
    list.push('"');
    push_parameter(list, parameter);
}

fn push_parameter(list: &mut String, (key, value): (&str, u64)) {
    list.extend([";", key, "=", itoa::Buffer::new().format(value.min(MAX_INTEGER))]);
}
