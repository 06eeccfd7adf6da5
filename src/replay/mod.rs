//! Replaying access logs.
