/* Shared receive queues. */
#include "verbs.h"

/* Connects a new sender to a new QP of the SRQ, and returns the sender. */
static struct side *sender_to(struct ibv_srq *srq, enum ibv_qp_type type)
{
	return new_pair(SHAPE(.type = type), SHAPE(.type = type, .pd = srq->pd, .srq = srq));
}

#define SRQ_PAIR(type, depth) \
	struct ibv_srq *srq = new_srq(MADE(ibv_alloc_pd(far)), depth); \
	struct side *a = sender_to(srq, type), *b = a->peer

static struct ibv_srq_attr query_srq(struct ibv_srq *srq)
{
	struct ibv_srq_attr attr;
	OK(ibv_query_srq(srq, &attr));
	return attr;
}

static int change(struct ibv_srq *srq, int mask, uint32_t max_wr, uint32_t limit)
{
	return ibv_modify_srq(srq, &(struct ibv_srq_attr){ .max_wr = max_wr, .srq_limit = limit }, mask);
}

#define consume(sender, id) (run(sender, work(sender, SEND, 8), SUCCESS), expect((sender)->peer, id, SUCCESS))

CASE(an_srq_is_made_by_either_call_and_starts_unarmed)
{
	struct ibv_pd *pd = MADE(ibv_alloc_pd(near));
	struct ibv_srq_init_attr_ex init = { .srq_context = pd, .attr = { 5, 2, 3 }, .srq_type = IBV_SRQT_BASIC, .pd = pd };
	init.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD;
	struct ibv_srq *srq = MADE(ibv_create_srq_ex(near, &init));
	CHECK(srq->context == near && srq->pd == pd && srq->srq_context == pd);
	CHECK(init.attr.max_wr >= 5 && init.attr.max_wr == query_srq(srq).max_wr && query_srq(srq).srq_limit == 0);
}

CASE(a_qp_with_an_srq_has_no_receive_queue)
{
	SRQ_PAIR(RC, 1);
	struct ibv_recv_wr *bad, wr = { 0 };
	EQUAL(ibv_post_recv(b->qp, &wr, &bad), EINVAL);
	CHECK(bad == &wr);
	struct ibv_qp_init_attr init = small_qp(b->cq);
	init.srq = srq;
	init.cap.max_recv_wr = init.cap.max_recv_sge = UINT32_MAX;
	MADE(ibv_create_qp(b->pd, &init));
}

TRAFFIC_CASE(qps_of_every_type_take_receives_in_turn)
{
	SRQ_PAIR(RC, 8);
	struct side *senders[] = { a, sender_to(srq, UD), sender_to(srq, UC), sender_to(srq, RC) };
	for (int id = 0; id < 8; id++)
		receive(b, id);
	for (int id = 0; id < 8; id++)
		consume(senders[id % 4], id);
	post(a, work(a, WRITE_IMM, 8));
	expect_nothing(a);
	receive(b, 8);
	expect(b, 8, SUCCESS);
}

TRAFFIC_CASE(long_messages_that_arrive_together_keep_their_own_receives)
{
	SRQ_PAIR(RC, 2);
	struct side *other = sender_to(srq, RC);
	memset(other->memory, 'c', MEMORY);
	post(a, work(a, SEND, MEMORY / 2));
	post(other, work(other, SEND, MEMORY / 2));
	for (int id = 0; id < 2; id++)
		OK(try_receive(b, id, range(b, id * MEMORY / 2, MEMORY / 2)));
	CHECK(all_are(b->memory + next_completion(b).wr_id * MEMORY / 2, MEMORY / 2, 'a'));
	CHECK(all_are(b->memory + next_completion(other->peer).wr_id * MEMORY / 2, MEMORY / 2, 'c'));
}

TRAFFIC_CASE(receive_buffers_belong_to_the_pd_of_the_srq)
{
	struct ibv_srq *srq = new_srq(MADE(ibv_alloc_pd(far)), 2);
	UNLIKE_PAIR(SHAPE(), SHAPE(.srq = srq));
	struct ibv_mr *of_srq = MADE(ibv_reg_mr(srq->pd, b->memory, MEMORY, ALL_ACCESS));
	OK(try_receive(b, 1, (struct ibv_sge){ (uintptr_t)b->memory, 8, of_srq->lkey }));
	consume(a, 1);
	receive(b, 2);
	run(a, work(a, WRITE_IMM, 8), SUCCESS);
	expect(b, 2, SUCCESS);
	receive(b, 3);
	run(a, work(a, SEND, 8), REM_OP_ERR);
	expect(b, 3, LOC_PROT_ERR);
	expect_qp_event(b, QP_LAST_WQE_REACHED);
}

