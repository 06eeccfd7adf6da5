//! Where usage is kept.

use std::sync::Arc;

use super::Memory;
use super::remote::Remote;
use super::shared::Shared;
use crate::key::{Digest, Key};

#[derive(Clone)]
pub enum Backend {
    Memory(Arc<Memory>),
    Shared(Arc<Shared>),
    Remote(Arc<Remote>),
}

/// A backend as it is now: a store on the heap may have moved to a file.
pub(super) enum Current<'a> {
    Memory(&'a Memory),
    Shared(&'a Shared),
    Remote(&'a Arc<Remote>),
}

impl Backend {
    #[inline(always)]
    pub(super) fn current(&self) -> Current<'_> {
        match self {
            Backend::Memory(memory) => match memory.moved_to() {
                None => Current::Memory(memory),
                Some(shared) => Current::Shared(shared),
            },
            Backend::Shared(shared) => Current::Shared(shared),
            Backend::Remote(remote) => Current::Remote(remote),
        }
    }

    /// The shared memory that it is, or that is its fallback.
    pub fn file(&self) -> Option<&Arc<Shared>> {
        match self {
            Backend::Memory(memory) => memory.moved_to(),
            Backend::Shared(shared) => Some(shared),
            Backend::Remote(remote) => Some(&remote.fallback.0),
        }
    }

    /// What the keys of the limit called `name` are digested with.
    pub fn limit_digest(&self, name: &Key) -> Digest {
        match self {
            Backend::Memory(memory) => memory.secret.of(name),
            Backend::Shared(shared) => shared.secret.of(name),
            Backend::Remote(_) => Digest::PUBLIC.of(name),
        }
    }

    /// Tells it from the other backends of this process.
    pub fn address(&self) -> usize {
        match self {
            Backend::Memory(memory) => Arc::as_ptr(memory).addr(),
            Backend::Shared(shared) => Arc::as_ptr(shared).addr(),
            Backend::Remote(remote) => Arc::as_ptr(remote).addr(),
        }
    }
}
