//! The InfiniBand transport and connection manager as state machines.
