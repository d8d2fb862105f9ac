/* What only the extended calls can do. The other files' traffic also runs through them. */
#include "verbs.h"

#include <time.h>

static void add_write(struct side *side, uint64_t id, uint32_t length)
{
	side->qp_ex->wr_id = id;
	side->qp_ex->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_rdma_write(side->qp_ex, side->peer->mr->rkey, (uintptr_t)side->peer->memory);
	ibv_wr_set_inline_data(side->qp_ex, side->memory, length);
}

CASE(an_extended_qp_gets_only_operations_that_its_type_has)
{
	struct side *a = new_side(near, SHAPE());
	struct ibv_qp_init_attr classic = small_qp(a->cq);
	CHECK(!ibv_qp_to_qp_ex(MADE(ibv_create_qp(a->pd, &classic))));

	struct ibv_qp_init_attr_ex init = { .send_cq = a->cq, .recv_cq = a->cq, .cap = classic.cap, .pd = a->pd };
	init.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
#define LACKS(type, operation) \
	(init.qp_type = type, init.send_ops_flags = operation, REFUSED(ibv_create_qp_ex(near, &init), EOPNOTSUPP))
	LACKS(UD, IBV_QP_EX_WITH_RDMA_WRITE);
	LACKS(UD, IBV_QP_EX_WITH_BIND_MW);
	LACKS(UD, IBV_QP_EX_WITH_TSO);
	LACKS(UC, IBV_QP_EX_WITH_RDMA_READ);
	LACKS(UC, IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD);
	LACKS(UC, IBV_QP_EX_WITH_ATOMIC_WRITE);
	LACKS(RC, 1ull << 40);

	init.send_ops_flags = IBV_QP_EX_WITH_SEND;
	init.create_flags = IBV_QP_CREATE_SCATTER_FCS;
	init.max_tso_header = 64;
	FOR_EACH(field, IBV_QP_INIT_ATTR_XRCD, IBV_QP_INIT_ATTR_CREATE_FLAGS, IBV_QP_INIT_ATTR_MAX_TSO_HEADER,
		 IBV_QP_INIT_ATTR_IND_TABLE, IBV_QP_INIT_ATTR_RX_HASH, 1 << 30) {
		init.comp_mask = IBV_QP_INIT_ATTR_PD | field;
		REFUSED(ibv_create_qp_ex(near, &init), EOPNOTSUPP);
	}
	init.comp_mask = IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
	REFUSED(ibv_create_qp_ex(near, &init), EINVAL);
}

TRAFFIC_CASE(a_batch_leaves_when_it_is_complete_and_not_if_it_is_aborted)
{
	PAIR(.extended = true);
	ibv_wr_start(a->qp_ex);
	add_write(a, 1, INLINE);
	ibv_wr_abort(a->qp_ex);
	ibv_wr_start(a->qp_ex);
	OK(ibv_wr_complete(a->qp_ex));

	ibv_wr_start(a->qp_ex);
	for (int id = 0; id < DEPTH; id++)
		add_write(a, 10 + id, 8);
	expect_nothing(a);
	CHECK(untouched(b));
	OK(ibv_wr_complete(a->qp_ex));
	for (int id = 0; id < DEPTH; id++)
		expect(a, 10 + id, SUCCESS);
	CHECK(got_only(b, 0, 8));
}

TRAFFIC_CASE(a_batch_with_one_bad_request_posts_none)
{
	FOR_EACH(error, EINVAL, ENOMEM) {
		PAIR(.extended = true);
		ibv_wr_start(a->qp_ex);
		for (int id = 0; id < (error == ENOMEM ? DEPTH + 1 : 3); id++)
			add_write(a, id, error == EINVAL && id == 1 ? INLINE + 1 : 8);
		EQUAL(ibv_wr_complete(a->qp_ex), error);
		expect_working(a);
		CHECK(untouched(b));
	}
}

