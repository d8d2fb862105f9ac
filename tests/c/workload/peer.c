#include "peer.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/mman.h>

#define REMOTE_ACCESS (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)
#define READ_DEPTH 16
#define PAGE 4096

struct ibv_pd *shared_pd(void)
{
	static struct ibv_pd *pd;
	if (!pd) {
		struct ibv_device **devices = must_get(ibv_get_device_list(NULL));
		require(devices[0], "there is no device");
		pd = must_get(ibv_alloc_pd(must_get(ibv_open_device(devices[0]))));
		ibv_free_device_list(devices);
	}
	return pd;
}

void meet(const char *address, const char *port)
{
	setlinebuf(stdout);
	if (address)
		channel_connect(address, port);
	else
		channel_listen(port);
}

void rendezvous(void)
{
	say("here");
	await("here");
}

struct card card_of(struct ibv_qp *qp, const struct ibv_mr *target)
{
	struct card card = { .qpn = qp->qp_num };
	must(ibv_query_gid(qp->context, 1, 0, &card.gid));
	if (target) {
		card.rkey = target->rkey;
		card.address = (uintptr_t)target->addr + target->length / 2;
	}
	return card;
}

struct card exchange(struct card own)
{
	struct card remote;
	say("%llx %llx %x %x %" PRIx64, own.gid.global.subnet_prefix, own.gid.global.interface_id, own.qpn, own.rkey,
	    own.address);
	int fields = sscanf(hear(), "%llx %llx %x %x %" SCNx64, &remote.gid.global.subnet_prefix,
			    &remote.gid.global.interface_id, &remote.qpn, &remote.rkey, &remote.address);
	require(fields == 5, "the peer did not describe a QP");
	return remote;
}

static struct ibv_ah_attr path_to(const struct card *remote)
{
	return (struct ibv_ah_attr){ .is_global = 1, .port_num = 1, .grh = { .dgid = remote->gid, .hop_limit = 64 } };
}

void bring_up(struct ibv_qp *qp, const struct card *remote, int extra_access)
{
	/* The timers are perftest's. */
	struct ibv_qp_attr attr = {
		.port_num = 1,
		.qkey = QKEY,
		.qp_access_flags = REMOTE_ACCESS | extra_access,
		.ah_attr = path_to(remote),
		.path_mtu = IBV_MTU_4096,
		.dest_qp_num = remote->qpn,
		.max_rd_atomic = READ_DEPTH,
		.max_dest_rd_atomic = READ_DEPTH,
		.min_rnr_timer = 12,
		.timeout = 14,
		.retry_cnt = 7,
		.rnr_retry = 7,
	};
	int init = IBV_QP_PKEY_INDEX | IBV_QP_PORT, rtr = 0, rts = IBV_QP_SQ_PSN;
	init |= qp->qp_type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS;
	if (qp->qp_type != IBV_QPT_UD)
		rtr |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
	if (qp->qp_type == IBV_QPT_RC) {
		rtr |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
		rts |= IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
	}
	attr.qp_state = IBV_QPS_INIT;
	must(ibv_modify_qp(qp, &attr, IBV_QP_STATE | init));
	attr.qp_state = IBV_QPS_RTR;
	must(ibv_modify_qp(qp, &attr, IBV_QP_STATE | rtr));
	attr.qp_state = IBV_QPS_RTS;
	must(ibv_modify_qp(qp, &attr, IBV_QP_STATE | rts));
}

struct ibv_qp *create_small_qp(struct ibv_cq *cq)
{
	struct ibv_qp_init_attr attr = { .send_cq = cq, .recv_cq = cq, .cap = { 1, 1, 1, 1, 0 }, .qp_type = IBV_QPT_RC };
	return must_get(ibv_create_qp(shared_pd(), &attr));
}

static void require_success(enum ibv_wc_status status)
{
	require(status == IBV_WC_SUCCESS, "a request completed with: %s", ibv_wc_status_str(status));
}

void greet(struct ibv_qp *qp)
{
	struct ibv_send_wr request = { .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED }, *bad;
	struct ibv_wc completion;
	int found;
	must(ibv_post_send(qp, &request, &bad));
	while (!(found = ibv_poll_cq(qp->send_cq, 1, &completion)))
		;
	require(found == 1, "ibv_poll_cq failed");
	require_success(completion.status);
}

void *map_resident(size_t length)
{
	void *memory = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
	return must_exist(memory == MAP_FAILED ? NULL : memory, "mmap");
}

