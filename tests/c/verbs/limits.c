/* Each advertised maximum is reached, and then refused. */
#include "verbs.h"

#include <endian.h>

/* Adds objects to the `existing` ones until there are `most`, and checks that only a freed place takes another. */
#define REACH(most, existing, create, destroy) \
	do { \
		typeof(create) last = NULL; \
		CHECK((most) > (existing)); \
		for (int count = existing; count < (most); count++) \
			last = MADE(create); \
		REFUSED(create, ENOMEM); \
		OK(destroy(last)); \
		MADE(create); \
		REFUSED(create, ENOMEM); \
	} while (0)

CASE(max_pd)
{
	MADE(ibv_alloc_pd(far));
	REACH(device.orig_attr.max_pd, 1, ibv_alloc_pd(near), ibv_dealloc_pd);
}

CASE(max_cq)
{
	REACH(device.orig_attr.max_cq, 0, ibv_create_cq(near, 1, NULL, NULL, 0), ibv_destroy_cq);
}

CASE(max_qp)
{
	struct side *a = new_side(near, SHAPE());
	struct ibv_qp_init_attr init = small_qp(a->cq);
	REACH(device.orig_attr.max_qp, 1, ibv_create_qp(a->pd, &init), ibv_destroy_qp);
}

CASE(max_srq)
{
	struct ibv_pd *pd = MADE(ibv_alloc_pd(near));
	struct ibv_srq_init_attr init = { .attr = { 1, 1 } };
	REACH(device.orig_attr.max_srq, 0, ibv_create_srq(pd, &init), ibv_destroy_srq);
}

CASE(max_mr)
{
	struct side *a = new_side(near, SHAPE());
	REACH(device.orig_attr.max_mr, 1, ibv_reg_mr(a->pd, a->memory, 1, IBV_ACCESS_ON_DEMAND), ibv_dereg_mr);
}

CASE(max_mw)
{
	struct side *a = new_side(near, SHAPE());
	REACH(device.orig_attr.max_mw, 0, ibv_alloc_mw(a->pd, IBV_MW_TYPE_2), ibv_dealloc_mw);
}

CASE(max_ah)
{
	struct side *a = new_side(near, SHAPE());
	REACH(device.orig_attr.max_ah, 0, ibv_create_ah(a->pd, &a->attr.ah_attr), ibv_destroy_ah);
}

CASE(max_dm_size)
{
	REFUSED(ibv_alloc_dm(near, &(struct ibv_alloc_dm_attr){ .length = device.max_dm_size + 1 }), EINVAL);
	OK(ibv_free_dm(MADE(ibv_alloc_dm(near, &(struct ibv_alloc_dm_attr){ .length = device.max_dm_size }))));
	REACH(4, 0, ibv_alloc_dm(near, &(struct ibv_alloc_dm_attr){ .length = device.max_dm_size / 4 }), ibv_free_dm);
}

static int attach(struct ibv_qp *qp, int group)
{
	union ibv_gid gid = { .global = { htobe64(0xff0eull << 48), htobe64(0x1000 + group) } };
	return ibv_attach_mcast(qp, &gid, 0);
}

CASE(max_mcast_grp_and_max_mcast_qp_attach)
{
	struct side *a = new_side(near, SHAPE(.type = UD));
	struct ibv_qp_init_attr init = small_qp(a->cq);
	init.qp_type = UD;
	int groups = device.orig_attr.max_mcast_grp, members = device.orig_attr.max_mcast_qp_attach;
	EQUAL(device.orig_attr.max_total_mcast_qp_attach, groups * members);
	for (int group = 0; group <= groups; group++)
		EQUAL(attach(a->qp, group), group < groups ? 0 : ENOMEM);
	for (int member = 1; member <= members; member++)
		EQUAL(attach(MADE(ibv_create_qp(a->pd, &init)), 0), member < members ? 0 : ENOMEM);
}

CASE(num_comp_vectors)
{
	CHECK(near->num_comp_vectors >= 1);
	MADE(ibv_create_cq(near, 1, NULL, NULL, near->num_comp_vectors - 1));
	FOR_EACH(vector, near->num_comp_vectors, -1) {
		REFUSED(ibv_create_cq(near, 1, NULL, NULL, vector), EINVAL);
		REFUSED(ibv_create_cq_ex(near, &(struct ibv_cq_init_attr_ex){ .cqe = 1, .comp_vector = vector }), EINVAL);
	}
}

TRAFFIC_CASE(max_qp_rd_atom)
{
	int most = device.orig_attr.max_qp_rd_atom;
	EQUAL(device.orig_attr.max_qp_init_rd_atom, most);
	PAIR(.idle = true, .depth = 2 * most);
	advance(a, IBV_QPS_RTR);
	advance(b, IBV_QPS_INIT);
	a->attr.max_rd_atomic = b->attr.max_dest_rd_atomic = most + 1;
	EQUAL(modify(a, IBV_QPS_RTS, required_mask(RC, IBV_QPS_RTS)), EINVAL);
	EQUAL(modify(b, IBV_QPS_RTR, required_mask(RC, IBV_QPS_RTR)), EINVAL);
	a->attr.max_rd_atomic = b->attr.max_dest_rd_atomic = most;
	advance(a, IBV_QPS_SQD);
	advance(b, IBV_QPS_RTS);

	for (int id = 0; id < 2 * most; id++)
		post(a, numbered(work(a, id % 2 ? ADD : READ, LONG), id));
	OK(modify(a, IBV_QPS_RTS, 0));
	for (int id = 0; id < 2 * most; id++)
		expect(a, id, SUCCESS);
}

TRAFFIC_CASE(max_sge_and_max_sge_rd)
{
	int most = device.orig_attr.max_sge;
	EQUAL(device.orig_attr.max_sge_rd, most);
	PAIR(.idle = true);
	struct ibv_qp_init_attr init = small_qp(a->cq);
	init.cap.max_send_sge = most;
	a->qp = MADE(ibv_create_qp(a->pd, &init));
	b->attr.dest_qp_num = a->qp->qp_num;
	advance(a, IBV_QPS_RTS);
	advance(b, IBV_QPS_RTS);

	struct ibv_sge list[most + 1];
	for (int i = 0; i <= most; i++)
		list[i] = range(a, 100 * i, 100);
	struct ibv_send_wr *bad, wr = work(a, READ, 0).wr;
	wr.sg_list = list;
	wr.num_sge = most + 1;
	EQUAL(ibv_post_send(a->qp, &wr, &bad), EINVAL);
	wr.num_sge = most;
	OK(ibv_post_send(a->qp, &wr, &bad));
	expect(a, 0, SUCCESS);
	CHECK(got_only(a, 0, 100 * most));
}

/* A message of the greatest length gets as far as the peer's checks, and a longer one does not leave. */
TRAFFIC_CASE(max_msg_sz)
{
	struct ibv_port_attr port;
	OK(ibv_query_port(near, 1, &port));
	uint8_t *memory = mmap(NULL, port.max_msg_sz + 1ul, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	FOR_EACH(excess, 0, 1) {
		PAIR();
		struct ibv_mr *mr = MADE(ibv_reg_mr(a->pd, memory, port.max_msg_sz + 1ul, IBV_ACCESS_ON_DEMAND));
		struct work write = from(work(a, WRITE, port.max_msg_sz + excess), (uintptr_t)memory, mr->lkey);
		if (excess)
			run(a, write, LOC_LEN_ERR);
		else
			denied(a, write);
	}
}
