/* reject server|client ADDRESS: the server refuses one connection, and the client prints the reason that it gets. */
#include "loopback.h"

#include <rdma/rdma_cma.h>

static const char excuse[] = "not today";

int main(int argc, char **argv)
{
	CHECK(argc == 3);
	int server = !strcmp(argv[1], "server");
	struct rdma_addrinfo *address, hints = { .ai_flags = server ? RAI_PASSIVE : 0, .ai_port_space = RDMA_PS_TCP };
	struct ibv_qp_init_attr qp = { .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1, 0 } };
	struct rdma_cm_id *id, *request;
	CHECK(!rdma_getaddrinfo(argv[2], "7471", &hints, &address) && !rdma_create_ep(&id, address, NULL, &qp));

	if (server) {
		CHECK(!rdma_listen(id, 1) && !rdma_get_request(id, &request));
		CHECK(!rdma_reject(request, excuse, sizeof(excuse)));
		rdma_destroy_ep(request);
	} else {
		CHECK(rdma_connect(id, NULL) && errno == ECONNREFUSED && id->event->event == RDMA_CM_EVENT_REJECTED);
		printf("reason %d: %.20s\n", id->event->status, (const char *)id->event->param.conn.private_data);
	}
	rdma_destroy_ep(id);
	return 0;
}
