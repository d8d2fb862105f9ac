/*
 * Deciding which thread does the device's work. The only signals that its progress thread takes are those of faults, so
 * it is held in a handler for those, which passes real faults on to the device's own.
 */
#include "verbs.h"

#include <glob.h>
#include <signal.h>

#define PAUSE_MICROSECONDS 200
#define PAUSES_PER_OFFER 250

_Atomic pid_t faulting_thread;

static _Atomic enum hold { FREE, ASKED, OFFERED, HELD } hold;
static struct sigaction device_actions[2];
static pid_t progress_thread;
static struct side *bystander;

static bool change_hold(enum hold from, enum hold to)
{
	return atomic_compare_exchange_strong(&hold, &from, to);
}

static void on_signal(int signal, siginfo_t *info, void *context)
{
	if (info->si_code != SI_TKILL) {
		faulting_thread = gettid();
		return device_actions[signal == SIGBUS].sa_sigaction(signal, info, context);
	}
	int error = errno;
	hold = OFFERED;
	for (int pause = 0; pause < PAUSES_PER_OFFER && hold == OFFERED; pause++)
		usleep(PAUSE_MICROSECONDS);
	if (!change_hold(OFFERED, FREE))
		while (hold == HELD)
			usleep(PAUSE_MICROSECONDS);
	errno = error;
}

/* Only once it sleeps. */
static pid_t find_progress_thread(void)
{
	glob_t threads;
	pid_t found = 0;
	OK(glob("/proc/self/task/*/stat", 0, NULL, &threads));
	for (char **path = threads.gl_pathv; *path; path++) {
		char status[64];
		FILE *file = MADE(fopen(*path, "r"));
		if (strstr(MADE(fgets(status, sizeof(status), file)), "(softverbs) S"))
			found = atoi(status);
		fclose(file);
	}
	globfree(&threads);
	return found;
}

void await_progress_thread(void)
{
	UNTIL((progress_thread = find_progress_thread()));
}

void hold_progress_thread(void)
{
	if (!bystander) {
		bystander = new_pair(SHAPE(), SHAPE());
		struct sigaction action = { .sa_sigaction = on_signal, .sa_flags = SA_SIGINFO };
		OK(sigaction(SIGSEGV, &action, &device_actions[0]));
		OK(sigaction(SIGBUS, &action, &device_actions[1]));
		await_progress_thread();
	}
	/* If it was caught with a lock, the trial lasts until it has withdrawn its offer. */
	do {
		hold = ASKED;
		OK(tgkill(getpid(), progress_thread, SIGSEGV));
		UNTIL(hold != ASKED);
		OK(ibv_destroy_cq(MADE(ibv_create_cq(near, 1, NULL, NULL, 0))));
		drain_link();
	} while (!change_hold(OFFERED, HELD));
}

void release_progress_thread(void)
{
	hold = FREE;
}

void move_packets(void)
{
	CHECK(!poll_one(bystander, &(struct ibv_wc){ 0 }));
}

void drain_link(void)
{
	expect_delivery(bystander);
}
