/* Once a program has taken its memory back, the device neither writes nor reads it. */
#include "verbs.h"

enum withdrawal { NONE, DEREGISTER, REREGISTER, DESTROY, RESET, CLOSE };

static void withdraw(struct side *side, enum withdrawal withdrawal)
{
	static uint8_t elsewhere[8];
	if (withdrawal == DEREGISTER)
		OK(ibv_dereg_mr(side->mr));
	else if (withdrawal == REREGISTER)
		OK(ibv_rereg_mr(side->mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, elsewhere, sizeof(elsewhere), 0));
	else if (withdrawal == DESTROY)
		OK(ibv_destroy_qp(side->qp));
	else if (withdrawal == RESET)
		OK(modify(side, IBV_QPS_RESET, 0));
	else if (withdrawal == CLOSE)
		OK(ibv_close_device(side->context));
}

/* Withdraws one side's memory in the middle of a queue of messages, and says whether it was touched after that. */
static bool is_touched_after(enum withdrawal withdrawal, int type, int opcode, bool at_requester)
{
	struct ibv_context *contexts[] = { open_context(), open_context() };
	struct ibv_pd *pds[] = { MADE(ibv_alloc_pd(contexts[0])), MADE(ibv_alloc_pd(contexts[1])) };
	struct ibv_srq *srq = opcode == SEND_IMM ? new_srq(pds[1], DEPTH) : NULL;
	UNLIKE_PAIR(SHAPE(.type = type, .pd = pds[0], .idle = true),
		    SHAPE(.type = type, .pd = pds[1], .srq = srq, .idle = true));
	struct side *owner = at_requester ? a : b;
	a->attr.path_mtu = b->attr.path_mtu = IBV_MTU_256;
	advance(a, IBV_QPS_RTS);
	advance(b, IBV_QPS_RTS);

	hold_progress_thread();
	for (int id = 0; id < DEPTH; id++) {
		receive(b, id);
		post(a, work(a, opcode, type == UD ? 100 : MEMORY));
	}
	if (type != UD)
		move_packets();
	withdraw(owner, withdrawal);
	/* Even a read brings a page back. */
	OK(madvise(owner->memory, MEMORY, MADV_DONTNEED));
	release_progress_thread();
	for (int round = 0; round < 4; round++)
		drain_link();
	if (withdrawal == NONE)
		UNTIL(resident_pages(owner->memory));

	OK(ibv_close_device(owner->peer->context));
	OK(withdrawal == CLOSE ? 0 : ibv_close_device(owner->context));
	return resident_pages(owner->memory);
}

TRAFFIC_CASE(memory_is_left_alone_from_the_moment_that_it_is_withdrawn)
{
	FOR_EACH(type, RC, UC, UD)
	FOR_EACH(opcode, SEND, SEND_IMM, WRITE, READ, ADD)
	FOR_EACH(at_requester, false, true)
	FOR_EACH(withdrawal, NONE, DEREGISTER, REREGISTER, DESTROY, RESET, CLOSE) {
		/* A datagram has left when its post returns. */
		bool suits_ud = (opcode == SEND || opcode == SEND_IMM) && !at_requester;
		if (type == RC || (type == UC ? opcode != READ && opcode != ADD : suits_ud))
			EQUAL(is_touched_after(withdrawal, type, opcode, at_requester), withdrawal == NONE);
	}
}
