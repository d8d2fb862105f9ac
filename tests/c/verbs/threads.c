/* Many threads at once, and objects that change or end under traffic. */
#include "verbs.h"

#define THREADS 6
#define ROUNDS 200

static void live_alone(int number, void *unused)
{
	(void)unused;
	for (int round = 0; round < 15; round++) {
		struct ibv_context *own = open_context();
		struct shape shape = { .type = (int[]){ RC, UC, UD }[(number + round) % 3], .with_channel = true };
		struct shape second = shape;
		second.pd = MADE(ibv_alloc_pd(own));
		UNLIKE_PAIR(shape, second);
		struct ibv_srq *srq = new_srq(a->pd, 4);
		struct ibv_mw *mw = MADE(ibv_alloc_mw(a->pd, IBV_MW_TYPE_2));
		OK(ibv_req_notify_cq(b->cq, 0));
		expect_working(a);
		if (shape.type == RC)
			denied(a, aimed(work(a, READ, 8), (uintptr_t)b->memory, mw->rkey));
		EQUAL(ibv_dealloc_pd(a->pd), EBUSY);
		OK(ibv_dealloc_mw(mw));
		OK(ibv_destroy_srq(srq));
		free_side(a);
		free_side(b);
		OK(ibv_close_device(own));
	}
}

TRAFFIC_CASE(threads_create_use_break_and_destroy_their_own_objects)
{
	in_threads(THREADS, live_alone, NULL);
}

struct tally {
	struct side *side;
	struct ibv_srq *srq;
	atomic_int count;
	atomic_char seen[THREADS * ROUNDS];
};

static void count_once(struct tally *tally, uint64_t id)
{
	CHECK(id < COUNT(tally->seen) && !tally->seen[id]++);
	tally->count++;
}

static void reap(struct tally *tally)
{
	struct ibv_wc wc;
	while (poll_one(tally->side, &wc)) {
		EQUAL(wc.status, IBV_WC_SUCCESS);
		count_once(tally, wc.wr_id);
	}
}

static void share_a_qp(int number, void *shared)
{
	struct tally *tally = shared;
	struct side *a = tally->side;
	for (int id = number * ROUNDS; id < (number + 1) * ROUNDS; id++) {
		struct work add = numbered(from(work(a, ADD, 8), (uintptr_t)a->memory + 8 * id, a->mr->lkey), id);
		int error;
		UNTIL((error = try_post(a, add)) != ENOMEM)
			reap(tally);
		OK(error);
	}
	UNTIL(tally->count == THREADS * ROUNDS)
		reap(tally);
}

TRAFFIC_CASE(threads_share_one_qp_and_one_cq)
{
	PAIR();
	word(b) = 0;
	in_threads(THREADS, share_a_qp, &(struct tally){ .side = a });
	struct tally originals = { 0 };
	for (int id = 0; id < THREADS * ROUNDS; id++)
		count_once(&originals, ((uint64_t *)a->memory)[id]);
}

static void share_an_srq(int number, void *shared)
{
	struct tally *tally = shared;
	UNLIKE_PAIR(SHAPE(), SHAPE(.pd = tally->srq->pd, .srq = tally->srq));
	for (int id = number * ROUNDS; id < (number + 1) * ROUNDS; id++) {
		receive(b, id);
		post(a, work(a, SEND, LONG));
		/* Each thread has at most one receive outstanding, so these sizes always suffice. */
		OK(ibv_modify_srq(tally->srq, &(struct ibv_srq_attr){ .max_wr = THREADS << id % 4 }, IBV_SRQ_MAX_WR));
		OK(ibv_resize_cq(b->cq, 1 << id % 8));
		struct ibv_wc wc = next_completion(b);
		CHECK(wc.status == IBV_WC_SUCCESS && wc.byte_len == LONG);
		count_once(tally, wc.wr_id);
		expect(a, 0, SUCCESS);
	}
}

TRAFFIC_CASE(threads_share_one_srq_and_resize_queues_under_traffic)
{
	struct tally tally = { .srq = new_srq(MADE(ibv_alloc_pd(far)), THREADS) };
	in_threads(THREADS, share_an_srq, &tally);
	EQUAL(tally.count, THREADS * ROUNDS);
}

static void add_to_one_word(int number, void *shared)
{
	struct side *target = shared;
	UNLIKE_PAIR(SHAPE(), SHAPE(.pd = target->pd));
	for (int round = 0; round < ROUNDS; round++) {
		post(a, through(work(a, ADD, 8), target->mr));
		for (int i = 0; i < 100 * number; i++)
			__atomic_fetch_add(&word(target), 1ull << 32, __ATOMIC_RELAXED);
		expect(a, 0, SUCCESS);
	}
}

TRAFFIC_CASE(atomics_are_atomic_among_qps_and_processors)
{
	struct side *target = new_side(far, SHAPE());
	word(target) = 0;
	in_threads(THREADS, add_to_one_word, target);
	EQUAL(word(target), ROUNDS * (THREADS + (100ull * THREADS * (THREADS - 1) / 2 << 32)));
}

/* Arms, looks once more and sleeps, so that a lost wake-up is a hang. */
static void sleep_until_received(struct side *side)
{
	struct ibv_wc wc;
	while (OK(ibv_req_notify_cq(side->cq, 0)), !poll_one(side, &wc))
		consume_cq_event(side);
	CHECK(wc.status == IBV_WC_SUCCESS && wc.opcode == IBV_WC_RECV);
}

static void play_ping_pong(int number, void *shared)
{
	struct side *side = ((struct side **)shared)[number / 2];
	side = number % 2 ? side->peer : side;
	for (int round = 0; round < ROUNDS; round++) {
		if (number % 2)
			sleep_until_received(side);
		post(side, unsignalled(work(side, SEND, 0)));
		if (number % 2 == 0)
			sleep_until_received(side);
	}
}

