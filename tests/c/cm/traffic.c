/* Just enough data to show that a connection works. */
#include "cm.h"
#include <fcntl.h>

static struct ibv_cq *cq;

struct ibv_qp_init_attr qp_template(struct rdma_cm_id *id)
{
	if (!cq) {
		struct ibv_comp_channel *channel = ibv_create_comp_channel(id->verbs);
		CHECK(channel && !fcntl(channel->fd, F_SETFL, O_NONBLOCK));
		CHECK((cq = ibv_create_cq(id->verbs, 8192, NULL, channel, 0)));
		CHECK(!ibv_req_notify_cq(cq, 0));
	}
	return (struct ibv_qp_init_attr){
		.qp_type = id->qp_type,
		.send_cq = cq,
		.recv_cq = cq,
		.sq_sig_all = 1,
		.cap = { .max_send_wr = 8, .max_recv_wr = 2, .max_send_sge = 1, .max_recv_sge = 1 },
	};
}

void post_receive(struct ibv_qp *qp)
{
	/* A datagram needs room for its GRH. */
	static char grh[40];
	struct ibv_sge sge = { (uintptr_t)grh, sizeof grh, 0 };
	struct ibv_recv_wr request = { .wr_id = (uintptr_t)qp, .sg_list = &sge }, *bad;
	if (qp->qp_type == IBV_QPT_UD) {
		struct ibv_mr *mr = ibv_reg_mr(qp->pd, grh, sizeof grh, IBV_ACCESS_LOCAL_WRITE);
		CHECK(mr);
		sge.lkey = mr->lkey;
		request.num_sge = 1;
	}
	CHECK(!ibv_post_recv(qp, &request, &bad));
}

void give_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr attr = qp_template(id);
	CHECK(!rdma_create_qp(id, NULL, &attr));
	post_receive(id->qp);
}

void destroy(struct rdma_cm_id *id)
{
	if (id->qp)
		rdma_destroy_qp(id);
	CHECK(!rdma_destroy_id(id));
}

void send_number(struct ibv_qp *qp, uint32_t number)
{
	struct ibv_send_wr request = { .opcode = IBV_WR_SEND_WITH_IMM, .imm_data = number }, *bad;
	CHECK(!ibv_post_send(qp, &request, &bad));
}

int message_fd(void)
{
	return cq ? cq->channel->fd : -1;
}

bool poll_message(struct ibv_wc *message)
{
	struct ibv_cq *signalled;
	void *context;
	if (!cq)
		return false;
	while (!ibv_get_cq_event(cq->channel, &signalled, &context)) {
		ibv_ack_cq_events(cq, 1);
		CHECK(!ibv_req_notify_cq(cq, 0));
	}
	while (ibv_poll_cq(cq, 1, message) == 1) {
		CHECK(message->status == IBV_WC_SUCCESS || message->status == IBV_WC_WR_FLUSH_ERR);
		if (message->status == IBV_WC_SUCCESS && message->opcode == IBV_WC_RECV)
			return true;
	}
	return false;
}

struct ibv_wc await_message(void)
{
	struct ibv_wc message;
	while (!poll_message(&message))
		readable(message_fd(), -1);
	return message;
}
