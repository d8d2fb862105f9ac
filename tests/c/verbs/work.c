/* Posting and polling, by the classic or the extended calls, and async events. */
#include "verbs.h"

#include <endian.h>

static bool is_atomic(enum ibv_wr_opcode opcode)
{
	return opcode == ADD || opcode == SWAP;
}

struct ibv_sge range(struct side *side, size_t offset, uint32_t length)
{
	return (struct ibv_sge){ (uintptr_t)side->memory + offset, length, side->mr->lkey };
}

struct work work(struct side *side, enum ibv_wr_opcode opcode, uint32_t length)
{
	struct work work = {
		.wr = { .opcode = opcode, .num_sge = 1, .send_flags = IBV_SEND_SIGNALED, .imm_data = htobe32(IMMEDIATE) },
		.sge = { range(side, 0, is_atomic(opcode) ? 8 : length) },
	};
	if (side->ah) {
		work.wr.wr.ud.ah = side->ah;
		work.wr.wr.ud.remote_qpn = side->attr.dest_qp_num;
		work.wr.wr.ud.remote_qkey = QKEY;
		return work;
	}
	if (is_atomic(opcode))
		work.wr.wr.atomic.compare_add = opcode == ADD ? 1 : side->peer->fill * 0x0101010101010101;
	return through(work, side->peer->mr);
}

struct work aimed(struct work work, uint64_t address, uint32_t rkey)
{
	if (is_atomic(work.wr.opcode)) {
		work.wr.wr.atomic.remote_addr = address;
		work.wr.wr.atomic.rkey = rkey;
	} else {
		work.wr.wr.rdma.remote_addr = address;
		work.wr.wr.rdma.rkey = rkey;
	}
	return work;
}

struct work through(struct work work, struct ibv_mr *remote)
{
	return aimed(work, (uintptr_t)remote->addr, remote->rkey);
}

struct work from(struct work work, uint64_t address, uint32_t lkey)
{
	work.sge[0].addr = address;
	work.sge[0].lkey = lkey;
	return work;
}

struct work numbered(struct work work, uint64_t id)
{
	work.wr.wr_id = id;
	return work;
}

struct work flagged(struct work work, unsigned flags)
{
	work.wr.send_flags |= flags;
	return work;
}

struct work unsignalled(struct work work)
{
	work.wr.send_flags &= ~IBV_SEND_SIGNALED;
	return work;
}

struct work invalidation(struct side *side, enum ibv_wr_opcode opcode, uint32_t rkey)
{
	struct work request = work(side, opcode, 8);
	request.wr.num_sge = opcode == SEND_INV;
	request.wr.invalidate_rkey = rkey;
	return request;
}

static void set_data(struct ibv_qp_ex *qp, const struct ibv_send_wr *wr)
{
	struct ibv_data_buf buffers[SGES + 1];
	for (int i = 0; i < wr->num_sge; i++)
		buffers[i] = (struct ibv_data_buf){ (void *)wr->sg_list[i].addr, wr->sg_list[i].length };
	if (wr->send_flags & IBV_SEND_INLINE && wr->num_sge == 1)
		ibv_wr_set_inline_data(qp, buffers[0].addr, buffers[0].length);
	else if (wr->send_flags & IBV_SEND_INLINE)
		ibv_wr_set_inline_data_list(qp, wr->num_sge, buffers);
	else if (wr->num_sge == 1)
		ibv_wr_set_sge(qp, wr->sg_list->lkey, wr->sg_list->addr, wr->sg_list->length);
	else
		ibv_wr_set_sge_list(qp, wr->num_sge, wr->sg_list);
}

static int post_extended(struct ibv_qp_ex *qp, const struct ibv_send_wr *wr)
{
	uint32_t rkey = wr->wr.rdma.rkey;
	uint64_t address = wr->wr.rdma.remote_addr;
	__auto_type atomic = &wr->wr.atomic;
	ibv_wr_start(qp);
	qp->wr_id = wr->wr_id;
	qp->wr_flags = wr->send_flags & ~IBV_SEND_INLINE;
	switch (wr->opcode) {
	case SEND:
		ibv_wr_send(qp);
		break;
	case SEND_IMM:
		ibv_wr_send_imm(qp, wr->imm_data);
		break;
	case SEND_INV:
		ibv_wr_send_inv(qp, wr->invalidate_rkey);
		break;
	case WRITE:
		ibv_wr_rdma_write(qp, rkey, address);
		break;
	case WRITE_IMM:
		ibv_wr_rdma_write_imm(qp, rkey, address, wr->imm_data);
		break;
	case READ:
		ibv_wr_rdma_read(qp, rkey, address);
		break;
	case ADD:
		ibv_wr_atomic_fetch_add(qp, atomic->rkey, atomic->remote_addr, atomic->compare_add);
		break;
	case SWAP:
		ibv_wr_atomic_cmp_swp(qp, atomic->rkey, atomic->remote_addr, atomic->compare_add, atomic->swap);
		break;
	case IBV_WR_ATOMIC_WRITE:
		ibv_wr_atomic_write(qp, rkey, address, (void *)wr->sg_list->addr);
		return ibv_wr_complete(qp);
	case IBV_WR_BIND_MW:
		ibv_wr_bind_mw(qp, wr->bind_mw.mw, wr->bind_mw.rkey, &wr->bind_mw.bind_info);
		return ibv_wr_complete(qp);
	case IBV_WR_LOCAL_INV:
		ibv_wr_local_inv(qp, wr->invalidate_rkey);
		return ibv_wr_complete(qp);
	default:
		fail("opcode %d has no builder", wr->opcode);
	}
	if (qp->qp_base.qp_type == UD)
		ibv_wr_set_ud_addr(qp, wr->wr.ud.ah, wr->wr.ud.remote_qpn, wr->wr.ud.remote_qkey);
	set_data(qp, wr);
	return ibv_wr_complete(qp);
}

