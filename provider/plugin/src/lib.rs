//! The softverbs provider for rdma-core.
