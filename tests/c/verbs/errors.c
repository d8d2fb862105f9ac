/* Requests that fail: the status at each end, the event, the states, and memory that must stay as it was. */
#include "verbs.h"

enum flaw { WRONG_KEY, KEY_0, DEREGISTERED, OTHER_PD, OTHER_CONTEXT, BEFORE_START, PAST_END, WRAPS_AROUND };
#define FLAWS WRONG_KEY, KEY_0, DEREGISTERED, OTHER_PD, OTHER_CONTEXT, BEFORE_START, PAST_END, WRAPS_AROUND

/* A range of the side's memory that it may not use. One that crosses a bound stays inside the mapping. */
static struct ibv_sge flawed(struct side *side, enum flaw flaw, uint32_t length)
{
	struct ibv_pd *pd = side->pd;
	if (flaw == OTHER_PD || flaw == OTHER_CONTEXT)
		pd = flaw == OTHER_PD ? MADE(ibv_alloc_pd(side->context)) : side->peer->pd;
	struct ibv_mr *mr = MADE(ibv_reg_mr(pd, side->memory + PAGE, flaw == PAST_END ? length - 1 : length, ALL_ACCESS));
	struct ibv_sge sge = { (uintptr_t)mr->addr, length, mr->lkey };
	EQUAL(mr->rkey, mr->lkey);
	if (flaw == DEREGISTERED)
		OK(ibv_dereg_mr(mr));
	sge.lkey = flaw == WRONG_KEY ? wrong(sge.lkey) : flaw == KEY_0 ? 0 : sge.lkey;
	sge.addr = flaw == BEFORE_START ? sge.addr - 8 : flaw == WRAPS_AROUND ? -8ull : sge.addr;
	return sge;
}

static struct work with_local_flaw(struct side *side, struct work request, enum flaw flaw)
{
	request.sge[0] = flawed(side, flaw, request.sge[0].length);
	return request;
}

static struct work with_remote_flaw(struct side *side, struct work request, enum flaw flaw)
{
	struct ibv_sge target = flawed(side->peer, flaw, request.sge[0].length);
	return aimed(request, target.addr, target.lkey);
}

TRAFFIC_CASE(a_bad_source_sends_nothing)
{
	FOR_EACH(type, RC, UC, UD)
	FOR_EACH(opcode, SEND, WRITE_IMM)
	FOR_EACH(length, 8, LONG)
	FOR_EACH(flaw, FLAWS) {
		if (type == UD && (opcode != SEND || length > MTU))
			continue;
		PAIR(.type = type);
		receive(b, 1);
		run(a, unsignalled(with_local_flaw(a, work(a, opcode, length), flaw)), LOC_PROT_ERR);
		EQUAL(state_of(a), type == RC ? IBV_QPS_ERR : IBV_QPS_SQE);
		if (type != RC) {
			OK(modify(a, IBV_QPS_RTS, 0));
			run(a, work(a, SEND_IMM, 0), SUCCESS);
			EQUAL(expect(b, 1, SUCCESS).byte_len, type == UD ? GRH : 0);
		}
		CHECK(type == UD || untouched(b));
		EQUAL(state_of(b), IBV_QPS_RTS);
	}
}

TRAFFIC_CASE(a_bad_last_entry_sends_nothing)
{
	PAIR();
	struct work write = work(a, WRITE, LONG);
	write.wr.num_sge = 2;
	write.sge[1] = flawed(a, WRONG_KEY, 8);
	run(a, work(a, READ, 0), SUCCESS);
	run(a, write, LOC_PROT_ERR);
	linger();
	CHECK(untouched(b));
}

TRAFFIC_CASE(a_bad_sink_fails_when_the_answer_comes)
{
	FOR_EACH(opcode, READ, ADD, SWAP)
	FOR_EACH(flaw, FLAWS) {
		PAIR();
		run(a, unsignalled(with_local_flaw(a, work(a, opcode, 8), flaw)), LOC_PROT_ERR);
		CHECK(untouched(a));
		EQUAL(untouched(b), opcode == READ);
		CHECK(state_of(a) == IBV_QPS_ERR && state_of(b) == IBV_QPS_RTS);
	}
}

