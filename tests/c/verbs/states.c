/* Creating QPs, their states and attributes, and work in each state. */
#include "verbs.h"

#define RESET IBV_QPS_RESET
#define INIT IBV_QPS_INIT
#define RTR IBV_QPS_RTR
#define RTS IBV_QPS_RTS
#define SQD IBV_QPS_SQD
#define SQE IBV_QPS_SQE
#define ERR IBV_QPS_ERR

CASE(a_qp_needs_both_cqs_and_a_known_type)
{
	struct side *a = new_side(near, SHAPE());
	struct ibv_qp_init_attr init = small_qp(a->cq);
	init.send_cq = NULL;
	REFUSED(ibv_create_qp(a->pd, &init), EINVAL);
	init = small_qp(a->cq);
	init.recv_cq = NULL;
	REFUSED(ibv_create_qp(a->pd, &init), EINVAL);
	/* 0 and 1 are the kernel's management QPs. */
	FOR_EACH(type, 0, 1, 77) {
		init = small_qp(a->cq);
		init.qp_type = type;
		REFUSED(ibv_create_qp(a->pd, &init), EINVAL);
	}
}

CASE(a_new_qp_reports_what_it_was_made_with)
{
	struct ibv_pd *pd = MADE(ibv_alloc_pd(near));
	struct ibv_cq *receive_cq = MADE(ibv_create_cq(near, 1, NULL, NULL, 0));
	struct ibv_srq *srq = new_srq(pd, 1);
	FOR_EACH(type, RC, UD) {
		struct shape shape = { .type = type, .pd = pd, .receive_cq = receive_cq, .srq = srq, .signal_all = type == RC };
		struct side *a = new_side(near, shape);
		struct ibv_qp *qp = a->qp;
		CHECK(qp->context == near && qp->qp_context == a && qp->pd == pd && qp->srq == srq && qp->state == RESET);
		CHECK(qp->send_cq == a->cq && qp->recv_cq == receive_cq && qp->qp_type == type);

		struct ibv_qp_attr attr;
		struct ibv_qp_init_attr init;
		OK(ibv_query_qp(qp, &attr, IBV_QP_STATE | IBV_QP_CAP, &init));
		CHECK(init.qp_context == a && init.send_cq == a->cq && init.recv_cq == receive_cq && init.srq == srq);
		CHECK(init.qp_type == type && init.sq_sig_all == shape.signal_all && attr.qp_state == RESET);
		CHECK(init.cap.max_send_wr == DEPTH && init.cap.max_recv_wr == 0);
	}
}

CASE(attributes_read_back_as_they_were_set)
{
	PAIR(.idle = true);
	struct ibv_qp_attr *set = &a->attr;
	set->qp_access_flags = IBV_ACCESS_REMOTE_READ;
	set->path_mtu = IBV_MTU_512;
	/* Only 24 bits of a PSN count, and programs pass random numbers. */
	set->rq_psn = 0xab123456;
	set->sq_psn = 0xcd654321;
	set->max_rd_atomic = 2;
	set->max_dest_rd_atomic = 8;
	set->timeout = 3;
	set->retry_cnt = 5;
	set->rnr_retry = 6;
	set->ah_attr.sl = 3;
	set->ah_attr.grh = (struct ibv_global_route){ set->ah_attr.grh.dgid, 0x12345, 1, 9, 0x68 };
	advance(a, RTS);
	EQUAL(a->qp->state, RTS);

	struct ibv_qp_attr got = query(a);
#define SAME(field) EQUAL(got.field, set->field)
	SAME(qp_access_flags), SAME(path_mtu), SAME(dest_qp_num), SAME(port_num), SAME(pkey_index);
	SAME(max_rd_atomic), SAME(max_dest_rd_atomic), SAME(timeout), SAME(retry_cnt), SAME(rnr_retry), SAME(min_rnr_timer);
	SAME(ah_attr.is_global), SAME(ah_attr.port_num), SAME(ah_attr.sl), SAME(ah_attr.grh.dgid.global.interface_id);
	SAME(ah_attr.grh.flow_label), SAME(ah_attr.grh.sgid_index), SAME(ah_attr.grh.hop_limit);
	SAME(ah_attr.grh.traffic_class);
	EQUAL(got.rq_psn, 0x123456);
	EQUAL(got.sq_psn, 0x654321);
	CHECK(got.qp_state == RTS && got.cur_qp_state == RTS && !got.sq_draining);
}

static bool is_transition(int from, int to)
{
	return to == RESET || (to == ERR && from != RESET) || (from <= INIT && to == INIT) || (from == INIT && to == RTR) ||
	       (from == RTR && to == RTS) || ((from == RTS || from == SQD) && (to == RTS || to == SQD));
}

