/*
 * A program with three bugs, which docs/testing.md finds and fixes. Do not copy from it: rdma_write.c is correct.
 *
 *     cc -o broken_log broken_log.c -libverbs
 *     softverbs run -- ./broken_log
 *
 * It appends four records to a log with RDMA WRITE, through a QP that is connected to itself, and prints the log.
 */
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PORT 1
#define RECORDS 4
#define RECORD_SIZE 32

static char record[RECORD_SIZE], records[RECORDS][RECORD_SIZE];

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

static void connect_to_itself(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr = {
		.port_num = PORT,
		.qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = qp->qp_num,
		.ah_attr = { .is_global = 1, .port_num = PORT, .grh.hop_limit = 64 },
		.timeout = 14,
		.retry_cnt = 7,
	};
	check(ibv_query_gid(qp->context, PORT, 0, &attr.ah_attr.grh.dgid) ? errno : 0, "read the port's address");

	int path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
	int to_init = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
	int to_rtr = path | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC;
	int to_rts = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;

	attr.qp_state = IBV_QPS_INIT;
	check(ibv_modify_qp(qp, &attr, IBV_QP_STATE | to_init), "move to INIT");
	attr.qp_state = IBV_QPS_RTR;
	check(ibv_modify_qp(qp, &attr, IBV_QP_STATE | to_rtr), "move to RTR");
	attr.qp_state = IBV_QPS_RTS;
	check(ibv_modify_qp(qp, &attr, IBV_QP_STATE | to_rts), "move to RTS");
}

static void append(struct ibv_qp *qp, struct ibv_mr *source, struct ibv_mr *log, int index)
{
	snprintf(record, sizeof(record), "record %d", index);
	struct ibv_sge data = { .addr = (uintptr_t)record, .length = sizeof(record), .lkey = source->lkey };
	struct ibv_send_wr *bad, write = {
		.wr_id = index,
		.opcode = IBV_WR_RDMA_WRITE,
		.send_flags = IBV_SEND_SIGNALED,
		.sg_list = &data,
		.num_sge = 1,
		.wr.rdma = { .remote_addr = (uintptr_t)records[index], .rkey = log->rkey },
	};
	check(ibv_post_send(qp, &write, &bad), "post a write");
}

static void await_completion(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	int found;
	while ((found = ibv_poll_cq(cq, 1, &wc)) == 0)
		continue;
	if (found < 0 || wc.status != IBV_WC_SUCCESS) {
		fprintf(stderr, "a write failed: %s\n", found < 0 ? "cannot poll" : ibv_wc_status_str(wc.status));
		exit(1);
	}
}

int main(void)
{
	struct ibv_device **devices = created(ibv_get_device_list(NULL), "list the RDMA devices");
	check(devices[0] ? 0 : ENODEV, "find an RDMA device");
	struct ibv_context *context = created(ibv_open_device(devices[0]), "open the device");
	struct ibv_pd *pd = created(ibv_alloc_pd(context), "allocate a protection domain");
	struct ibv_cq *cq = created(ibv_create_cq(context, RECORDS, NULL, NULL, 0), "create a completion queue");

	int writable = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
	struct ibv_mr *source = created(ibv_reg_mr(pd, record, sizeof(record), 0), "register the record");
	struct ibv_mr *log = created(ibv_reg_mr(pd, records, sizeof(record), writable), "register the log");

	struct ibv_qp_init_attr init = {
		.qp_type = IBV_QPT_RC,
		.send_cq = cq,
		.recv_cq = cq,
		.cap = { .max_send_wr = RECORDS, .max_send_sge = 1 },
	};
	struct ibv_qp *qp = created(ibv_create_qp(pd, &init), "create a QP");
	connect_to_itself(qp);

	for (int i = 0; i < RECORDS; i++)
		append(qp, source, log, i);
	for (int i = 0; i < RECORDS; i++)
		await_completion(cq);

	for (int i = 0; i < RECORDS; i++)
		puts(records[i]);

	check(ibv_destroy_qp(qp), "destroy the QP");
	check(ibv_dereg_mr(source), "deregister the record");
	check(ibv_dereg_mr(log), "deregister the log");
	check(ibv_destroy_cq(cq), "destroy the completion queue");
	check(ibv_dealloc_pd(pd), "free the protection domain");
	check(ibv_close_device(context) ? errno : 0, "close the device");
	ibv_free_device_list(devices);
	return 0;
}
