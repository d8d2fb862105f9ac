/* Completion queues, their channels, and notification. */
#include "verbs.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/time.h>

/* Adds completions to the CQ of a side, by posting receives to its QP in the error state. */
static void flush_receives(struct side *side, int first, int count)
{
	advance(side, IBV_QPS_ERR);
	for (int id = first; id < first + count; id++)
		receive(side, id);
}

static void take_cq_event(struct side *side)
{
	struct ibv_cq *cq;
	void *context;
	UNTIL(is_readable(side->channel->fd));
	OK(ibv_get_cq_event(side->channel, &cq, &context));
	CHECK(cq == side->cq && context == side);
}

#define expect_cq_event(side) (AT(take_cq_event(side)), ibv_ack_cq_events((side)->cq, 1))
#define expect_no_cq_event(side) (linger(), CHECK(!is_readable((side)->channel->fd)))

CASE(a_cq_has_a_size_within_bounds)
{
	struct side *a = new_side(near, SHAPE(.with_channel = true));
	CHECK(a->cq->context == near && a->cq->channel == a->channel && a->cq->cq_context == a);
	FOR_EACH(cqe, 0, -1, device.orig_attr.max_cqe + 1) {
		REFUSED(ibv_create_cq(near, cqe, NULL, NULL, 0), EINVAL);
		REFUSED(ibv_create_cq_ex(near, &(struct ibv_cq_init_attr_ex){ .cqe = cqe }), EINVAL);
		EQUAL(ibv_resize_cq(a->cq, cqe), EINVAL);
	}
	OK(ibv_resize_cq(a->cq, device.orig_attr.max_cqe));
	EQUAL(a->cq->cqe, device.orig_attr.max_cqe);
}

CASE(a_poll_takes_at_most_what_it_asks_for_in_order)
{
	struct side *a = new_side(near, SHAPE());
	struct ibv_wc wc[8] = { [3].wr_id = 77 };
	EQUAL(ibv_poll_cq(a->cq, 8, wc), 0);
	flush_receives(a, 0, 5);
	EQUAL(ibv_poll_cq(a->cq, 0, wc), 0);
	CHECK(ibv_poll_cq(a->cq, -1, wc) <= 0);
	EQUAL(ibv_poll_cq(a->cq, 3, wc), 3);
	EQUAL(wc[3].wr_id, 77);
	EQUAL(ibv_poll_cq(a->cq, 5, wc + 3), 2);
	for (int id = 0; id < 5; id++)
		EQUAL(wc[id].wr_id, id);
}

CASE(resizing_keeps_the_completions)
{
	struct side *a = new_side(near, SHAPE(.cqe = 7));
	flush_receives(a, 0, 7);
	EQUAL(ibv_resize_cq(a->cq, 6), EINVAL);
	OK(ibv_resize_cq(a->cq, 100));
	CHECK(a->cq->cqe >= 100);
	flush_receives(a, 7, 93);
	for (int id = 0; id < 100; id++) {
		if (id == 90)
			OK(ibv_resize_cq(a->cq, 10));
		expect(a, id, WR_FLUSH_ERR);
	}
	CHECK(a->cq->cqe >= 10 && a->cq->cqe < 100);
}

TRAFFIC_CASE(sends_and_receives_complete_on_their_own_cqs)
{
	struct ibv_cq *receive_cq = MADE(ibv_create_cq(near, 1, NULL, NULL, 0));
	UNLIKE_PAIR(SHAPE(.receive_cq = receive_cq), SHAPE());
	receive(a, 1);
	run(b, work(b, SEND, 8), SUCCESS);
	run(a, work(a, WRITE, 8), SUCCESS);
	expect((&(struct side){ .cq = receive_cq, .qp = a->qp }), 1, SUCCESS);
}

CASE(a_qp_that_is_reset_or_destroyed_takes_its_completions_along)
{
	FOR_EACH(is_reset, false, true) {
		struct side *a = new_side(near, SHAPE()), *other = new_side(near, SHAPE(.cq = a->cq));
		for (int id = 0; id < 3; id++)
			flush_receives(other, 10 + id, 1), flush_receives(a, id, 1);
		OK(is_reset ? modify(other, IBV_QPS_RESET, 0) : ibv_destroy_qp(other->qp));
		for (int id = 0; id < 3; id++)
			expect(a, id, WR_FLUSH_ERR);
		expect_nothing(a);
	}
}