static void cut(struct ibv_sge *list, unsigned pieces, const struct ibv_mr *mr, size_t start, size_t length)
{
	for (unsigned piece = 0; piece < pieces; piece++) {
		size_t from = length * piece / pieces, to = length * (piece + 1) / pieces;
		list[piece] = (struct ibv_sge){ (uintptr_t)mr->addr + start + from, to - from, mr->lkey };
	}
}

static void create_buffers(struct peer *peer)
{
	const struct shape *shape = &peer->shape;
	size_t arrival = shape->size + (shape->type == IBV_QPT_UD ? GRH_SIZE : 0);
	size_t half = (arrival / PAGE + 1) * PAGE;
	int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND | REMOTE_ACCESS | shape->extra_access;
	peer->mr = must_get(ibv_reg_mr(shared_pd(), map_resident(2 * half), 2 * half, access));
	cut(peer->outgoing, shape->sges, peer->mr, 0, shape->size);
	cut(peer->incoming, shape->sges, peer->mr, half, arrival);
}

static void create_queues(struct peer *peer)
{
	const struct shape *shape = &peer->shape;
	struct ibv_context *context = shared_pd()->context;
	if (shape->extended_ops) {
		struct ibv_cq_init_attr_ex attr = { .cqe = 2 * QUEUE_DEPTH, .wc_flags = IBV_WC_EX_WITH_IMM };
		peer->cq_ex = must_get(ibv_create_cq_ex(context, &attr));
		peer->cq = ibv_cq_ex_to_cq(peer->cq_ex);
	} else {
		peer->cq = must_get(ibv_create_cq(context, 2 * QUEUE_DEPTH, NULL, NULL, 0));
	}
	struct ibv_qp_init_attr_ex attr = {
		.send_cq = peer->cq,
		.recv_cq = peer->cq,
		.cap = { QUEUE_DEPTH, QUEUE_DEPTH, shape->sges, shape->sges, shape->inline_data ? shape->size : 0 },
		.qp_type = shape->type,
		.comp_mask = IBV_QP_INIT_ATTR_PD | (shape->extended_ops ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0),
		.pd = shared_pd(),
		.send_ops_flags = shape->extended_ops,
	};
	peer->qp = must_get(ibv_create_qp_ex(context, &attr));
	if (shape->extended_ops)
		peer->qp_ex = must_get(ibv_qp_to_qp_ex(peer->qp));
}

void peer_connect(struct peer *peer, struct shape shape)
{
	*peer = (struct peer){ .shape = shape };
	create_buffers(peer);
	create_queues(peer);
	peer->own = card_of(peer->qp, peer->mr);
	peer->remote = exchange(peer->own);
	bring_up(peer->qp, &peer->remote, shape.extra_access);
	if (shape.type == IBV_QPT_UD) {
		struct ibv_ah_attr path = path_to(&peer->remote);
		peer->ah = must_get(ibv_create_ah(shared_pd(), &path));
	}
	for (int posted = 0; posted < QUEUE_DEPTH; posted++)
		peer_post_receive(peer);
	rendezvous();
	/* The first packet may have to set up a link. */
	if (shape.type == IBV_QPT_RC)
		greet(peer->qp);
	rendezvous();
}

void peer_post_receive(struct peer *peer)
{
	struct ibv_recv_wr request = { .sg_list = peer->incoming, .num_sge = peer->shape.sges }, *bad;
	must(ibv_post_recv(peer->qp, &request, &bad));
}

static int poll_extended(struct ibv_cq_ex *cq, int most, struct ibv_wc *completions)
{
	int found = 0, error = ibv_start_poll(cq, &(struct ibv_poll_cq_attr){});
	if (error)
		return error == ENOENT ? 0 : -1;
	do {
		struct ibv_wc *completion = &completions[found++];
		completion->status = cq->status;
		completion->opcode = ibv_wc_read_opcode(cq);
		if (completion->opcode == IBV_WC_RECV)
			completion->imm_data = ibv_wc_read_imm_data(cq);
	} while (found < most && !ibv_next_poll(cq));
	ibv_end_poll(cq);
	return found;
}

int peer_poll(struct peer *peer, int most, struct ibv_wc *completions)
{
	int found = peer->cq_ex ? poll_extended(peer->cq_ex, most, completions) : ibv_poll_cq(peer->cq, most, completions);
	require(found >= 0, "polling failed");
	for (int index = 0; index < found; index++)
		require_success(completions[index].status);
	return found;
}
