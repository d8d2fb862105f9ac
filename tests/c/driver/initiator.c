/* The end that posts a case's requests. */
#include "driver.h"

#include <arpa/inet.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static const struct {
	enum ibv_wr_opcode request;
	enum ibv_wc_opcode completion;
} opcodes[] = {
	[SEND] = { IBV_WR_SEND, IBV_WC_SEND },
	[SEND_IMM] = { IBV_WR_SEND_WITH_IMM, IBV_WC_SEND },
	[SEND_INV] = { IBV_WR_SEND_WITH_INV, IBV_WC_SEND },
	[WRITE] = { IBV_WR_RDMA_WRITE, IBV_WC_RDMA_WRITE },
	[WRITE_IMM] = { IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WC_RDMA_WRITE },
	[READ] = { IBV_WR_RDMA_READ, IBV_WC_RDMA_READ },
	[COMPARE_SWAP] = { IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WC_COMP_SWAP },
	[FETCH_ADD] = { IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WC_FETCH_ADD },
	[ATOMIC_WRITE] = { IBV_WR_ATOMIC_WRITE, IBV_WC_ATOMIC_WRITE },
#ifdef HAVE_FLUSH
	[FLUSH] = { IBV_WR_FLUSH, IBV_WC_FLUSH },
#endif
};

static const enum ibv_wc_status statuses[] = {
	[NO_FAULT] = IBV_WC_SUCCESS,
	[NO_RECEIVE] = IBV_WC_RNR_RETRY_EXC_ERR,
	[LATE_RECEIVE] = IBV_WC_SUCCESS,
	[SHORT_RECEIVE] = IBV_WC_REM_INV_REQ_ERR,
	[BAD_RKEY] = IBV_WC_REM_ACCESS_ERR,
	[OUT_OF_BOUNDS] = IBV_WC_REM_ACCESS_ERR,
	[WRONG_QKEY] = IBV_WC_SUCCESS,
};

struct initiator {
	const struct endpoint *end;
	struct buffer buffer;
	uint64_t address;
	uint32_t rkey;
};

/* Atomics all work on one word; everything else has a place for each message. */
static uint64_t remote_address(const struct initiator *self, unsigned message)
{
	const struct test_case *test = self->end->test;
	return self->address + (is_atomic(test->op) ? 0 : (uint64_t)message * (test->size + GAP));
}

static void post(const struct initiator *self, enum op op, unsigned message, uint32_t qkey)
{
	const struct test_case *test = self->end->test;
	struct ibv_sge sges[MAX_SGES];
	struct ibv_send_wr *bad, wr = {
		.wr_id = message,
		.sg_list = sges,
		.num_sge = buffer_sges(&self->buffer, message, sges),
		.opcode = opcodes[op].request,
		.send_flags = IBV_SEND_SIGNALED | (test->inline_data ? IBV_SEND_INLINE : 0),
		.imm_data = htonl(immediate_of(test, message)),
	};
	if (op == SEND_INV)
		wr.invalidate_rkey = self->rkey;
	if (test->qp_type == IBV_QPT_UD) {
		wr.wr.ud.ah = self->end->ah;
		wr.wr.ud.remote_qpn = self->end->peer_qpn;
		wr.wr.ud.remote_qkey = qkey;
	} else if (is_atomic(op)) {
		struct atomic_step step = atomic_step(test, message);
		wr.wr.atomic.remote_addr = remote_address(self, message);
		wr.wr.atomic.rkey = self->rkey;
		wr.wr.atomic.compare_add = step.compare_or_add;
		wr.wr.atomic.swap = step.swap;
	} else {
		wr.wr.rdma.remote_addr = remote_address(self, message);
		wr.wr.rdma.rkey = self->rkey;
	}
	must(ibv_post_send(self->end->qp, &wr, &bad));
	/* Inline data belongs to the caller again at once. */
	for (int i = 0; test->inline_data && i < wr.num_sge; i++)
		memset((void *)(uintptr_t)sges[i].addr, 0, sges[i].length);
}

