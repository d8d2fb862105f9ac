/* Streams and ping-pongs. Each thread has a QP and a CQ of its own. */
#include "workload.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

/* A stream has this many requests outstanding, as in perftest, unless they would hold more than this many bytes. */
#define WINDOW 128
#define WINDOW_BYTES (32 << 20)
#define SIGNAL_EVERY 16
#define POLL_BATCH 16

struct worker {
	struct lane lane;
	pthread_t thread;
	unsigned long messages;
} __attribute__((aligned(128)));

static atomic_bool client_has_finished;

static bool server_receives(const struct options *options)
{
	return options->op == OP_SEND || options->op == OP_SEND_INV;
}

static struct worker *connect_workers(const struct options *options)
{
	struct worker *workers = must_get(aligned_alloc(_Alignof(struct worker), options->threads * sizeof(*workers)));
	meet(options->address, options->port);
	create_idle_objects(options);
	for (unsigned index = 0; index < options->threads; index++) {
		lane_connect(&workers[index].lane, options);
		workers[index].messages = 0;
	}
	if (options->gated && options->address) {
		puts("connected");
		getchar();
	}
	/* The server starts to poll only now, so that it does not slow the set-up of other pairs. */
	rendezvous();
	return workers;
}

static void start(struct worker *workers, unsigned count, void *(*work)(void *))
{
	for (unsigned index = 0; index < count; index++)
		must(pthread_create(&workers[index].thread, NULL, work, &workers[index]));
}

/* Returns how many messages they handled. */
static unsigned long join(struct worker *workers, unsigned count)
{
	unsigned long messages = 0;
	for (unsigned index = 0; index < count; index++) {
		must(pthread_join(workers[index].thread, NULL));
		messages += workers[index].messages;
	}
	return messages;
}

static void receive(struct worker *worker, bool answers)
{
	struct ibv_wc completions[POLL_BATCH];
	bool is_last_look;
	int found;
	do {
		is_last_look = client_has_finished;
		found = peer_poll(&worker->lane.peer, POLL_BATCH, completions);
		for (int index = 0; index < found; index++) {
			if (completions[index].opcode != IBV_WC_RECV)
				continue;
			if (answers)
				lane_answer(&worker->lane, completions[index].imm_data);
			peer_post_receive(&worker->lane.peer);
			worker->messages++;
		}
	} while (found || !is_last_look);
}

static void *sink(void *worker)
{
	receive(worker, false);
	return NULL;
}

static void *echo(void *worker)
{
	receive(worker, true);
	return NULL;
}

/* The target of a one-sided operation makes no verbs call. */
static void serve(const struct options *options, struct worker *workers, void *(*work)(void *))
{
	unsigned receivers = server_receives(options) ? options->threads : 0;
	start(workers, receivers, work);
	await("finished");
	client_has_finished = true;
	say("%lu", join(workers, receivers));
}

/* Returns how many messages the server received. */
static unsigned long dismiss_server(void)
{
	say("finished");
	return strtoul(hear(), NULL, 10);
}

static unsigned long clamp(unsigned long value, unsigned long least, unsigned long most)
{
	return value < least ? least : value > most ? most : value;
}

static void *source(void *argument)
{
	struct worker *worker = argument;
	const struct options *options = worker->lane.options;
	unsigned long window = clamp(WINDOW_BYTES / options->shape.size, 1, WINDOW);
	unsigned long group = clamp(window / 2, 1, SIGNAL_EVERY), posted = 0;
	double end = seconds() + options->seconds;
	bool goes_on = true;
	while (goes_on || worker->messages < posted) {
		if (goes_on && posted + group <= worker->messages + window) {
			for (unsigned long left = group; left; left--)
				lane_post(&worker->lane, left == 1);
			posted += group;
			goes_on = posted < options->count && seconds() < end;
		} else {
			struct ibv_wc completions[POLL_BATCH];
			worker->messages += group * peer_poll(&worker->lane.peer, POLL_BATCH, completions);
		}
	}
	return NULL;
}

void run_stream(const struct options *options)
{
	require(options->op != OP_SEND_INV, "send-inv needs its answers, so it has only a latency");
	struct worker *workers = connect_workers(options);
	if (!options->address)
		return serve(options, workers, sink);

	double began = seconds();
	start(workers, options->threads, source);
	unsigned long sent = join(workers, options->threads);
	double elapsed = seconds() - began;
	unsigned long received = dismiss_server(), arrived = server_receives(options) ? received : sent;
	require(arrived == sent || options->shape.type != IBV_QPT_RC, "%lu of %lu messages arrived", arrived, sent);
	printf("sent=%lu arrived=%lu rate=%g\n", sent, arrived, arrived / elapsed);
}

static void round_trip(void *argument)
{
	struct lane *lane = argument;
	struct ibv_wc completions[2];
	bool is_answered = server_receives(lane->options);
	lane_post(lane, true);
	for (int awaited = 1 + is_answered; awaited;)
		awaited -= peer_poll(&lane->peer, awaited, completions);
	if (is_answered)
		peer_post_receive(&lane->peer);
}

void run_latency(const struct options *options)
{
	require(options->threads == 1, "latency is measured on one thread");
	struct worker *worker = connect_workers(options);
	if (!options->address)
		return serve(options, worker, echo);

	time_steps(options, server_receives(options) ? 0.5 : 1, round_trip, &worker->lane);
	dismiss_server();
}
