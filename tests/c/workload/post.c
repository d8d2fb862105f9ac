/* Each operation, through ibv_post_send or ibv_wr_*. */
#include "workload.h"

/* The operations that only the extended interface has. */
static void require_of_shape(enum operation op, struct shape *shape)
{
	if (op == OP_ATOMIC_WRITE)
		shape->extended_ops |= IBV_QP_EX_WITH_ATOMIC_WRITE;
	if (op == OP_FLUSH) {
#ifdef HAVE_FLUSH
		shape->extended_ops |= IBV_QP_EX_WITH_FLUSH;
		shape->extra_access = IBV_ACCESS_FLUSH_GLOBAL;
#else
		fail("flush needs a build against rdma-core 45 or later");
#endif
	}
	if (shape->extended_ops && shape->type == IBV_QPT_RC)
		shape->extended_ops |= IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ |
				       IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
}

void lane_connect(struct lane *lane, const struct options *options)
{
	struct shape shape = options->shape;
	require_of_shape(options->op, &shape);
	*lane = (struct lane){ .options = options };
	peer_connect(&lane->peer, shape);
	if (options->op == OP_BIND || options->op == OP_SEND_INV) {
		require(!shape.extended_ops, "windows are only timed through ibv_post_send");
		lane->window = must_get(ibv_alloc_mw(shared_pd(), IBV_MW_TYPE_2));
		lane->window_key = lane->window->rkey;
	}
}

static void post(struct lane *lane, struct ibv_send_wr *request)
{
	struct ibv_send_wr *bad;
	must(ibv_post_send(lane->peer.qp, request, &bad));
}

static struct ibv_send_wr with_data(struct peer *peer, enum ibv_wr_opcode opcode, bool signalled)
{
	return (struct ibv_send_wr){
		.opcode = opcode,
		.sg_list = peer->outgoing,
		.num_sge = peer->shape.sges,
		.send_flags = (signalled ? IBV_SEND_SIGNALED : 0) | (peer->shape.inline_data ? IBV_SEND_INLINE : 0),
	};
}

/* Binds the window under a new key. */
static void bind_window(struct lane *lane)
{
	struct ibv_mr *mr = lane->peer.mr;
	lane->window_key = ibv_inc_rkey(lane->window_key);
	struct ibv_mw_bind_info range = { mr, (uintptr_t)mr->addr, mr->length, IBV_ACCESS_REMOTE_WRITE };
	post(lane, &(struct ibv_send_wr){ .opcode = IBV_WR_BIND_MW, .bind_mw = { lane->window, lane->window_key, range } });
}

static void post_classic(struct lane *lane, bool signalled)
{
	struct peer *peer = &lane->peer;
	struct ibv_send_wr request = with_data(peer, IBV_WR_SEND, signalled);
	switch (lane->options->op) {
	case OP_WRITE:
	case OP_READ:
		request.opcode = lane->options->op == OP_READ ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
		request.wr.rdma.remote_addr = peer->remote.address;
		request.wr.rdma.rkey = peer->remote.rkey;
		break;
	case OP_FETCH_ADD:
		request.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD;
		request.wr.atomic.remote_addr = peer->remote.address;
		request.wr.atomic.rkey = peer->remote.rkey;
		request.wr.atomic.compare_add = 1;
		break;
	case OP_BIND:
		bind_window(lane);
		request.opcode = IBV_WR_LOCAL_INV;
		request.num_sge = 0;
		request.invalidate_rkey = lane->window_key;
		break;
	case OP_SEND_INV:
		/* As storage protocols do: the request lends a window, and the answer invalidates it. */
		bind_window(lane);
		request.opcode = IBV_WR_SEND_WITH_IMM;
		request.imm_data = lane->window_key;
		break;
	default:
		request.wr.ud.ah = peer->ah;
		request.wr.ud.remote_qpn = peer->remote.qpn;
		request.wr.ud.remote_qkey = QKEY;
	}
	post(lane, &request);
}

static void set_data(struct peer *peer)
{
	if (peer->ah)
		ibv_wr_set_ud_addr(peer->qp_ex, peer->ah, peer->remote.qpn, QKEY);
	if (peer->shape.inline_data)
		ibv_wr_set_inline_data(peer->qp_ex, peer->mr->addr, peer->shape.size);
	else
		ibv_wr_set_sge_list(peer->qp_ex, peer->shape.sges, peer->outgoing);
}

static void post_extended(struct lane *lane, bool signalled)
{
	struct peer *peer = &lane->peer;
	struct ibv_qp_ex *qp = peer->qp_ex;
	const struct card *remote = &peer->remote;
	enum operation op = lane->options->op;
	ibv_wr_start(qp);
	qp->wr_flags = signalled ? IBV_SEND_SIGNALED : 0;
	if (op == OP_WRITE)
		ibv_wr_rdma_write(qp, remote->rkey, remote->address);
	else if (op == OP_READ)
		ibv_wr_rdma_read(qp, remote->rkey, remote->address);
	else if (op == OP_FETCH_ADD)
		ibv_wr_atomic_fetch_add(qp, remote->rkey, remote->address, 1);
	else if (op == OP_ATOMIC_WRITE)
		ibv_wr_atomic_write(qp, remote->rkey, remote->address, peer->mr->addr);
#ifdef HAVE_FLUSH
	else if (op == OP_FLUSH)
		ibv_wr_flush(qp, remote->rkey, remote->address, peer->shape.size, IBV_FLUSH_GLOBAL, IBV_FLUSH_RANGE);
#endif
	else
		ibv_wr_send(qp);
	if (op != OP_ATOMIC_WRITE && op != OP_FLUSH)
		set_data(peer);
	must(ibv_wr_complete(qp));
}

void lane_post(struct lane *lane, bool signalled)
{
	(lane->peer.qp_ex ? post_extended : post_classic)(lane, signalled);
}

void lane_answer(struct lane *lane, uint32_t key)
{
	if (lane->options->op == OP_SEND_INV) {
		struct ibv_send_wr request = with_data(&lane->peer, IBV_WR_SEND_WITH_INV, true);
		request.invalidate_rkey = key;
		post(lane, &request);
	} else {
		lane_post(lane, true);
	}
}
