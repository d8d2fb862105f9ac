/* Work requests that succeed or are refused at once, and their completions. */
#include "verbs.h"

#include <endian.h>

TRAFFIC_CASE(completions_describe_their_request)
{
	static const struct {
		int opcode, sent, received, flags;
	} rows[] = {
		{ SEND, IBV_WC_SEND, IBV_WC_RECV, 0 },
		{ SEND_IMM, IBV_WC_SEND, IBV_WC_RECV, IBV_WC_WITH_IMM },
		{ WRITE_IMM, IBV_WC_RDMA_WRITE, IBV_WC_RECV_RDMA_WITH_IMM, IBV_WC_WITH_IMM },
		{ WRITE, IBV_WC_RDMA_WRITE, 0, 0 },
		{ READ, IBV_WC_RDMA_READ, 0, 0 },
		{ ADD, IBV_WC_FETCH_ADD, 0, 0 },
		{ SWAP, IBV_WC_COMP_SWAP, 0, 0 },
	};
	FOR_EACH(type, RC, UC, UD)
	for (int row = 0; row < (type == RC ? 7 : type == UC ? 4 : 2); row++) {
		note("row %d", row);
		PAIR(.type = type);
		receive(b, ~1ull);
		struct work request = numbered(work(a, rows[row].opcode, 100), ~0ull);
		post(a, request);
		struct ibv_wc wc = expect(a, ~0ull, SUCCESS);
		EQUAL(wc.opcode, rows[row].sent);
		if (wc.opcode >= IBV_WC_RDMA_READ)
			EQUAL(wc.byte_len, request.sge[0].length);
		if (!rows[row].received) {
			expect_nothing(b);
			continue;
		}
		wc = expect(b, ~1ull, SUCCESS);
		EQUAL(wc.opcode, rows[row].received);
		EQUAL(wc.byte_len, type == UD ? GRH + 100 : 100);
		EQUAL(wc.wc_flags, rows[row].flags | (type == UD ? IBV_WC_GRH : 0));
		if (rows[row].flags)
			EQUAL(be32toh(wc.imm_data), IMMEDIATE);
	}
}

TRAFFIC_CASE(only_signalled_requests_complete)
{
	FOR_EACH(signal_all, false, true) {
		PAIR(.signal_all = signal_all);
		post(a, numbered(unsignalled(work(a, WRITE, 8)), 1));
		post(a, numbered(unsignalled(work(a, READ, 8)), 2));
		post(a, numbered(work(a, ADD, 8), 3));
		for (int id = signal_all ? 1 : 3; id <= 3; id++)
			expect(a, id, SUCCESS);
	}
}

TRAFFIC_CASE(send_slots_come_back_only_by_polling)
{
	FOR_EACH(type, RC, UC) {
		PAIR(.type = type);
		for (int round = 0; round < 3; round++) {
			for (int i = 1; i < DEPTH; i++)
				post(a, unsignalled(work(a, WRITE, 8)));
			post(a, work(a, WRITE, 8));
			linger();
			EQUAL(try_post(a, work(a, WRITE, 8)), ENOMEM);
			expect(a, 0, SUCCESS);
		}
		for (int i = 0; i < DEPTH; i++)
			post(a, unsignalled(work(a, WRITE, 8)));
		expect_nothing(a);
		EQUAL(try_post(a, work(a, WRITE, 8)), ENOMEM);
	}
}

TRAFFIC_CASE(a_send_list_is_posted_up_to_its_bad_request)
{
	FOR_EACH(bad_at, 0, 3, DEPTH) {
		PAIR();
		struct ibv_sge sge = range(a, 0, 8);
		struct ibv_send_wr *bad = NULL, list[DEPTH + 2];
		for (int i = 0; i < DEPTH + 2; i++) {
			list[i] = numbered(work(a, WRITE, 0), i).wr;
			list[i].sg_list = &sge;
			list[i].next = i <= DEPTH ? &list[i + 1] : NULL;
		}
		if (bad_at < DEPTH)
			list[bad_at].opcode = 99;
		EQUAL(ibv_post_send(a->qp, list, &bad), bad_at < DEPTH ? EINVAL : ENOMEM);
		CHECK(bad == &list[bad_at]);
		for (int id = 0; id < bad_at; id++)
			expect(a, id, SUCCESS);
		expect_working(a);
	}
}

