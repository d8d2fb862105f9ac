/* Prints the number of a UD QP, and then each message that it receives, until standard input closes. */
#include "loopback.h"

#include <poll.h>

#define QKEY 0x11223344
#define RECEIVES 64

static struct {
	struct ibv_grh grh;
	char text[88];
} slots[RECEIVES];

int main(void)
{
	setlinebuf(stdout);
	struct ibv_pd *pd = open_pd();
	struct ibv_mr *mr = ibv_reg_mr(pd, slots, sizeof(slots), IBV_ACCESS_LOCAL_WRITE);
	struct ibv_cq *cq = ibv_create_cq(pd->context, RECEIVES, NULL, NULL, 0);
	CHECK(mr && cq);
	struct ibv_qp_init_attr init = { .qp_type = IBV_QPT_UD, .send_cq = cq, .recv_cq = cq, .cap = { 1, RECEIVES, 1, 1, 0 } };
	struct ibv_qp *qp = ibv_create_qp(pd, &init);
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY };
	CHECK(qp && !ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
	for (int i = 0; i < RECEIVES; i++) {
		struct ibv_sge sge = { (uintptr_t)&slots[i], sizeof(slots[i]), mr->lkey };
		struct ibv_recv_wr *bad, wr = { .wr_id = i, .sg_list = &sge, .num_sge = 1 };
		CHECK(!ibv_post_recv(qp, &wr, &bad));
	}
	attr.qp_state = IBV_QPS_RTR;
	CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE));
	printf("qpn %u\n", qp->qp_num);

	unsigned received = 0;
	for (int closed = 0; !closed;) {
		closed = poll(&(struct pollfd){ .fd = 0, .events = POLLIN }, 1, 5);
		for (struct ibv_wc wc; ibv_poll_cq(cq, 1, &wc) == 1; received++) {
			/* A dropped packet must not use up a receive. */
			CHECK(wc.status == IBV_WC_SUCCESS && wc.wr_id == received);
			printf("%.*s\n", (int)(wc.byte_len - sizeof(struct ibv_grh)), slots[received].text);
		}
	}
	/* Nor may it write to one. */
	for (const char *byte = (char *)&slots[received]; byte < (char *)&slots[RECEIVES]; byte++)
		CHECK(!*byte);
	return 0;
}
