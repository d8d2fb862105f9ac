/* Making and connecting QPs. */
#include "verbs.h"

#include <arpa/inet.h>

/* Near the end of their range, so that most cases cross the wrap. */
#define FIRST_PSN 0xfffffe

union ibv_gid gid_of(const char *address)
{
	union ibv_gid gid;
	EQUAL(inet_pton(AF_INET6, address, &gid), 1);
	return gid;
}

int index_of(union ibv_gid wanted)
{
	union ibv_gid gid;
	for (int index = 0; !ibv_query_gid(near, 1, index, &gid); index++)
		if (!memcmp(&gid, &wanted, sizeof(gid)))
			return index;
	return -1;
}

struct ibv_ah_attr own_address(void)
{
	struct ibv_ah_attr address = { .is_global = 1, .port_num = 1, .grh.hop_limit = 1 };
	OK(ibv_query_gid(near, 1, 0, &address.grh.dgid));
	return address;
}

uint8_t *new_memory(size_t length, uint8_t fill)
{
	uint8_t *memory = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(memory != MAP_FAILED);
	return fill ? memset(memory, fill, length) : memory;
}

int resident_pages(uint8_t *memory)
{
	unsigned char pages[MEMORY / PAGE];
	int count = 0;
	OK(mincore(memory, MEMORY, pages));
	for (size_t page = 0; page < COUNT(pages); page++)
		count += pages[page] & 1;
	return count;
}

struct ibv_mr *region(struct side *side, int access)
{
	return MADE(ibv_reg_mr(side->pd, side->memory, MEMORY, access));
}

struct ibv_srq *new_srq(struct ibv_pd *pd, uint32_t depth)
{
	return MADE(ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { .max_wr = depth, .max_sge = 1 } }));
}

struct ibv_qp_init_attr small_qp(struct ibv_cq *cq)
{
	return (struct ibv_qp_init_attr){ .qp_type = RC, .send_cq = cq, .recv_cq = cq, .cap = { 1, 1, 1, 1, 0 } };
}

static uint64_t operations_of(enum ibv_qp_type type)
{
	uint64_t operations = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
	if (type != UD)
		operations |= IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_BIND_MW |
			      IBV_QP_EX_WITH_LOCAL_INV;
	if (type == RC)
		operations |= IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP |
			      IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD | IBV_QP_EX_WITH_SEND_WITH_INV;
	return operations;
}

static void create_cq(struct side *side, int cqe, bool extended)
{
	if (!extended) {
		side->cq = MADE(ibv_create_cq(side->context, cqe, side, side->channel, 0));
		return;
	}
	struct ibv_cq_init_attr_ex attr = {
		.cqe = cqe,
		.cq_context = side,
		.channel = side->channel,
		.wc_flags = IBV_WC_STANDARD_FLAGS,
	};
	side->cq_ex = MADE(ibv_create_cq_ex(side->context, &attr));
	side->cq = ibv_cq_ex_to_cq(side->cq_ex);
}

struct side *new_side(struct ibv_context *context, struct shape shape)
{
	struct side *side = MADE(calloc(1, sizeof(*side)));
	bool extended = shape.extended || all_extended;
	int depth = shape.depth ?: DEPTH;
	side->context = context = shape.pd ? shape.pd->context : context;
	side->pd = shape.pd ?: MADE(ibv_alloc_pd(context));
	side->channel = shape.with_channel ? MADE(ibv_create_comp_channel(context)) : NULL;
	side->cq = shape.cq;
	if (!side->cq)
		create_cq(side, shape.cqe ?: 4 * depth, extended);
	side->fill = 'a';
	side->memory = new_memory(MEMORY, side->fill);
	side->mr = region(side, ALL_ACCESS);

