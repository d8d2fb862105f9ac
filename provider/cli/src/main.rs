//! A RoCEv2 device in userspace: run RDMA programs with no hardware, kernel module or root.
fn main() {}