TRAFFIC_CASE(a_datagram_of_a_batch_needs_its_own_address)
{
	PAIR(.type = UD, .extended = true);
	expect_working(a);
	ibv_wr_start(a->qp_ex);
	ibv_wr_send(a->qp_ex);
	ibv_wr_set_sge(a->qp_ex, a->mr->lkey, (uintptr_t)a->memory, 8);
	EQUAL(ibv_wr_complete(a->qp_ex), EINVAL);
}

TRAFFIC_CASE(classic_and_extended_calls_interleave)
{
	PAIR(.extended = true);
	struct side classic = *a;
	classic.qp_ex = NULL;
	classic.cq_ex = NULL;
	for (int id = 0; id < 8; id++)
		post(id % 2 ? a : &classic, numbered(work(a, WRITE, 8), id));
	for (int id = 0; id < 8; id++)
		expect(id % 3 ? a : &classic, id, SUCCESS);
}

CASE(an_extended_cq_refuses_what_it_cannot_report)
{
	FOR_EACH(field, IBV_WC_EX_WITH_CVLAN, IBV_WC_EX_WITH_FLOW_TAG, IBV_WC_EX_WITH_TM_INFO, 1 << 30)
		REFUSED(ibv_create_cq_ex(near, &(struct ibv_cq_init_attr_ex){ .cqe = 1, .wc_flags = field }), EOPNOTSUPP);
	struct ibv_cq_init_attr_ex init = { .cqe = 1, .comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS, .flags = 1 << 30 };
	REFUSED(ibv_create_cq_ex(near, &init), EOPNOTSUPP);
	REFUSED(ibv_create_cq_ex(near, &(struct ibv_cq_init_attr_ex){ .cqe = 1, .comp_mask = 1 << 30 }), EINVAL);
}

CASE(a_poll_that_ends_early_leaves_the_rest)
{
	struct side *a = new_side(near, SHAPE(.extended = true));
	struct ibv_poll_cq_attr attr = { 0 };
	EQUAL(ibv_start_poll(a->cq_ex, &attr), ENOENT);
	advance(a, IBV_QPS_ERR);
	for (int id = 0; id < 4; id++)
		receive(a, id);
	EQUAL(ibv_start_poll(a->cq_ex, &(struct ibv_poll_cq_attr){ .comp_mask = 1 }), EINVAL);
	FOR_EACH(first, 0, 2) {
		OK(ibv_start_poll(a->cq_ex, &attr));
		EQUAL(a->cq_ex->wr_id, first);
		OK(ibv_next_poll(a->cq_ex));
		CHECK(a->cq_ex->wr_id == first + 1ul && a->cq_ex->status == IBV_WC_WR_FLUSH_ERR);
		if (first)
			EQUAL(ibv_next_poll(a->cq_ex), ENOENT);
		ibv_end_poll(a->cq_ex);
	}
}

TRAFFIC_CASE(other_verbs_work_in_the_middle_of_a_poll_or_a_batch)
{
	PAIR(.extended = true);
	post(a, work(a, WRITE, 8));
	UNTIL(!ibv_start_poll(a->cq_ex, &(struct ibv_poll_cq_attr){ 0 }));
	ibv_wr_start(a->qp_ex);
	receive(a, 1);
	OK(ibv_dereg_mr(region(a, 0)));
	run(b, work(b, SEND, 8), SUCCESS);
	add_write(a, 2, 8);
	OK(ibv_wr_complete(a->qp_ex));
	ibv_end_poll(a->cq_ex);
	expect(a, 1, SUCCESS);
	expect(a, 2, SUCCESS);
}

static uint64_t device_clock(void)
{
	struct ibv_values_ex values = { .comp_mask = IBV_VALUES_MASK_RAW_CLOCK };
	OK(ibv_query_rt_values_ex(near, &values));
	EQUAL(values.comp_mask, IBV_VALUES_MASK_RAW_CLOCK);
	return values.raw_clock.tv_sec * 1000000000ull + values.raw_clock.tv_nsec;
}