CASE(only_the_specified_transitions_exist)
{
	FOR_EACH(type, RC, UC, UD)
	FOR_EACH(from, RESET, INIT, RTR, RTS, SQD, ERR)
	FOR_EACH(to, RESET, INIT, RTR, RTS, SQD, SQE, ERR, IBV_QPS_UNKNOWN, 99) {
		struct side *a = new_side(near, SHAPE(.type = type));
		advance(a, from);
		bool is_legal = is_transition(from, to);
		EQUAL(modify(a, to, is_legal && to != from + 1 ? 0 : required_mask(type, to)), is_legal ? 0 : EINVAL);
		EQUAL(state_of(a), is_legal ? to : from);
		free_side(a);
	}
}

/* What each step up may carry besides what it requires, apart from an alternate path. */
static int optional_mask(int type, int state)
{
	int admission = type == UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS;
	if (state == RTR)
		return IBV_QP_PKEY_INDEX | admission;
	return state == RTS ? IBV_QP_CUR_STATE | admission | (type == RC ? IBV_QP_MIN_RNR_TIMER : 0) : 0;
}

CASE(each_step_up_takes_exactly_its_attributes)
{
	FOR_EACH(type, RC, UC, UD)
	FOR_EACH(state, INIT, RTR, RTS)
	for (int bit = IBV_QP_CUR_STATE; bit <= IBV_QP_DEST_QPN; bit <<= 1) {
		note("bit %#x", bit);
		struct side *a = new_side(near, SHAPE(.type = type));
		advance(a, a->attr.cur_qp_state = state - 1);
		int error = modify(a, state, required_mask(type, state) ^ bit);
		if (bit == IBV_QP_ALT_PATH)
			CHECK(error == EINVAL || error == EOPNOTSUPP);
		else if (bit != IBV_QP_PATH_MIG_STATE)
			EQUAL(error, optional_mask(type, state) & bit ? 0 : EINVAL);
		EQUAL(state_of(a), error ? state - 1 : state);
		free_side(a);
	}
}

CASE(a_bad_value_changes_nothing)
{
#define REFUSES(state, change) \
	do { \
		struct side *a = new_side(near, SHAPE()); \
		advance(a, state - 1); \
		struct ibv_qp_attr before = query(a); \
		a->attr.qp_access_flags = 0; \
		a->attr.change; \
		EQUAL(modify(a, state, required_mask(RC, state) | IBV_QP_ACCESS_FLAGS), EINVAL); \
		EQUAL(state_of(a), state - 1); \
		EQUAL(query(a).qp_access_flags, before.qp_access_flags); \
	} while (0)
	REFUSES(INIT, port_num = 0);
	REFUSES(INIT, port_num = 2);
	REFUSES(INIT, pkey_index = 1);
	REFUSES(RTR, path_mtu = 0);
	REFUSES(RTR, path_mtu = IBV_MTU_4096 + 1);
	REFUSES(RTR, min_rnr_timer = 32);
	REFUSES(RTR, ah_attr.is_global = 0);
	REFUSES(RTR, ah_attr.port_num = 2);
	REFUSES(RTR, ah_attr.grh.sgid_index = 63);
	REFUSES(RTR, ah_attr.grh.dgid = (union ibv_gid){ 0 });
	REFUSES(RTR, ah_attr.grh.dgid.raw[0] = 0xff);
	REFUSES(RTS, timeout = 32);
	REFUSES(RTS, retry_cnt = 8);
	REFUSES(RTS, rnr_retry = 8);

	PAIR();
	a->attr.cur_qp_state = SQD;
	EQUAL(modify(a, RTS, IBV_QP_CUR_STATE), EINVAL);
}

TRAFFIC_CASE(a_running_qp_changes_its_access_but_not_its_path)
{
	PAIR();
	FOR_EACH(bit, IBV_QP_AV, IBV_QP_PATH_MTU, IBV_QP_DEST_QPN, IBV_QP_SQ_PSN, IBV_QP_RQ_PSN, IBV_QP_TIMEOUT, IBV_QP_CAP)
		EQUAL(ibv_modify_qp(b->qp, &b->attr, bit), EINVAL);
	run(a, work(a, WRITE, 8), SUCCESS);
	b->attr.qp_access_flags = IBV_ACCESS_REMOTE_READ;
	OK(ibv_modify_qp(b->qp, &b->attr, IBV_QP_ACCESS_FLAGS));
	run(a, work(a, READ, 8), SUCCESS);
	rejected(a, work(a, WRITE, 16));
}