TRAFFIC_CASE(only_a_sink_needs_local_write)
{
	FOR_EACH(opcode, SEND, WRITE, READ, ADD, SWAP) {
		PAIR();
		receive(b, 1);
		post(a, from(work(a, opcode, 8), (uintptr_t)a->memory, region(a, 0)->lkey));
		AT(expect_completion(a, 0, opcode == SEND || opcode == WRITE ? IBV_WC_SUCCESS : IBV_WC_LOC_PROT_ERR));
		CHECK(untouched(a));
	}
}

TRAFFIC_CASE(a_bad_remote_range_is_denied)
{
	FOR_EACH(opcode, WRITE, READ, ADD, SWAP)
	FOR_EACH(length, 8, LONG)
	FOR_EACH(flaw, FLAWS) {
		PAIR();
		receive(b, 1);
		denied(a, unsignalled(with_remote_flaw(a, work(a, opcode, length), flaw)));
		expect(b, 1, WR_FLUSH_ERR);
	}
}

TRAFFIC_CASE(the_last_byte_of_a_region_is_usable)
{
	FOR_EACH(opcode, WRITE, READ, ADD) {
		PAIR();
		uint32_t offset = MEMORY - work(a, opcode, LONG).sge[0].length;
		struct work request = from(work(a, opcode, LONG), (uintptr_t)a->memory + offset, a->mr->lkey);
		run(a, aimed(request, (uintptr_t)b->memory + offset, b->mr->rkey), SUCCESS);
		CHECK(got_only(opcode == WRITE ? b : a, offset, MEMORY - offset));
	}
}

TRAFFIC_CASE(a_denied_write_with_immediate_fails_its_receive)
{
	FOR_EACH(flaw, FLAWS) {
		PAIR();
		receive(b, 1);
		run(a, with_remote_flaw(a, work(a, WRITE_IMM, 8), flaw), REM_ACCESS_ERR);
		expect(b, 1, LOC_ACCESS_ERR);
		CHECK(untouched(b) && state_of(b) == IBV_QPS_ERR);
	}
}

static int right_for(int opcode)
{
	if (opcode == WRITE)
		return IBV_ACCESS_REMOTE_WRITE;
	return opcode == READ ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_ATOMIC;
}

TRAFFIC_CASE(each_operation_needs_its_own_right_on_the_region)
{
	FOR_EACH(opcode, WRITE, READ, ADD, SWAP) {
		PAIR();
		run(a, through(work(a, opcode, 8), region(b, IBV_ACCESS_LOCAL_WRITE | right_for(opcode))), SUCCESS);
		denied(a, through(work(a, opcode, 16), region(b, ALL_ACCESS & ~right_for(opcode))));
	}
}

TRAFFIC_CASE(each_operation_needs_its_own_right_on_the_qp)
{
	FOR_EACH(opcode, WRITE, READ, ADD, SWAP)
	FOR_EACH(length, 0, 16) {
		PAIR();
		b->attr.qp_access_flags = right_for(opcode);
		OK(modify(b, IBV_QPS_RTS, IBV_QP_ACCESS_FLAGS));
		run(a, work(a, opcode, 8), SUCCESS);
		b->attr.qp_access_flags = REMOTE_ACCESS & ~right_for(opcode);
		OK(modify(b, IBV_QPS_RTS, IBV_QP_ACCESS_FLAGS));
		rejected(a, work(a, opcode, length));
	}
}

TRAFFIC_CASE(a_responder_of_depth_0_takes_no_read_or_atomic)
{
	FOR_EACH(opcode, READ, ADD) {
		UNLIKE_PAIR(SHAPE(), SHAPE(.idle = true));
		b->attr.max_dest_rd_atomic = 0;
		advance(b, IBV_QPS_RTS);
		run(a, work(a, WRITE, 8), SUCCESS);
		rejected(a, work(a, opcode, 16));
	}
}

