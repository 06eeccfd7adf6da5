//! Finding a new limiter's store, and its digest there.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Weak};

use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::{note_limiter, statement, with_program};
use crate::key::{Digest, Key};
use crate::python::fastcall;
use crate::python::options::{Options, open_shared};
use crate::rule::Rule;
use crate::store::lasting::{Lasting, OtherSize};
use crate::store::program::Identity;
use crate::store::{Backend, DEFAULT_MEMORY_BYTES, Memory};

// These are taken only while attached to Python, so never held across a fork.
/// The stores of limiters that have been copied or pickled, for the copies to find.
static COPIED: LazyLock<Mutex<HashMap<Digest, Weak<Memory>>>> = LazyLock::new(Default::default);
/// Records on different clocks cannot be in one store, so there is an entry for each clock's hash.
static PRIVATE: LazyLock<Mutex<HashMap<isize, Private>>> = LazyLock::new(Default::default);

/// The named limiters that count for this process alone, on one clock.
struct Private {
    /// Holding it keeps its hash from being reused.
    clock: Option<Py<PyAny>>,
    secret: Digest,
    stores: Lasting,
}

pub fn place(py: Python<'_>, options: &Options, rules: &[Rule]) -> PyResult<(Backend, Digest)> {
    let name = options.name.as_deref();
    let original = options.copy_of.as_ref();
    if let Some(original) = original {
        if let Some(memory) = COPIED.lock().get(&original.digest).and_then(Weak::upgrade) {
            return Ok((Backend::Memory(memory), original.digest));
        }
        if let Some(file) = &original.file {
            return Ok((open_shared(py, file, None)?, original.digest));
        }
    }
    if !options.is_in_memory()? {
        let name = name.ok_or_else(|| {
            PyValueError::new_err(
                "a limiter on a store outside this process needs name=, by which other processes find it",
            )
        })?;
        let backend = options.backend(py)?;
        let digest = backend.limit_digest(&Key::text(name.as_bytes()));
        return Ok((backend, digest));
    }

    let identity = match (name, original) {
        (Some(name), _) => Identity::Named(name),
        (None, Some(original)) => Identity::CopyOf(original.digest),
        (None, None) if options.is_for_the_program() => statement::identity(py, rules)?,
        (None, None) => Identity::Unique,
    };
    let placed = if options.is_for_the_program() {
        note_limiter(py)?;
        with_program(py, |program| program.add(identity, options.max_memory))?
    } else {
        place_privately(py, options, identity)
    };
    let (digest, memory) = placed.map_err(|OtherSize(bytes)| {
        PyValueError::new_err(format!(
            "the limiter named {:?} already has max_memory={bytes}, not {}",
            name.unwrap_or_default(),
            options.max_memory.unwrap_or_default()
        ))
    })?;
    Ok((Backend::Memory(memory), digest))
}

/// Lets copies in this process find a limiter's store. If its usage is in one of the program's
/// files, this returns that file's name.
pub fn prepare_to_copy(
    py: Python<'_>,
    backend: &Backend,
    digest: Digest,
) -> PyResult<Option<String>> {
    let Backend::Memory(memory) = backend else { return Ok(None) };
    {
        let mut copied = COPIED.lock();
        if copied.len() == copied.capacity() {
            copied.retain(|_, memory| memory.strong_count() > 0);
            let alive = copied.len();
            copied.reserve(alive);
        }
        copied.insert(digest.alone(), Arc::downgrade(memory));
    }
    with_program(py, |program| memory.moved_to().and(program.file_name(memory.max_bytes)))
}

fn place_privately(
    py: Python<'_>,
    options: &Options,
    identity: Identity,
) -> Result<(Digest, Arc<Memory>), OtherSize> {
    let new_store = |bytes| Arc::new(Memory::new(bytes));
    let (clock, hash) = match (&identity, &options.clock) {
        (Identity::Named(_) | Identity::CopyOf(_), None) => (None, 0),
        (Identity::Named(_), Some(clock)) => {
            (Some(clock), clock.hash().unwrap_or(clock.as_ptr() as isize))
        }
        // Each copy that arrives from another process brings its own copy of the clock.
        (Identity::CopyOf(original), Some(_)) => (None, original.0 as isize),
        _ => {
            let memory = new_store(options.max_memory.unwrap_or(DEFAULT_MEMORY_BYTES));
            return Ok((memory.secret, memory));
        }
    };
    // Declared first, since dropping a clock may run Python code, which must not find it locked.
    let _unreachable: Vec<_>;
    let mut all = PRIVATE.lock();
    if all.len() == all.capacity() {
        let is_gone = |clock: &Py<PyAny>| fastcall::is_last_reference(clock.bind(py));
        let is_unreachable =
            |it: &Private| it.clock.as_ref().is_some_and(is_gone) && !it.stores.is_in_use();
        _unreachable = all.extract_if(|_, private| is_unreachable(private)).collect();
        let alive = all.len();
        all.reserve(alive);
    }
    let private = all.entry(hash).or_insert_with(|| Private {
        clock: clock.map(|clock| clock.clone().unbind()),
        secret: Digest::random(),
        stores: Lasting::default(),
    });
    let digest = match identity {
        Identity::CopyOf(original) => original,
        _ => private.secret.of(&Key::text(options.name.as_deref().unwrap_or_default().as_bytes())),
    };
    Ok((digest, private.stores.store_for(digest, options.max_memory, new_store)?))
}
