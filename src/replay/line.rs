//! One line of the common or combined log format: `[vhost] host ident user [time] "request" ...`.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use smallvec::SmallVec;
use time::{Date, Month, UtcOffset};

use crate::clock::{Micros, SECOND};
use crate::http::address;

const MONTHS: [&[u8; 3]; 12] = [
    b"Jan", b"Feb", b"Mar", b"Apr", b"May", b"Jun", b"Jul", b"Aug", b"Sep", b"Oct", b"Nov", b"Dec",
];

type Stamp = [u8; "[10/Oct/2000:13:55:36 -0700]".len()];

#[derive(PartialEq, Eq, Hash)]
pub enum Client {
    /// The first of a group, as a gate counts them.
    Address(IpAddr),
    /// A host name, or "-" for all that have no address.
    Named(Box<str>),
}

#[derive(Default)]
pub struct Parser {
    /// Neighbouring lines mostly have the same time.
    last: Option<(Stamp, Micros)>,
}

impl Parser {
    pub fn request(&mut self, line: &[u8]) -> Option<(Micros, Client)> {
        let (at, time) = memchr::memchr_iter(b'[', line)
            .find_map(|at| Some((at, self.time(line[at..].first_chunk()?)?)))?;
        let fields = line[..at].split(u8::is_ascii_whitespace).filter(|field| !field.is_empty());
        let fields: SmallVec<&[u8], 8> = fields.collect();
        // Anything may stand before the host, and a user's name may have spaces. The ident is
        // nearly always "-".
        let latest = fields.len().checked_sub(3)?;
        let host = (0..latest).find(|nth| fields[nth + 1] == b"-").unwrap_or(latest);
        Some((time, Client::parse(str::from_utf8(fields[host]).ok()?)?))
    }

    fn time(&mut self, stamp: &Stamp) -> Option<Micros> {
        if self.last.is_none_or(|(last, _)| last != *stamp) {
            self.last = Some((*stamp, time_of(stamp)?));
        }
        self.last.map(|(_, time)| time)
    }
}

fn time_of(stamp: &Stamp) -> Option<Micros> {
    let two_digits = |at: usize| {
        let digit = |at: usize| stamp[at].is_ascii_digit().then(|| stamp[at] - b'0');
        Some(digit(at)? * 10 + digit(at + 1)?)
    };
    let sign = match [3, 7, 12, 15, 18, 21, 22, 27].map(|at| stamp[at]).as_slice() {
        b"//::: +]" => 1,
        b"//::: -]" => -1,
        _ => return None,
    };
    let month = MONTHS.iter().position(|name| name.eq_ignore_ascii_case(&stamp[4..7]))?;
    let year = i32::from(two_digits(8)?) * 100 + i32::from(two_digits(10)?);
    let date = Date::from_calendar_date(year, Month::January.nth_next(month as u8), two_digits(1)?);
    let time = date.ok()?.with_hms(two_digits(13)?, two_digits(16)?, two_digits(19)?).ok()?;
    let zone = UtcOffset::from_hms(sign * two_digits(23)? as i8, sign * two_digits(25)? as i8, 0);
    let seconds = time.assume_offset(zone.ok()?).unix_timestamp();
    u32::try_from(seconds).ok().map(|seconds| Micros::from(seconds) * SECOND)
}

impl Client {
    fn parse(host: &str) -> Option<Client> {
        let host = host.trim_start_matches('\u{feff}');
        if let Some(ip) = address::parse(host) {
            return Some(Client::Address(address::group(ip)));
        }
        let name = if host == "unix:" { "-" } else { host };
        let is_name = name.bytes().all(|c| c.is_ascii_alphanumeric() || b"-._".contains(&c));
        // The rest of an address whose start was cut off is no name.
        let is_cut = name.bytes().all(|c| c.is_ascii_digit() || c == b'.');
        (is_name && !is_cut).then(|| Client::Named(name.to_ascii_lowercase().into()))
    }
}

impl fmt::Display for Client {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match (self, address::group(Ipv6Addr::from_bits(u128::MAX).into())) {
            (Client::Address(IpAddr::V6(ip)), IpAddr::V6(mask)) => {
                write!(out, "{ip}/{}", mask.to_bits().count_ones())
            }
            (Client::Address(ip), _) => ip.fmt(out),
            (Client::Named(name), _) => name.fmt(out),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_with_any_byte_changed_or_cut_off_never_panics() {
        let line = b"site:80 2001:db8::1 - a b [10/Oct/2000:13:55:36 -0700] \"GET /\" 200 1";
        let mut parser = Parser::default();
        let (time, client) = parser.request(line).unwrap();
        assert_eq!((time / SECOND, client.to_string()), (971_211_336, "2001:db8::/56".into()));
        for at in 0..line.len() {
            parser.request(&line[..at]);
            parser.request(&line[at..]);
            for byte in 0..=u8::MAX {
                let mut changed = *line;
                changed[at] = byte;
                parser.request(&changed);
            }
        }
    }
}
