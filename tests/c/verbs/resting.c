/* A poll that gives its core away. The kernel reports the yield to a second thread, which sends a message meanwhile. */
#include "verbs.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

static atomic_int yields = -1;
static atomic_bool was_sent;

/* Each of this thread's yields now waits for an answer on the descriptor that is returned. */
static int report_yields(void)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_sched_yield, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog filter = { COUNT(rules), rules };
	OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	int fd = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &filter);
	CHECK(fd >= 0);
	return fd;
}

static void *send_during_the_first_yield(void *sender)
{
	UNTIL(yields >= 0);
	for (;;) {
		struct seccomp_notif yield = { 0 };
		if (ioctl(yields, SECCOMP_IOCTL_NOTIF_RECV, &yield))
			return NULL;
		if (!atomic_exchange(&was_sent, true))
			post(sender, unsignalled(work(sender, SEND, 8)));
		OK(ioctl(yields, SECCOMP_IOCTL_NOTIF_SEND, &(struct seccomp_notif_resp){ .id = yield.id }));
	}
}

/* Otherwise the program could go on to see later news first, such as the peer's disconnect. */
TRAFFIC_CASE(a_poll_that_rested_returns_what_came_meanwhile)
{
	PAIR();
	receive(b, 1);
	hold_progress_thread();
	pthread_t sender;
	OK(pthread_create(&sender, NULL, send_during_the_first_yield, a));
	yields = report_yields();
	uint64_t deadline = nanoseconds(CLOCK_MONOTONIC) + HANG_SECONDS * 1000000000ull;
	while (!poll_one(b, &(struct ibv_wc){ 0 }))
		CHECK(!was_sent && nanoseconds(CLOCK_MONOTONIC) < deadline);
	release_progress_thread();
}
