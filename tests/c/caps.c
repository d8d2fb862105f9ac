/*
 * caps limits | qp SEND_WR RECV_WR SEND_SGE RECV_SGE INLINE | cq CQE | srq WR SGE
 *
 * Prints the sizes that were granted, in the same order, or the errno. Fails unless the object reports those sizes when
 * queried and holds exactly that much.
 */
#include "loopback.h"

#include <poll.h>

static struct ibv_pd *pd;
static char memory[1 << 16];
static struct ibv_sge sges[1024];

static void *unless_refused(void *object)
{
	if (!object) {
		printf("errno %d\n", errno);
		exit(0);
	}
	return object;
}

static int post_send(struct ibv_qp *qp, int sge_count, int inline_size)
{
	struct ibv_sge data = { (uintptr_t)memory, inline_size, 0 };
	struct ibv_send_wr *bad, wr = { .opcode = IBV_WR_SEND, .sg_list = sges, .num_sge = sge_count };
	if (inline_size)
		wr = (struct ibv_send_wr){ .opcode = IBV_WR_SEND, .sg_list = &data, .num_sge = 1, .send_flags = IBV_SEND_INLINE };
	return ibv_post_send(qp, &wr, &bad);
}

static int post_recv(struct ibv_qp *qp, struct ibv_srq *srq, int sge_count)
{
	struct ibv_recv_wr *bad, wr = { .sg_list = sges, .num_sge = sge_count };
	return srq ? ibv_post_srq_recv(srq, &wr, &bad) : ibv_post_recv(qp, &wr, &bad);
}

static void fill_receive_queue(struct ibv_qp *qp, struct ibv_srq *srq, unsigned depth, unsigned sge_count)
{
	CHECK(!depth || post_recv(qp, srq, sge_count + 1) == EINVAL);
	for (unsigned i = 0; i < depth; i++)
		CHECK(!post_recv(qp, srq, sge_count));
	CHECK(post_recv(qp, srq, 0) == ENOMEM);
}

static struct ibv_qp *create_qp(struct ibv_cq *cq, struct ibv_qp_cap *cap)
{
	struct ibv_qp_init_attr attr = { .qp_type = IBV_QPT_RC, .send_cq = cq, .recv_cq = cq, .cap = *cap };
	struct ibv_qp *qp = unless_refused(ibv_create_qp(pd, &attr));
	*cap = attr.cap;
	connect_to_itself(qp);
	return qp;
}

static void try_qp(struct ibv_qp_cap asked)
{
	struct ibv_cq *cq = ibv_create_cq(pd->context, 1, NULL, NULL, 0);
	struct ibv_qp_cap cap = asked;
	struct ibv_qp *sender = create_qp(cq, &cap), *receiver = create_qp(cq, &asked);
	printf("%u %u %u %u %u\n", cap.max_send_wr, cap.max_recv_wr, cap.max_send_sge, cap.max_recv_sge,
	       cap.max_inline_data);

	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;
	CHECK(!ibv_query_qp(sender, &attr, IBV_QP_CAP, &init));
	CHECK(!memcmp(&attr.cap, &cap, sizeof(cap)) && !memcmp(&init.cap, &cap, sizeof(cap)));

	fill_receive_queue(receiver, NULL, cap.max_recv_wr, cap.max_recv_sge);
	/* The sender has no receives, so its sends to itself stay queued. */
	if (cap.max_send_wr) {
		CHECK(post_send(sender, cap.max_send_sge + 1, 0) == EINVAL);
		CHECK(post_send(sender, 1, cap.max_inline_data + 1) == EINVAL);
	}
	for (unsigned i = 0; i < cap.max_send_wr; i++)
		CHECK(!post_send(sender, cap.max_send_sge, i == 1 ? cap.max_inline_data : 0));
	CHECK(post_send(sender, 0, 0) == ENOMEM);
}

/* Each receive that is posted to a failed QP completes at once, as flushed. */
static void complete(struct ibv_qp *qp, int count)
{
	for (int i = 0; i < count; i++)
		CHECK(!post_recv(qp, NULL, 0));
}

static void try_cq(int asked)
{
	struct ibv_cq *cq = unless_refused(ibv_create_cq(pd->context, asked, NULL, NULL, 0));
	printf("%d\n", cq->cqe);
	if (cq->cqe > 4096)
		return;

	struct ibv_qp *qp = create_qp(cq, &(struct ibv_qp_cap){ .max_recv_wr = cq->cqe + 1 });
	CHECK(!ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	struct pollfd events = { .fd = pd->context->async_fd, .events = POLLIN };
	complete(qp, cq->cqe);
	CHECK(poll(&events, 1, 0) == 0);
	static struct ibv_wc completions[4096];
	CHECK(ibv_poll_cq(cq, cq->cqe, completions) == cq->cqe);

	complete(qp, cq->cqe + 1);
	struct ibv_async_event event;
	CHECK(!ibv_get_async_event(pd->context, &event) && event.event_type == IBV_EVENT_CQ_ERR);
}

static void try_srq(struct ibv_srq_attr asked)
{
	struct ibv_srq_init_attr init = { .attr = asked };
	struct ibv_srq *srq = unless_refused(ibv_create_srq(pd, &init));
	printf("%u %u\n", init.attr.max_wr, init.attr.max_sge);

	struct ibv_srq_attr attr;
	CHECK(!ibv_query_srq(srq, &attr) && attr.max_wr == init.attr.max_wr && attr.max_sge == init.attr.max_sge);
	fill_receive_queue(NULL, srq, attr.max_wr, attr.max_sge);
}

static void print_limits(void)
{
	struct ibv_device_attr attr;
	CHECK(!ibv_query_device(pd->context, &attr));
	printf("%d %d %d %d %d %d\n", attr.max_qp_wr, attr.max_sge, attr.max_cqe, attr.max_srq_wr, attr.max_srq_sge,
	       attr.max_qp_rd_atom);
}

int main(int argc, char **argv)
{
	unsigned n[5] = { 0 };
	CHECK(argc >= 2 && argc <= 7);
	for (int i = 2; i < argc; i++)
		n[i - 2] = strtoul(argv[i], NULL, 0);

	pd = open_pd();
	struct ibv_mr *mr = ibv_reg_mr(pd, memory, sizeof(memory), IBV_ACCESS_LOCAL_WRITE);
	CHECK(mr);
	for (size_t i = 0; i < sizeof(sges) / sizeof(*sges); i++)
		sges[i] = (struct ibv_sge){ (uintptr_t)memory + i, 1, mr->lkey };

	if (!strcmp(argv[1], "qp"))
		try_qp((struct ibv_qp_cap){ n[0], n[1], n[2], n[3], n[4] });
	else if (!strcmp(argv[1], "cq"))
		try_cq(n[0]);
	else if (!strcmp(argv[1], "srq"))
		try_srq((struct ibv_srq_attr){ .max_wr = n[0], .max_sge = n[1] });
	else
		print_limits();
	return 0;
}