TRAFFIC_CASE(an_overrun_breaks_the_cq_and_stops_its_qps)
{
	FOR_EACH(opcode, WRITE, SEND) {
		UNLIKE_PAIR(SHAPE(.cqe = opcode == WRITE ? 3 : 0), SHAPE(.cqe = opcode == SEND ? 3 : 0));
		struct side *full = opcode == WRITE ? a : b;
		struct side *sharer = new_side(full->context, SHAPE(.cq = full->cq));
		advance(sharer, IBV_QPS_INIT);
		for (int id = 0; id <= full->cq->cqe; id++) {
			receive(b, id);
			post(a, numbered(work(a, opcode, 8), id));
		}
		expect_event(full->context, CQ_ERR, full->cq);
		struct ibv_qp *stopped[2];
		for (int i = 0; i < 2; i++) {
			struct ibv_async_event event;
			OK(ibv_get_async_event(full->context, &event));
			EQUAL(event.event_type, IBV_EVENT_QP_FATAL);
			stopped[i] = event.element.qp;
			ibv_ack_async_event(&event);
		}
		CHECK(stopped[0] != stopped[1] && state_of(full) == IBV_QPS_ERR && state_of(sharer) == IBV_QPS_ERR);
		for (int id = 0; id < full->cq->cqe; id++)
			expect(full, id, SUCCESS);
		receive(full, 9);
		expect_nothing(full);
	}
}

TRAFFIC_CASE(a_cq_that_ignores_overruns_loses_its_oldest_completions)
{
	FOR_EACH(cqe, 1, 3) {
		struct ibv_cq_init_attr_ex init = {
			.cqe = cqe,
			.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS,
			.flags = IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN | IBV_CREATE_CQ_ATTR_SINGLE_THREADED,
		};
		UNLIKE_PAIR(SHAPE(.type = UC, .cq = ibv_cq_ex_to_cq(MADE(ibv_create_cq_ex(near, &init)))), SHAPE(.type = UC));
		/* Each round needs the slots of the completions that the one before it lost. */
		for (int round = 0; round < 3; round++) {
			receive(b, 1);
			for (int id = 1; id <= DEPTH; id++)
				post(a, numbered(work(a, id < DEPTH ? WRITE : SEND, 8), id));
			expect(b, 1, SUCCESS);
			for (int id = DEPTH - cqe + 1; id <= DEPTH; id++)
				expect(a, id, SUCCESS);
		}
	}
}

TRAFFIC_CASE(arming_gives_one_event)
{
	PAIR(.with_channel = true);
	expect_working(a);
	expect_no_cq_event(a);
	for (int round = 0; round < 2; round++) {
		OK(ibv_req_notify_cq(a->cq, 0));
		OK(ibv_req_notify_cq(a->cq, 0));
		expect_no_cq_event(a);
		post(a, work(a, WRITE, 8));
		expect_cq_event(a);
		expect(a, 0, SUCCESS);
		run(a, work(a, WRITE, 8), SUCCESS);
		expect_no_cq_event(a);
	}
}

/* As on a ConnectX, where a program that polls, arms and then sleeps misses nothing. */
CASE(arming_notices_a_completion_that_has_raised_no_event)
{
	struct side *a = new_side(near, SHAPE(.with_channel = true));
	flush_receives(a, 0, 1);
	OK(ibv_req_notify_cq(a->cq, 0));
	expect_cq_event(a);
	expect(a, 0, WR_FLUSH_ERR);
	OK(ibv_req_notify_cq(a->cq, 0));
	expect_no_cq_event(a);
}

TRAFFIC_CASE(solicited_only_waits_for_a_solicited_message)
{
	FOR_EACH(type, RC, UC, UD)
	FOR_EACH(opcode, SEND, WRITE_IMM) {
		if (type == UD && opcode != SEND)
			continue;
		PAIR(.type = type, .with_channel = true);
		OK(ibv_req_notify_cq(a->cq, 1));
		OK(ibv_req_notify_cq(b->cq, 1));
		expect_working(a);
		expect_no_cq_event(b);
		receive(b, 1);
		run(a, flagged(work(a, opcode, type == UD ? 8 : LONG), IBV_SEND_SOLICITED), SUCCESS);
		expect_cq_event(b);
		expect(b, 1, SUCCESS);
		CHECK(!is_readable(a->channel->fd));
	}
}

CASE(an_error_counts_as_solicited)
{
	struct side *a = new_side(near, SHAPE(.with_channel = true));
	OK(ibv_req_notify_cq(a->cq, 1));
	flush_receives(a, 0, 1);
	expect_cq_event(a);
}

