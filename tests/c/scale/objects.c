/* SIZE objects of one kind in one process. */
#include "scale.h"

/* Two packets. */
#define MESSAGE (MTU + 8)

static struct ibv_wc next_success(struct side *side)
{
	struct ibv_wc wc = next_completion(side);
	EQUAL(wc.status, IBV_WC_SUCCESS);
	return wc;
}

/* A side that has only a QP to itself. */
static struct side sibling(struct side *side, struct ibv_srq *srq)
{
	struct side other = *side;
	struct ibv_qp_init_attr init = small_qp(side->cq);
	init.srq = srq;
	other.qp = MADE(ibv_create_qp(side->pd, &init));
	return other;
}

static struct ibv_sge message_of(struct side *side, size_t number)
{
	return range(side, number * MESSAGE, MESSAGE);
}

TRAFFIC_CASE(qps)
{
	size_t pairs = parameter("SIZE") / 2;
	PAIR(.cqe = pairs, .idle = true);
	struct ibv_srq *srq = new_srq(b->pd, pairs);
	struct side *senders = (void *)new_memory(2 * pairs * sizeof(*senders), 1), *receivers = senders + pairs;
	enlarge(a, pairs * MESSAGE);
	enlarge(b, pairs * MESSAGE);
	a->attr.timeout = parameter("ACK_TIMEOUT");
	for (size_t i = 0; i < pairs; i++)
		stamp(a->memory + i * MESSAGE, MESSAGE, i);

	begin_phases();
	for (size_t i = 0; i < pairs; i++) {
		senders[i] = sibling(a, NULL);
		receivers[i] = sibling(b, srq);
		senders[i].attr.dest_qp_num = receivers[i].qp->qp_num;
		receivers[i].attr.dest_qp_num = senders[i].qp->qp_num;
		advance(&senders[i], IBV_QPS_RTS);
		advance(&receivers[i], IBV_QPS_RTS);
	}
	end_phase("create");

	for (size_t i = 0; i < pairs; i++)
		OK(try_receive(&receivers[i], i, message_of(b, i)));
	for (size_t i = 0; i < pairs; i++) {
		struct work request = work(a, SEND_IMM, MESSAGE);
		request.sge[0] = message_of(a, i);
		request.wr.imm_data = i;
		post(&senders[i], request);
	}
	for (size_t i = 0; i < pairs; i++) {
		next_success(a);
		struct ibv_wc wc = next_success(b);
		EQUAL(wc.qp_num, receivers[wc.imm_data].qp->qp_num);
		CHECK(is_stamped(b->memory + wc.wr_id * MESSAGE, MESSAGE, wc.imm_data));
	}
	end_phase("use");

	/* Each sender gets a completion, and each receiver an event. */
	for (size_t i = 0; i < pairs; i++) {
		advance(&senders[i], IBV_QPS_ERR);
		advance(&receivers[i], IBV_QPS_ERR);
		post(&senders[i], numbered(work(a, SEND, 0), i));
	}
	/* Half of them go unread, and the others must still come in order. */
	for (size_t i = 0; i + 1 < pairs; i += 2) {
		OK(ibv_destroy_qp(senders[i + 1].qp));
		OK(ibv_destroy_qp(receivers[i + 1].qp));
		expect(&senders[i], i, WR_FLUSH_ERR);
		expect_qp_event(&receivers[i], QP_LAST_WQE_REACHED);
		OK(ibv_destroy_qp(senders[i].qp));
		OK(ibv_destroy_qp(receivers[i].qp));
	}
	end_phase("destroy");
	expect_nothing(a);
}

TRAFFIC_CASE(regions)
{
	size_t count = parameter("SIZE");
	PAIR();
	struct ibv_mr **regions = (void *)new_memory(count * sizeof(*regions), 1);
	uint64_t *words = (void *)new_memory(count * sizeof(*words), 1);

	begin_phases();
	for (size_t i = 0; i < count; i++)
		regions[i] = MADE(ibv_reg_mr(b->pd, &words[i], sizeof(*words), ALL_ACCESS));
	end_phase("create");

	for (uint64_t i = 0; i < count + DEPTH; i++) {
		if (i >= DEPTH)
			expect(a, i - DEPTH, SUCCESS);
		if (i < count) {
			struct work write = flagged(from(work(a, WRITE, sizeof(i)), (uintptr_t)&i, 0), IBV_SEND_INLINE);
			post(a, numbered(through(write, regions[i]), i));
		}
	}
	for (size_t i = 0; i < count; i++)
		EQUAL(words[i], i);
	end_phase("use");

	struct work stale = through(work(a, WRITE, 8), regions[count / 2]);
	for (size_t i = 0; i < count; i++)
		OK(ibv_dereg_mr(regions[i]));
	end_phase("destroy");
	denied(a, stale);
}

/* All on one channel, where each has an event that is never read. */
CASE(cqs)
{
	size_t count = parameter("SIZE");
	struct side *a = new_side(near, SHAPE(.with_channel = true));
	struct ibv_cq **cqs = (void *)new_memory(count * sizeof(*cqs), 1);

	begin_phases();
	for (size_t i = 0; i < count; i++)
		cqs[i] = MADE(ibv_create_cq(near, 1, NULL, a->channel, 0));
	end_phase("create");

	for (size_t i = 0; i < count; i++) {
		a->cq = cqs[i];
		struct side user = sibling(a, NULL);
		OK(ibv_req_notify_cq(cqs[i], 0));
		advance(&user, IBV_QPS_INIT);
		OK(modify(&user, IBV_QPS_ERR, 0));
		receive(&user, i);
		expect(&user, i, WR_FLUSH_ERR);
		OK(ibv_destroy_qp(user.qp));
	}
	end_phase("use");

	for (size_t i = count; i-- > 0;) {
		CHECK(is_readable(a->channel->fd));
		OK(ibv_destroy_cq(cqs[i]));
	}
	end_phase("destroy");
	CHECK(!is_readable(a->channel->fd));
}