CASE(posting_in_each_state)
{
	FOR_EACH(type, RC, UC, UD)
	FOR_EACH(state, RESET, INIT, RTR, SQD, ERR) {
		PAIR(.type = type, .idle = true);
		advance(a, state);
		EQUAL(try_post(a, numbered(unsignalled(work(a, SEND, 8)), 1)), state < RTS ? EINVAL : 0);
		EQUAL(try_receive(a, 2, range(a, 0, 8)), state == RESET ? EINVAL : 0);
		if (state == ERR) {
			expect(a, 1, WR_FLUSH_ERR);
			expect(a, 2, WR_FLUSH_ERR);
		}
		expect_nothing(a);
	}
}

TRAFFIC_CASE(sending_to_a_peer_that_receives)
{
	FOR_EACH(type, RC, UC, UD)
	FOR_EACH(state, RTR, RTS, SQD) {
		UNLIKE_PAIR(SHAPE(.type = type), SHAPE(.type = type, .idle = true));
		advance(b, INIT);
		receive(b, 1);
		advance(b, state);
		run(a, work(a, SEND, 8), SUCCESS);
		expect(b, 1, SUCCESS);
		expect_working(a);
		if (state == RTR && type != UD)
			expect_qp_event(b, COMM_EST);
		if (type == RC)
			run(a, work(a, READ, 8), SUCCESS);
		EQUAL(state_of(b), state);
	}
}

TRAFFIC_CASE(sending_to_a_peer_that_does_not_receive)
{
	const int gone = -1;
	FOR_EACH(type, RC, UC, UD)
	FOR_EACH(state, RESET, INIT, ERR, gone) {
		UNLIKE_PAIR(SHAPE(.type = type, .impatient = true), SHAPE(.type = type, .idle = true));
		advance(b, state == gone ? RTS : state);
		if (state == INIT || state == gone)
			receive(b, 1);
		if (state == gone)
			OK(ibv_destroy_qp(b->qp));
		post(a, work(a, SEND, 8));
		AT(expect_completion(a, 0, type == RC ? IBV_WC_RETRY_EXC_ERR : IBV_WC_SUCCESS));
		EQUAL(state_of(a), type == RC ? ERR : RTS);
		expect_nothing(b);
		CHECK(untouched(b));
	}
}

TRAFFIC_CASE(a_peer_that_comes_up_late_gets_the_retry)
{
	PAIR(.idle = true);
	a->attr.timeout = 17;
	advance(a, RTS);
	post(a, work(a, WRITE, LONG));
	expect_nothing(a);
	advance(b, RTR);
	expect(a, 0, SUCCESS);
	expect_qp_event(b, COMM_EST);
	CHECK(got_only(b, 0, LONG));
}

TRAFFIC_CASE(a_peer_of_another_type_takes_nothing)
{
	FOR_EACH(own, RC, UC, UD)
	FOR_EACH(other, RC, UC, UD) {
		if (own == other)
			continue;
		UNLIKE_PAIR(SHAPE(.type = own, .impatient = true), SHAPE(.type = other));
		receive(b, 1);
		post(a, work(a, SEND, 8));
		AT(expect_completion(a, 0, own == RC ? IBV_WC_RETRY_EXC_ERR : IBV_WC_SUCCESS));
		expect_nothing(b);
		EQUAL(state_of(b), RTS);
	}
}

TRAFFIC_CASE(the_error_state_flushes_both_queues_in_order)
{
	PAIR();
	/* The peer has no receive, so the first request holds up the rest. */
	for (int id = 0; id < 4; id++) {
		post(a, numbered(unsignalled(work(a, id ? WRITE : SEND, 8)), id));
		receive(a, 10 + id);
	}
	advance(a, ERR);
	FOR_EACH(id, 0, 1, 2, 3, 10, 11, 12, 13)
		expect(a, id, WR_FLUSH_ERR);
	expect_nothing(a);
	CHECK(untouched(b));
	EQUAL(state_of(b), RTS);
}

TRAFFIC_CASE(a_reset_forgets_work_and_completions_and_the_qp_works_again)
{
	FOR_EACH(type, RC, UC, UD)
	FOR_EACH(state, SQD, ERR) {
		PAIR(.type = type);
		expect_working(a);
		advance(a, state);
		for (int id = 0; id < DEPTH; id++) {
			post(a, work(a, SEND, 8));
			receive(a, id);
		}
		OK(modify(a, RESET, 0));
		OK(modify(b, RESET, 0));
		expect_nothing(a);
		EQUAL(query(a).qp_access_flags | query(a).dest_qp_num | query(a).qkey, 0);
		advance(a, RTS);
		advance(b, RTS);
		for (int round = 0; round <= DEPTH; round++)
			expect_working(a), expect_working(b);
	}
}

