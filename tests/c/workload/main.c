/*
 * workload MODE [KEY=VALUE...] [ADDRESS]
 *
 * These modes take two programs: a server, and a client with the same words and the server's address.
 *   stream     messages a second, counted where they arrive
 *   latency    half a round trip for SENDs, and from post to completion for the rest
 *   idle       what a connected device costs once its traffic has ended
 * These take one:
 *   qp-memory  bytes for each of `count` connected QPs
 *   mesh       shared memory when `count` processes have all written to each other
 *   reg-mr     ibv_reg_mr and ibv_dereg_mr of `size` resident bytes
 *
 * The figures are printed as NAME=VALUE, with times in microseconds.
 */
#include "workload.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#define LENGTH(array) (sizeof(array) / sizeof(*(array)))
#define CHOOSE(word, names) choose(word, names, LENGTH(names))

static const char *const mode_names[] = { "stream", "latency", "idle", "qp-memory", "mesh", "reg-mr" };
static void (*const modes[])(const struct options *) = {
	run_stream, run_latency, run_idle, run_qp_memory, run_mesh, run_registration,
};
static const char *const operations[] = {
	[OP_SEND] = "send",	      [OP_SEND_INV] = "send-inv",	  [OP_WRITE] = "write", [OP_READ] = "read",
	[OP_FETCH_ADD] = "fetch-add", [OP_ATOMIC_WRITE] = "atomic-write", [OP_FLUSH] = "flush", [OP_BIND] = "bind",
};
static const char *const qp_types[] = { [IBV_QPT_RC] = "rc", [IBV_QPT_UC] = "uc", [IBV_QPT_UD] = "ud" };
static const char *const interfaces[] = { "classic", "extended" };

static unsigned choose(const char *word, const char *const *names, size_t count)
{
	for (unsigned index = 0; index < count; index++)
		if (names[index] && !strcmp(word, names[index]))
			return index;
	fail("\"%s\" is not one of the choices", word);
}

static double number(const char *text, double least, double most)
{
	char *end;
	double value = strtod(text, &end);
	require(end != text && !*end && value >= least && value <= most, "\"%s\" is not from %g to %g", text, least, most);
	return value;
}

static void set(struct options *options, const char *key, const char *value)
{
	if (!strcmp(key, "op"))
		options->op = CHOOSE(value, operations);
	else if (!strcmp(key, "qp"))
		options->shape.type = CHOOSE(value, qp_types);
	else if (!strcmp(key, "verbs"))
		options->shape.extended_ops = CHOOSE(value, interfaces) ? IBV_QP_EX_WITH_SEND : 0;
	else if (!strcmp(key, "size"))
		options->shape.size = number(value, 1, 1u << 31);
	else if (!strcmp(key, "sges"))
		options->shape.sges = number(value, 1, MAX_SGES);
	else if (!strcmp(key, "inline"))
		options->shape.inline_data = number(value, 0, 1);
	else if (!strcmp(key, "seconds"))
		options->seconds = number(value, 0, 3600);
	else if (!strcmp(key, "count"))
		options->count = number(value, 1, UINT_MAX);
	else if (!strcmp(key, "threads"))
		options->threads = number(value, 1, 64);
	else if (!strcmp(key, "idle-qps"))
		options->idle_qps = number(value, 0, UINT_MAX);
	else if (!strcmp(key, "idle-mrs"))
		options->idle_mrs = number(value, 0, UINT_MAX);
	else if (!strcmp(key, "gated")) /* the client waits for a line of input, so that several can start together */
		options->gated = number(value, 0, 1);
	else if (!strcmp(key, "port"))
		options->port = value;
	else
		fail("there is no key \"%s\"", key);
}

int main(int argc, char **argv)
{
	struct options options = {
		.port = "18515",
		.shape = { .type = IBV_QPT_RC, .size = 8, .sges = 1 },
		.seconds = 1,
		.count = ULONG_MAX,
		.threads = 1,
	};
	require(argc > 1, "usage: workload MODE [KEY=VALUE...] [ADDRESS]");
	report_begin(argv[1]);
	for (char **word = argv + 2; *word; word++) {
		char *value = *word, *key = strsep(&value, "=");
		if (value)
			set(&options, key, value);
		else
			options.address = key;
	}
	modes[CHOOSE(argv[1], mode_names)](&options);
	return 0;
}
