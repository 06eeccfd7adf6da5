//! One connection to one server.
//!
//! The `redis` crate writes and parses the protocol, but the socket is ours. That is the only way
//! to see that an idle connection has been closed before a call is risked on it, and a call that
//! may have run is never sent again.

use std::io::{self, ErrorKind, Read, Write};
use std::mem::MaybeUninit;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use redis::{Cmd, Parser, Value, cmd};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, StreamOwned};
use socket2::{Domain, SockAddr, Socket, Type};

use super::settings::{Address, Login};
use super::tls::{self, TlsOptions};
use crate::store::descriptor::Checked;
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
}

/// Makes connections that are logged in, and whose reads and writes time out.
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
        let (since, mut must_wait) = (Instant::now(), std::mem::take(&mut self.has_just_sent));
        loop {
            let socket = self.stream.socket().filter(|_| !io.may_block());
            let timeout = socket.map(|(_, timeout)| timeout);
            if let Some((socket, timeout)) = socket.filter(|_| must_wait) {
                io.readable(socket.clone(), timeout.saturating_sub(since.elapsed())).await;
            }
            self.stream.set_blocking(io.may_block())?;
            let is_in_time = || timeout.is_some_and(|timeout| since.elapsed() < timeout);
            // The parser keeps what it has of a reply, and goes on from there the next time.
            must_wait = match self.parser.parse_value(&mut self.stream) {
                Ok(Value::Push { .. }) => false,
                Ok(value) => return Ok(value),
                Err(error) if error.is_timeout() && is_in_time() => true,
                Err(error) if error.is_timeout() => {
                    return Err(io::Error::from(ErrorKind::TimedOut).into());
                }
                Err(error) if error.is_io_error() => return Err(io_failure(error.to_string())),
                Err(_) => {
                    return Err(Failure::Misconfigured("what answers there is not Redis".into()));
                }
            }
        }
    }

    /// Blocks until the reply has come.
    fn round_trip(&mut self, command: &Cmd) -> Result<Value, Failure> {
        let io = &Io::blocking();
        block_on(self.send(&command.get_packed_command(), io))?;
        block_on(self.receive(io))
    }

    fn wants_password(&mut self) -> Result<bool, Failure> {
        Ok(matches!(self.round_trip(&cmd("PING"))?, Value::ServerError(_)))
    }

    pub fn call(&mut self, command: &Cmd) -> Result<Value, Failure> {
        match self.round_trip(command)? {
            Value::ServerError(error) => Err(server_failure(&error)),
            value => Ok(value),
        }
    }
}

/// Tells an error that will pass from one that somebody has to put right.
pub fn server_failure(error: &redis::ServerError) -> Failure {
    let details = error.details().unwrap_or_default();
    let passing = [
        "OOM",
        "LOADING",
        "BUSY",
        "READONLY",
        "MASTERDOWN",
        "CLUSTERDOWN",
        "TRYAGAIN",
        "MISCONF",
        "NOREPLICAS",
    ];
    // Older servers wrap a script's error in one of their own.
    let is_passing =
        passing.iter().any(|code| error.code() == *code || details.contains(&format!("-{code} ")));
    match error.code() {
        code if is_passing || details.starts_with("max number of clients") => {
            Failure::Outage(format!("{code} {details}"))
        }
        "MOVED" => Failure::Misconfigured("it is part of a cluster; use redis+cluster://".into()),
        "NOAUTH" => Failure::Misconfigured("it needs a password (NOAUTH)".into()),
        "WRONGPASS" => {
            Failure::Misconfigured("authentication failed: wrong user name or password".into())
        }
        // The rest of this one quotes the command, which may have been AUTH.
        _ if details.starts_with("unknown command") => {
            Failure::Misconfigured("it does not know a command that is needed".into())
        }
        code => Failure::Misconfigured(format!("{code} {details}")),
    }
}

