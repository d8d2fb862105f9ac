//! A verbs program like any other: it loads the system's libibverbs and sends a message from an RC QP to itself.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::time::Duration;
use std::{io, mem, ptr, thread};

use anyhow::{Context, Result, bail, ensure};
use libloading::Library;
use softverbs_sys::*;

pub const LIBIBVERBS: &str = "libibverbs.so.1";
const DEVICE: &CStr = c"softverbs0";
const PORT: u8 = 1;
/// Several packets at any MTU.
const MESSAGE_LEN: usize = 16 * 1024;
/// Far longer than the QP's retries take, so that their explanation comes first.
const PATIENCE_SECONDS: u32 = 30;

/// Calls a function of the library, given its name, its arguments with their types, and its return type.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr => $kind:ty),*) -> $result:ty) => {
        $library.get::<unsafe extern "C" fn($($kind),*) -> $result>(stringify!($name).as_bytes())?($($argument),*)
    };
}

fn created<T>(object: *mut T, verb: &str) -> Result<*mut T> {
    ensure!(!object.is_null(), "{verb} failed: {}", io::Error::last_os_error());
    Ok(object)
}

fn check(errno: c_int, verb: &str) -> Result<()> {
    ensure!(errno == 0, "{verb} failed: {}", io::Error::from_raw_os_error(errno));
    Ok(())
}

/// The process ends after this, which frees everything.
pub fn send_one_message() -> Result<()> {
    let memory = Vec::leak((0..MESSAGE_LEN).map(|index| (index % 251) as u8).chain([0; MESSAGE_LEN]).collect());
    let (start, len) = (memory.as_mut_ptr(), memory.len());
    // SAFETY: each function is given the signature that <infiniband/verbs.h> declares, zeroed verbs structs are
    // valid, and the library, the objects and the memory all last until the process ends.
    let arrived = unsafe {
        libc::alarm(PATIENCE_SECONDS);
        let verbs = &*Box::leak(Box::new(Library::new(LIBIBVERBS)?));
        let context = open(verbs)?;
        let pd = created(call!(verbs, ibv_alloc_pd(context => *mut ibv_context) -> *mut ibv_pd), "ibv_alloc_pd")?;
        let mr = call!(verbs, ibv_reg_mr(
            pd => *mut ibv_pd, start => *mut u8, len => usize, IBV_ACCESS_LOCAL_WRITE => u32
        ) -> *mut ibv_mr);
        let lkey = (*created(mr, "ibv_reg_mr")?).lkey;
        let qp = create_qp(verbs, pd)?;
        connect_to_itself(verbs, qp)?;
        let half = |offset| ibv_sge { addr: start.add(offset) as u64, length: MESSAGE_LEN as u32, lkey };
        transfer(verbs, qp, half(0), half(MESSAGE_LEN))?;
        std::slice::from_raw_parts(start, len)
    };
    ensure!(arrived[..MESSAGE_LEN] == arrived[MESSAGE_LEN..], "the message arrived changed");
    println!("a {} KiB message went through {} and arrived intact", MESSAGE_LEN >> 10, DEVICE.to_string_lossy());
    Ok(())
}

unsafe fn open(verbs: &Library) -> Result<*mut ibv_context> {
    // SAFETY: as in the caller; the list has `count` devices.
    unsafe {
        let mut count = 0;
        let list = call!(verbs, ibv_get_device_list(&mut count => *mut c_int) -> *mut *mut ibv_device);
        for &device in std::slice::from_raw_parts(created(list, "ibv_get_device_list")?, count as usize) {
            if CStr::from_ptr((*device).name.as_ptr()) == DEVICE {
                let context = call!(verbs, ibv_open_device(device => *mut ibv_device) -> *mut ibv_context);
                return created(context, "ibv_open_device");
            }
        }
    }
    bail!("libibverbs does not list {}; is LD_PRELOAD ignored here?", DEVICE.to_string_lossy())
}