/* For the operations that only the extended interface has. A flush follows a write of the same range. */
static void post_extended(const struct initiator *self, unsigned message)
{
	struct ibv_qp_ex *qp = must_get(ibv_qp_to_qp_ex(self->end->qp));
	uint64_t address = remote_address(self, message);
	ibv_wr_start(qp);
	qp->wr_id = message;
	qp->wr_flags = IBV_SEND_SIGNALED;
	if (self->end->test->op == ATOMIC_WRITE)
		ibv_wr_atomic_write(qp, self->rkey, address, buffer_message(&self->buffer, message));
#ifdef HAVE_FLUSH
	if (self->end->test->op == FLUSH) {
		struct ibv_sge sges[MAX_SGES];
		qp->wr_flags = 0;
		ibv_wr_rdma_write(qp, self->rkey, address);
		ibv_wr_set_sge_list(qp, buffer_sges(&self->buffer, message, sges), sges);
		qp->wr_flags = IBV_SEND_SIGNALED;
		ibv_wr_flush(qp, self->rkey, address, self->buffer.size, IBV_FLUSH_GLOBAL, IBV_FLUSH_RANGE);
	}
#endif
	must(ibv_wr_complete(qp));
}

static void check_completion(const struct initiator *self, unsigned message)
{
	const struct test_case *test = self->end->test;
	enum ibv_wc_status status = statuses[test->fault];
	if (status != IBV_WC_SUCCESS) {
		endpoint_expect(self->end, message, message ? IBV_WC_WR_FLUSH_ERR : status);
		return;
	}
	struct ibv_wc wc = endpoint_expect(self->end, message, status);
	require(wc.opcode == opcodes[test->op].completion, "the completion's opcode is %d", wc.opcode);
	if (test->op == READ)
		require(wc.byte_len == test->size, "the completion's length is %u", wc.byte_len);
	if (is_atomic(test->op)) {
		uint64_t found, expected = atomic_step(test, message).before;
		memcpy(&found, buffer_message(&self->buffer, message), sizeof(found));
		require(found == expected, "atomic %u found %#" PRIx64 ", not %#" PRIx64, message, found, expected);
	}
}

void run_initiator(const struct endpoint *end)
{
	const struct test_case *test = end->test;
	bool fetches = test->op == READ || is_atomic(test->op);
	struct initiator self = {
		.end = end,
		.buffer = buffer_create(end->device->pd, test->size, test->count, test->sges, test->offset,
					fetches ? IBV_ACCESS_LOCAL_WRITE : 0),
	};
	require(sscanf(hear(), "address %" SCNx64 " rkey %" SCNx32, &self.address, &self.rkey) == 2, "no address");
	if (test->fault == BAD_RKEY)
		self.rkey ^= 1;
	if (test->fault == OUT_OF_BOUNDS) /* by one byte, or by one word where it must be aligned */
		self.address += GAP + (is_atomic(test->op) ? test->size : 1);
	if (test->fault == WRONG_QKEY) { /* It carries no pattern, so the target would know it. */
		post(&self, test->op, 0, QKEY + 1);
		endpoint_expect(end, 0, IBV_WC_SUCCESS);
	}

	if (!fetches)
		buffer_fill(&self.buffer, test->salt);
	for (unsigned message = 0; message < test->count; message++) {
		if (test->op == ATOMIC_WRITE || test->op == FLUSH)
			post_extended(&self, message);
		else
			post(&self, test->op, message, QKEY);
	}
	say("posted");
	for (unsigned message = 0; message < test->count; message++)
		check_completion(&self, message);
	if (fetches && statuses[test->fault] != IBV_WC_SUCCESS)
		buffer_check_untouched(&self.buffer);
	else if (test->op == READ)
		buffer_check_data(&self.buffer, test->salt);
	else
		buffer_check_guards(&self.buffer);
	say("completed");
	await("checked");

	/* An empty write would check no key. */
	if (test->op == SEND_INV && test->size) {
		post(&self, WRITE, 0, QKEY);
		endpoint_expect(end, 0, IBV_WC_REM_ACCESS_ERR);
	}
	endpoint_expect_nothing(end);
	say("finished");
	buffer_destroy(&self.buffer);
}
