/* Memory windows of both types, and invalidation. */
#include "verbs.h"

#define TYPES IBV_MW_TYPE_1, IBV_MW_TYPE_2

/* The second page of a side's memory. */
static struct ibv_mw_bind_info second_page(struct side *side, unsigned access)
{
	return (struct ibv_mw_bind_info){ side->mr, (uintptr_t)side->memory + PAGE, PAGE, access };
}

static struct work bind_request(struct ibv_mw *mw, struct ibv_mw_bind_info info)
{
	struct work request = { .wr = { .opcode = IBV_WR_BIND_MW, .send_flags = IBV_SEND_SIGNALED } };
	request.wr.bind_mw.mw = mw;
	request.wr.bind_mw.rkey = ibv_inc_rkey(mw->rkey);
	request.wr.bind_mw.bind_info = info;
	return request;
}

/* Binds in the way that suits the type, and leaves the new key in `mw->rkey`. */
static int try_bind(struct side *side, struct ibv_mw *mw, struct ibv_mw_bind_info info)
{
	if (mw->type == IBV_MW_TYPE_1)
		return ibv_bind_mw(side->qp, mw, &(struct ibv_mw_bind){ 0, IBV_SEND_SIGNALED, info });
	struct work request = bind_request(mw, info);
	int error = try_post(side, request);
	mw->rkey = request.wr.bind_mw.rkey;
	return error;
}

#define bind(side, mw, info, status) (OK(try_bind(side, mw, info)), expect(side, 0, status))

static struct ibv_mw *bound_window(struct side *side, enum ibv_mw_type type, unsigned access)
{
	struct ibv_mw *mw = MADE(ibv_alloc_mw(side->pd, type));
	EQUAL(bind(side, mw, second_page(side, access), SUCCESS).opcode, IBV_WC_BIND_MW);
	return mw;
}

static struct work via(struct side *side, int opcode, uint32_t length, uint32_t rkey)
{
	return aimed(work(side, opcode, length), (uintptr_t)side->peer->memory + PAGE, rkey);
}

/* Another connection into the same PD and memory. Returns the requester. */
static struct side *second_connection(struct side *target)
{
	struct side *requester = new_pair(SHAPE(), SHAPE(.pd = target->pd));
	requester->peer->memory = target->memory;
	requester->peer->mr = target->mr;
	return requester;
}

TRAFFIC_CASE(a_new_window_grants_nothing)
{
	FOR_EACH(type, TYPES) {
		PAIR();
		REFUSED(ibv_alloc_mw(b->pd, type + 2), EINVAL);
		struct ibv_mw *mw = MADE(ibv_alloc_mw(b->pd, type));
		CHECK(mw->context == far && mw->pd == b->pd && mw->type == type);
		denied(a, via(a, READ, 8, mw->rkey));
	}
}

