//! The service and its clients as real processes. Each test runs in a network namespace of its own.

mod election;
mod interfaces;
mod launch;
mod members;
mod recovery;
mod steering;
mod support;
mod udp;