TRAFFIC_CASE(a_timestamp_is_the_time_of_the_completion_and_not_of_the_poll)
{
	/* The wall clock is worked out from two readings, which a preemption can part. */
	const uint64_t slack = 1000000000;
	struct ibv_cq_init_attr_ex init = { .cqe = 1, .channel = MADE(ibv_create_comp_channel(near)) };
	init.wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;
	struct ibv_cq_ex *cq = MADE(ibv_create_cq_ex(near, &init));
	UNLIKE_PAIR(SHAPE(.cq = ibv_cq_ex_to_cq(cq)), SHAPE());
	EQUAL(device.hca_core_clock, 1000000);

	OK(ibv_req_notify_cq(a->cq, 0));
	uint64_t before = device_clock(), wall_before = nanoseconds(CLOCK_REALTIME);
	post(a, work(a, READ, 8));
	UNTIL(is_readable(init.channel->fd));
	uint64_t after = device_clock(), wall_after = nanoseconds(CLOCK_REALTIME);
	linger();
	CHECK(device_clock() - after >= 10000000);
	OK(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 }));
	uint64_t stamp = ibv_wc_read_completion_ts(cq), wall = ibv_wc_read_completion_wallclock_ns(cq);
	ibv_end_poll(cq);
	CHECK(before <= stamp && stamp <= after);
	CHECK(wall_before - slack <= wall && wall <= wall_after + slack);
}

#define ATOMIC_WRITE_PAIR() PAIR(.extended = true, .more_operations = IBV_QP_EX_WITH_ATOMIC_WRITE)

TRAFFIC_CASE(an_atomic_write_takes_its_value_at_once_and_needs_only_remote_write)
{
	ATOMIC_WRITE_PAIR();
	struct ibv_mr *mr = region(b, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
	advance(a, IBV_QPS_SQD);
	post(a, aimed(work(a, IBV_WR_ATOMIC_WRITE, 8), (uintptr_t)b->memory + 8, mr->rkey));
	word(a) = 0;
	OK(modify(a, IBV_QPS_RTS, 0));
	EQUAL(expect(a, 0, SUCCESS).opcode, IBV_WC_ATOMIC_WRITE);
	CHECK(got_only(b, 8, 8));
}

TRAFFIC_CASE(a_bad_atomic_write_changes_nothing)
{
	enum { NO_RIGHT, PAST_END, UNALIGNED, NOT_ENABLED };
	FOR_EACH(flaw, NO_RIGHT, PAST_END, UNALIGNED, NOT_ENABLED) {
		ATOMIC_WRITE_PAIR();
		struct ibv_mr *mr = region(b, flaw == NO_RIGHT ? ALL_ACCESS & ~IBV_ACCESS_REMOTE_WRITE : ALL_ACCESS);
		int offset = flaw == PAST_END ? MEMORY : flaw == UNALIGNED ? 4 : 0;
		struct work request = aimed(work(a, IBV_WR_ATOMIC_WRITE, 8), (uintptr_t)b->memory + offset, mr->rkey);
		b->attr.qp_access_flags &= flaw == NOT_ENABLED ? ~IBV_ACCESS_REMOTE_WRITE : ~0;
		OK(modify(b, IBV_QPS_RTS, IBV_QP_ACCESS_FLAGS));
		if (flaw < UNALIGNED)
			denied(a, request);
		else
			rejected(a, request);
	}
}

TRAFFIC_CASE(the_last_byte_of_a_write_arrives_last)
{
	PAIR();
	for (uint8_t round = 1; round <= 50; round++) {
		memset(a->memory, round, MEMORY);
		post(a, work(a, WRITE, MEMORY));
		UNTIL(__atomic_load_n(&b->memory[MEMORY - 1], __ATOMIC_ACQUIRE) == round);
		CHECK(all_are(b->memory, MEMORY, round));
		expect(a, 0, SUCCESS);
	}
}