TRAFFIC_CASE(a_qp_that_stops_leaves_the_receives_to_the_others)
{
	enum { MOVED, TOO_SMALL, DENIED, DESTROYED };
	FOR_EACH(cause, MOVED, TOO_SMALL, DENIED, DESTROYED) {
		SRQ_PAIR(RC, 2);
		struct side *other = sender_to(srq, RC);
		if (cause == TOO_SMALL)
			OK(try_receive(b, 1, range(b, 0, 7)));
		receive(b, 2);
		if (cause == MOVED) {
			advance(b, IBV_QPS_ERR);
			OK(modify(b, IBV_QPS_ERR, 0));
		} else if (cause == TOO_SMALL) {
			run(a, work(a, SEND, 8), REM_INV_REQ_ERR);
			expect(b, 1, LOC_LEN_ERR);
		} else if (cause == DENIED) {
			denied(a, aimed(work(a, WRITE_IMM, 8), 0, 0));
		} else {
			OK(ibv_destroy_qp(b->qp));
		}
		if (cause != DESTROYED)
			expect_qp_event(b, QP_LAST_WQE_REACHED);
		expect_nothing(b);
		consume(other, 2);
	}
}

TRAFFIC_CASE(the_limit_fires_once_when_fewer_receives_remain)
{
	SRQ_PAIR(RC, 8);
	for (int round = 0; round < 2; round++) {
		for (int id = 0; id < 5; id++)
			receive(b, id);
		OK(change(srq, IBV_SRQ_LIMIT, 0, 3));
		consume(a, 0);
		consume(a, 1);
		expect_no_event(far);
		EQUAL(query_srq(srq).srq_limit, 3);
		consume(a, 2);
		expect_event(far, SRQ_LIMIT_REACHED, srq);
		EQUAL(query_srq(srq).srq_limit, 0);
		consume(a, 3);
		consume(a, 4);
	}
	receive(b, 5);
	OK(change(srq, IBV_SRQ_LIMIT, 0, 1));
	OK(change(srq, IBV_SRQ_LIMIT, 0, 0));
	consume(a, 5);
}

TRAFFIC_CASE(resizing_an_srq_keeps_its_receives)
{
	SRQ_PAIR(RC, 4);
	for (int id = 0; id < 4; id++)
		receive(b, id);
	EQUAL(try_receive(b, 4, range(b, 0, 8)), ENOMEM);
	EQUAL(change(srq, IBV_SRQ_MAX_WR, 2, 0), EINVAL);
	struct ibv_srq_attr attr = { .max_wr = 7 };
	OK(ibv_modify_srq(srq, &attr, IBV_SRQ_MAX_WR));
	CHECK(attr.max_wr >= 7 && attr.max_wr == query_srq(srq).max_wr);
	for (uint32_t id = 4; id < attr.max_wr; id++)
		receive(b, id);
	EQUAL(try_receive(b, 99, range(b, 0, 8)), ENOMEM);
	for (uint32_t id = 0; id < attr.max_wr; id++)
		consume(a, id);
	OK(change(srq, IBV_SRQ_MAX_WR, 1, 0));
	EQUAL(query_srq(srq).max_wr, 1);
}

CASE(a_bad_change_leaves_an_srq_as_it_was)
{
	const int both = IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT;
	struct ibv_srq *srq = new_srq(MADE(ibv_alloc_pd(near)), 8);
	OK(change(srq, IBV_SRQ_LIMIT, 0, 8));
	OK(change(srq, 0, 99, 99));
	EQUAL(change(srq, IBV_SRQ_LIMIT, 0, 9), EINVAL);
	EQUAL(change(srq, IBV_SRQ_MAX_WR, 4, 0), EINVAL);
	EQUAL(change(srq, both, 0, 0), EINVAL);
	EQUAL(change(srq, both, 16, 17), EINVAL);
	EQUAL(change(srq, both, device.orig_attr.max_srq_wr + 1, 1), EINVAL);
	EQUAL(change(srq, both | 1 << 5, 16, 1), EINVAL);
	CHECK(query_srq(srq).max_wr == 8 && query_srq(srq).srq_limit == 8);
}
