//! Connections on sockets of our own, made from what a URL says.

use std::io::{self, ErrorKind, Read, Write};
use std::mem::MaybeUninit;
use std::net::ToSocketAddrs;
use std::sync::Arc;
use std::time::{Duration, Instant};

use redis::cmd;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, StreamOwned};
use socket2::{Domain, SockAddr, Socket, Type};

use super::link::{Connector, Link, Stream};
use super::settings::{Address, Login, Settings};
use super::tls;
use crate::store::descriptor::Checked;
use crate::store::io::SharedSocket;
use crate::store::remote::Failure;
use crate::store::remote::threads::HANDSHAKE_TIMEOUT;

const KEEPALIVE: Duration = Duration::from_secs(60);

pub struct Sockets {
    login: Login,
    tls: Option<Arc<ClientConfig>>,
    timeout: Duration,
}

impl Sockets {
    pub fn new(settings: &Settings) -> Result<Sockets, String> {
        let config = |options| tls::config(options, &settings.servers.seeds);
        let tls = settings.tls.as_ref().map(config).transpose();
        let tls = tls.map_err(|why| format!("cannot set up TLS: {why}"))?;
        Ok(Sockets { login: settings.login.clone(), tls, timeout: settings.timeout })
    }

    /// Tries each of the host's addresses.
    fn open(&self, address: &Address) -> io::Result<Timed> {
        let targets: Vec<SockAddr> = match address {
            Address::Unix(path) => vec![SockAddr::unix(path)?],
            Address::Tcp(host, port) => {
                (&**host, *port).to_socket_addrs()?.map(Into::into).collect()
            }
        };
        let timeout = self.timeout.max(HANDSHAKE_TIMEOUT);
        let connect = |nth: usize, target: &SockAddr| {
            let socket = Socket::new(target.domain(), Type::STREAM, None)?;
            // An address that never answers must not hold up the next for long.
            let is_last = nth + 1 == targets.len();
            socket.connect_timeout(target, if is_last { timeout } else { self.timeout / 2 })?;
            if target.domain() != Domain::UNIX {
                socket.set_tcp_nodelay(true)?;
                socket.set_tcp_keepalive(&socket2::TcpKeepalive::new().with_time(KEEPALIVE))?;
            }
            let mut timed =
                Timed { socket: Checked::new(socket).into(), timeout, is_blocking: true };
            timed.set_timeout(timeout).map(|()| timed)
        };
        let none = Err(io::Error::other("the host has no address"));
        targets
            .iter()
            .enumerate()
            .fold(none, |last, (nth, target)| last.or_else(|_| connect(nth, target)))
    }

    fn log_in(&self, link: &mut Link, to_sentinel: bool) -> Result<(), Failure> {
        let login = &self.login;
        let (mut username, mut password) = (&login.username, &login.password);
        if to_sentinel && login.sentinel_password.is_some() {
            (username, password) = (&login.sentinel_username, &login.sentinel_password);
        } else if to_sentinel && (password.is_none() || link.ping()?) {
            return Ok(());
        }
        let mut commands = Vec::new();
        if username.is_some() || password.is_some() {
            commands.push(cmd("AUTH").arg(username).arg(password.as_deref().unwrap_or("")).clone());
        }
        if login.db != 0 && !to_sentinel {
            commands.push(cmd("SELECT").arg(login.db).clone());
        }
        if commands.is_empty() && self.tls.is_some() {
            // A server says that it will not take our certificate only after the handshake.
            return link.ping().map(drop);
        }
        link.send_blocking(&commands)?;
        commands.iter().try_for_each(|_| link.reply().map(drop))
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
        self.log_in(&mut link, to_sentinel)?;
        link.stream.set_timeout(self.timeout)?;
        Ok(link)
    }
}

/// A socket whose reads outlast signals, but not the time-out.
struct Timed {
    socket: SharedSocket,
    is_blocking: bool,
    timeout: Duration,
}

impl Timed {
    /// Never waits. The flag saves switching the socket's mode, which takes four system calls.
    #[cfg(unix)]
    fn peek(&mut self) -> io::Result<usize> {
        self.socket
            .recv_with_flags(&mut [MaybeUninit::uninit()], libc::MSG_PEEK | libc::MSG_DONTWAIT)
    }

    #[cfg(not(unix))]
    fn peek(&mut self) -> io::Result<usize> {
        self.set_blocking(false)?;
        self.socket.peek(&mut [MaybeUninit::uninit()])
    }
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
            && self.peek().is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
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

    fn set_timeout(&mut self, timeout: Duration) -> io::Result<()> {
        self.timeout = timeout;
        self.socket.set_read_timeout(Some(timeout))?;
        self.socket.set_write_timeout(Some(timeout))
    }
}

impl Stream for StreamOwned<ClientConnection, Timed> {
    fn is_idle(&mut self) -> bool {
        // A server may send session tickets at any time, and they are no reply.
        self.sock.is_idle()
            || (self.sock.socket.is_ours()
                && self.set_blocking(false).is_ok()
                && self.read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock))
    }

    fn socket(&self) -> Option<(&SharedSocket, Duration)> {
        self.sock.socket()
    }

    fn set_blocking(&mut self, blocking: bool) -> io::Result<()> {
        self.sock.set_blocking(blocking)
    }

    fn set_timeout(&mut self, timeout: Duration) -> io::Result<()> {
        self.sock.set_timeout(timeout)
    }
}
