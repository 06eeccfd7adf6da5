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
    let policies = styles.names_rules().then(|| policy_names(verdicts));
    let refused = verdicts.iter().enumerate().filter(|(_, verdict)| !verdict.outcome.fits);
    let mut violated: Vec<&str> = refused
        .map(|(nth, verdict)| match &policies {
            Some(names) => &names[nth],
            None => verdict.name.unwrap_or(&verdict.rule.text),
        })
        .collect();
    violated.dedup();
    // Building a whole JSON value would cost more than the rest of a refusal.
    let (limit, remaining, reset) =
        (top.rule.limit, top.outcome.remaining, whole_seconds(top.reset_after()));
    let detail = serde_json::to_string(&detail(top)).unwrap_or_default();
    let violated = serde_json::to_string(&violated).unwrap_or_default();
    format!(
        "{{\"type\":\"{TYPE}\",\"title\":\"Too Many Requests\",\"status\":429,\"detail\":{detail},\
         \"violated-policies\":{violated},\"limit\":{limit},\"remaining\":{remaining},\
         \"reset_after_seconds\":{reset}}}"
    )
}
