//! End-to-end tests, the interop harness and benchmarks.
