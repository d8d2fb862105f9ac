/*
 * Four ranks that go on connecting, exchanging checked messages and tearing down. Each line of input starts an epoch,
 * at whose end they hold the same objects as at its start.
 */
#include "scale.h"

#include <arpa/inet.h>
#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <sys/wait.h>

#define RANKS 4
/* Every kind of round meets every partner. */
#define ROUNDS_PER_EPOCH ((RANKS - 1) * KINDS)
#define FIRST_PORT 7000
#define REST_MICROSECONDS 20000

/* A side's memory is SLOTS messages to send, as many that arrive, and a counter for the peer's atomics. */
#define SLOTS 8
#define SLOT (8 * PAGE)
#define INBOX (SLOTS * SLOT)
#define COUNTER (2 * INBOX)

enum kind { LASTING, FRESH_RC, FRESH_UC, FRESH_UD, MANAGED, KINDS };

struct link {
	struct side *side;
	int other;
	/* The atomics that each end has made. */
	uint64_t count;
};

static unsigned long reliable_messages, unreliable_messages;

static uint64_t seed_of(int sender, uint64_t round, int slot)
{
	return (round * MOST_RANKS + sender) * SLOTS + slot;
}

static uint8_t *inbox(struct side *side, int slot)
{
	return side->memory + INBOX + slot * SLOT;
}

/* Both ends draw the same numbers, so each knows what to expect. */
static uint32_t length_of(struct side *side, uint64_t round, int slot)
{
	uint64_t draw = scramble(round * SLOTS + slot);
	return (draw >> 8) % (side->ah ? MTU : SLOT >> draw % 12);
}

static struct link open_link(struct ibv_context *context, struct shape shape, int other)
{
	struct side *side = new_side(context, shape);
	enlarge(side, COUNTER + PAGE);
	connect_side(side, trade(other, card_of(side)));
	return (struct link){ side, other, 0 };
}

static void fill_slots(struct side *side, uint64_t round)
{
	memset(inbox(side, 0), 0, INBOX);
	for (int slot = 0; slot < SLOTS; slot++)
		stamp(side->memory + slot * SLOT, length_of(side, round, slot), seed_of(rank, round, slot));
}

/* Moves a slot from one end's outbox to the other's inbox. An atomic leaves the counter's old value there. */
static struct work slot_work(struct side *side, enum ibv_wr_opcode opcode, uint64_t round, int slot, uint32_t rkey)
{
	bool is_atomic = opcode == ADD || opcode == SWAP, fetches = is_atomic || opcode == READ;
	struct work request = numbered(work(side, opcode, length_of(side, round, slot)), slot);
	request.sge[0].addr += fetches * INBOX + slot * SLOT;
	request.wr.imm_data = slot;
	if (!fetches && request.sge[0].length <= INLINE)
		request = flagged(request, IBV_SEND_INLINE);
	size_t offset = is_atomic ? COUNTER : !fetches * INBOX + slot * SLOT;
	return side->ah ? request : aimed(request, (uintptr_t)side->peer->mr->addr + offset, rkey);
}

static enum ibv_wr_opcode opcode_of(uint64_t round, int slot)
{
	const enum ibv_wr_opcode opcodes[] = { SEND, SEND_IMM, WRITE, WRITE_IMM, READ, ADD, SWAP };
	return slot == SLOTS - 1 ? SEND_INV : opcodes[scramble(~round * SLOTS + slot) % COUNT(opcodes)];
}

static struct ibv_mw *bind_window(struct side *side)
{
	struct ibv_mw *window = MADE(ibv_alloc_mw(side->pd, IBV_MW_TYPE_2));
	struct work bind = work(side, IBV_WR_BIND_MW, 0);
	bind.wr.bind_mw.mw = window;
	bind.wr.bind_mw.rkey = window->rkey;
	bind.wr.bind_mw.bind_info =
		(struct ibv_mw_bind_info){ side->mr, (uintptr_t)side->memory, side->mr->length, REMOTE_ACCESS };
	run(side, bind, SUCCESS);
	return window;
}

