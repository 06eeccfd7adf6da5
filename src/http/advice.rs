//! What a response says about when to call next.
