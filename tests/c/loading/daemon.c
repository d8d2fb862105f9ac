/* A daemon's habits: it closes every descriptor before it opens the device, and has its own ideas about signals. */
#define _GNU_SOURCE
#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

static sigjmp_buf recovery;

static void recover(int signal)
{
	siglongjmp(recovery, signal);
}

static void ignore(int signal)
{
	(void)signal;
}

/* No thread of the device takes a signal that the program has blocked. */
static void wait_for_a_blocked_signal(void)
{
	sigset_t set;
	int got;

	sigemptyset(&set);
	sigaddset(&set, SIGUSR1);
	assert(!sigprocmask(SIG_BLOCK, &set, NULL) && !kill(getpid(), SIGUSR1));
	assert(!sigwait(&set, &got) && got == SIGUSR1);
}

/* The program's handler still gets the program's faults. */
static void fault(void)
{
	volatile char *forbidden = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (sigsetjmp(recovery, 1) != SIGSEGV)
		assert(*forbidden && !"it did not fault");
}

static void *wait_for_event(void *channel)
{
	struct ibv_cq *cq;
	void *context;

	return (void *)(long)ibv_get_cq_event(channel, &cq, &context);
}

static void end_waits(struct ibv_comp_channel *channel)
{
	struct sigaction interrupt = { .sa_handler = ignore };
	struct itimerval often = { { 0, 1000 }, { 0, 1000 } }, never = { 0 };
	pthread_t thread;
	void *result;

	assert(!sigaction(SIGALRM, &interrupt, NULL) && !setitimer(ITIMER_REAL, &often, NULL));
	assert(wait_for_event(channel) && errno == EINTR);
	assert(!setitimer(ITIMER_REAL, &never, NULL));

	assert(!pthread_create(&thread, NULL, wait_for_event, channel) && !pthread_cancel(thread));
	assert(!pthread_join(thread, &result) && result == PTHREAD_CANCELED);

	assert(!fcntl(channel->fd, F_SETFL, O_NONBLOCK) && wait_for_event(channel) && errno == EAGAIN);
}

static void serve(void)
{
	static char memory[64];
	struct ibv_device **devices;
	struct ibv_context *context;
	struct ibv_comp_channel *channel;
	struct ibv_pd *pd;
	struct ibv_mr *mr;

	assert(setsid() > 0 && !chdir("/"));
	closefrom(3);
	close(STDIN_FILENO);
	signal(SIGSEGV, recover);
	signal(SIGCHLD, SIG_IGN);

	assert((devices = ibv_get_device_list(NULL)) && (context = ibv_open_device(devices[0])));
	errno = EDOM;
	assert((pd = ibv_alloc_pd(context)) && (mr = ibv_reg_mr(pd, memory, sizeof(memory), 0)) && errno == EDOM);
	assert((channel = ibv_create_comp_channel(context)));
	for (int fd = 0; fd < 100; fd++)
		assert(fd == STDOUT_FILENO || fd == STDERR_FILENO || fcntl(fd, F_GETFD) != 0);

	wait_for_a_blocked_signal();
	fault();
	end_waits(channel);

	assert(!ibv_destroy_comp_channel(channel) && !ibv_dereg_mr(mr) && !ibv_dealloc_pd(pd));
	assert(!ibv_close_device(context));
	for (int fd = 0; fd < 100; fd++)
		assert(fd == STDOUT_FILENO || fd == STDERR_FILENO || fcntl(fd, F_GETFD) < 0);
	puts("served");
}

int main(void)
{
	int status;

	if (!fork()) {
		serve();
		return 0;
	}
	assert(wait(&status) > 0);
	return status != 0;
}