int try_post(struct side *side, struct work work)
{
	work.wr.sg_list = work.sge;
	if (side->qp_ex)
		return post_extended(side->qp_ex, &work.wr);
	struct ibv_send_wr *bad = NULL;
	int error = ibv_post_send(side->qp, &work.wr, &bad);
	CHECK(!error || bad == &work.wr);
	return error;
}

int try_receive(struct side *side, uint64_t id, struct ibv_sge sge)
{
	struct ibv_recv_wr *bad = NULL, wr = { .wr_id = id, .sg_list = &sge, .num_sge = 1 };
	int error = side->qp->srq ? ibv_post_srq_recv(side->qp->srq, &wr, &bad) : ibv_post_recv(side->qp, &wr, &bad);
	CHECK(!error || bad == &wr);
	return error;
}

bool poll_one(struct side *side, struct ibv_wc *wc)
{
	struct ibv_cq_ex *cq = side->cq_ex;
	if (!cq) {
		int count = ibv_poll_cq(side->cq, 1, wc);
		CHECK(count == 0 || count == 1);
		return count;
	}
	int error = ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 });
	if (error == ENOENT)
		return false;
	OK(error);
	*wc = (struct ibv_wc){ .wr_id = cq->wr_id, .status = cq->status, .qp_num = ibv_wc_read_qp_num(cq) };
	if (cq->status == IBV_WC_SUCCESS) {
		wc->opcode = ibv_wc_read_opcode(cq);
		wc->byte_len = ibv_wc_read_byte_len(cq);
		wc->wc_flags = ibv_wc_read_wc_flags(cq);
		wc->src_qp = ibv_wc_read_src_qp(cq);
		wc->sl = ibv_wc_read_sl(cq);
		wc->imm_data = wc->wc_flags & IBV_WC_WITH_INV ? ibv_wc_read_invalidated_rkey(cq) : ibv_wc_read_imm_data(cq);
	}
	ibv_end_poll(cq);
	return true;
}

struct ibv_wc next_completion(struct side *side)
{
	struct ibv_wc wc;
	UNTIL(poll_one(side, &wc));
	return wc;
}

struct ibv_wc expect_completion(struct side *side, uint64_t id, enum ibv_wc_status status)
{
	struct ibv_wc wc = next_completion(side);
	if (wc.wr_id != id || wc.status != status)
		fail("request %lu ended with \"%s\", not request %lu with \"%s\"", wc.wr_id, ibv_wc_status_str(wc.status), id,
		     ibv_wc_status_str(status));
	EQUAL(wc.qp_num, side->qp->qp_num);
	return wc;
}

void expect_no_completion(struct side *side)
{
	struct ibv_wc wc;
	linger();
	if (poll_one(side, &wc))
		fail("request %lu ended with \"%s\", but none should", wc.wr_id, ibv_wc_status_str(wc.status));
}

void expect_delivery(struct side *side)
{
	const uint64_t id = 0xde11;
	receive(side->peer, id);
	post(side, numbered(work(side, SEND, 0), id));
	expect_completion(side, id, IBV_WC_SUCCESS);
	expect_completion(side->peer, id, IBV_WC_SUCCESS);
}

void consume_cq_event(struct side *side)
{
	OK(ibv_get_cq_event(side->channel, &(struct ibv_cq *){ 0 }, &(void *){ 0 }));
	ibv_ack_cq_events(side->cq, 1);
}

struct ibv_async_event take_event(struct ibv_context *context, enum ibv_event_type type, void *object)
{
	struct ibv_async_event event;
	UNTIL(is_readable(context->async_fd));
	OK(ibv_get_async_event(context, &event));
	if (event.event_type != type)
		fail("the event is \"%s\", not \"%s\"", ibv_event_type_str(event.event_type), ibv_event_type_str(type));
	CHECK(object ? event.element.qp == object : event.element.port_num == 1);
	return event;
}

void expect_async_event(struct ibv_context *context, enum ibv_event_type type, void *object)
{
	struct ibv_async_event event = take_event(context, type, object);
	ibv_ack_async_event(&event);
}

void expect_refusal(struct side *side, struct work work, enum ibv_wc_status status, enum ibv_event_type event)
{
	static __thread uint8_t before[2][MEMORY];
	memcpy(before[0], side->memory, MEMORY);
	memcpy(before[1], side->peer->memory, MEMORY);
	post(side, work);
	expect_completion(side, work.wr.wr_id, status);
	expect_async_event(side->peer->context, event, side->peer->qp);
	EQUAL(state_of(side), IBV_QPS_ERR);
	EQUAL(state_of(side->peer), IBV_QPS_ERR);
	CHECK(!memcmp(before[0], side->memory, MEMORY) && !memcmp(before[1], side->peer->memory, MEMORY));
}
