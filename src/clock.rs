//! Time, in whole microseconds since the Unix epoch.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{SystemTime, UNIX_EPOCH};

/// An instant or a duration.
pub type Micros = i64;

pub const SECOND: Micros = 1_000_000;
/// The wait of a request that can never fit.
pub const NEVER: Micros = Micros::MAX;

/// Where a store takes its time from.
#[derive(Clone)]
pub enum Clock {
    /// The store's own, which no step of the system clock moves.
    Steady,
    /// The caller's, which may jump either way.
    Given(Arc<GivenTime>),
}

impl Clock {
    /// One that stands at the caller's time, if there is one.
    pub fn at(given_time: Option<Micros>) -> Clock {
        given_time.map_or(Clock::Steady, |time| {
            let nanos = time.saturating_mul(1000).into();
            Clock::Given(GivenTime { nanos, is_manual: false }.into())
        })
    }

    /// The date, which only calendar quotas and HTTP fields follow.
    pub fn wall(&self) -> Micros {
        match self {
            Clock::Steady => system_time(),
            Clock::Given(time) => time.now(),
        }
    }

    /// The caller's time, if the clock is the caller's.
    pub fn given(&self) -> Option<Micros> {
        match self {
            Clock::Steady => None,
            Clock::Given(time) => Some(time.now()),
        }
    }

    /// A time to measure durations by.
    pub fn stopwatch(&self) -> Micros {
        self.given().unwrap_or_else(uptime)
    }

    /// The clock, if waiters move it on in place of a sleep.
    pub fn manual(&self) -> Option<&GivenTime> {
        match self {
            Clock::Given(time) if time.is_manual => Some(time),
            _ => None,
        }
    }
}

/// A time that the caller moves. It counts nanoseconds, so that three thirds make a second.
#[derive(Default)]
pub struct GivenTime {
    nanos: AtomicI64,
    is_manual: bool,
}

impl GivenTime {
    pub fn manual() -> GivenTime {
        GivenTime { is_manual: true, ..GivenTime::default() }
    }

    #[inline]
    pub fn now(&self) -> Micros {
        self.nanos.load(Relaxed).saturating_add(500).div_euclid(1000)
    }

    /// Returns false, and stays put, if that would leave the years 1678 to 2262.
    pub fn advance(&self, nanos: i64) -> bool {
        self.nanos.try_update(Relaxed, Relaxed, |now| now.checked_add(nanos)).is_ok()
    }

    /// Moves on to `time`, unless it is past that already. False if it is out of range.
    pub fn advance_to(&self, time: Micros) -> bool {
        time.checked_mul(1000).map(|nanos| self.nanos.fetch_max(nanos, Relaxed)).is_some()
    }

    /// Follows another clock. A reading that lost a race with a later one is not a step back.
    pub fn follow<E>(&self, read_nanos: impl FnOnce() -> Result<i64, E>) -> Result<(), E> {
        let before = self.nanos.load(Relaxed);
        let reading = read_nanos()?;
        if reading < before {
            self.nanos.store(reading, Relaxed);
        } else {
            self.nanos.fetch_max(reading, Relaxed);
        }
        Ok(())
    }
}

pub fn system_time() -> Micros {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_micros() as Micros)
}

/// What to add to [`uptime`] to get Unix time, as the system clock stands now.
pub fn boot_time() -> Micros {
    system_time() - uptime()
}

/// Time since boot: the same in every process, and counting through suspend.
#[cfg(unix)]
#[inline]
pub fn uptime() -> Micros {
    #[cfg(target_os = "linux")]
    const CLOCK: libc::clockid_t = libc::CLOCK_BOOTTIME;
    #[cfg(not(target_os = "linux"))]
    const CLOCK: libc::clockid_t = libc::CLOCK_MONOTONIC;

    // SAFETY: a timespec is plain integers, for which zero is valid, and the call only writes
    // to the one that it is given.
    let time = unsafe {
        let mut time: libc::timespec = std::mem::zeroed();
        libc::clock_gettime(CLOCK, &mut time);
        time
    };
    time.tv_sec as Micros * SECOND + (time.tv_nsec as u32 / 1000) as Micros
}

#[cfg(windows)]
#[inline]
pub fn uptime() -> Micros {
    let mut tenths = 0;
    // SAFETY: the call only writes to the integer that it is given.
    unsafe {
        windows_sys::Win32::System::WindowsProgramming::QueryInterruptTimePrecise(&mut tenths)
    };
    (tenths / 10) as Micros
}

/// The latest [`uptime`] that this process has seen, so that a busy one asks the kernel about once
/// a microsecond. The cycle counter only tells when to ask: there is no calibration, and no drift.
#[cfg(target_arch = "x86_64")]
pub mod recent {
    use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
    use std::sync::atomic::{AtomicI64, AtomicU64};

    const FRESH_CYCLES: u64 = 2048;
    static READ_AT: AtomicU64 = AtomicU64::new(0);
    static READING: AtomicI64 = AtomicI64::new(0);

    #[inline(always)]
    pub fn refresh() {
        // SAFETY: every x86-64 processor has this instruction, and it touches no memory.
        let cycles = unsafe { std::arch::x86_64::_rdtsc() };
        if cycles.wrapping_sub(READ_AT.load(Acquire)) >= FRESH_CYCLES {
            ask_the_kernel();
            READ_AT.store(cycles, Release);
        }
    }

    #[inline(never)]
    fn ask_the_kernel() {
        READING.fetch_max(super::uptime(), Relaxed);
    }

    /// Makes sure that it is not behind the reading that another process left in `word`.
    #[inline(always)]
    pub fn catch_up_with(word: &AtomicU64) {
        if word.load(Relaxed) as super::Micros > uptime() {
            ask_the_kernel();
        }
    }

    #[inline(always)]
    pub fn leave_in(word: &AtomicU64) {
        word.store(uptime() as u64, Relaxed);
    }

    /// Never goes back, and is no older than the last `refresh`.
    #[inline(always)]
    pub fn uptime() -> super::Micros {
        READING.load(Relaxed)
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub mod recent {
    use std::sync::atomic::AtomicU64;

    pub use super::uptime;

    pub fn refresh() {}
    pub fn catch_up_with(_: &AtomicU64) {}
    pub fn leave_in(_: &AtomicU64) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_reading_is_not_a_step_back() {
        let time = GivenTime::default();
        let overtaken = || time.follow(|| Ok::<_, ()>(9_000)).map(|()| 5_000);
        time.follow(overtaken).unwrap();
        assert_eq!(time.now(), 9);
        time.follow(|| Ok::<_, ()>(2_000)).unwrap();
        assert_eq!(time.now(), 2);
    }

    #[test]
    fn recent_uptime_never_leads_the_kernel_or_goes_back() {
        let mut last = 0;
        for _ in 0..100_000 {
            recent::refresh();
            let recent = recent::uptime();
            assert!(0 < recent && last <= recent && recent <= uptime());
            last = recent;
        }
    }
}
