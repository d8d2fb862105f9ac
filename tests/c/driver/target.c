/* The end that a case's requests act on. It makes no verbs call while they run. */
#include "driver.h"

#include <arpa/inet.h>
#include <inttypes.h>
#include <netinet/ip.h>
#include <string.h>
#include <unistd.h>

#define BIND_ID UINT64_MAX
#define DSCP_MASK 0xfc

struct target {
	const struct endpoint *end;
	struct buffer buffer, grhs;
	struct ibv_mw *window;
	uint32_t rkey;
};

static void bind_window(struct target *self)
{
	const struct test_case *test = self->end->test;
	struct ibv_mr *mr = self->buffer.mr;
	struct ibv_mw_bind_info info = { mr, (uintptr_t)mr->addr, mr->length, remote_access(test) };
	self->window = must_get(ibv_alloc_mw(self->end->device->pd, test->window));
	if (test->window == IBV_MW_TYPE_1) {
		must(ibv_bind_mw(self->end->qp, self->window, &(struct ibv_mw_bind){ BIND_ID, IBV_SEND_SIGNALED, info }));
		self->rkey = self->window->rkey;
	} else {
		self->rkey = ibv_inc_rkey(self->window->rkey);
		struct ibv_send_wr *bad, wr = {
			.wr_id = BIND_ID,
			.opcode = IBV_WR_BIND_MW,
			.send_flags = IBV_SEND_SIGNALED,
			.bind_mw = { self->window, self->rkey, info },
		};
		must(ibv_post_send(self->end->qp, &wr, &bad));
	}
	endpoint_expect(self->end, BIND_ID, IBV_WC_SUCCESS);
}

/* One for each message that takes one, and then a spare, which shows a duplicate or a flush. */
static void post_receives(const struct target *self)
{
	const struct test_case *test = self->end->test;
	unsigned needed = takes_receive(test->op) ? test->count : 0;
	for (unsigned message = 0; message <= needed; message++) {
		struct ibv_sge sges[MAX_SGES + 1];
		struct ibv_recv_wr *bad, wr = { .wr_id = message, .sg_list = sges };
		if (is_send(test->op) && message < needed) {
			if (test->qp_type == IBV_QPT_UD)
				wr.num_sge = buffer_sges(&self->grhs, message, sges);
			wr.num_sge += buffer_sges(&self->buffer, message, sges + wr.num_sge);
		}
		must(ibv_post_recv(self->end->qp, &wr, &bad));
	}
}

static void check_grh(const struct test_case *test, const uint8_t *bytes)
{
	union ibv_gid source = channel_peer_gid(), destination = channel_local_gid();
	unsigned traffic_class, hop_limit;
	bool addresses_match;
	if (IN6_IS_ADDR_V4MAPPED((struct in6_addr *)source.raw)) {
		struct iphdr ip;
		memcpy(&ip, bytes + GRH_SIZE - sizeof(ip), sizeof(ip));
		addresses_match = ip.version == 4 && !memcmp(&ip.saddr, source.raw + 12, 4) &&
				  !memcmp(&ip.daddr, destination.raw + 12, 4);
		traffic_class = ip.tos;
		hop_limit = ip.ttl;
	} else {
		struct ibv_grh grh;
		memcpy(&grh, bytes, sizeof(grh));
		uint32_t first_word = ntohl(grh.version_tclass_flow);
		addresses_match = first_word >> 28 == 6 && !memcmp(&grh.sgid, &source, sizeof(source)) &&
				  !memcmp(&grh.dgid, &destination, sizeof(destination));
		traffic_class = first_word >> 20 & 0xff;
		hop_limit = grh.hop_limit;
	}
	require(addresses_match, "the GRH has the wrong version or addresses");
	/* Routers may change these, so only a case that sets them checks them. */
	require(!test->traffic_class || !((traffic_class ^ test->traffic_class) & DSCP_MASK),
		"the GRH's traffic class is %#x", traffic_class);
	require(!test->hop_limit || hop_limit == test->hop_limit, "the GRH's hop limit is %u", hop_limit);
}

