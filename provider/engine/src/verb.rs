//! The verbs that can fail, by name.

use std::fmt;

macro_rules! verbs {
    ($($variant:ident = $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Verb { $($variant),* }

        impl Verb {
            pub const ALL: &[Verb] = &[$(Verb::$variant),*];

            /// Without `ibv_`. An extended form, such as `ibv_create_qp_ex`, counts as the classic one.
            pub const fn name(self) -> &'static str {
                match self { $(Verb::$variant => $name),* }
            }
        }
    };
}

verbs! {
    OpenDevice = "open_device",
    QueryDevice = "query_device",
    QueryPort = "query_port",
    QueryGid = "query_gid",
    AllocPd = "alloc_pd",
    DeallocPd = "dealloc_pd",
    AllocTd = "alloc_td",
    DeallocTd = "dealloc_td",
    AllocParentDomain = "alloc_parent_domain",
    RegMr = "reg_mr",
    ReregMr = "rereg_mr",
    DeregMr = "dereg_mr",
    AdviseMr = "advise_mr",
    AllocMw = "alloc_mw",
    DeallocMw = "dealloc_mw",
    BindMw = "bind_mw",
    AllocDm = "alloc_dm",
    FreeDm = "free_dm",
    MemcpyToDm = "memcpy_to_dm",
    MemcpyFromDm = "memcpy_from_dm",
    RegDmMr = "reg_dm_mr",
    CreateCompChannel = "create_comp_channel",
    CreateCq = "create_cq",
    ResizeCq = "resize_cq",
    DestroyCq = "destroy_cq",
    PollCq = "poll_cq",
    ReqNotifyCq = "req_notify_cq",
    CreateSrq = "create_srq",
    ModifySrq = "modify_srq",
    QuerySrq = "query_srq",
    DestroySrq = "destroy_srq",
    PostSrqRecv = "post_srq_recv",
    CreateQp = "create_qp",
    ModifyQp = "modify_qp",
    QueryQp = "query_qp",
    DestroyQp = "destroy_qp",
    PostSend = "post_send",
    PostRecv = "post_recv",
    CreateAh = "create_ah",
    DestroyAh = "destroy_ah",
    AttachMcast = "attach_mcast",
    DetachMcast = "detach_mcast",
}

impl Verb {
    /// Whether it still works after a fatal error of the device, so that a program can drain and clean up.
    pub(crate) fn outlives_the_device(self) -> bool {
        use Verb::*;
        let frees = ["destroy", "dealloc", "dereg", "free", "detach"].iter().any(|verb| self.name().starts_with(verb));
        frees || matches!(self, OpenDevice | PollCq | ReqNotifyCq | PostSend | PostRecv | PostSrqRecv)
    }
}

impl fmt::Display for Verb {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "ibv_{}", self.name())
    }
}