TRAFFIC_CASE(of_two_requests_for_an_event_the_wider_counts)
{
	FOR_EACH(first, 0, 1) {
		PAIR(.with_channel = true);
		OK(ibv_req_notify_cq(a->cq, first));
		OK(ibv_req_notify_cq(a->cq, !first));
		post(a, work(a, WRITE, 8));
		expect_cq_event(a);
	}
}

TRAFFIC_CASE(a_cq_without_a_channel_can_be_armed)
{
	PAIR();
	OK(ibv_req_notify_cq(a->cq, 0));
	expect_working(a);
}

CASE(cqs_share_a_channel_and_events_queue_up)
{
	struct side *a = new_side(near, SHAPE(.with_channel = true));
	struct side *other = new_side(near, SHAPE(.cq = MADE(ibv_create_cq(near, 8, NULL, a->channel, 0))));
	other->channel = a->channel;
	other->cq->cq_context = other;
	struct side *order[] = { a, other, other, a };
	for (size_t i = 0; i < COUNT(order); i++) {
		OK(ibv_req_notify_cq(order[i]->cq, 0));
		flush_receives(order[i], 0, 1);
		expect(order[i], 0, WR_FLUSH_ERR);
	}
	for (size_t i = 0; i < COUNT(order); i++)
		take_cq_event(order[i]);
	expect_no_cq_event(a);
}

static void acknowledge_two(void *cq)
{
	ibv_ack_cq_events(cq, 2);
}

CASE(destroying_a_cq_drops_unread_events_and_waits_for_unacknowledged_ones)
{
	struct side *a = new_side(near, SHAPE(.with_channel = true));
	for (int id = 0; id < 3; id++) {
		OK(ibv_req_notify_cq(a->cq, 0));
		flush_receives(a, id, 1);
		expect(a, id, WR_FLUSH_ERR);
	}
	take_cq_event(a);
	take_cq_event(a);
	EQUAL(ibv_destroy_cq(a->cq), EBUSY);
	OK(ibv_destroy_qp(a->qp));
	expect_blocked_until((int (*)(void *))ibv_destroy_cq, a->cq, acknowledge_two, a->cq);
	expect_no_cq_event(a);
	OK(ibv_destroy_comp_channel(a->channel));
}

static void ignore(int signal)
{
	(void)signal;
}

CASE(waiting_for_an_event_ends_like_a_read)
{
	struct ibv_comp_channel *channel = MADE(ibv_create_comp_channel(near));
	struct ibv_async_event event;
	struct ibv_cq *cq;
	void *context;
	CHECK(fcntl(channel->fd, F_GETFD) & fcntl(near->async_fd, F_GETFD) & FD_CLOEXEC);
	OK(sigaction(SIGALRM, &(struct sigaction){ .sa_handler = ignore }, NULL));
	OK(setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 5000 }, { 0, 5000 } }, NULL));
	FOR_EACH(error, EINTR, EAGAIN) {
		CHECK(ibv_get_cq_event(channel, &cq, &context) == -1 && errno == error);
		CHECK(ibv_get_async_event(near, &event) == -1 && errno == error);
		OK(fcntl(channel->fd, F_SETFL, O_NONBLOCK));
		OK(fcntl(near->async_fd, F_SETFL, O_NONBLOCK));
	}
	OK(setitimer(ITIMER_REAL, &(struct itimerval){ 0 }, NULL));
}

static void *wait_for_cq_event(void *channel)
{
	ibv_get_cq_event(channel, &(struct ibv_cq *){ 0 }, &(void *){ 0 });
	return NULL;
}

static void *wait_for_async_event(void *context)
{
	ibv_get_async_event(context, &(struct ibv_async_event){ 0 });
	return NULL;
}

TRAFFIC_CASE(a_thread_that_waits_for_an_event_can_be_cancelled)
{
	PAIR(.with_channel = true);
	pthread_t threads[2];
	OK(pthread_create(&threads[0], NULL, wait_for_cq_event, a->channel));
	OK(pthread_create(&threads[1], NULL, wait_for_async_event, near));
	linger();
	for (int i = 0; i < 2; i++) {
		void *result;
		OK(pthread_cancel(threads[i]));
		OK(pthread_join(threads[i], &result));
		CHECK(result == PTHREAD_CANCELED);
	}
	OK(ibv_req_notify_cq(a->cq, 0));
	post(a, work(a, WRITE, 8));
	expect_cq_event(a);
}
