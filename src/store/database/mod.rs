//! Stores that hold opaque values.
