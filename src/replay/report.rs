//! The findings of a replay. `docs/replay.md` describes each field.

use std::cmp::Reverse;

use serde_json::{Value, json};

use super::log::Unread;
use super::traffic::{Traffic, Trial};
use crate::clock::SECOND;
use crate::rate;

const BUSIEST: usize = 5;
/// A peak this many times the one below it sets its client, and all above, apart from the crowd.
const GULF: u64 = 5;

pub fn of(traffic: &Traffic, unread: impl Iterator<Item = Unread>) -> Value {
    let Traffic { activity, clients, span, .. } = traffic;
    let requests: u64 = activity.iter().map(|client| client.requests).sum();
    let mut ranking: Vec<usize> = (0..clients.len()).collect();
    ranking.sort_by_key(|&nth| (activity[nth].peak, activity[nth].requests, Reverse(nth)));
    let peaks: Vec<u64> = ranking.iter().map(|&nth| activity[nth].peak).collect();
    let unread: Vec<_> = unread.collect();

    let trial = |trial: &Trial| {
        let refused_clients = trial.was_refused.iter().filter(|refused| **refused).count();
        json!({
            "rate": rate::text(&trial.rules),
            "refused_requests": trial.refusals,
            "refused_requests_share": trial.refusals as f64 / requests as f64,
            "refused_clients": refused_clients,
            "refused_clients_share": refused_clients as f64 / clients.len() as f64,
        })
    };
    let busy = |&nth: &usize| {
        let (client, activity) = (clients[nth].to_string(), activity[nth]);
        json!({"client": client, "peak": activity.peak, "requests": activity.requests})
    };
    let suggestion = suggested_limit(&peaks).map(|limit| {
        let refused_clients = peaks.iter().filter(|peak| **peak > limit).count();
        json!({"rate": format!("{limit}/{span}"), "refused_clients": refused_clients})
    });
    let unread_in = |Unread { file, lines, first_line, first_text }: &Unread| json!({"file": file, "lines": lines, "first_line": first_line, "first_text": first_text});
    json!({
        "requests": requests,
        "clients": clients.len(),
        "start": traffic.first / SECOND,
        "end": traffic.last / SECOND,
        "rates": traffic.trials.iter().map(trial).collect::<Value>(),
        "peak_span": span,
        "peaks": chart(&peaks),
        "busiest": ranking.iter().rev().take(BUSIEST).map(busy).collect::<Value>(),
        "suggestion": suggestion,
        "unread_lines": unread.iter().map(|unread| unread.lines).sum::<u64>(),
        "unread": unread.iter().map(unread_in).collect::<Value>(),
        "out_of_order_lines": traffic.out_of_order,
    })
}

/// 1, 2, 3, 5, 10, 20 and so on, past any count.
fn round_numbers() -> impl Iterator<Item = u64> {
    (0..17).flat_map(|power| [1, 2, 3, 5].map(|digit| digit * 10u64.pow(power)))
}

/// How many of the sorted `peaks` lie in each band, from the lowest that has any to the highest.
fn chart(mut peaks: &[u64]) -> Vec<Value> {
    let (mut bands, mut from) = (Vec::new(), 1);
    for to in round_numbers() {
        let clients = peaks.partition_point(|peak| *peak <= to);
        if clients > 0 || !(bands.is_empty() || peaks.is_empty()) {
            bands.push(json!({"from": from, "to": to, "clients": clients}));
        }
        (peaks, from) = (&peaks[clients..], to + 1);
    }
    bands
}

/// Half as much again as 99% of clients need, not counting any of the top tenth beyond a gulf.
fn suggested_limit(peaks: &[u64]) -> Option<u64> {
    let top_tenth = peaks.len().checked_sub(1)? * 9 / 10;
    let percentile = (peaks.len() * 99).div_ceil(100) - 1;
    let gulf = (top_tenth..percentile).find(|&nth| peaks[nth + 1] >= GULF * peaks[nth]);
    let needed = peaks[gulf.unwrap_or(percentile)];
    round_numbers().find(|limit| 2 * limit >= 3 * needed)
}
