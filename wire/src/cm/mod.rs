//! Connection manager messages.
