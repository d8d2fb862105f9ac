/*
 * default_buffer PROGRAM [ARGUMENT...]
 *
 * Runs a program for which, as for all that it starts, setting SO_RCVBUF succeeds and does nothing. Its sockets
 * therefore keep net.core.rmem_default. A network namespace has no rmem_max of its own to lower, and a preload would
 * not see the device's raw system calls.
 */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define SKIP_UNLESS(value, instructions) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, instructions)

int main(int argc, char **argv)
{
	/* The arguments' low words come first on the little-endian machines that softverbs supports. */
	struct sock_filter rules[] = {
		LOAD(nr),      SKIP_UNLESS(SYS_setsockopt, 5),
		LOAD(args[1]), SKIP_UNLESS(SOL_SOCKET, 3),
		LOAD(args[2]), SKIP_UNLESS(SO_RCVBUF, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | 0),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog filter = { sizeof(rules) / sizeof(*rules), rules };
	if (argc < 2) {
		fputs("usage: default_buffer PROGRAM [ARGUMENT...]\n", stderr);
		return 2;
	}
	if (!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter))
		execvp(argv[1], argv + 1);
	perror(argv[1]);
	return 1;
}
