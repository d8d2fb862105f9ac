//! The verbs: C structs to engine calls and back.
//!
//! Each op is called by libibverbs or by the inline functions of verbs.h, with pointers to objects that an op here
//! made and to structs of the caller's. That is what "the verb's contract" means in the safety comments.

mod acknowledgements;
mod address;
mod call;
mod completion;
mod context;
mod cq;
mod cq_ex;
mod describe;
mod descriptors;
mod domain;
mod events;
mod ioctl;
mod memory;
mod post;
mod qp;
mod qp_attributes;
mod qp_ex;
pub mod query;
mod srq;

use std::mem::offset_of;

pub use self::acknowledgements::DEBTS;
pub use self::context::open;
pub use self::descriptors::{DESCRIPTORS, REDIRECTS, any_context};
use crate::rdma_core::Op;
use crate::sys::verbs_context;

macro_rules! ops {
    ($($op:ident $(($($field:ident).+))? => $function:path,)*) => {
        &[$((Op::$op $((offset_of!(verbs_context, $($field).+)))?, $function as *const ())),*]
    };
}

/// libibverbs answers EOPNOTSUPP for every other op.
pub const OPS: &[(Op, *const ())] = ops![
    FreeContext => context::close,
    Mirrored(query_device_ex) => query::device,
    Mirrored(query_rt_values) => query::clock,
    QueryPort => query::port,
    QueryPortSpeed => query::port_speed,

    Mirrored(context.ops._compat_alloc_pd) => domain::alloc_pd,
    Mirrored(context.ops._compat_dealloc_pd) => domain::dealloc_pd,
    Mirrored(alloc_parent_domain) => domain::alloc_parent_domain,
    Mirrored(alloc_td) => domain::alloc_td,
    Mirrored(dealloc_td) => domain::dealloc_td,

    Mirrored(context.ops._compat_reg_mr) => memory::reg_mr,
    Mirrored(reg_mr_ex) => memory::reg_mr_ex,
    Mirrored(context.ops._compat_rereg_mr) => memory::rereg_mr,
    Mirrored(context.ops._compat_dereg_mr) => memory::dereg_mr,
    Mirrored(advise_mr) => memory::advise_mr,
    Mirrored(context.ops.alloc_mw) => memory::alloc_mw,
    Mirrored(context.ops.dealloc_mw) => memory::dealloc_mw,
    Mirrored(alloc_dm) => memory::alloc_dm,
    Mirrored(free_dm) => memory::free_dm,
    Mirrored(reg_dm_mr) => memory::reg_dm_mr,

    Mirrored(context.ops._compat_create_cq) => cq::create,
    CreateCqEx => cq_ex::create,
    Mirrored(context.ops._compat_resize_cq) => cq::resize,
    Mirrored(context.ops._compat_destroy_cq) => cq::destroy,
    Mirrored(context.ops.poll_cq) => cq::poll,
    Mirrored(context.ops.req_notify_cq) => cq::req_notify,

    Mirrored(context.ops._compat_create_srq) => srq::create,
    Mirrored(context.ops._compat_modify_srq) => srq::modify,
    Mirrored(context.ops._compat_query_srq) => srq::query,
    Mirrored(context.ops._compat_destroy_srq) => srq::destroy,

    Mirrored(context.ops._compat_create_qp) => qp::create,
    Mirrored(create_qp_ex) => qp::create_ex,
    Mirrored(context.ops._compat_modify_qp) => qp_attributes::modify,
    Mirrored(context.ops._compat_query_qp) => qp_attributes::query,
    Mirrored(context.ops._compat_destroy_qp) => qp::destroy,

    Mirrored(context.ops.post_send) => post::send,
    Mirrored(context.ops.post_recv) => post::recv,
    Mirrored(context.ops.post_srq_recv) => post::srq_recv,
    Mirrored(context.ops.bind_mw) => post::bind_mw,

    Mirrored(context.ops._compat_create_ah) => address::create_ah,
    Mirrored(context.ops._compat_destroy_ah) => address::destroy_ah,
    Mirrored(context.ops._compat_attach_mcast) => address::attach_mcast,
    Mirrored(context.ops._compat_detach_mcast) => address::detach_mcast,
];
