/* Failing, waiting and threads. */
#include "verbs.h"

#include <poll.h>
#include <stdarg.h>
#include <time.h>

#define LINGER_MICROSECONDS 10000
/* A waiter polls flat out at first, so that both the program and the progress thread get to move packets. */
#define EAGER_ROUNDS 200

__thread const char *current_line = "the start";
/* The latest note for each first word. */
static __thread char notes[6][64];

void note(const char *format, ...)
{
	size_t at = 0, name_length = strcspn(format, " ") + 1;
	while (at < COUNT(notes) - 1 && notes[at][0] && strncmp(notes[at], format, name_length))
		at++;
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(notes[at], sizeof(*notes), format, arguments);
	va_end(arguments);
}

void fail(const char *format, ...)
{
	va_list arguments;
	va_start(arguments, format);
	vprintf(format, arguments);
	va_end(arguments);
	printf(", at or after %s", current_line);
	for (size_t at = 0; at < COUNT(notes) && notes[at][0]; at++)
		printf(", %s", notes[at]);
	puts("");
	exit(1);
}

void check_equal(long long found, long long expected, const char *text)
{
	if (found != expected)
		fail("%s is %lld, not %lld", text, found, expected);
}

uint64_t nanoseconds(clockid_t clock)
{
	struct timespec now;
	clock_gettime(clock, &now);
	return now.tv_sec * 1000000000ull + now.tv_nsec;
}

void be_patient(struct patience *patience, const char *what)
{
	if (patience->rounds++ < EAGER_ROUNDS)
		return;
	uint64_t now = nanoseconds(CLOCK_MONOTONIC);
	if (!patience->since)
		patience->since = now;
	if (now - patience->since > HANG_SECONDS * 1000000000ull)
		fail("%s never came true", what);
	usleep(100);
}

void linger(void)
{
	usleep(LINGER_MICROSECONDS);
}

bool is_readable(int fd)
{
	return poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, 0) == 1;
}

struct thread {
	pthread_t id;
	int number;
	void (*body)(int number, void *shared);
	void *shared;
	pthread_barrier_t *start;
};

static void *run_thread(void *argument)
{
	struct thread *thread = argument;
	note("thread %d", thread->number);
	pthread_barrier_wait(thread->start);
	thread->body(thread->number, thread->shared);
	return NULL;
}

void in_threads(int count, void (*body)(int number, void *shared), void *shared)
{
	struct thread threads[count];
	pthread_barrier_t start;
	OK(pthread_barrier_init(&start, NULL, count));
	for (int i = 0; i < count; i++) {
		threads[i] = (struct thread){ .number = i, .body = body, .shared = shared, .start = &start };
		OK(pthread_create(&threads[i].id, NULL, run_thread, &threads[i]));
	}
	for (int i = 0; i < count; i++)
		OK(pthread_join(threads[i].id, NULL));
}

struct blocked {
	int (*destroy)(void *);
	void (*acknowledge)(void *);
	void *object, *event;
	atomic_bool is_acknowledged;
};

static void destroy_or_acknowledge(int number, void *shared)
{
	struct blocked *blocked = shared;
	if (number == 0) {
		OK(blocked->destroy(blocked->object));
		CHECK(blocked->is_acknowledged);
	} else {
		linger();
		blocked->is_acknowledged = true;
		blocked->acknowledge(blocked->event);
	}
}

void expect_blocked_until(int (*destroy)(void *), void *object, void (*acknowledge)(void *), void *event)
{
	in_threads(2, destroy_or_acknowledge, &(struct blocked){ destroy, acknowledge, object, event, false });
}