TRAFFIC_CASE(sleeping_threads_miss_no_completion)
{
	struct side *pairs[THREADS / 2];
	for (size_t i = 0; i < COUNT(pairs); i++) {
		PAIR(.with_channel = true, .depth = ROUNDS);
		for (int id = 0; id < ROUNDS; id++)
			receive(a, id), receive(b, id);
		pairs[i] = a;
	}
	in_threads(THREADS, play_ping_pong, pairs);
}

static void raise_or_read_events(int number, void *shared)
{
	struct tally *tally = shared;
	for (int id = number / 2 * ROUNDS; id < (number / 2 + 1) * ROUNDS; id++) {
		struct ibv_async_event event;
		if (number % 2) {
			OK(ibv_get_async_event(near, &event));
			struct ibv_qp *qp = event.element.qp;
			EQUAL(event.event_type, IBV_EVENT_QP_LAST_WQE_REACHED);
			count_once(tally, (uintptr_t)qp->qp_context);
			ibv_ack_async_event(&event);
			continue;
		}
		struct ibv_qp_init_attr init = small_qp(tally->side->cq);
		init.srq = tally->srq;
		init.qp_context = (void *)(uintptr_t)id;
		struct side side = { .qp = MADE(ibv_create_qp(tally->side->pd, &init)), .attr = tally->side->attr };
		advance(&side, IBV_QPS_INIT);
		OK(modify(&side, IBV_QPS_ERR, 0));
		UNTIL(tally->seen[id]);
		OK(ibv_destroy_qp(side.qp));
	}
}

CASE(each_async_event_reaches_one_thread)
{
	struct side *a = new_side(near, SHAPE());
	struct tally tally = { .side = a, .srq = new_srq(a->pd, 1) };
	in_threads(THREADS, raise_or_read_events, &tally);
	EQUAL(tally.count, THREADS / 2 * ROUNDS);
}

enum ending { DEREGISTER, DESTROY, STOP, RESET };

struct stream {
	struct side *sender, *ender;
	struct work request;
	enum ending ending;
	atomic_int completed;
	enum ibv_wc_status status;
};

/* Keeps the send queue full until a request fails, and checks that the rest is flushed in order. */
static void send_until_failure(struct stream *stream)
{
	uint64_t posted = 0;
	do {
		for (; posted < stream->completed + (uint64_t)DEPTH; posted++)
			post(stream->sender, numbered(stream->request, posted));
		struct ibv_wc wc = next_completion(stream->sender);
		EQUAL(wc.wr_id, stream->completed++);
		stream->status = wc.status;
	} while (stream->status == IBV_WC_SUCCESS);
	for (uint64_t id = stream->completed; id < posted; id++)
		expect(stream->sender, id, WR_FLUSH_ERR);
}

static void stream_or_end(int number, void *shared)
{
	struct stream *stream = shared;
	struct side *side = stream->ender;
	if (number == 0)
		return send_until_failure(stream);
	UNTIL(stream->completed > DEPTH / 2);
	if (stream->ending == DEREGISTER)
		OK(ibv_dereg_mr(side->mr));
	else if (stream->ending == DESTROY)
		OK(ibv_destroy_qp(side->qp));
	else
		OK(modify(side, stream->ending == STOP ? IBV_QPS_ERR : IBV_QPS_RESET, 0));
	memset(side->memory, side->fill = 'z', MEMORY);
}

/* Once the call that ends it has returned, the device must leave that side's memory alone. */
static enum ibv_wc_status end_a_stream(int opcode, enum ending ending, bool at_sender)
{
	UNLIKE_PAIR(SHAPE(.idle = true), SHAPE());
	/* Only a vanished peer has to be waited for. */
	a->attr.timeout = at_sender || ending == DEREGISTER ? a->attr.timeout : 14;
	a->attr.retry_cnt = 2;
	advance(a, IBV_QPS_RTS);
	struct stream stream = { a, at_sender ? a : b, work(a, opcode, 8 * MTU), ending, 0, 0 };
	in_threads(2, stream_or_end, &stream);
	linger();
	CHECK(untouched(stream.ender));
	if (ending == DEREGISTER && !at_sender)
		expect_qp_event(b, QP_ACCESS_ERR);
	return stream.status;
}

TRAFFIC_CASE(a_region_is_deregistered_under_traffic)
{
	FOR_EACH(opcode, WRITE, READ, ADD) {
		EQUAL(end_a_stream(opcode, DEREGISTER, false), IBV_WC_REM_ACCESS_ERR);
		EQUAL(end_a_stream(opcode, DEREGISTER, true), IBV_WC_LOC_PROT_ERR);
	}
}

TRAFFIC_CASE(a_qp_ends_under_traffic)
{
	FOR_EACH(opcode, WRITE, READ) {
		FOR_EACH(ending, DESTROY, STOP, RESET)
			EQUAL(end_a_stream(opcode, ending, false), IBV_WC_RETRY_EXC_ERR);
		EQUAL(end_a_stream(opcode, STOP, true), IBV_WC_WR_FLUSH_ERR);
	}
}

TRAFFIC_CASE(a_requester_is_destroyed_with_reads_in_flight)
{
	for (int round = 0; round < 10; round++) {
		PAIR();
		for (int i = 0; i < DEPTH; i++)
			post(a, work(a, READ, MEMORY));
		usleep(100 * round);
		OK(ibv_destroy_qp(a->qp));
		memset(a->memory, a->fill, MEMORY);
		expect_nothing(a);
		CHECK(untouched(a) && state_of(b) == IBV_QPS_RTS);
	}
}
