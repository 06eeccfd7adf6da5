//! One connection to one server.
//!
//! The `redis` crate writes and parses the protocol, but the socket is ours. That is the only way
//! to see that an idle connection has been closed before a call is risked on it, and a call that
//! may have run is never sent again.

use std::io::{self, ErrorKind, Read, Write};
use std::time::{Duration, Instant};

use redis::{Cmd, Parser, Value};

use super::errors::NOT_REDIS;
use super::settings::Address;
use crate::store::io::{Io, SharedSocket, block_on};
use crate::store::remote::Failure;
use crate::store::remote::threads::{NativeThreads, Threads};

pub trait Stream: Read + Write + Send {
    /// Whether it is open, with nothing waiting to be read.
    fn is_idle(&mut self) -> bool;

    /// The socket for an event loop to watch, and its time-out. With none, the stream always
    /// blocks.
    fn socket(&self) -> Option<(&SharedSocket, Duration)> {
        None
    }

    fn set_blocking(&mut self, _: bool) -> io::Result<()> {
        Ok(())
    }

    fn set_timeout(&mut self, _: Duration) -> io::Result<()> {
        Ok(())
    }
}

/// Makes connections that are logged in, and whose reads and writes time out. It is called in the
/// background, so each step of connecting has the longer time-out of a handshake.
pub trait Connector: Send + Sync {
    fn connect(&self, address: &Address, to_sentinel: bool) -> Result<Link, Failure>;
    fn timeout(&self) -> Duration;

    /// Whether its streams call into Python.
    fn needs_python(&self) -> bool {
        false
    }

    fn threads(&self) -> &'static dyn Threads {
        &NativeThreads
    }
}

pub struct Link {
    pub stream: Box<dyn Stream>,
    parser: Parser,
    /// Whether commands have gone out since the last read, so that no reply is there yet.
    has_just_sent: bool,
}

impl Link {
    pub fn new(stream: impl Stream + 'static) -> Link {
        Link { stream: Box::new(stream), parser: Parser::new(), has_just_sent: false }
    }

    pub async fn send(&mut self, mut commands: &[u8], io: &Io) -> Result<(), Failure> {
        self.has_just_sent = true;
        loop {
            self.stream.set_blocking(io.may_block())?;
            let sent = match commands {
                [] => self.stream.flush().map(|()| 0),
                _ => self.stream.write(commands),
            };
            match sent {
                Ok(0) if commands.is_empty() => return Ok(()),
                Ok(0) => return Err(io::Error::from(ErrorKind::WriteZero).into()),
                Ok(sent) => commands = &commands[sent..],
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                // Only a huge batch or a stalled server fills the socket's buffer.
                Err(error) if error.kind() == ErrorKind::WouldBlock && !io.may_block() => {
                    io.on_a_thread().await
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// The next reply, which may be an error of the server's.
    pub async fn receive(&mut self, io: &Io) -> Result<Value, Failure> {
        loop {
            match self.receive_any(io).await? {
                Value::Push { .. } => {}
                value => return Ok(value),
            }
        }
    }

    async fn receive_any(&mut self, io: &Io) -> Result<Value, Failure> {
        let (since, mut must_wait) = (Instant::now(), std::mem::take(&mut self.has_just_sent));
        loop {
            let socket = self.stream.socket().filter(|_| !io.may_block());
            let timeout = socket.map(|(_, timeout)| timeout);
            if let Some((socket, timeout)) = socket.filter(|_| must_wait) {
                io.readable(socket.clone(), timeout.saturating_sub(since.elapsed())).await;
            }
            self.stream.set_blocking(io.may_block())?;
            let is_in_time = || timeout.is_some_and(|timeout| since.elapsed() < timeout);
            let mut reader = Reader { stream: &mut *self.stream, error: None };
            // The parser keeps what it has of a reply, and goes on from there the next time.
            must_wait = match (self.parser.parse_value(&mut reader), reader.error) {
                (Ok(value), _) => return Ok(value),
                (Err(error), _) if error.is_timeout() && is_in_time() => true,
                (Err(_), Some(cause)) => return Err(cause.into()),
                (Err(error), _) if error.is_io_error() => {
                    return Err(Failure::Outage("it closed the connection".into()));
                }
                (Err(_), _) => return Err(Failure::Misconfigured(NOT_REDIS.into())),
            }
        }
    }

    pub fn send_blocking(&mut self, commands: &[Cmd]) -> Result<(), Failure> {
        let packed: Vec<u8> = commands.iter().flat_map(Cmd::get_packed_command).collect();
        block_on(self.send(&packed, &Io::blocking()))
    }

    /// Blocks until the next reply or message has come. An error of the server's is a failure.
    pub fn reply(&mut self) -> Result<Value, Failure> {
        match block_on(self.receive_any(&Io::blocking()))? {
            Value::ServerError(error) => Err((&error).into()),
            value => Ok(value),
        }
    }

    /// Whether the server lets us in as we are.
    pub fn ping(&mut self) -> Result<bool, Failure> {
        let sent = self.send_blocking(&[redis::cmd("PING")]);
        match (sent, block_on(self.receive(&Io::blocking()))) {
            // A server that has hung up may have said why.
            (_, Err(failure @ Failure::Misconfigured(_))) | (Err(failure), _) => Err(failure),
            (Ok(()), reply) => Ok(!matches!(reply?, Value::ServerError(_))),
        }
    }

    pub fn call(&mut self, command: &Cmd) -> Result<Value, Failure> {
        self.send_blocking(std::slice::from_ref(command))?;
        self.reply()
    }
}

/// Keeps the stream's error, which the parser would hand on only as text.
struct Reader<'a> {
    stream: &'a mut dyn Stream,
    error: Option<io::Error>,
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.read(buffer).map_err(|error| self.error.insert(error).kind().into())
    }
}