TRAFFIC_CASE(with_both_keys_bad_the_one_used_first_is_blamed)
{
	FOR_EACH(opcode, WRITE, READ, ADD, SWAP) {
		PAIR();
		struct work request = with_local_flaw(a, with_remote_flaw(a, work(a, opcode, 8), WRONG_KEY), WRONG_KEY);
		if (opcode == WRITE)
			run(a, request, LOC_PROT_ERR);
		else
			denied(a, request);
	}
}

TRAFFIC_CASE(an_unaligned_atomic_is_invalid_whatever_its_keys)
{
	FOR_EACH(opcode, ADD, SWAP)
	FOR_EACH(offset, 1, 4)
	FOR_EACH(bad_keys, 0, 1, 2, 3) {
		PAIR();
		struct work request = from(work(a, opcode, 8), (uintptr_t)a->memory, a->mr->lkey ^ (bad_keys & 1));
		rejected(a, aimed(request, (uintptr_t)b->memory + offset, b->mr->rkey ^ (bad_keys & 2)));
	}
}

TRAFFIC_CASE(an_atomic_needs_exactly_8_bytes)
{
	FOR_EACH(opcode, ADD, SWAP)
	FOR_EACH(length, 0, 7, 9) {
		PAIR();
		run(a, work(a, READ, 0), SUCCESS);
		struct work request = work(a, opcode, 8);
		request.sge[0].length = length;
		run(a, request, LOC_LEN_ERR);
		CHECK(untouched(a) && untouched(b));
	}
}

TRAFFIC_CASE(a_receive_that_is_too_small_fails_both_ends)
{
	FOR_EACH(length, 1, MTU + 1, LONG) {
		PAIR();
		OK(try_receive(b, 1, range(b, 0, length - 1)));
		receive(b, 2);
		run(a, work(a, SEND, length), REM_INV_REQ_ERR);
		expect(b, 1, LOC_LEN_ERR);
		expect(b, 2, WR_FLUSH_ERR);
		CHECK(all_are(b->memory + length - 1, MEMORY - length + 1, b->fill));
		CHECK(state_of(a) == IBV_QPS_ERR && state_of(b) == IBV_QPS_ERR);
	}
}

TRAFFIC_CASE(a_bad_receive_buffer_stops_the_receiver)
{
	const int read_only = -1;
	FOR_EACH(type, RC, UC, UD)
	FOR_EACH(flaw, FLAWS, read_only) {
		PAIR(.type = type);
		uint32_t length = type == UD ? GRH + 8 : 8;
		struct ibv_sge sink = { (uintptr_t)b->memory, length, region(b, IBV_ACCESS_REMOTE_READ)->lkey };
		OK(try_receive(b, 1, flaw == read_only ? sink : flawed(b, flaw, length)));
		post(a, work(a, SEND, 8));
		AT(expect_completion(a, 0, type == RC ? IBV_WC_REM_OP_ERR : IBV_WC_SUCCESS));
		expect(b, 1, LOC_PROT_ERR);
		EQUAL(state_of(b), IBV_QPS_ERR);
		CHECK(untouched(b) || (type == UD && flaw == PAST_END));
	}
}

TRAFFIC_CASE(only_the_used_part_of_a_receive_is_checked)
{
	PAIR();
	OK(try_receive(b, 1, range(b, 0, MEMORY + 1)));
	run(a, work(a, SEND, MEMORY), SUCCESS);
	expect(b, 1, SUCCESS);
}

TRAFFIC_CASE(requests_before_a_failure_succeed_and_those_after_it_are_flushed)
{
	FOR_EACH(is_local, false, true)
	FOR_EACH(opcode, WRITE, READ) {
		PAIR();
		advance(a, IBV_QPS_SQD);
		post(a, numbered(work(a, READ, LONG), 1));
		post(a, numbered(unsignalled(work(a, WRITE, 0)), 2));
		post(a, numbered(work(a, WRITE, 0), 3));
		post(a, numbered((is_local ? with_local_flaw : with_remote_flaw)(a, work(a, opcode, 8), WRONG_KEY), 4));
		post(a, numbered(unsignalled(work(a, READ, 8)), 5));
		receive(a, 6);
		OK(modify(a, IBV_QPS_RTS, 0));
		expect(a, 1, SUCCESS);
		expect(a, 3, SUCCESS);
		AT(expect_completion(a, 4, is_local ? IBV_WC_LOC_PROT_ERR : IBV_WC_REM_ACCESS_ERR));
		expect(a, 5, WR_FLUSH_ERR);
		expect(a, 6, WR_FLUSH_ERR);
		CHECK(got_only(a, 0, LONG) && untouched(b));
		if (!is_local)
			expect_qp_event(b, QP_ACCESS_ERR);
	}
}

