//! All the architecture-specific code: two ELF constants, and the only instructions that touch registered memory.
//!
//! Those lie between `softverbs_guarded_start` and `softverbs_guarded_fault`, call nothing and use no stack, so the
//! fault handler can resume any of them at `softverbs_guarded_fault`, which returns false.
//!
//! A copy stores its last 8 bytes (4, 2 or 1 if it is shorter) last and in one piece, as programs that spin on the
//! end of a message expect.

use std::arch::{asm, global_asm};

/// The relocations that fill in the address of an imported function: GLOB_DAT and JUMP_SLOT.
#[cfg(target_arch = "x86_64")]
pub const IMPORT_RELOCATIONS: [u32; 2] = [6, 7];
#[cfg(target_arch = "aarch64")]
pub const IMPORT_RELOCATIONS: [u32; 2] = [1025, 1026];

unsafe extern "C" {
    /// `len` must not be 0. `wide` must come from [`has_wide_vectors`].
    pub fn softverbs_guarded_copy(to: *mut u8, from: *const u8, len: usize, wide: bool) -> bool;
    /// Copies past the cache. `to` and `len` must be multiples of 64, and `len` not 0. Other processors see the bytes
    /// in no order until [`finish_streaming`].
    pub fn softverbs_guarded_stream(to: *mut u8, from: *const u8, len: usize) -> bool;
    pub fn softverbs_guarded_fetch_add(word: *mut u64, addend: u64, original: &mut u64) -> bool;
    pub fn softverbs_guarded_compare_swap(word: *mut u64, swap: u64, original: &mut u64, compare: u64) -> bool;
    pub fn softverbs_guarded_start();
    pub fn softverbs_guarded_fault();
}

macro_rules! symbol {
    ($name:literal) => {
        concat!(
            ".globl softverbs_guarded_",
            $name,
            "\n.hidden softverbs_guarded_",
            $name,
            "\n.type softverbs_guarded_",
            $name,
            ", %function\nsoftverbs_guarded_",
            $name,
            ":"
        )
    };
}

#[cfg(target_arch = "x86_64")]
global_asm!(
    ".text",
    ".p2align 6",
    symbol!("start"),
    symbol!("copy"),
    "    cmp rdx, 8",
    "    jb 6f",
    "    sub rdx, 8", // The bulk is now rdx bytes, and the last word follows it.
    "    test cl, cl",
    "    mov ecx, 0",
    "    jz 2f",
    "    cmp rdx, 128",
    "    jb 2f",
    "    lea r8, [rdx - 128]",
    ".p2align 4",
    "9:  vmovdqu ymm0, [rsi + rcx]",
    "    vmovdqu ymm1, [rsi + rcx + 32]",
    "    vmovdqu ymm2, [rsi + rcx + 64]",
    "    vmovdqu ymm3, [rsi + rcx + 96]",
    "    vmovdqu [rdi + rcx], ymm0",
    "    vmovdqu [rdi + rcx + 32], ymm1",
    "    vmovdqu [rdi + rcx + 64], ymm2",
    "    vmovdqu [rdi + rcx + 96], ymm3",
    "    sub rcx, -128",
    "    cmp rcx, r8",
    "    jbe 9b",
    "    vzeroupper",
    "2:  lea r8, [rcx + 32]",
    "    cmp r8, rdx",
    "    ja 3f",
    "    movups xmm0, [rsi + rcx]",
    "    movups xmm1, [rsi + rcx + 16]",
    "    movups [rdi + rcx], xmm0",
    "    movups [rdi + rcx + 16], xmm1",
    "    mov rcx, r8",
    "    jmp 2b",
    // Whole words, of which the final one may overlap the last word but never its last byte.
    "3:  cmp rcx, rdx",
    "    jae 4f",
    "    mov rax, [rsi + rcx]",
    "    mov [rdi + rcx], rax",
    "    add rcx, 8",
    "    jmp 3b",
    "4:  mov rax, [rsi + rdx]",
    "    mov [rdi + rdx], rax",
    "5:  mov eax, 1",
    "    ret",
    "6:  cmp edx, 4",
    "    jb 7f",
    "    je 22f",
    "    mov eax, [rsi]",
    "    mov [rdi], eax",
    "22: mov eax, [rsi + rdx - 4]",
    "    mov [rdi + rdx - 4], eax",
    "    jmp 5b",
    "7:  cmp edx, 2",
    "    je 8f",
    "    movzx eax, byte ptr [rsi]",
    "    mov [rdi], al",
    "    jb 5b",
    "8:  movzx eax, word ptr [rsi + rdx - 2]",
    "    mov [rdi + rdx - 2], ax",
    "    jmp 5b",
    symbol!("stream"),
    "23: movups xmm0, [rsi]",
    "    movups xmm1, [rsi + 16]",
    "    movups xmm2, [rsi + 32]",
    "    movups xmm3, [rsi + 48]",
    "    movntps [rdi], xmm0",
    "    movntps [rdi + 16], xmm1",
    "    movntps [rdi + 32], xmm2",
    "    movntps [rdi + 48], xmm3",
    "    add rsi, 64",
    "    add rdi, 64",
    "    sub rdx, 64",
    "    jnz 23b",
    "    jmp 5b",
    symbol!("fetch_add"),
    "    lock xadd [rdi], rsi",
    "    mov [rdx], rsi",
    "    jmp 5b",
    symbol!("compare_swap"),
    "    mov rax, rcx",
    "    lock cmpxchg [rdi], rsi",
    "    mov [rdx], rax",
    "    jmp 5b",
    symbol!("fault"),
    "    xor eax, eax",
    "    ret",
);