/* Both ends at once, through a window that the last message invalidates. */
static void exchange_reliably(struct link *link, uint64_t round)
{
	struct side *side = link->side;
	struct ibv_mw *window = bind_window(side);
	uint64_t originals[SLOTS];
	int completions = SLOTS;
	fill_slots(side, round);
	for (int slot = 0; slot < SLOTS; slot++) {
		enum ibv_wr_opcode opcode = opcode_of(round, slot);
		if (opcode == SEND || opcode == SEND_IMM || opcode == SEND_INV || opcode == WRITE_IMM) {
			OK(try_receive(side, slot, range(side, INBOX + slot * SLOT, SLOT)));
			completions++;
		}
	}
	uint32_t rkey = trade(link->other, (struct card){ .rkey = window->rkey }).rkey;

	for (int slot = 0; slot < SLOTS; slot++) {
		enum ibv_wr_opcode opcode = opcode_of(round, slot);
		struct work request = slot_work(side, opcode, round, slot, rkey);
		if (opcode == ADD || opcode == SWAP)
			originals[slot] = link->count++;
		if (opcode == SWAP) {
			request.wr.wr.atomic.compare_add = originals[slot];
			request.wr.wr.atomic.swap = link->count;
		} else if (opcode == SEND_INV) {
			/* A READ before it may have to be repeated, and needs the window for that. */
			request = flagged(request, IBV_SEND_FENCE);
			request.wr.invalidate_rkey = rkey;
		}
		post(side, request);
	}
	for (uint64_t sent = 0; completions--;) {
		struct ibv_wc wc = next_completion(side);
		EQUAL(wc.status, IBV_WC_SUCCESS);
		if (wc.opcode & IBV_WC_RECV)
			EQUAL(wc.byte_len, length_of(side, round, wc.wr_id));
		else
			EQUAL(wc.wr_id, sent++);
	}
	meet(link->other);

	for (int slot = 0; slot < SLOTS; slot++) {
		bool is_atomic = opcode_of(round, slot) == ADD || opcode_of(round, slot) == SWAP;
		size_t length = is_atomic ? 8 : length_of(side, round, slot);
		note("slot %d", slot);
		CHECK(is_atomic ? !memcmp(inbox(side, slot), &originals[slot], length) :
				  is_stamped(inbox(side, slot), length, seed_of(link->other, round, slot)));
		CHECK(all_are(inbox(side, slot) + length, SLOT - length, 0));
	}
	EQUAL(*(uint64_t *)(side->memory + COUNTER), link->count);
	OK(ibv_dealloc_mw(window));
	reliable_messages += SLOTS;
}

/* Messages may be lost or repeated, but those that arrive must be whole. */
static void exchange_unreliably(struct link *link, uint64_t round)
{
	struct side *side = link->side;
	enum ibv_wr_opcode opcode = !side->ah && scramble(round) % 2 ? WRITE_IMM : SEND_IMM;
	size_t header = side->ah ? GRH : 0;
	fill_slots(side, round);
	for (int slot = 0; slot < SLOTS; slot++)
		OK(try_receive(side, slot, range(side, INBOX + slot * SLOT, SLOT)));
	meet(link->other);
	for (int slot = 0; slot < SLOTS; slot++)
		post(side, slot_work(side, opcode, round, slot, side->peer->mr->rkey));
	meet(link->other);
	linger();
	for (struct ibv_wc wc; poll_one(side, &wc);) {
		EQUAL(wc.status, IBV_WC_SUCCESS);
		if (!(wc.opcode & IBV_WC_RECV))
			continue;
		uint32_t length = length_of(side, round, wc.imm_data);
		uint8_t *message = inbox(side, opcode == WRITE_IMM ? wc.imm_data : wc.wr_id) + header;
		EQUAL(wc.byte_len, header + length);
		CHECK(is_stamped(message, length, seed_of(link->other, round, wc.imm_data)));
		unreliable_messages++;
	}
}

/* On a context of its own, which ends with unread events. */
static void use_fresh_link(enum ibv_qp_type type, int other, uint64_t round)
{
	uint64_t draw = scramble(round);
	struct ibv_context *context = open_context();
	struct shape shape = { .type = type, .pd = MADE(ibv_alloc_pd(context)), .with_channel = true, .extended = draw & 2 };
	shape.srq = draw & 4 ? new_srq(shape.pd, SLOTS) : NULL;
	struct ibv_dm *dm = MADE(ibv_alloc_dm(context, &(struct ibv_alloc_dm_attr){ .length = PAGE }));
	union ibv_gid group = gid_of("::ffff:239.1.0.0");
	memcpy(&group.raw[14], &draw, 2);

	struct link link = open_link(context, shape, other);
	struct side *side = link.side;
	OK(ibv_req_notify_cq(side->cq, 0));
	OK(type == UD ? ibv_attach_mcast(side->qp, &group, 0) : 0);
	(type == RC ? exchange_reliably : exchange_unreliably)(&link, round);
	OK(type == UD ? ibv_detach_mcast(side->qp, &group, 0) : 0);

	advance(side, IBV_QPS_ERR);
	OK(ibv_destroy_qp(side->qp));
	side->qp = NULL;
	OK(shape.srq ? ibv_destroy_srq(shape.srq) : 0);
	free(side->peer);
	free_side(side);
	OK(ibv_free_dm(dm));
	OK(ibv_close_device(context));
}

static struct sockaddr_in listening_address(int listener, union ibv_gid gid)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = htons(FIRST_PORT + listener) };
	memcpy(&address.sin_addr, &gid.raw[12], sizeof(address.sin_addr));
	return address;
}

