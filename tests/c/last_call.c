/*
 * last_call send|write ENDING [ADDRESS]
 *
 * A server echoes the messages of a client, which is given its address, for long enough that the device takes every
 * shortcut it has. One more follows: a SEND, or a WRITE for which the server watches its memory. Then it does ENDING at
 * once, with no other verbs call:
 *   exit, _exit, exec, kill   ends in that way
 *   wait                      waits for the end of its input
 *   burst                     posts many small messages, and then waits likewise
 * The client succeeds if its last message completes, and if the burst arrives.
 */
#include "workload/peer.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define ROUND_TRIPS 300
#define BURST 20

static struct peer peer;
static unsigned completed, received;

static void post_one(enum ibv_wr_opcode opcode)
{
	struct ibv_send_wr *bad, request = {
		.opcode = opcode, .sg_list = peer.outgoing, .num_sge = 1, .send_flags = IBV_SEND_SIGNALED,
		.wr.rdma = { peer.remote.address, peer.remote.rkey },
	};
	must(ibv_post_send(peer.qp, &request, &bad));
}

static void poll_until(const unsigned *counter, unsigned value)
{
	struct ibv_wc completion;
	while (*counter < value)
		if (peer_poll(&peer, 1, &completion))
			++*(completion.opcode == IBV_WC_RECV ? &received : &completed);
}

static void end_by(const char *ending)
{
	if (!strcmp(ending, "exit"))
		exit(0);
	if (!strcmp(ending, "_exit"))
		_exit(0);
	if (!strcmp(ending, "exec"))
		must(execlp("cat", "cat", NULL));
	if (!strcmp(ending, "kill"))
		kill(getpid(), SIGKILL);
	if (!strcmp(ending, "burst"))
		for (int sent = 0; sent < BURST; sent++)
			post_one(IBV_WR_SEND);
	else
		require(!strcmp(ending, "wait"), "there is no such ending");
	while (getchar() != EOF)
		;
}

int main(int argc, char **argv)
{
	_Static_assert(ROUND_TRIPS + BURST < QUEUE_DEPTH, "receives are posted only once");
	require(argc > 2, "usage: last_call send|write ENDING [ADDRESS]");
	const char *ending = argv[2], *address = argv[3];
	bool writes = !strcmp(argv[1], "write");
	report_begin(ending);
	meet(address, "18515");
	peer_connect(&peer, (struct shape){ .type = IBV_QPT_RC, .size = 8, .sges = 1 });

	for (unsigned round = 1; round <= ROUND_TRIPS; round++) {
		if (address)
			post_one(IBV_WR_SEND);
		poll_until(&received, round);
		if (!address)
			post_one(IBV_WR_SEND);
	}
	if (!address) {
		if (writes)
			while (!*(volatile char *)(uintptr_t)peer.own.address)
				;
		else
			poll_until(&received, ROUND_TRIPS + 1);
		end_by(ending);
		return 0;
	}
	poll_until(&completed, ROUND_TRIPS);
	*(char *)peer.mr->addr = 1;
	post_one(writes ? IBV_WR_RDMA_WRITE : IBV_WR_SEND);
	poll_until(&completed, ROUND_TRIPS + 1);
	poll_until(&received, ROUND_TRIPS + (strcmp(ending, "burst") ? 0 : BURST));
	printf("completed=%u received=%u\n", completed, received);
	return 0;
}
