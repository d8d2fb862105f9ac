/* The roles that a test gives to separate processes. Each prints the events it gets. */
#include "cm.h"
#include <poll.h>
#include <unistd.h>

static struct news print_event(struct rdma_event_channel *channel)
{
	struct news news = next_event(channel);
	printf("%s %d\n", rdma_event_str(news.event.event) + strlen("RDMA_CM_EVENT_"), news.event.status);
	return news;
}

static void print_qp(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;
	CHECK(!ibv_query_qp(qp, &attr, IBV_QP_STATE | IBV_QP_DEST_QPN | IBV_QP_SQ_PSN | IBV_QP_RQ_PSN, &init));
	printf("qp %u to %u sends %u receives %u mtu %d reads %d serves %d retries %d/%d timeout %d\n", qp->qp_num,
	       attr.dest_qp_num, attr.sq_psn, attr.rq_psn, attr.path_mtu, attr.max_rd_atomic, attr.max_dest_rd_atomic,
	       attr.retry_cnt, attr.rnr_retry, attr.timeout);
}

/* Waits, and says whether it is the input that has something. */
static bool await_input_or_event(struct rdma_event_channel *channel, int other_fd)
{
	struct pollfd fds[] = { { 0, POLLIN, 0 }, { channel->fd, POLLIN, 0 }, { other_fd, POLLIN, 0 } };
	CHECK(poll(fds, 3, -1) > 0 || errno == EINTR);
	return fds[0].revents;
}

static void answer(struct rdma_cm_event event)
{
	switch (event.event) {
	case RDMA_CM_EVENT_CONNECT_REQUEST:
		printf("from %s port %d\n", describe(rdma_get_peer_addr(event.id)), be16toh(rdma_get_dst_port(event.id)));
		give_qp(event.id);
		/* This fails if the client has gone already. */
		if (rdma_accept(event.id, NULL))
			destroy(event.id);
		else
			print_qp(event.id->qp);
		break;
	case RDMA_CM_EVENT_ESTABLISHED:
		break;
	default:
		CHECK(!rdma_disconnect(event.id));
		destroy(event.id);
	}
}

void serve(const char *host, int port)
{
	struct rdma_event_channel *channel = new_channel();
	listening(new_id(channel, RDMA_PS_TCP), host, port, 0);
	while (!await_input_or_event(channel, message_fd())) {
		for (struct ibv_wc message; poll_message(&message);) {
			post_receive((struct ibv_qp *)message.wr_id);
			send_number((struct ibv_qp *)message.wr_id, message.imm_data);
		}
		if (readable(channel->fd, 0))
			answer(print_event(channel).event);
	}
}

static void ping(struct rdma_cm_id *id, uint32_t number)
{
	send_number(id->qp, number);
	struct ibv_wc echo = await_message();
	CHECK(echo.imm_data == number && echo.qp_num == id->qp->qp_num);
	post_receive(id->qp);
}

static struct rdma_cm_id *request(struct rdma_cm_id *id)
{
	give_qp(id);
	CHECK(!rdma_connect(id, &(struct rdma_conn_param){ .initiator_depth = 16, .responder_resources = 16,
							   .retry_count = 7, .rnr_retry_count = 7 }));
	return id;
}

void dial(const char *host, int port)
{
	struct rdma_event_channel *channel = new_channel();
	struct rdma_cm_id *id = request(resolved(new_id(channel, RDMA_PS_TCP), host, port));
	if (print_event(channel).event.event != RDMA_CM_EVENT_ESTABLISHED)
		return;
	print_qp(id->qp);
	setbuf(stdin, NULL);
	char line[32];
	for (int pings = 1; await_input_or_event(channel, -1) && fgets(line, sizeof line, stdin); pings++) {
		if (strcmp(line, "ping\n"))
			break;
		ping(id, pings);
		printf("pong %d\n", pings);
	}
	CHECK(!rdma_disconnect(id));
	print_event(channel);
}

void pause_at(const char *stage)
{
	char byte;
	puts(stage);
	CHECK(read(0, &byte, 1) >= 0);
}

void cycle(const char *host, int port, int count)
{
	for (int i = 0; i < count; i++) {
		if (i == count / 4)
			pause_at("warm");
		struct rdma_event_channel *channel = new_channel();
		struct rdma_cm_id *id = request(resolved(new_id(channel, RDMA_PS_TCP), host, port));
		expect(channel, RDMA_CM_EVENT_ESTABLISHED);
		ping(id, i);
		CHECK(!rdma_disconnect(id));
		CHECK(!expect(channel, RDMA_CM_EVENT_DISCONNECTED).event.status);
		destroy(id);
		rdma_destroy_event_channel(channel);
	}
	pause_at("done");
}

void crowd(const char *host, int port, int count)
{
	struct rdma_event_channel *channel = new_channel();
	struct rdma_cm_id **ids = calloc(count, sizeof *ids);
	for (int i = 0; i < count; i++)
		ids[i] = resolved(new_id(channel, RDMA_PS_TCP), host, port);
	for (int i = 0; i < count; i++)
		request(ids[i]);
	for (int i = 0; i < count; i++)
		expect(channel, RDMA_CM_EVENT_ESTABLISHED);
	for (int i = 0; i < count; i++)
		ping(ids[i], i);
	for (int i = 0; i < count; i++)
		CHECK(!rdma_disconnect(ids[i]));
	for (int i = 0; i < count; i++)
		CHECK(!expect(channel, RDMA_CM_EVENT_DISCONNECTED).event.status);
}