fn io_failure(why: String) -> Failure {
    // The parser hands on a TLS error only as text.
    if why.to_ascii_lowercase().contains("certificate") {
        Failure::Misconfigured(why)
    } else {
        Failure::Outage(why)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Failure {
        match error.kind() {
            ErrorKind::WouldBlock | ErrorKind::TimedOut => {
                Failure::Outage("it did not answer in time".into())
            }
            ErrorKind::InvalidData => Failure::Misconfigured(format!("TLS failed: {error}")),
            _ => io_failure(error.to_string()),
        }
    }
}

pub struct Sockets {
    login: Login,
    tls: Option<Arc<ClientConfig>>,
    timeout: Duration,
}

impl Sockets {
    pub fn new(
        login: Login,
        tls: Option<TlsOptions>,
        timeout: Duration,
    ) -> Result<Sockets, String> {
        let tls =
            tls.map(tls::config).transpose().map_err(|why| format!("cannot set up TLS: {why}"))?;
        Ok(Sockets { login, tls, timeout })
    }

    fn open(&self, address: &Address) -> io::Result<Timed> {
        let targets: Vec<SockAddr> = match address {
            Address::Unix(path) => vec![SockAddr::unix(path)?],
            Address::Tcp(host, port) => {
                resolve(host, *port, self.timeout)?.into_iter().map(Into::into).collect()
            }
        };
        let mut last_error = io::Error::other("the host has no address");
        for target in &targets {
            let connected = Socket::new(target.domain(), Type::STREAM, None).and_then(|socket| {
                socket.connect_timeout(target, self.timeout / targets.len() as u32)?;
                socket.set_read_timeout(Some(self.timeout))?;
                socket.set_write_timeout(Some(self.timeout))?;
                if target.domain() != Domain::UNIX {
                    socket.set_tcp_nodelay(true)?;
                    socket.set_tcp_keepalive(
                        &socket2::TcpKeepalive::new().with_time(Duration::from_secs(60)),
                    )?;
                }
                Ok(socket)
            });
            match connected {
                Ok(socket) => {
                    return Ok(Timed {
                        socket: Checked::new(socket).into(),
                        timeout: self.timeout,
                        is_blocking: true,
                    });
                }
                Err(error) => last_error = error,
            }
        }
        Err(last_error)
    }
}

impl Connector for Sockets {
    fn timeout(&self) -> Duration {
        self.timeout
    }

    fn connect(&self, address: &Address, to_sentinel: bool) -> Result<Link, Failure> {
        let socket = self.open(address)?;
        let mut link = match (&self.tls, address) {
            (Some(config), Address::Tcp(host, _)) => {
                let invalid = |why: &dyn ToString| Failure::Misconfigured(why.to_string());
                let name = ServerName::try_from(host.clone()).map_err(|why| invalid(&why))?;
                let session =
                    ClientConnection::new(config.clone(), name).map_err(|why| invalid(&why))?;
                Link::new(StreamOwned::new(session, socket))
            }
            _ => Link::new(socket),
        };
        let login = &self.login;
        let (mut username, mut password) = (&login.username, &login.password);
        if to_sentinel && login.sentinel_password.is_some() {
            (username, password) = (&login.sentinel_username, &login.sentinel_password);
        } else if to_sentinel && (password.is_none() || !link.wants_password()?) {
            return Ok(link);
        }
        if username.is_some() || password.is_some() {
            link.call(cmd("AUTH").arg(username).arg(password.as_deref().unwrap_or("")))?;
        }
        if login.db != 0 && !to_sentinel {
            link.call(cmd("SELECT").arg(login.db))?;
        }
        Ok(link)
    }
}

/// The system's resolver has no time-out, so it gets a thread that can be left behind.
fn resolve(host: &str, port: u16, timeout: Duration) -> io::Result<Vec<SocketAddr>> {
    if let Ok(ip) = host.parse() {
        return Ok(vec![SocketAddr::new(ip, port)]);
    }
    let (host, (sender, receiver)) = (host.to_owned(), mpsc::channel());
    std::thread::Builder::new().spawn(move || sender.send((host, port).to_socket_addrs()))?;
    Ok(receiver.recv_timeout(timeout).map_err(|_| ErrorKind::TimedOut)??.collect())
}

/// A socket whose reads outlast signals, but not the time-out.
struct Timed {
    socket: SharedSocket,
    is_blocking: bool,
    timeout: Duration,
}

impl Read for Timed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut interrupted_at = None;
        loop {
            match (&**self.socket).read(buffer) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {
                    if interrupted_at.get_or_insert_with(Instant::now).elapsed() > self.timeout {
                        return Err(ErrorKind::TimedOut.into());
                    }
                }
                result => return result,
            }
        }
    }
}

impl Write for Timed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&**self.socket).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Stream for Timed {
    fn is_idle(&mut self) -> bool {
        self.socket.is_ours()
            && (self.set_blocking(false))
                .and_then(|()| self.socket.peek(&mut [MaybeUninit::uninit()]))
                .is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }

    fn socket(&self) -> Option<(&SharedSocket, Duration)> {
        Some((&self.socket, self.timeout))
    }

    fn set_blocking(&mut self, blocking: bool) -> io::Result<()> {
        if blocking != self.is_blocking {
            self.socket.set_nonblocking(!blocking)?;
            self.is_blocking = blocking;
        }
        Ok(())
    }
}

impl Stream for StreamOwned<ClientConnection, Timed> {
    fn is_idle(&mut self) -> bool {
        self.sock.is_idle()
    }

    fn socket(&self) -> Option<(&SharedSocket, Duration)> {
        self.sock.socket()
    }

    fn set_blocking(&mut self, blocking: bool) -> io::Result<()> {
        self.sock.set_blocking(blocking)
    }
}
