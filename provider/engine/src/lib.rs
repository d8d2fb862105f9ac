//! The softverbs device inside a process.
