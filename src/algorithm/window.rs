//! Fixed windows, calendar quotas and hit counters. The state is `[start, end, tokens used]`.

use time::{Date, Month};

use super::{Meter, count, instant};
use crate::clock::Micros;
use crate::decision::{Receipt, Usage};
use crate::rule::{DAY, Kind, MAX_AMOUNT, MONTH, Rule, WEEK};

const EPOCH_JULIAN_DAY: i64 = 2_440_588;
const FIRST_MONDAY: Micros = 4 * DAY;

pub struct Window<'a> {
    state: &'a mut [u64; 3],
    now: Micros,
    start: Micros,
    end: Micros,
    used: u64,
}

/// The start and end of the window that holds `now`. Windows count from the Unix epoch.
pub fn bounds(rule: &Rule, now: Micros) -> Option<(Micros, Micros)> {
    let origin = match rule.kind {
        Kind::CalendarMonths => return month_bounds(rule.span / MONTH, now),
        Kind::Calendar if rule.span % WEEK == 0 => FIRST_MONDAY,
        _ => 0,
    };
    let start = now - (now - origin).rem_euclid(rule.span);
    Some((start, start + rule.span))
}

fn month_bounds(months: i64, now: Micros) -> Option<(Micros, Micros)> {
    let today = Date::from_julian_day((EPOCH_JULIAN_DAY + now.div_euclid(DAY)) as i32).ok()?;
    let this_month = (i64::from(today.year()) - 1970) * 12 + today.month() as i64 - 1;
    let start_of = |month: i64| {
        let year = 1970 + month.div_euclid(12) as i32;
        let name = Month::January.nth_next(month.rem_euclid(12) as u8);
        let first_day = Date::from_calendar_date(year, name, 1).ok()?;
        Some((i64::from(first_day.to_julian_day()) - EPOCH_JULIAN_DAY) * DAY)
    };
    let first = this_month - this_month.rem_euclid(months);
    Some((start_of(first)?, start_of(first + months)?))
}

impl<'a> Meter<'a> for Window<'a> {
    #[inline(always)]
    fn load(rule: &'a Rule, state: &'a mut [u64], now: Micros) -> Option<Self> {
        let state: &mut [u64; 3] = state.first_chunk_mut()?;
        let (mut start, mut end) = (instant(state[0]), instant(state[1]));
        let used = if now < end { count(state[2]) } else { 0 };
        // A damaged end would shut the key out for good. Months are a little over their mean.
        let is_too_long = end - start > 2 * rule.span && rule.kind != Kind::HitCounter;
        if !(start..end).contains(&now) || is_too_long {
            (start, end) = match rule.kind {
                // After a step back it keeps its length, which a reader's rule may not know.
                Kind::HitCounter if used > 0 => (now, now + (end - start).max(1)),
                Kind::HitCounter => (now, now + rule.span),
                _ => bounds(rule, now)?,
            };
        }
        Some(Window { state, now, start, end, used })
    }

    #[inline(always)]
    fn used(&self) -> u64 {
        self.used
    }

    #[inline(always)]
    fn time_to(&self, _level: u64) -> Micros {
        self.end - self.now
    }

    /// A hit counter's window stays open, even if all of its hits are refunded.
    #[inline(always)]
    fn keep_for(&self) -> Micros {
        self.end - self.now
    }

    /// Only a hit counter can pass its limit.
    #[inline(always)]
    fn take(&mut self, tokens: u64) {
        self.used = self.used.saturating_add(tokens).min(MAX_AMOUNT + 1);
    }

    fn usage(&self) -> Usage {
        Usage::Window { used: self.used }
    }

    fn refund(&mut self, tokens: u64, receipt: Receipt) {
        if receipt.at >= self.start {
            self.used = self.used.saturating_sub(tokens);
        }
    }

    #[inline(always)]
    fn save(self) -> bool {
        *self.state = [self.start as u64, self.end as u64, self.used];
        false
    }
}
