//! Files and sockets that the app may close without telling us.
//!
//! A program that turns itself into a daemon closes every descriptor, and its next file then gets
//! one of our numbers. So a descriptor is checked before each use, and before it is closed.

use std::io::{self, PipeReader};
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Weak};

use super::lock::Striped;
pub use os::Descriptor;

pub struct Checked<T: Descriptor> {
    /// `None` only while it is being dropped.
    inner: Option<T>,
    identity: Option<(u64, u64)>,
    /// Once set it stays set, even if the same file is opened again under the same number.
    was_closed: AtomicBool,
}

impl<T: Descriptor> Checked<T> {
    pub fn new(inner: T) -> Self {
        Checked { identity: inner.identity(), inner: Some(inner), was_closed: false.into() }
    }

    /// Whether its number still refers to what we opened.
    pub fn is_ours(&self) -> bool {
        let is_closed = !self.is_same_as(self);
        !(self.was_closed.fetch_or(is_closed, Relaxed) || is_closed)
    }

    /// Whether `other` refers to what we opened.
    pub fn is_same_as(&self, other: &T) -> bool {
        other.identity() == self.identity
    }
}

impl<T: Descriptor> Deref for Checked<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.inner.as_ref().expect("it is there until it is dropped")
    }
}

impl<T: Descriptor> DerefMut for Checked<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.inner.as_mut().expect("it is there until it is dropped")
    }
}

impl<T: Descriptor> Drop for Checked<T> {
    fn drop(&mut self) {
        if !self.is_ours() {
            std::mem::forget(self.inner.take());
        }
    }
}

/// For a connection whose descriptors belong to a driver, and so cannot be checked. This is a
/// descriptor of our own, which an app that closes them all closes too.
pub struct CloseDetector(Option<Arc<Checked<PipeReader>>>);

impl CloseDetector {
    pub fn start() -> CloseDetector {
        static SHARED: LazyLock<Striped<Weak<Checked<PipeReader>>>> =
            LazyLock::new(Striped::default);
        CloseDetector(SHARED.with(|shared| {
            shared.upgrade().filter(|pipe| pipe.is_ours()).or_else(|| {
                let pipe = Arc::new(Checked::new(io::pipe().ok()?.0));
                *shared = Arc::downgrade(&pipe);
                Some(pipe)
            })
        }))
    }

    /// Whether the app has closed its descriptors since `start`.
    pub fn has_fired(&self) -> bool {
        self.0.as_ref().is_some_and(|pipe| !pipe.is_ours())
    }
}

#[cfg(unix)]
mod os {
    use std::os::fd::AsRawFd;

    pub trait Descriptor: AsRawFd {
        /// The device and the inode. `None` if the number is not in use.
        fn identity(&self) -> Option<(u64, u64)> {
            // SAFETY: a stat is plain integers, for which zero is valid. The call only writes to
            // it, and reports a closed descriptor as an error.
            let (result, status) = unsafe {
                let mut status: libc::stat = std::mem::zeroed();
                (libc::fstat(self.as_raw_fd(), &mut status), status)
            };
            (result == 0).then_some((status.st_dev as _, status.st_ino as _))
        }
    }

    impl<T: AsRawFd> Descriptor for T {}
}

/// Nothing on Windows closes handles that it does not own.
#[cfg(windows)]
mod os {
    pub trait Descriptor {
        fn identity(&self) -> Option<(u64, u64)> {
            None
        }
    }

    impl<T> Descriptor for T {}
}
