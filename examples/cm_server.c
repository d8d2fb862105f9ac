/*
 * An rdma_cm server: it answers each client's message with the same text in capitals. cm_client.c is its client.
 *
 *     cc -o cm_server cm_server.c -lrdmacm -libverbs
 *     softverbs run -- ./cm_server 7471
 *
 * It uses librdmacm's synchronous calls, and so serves one client at a time. cm_client.c shows the event channel.
 */
#include <ctype.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>

#define MESSAGE_SIZE 256

static void check(int failed, const char *what)
{
	if (failed) {
		perror(what);
		exit(1);
	}
}

/* Returns non-zero if the exchange fails. A real server would also watch for DISCONNECTED while it waits. */
static int converse(struct rdma_cm_id *client, char *message, struct ibv_mr *mr)
{
	/* The receive is posted first, because the client may send as soon as we accept. */
	check(rdma_post_recv(client, NULL, message, MESSAGE_SIZE, mr), "rdma_post_recv");
	struct ibv_wc completion;
	if (rdma_accept(client, NULL) || rdma_get_recv_comp(client, &completion) < 0 || completion.status)
		return -1;

	int len = completion.byte_len;
	printf("received \"%.*s\"\n", len, message);
	fflush(stdout);
	for (int i = 0; i < len; i++)
		message[i] = toupper((unsigned char)message[i]);
	check(rdma_post_send(client, NULL, message, len, mr, IBV_SEND_SIGNALED), "rdma_post_send");
	if (rdma_get_send_comp(client, &completion) < 0 || completion.status)
		return -1;
	return rdma_disconnect(client);
}

int main(int argc, char **argv)
{
	if (argc != 2) {
		fprintf(stderr, "usage: %s PORT\n", argv[0]);
		return 2;
	}

	/* The IPv6 wildcard takes IPv4 clients too. Each client's id will come with a QP like this one. */
	struct rdma_addrinfo *address, hints = { .ai_flags = RAI_PASSIVE, .ai_port_space = RDMA_PS_TCP };
	struct ibv_qp_init_attr qp = {
		.cap = { .max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1 },
	};
	struct rdma_cm_id *listener;
	if (rdma_getaddrinfo("::", argv[1], &hints, &address)) {
		fprintf(stderr, "%s is not a port\n", argv[1]);
		return 2;
	}
	check(rdma_create_ep(&listener, address, NULL, &qp), "rdma_create_ep");
	rdma_freeaddrinfo(address);
	check(rdma_listen(listener, 16), "rdma_listen");

	for (;;) {
		static char message[MESSAGE_SIZE];
		struct rdma_cm_id *client;
		check(rdma_get_request(listener, &client), "rdma_get_request");
		struct ibv_mr *mr = rdma_reg_msgs(client, message, sizeof message);
		check(!mr, "rdma_reg_msgs");
		if (converse(client, message, mr))
			fprintf(stderr, "lost a client\n");
		rdma_dereg_mr(mr);
		rdma_destroy_ep(client);
	}
}
