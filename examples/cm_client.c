/*
 * An rdma_cm client: it sends one message to cm_server.c and prints the answer.
 *
 *     cc -o cm_client cm_client.c -lrdmacm -libverbs
 *     softverbs run -- ./cm_client 127.0.0.1 7471 hello
 *
 * Each step of connecting is a call, followed by an event that says how it went.
 */
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MESSAGE_SIZE 256
#define TIMEOUT_MS 2000

static void check(int failed, const char *what)
{
	if (failed) {
		perror(what);
		exit(1);
	}
}

static void await_event(struct rdma_event_channel *channel, enum rdma_cm_event_type expected)
{
	struct rdma_cm_event *event;
	check(rdma_get_cm_event(channel, &event), "rdma_get_cm_event");
	if (event->event != expected) {
		fprintf(stderr, "got %s with status %d\n", rdma_event_str(event->event), event->status);
		exit(1);
	}
	rdma_ack_cm_event(event);
}

static void check_completion(const struct ibv_wc *completion)
{
	if (completion->status != IBV_WC_SUCCESS) {
		fprintf(stderr, "a request failed: %s\n", ibv_wc_status_str(completion->status));
		exit(1);
	}
}

int main(int argc, char **argv)
{
	if (argc != 4 || strlen(argv[3]) > MESSAGE_SIZE) {
		fprintf(stderr, "usage: %s HOST PORT MESSAGE (of at most %d bytes)\n", argv[0], MESSAGE_SIZE);
		return 2;
	}
	struct rdma_addrinfo *server, hints = { .ai_port_space = RDMA_PS_TCP };
	if (rdma_getaddrinfo(argv[1], argv[2], &hints, &server)) {
		fprintf(stderr, "cannot find port %s of %s\n", argv[2], argv[1]);
		return 1;
	}

	/* Resolving the address picks the device, which the QP and the memory region then belong to. */
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id *id;
	check(!channel, "rdma_create_event_channel");
	check(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP), "rdma_create_id");
	check(rdma_resolve_addr(id, NULL, server->ai_dst_addr, TIMEOUT_MS), "rdma_resolve_addr");
	rdma_freeaddrinfo(server);
	await_event(channel, RDMA_CM_EVENT_ADDR_RESOLVED);
	check(rdma_resolve_route(id, TIMEOUT_MS), "rdma_resolve_route");
	await_event(channel, RDMA_CM_EVENT_ROUTE_RESOLVED);

	/* Given no CQs, librdmacm makes them. */
	struct ibv_qp_init_attr qp = {
		.qp_type = IBV_QPT_RC,
		.cap = { .max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1 },
	};
	check(rdma_create_qp(id, NULL, &qp), "rdma_create_qp");
	static struct {
		char question[MESSAGE_SIZE], answer[MESSAGE_SIZE];
	} buffers;
	struct ibv_mr *mr = rdma_reg_msgs(id, &buffers, sizeof buffers);
	check(!mr, "rdma_reg_msgs");
	check(rdma_post_recv(id, NULL, buffers.answer, MESSAGE_SIZE, mr), "rdma_post_recv");
	check(rdma_connect(id, NULL), "rdma_connect");
	await_event(channel, RDMA_CM_EVENT_ESTABLISHED);

	struct ibv_wc completion;
	size_t len = strlen(argv[3]);
	memcpy(buffers.question, argv[3], len);
	check(rdma_post_send(id, NULL, buffers.question, len, mr, IBV_SEND_SIGNALED), "rdma_post_send");
	check(rdma_get_send_comp(id, &completion) < 0, "rdma_get_send_comp");
	check_completion(&completion);
	check(rdma_get_recv_comp(id, &completion) < 0, "rdma_get_recv_comp");
	check_completion(&completion);
	printf("%.*s\n", (int)completion.byte_len, buffers.answer);

	/* The server hangs up once its answer is acknowledged, and waits for us to do the same. */
	await_event(channel, RDMA_CM_EVENT_DISCONNECTED);
	check(rdma_disconnect(id), "rdma_disconnect");
	rdma_destroy_qp(id);
	rdma_dereg_mr(mr);
	rdma_destroy_id(id);
	rdma_destroy_event_channel(channel);
	return 0;
}
