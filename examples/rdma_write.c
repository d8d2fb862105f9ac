/*
 * The smallest complete verbs program: it connects two reliable QPs, writes a string from one buffer into another with
 * RDMA WRITE, and waits for both completions.
 *
 *     cc -o rdma_write rdma_write.c -libverbs
 *     softverbs run -- ./rdma_write
 *
 * Both QPs are in this process. Two processes would do the same, after telling each other their `struct address` and
 * the destination's address and key, over TCP for instance.
 */
#include <arpa/inet.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PORT 1
#define GID_INDEX 0
#define FIRST_PSN 0

/* What a QP must know about its peer. */
struct address {
	union ibv_gid gid;
	uint32_t qpn;
};

/* Verbs either return an errno, or return NULL and set errno. */
static void check(int error, const char *what)
{
	if (error) {
		fprintf(stderr, "cannot %s: %s\n", what, strerror(error));
		exit(1);
	}
}

static void *created(void *object, const char *what)
{
	check(object ? 0 : errno, what);
	return object;
}

static struct ibv_context *open_first_device(void)
{
	struct ibv_device **devices = created(ibv_get_device_list(NULL), "list the RDMA devices");
	check(devices[0] ? 0 : ENODEV, "find an RDMA device");
	struct ibv_context *context = created(ibv_open_device(devices[0]), "open the device");
	ibv_free_device_list(devices);
	return context;
}

static struct ibv_qp *create_qp(struct ibv_pd *pd, struct ibv_cq *cq)
{
	struct ibv_qp_init_attr attr = {
		.qp_type = IBV_QPT_RC,
		.send_cq = cq,
		.recv_cq = cq,
		.cap = { .max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1 },
	};
	return created(ibv_create_qp(pd, &attr), "create a QP");
}

/* A QP goes from RESET through INIT and "ready to receive" to "ready to send". */
static void connect_qp(struct ibv_qp *qp, struct address peer)
{
	struct ibv_qp_attr init = {
		.qp_state = IBV_QPS_INIT,
		.port_num = PORT,
		.qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
	};
	check(ibv_modify_qp(qp, &init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
	      "move to INIT");

	struct ibv_qp_attr rtr = {
		.qp_state = IBV_QPS_RTR,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = peer.qpn,
		.rq_psn = FIRST_PSN,
		.min_rnr_timer = 12, /* 0.64 ms */
		/* RoCE addresses are always global. */
		.ah_attr = {
			.is_global = 1,
			.port_num = PORT,
			.grh = { .dgid = peer.gid, .sgid_index = GID_INDEX, .hop_limit = 64 },
		},
	};
	check(ibv_modify_qp(qp, &rtr,
			    IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				    IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
	      "move to RTR");

	struct ibv_qp_attr rts = {
		.qp_state = IBV_QPS_RTS,
		.sq_psn = FIRST_PSN,
		.timeout = 14, /* 67 ms */
		.retry_cnt = 7,
		.rnr_retry = 7, /* for ever */
	};
	check(ibv_modify_qp(qp, &rts,
			    IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				    IBV_QP_MAX_QP_RD_ATOMIC),
	      "move to RTS");
}

static struct ibv_wc next_completion(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	int found;
	while ((found = ibv_poll_cq(cq, 1, &wc)) == 0)
		continue;
	if (found < 0 || wc.status != IBV_WC_SUCCESS) {
		fprintf(stderr, "a request failed: %s\n", found < 0 ? "cannot poll" : ibv_wc_status_str(wc.status));
		exit(1);
	}
	return wc;
}

int main(void)
{
	static char source[] = "Hello over RDMA", destination[sizeof(source)];

	struct ibv_context *context = open_first_device();
	struct ibv_pd *pd = created(ibv_alloc_pd(context), "allocate a protection domain");
	struct ibv_cq *cq = created(ibv_create_cq(context, 4, NULL, NULL, 0), "create a completion queue");
	struct ibv_mr *source_mr = created(ibv_reg_mr(pd, source, sizeof(source), 0), "register the source");
	struct ibv_mr *destination_mr = created(
		ibv_reg_mr(pd, destination, sizeof(destination), IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE),
		"register the destination");

	union ibv_gid gid;
	check(ibv_query_gid(context, PORT, GID_INDEX, &gid) ? errno : 0, "read the port's address");
	struct ibv_qp *writer = create_qp(pd, cq), *reader = create_qp(pd, cq);
	connect_qp(writer, (struct address){ gid, reader->qp_num });
	connect_qp(reader, (struct address){ gid, writer->qp_num });

	/* A write with an immediate value completes a receive, which tells the reader that the data is there. */
	struct ibv_recv_wr receive = { 0 }, *bad_receive;
	check(ibv_post_recv(reader, &receive, &bad_receive), "post the receive");

	struct ibv_sge data = { .addr = (uintptr_t)source, .length = sizeof(source), .lkey = source_mr->lkey };
	struct ibv_send_wr *bad_write, write = {
		.opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
		.send_flags = IBV_SEND_SIGNALED,
		.sg_list = &data,
		.num_sge = 1,
		.imm_data = htonl(42),
		.wr.rdma = { .remote_addr = (uintptr_t)destination, .rkey = destination_mr->rkey },
	};
	check(ibv_post_send(writer, &write, &bad_write), "post the write");

	/* Completions of different QPs come in either order. */
	for (int pending = 2; pending > 0; pending--) {
		struct ibv_wc wc = next_completion(cq);
		if (wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM)
			printf("received \"%s\" with immediate %u\n", destination, ntohl(wc.imm_data));
	}

	check(ibv_destroy_qp(writer), "destroy the writer");
	check(ibv_destroy_qp(reader), "destroy the reader");
	check(ibv_dereg_mr(source_mr), "deregister the source");
	check(ibv_dereg_mr(destination_mr), "deregister the destination");
	check(ibv_destroy_cq(cq), "destroy the completion queue");
	check(ibv_dealloc_pd(pd), "free the protection domain");
	check(ibv_close_device(context) ? errno : 0, "close the device");
	return 0;
}
