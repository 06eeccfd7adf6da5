//! One log, read from blocks of bytes that may end anywhere.

use super::line::{Client, Parser};
use crate::clock::Micros;

/// The client and the time come first, so the rest of a longer line need not be kept.
const KEPT_OF_A_LINE: usize = 16 << 10;
const SHOWN_OF_A_LINE: usize = 100;

/// The lines of one log that are neither blank nor requests.
pub struct Unread {
    pub file: String,
    pub lines: u64,
    pub first_line: u64,
    pub first_text: String,
}

pub struct Log<Blocks> {
    name: String,
    blocks: std::iter::Fuse<Blocks>,
    parser: Parser,
    line_number: u64,
    /// The start of a line that the last block did not finish.
    unfinished: Vec<u8>,
    /// Read, and waiting for their turn.
    pub(super) requests: Vec<(Micros, Client)>,
    pub(super) unread: Option<Unread>,
}

impl<B: AsRef<[u8]>, E, Blocks: Iterator<Item = Result<B, E>>> Log<Blocks> {
    pub fn new(name: String, blocks: Blocks) -> Self {
        Log {
            name,
            blocks: blocks.fuse(),
            parser: Parser::default(),
            line_number: 1,
            unfinished: Vec::new(),
            requests: Vec::new(),
            unread: None,
        }
    }

    /// Reads until there are some `requests`, and gives the earliest time. `None` is the end.
    pub(super) fn read_on(&mut self) -> Result<Option<Micros>, E> {
        while self.requests.is_empty() {
            let Some(block) = self.blocks.next() else {
                self.split(b"\n");
                break;
            };
            self.split(block?.as_ref());
        }
        Ok(self.requests.iter().map(|(time, _)| *time).min())
    }

    fn split(&mut self, block: &[u8]) {
        let mut start = 0;
        for end in memchr::memchr2_iter(b'\n', b'\r', block) {
            if self.unfinished.is_empty() {
                self.take(&block[start..end.min(start + KEPT_OF_A_LINE)]);
            } else {
                self.keep(&block[start..end]);
                let line = std::mem::take(&mut self.unfinished);
                self.take(&line);
            }
            self.line_number += u64::from(block[end] == b'\n');
            start = end + 1;
        }
        self.keep(&block[start..]);
    }

    fn keep(&mut self, part: &[u8]) {
        self.unfinished.extend(part.iter().take(KEPT_OF_A_LINE - self.unfinished.len()));
    }

    fn take(&mut self, line: &[u8]) {
        match self.parser.request(line) {
            Some(request) => self.requests.push(request),
            None if line.trim_ascii().is_empty() => {}
            None => {
                let first = || Unread {
                    file: self.name.clone(),
                    lines: 0,
                    first_line: self.line_number,
                    first_text: String::from_utf8_lossy(&line[..line.len().min(SHOWN_OF_A_LINE)])
                        .into(),
                };
                self.unread.get_or_insert_with(first).lines += 1;
            }
        }
    }
}
