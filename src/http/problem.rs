//! The RFC 9457 body of a refusal.

use super::fields::{Styles, policy_names};
use super::{Verdict, whole_seconds};

const TYPE: &str = "https://iana.org/assignments/http-problem-types#quota-exceeded";

/// One sentence for a person, about the verdict that refused.
pub fn detail(top: Verdict) -> String {
    let rule = &top.rule.text;
    match top.retry_after() {
        Some(1) => format!("Rate limit exceeded: {rule}. Try again in 1 second."),
        Some(seconds) => format!("Rate limit exceeded: {rule}. Try again in {seconds} seconds."),
        None => format!("Rate limit exceeded: {rule}. This request can never fit."),
    }
}

pub fn body(styles: Styles, verdicts: &[Verdict], top: Verdict) -> String {
    let names = match styles.names_rules() {
        true => policy_names(verdicts),
        false => verdicts
            .iter()
            .map(|verdict| verdict.name.unwrap_or(&verdict.rule.text).to_owned())
            .collect(),
    };
    let refused = verdicts.iter().zip(names).filter(|(verdict, _)| !verdict.outcome.fits);
    let mut violated: Vec<String> = refused.map(|(_, name)| name).collect();
    violated.dedup();
    serde_json::json!({
        "type": TYPE,
        "title": "Too Many Requests",
        "status": 429,
        "detail": detail(top),
        "violated-policies": violated,
        "limit": top.rule.limit,
        "remaining": top.outcome.remaining,
        "reset_after_seconds": whole_seconds(top.reset_after()),
    })
    .to_string()
}
