/* The flush operation, which rdma-core 44 has no call for. */
#include "verbs.h"

#ifdef NEWER_RDMA_CORE

#define FLUSH_PAIR() \
	PAIR(.extended = true, .more_operations = IBV_QP_EX_WITH_FLUSH); \
	b->attr.qp_access_flags |= IBV_ACCESS_FLUSH_GLOBAL | IBV_ACCESS_FLUSH_PERSISTENT; \
	OK(modify(b, IBV_QPS_RTS, IBV_QP_ACCESS_FLAGS))

static int post_flush(struct side *side, uint32_t rkey, size_t length, int placement, int level)
{
	ibv_wr_start(side->qp_ex);
	side->qp_ex->wr_id = 0;
	side->qp_ex->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_flush(side->qp_ex, rkey, (uintptr_t)side->peer->memory, length, placement, level);
	return ibv_wr_complete(side->qp_ex);
}

TRAFFIC_CASE(a_flush_completes_after_the_writes_before_it)
{
	FOR_EACH(level, IBV_FLUSH_RANGE, IBV_FLUSH_MR) {
		FLUSH_PAIR();
		uint32_t rkey = region(b, IBV_ACCESS_FLUSH_GLOBAL)->rkey;
		post(a, unsignalled(work(a, WRITE, MEMORY)));
		OK(post_flush(a, rkey, level == IBV_FLUSH_MR ? 2 * MEMORY : MEMORY, IBV_FLUSH_GLOBAL, level));
		EQUAL(expect(a, 0, SUCCESS).opcode, IBV_WC_FLUSH);
		CHECK(got_only(b, 0, MEMORY));
	}
}

TRAFFIC_CASE(a_flush_needs_its_right_and_a_good_range)
{
	enum { NO_RIGHT, WRONG_KEY, PAST_END, PERSISTENT };
	FOR_EACH(flaw, NO_RIGHT, WRONG_KEY, PAST_END, PERSISTENT) {
		FLUSH_PAIR();
		uint32_t rkey = region(b, ALL_ACCESS | (flaw == NO_RIGHT ? 0 : IBV_ACCESS_FLUSH_GLOBAL))->rkey;
		OK(post_flush(a, flaw == WRONG_KEY ? wrong(rkey) : rkey, MEMORY + (flaw == PAST_END),
			      flaw == PERSISTENT ? IBV_FLUSH_PERSISTENT : IBV_FLUSH_GLOBAL, IBV_FLUSH_RANGE));
		expect(a, 0, REM_ACCESS_ERR);
		expect_qp_event(b, QP_ACCESS_ERR);
	}
}

CASE(no_memory_is_persistent)
{
	struct side *a = new_side(near, SHAPE());
	REFUSED(ibv_reg_mr(a->pd, a->memory, PAGE, IBV_ACCESS_FLUSH_PERSISTENT), EOPNOTSUPP);
}

#endif