TRAFFIC_CASE(sqd_holds_new_sends_until_rts)
{
	FOR_EACH(type, RC, UC, UD)
	FOR_EACH(notify, 0, 1) {
		PAIR(.type = type);
		a->attr.en_sqd_async_notify = notify;
		OK(modify(a, SQD, IBV_QP_EN_SQD_ASYNC_NOTIFY));
		if (notify)
			expect_qp_event(a, SQ_DRAINED);
		CHECK(!query(a).sq_draining);
		receive(b, 1);
		post(a, work(a, SEND, 8));
		expect_nothing(b);
		expect_working(b);
		OK(modify(a, RTS, 0));
		expect(a, 0, SUCCESS);
		expect(b, 1, SUCCESS);
	}
}

TRAFFIC_CASE(sqd_drains_what_has_begun_and_then_allows_a_new_path)
{
	PAIR();
	post(a, numbered(work(a, SEND, 8), 1));
	a->attr.en_sqd_async_notify = 1;
	OK(modify(a, SQD, IBV_QP_EN_SQD_ASYNC_NOTIFY));
	post(a, numbered(work(a, WRITE, 16), 2));
	expect_no_event(near);
	CHECK(query(a).sq_draining);
	a->attr.timeout = 20;
	EQUAL(modify(a, SQD, IBV_QP_TIMEOUT), EINVAL);

	receive(b, 3);
	expect_qp_event(a, SQ_DRAINED);
	CHECK(!query(a).sq_draining);
	expect(a, 1, SUCCESS);
	expect_nothing(a);
	a->attr.ah_attr.grh.hop_limit = 7;
	OK(modify(a, SQD, IBV_QP_TIMEOUT | IBV_QP_AV));
	CHECK(query(a).timeout == 20 && query(a).ah_attr.grh.hop_limit == 7);
	OK(modify(a, RTS, 0));
	expect(a, 2, SUCCESS);
}

TRAFFIC_CASE(sqe_flushes_sends_while_receives_go_on)
{
	FOR_EACH(type, UC, UD) {
		PAIR(.type = type);
		expect_working(a);
		run(a, from(work(a, SEND, 8), (uintptr_t)a->memory, wrong(a->mr->lkey)), LOC_PROT_ERR);
		EQUAL(state_of(a), SQE);
		run(a, work(a, SEND, 8), WR_FLUSH_ERR);
		expect_working(b);
		EQUAL(modify(a, SQD, 0), EINVAL);
		a->attr.cur_qp_state = SQE;
		OK(modify(a, RTS, IBV_QP_CUR_STATE));
		expect_working(a);
	}
}

TRAFFIC_CASE(psns_advance_by_packets)
{
	PAIR();
	run(a, work(a, WRITE, LONG), SUCCESS);
	run(a, work(a, READ, LONG), SUCCESS);
	EQUAL(query(a).sq_psn, (a->attr.sq_psn + 6) & 0xffffff);
	EQUAL(query(b).rq_psn, query(a).sq_psn);
}

TRAFFIC_CASE(a_wrong_first_psn_fails_rc_but_not_uc)
{
	FOR_EACH(type, RC, UC)
	FOR_EACH(offset, 100, -100) {
		PAIR(.type = type, .idle = true, .impatient = true);
		a->attr.sq_psn += offset;
		advance(a, RTS);
		advance(b, RTS);
		if (type == UC) {
			expect_working(a);
			continue;
		}
		run(a, work(a, WRITE, 8), RETRY_EXC_ERR);
		CHECK(untouched(b));
	}
}

TRAFFIC_CASE(path_mtus_that_differ_fail_the_first_long_message)
{
	FOR_EACH(mtu, IBV_MTU_512, IBV_MTU_2048) {
		PAIR(.idle = true);
		a->attr.path_mtu = mtu;
		advance(a, RTS);
		advance(b, RTS);
		run(a, work(a, WRITE, 8), SUCCESS);
		rejected(a, work(a, WRITE, LONG));
	}
}

TRAFFIC_CASE(a_send_whose_ack_has_come_is_not_flushed)
{
	PAIR();
	receive(b, 1);
	hold_progress_thread();
	post(a, work(a, SEND, 8));
	expect(b, 1, SUCCESS);
	advance(a, IBV_QPS_ERR);
	expect(a, 0, SUCCESS);
	release_progress_thread();
}
