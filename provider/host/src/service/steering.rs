//! The classic BPF program that picks a socket on port 4791 by a packet's destination QPN.

use std::os::fd::BorrowedFd;

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_K, BPF_LD, BPF_LEN, BPF_RET, BPF_RSH, BPF_W, sock_filter,
};
use rustix::io::Errno;

use crate::{Block, sys};

/// The index of the socket for QP1.
pub(super) const QP1: usize = 0;
/// The index of the socket for all that nobody should see. Returning an index out of range would not drop a packet:
/// the kernel would pick a socket by hash.
pub(super) const DISCARD: usize = 1;

const BTH_LEN: u32 = 12;
/// Of the word whose low 24 bits are the destination QPN. The program sees the UDP payload.
const QPN_OFFSET: u32 = 4;

/// Replaces the program of the group that `socket` is in. `routes` pairs socket indexes with their blocks.
pub(super) fn attach(socket: BorrowedFd, routes: impl Iterator<Item = (usize, Block)>) -> Result<(), Errno> {
    let plain = |code: u32, k| sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let choose = |index: usize| plain(BPF_RET | BPF_K, index as u32);
    let if_equal = |value| sock_filter { jf: 1, ..plain(BPF_JMP | BPF_JEQ | BPF_K, value) };
    let mut program = vec![
        // A load past the end would return 0, which is QP1.
        plain(BPF_LD | BPF_W | BPF_LEN, 0),
        sock_filter { jt: 1, ..plain(BPF_JMP | BPF_JGE | BPF_K, BTH_LEN) },
        choose(DISCARD),
        plain(BPF_LD | BPF_W | BPF_ABS, QPN_OFFSET),
        plain(BPF_ALU | BPF_AND | BPF_K, 0xff_ffff),
        if_equal(1),
        choose(QP1),
        plain(BPF_ALU | BPF_RSH | BPF_K, Block::QPNS.ilog2()),
    ];
    program.extend(routes.flat_map(|(index, block)| [if_equal(block.index() as u32), choose(index)]));
    program.push(choose(DISCARD));
    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    sys::set_option(socket, libc::SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF, program)
}