	struct ibv_qp_init_attr_ex init = {
		.qp_context = side,
		.qp_type = shape.type ?: RC,
		.send_cq = side->cq,
		.recv_cq = shape.receive_cq ?: side->cq,
		.srq = shape.srq,
		.cap = { depth, depth, SGES, SGES, INLINE },
		.sq_sig_all = shape.signal_all,
		.comp_mask = IBV_QP_INIT_ATTR_PD | (extended ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0),
		.pd = side->pd,
		.send_ops_flags = operations_of(shape.type ?: RC) | shape.more_operations,
	};
	side->qp = MADE(ibv_create_qp_ex(context, &init));
	side->qp_ex = extended ? MADE(ibv_qp_to_qp_ex(side->qp)) : NULL;
	side->attr = (struct ibv_qp_attr){
		.port_num = 1,
		.qp_access_flags = REMOTE_ACCESS,
		.qkey = QKEY,
		.ah_attr = own_address(),
		.path_mtu = IBV_MTU_1024,
		.rq_psn = FIRST_PSN,
		.sq_psn = FIRST_PSN,
		.max_rd_atomic = 4,
		.max_dest_rd_atomic = 4,
		.min_rnr_timer = 12,
		.rnr_retry = 7,
		.timeout = shape.impatient ? 14 : 21,
		.retry_cnt = shape.impatient ? 1 : 7,
	};
	if (init.qp_type == UD)
		side->ah = MADE(ibv_create_ah(side->pd, &side->attr.ah_attr));
	return side;
}

struct side *new_pair(struct shape first, struct shape second)
{
	struct side *a = new_side(near, first), *b = new_side(far, second);
	memset(b->memory, b->fill = 'b', MEMORY);
	a->peer = b;
	b->peer = a;
	a->attr.dest_qp_num = b->qp->qp_num;
	b->attr.dest_qp_num = a->qp->qp_num;
	advance(a, first.idle ? IBV_QPS_RESET : IBV_QPS_RTS);
	advance(b, second.idle ? IBV_QPS_RESET : IBV_QPS_RTS);
	return a;
}

void free_side(struct side *side)
{
	OK(side->qp ? ibv_destroy_qp(side->qp) : 0);
	OK(side->ah ? ibv_destroy_ah(side->ah) : 0);
	OK(ibv_destroy_cq(side->cq));
	OK(side->channel ? ibv_destroy_comp_channel(side->channel) : 0);
	size_t length = side->mr->length;
	OK(ibv_dereg_mr(side->mr));
	OK(ibv_dealloc_pd(side->pd));
	OK(munmap(side->memory, length));
	free(side);
}

int required_mask(enum ibv_qp_type type, enum ibv_qp_state state)
{
	int path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
	int retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
	switch (state) {
	case IBV_QPS_INIT:
		return IBV_QP_PKEY_INDEX | IBV_QP_PORT | (type == UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
	case IBV_QPS_RTR:
		return (type == UD ? 0 : path) | (type == RC ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0);
	case IBV_QPS_RTS:
		return IBV_QP_SQ_PSN | (type == RC ? retries | IBV_QP_MAX_QP_RD_ATOMIC : 0);
	default:
		return 0;
	}
}

int modify(struct side *side, enum ibv_qp_state state, int mask)
{
	struct ibv_qp_attr attr = side->attr;
	attr.qp_state = state;
	return ibv_modify_qp(side->qp, &attr, IBV_QP_STATE | mask);
}

void advance(struct side *side, enum ibv_qp_state state)
{
	for (enum ibv_qp_state next = state_of(side) + 1; next <= state; next++)
		if (next <= IBV_QPS_RTS || next == state)
			OK(modify(side, next, required_mask(side->qp->qp_type, next)));
}

struct ibv_qp_attr query(struct side *side)
{
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;
	OK(ibv_query_qp(side->qp, &attr, (IBV_QP_DEST_QPN << 1) - 1, &init));
	return attr;
}

bool all_are(const uint8_t *bytes, size_t length, uint8_t value)
{
	return !length || (bytes[0] == value && !memcmp(bytes, bytes + 1, length - 1));
}

bool got_only(struct side *side, size_t offset, size_t length)
{
	return all_are(side->memory, offset, side->fill) && all_are(side->memory + offset, length, side->peer->fill) &&
	       all_are(side->memory + offset + length, MEMORY - offset - length, side->fill);
}
