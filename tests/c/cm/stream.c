/* Numbered messages of varied lengths, both ways over one connection. A wrong length or byte ends the program. */
#include "cm.h"

#define RECEIVES 4

struct stream {
	struct rdma_cm_id *id;
	struct ibv_cq *cq;
	struct ibv_mr *mr;
	/* A slot for each receive, and one to send from. */
	unsigned char *slots;
	uint32_t longest, sent, received;
	bool is_sending;
};

static unsigned char *slot(struct stream *stream, uint32_t index)
{
	return stream->slots + (size_t)index * stream->longest;
}

static uint32_t length_of(struct stream *stream, uint32_t number)
{
	return (number * 2654435761u % stream->longest >> number % 8) + 1;
}

static unsigned char byte_of(uint32_t number, uint32_t offset)
{
	return number * 31 + offset % 251;
}

static void await_next(struct stream *stream, uint32_t index)
{
	struct ibv_sge sge = { (uintptr_t)slot(stream, index), stream->longest, stream->mr->lkey };
	struct ibv_recv_wr request = { .wr_id = index, .sg_list = &sge, .num_sge = 1 }, *bad;
	CHECK(!ibv_post_recv(stream->id->qp, &request, &bad));
}

struct stream *open_stream(struct rdma_cm_id *id, uint32_t longest)
{
	struct ibv_cq *cq = ibv_create_cq(id->verbs, RECEIVES + 1, NULL, NULL, 0);
	CHECK(cq);
	struct ibv_qp_init_attr init = {
		.qp_type = IBV_QPT_RC, .send_cq = cq, .recv_cq = cq, .cap = { 1, RECEIVES, 1, 1, 0 }, .sq_sig_all = 1,
	};
	if (rdma_create_qp(id, NULL, &init)) {
		CHECK(errno == EINVAL && !ibv_destroy_cq(cq));
		return NULL;
	}
	struct stream *stream = malloc(sizeof *stream);
	*stream = (struct stream){ .id = id, .cq = cq, .longest = longest, .slots = calloc(RECEIVES + 1, longest) };
	CHECK((stream->mr = ibv_reg_mr(id->qp->pd, stream->slots, (RECEIVES + 1) * longest, IBV_ACCESS_LOCAL_WRITE)));
	for (uint32_t index = 0; index < RECEIVES; index++)
		await_next(stream, index);
	return stream;
}

void close_stream(struct stream *stream)
{
	rdma_destroy_qp(stream->id);
	CHECK(!ibv_dereg_mr(stream->mr) && !ibv_destroy_cq(stream->cq));
	free(stream->slots);
	free(stream);
}

static void take(struct stream *stream, const struct ibv_wc *wc)
{
	uint32_t number = stream->received++;
	CHECK(wc->imm_data == number && wc->byte_len == length_of(stream, number));
	const unsigned char *bytes = slot(stream, wc->wr_id);
	for (uint32_t offset = 0; offset < wc->byte_len; offset++)
		CHECK(bytes[offset] == byte_of(number, offset));
	await_next(stream, wc->wr_id);
}

static void send_next(struct stream *stream)
{
	uint32_t number = stream->sent++;
	unsigned char *bytes = slot(stream, RECEIVES);
	struct ibv_sge sge = { (uintptr_t)bytes, length_of(stream, number), stream->mr->lkey };
	for (uint32_t offset = 0; offset < sge.length; offset++)
		bytes[offset] = byte_of(number, offset);
	struct ibv_send_wr *bad, request = { .opcode = IBV_WR_SEND_WITH_IMM, .imm_data = number, .sg_list = &sge, .num_sge = 1 };
	CHECK(!ibv_post_send(stream->id->qp, &request, &bad));
	stream->is_sending = true;
}

enum ibv_wc_status advance_stream(struct stream *stream)
{
	for (struct ibv_wc wc; ibv_poll_cq(stream->cq, 1, &wc) == 1;) {
		if (wc.status != IBV_WC_SUCCESS)
			return wc.status;
		if (wc.opcode == IBV_WC_RECV)
			take(stream, &wc);
		else
			stream->is_sending = false;
	}
	if (!stream->is_sending)
		send_next(stream);
	return IBV_WC_SUCCESS;
}

uint32_t stream_progress(const struct stream *stream)
{
	return stream->sent < stream->received ? stream->sent : stream->received;
}
