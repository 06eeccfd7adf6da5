//! Running access logs through candidate rates, on the logs' own clock.

mod line;
mod log;
mod report;
mod traffic;

use std::cmp::Reverse;
use std::collections::BinaryHeap;

pub use log::Log;
pub use traffic::Traffic;

/// A server writes a line when its response ends, which can be long after the time in it. Up to
/// this many requests are held back, so that such lines find their place.
const HELD_BACK: usize = 1 << 17;

/// Merges the logs by time, whether they follow one another or overlap, and gives the report.
pub fn run<B: AsRef<[u8]>, E>(
    mut logs: Vec<Log<impl Iterator<Item = Result<B, E>>>>,
    mut traffic: Traffic,
) -> Result<serde_json::Value, E> {
    let mut turns: BinaryHeap<_> = (0..logs.len()).map(|nth| Reverse((i64::MIN, nth))).collect();
    let mut held = Vec::new();
    while let Some(Reverse((_, nth))) = turns.pop() {
        let log = &mut logs[nth];
        held.extend(log.requests.drain(..).map(|(time, client)| (time, traffic.number(client))));
        if let Some(earliest) = log.read_on()? {
            turns.push(Reverse((earliest, nth)));
        }
        let kept = if turns.is_empty() { 0 } else { HELD_BACK };
        if held.len() >= 2 * kept {
            held.sort_by_key(|(time, _)| *time);
            held.drain(..held.len() - kept).for_each(|(time, client)| traffic.admit(time, client));
        }
    }
    Ok(report::of(&traffic, logs.into_iter().filter_map(|log| log.unread)))
}