TRAFFIC_CASE(rnr_retries_run_out)
{
	FOR_EACH(opcode, SEND, WRITE_IMM)
	FOR_EACH(retries, 0, 1, 6) {
		UNLIKE_PAIR(SHAPE(.idle = true), SHAPE());
		a->attr.rnr_retry = retries;
		advance(a, IBV_QPS_RTS);
		uint64_t start = nanoseconds(CLOCK_MONOTONIC);
		run(a, work(a, opcode, 8), RNR_RETRY_EXC_ERR);
		/* The peer's min_rnr_timer of 12 asks for 0.64 ms. */
		CHECK(nanoseconds(CLOCK_MONOTONIC) - start >= retries * 640000ull);
		CHECK(state_of(a) == IBV_QPS_ERR && state_of(b) == IBV_QPS_RTS && untouched(b));
	}
}

TRAFFIC_CASE(an_rnr_retry_of_7_waits_for_the_receive)
{
	FOR_EACH(opcode, SEND, WRITE_IMM) {
		PAIR();
		post(a, numbered(work(a, opcode, LONG), 1));
		post(a, numbered(work(a, READ, 0), 2));
		linger();
		expect_nothing(a);
		receive(b, 3);
		expect(a, 1, SUCCESS);
		expect(a, 2, SUCCESS);
		EQUAL(expect(b, 3, SUCCESS).byte_len, LONG);
		CHECK(got_only(b, 0, LONG));
	}
}

TRAFFIC_CASE(retries_take_their_time_and_a_timeout_of_0_never_ends)
{
	UNLIKE_PAIR(SHAPE(.idle = true), SHAPE(.idle = true));
	a->attr.timeout = a->attr.retry_cnt = 0;
	advance(a, IBV_QPS_RTS);
	post(a, work(a, WRITE, 8));

	struct side *other = new_pair(SHAPE(.impatient = true), SHAPE(.idle = true));
	uint64_t start = nanoseconds(CLOCK_MONOTONIC);
	run(other, work(other, WRITE, 8), RETRY_EXC_ERR);
	CHECK(nanoseconds(CLOCK_MONOTONIC) - start >= (other->attr.retry_cnt + 1) * (4096ull << other->attr.timeout));
	expect_nothing(a);
}

TRAFFIC_CASE(uc_drops_a_bad_message_and_goes_on)
{
	FOR_EACH(opcode, WRITE, WRITE_IMM)
	FOR_EACH(length, 8, LONG)
	FOR_EACH(flaw, FLAWS) {
		PAIR(.type = UC);
		receive(b, 1);
		run(a, with_remote_flaw(a, work(a, opcode, length), flaw), SUCCESS);
		run(a, work(a, SEND, 0), SUCCESS);
		EQUAL(expect(b, 1, SUCCESS).opcode, IBV_WC_RECV);
		CHECK(untouched(b));
	}
}

TRAFFIC_CASE(uc_drops_a_message_that_has_no_fitting_receive)
{
	PAIR(.type = UC);
	run(a, work(a, SEND, LONG), SUCCESS);
	run(a, work(a, WRITE, 1), SUCCESS);
	UNTIL(!untouched(b));
	CHECK(got_only(b, 0, 1));

	OK(try_receive(b, 1, range(b, 0, MTU + 1)));
	run(a, work(a, SEND, LONG), SUCCESS);
	run(a, work(a, SEND, 7), SUCCESS);
	EQUAL(expect(b, 1, SUCCESS).byte_len, 7);
}