TRAFFIC_CASE(a_window_grants_its_range_and_no_more)
{
	FOR_EACH(type, TYPES)
	FOR_EACH(opcode, WRITE, READ)
	FOR_EACH(offset, -1, 1) {
		PAIR();
		b->mr = region(b, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
		uint32_t rkey = bound_window(b, type, REMOTE_ACCESS)->rkey;
		run(a, via(a, opcode, PAGE, rkey), SUCCESS);
		CHECK(opcode == WRITE ? got_only(b, PAGE, PAGE) : got_only(a, 0, PAGE));
		denied(a, aimed(work(a, opcode, PAGE), (uintptr_t)b->memory + PAGE + offset, rkey));
	}
}

TRAFFIC_CASE(a_window_grants_its_rights_and_no_more)
{
	static const int opcodes[] = { WRITE, READ, ADD };
	FOR_EACH(type, TYPES)
	FOR_EACH(row, 0, 1, 2) {
		PAIR();
		int right = IBV_ACCESS_REMOTE_WRITE << row;
		run(a, via(a, opcodes[row], 8, bound_window(b, type, right)->rkey), SUCCESS);
		denied(a, via(a, opcodes[row], 16, bound_window(b, type, REMOTE_ACCESS & ~right)->rkey));
	}
}

TRAFFIC_CASE(a_window_is_no_local_key)
{
	FOR_EACH(type, TYPES) {
		PAIR();
		expect_working(a);
		uint32_t rkey = bound_window(a, type, REMOTE_ACCESS)->rkey;
		run(a, from(work(a, WRITE, 8), (uintptr_t)a->memory + PAGE, rkey), LOC_PROT_ERR);
	}
}

TRAFFIC_CASE(only_type_2_can_be_zero_based)
{
	PAIR();
	struct side *other = new_pair(SHAPE(), SHAPE());
	struct ibv_mw *mw = MADE(ibv_alloc_mw(other->pd, IBV_MW_TYPE_1));
	bind(other, mw, second_page(other, REMOTE_ACCESS | IBV_ACCESS_ZERO_BASED), MW_BIND_ERR);
	mw = bound_window(b, IBV_MW_TYPE_2, REMOTE_ACCESS | IBV_ACCESS_ZERO_BASED);
	run(a, aimed(work(a, WRITE, 8), 100, mw->rkey), SUCCESS);
	CHECK(got_only(b, PAGE + 100, 8));
	denied(a, via(a, WRITE, 8, mw->rkey));
}

CASE(a_bad_bind_stops_the_qp)
{
	enum { NO_BIND_RIGHT, NO_LOCAL_WRITE, BEFORE_START, PAST_END, OTHER_PD, STALE_REGION };
	FOR_EACH(type, TYPES)
	FOR_EACH(flaw, NO_BIND_RIGHT, NO_LOCAL_WRITE, BEFORE_START, PAST_END, OTHER_PD, STALE_REGION) {
		PAIR();
		struct ibv_pd *pd = flaw == OTHER_PD ? MADE(ibv_alloc_pd(near)) : a->pd;
		int access = flaw == NO_BIND_RIGHT ? 0 : IBV_ACCESS_MW_BIND;
		access |= flaw == NO_LOCAL_WRITE ? 0 : IBV_ACCESS_LOCAL_WRITE;
		struct ibv_mw_bind_info info = second_page(a, IBV_ACCESS_REMOTE_WRITE);
		info.mr = MADE(ibv_reg_mr(pd, a->memory + PAGE, PAGE, access));
		info.addr += flaw == BEFORE_START ? -1 : flaw == PAST_END;
		advance(a, IBV_QPS_SQD);
		OK(try_bind(a, MADE(ibv_alloc_mw(pd, type)), info));
		if (flaw == STALE_REGION)
			OK(ibv_dereg_mr(info.mr));
		OK(modify(a, IBV_QPS_RTS, 0));
		expect(a, 0, MW_BIND_ERR);
		EQUAL(state_of(a), IBV_QPS_ERR);
		OK(flaw == STALE_REGION ? 0 : ibv_dereg_mr(info.mr));
	}
}

CASE(binding_follows_the_rules_of_the_send_queue)
{
	FOR_EACH(type, TYPES)
	FOR_EACH(state, IBV_QPS_RTR, IBV_QPS_ERR) {
		PAIR(.idle = true);
		struct ibv_mw *mw = MADE(ibv_alloc_mw(a->pd, type));
		advance(a, state);
		EQUAL(try_bind(a, mw, second_page(a, REMOTE_ACCESS)), state == IBV_QPS_ERR ? 0 : EINVAL);
		if (state == IBV_QPS_ERR)
			expect(a, 0, WR_FLUSH_ERR);
		OK(ibv_dereg_mr(a->mr));
	}
	PAIR(.type = UD);
	struct ibv_mw *mw = MADE(ibv_alloc_mw(a->pd, IBV_MW_TYPE_1));
	uint32_t rkey = mw->rkey;
	EQUAL(try_bind(a, mw, second_page(a, REMOTE_ACCESS)), EINVAL);
	EQUAL(mw->rkey, rkey);
}

TRAFFIC_CASE(uc_binds_and_uses_windows)
{
	FOR_EACH(type, TYPES) {
		PAIR(.type = UC);
		run(a, via(a, WRITE, PAGE, bound_window(b, type, IBV_ACCESS_REMOTE_WRITE)->rkey), SUCCESS);
		expect_working(a);
		CHECK(got_only(b, PAGE, PAGE));
	}
}

TRAFFIC_CASE(a_key_can_follow_its_unsignalled_bind_to_the_peer)
{
	PAIR();
	struct ibv_mw *mw = MADE(ibv_alloc_mw(b->pd, IBV_MW_TYPE_2));
	struct work bind = unsignalled(bind_request(mw, second_page(b, REMOTE_ACCESS)));
	struct work announce = work(b, SEND_IMM, 0);
	announce.wr.imm_data = bind.wr.bind_mw.rkey;
	receive(a, 1);
	post(b, bind);
	post(b, numbered(announce, 2));
	run(a, via(a, READ, 8, expect(a, 1, SUCCESS).imm_data), SUCCESS);
	expect(b, 2, SUCCESS);
}

TRAFFIC_CASE(a_bound_window_holds_its_region_until_it_is_freed)
{
	FOR_EACH(type, TYPES) {
		PAIR();
		struct ibv_mw *mw = bound_window(b, type, REMOTE_ACCESS);
		struct work read = via(a, READ, 8, mw->rkey);
		EQUAL(ibv_dereg_mr(b->mr), EBUSY);
		EQUAL(change_access(b->mr, 0), IBV_REREG_MR_ERR_CMD);
		run(a, read, SUCCESS);
		OK(ibv_dealloc_mw(mw));
		denied(a, read);
		OK(ibv_dereg_mr(b->mr));
	}
}

TRAFFIC_CASE(type_1_is_rebound_and_unbound_by_any_qp_of_its_pd)
{
	FOR_EACH(unbinds, false, true) {
		PAIR();
		struct side *other = second_connection(b);
		struct ibv_mw *mw = bound_window(b, IBV_MW_TYPE_1, REMOTE_ACCESS);
		uint32_t first_key = mw->rkey;
		run(other, via(other, READ, 8, first_key), SUCCESS);

		struct ibv_mw_bind_info info = second_page(b, REMOTE_ACCESS);
		info.mr = region(b, ALL_ACCESS);
		bind(other->peer, mw, unbinds ? (struct ibv_mw_bind_info){ 0 } : info, SUCCESS);
		CHECK(mw->rkey != first_key);
		if (unbinds)
			denied(other, via(other, READ, 8, mw->rkey));
		else
			run(a, via(a, READ, 8, mw->rkey), SUCCESS);
		denied(a, via(a, READ, 8, first_key));
		OK(ibv_dereg_mr(b->mr));
	}
}

TRAFFIC_CASE(type_1_is_closed_to_another_pd)
{
	PAIR();
	struct side *other = new_pair(SHAPE(), SHAPE());
	uint32_t rkey = bound_window(b, IBV_MW_TYPE_1, REMOTE_ACCESS)->rkey;
	denied(other, aimed(work(other, READ, 8), (uintptr_t)b->memory + PAGE, rkey));
}

TRAFFIC_CASE(type_2_belongs_to_the_qp_that_bound_it)
{
	PAIR();
	struct ibv_mw *mw = bound_window(b, IBV_MW_TYPE_2, REMOTE_ACCESS);
	struct side *other = second_connection(b);
	denied(other, via(other, READ, 8, mw->rkey));
	other = second_connection(b)->peer;
	run(other, invalidation(other, IBV_WR_LOCAL_INV, mw->rkey), MW_BIND_ERR);
	run(a, via(a, READ, 8, mw->rkey), SUCCESS);

	/* That the QP may go first is what makes it type 2B. */
	OK(ibv_destroy_qp(b->qp));
	OK(ibv_dealloc_mw(mw));
	OK(ibv_dereg_mr(b->mr));
}

CASE(type_2_is_bound_only_by_a_request_while_free_and_to_some_bytes)
{
	enum { BOUND, EMPTY, TYPE_1 };
	FOR_EACH(flaw, BOUND, EMPTY, TYPE_1) {
		PAIR();
		struct ibv_mw *mw = MADE(ibv_alloc_mw(a->pd, flaw == TYPE_1 ? IBV_MW_TYPE_1 : IBV_MW_TYPE_2));
		struct ibv_mw_bind_info info = second_page(a, REMOTE_ACCESS);
		if (flaw == BOUND)
			bind(a, mw, info, SUCCESS);
		info.length = flaw == EMPTY ? 0 : PAGE;
		run(a, unsignalled(bind_request(mw, info)), MW_BIND_ERR);
	}
}

TRAFFIC_CASE(an_invalidated_window_is_closed_and_can_be_bound_again)
{
	FOR_EACH(is_local, false, true) {
		PAIR();
		struct ibv_mw *mw = bound_window(b, IBV_MW_TYPE_2, REMOTE_ACCESS);
		/* More rounds than a key has values for its variable byte. */
		for (int round = 0; round < 300; round++) {
			if (round)
				bind(b, mw, second_page(b, REMOTE_ACCESS), SUCCESS);
			run(a, via(a, READ, 8, mw->rkey), SUCCESS);
			if (is_local) {
				EQUAL(run(b, invalidation(b, IBV_WR_LOCAL_INV, mw->rkey), SUCCESS).opcode, IBV_WC_LOCAL_INV);
				continue;
			}
			receive(b, 1);
			EQUAL(run(a, invalidation(a, SEND_INV, mw->rkey), SUCCESS).opcode, IBV_WC_SEND);
			struct ibv_wc wc = expect(b, 1, SUCCESS);
			CHECK(wc.wc_flags == IBV_WC_WITH_INV && wc.invalidated_rkey == mw->rkey && wc.byte_len == 8);
		}
		denied(a, via(a, READ, 8, mw->rkey));
		OK(ibv_dereg_mr(b->mr));
	}
}

TRAFFIC_CASE(a_send_that_finds_no_receive_invalidates_nothing)
{
	UNLIKE_PAIR(SHAPE(.idle = true), SHAPE());
	a->attr.rnr_retry = 0;
	advance(a, IBV_QPS_RTS);
	run(a, invalidation(a, SEND_INV, bound_window(b, IBV_MW_TYPE_2, REMOTE_ACCESS)->rkey), RNR_RETRY_EXC_ERR);
	EQUAL(ibv_dereg_mr(b->mr), EBUSY);
}

/* The specification has the responder stop without a NAK. */
TRAFFIC_CASE(only_a_current_key_of_type_2_can_be_invalidated)
{
	enum { WRONG_KEY, TYPE_1, REGION };
	FOR_EACH(flaw, WRONG_KEY, TYPE_1, REGION)
	FOR_EACH(is_local, false, true) {
		PAIR(.impatient = true);
		uint32_t rkey = bound_window(b, flaw == TYPE_1 ? IBV_MW_TYPE_1 : IBV_MW_TYPE_2, REMOTE_ACCESS)->rkey;
		rkey = flaw == WRONG_KEY ? wrong(rkey) : flaw == REGION ? b->mr->rkey : rkey;
		if (is_local) {
			post(b, unsignalled(invalidation(b, IBV_WR_LOCAL_INV, rkey)));
		} else {
			receive(b, 0);
			run(a, invalidation(a, SEND_INV, rkey), RETRY_EXC_ERR);
		}
		expect(b, 0, MW_BIND_ERR);
		EQUAL(state_of(b), IBV_QPS_ERR);
		EQUAL(ibv_dereg_mr(b->mr), EBUSY);
	}
}