TRAFFIC_CASE(a_receive_list_is_posted_up_to_its_bad_request)
{
	FOR_EACH(is_shared, false, true)
	FOR_EACH(bad_at, 0, 3, DEPTH) {
		struct ibv_pd *pd = MADE(ibv_alloc_pd(far));
		struct ibv_srq *srq = is_shared ? new_srq(pd, DEPTH) : NULL;
		UNLIKE_PAIR(SHAPE(), SHAPE(.pd = pd, .srq = srq));
		struct ibv_sge sges[SGES + 1] = { 0 };
		struct ibv_recv_wr *bad = NULL, list[DEPTH + 2];
		for (int i = 0; i < DEPTH + 2; i++)
			list[i] = (struct ibv_recv_wr){ i, i <= DEPTH ? &list[i + 1] : NULL, sges, 1 };
		if (bad_at < DEPTH)
			list[bad_at].num_sge = bad_at ? SGES + 1 : -1;
		EQUAL(srq ? ibv_post_srq_recv(srq, list, &bad) : ibv_post_recv(b->qp, list, &bad),
		      bad_at < DEPTH ? EINVAL : ENOMEM);
		CHECK(bad == &list[bad_at]);
		for (int id = 0; id < bad_at; id++) {
			run(a, work(a, SEND, 0), SUCCESS);
			expect(b, id, SUCCESS);
		}
		expect_working(a);
	}
}

TRAFFIC_CASE(a_list_without_end_stops_when_the_queue_is_full)
{
	PAIR();
	struct ibv_recv_wr *bad_receive, receives = { .next = &receives };
	EQUAL(ibv_post_recv(b->qp, &receives, &bad_receive), ENOMEM);
	struct ibv_send_wr *bad_send, sends = { .next = &sends, .opcode = SEND };
	EQUAL(ibv_post_send(a->qp, &sends, &bad_send), ENOMEM);
	for (int i = 0; i < DEPTH; i++)
		expect(b, 0, SUCCESS);
}

static int post_classic(struct side *side, struct work work)
{
	struct side classic = *side;
	classic.qp_ex = NULL;
	return try_post(&classic, work);
}

TRAFFIC_CASE(opcodes_that_a_qp_type_lacks_are_refused)
{
	FOR_EACH(type, RC, UC, UD) {
		PAIR(.type = type);
		FOR_EACH(opcode, WRITE, WRITE_IMM, IBV_WR_LOCAL_INV)
			if (type == UD)
				EQUAL(post_classic(a, work(a, opcode, 8)), EINVAL);
		FOR_EACH(opcode, READ, ADD, SWAP, SEND_INV, IBV_WR_ATOMIC_WRITE)
			if (type != RC)
				EQUAL(post_classic(a, work(a, opcode, 8)), EINVAL);
		FOR_EACH(opcode, IBV_WR_TSO, IBV_WR_DRIVER1)
			EQUAL(post_classic(a, work(a, opcode, 8)), EOPNOTSUPP);
		FOR_EACH(opcode, 99, -1)
			EQUAL(post_classic(a, work(a, opcode, 8)), EINVAL);
		expect_working(a);
	}
}

TRAFFIC_CASE(a_request_that_exceeds_the_caps_is_refused)
{
	PAIR();
	struct work request = work(a, WRITE, 8);
	request.wr.num_sge = SGES + 1;
	EQUAL(try_post(a, request), EINVAL);
	request.wr.num_sge = -1;
	EQUAL(post_classic(a, request), EINVAL);

	request = flagged(work(a, WRITE, INLINE + 1), IBV_SEND_INLINE);
	EQUAL(try_post(a, request), EINVAL);
	/* In 32 bits these lengths add up to 1. */
	request.wr.num_sge = 2;
	request.sge[0].length = 2;
	request.sge[1] = range(a, 0, UINT32_MAX);
	EQUAL(try_post(a, request), EINVAL);
	expect_working(a);
	CHECK(untouched(b));
}

TRAFFIC_CASE(inline_data_needs_no_key_and_is_copied_at_once)
{
	FOR_EACH(opcode, SEND, SEND_IMM, WRITE, WRITE_IMM)
	FOR_EACH(pieces, 1, 2) {
		PAIR();
		uint8_t data[INLINE];
		memset(data, a->fill, sizeof(data));
		struct work request = flagged(work(a, opcode, 0), IBV_SEND_INLINE);
		request.wr.num_sge = pieces;
		for (int i = 0; i < pieces; i++)
			request.sge[i] = (struct ibv_sge){ (uintptr_t)data + i * INLINE / pieces, INLINE / pieces, 0 };
		advance(a, IBV_QPS_SQD);
		post(a, request);
		explicit_bzero(data, sizeof(data));
		receive(b, 1);
		OK(modify(a, IBV_QPS_RTS, 0));
		expect(a, 0, SUCCESS);
		CHECK(got_only(b, 0, INLINE));
	}
}