#[cfg(target_arch = "x86_64")]
pub fn has_wide_vectors() -> bool {
    std::arch::is_x86_feature_detected!("avx2")
}

#[cfg(target_arch = "x86_64")]
pub fn finish_streaming() {
    // SAFETY: every x86-64 processor has SSE.
    unsafe { std::arch::x86_64::_mm_sfence() }
}

/// Starts to take a cache line from whichever core has it.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn prefetch_for_writing(line: *const u8) {
    // SAFETY: a prefetch changes nothing and cannot fault.
    unsafe { asm!("prefetchw [{}]", in(reg) line, options(nostack, preserves_flags, readonly)) }
}

#[cfg(target_arch = "x86_64")]
pub fn program_counter(context: &mut libc::ucontext_t) -> &mut i64 {
    &mut context.uc_mcontext.gregs[libc::REG_RIP as usize]
}

#[cfg(target_arch = "aarch64")]
global_asm!(
    ".text",
    ".p2align 6",
    symbol!("start"),
    symbol!("copy"),
    symbol!("stream"),
    "    cmp x2, #8",
    "    b.lo 6f",
    "    sub x2, x2, #8",
    "    add x6, x1, x2",
    "    add x7, x0, x2",
    "2:  cmp x2, #32",
    "    b.lt 3f",
    "    ldp q0, q1, [x1], #32",
    "    stp q0, q1, [x0], #32",
    "    sub x2, x2, #32",
    "    b 2b",
    "3:  cmp x2, #0",
    "    b.le 4f",
    "    ldr x4, [x1], #8",
    "    str x4, [x0], #8",
    "    sub x2, x2, #8",
    "    b 3b",
    "4:  ldr x4, [x6]",
    "    dmb ishst",
    "    str x4, [x7]",
    "5:  mov w0, #1",
    "    ret",
    "6:  cmp x2, #4",
    "    b.ne 7f",
    "    ldr w4, [x1]",
    "    dmb ishst",
    "    str w4, [x0]",
    "    b 5b",
    "7:  ldrb w4, [x1], #1",
    "    dmb ishst",
    "    strb w4, [x0], #1",
    "    subs x2, x2, #1",
    "    b.ne 7b",
    "    b 5b",
    symbol!("fetch_add"),
    "8:  ldaxr x4, [x0]",
    "    add x5, x4, x1",
    "    stlxr w6, x5, [x0]",
    "    cbnz w6, 8b",
    "    str x4, [x2]",
    "    b 5b",
    symbol!("compare_swap"),
    "9:  ldaxr x4, [x0]",
    "    str x4, [x2]",
    "    cmp x4, x3",
    "    b.ne 5b",
    "22: ldaxr x4, [x0]",
    "    cmp x4, x3",
    "    b.ne 9b",
    "    stlxr w6, x1, [x0]",
    "    cbnz w6, 22b",
    "    b 5b",
    symbol!("fault"),
    "    mov w0, #0",
    "    ret",
);

#[cfg(target_arch = "aarch64")]
pub fn has_wide_vectors() -> bool {
    false
}

/// Streaming is an ordinary copy here.
#[cfg(target_arch = "aarch64")]
pub fn finish_streaming() {}

#[cfg(target_arch = "aarch64")]
#[inline(always)]
pub fn prefetch_for_writing(line: *const u8) {
    // SAFETY: a prefetch changes nothing and cannot fault.
    unsafe { asm!("prfm pstl1keep, [{}]", in(reg) line, options(nostack, preserves_flags, readonly)) }
}

#[cfg(target_arch = "aarch64")]
pub fn program_counter(context: &mut libc::ucontext_t) -> &mut u64 {
    &mut context.uc_mcontext.pc
}