unsafe fn create_qp(verbs: &Library, pd: *mut ibv_pd) -> Result<*mut ibv_qp> {
    // SAFETY: as in the caller.
    unsafe {
        let none = ptr::null_mut();
        let cq = call!(verbs, ibv_create_cq(
            (*pd).context => *mut ibv_context, 2 => c_int, none => *mut c_void, none => *mut c_void, 0 => c_int
        ) -> *mut ibv_cq);
        let cq = created(cq, "ibv_create_cq")?;
        let cap = ibv_qp_cap { max_send_wr: 1, max_recv_wr: 1, max_send_sge: 1, max_recv_sge: 1, max_inline_data: 0 };
        let mut init =
            ibv_qp_init_attr { send_cq: cq, recv_cq: cq, cap, qp_type: IBV_QPT_RC, sq_sig_all: 1, ..mem::zeroed() };
        let qp = call!(verbs, ibv_create_qp(pd => *mut ibv_pd, &mut init => *mut ibv_qp_init_attr) -> *mut ibv_qp);
        created(qp, "ibv_create_qp")
    }
}

unsafe fn connect_to_itself(verbs: &Library, qp: *mut ibv_qp) -> Result<()> {
    const TO_INIT: u32 = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    const PATH: u32 = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
    const TO_RTR: u32 = PATH | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    const TO_RTS: u32 = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    // SAFETY: as in the caller.
    unsafe {
        let mut attr: ibv_qp_attr = mem::zeroed();
        (attr.port_num, attr.path_mtu, attr.dest_qp_num) = (PORT, IBV_MTU_256, (*qp).qp_num);
        (attr.timeout, attr.retry_cnt) = (14, 7);
        (attr.ah_attr.is_global, attr.ah_attr.port_num) = (1, PORT);
        let (context, gid) = ((*qp).context, &raw mut attr.ah_attr.grh.dgid);
        let status = call!(verbs, ibv_query_gid(
            context => *mut ibv_context, PORT => u8, 0 => c_int, gid => *mut ibv_gid
        ) -> c_int);
        ensure!(status == 0, "ibv_query_gid failed: {}", io::Error::last_os_error());
        for (state, mask) in [(IBV_QPS_INIT, TO_INIT), (IBV_QPS_RTR, TO_RTR), (IBV_QPS_RTS, TO_RTS)] {
            attr.qp_state = state;
            let errno = call!(verbs, ibv_modify_qp(
                qp => *mut ibv_qp, &mut attr => *mut ibv_qp_attr, IBV_QP_STATE | mask => u32
            ) -> c_int);
            check(errno, "ibv_modify_qp")?;
        }
    }
    Ok(())
}

/// Posting and polling are inline functions in C, which call through the context.
unsafe fn transfer(verbs: &Library, qp: *mut ibv_qp, mut source: ibv_sge, mut sink: ibv_sge) -> Result<()> {
    // SAFETY: as in the caller.
    unsafe {
        let ops = &(*(*qp).context).ops;
        let ((post_recv, post_send), poll_cq) =
            ops.post_recv.zip(ops.post_send).zip(ops.poll_cq).context("the context cannot post or poll")?;
        let mut receive = ibv_recv_wr { sg_list: &mut sink, num_sge: 1, ..mem::zeroed() };
        check(post_recv(qp, &mut receive, &mut ptr::null_mut()), "ibv_post_recv")?;
        let mut send = ibv_send_wr { sg_list: &mut source, num_sge: 1, opcode: IBV_WR_SEND, ..mem::zeroed() };
        check(post_send(qp, &mut send, &mut ptr::null_mut()), "ibv_post_send")?;

        for _ in ["the send", "the receive"] {
            let mut completion = ibv_wc { status: IBV_WC_GENERAL_ERR, ..mem::zeroed() };
            while poll_cq((*qp).send_cq, 1, &mut completion) == 0 {
                thread::sleep(Duration::from_millis(1));
            }
            let status = CStr::from_ptr(call!(verbs, ibv_wc_status_str(completion.status => u32) -> *const c_char));
            ensure!(completion.status == IBV_WC_SUCCESS, "the message was not delivered: {}", status.to_string_lossy());
        }
    }
    Ok(())
}