static struct rdma_cm_id *start_listening(void)
{
	struct sockaddr_in address = listening_address(rank, own_address().grh.dgid);
	struct rdma_cm_id *listener;
	OK(rdma_create_id(NULL, &listener, NULL, RDMA_PS_TCP));
	OK(rdma_bind_addr(listener, (struct sockaddr *)&address));
	OK(rdma_listen(listener, 1));
	return listener;
}

/* One message each way, on a connection that rdma_cm makes. */
static void use_managed_link(struct rdma_cm_id *listener, int other, uint64_t round)
{
	const int timeout_ms = 10000;
	static uint8_t messages[2][LONG];
	union ibv_gid gid = trade(other, (struct card){ .gid = own_address().grh.dgid }).gid;
	bool accepts = (rank < other) == scramble(round) % 2;
	struct rdma_cm_id *id;
	if (accepts) {
		OK(rdma_get_request(listener, &id));
	} else {
		struct sockaddr_in address = listening_address(other, gid);
		OK(rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
		OK(rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, timeout_ms));
		OK(rdma_resolve_route(id, timeout_ms));
	}
	struct ibv_qp_init_attr init = small_qp(NULL);
	OK(rdma_create_qp(id, NULL, &init));
	struct ibv_mr *mr = MADE(rdma_reg_msgs(id, messages, sizeof(messages)));
	OK(rdma_post_recv(id, NULL, messages[1], LONG, mr));
	OK(accepts ? rdma_accept(id, NULL) : rdma_connect(id, NULL));

	struct ibv_wc sent, received;
	stamp(messages[0], LONG, seed_of(rank, round, 0));
	OK(rdma_post_send(id, NULL, messages[0], LONG, mr, IBV_SEND_SIGNALED));
	CHECK(rdma_get_send_comp(id, &sent) == 1 && rdma_get_recv_comp(id, &received) == 1);
	EQUAL(sent.status, IBV_WC_SUCCESS);
	EQUAL(received.status, IBV_WC_SUCCESS);
	CHECK(is_stamped(messages[1], LONG, seed_of(other, round, 0)));
	reliable_messages++;

	meet(other);
	OK(rdma_disconnect(id));
	OK(rdma_dereg_mr(mr));
	rdma_destroy_ep(id);
}

/* Each rank's child talks to one of the ranks, and is then killed with all its objects alive. */
static void swap_visitors(uint64_t epoch, uint64_t round)
{
	int partner = rank ^ epoch % RANKS, status;
	pid_t child = fork();
	CHECK(child >= 0);
	if (!child) {
		rank += RANKS;
		near = open_context();
		struct link link = open_link(near, SHAPE(), partner);
		exchange_reliably(&link, round);
		raise(SIGKILL);
	}
	use_fresh_link(RC, partner + RANKS, round);
	CHECK(waitpid(child, &status, 0) == child && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
}

/*
 * The host service remembers its last 2,048 connections, and --fault its last 65,536 hits. At the soak's pace they
 * would take most of it to fill, and look like leaks.
 */
static void fill_bounded_records(struct rdma_cm_id *listener)
{
	const int connections = 1200, datagrams = 2000000;
	for (int i = 0; i < connections; i++)
		use_managed_link(listener, rank ^ 1, i);

	struct side *side = open_link(near, SHAPE(.type = UD, .depth = 1024), rank).side;
	for (int i = 1; i <= datagrams; i++) {
		if (i % 1000)
			post(side, unsignalled(work(side, SEND, 0)));
		else
			run(side, work(side, SEND, 0), SUCCESS);
	}
	barrier();
	reliable_messages = 0;
}

TRAFFIC_CASE(soak)
{
	struct link lasting[RANKS];
	uint64_t round = 0;
	join_team();
	EQUAL(ranks, RANKS);
	struct rdma_cm_id *listener = start_listening();
	for (int step = 1; step < RANKS; step++)
		lasting[rank ^ step] = open_link(near, SHAPE(), rank ^ step);
	if (parameter("IS_LONG"))
		fill_bounded_records(listener);

	for (uint64_t epoch = 0; getchar() != EOF; epoch++) {
		for (int turn = 0; turn < ROUNDS_PER_EPOCH; turn++, round++) {
			int other = rank ^ (1 + turn / KINDS);
			enum kind kind = turn % KINDS;
			note("round %lu", round);
			if (kind == LASTING)
				exchange_reliably(&lasting[other], round);
			else if (kind == MANAGED)
				use_managed_link(listener, other, round);
			else
				use_fresh_link(kind == FRESH_RC ? RC : kind == FRESH_UC ? UC : UD, other, round);
			usleep(REST_MICROSECONDS);
		}
		swap_visitors(epoch, round++);
		barrier();
		printf("epoch %lu ended\n", epoch);
	}
	printf("reliable=%lu unreliable=%lu\n", reliable_messages, unreliable_messages);
	OK(rdma_destroy_id(listener));
}
