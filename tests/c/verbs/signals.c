/* The program's signals stay its own. */
#include "verbs.h"

#include <setjmp.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>

static void fault(void)
{
	volatile char *forbidden = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	*forbidden = 1;
}

/* Runs `body` in a child that must die of `signal`, and returns what it wrote to stderr. */
static const char *last_words(int signal, void (*body)(void))
{
	static char words[4096];
	int file = memfd_create("stderr", 0), status;
	if (!fork()) {
		OK(setrlimit(RLIMIT_CORE, &(struct rlimit){ 0 }));
		dup2(file, STDERR_FILENO);
		body();
		_exit(0);
	}
	CHECK(wait(&status) > 0 && WIFSIGNALED(status) && WTERMSIG(status) == signal);
	CHECK(pread(file, words, sizeof(words) - 1, 0) >= 0);
	return words;
}

static void be_refused(void)
{
	struct side *a = new_side(open_context(), SHAPE());
	struct ibv_qp_init_attr init = small_qp(a->cq);
	init.cap.max_send_sge = 1000;
	REFUSED(ibv_create_qp(a->pd, &init), EINVAL);
}

static void crash_after_a_refusal(void)
{
	be_refused();
	fault();
}

static void abort_after_a_refusal(void)
{
	be_refused();
	abort();
}

static void be_sent_sigabrt_after_a_refusal(void)
{
	be_refused();
	kill(getpid(), SIGABRT);
}

CASE(a_crash_brings_out_the_explanation_that_was_held_back)
{
	const char *explanation = "ibv_create_qp failed: cap.max_send_sge is 1000";
	CHECK(strstr(last_words(SIGSEGV, crash_after_a_refusal), explanation));
	CHECK(strstr(last_words(SIGABRT, abort_after_a_refusal), explanation));
	CHECK(strstr(last_words(SIGABRT, be_sent_sigabrt_after_a_refusal), explanation));
}

static sigjmp_buf recovery;

static void recover(int signal)
{
	siglongjmp(recovery, signal);
}

TRAFFIC_CASE(a_one_shot_handler_gets_one_fault_and_does_not_take_the_devices_away)
{
	OK(sigaction(SIGSEGV, &(struct sigaction){ .sa_handler = recover, .sa_flags = SA_RESETHAND }, NULL));
	PAIR();
	if (!sigsetjmp(recovery, 1))
		fault(), fail("it did not fault");
	OK(mprotect(a->memory, PAGE, PROT_NONE));
	run(a, work(a, WRITE, 8), LOC_PROT_ERR);
	expect_working(new_pair(SHAPE(), SHAPE()));
	last_words(SIGSEGV, fault);
}

CASE(an_explanation_that_nobody_reads_raises_no_sigpipe)
{
	struct side *a = new_side(near, SHAPE());
	int ends[2], saved = dup(STDERR_FILENO);
	sigset_t blocked;
	signal(SIGPIPE, SIG_DFL);
	OK(pipe(ends));
	close(ends[0]);
	dup2(ends[1], STDERR_FILENO);
	EQUAL(modify(a, IBV_QPS_RTS, 0), EINVAL);
	dup2(saved, STDERR_FILENO);
	OK(sigprocmask(SIG_BLOCK, NULL, &blocked));
	CHECK(!sigismember(&blocked, SIGPIPE));
}