static void check_receive(const struct target *self, unsigned message)
{
	const struct test_case *test = self->end->test;
	bool datagram = test->qp_type == IBV_QPT_UD, immediate = test->op == SEND_IMM || test->op == WRITE_IMM;
	struct ibv_wc wc = endpoint_expect(self->end, message, IBV_WC_SUCCESS);
	require(wc.opcode == (is_send(test->op) ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM),
		"the completion's opcode is %d", wc.opcode);
	require(wc.byte_len == test->size + (datagram ? GRH_SIZE : 0), "the completion's length is %u", wc.byte_len);
	require(!!(wc.wc_flags & IBV_WC_WITH_IMM) == immediate && (wc.wc_flags & IBV_WC_GRH || !datagram),
		"the completion's flags are %#x", wc.wc_flags);
	if (!!(wc.wc_flags & IBV_WC_WITH_INV) != (test->op == SEND_INV))
		depart(test->lenient, "IBV_WC_WITH_INV is wrong in the completion's flags");
	if (immediate)
		require(ntohl(wc.imm_data) == immediate_of(test, message), "message %u has another's immediate", message);
	if (test->op == SEND_INV)
		require(wc.invalidated_rkey == self->rkey, "key %#x was invalidated", wc.invalidated_rkey);
	if (datagram) {
		require(wc.src_qp == self->end->peer_qpn, "the source QP is %u", wc.src_qp);
		check_grh(test, buffer_message(&self->grhs, message));
	}
}

/* An unreliable write completes at the initiator before it arrives, and only memory shows that it has. */
static void await_last_byte(const struct buffer *buffer)
{
	for (double deadline = seconds() + PATIENCE_SECONDS; !buffer_has_last_byte(buffer); usleep(100))
		require(seconds() < deadline, "the write never arrived");
}

static void check_success(const struct target *self)
{
	const struct test_case *test = self->end->test;
	if (takes_receive(test->op))
		for (unsigned message = 0; message < test->count; message++)
			check_receive(self, message);
	else if (test->qp_type == IBV_QPT_UC)
		await_last_byte(&self->buffer);

	if (is_atomic(test->op)) {
		uint64_t word = *(uint64_t *)self->buffer.start, expected = atomic_step(test, test->count).before;
		require(word == expected, "the word ended as %#" PRIx64 ", not %#" PRIx64, word, expected);
		buffer_check_guards(&self->buffer);
	} else {
		buffer_check_data(&self->buffer, test->salt);
	}
	buffer_check_guards(&self->grhs);
	endpoint_expect_nothing(self->end);
}

static void check_outcome(const struct target *self)
{
	const struct test_case *test = self->end->test;
	switch (test->fault) {
	case NO_FAULT:
	case LATE_RECEIVE:
	case WRONG_QKEY:
		check_success(self);
		break;
	case NO_RECEIVE:
		endpoint_expect_nothing(self->end);
		/* A write needs its receive only at its last packet. */
		(is_send(test->op) ? buffer_check_untouched : buffer_check_guards)(&self->buffer);
		break;
	case SHORT_RECEIVE:
		endpoint_expect(self->end, 0, IBV_WC_LOC_LEN_ERR);
		endpoint_expect(self->end, 1, IBV_WC_WR_FLUSH_ERR);
		buffer_check_guards(&self->buffer);
		break;
	case BAD_RKEY:
	case OUT_OF_BOUNDS:
		endpoint_expect(self->end, 0, IBV_WC_WR_FLUSH_ERR);
		buffer_check_untouched(&self->buffer);
		break;
	}
}

void run_target(const struct endpoint *end)
{
	const struct test_case *test = end->test;
	struct ibv_pd *pd = end->device->pd;
	bool refused = test->fault == BAD_RKEY || test->fault == OUT_OF_BOUNDS;
	/* Through a window, the region itself grants nothing remote. */
	int access = IBV_ACCESS_LOCAL_WRITE | (test->window ? IBV_ACCESS_MW_BIND : remote_access(test));
	/* A send is scattered at other boundaries than it was gathered at. */
	size_t sges = is_send(test->op) && test->sges > 1 ? test->sges + 1 : 1;
	struct target self = {
		.end = end,
		.buffer = buffer_create(pd, test->size - (test->fault == SHORT_RECEIVE),
					is_atomic(test->op) ? 1 : test->count, sges, test->offset, access),
		.grhs = buffer_create(pd, GRH_SIZE, test->count, 1, 0, IBV_ACCESS_LOCAL_WRITE),
	};
	self.rkey = self.buffer.mr->rkey;
	if (test->window)
		bind_window(&self);
	if (test->op == READ && !refused)
		buffer_fill(&self.buffer, test->salt);
	if (is_atomic(test->op) && !refused)
		*(uint64_t *)self.buffer.start = atomic_step(test, 0).before;
	if (test->fault != NO_RECEIVE && test->fault != LATE_RECEIVE)
		post_receives(&self);

	say("address %" PRIxPTR " rkey %" PRIx32, (uintptr_t)self.buffer.start, self.rkey);
	await("posted");
	if (test->fault == LATE_RECEIVE) {
		usleep(20000); /* Many times the RNR timer. */
		post_receives(&self);
	}
	await("completed");
	check_outcome(&self);
	say("checked");
	await("finished");

	if (self.window)
		must(ibv_dealloc_mw(self.window));
	buffer_destroy(&self.buffer);
	buffer_destroy(&self.grhs);
}