TRAFFIC_CASE(a_message_of_no_bytes_checks_no_key)
{
	FOR_EACH(opcode, SEND, SEND_IMM, WRITE_IMM, WRITE, READ)
	FOR_EACH(num_sge, 0, 1) {
		PAIR();
		OK(try_receive(b, 1, (struct ibv_sge){ 1, 0, wrong(b->mr->lkey) }));
		struct work request = aimed(from(work(a, opcode, 0), 1, wrong(a->mr->lkey)), 1, 0);
		request.wr.num_sge = num_sge;
		run(a, request, SUCCESS);
		if (opcode != WRITE && opcode != READ)
			EQUAL(expect(b, 1, SUCCESS).byte_len, 0);
	}
}

TRAFFIC_CASE(an_empty_entry_of_a_list_checks_no_key)
{
	FOR_EACH(opcode, WRITE, READ) {
		PAIR();
		struct work request = work(a, opcode, MTU + 1);
		request.wr.num_sge = 3;
		request.sge[2] = range(a, MTU + 1, MTU);
		run(a, request, SUCCESS);
		CHECK(got_only(opcode == READ ? a : b, 0, 2 * MTU + 1));
	}
}

TRAFFIC_CASE(a_write_with_immediate_leaves_its_receive_buffer_alone)
{
	PAIR();
	OK(try_receive(b, 1, (struct ibv_sge){ 1, 1, wrong(b->mr->lkey) }));
	run(a, work(a, WRITE_IMM, LONG), SUCCESS);
	EQUAL(expect(b, 1, SUCCESS).byte_len, LONG);
	CHECK(got_only(b, 0, LONG));
}

TRAFFIC_CASE(a_fence_waits_for_the_read_before_it)
{
	PAIR();
	advance(a, IBV_QPS_SQD);
	post(a, unsignalled(work(a, READ, MEMORY / 2)));
	struct work back = aimed(work(a, WRITE, MEMORY / 2), (uintptr_t)b->memory + MEMORY / 2, b->mr->rkey);
	post(a, flagged(back, IBV_SEND_FENCE));
	OK(modify(a, IBV_QPS_RTS, 0));
	expect(a, 0, SUCCESS);
	CHECK(untouched(b));
}

TRAFFIC_CASE(a_read_sees_the_write_before_it)
{
	PAIR();
	post(a, unsignalled(work(a, WRITE, LONG)));
	run(a, from(work(a, READ, LONG), (uintptr_t)a->memory + LONG, a->mr->lkey), SUCCESS);
	CHECK(untouched(a));
}

TRAFFIC_CASE(atomics_return_what_they_found)
{
	PAIR();
	word(b) = UINT64_MAX;
	run(a, work(a, ADD, 8), SUCCESS);
	CHECK(word(a) == UINT64_MAX && word(b) == 0);

	struct work swap = work(a, SWAP, 8);
	swap.wr.wr.atomic.swap = 7;
	run(a, swap, SUCCESS);
	CHECK(word(a) == 0 && word(b) == 0);
	swap.wr.wr.atomic.compare_add = 0;
	run(a, swap, SUCCESS);
	EQUAL(word(b), 7);

	/* The local side needs no alignment, and may be in pieces. */
	struct work add = work(a, ADD, 8);
	add.wr.num_sge = 2;
	add.sge[0] = range(a, 9, 3);
	add.sge[1] = range(a, 12, 5);
	run(a, add, SUCCESS);
	CHECK(!memcmp(a->memory + 9, &(uint64_t){ 7 }, 8));
}

TRAFFIC_CASE(reads_beyond_the_depth_wait_their_turn)
{
	FOR_EACH(depth, 0, 1, 3) {
		PAIR(.idle = true);
		a->attr.max_rd_atomic = depth;
		b->attr.max_dest_rd_atomic = depth ?: 1;
		advance(a, IBV_QPS_SQD);
		advance(b, IBV_QPS_RTS);
		for (int id = 0; id < DEPTH; id++)
			post(a, numbered(work(a, READ, LONG), id));
		OK(modify(a, IBV_QPS_RTS, 0));
		for (int id = 0; id < DEPTH; id++)
			expect(a, id, SUCCESS);
	}
}

TRAFFIC_CASE(a_qp_can_be_its_own_peer)
{
	struct side *a = new_side(near, SHAPE());
	a->peer = a;
	a->attr.dest_qp_num = a->qp->qp_num;
	advance(a, IBV_QPS_RTS);
	word(a) = 41;
	run(a, from(work(a, ADD, 8), (uintptr_t)a->memory + 8, a->mr->lkey), SUCCESS);
	EQUAL(word(a), 42);
}
