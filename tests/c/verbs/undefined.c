/* For valgrind: a request sets only the fields that its opcode uses, and only the bytes that it sends. */
#include "verbs.h"

static void post_bare(struct side *side, enum ibv_wr_opcode opcode, uint32_t length, int flags, struct ibv_mr *source,
		      uint32_t window)
{
	struct ibv_send_wr full = work(side, opcode, length).wr;
	struct work *bare = MADE(malloc(sizeof(*bare)));
	struct ibv_send_wr *wr = &bare->wr;
	bare->sge[0] = (struct ibv_sge){ (uintptr_t)source->addr + 1, length, source->lkey };
	wr->wr_id = 0;
	wr->next = NULL;
	wr->num_sge = 1;
	wr->opcode = opcode;
	wr->send_flags = IBV_SEND_SIGNALED | flags;
	if (opcode == SEND_IMM || opcode == WRITE_IMM)
		wr->imm_data = full.imm_data;
	if (opcode == SEND_INV)
		wr->invalidate_rkey = window;
	if (side->ah) {
		wr->wr.ud = full.wr.ud;
	} else if (opcode == ADD || opcode == SWAP) {
		wr->wr.atomic.remote_addr = full.wr.atomic.remote_addr;
		wr->wr.atomic.rkey = full.wr.atomic.rkey;
		wr->wr.atomic.compare_add = 1;
		if (opcode == SWAP)
			wr->wr.atomic.swap = 2;
	} else if (opcode == WRITE || opcode == WRITE_IMM || opcode == READ) {
		wr->wr.rdma.remote_addr = full.wr.rdma.remote_addr;
		wr->wr.rdma.rkey = full.wr.rdma.rkey;
	}
	post(side, *bare);
	free(bare);
}

TRAFFIC_CASE(only_what_the_program_has_set_reaches_the_wire)
{
	FOR_EACH(type, RC, UC, UD) {
		PAIR(.type = type);
		uint32_t window = MADE(ibv_alloc_mw(b->pd, IBV_MW_TYPE_2))->rkey;
		FOR_EACH(opcode, SEND, SEND_IMM, SEND_INV, WRITE, WRITE_IMM, READ, ADD, SWAP)
		FOR_EACH(length, 0, 1, 2, 3, 8, INLINE - 1, MTU - 3, LONG + 1)
		FOR_EACH(flags, 0, IBV_SEND_INLINE) {
			bool is_atomic = opcode == ADD || opcode == SWAP, fetches = is_atomic || opcode == READ;
			bool is_send = opcode == SEND || opcode == SEND_IMM, uses_receive = !fetches && opcode != WRITE;
			bool suits = type == RC || (type == UC ? !fetches && opcode != SEND_INV : is_send && length <= MTU);
			if (!suits || (is_atomic && length != 8) || (flags && (fetches || length > INLINE)))
				continue;
			uint8_t *bytes = MADE(malloc(length + 4));
			struct ibv_mr *source = MADE(ibv_reg_mr(a->pd, bytes, length + 4, IBV_ACCESS_LOCAL_WRITE));
			memset(bytes + 1, a->fill, length);
			if (uses_receive)
				receive(b, 1);
			post_bare(a, opcode, length, flags, source, window);
			expect(a, 0, SUCCESS);
			if (uses_receive)
				expect(b, 1, SUCCESS);
			OK(ibv_dereg_mr(source));
			free(bytes);
		}
	}
}
