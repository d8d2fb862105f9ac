/* The measurements that perftest cannot make. main.c explains their use. */
#pragma once

#include "peer.h"

enum operation { OP_SEND, OP_SEND_INV, OP_WRITE, OP_READ, OP_FETCH_ADD, OP_ATOMIC_WRITE, OP_FLUSH, OP_BIND };

struct options {
	const char *address; /* of the server; NULL in the server itself */
	const char *port;
	enum operation op;
	struct shape shape;
	double seconds;
	unsigned long count; /* ends a run after this many messages, if its time has not */
	unsigned threads, idle_qps, idle_mrs;
	bool gated;
};

/* post.c */

struct lane {
	struct peer peer;
	const struct options *options;
	struct ibv_mw *window;
	uint32_t window_key;
};

void lane_connect(struct lane *lane, const struct options *options);
/* Posts the operation once. */
void lane_post(struct lane *lane, bool signalled);
/* Answers a message whose immediate data, if it had any, was `key`. */
void lane_answer(struct lane *lane, uint32_t key);

/* samples.c */

/* Repeats `step` until the options end the run, and prints how long it took, times `share`. */
void time_steps(const struct options *options, double share, void (*step)(void *), void *argument);

/* traffic.c */

void run_stream(const struct options *options);
void run_latency(const struct options *options);

/* footprint.c */

void create_idle_objects(const struct options *options);
void run_idle(const struct options *options);
void run_qp_memory(const struct options *options);
void run_mesh(const struct options *options);
void run_registration(const struct options *options);
