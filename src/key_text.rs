//! The text of a UUID or an IP address, as `str()` gives it but many times faster.
//!
//! Such an object is the same key as its text, and stored usage is found by that.

use std::ops::Range;

const DIGITS: &[u8; 16] = b"0123456789abcdef";

/// Room for the longest of them.
pub struct Text {
    bytes: [u8; 48],
    len: usize,
}

impl Text {
    const EMPTY: Text = Text { bytes: [0; 48], len: 0 };

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    pub fn of_uuid(value: u128) -> Text {
        let [a, b, c, d] = [96, 64, 32, 0].map(|shift| eight_digits((value >> shift) as u32));
        let mut text = Text::EMPTY;
        for part in [&a[..], b"-", &b[..4], b"-", &b[4..], b"-", &c[..4], b"-", &c[4..], &d] {
            text.push(part);
        }
        text
    }

    pub fn of_ipv4(address: u32) -> Text {
        let mut text = Text::EMPTY;
        for octet in address.to_be_bytes() {
            let digits = [b'0' + octet / 100, b'0' + octet / 10 % 10, b'0' + octet % 10, b'.'];
            text.push_last(
                u32::from_le_bytes(digits).into(),
                4,
                usize::from(octet < 100) + usize::from(octet < 10),
            );
        }
        text.len -= 1;
        text
    }

    /// `None` for an IPv4 address in IPv6 form, which Pythons write in different ways.
    pub fn of_ipv6(address: u128) -> Option<Text> {
        if address >> 32 == 0xffff {
            return None;
        }
        let groups = std::net::Ipv6Addr::from_bits(address).segments();
        let (mut text, zeros) = (Text::EMPTY, longest_zeros(groups));
        for (nth, group) in groups.into_iter().enumerate() {
            if !zeros.contains(&nth) {
                let [.., a, b, c, d] = eight_digits(group.into());
                let digits = u64::from_le_bytes([a, b, c, d, b':', 0, 0, 0]);
                text.push_last(digits, 5, (group | 1).leading_zeros() as usize / 4);
            } else if nth == zeros.start {
                text.push(if nth == 0 { b"::" } else { b":" });
            }
        }
        text.len -= usize::from(zeros.end != 8);
        Some(text)
    }

    #[inline(always)]
    fn push(&mut self, part: &[u8]) {
        self.bytes[self.len..][..part.len()].copy_from_slice(part);
        self.len += part.len();
    }

    /// Adds the first `len` bytes of `word`, less the `skipped` first of those.
    #[inline(always)]
    fn push_last(&mut self, word: u64, len: usize, skipped: usize) {
        self.push(&(word >> (8 * skipped)).to_le_bytes());
        self.len -= 8 - (len - skipped);
    }
}

#[inline(always)]
fn eight_digits(number: u32) -> [u8; 8] {
    std::array::from_fn(|nth| DIGITS[(number >> (28 - 4 * nth)) as usize & 15])
}

/// The first of the longest runs of zeros, if it has at least two.
fn longest_zeros(groups: [u16; 8]) -> Range<usize> {
    let (mut longest, mut start) = (0..0, 0);
    for (nth, group) in groups.into_iter().enumerate() {
        if group != 0 {
            start = nth + 1;
        } else if nth + 1 - start > longest.len().max(1) {
            longest = start..nth + 1;
        }
    }
    longest
}
