//! Telling which processes come from one start of a program, without asking about other processes.

use std::sync::LazyLock;

use crate::key::{Digest, Key};

/// The same in all processes that were forked from one `exec`, and in no others.
pub fn id() -> u64 {
    // The bytes also guard the stack, so only a digest of them may be shown.
    static ID: LazyLock<u64> =
        LazyLock::new(|| Digest::PUBLIC.of(&Key::text(&random_bytes()[..])).1);
    *ID
}

/// The kernel draws these for each `exec`, and a fork copies them.
#[cfg(target_os = "linux")]
fn random_bytes() -> [u8; 16] {
    // SAFETY: every kernel that Rust supports gives this entry, which is the address of 16 bytes
    // that stay in place for as long as the process runs.
    unsafe { (libc::getauxval(libc::AT_RANDOM) as *const [u8; 16]).read() }
}

/// The C library draws these for each `exec`, and a fork copies them.
#[cfg(all(unix, not(target_os = "linux")))]
fn random_bytes() -> [u8; size_of::<usize>()] {
    unsafe extern "C" {
        static __stack_chk_guard: usize;
    }
    // SAFETY: it is at least a word long, and is set before `main` runs and never again.
    unsafe { __stack_chk_guard.to_ne_bytes() }
}

/// Windows has no fork.
#[cfg(windows)]
fn random_bytes() -> [u8; 8] {
    Digest::random().1.to_ne_bytes()
}
