//! Lets one copy of the remote stores' code serve threads, event loops and greenlets.
//!
//! That code is written as `async fn`, but there is no runtime. A caller that may block runs it to
//! the end with [`block_on`]. Any other caller is told what it waits for, and resumes it later.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use socket2::Socket;

use super::descriptor::Checked;
use crate::clock::Micros;

pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// It stays open while an event loop watches it, even if its connection has been given up.
pub type SharedSocket = Arc<Checked<Socket>>;

/// What suspended code waits for.
#[derive(Default)]
pub enum Need {
    /// This socket has something to read, or the time has passed.
    Readable(SharedSocket, Duration),
    /// A thread on which it may block, to connect or to call a driver.
    #[default]
    Thread,
}

pub struct Io {
    may_block: AtomicBool,
    /// Only one thread has an `Io` at a time, so this lock is never contended.
    need: Mutex<Need>,
    /// How long the calls have queued, if that counts towards the store's time-out.
    pub queued_for: Option<Micros>,
}

impl Io {
    pub fn blocking() -> Io {
        Io { may_block: true.into(), need: Mutex::default(), queued_for: None }
    }

    pub fn non_blocking(queued_for: Option<Micros>) -> Io {
        Io { may_block: false.into(), need: Mutex::default(), queued_for }
    }

    pub fn may_block(&self) -> bool {
        self.may_block.load(Relaxed)
    }

    /// Returns once the code is on a thread that may block.
    pub async fn on_a_thread(&self) {
        while !self.may_block() {
            self.suspend(Need::Thread).await;
        }
    }

    /// It may return early, so the caller has to try the socket and look at the time.
    pub async fn readable(&self, socket: SharedSocket, timeout: Duration) {
        self.suspend(Need::Readable(socket, timeout)).await
    }

    async fn suspend(&self, need: Need) {
        *self.need.lock() = need;
        let mut is_resumed = false;
        poll_fn(|_| match std::mem::replace(&mut is_resumed, true) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        })
        .await
    }

    /// Runs `work`, which uses this `Io`, as far as it goes. Once it may block, it always may.
    pub fn resume<T>(&self, work: &mut BoxFuture<T>, may_block: bool) -> Result<T, Need> {
        self.may_block.fetch_or(may_block, Relaxed);
        match work.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(done) => Ok(done),
            Poll::Pending => Err(std::mem::take(&mut self.need.lock())),
        }
    }
}

/// Runs work that was given [`Io::blocking`].
pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    match pin!(work).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(done) => done,
        Poll::Pending => unreachable!("code that may block never suspends"),
    }
}
