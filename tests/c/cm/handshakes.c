/* What passes between the two ends while they connect. */
#include "cm.h"

/* A listener and a client with its route resolved, each on a channel of its own. */
struct ends {
	struct rdma_cm_id *listener, *client;
};

static struct ends prepare(const char *host, enum rdma_port_space space)
{
	struct rdma_cm_id *listener = listening(new_id(new_channel(), space), host, 0, 1);
	return (struct ends){ listener, resolved(new_id(new_channel(), space), host, port_of(listener)) };
}

static char filler[256];

/* Parameters with `len` bytes of private data, none of them zero. */
static struct rdma_conn_param with_data(uint8_t len)
{
	for (int i = 0; i < 255; i++)
		filler[i] = i + 1;
	return (struct rdma_conn_param){ .private_data = filler, .private_data_len = len };
}

static bool has_data(const struct news *news, int len)
{
	return news->event.param.conn.private_data_len == len && !memcmp(news->data, filler, len);
}

static struct ibv_qp_attr attributes(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;
	CHECK(!ibv_query_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_ACCESS_FLAGS, &init));
	return attr;
}

void check_parameters(const char *host)
{
	struct ends ends = prepare(host, RDMA_PS_TCP);
	give_qp(ends.client);
	FAILS(rdma_disconnect(new_id(ends.client->channel, RDMA_PS_TCP)), EINVAL);
	struct rdma_conn_param param = with_data(57);
	FAILS(rdma_connect(ends.client, &param), EINVAL);
	param = with_data(56);
	param.initiator_depth = 5, param.responder_resources = 3, param.retry_count = 10, param.rnr_retry_count = 2;
	param.flow_control = 1;
	CHECK(!rdma_connect(ends.client, &param));
	FAILS(rdma_connect(ends.client, &param), EINVAL);

	struct news news = expect(ends.listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
	struct rdma_cm_id *server = news.event.id;
	struct rdma_conn_param got = news.event.param.conn;
	CHECK(news.event.listen_id == ends.listener && has_data(&news, 56) && got.qp_num == ends.client->qp->qp_num);
	CHECK(got.responder_resources == 5 && got.initiator_depth == 3 && got.flow_control == 1);
	CHECK(got.retry_count == 7 && got.rnr_retry_count == 2);
	give_qp(server);
	param = with_data(196);
	param.responder_resources = 4, param.rnr_retry_count = 6;
	CHECK(!rdma_accept(server, &param));

	/* The server may send at once. Its message is repeated until the client's QP is ready. */
	send_number(server->qp, 1);
	news = expect(ends.client->channel, RDMA_CM_EVENT_ESTABLISHED);
	CHECK(has_data(&news, 196) && news.event.param.conn.initiator_depth == 4);
	CHECK(expect(server->channel, RDMA_CM_EVENT_ESTABLISHED).event.id == server);
	CHECK(await_message().imm_data == 1);
	struct ibv_qp_attr active = attributes(ends.client->qp), passive = attributes(server->qp);
	CHECK(active.max_rd_atomic == 4 && active.max_dest_rd_atomic == 0 && active.rnr_retry == 6);
	CHECK(passive.max_rd_atomic == 0 && passive.max_dest_rd_atomic == 4 && passive.rnr_retry == 2);
	CHECK(active.qp_access_flags == IBV_ACCESS_REMOTE_WRITE && passive.qp_access_flags & IBV_ACCESS_REMOTE_READ);

	/* Both disconnect before either has heard from the other. */
	CHECK(!rdma_disconnect(server) && !rdma_disconnect(ends.client) && !rdma_disconnect(server));
	for (int i = 0; i < 2; i++) {
		struct rdma_event_channel *channel = i ? server->channel : ends.client->channel;
		CHECK(next_event(channel).event.event == RDMA_CM_EVENT_DISCONNECTED);
		CHECK(next_event(channel).event.event == RDMA_CM_EVENT_TIMEWAIT_EXIT);
	}
}

void check_rejection(const char *host)
{
	struct ends ends = prepare(host, RDMA_PS_TCP);
	give_qp(ends.client);
	CHECK(!rdma_connect(ends.client, NULL));
	struct rdma_cm_id *server = expect(ends.listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST).event.id;
	FAILS(rdma_reject(server, with_data(149).private_data, 149), EINVAL);
	CHECK(!rdma_reject(server, filler, 148));
	struct news news = expect(ends.client->channel, RDMA_CM_EVENT_REJECTED);
	CHECK(news.event.status == REJECTED_BY_PROGRAM && has_data(&news, 148));
	FAILS(rdma_accept(server, &(struct rdma_conn_param){ 0 }), EINVAL);

	/* A client with no QP on its id sees the reply, and may turn that down. */
	ends = prepare(host, RDMA_PS_TCP);
	CHECK(!rdma_connect(ends.client, &(struct rdma_conn_param){ .qp_num = 1000 }));
	server = expect(ends.listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST).event.id;
	CHECK(!rdma_accept(server, &(struct rdma_conn_param){ .qp_num = 1001 }));
	expect(ends.client->channel, RDMA_CM_EVENT_CONNECT_RESPONSE);
	CHECK(!rdma_reject(ends.client, filler, 148));
	news = expect(server->channel, RDMA_CM_EVENT_REJECTED);
	CHECK(news.event.id == server && has_data(&news, 148));

	/* A UC id cannot connect to an RC listener. */
	ends = prepare(host, RDMA_PS_IB);
	struct rdma_addrinfo *info, hints = { .ai_port_space = RDMA_PS_IB, .ai_qp_type = IBV_QPT_UC };
	char port[8];
	sprintf(port, "%d", port_of(ends.listener));
	CHECK(!rdma_getaddrinfo(host, port, &hints, &info) && !rdma_create_ep(&ends.client, info, NULL, NULL));
	FAILS(rdma_connect(ends.client, &(struct rdma_conn_param){ .qp_num = 1002 }), ECONNREFUSED);
	CHECK(ends.client->event->status == WRONG_TRANSPORT && !readable(ends.listener->channel->fd, 0));
}

/* The server's calls come just too late, which it can neither foresee nor prevent. They fail as they do on Linux. */
void check_withdrawal(const char *host)
{
	struct ends ends = prepare(host, RDMA_PS_TCP);
	CHECK(!rdma_connect(ends.client, &(struct rdma_conn_param){ .qp_num = 1000 }));
	struct rdma_cm_id *server = expect(ends.listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST).event.id;
	CHECK(!rdma_destroy_id(ends.client));
	FAILS(rdma_reject(server, NULL, 0), EINVAL);
	FAILS(rdma_notify(server, IBV_EVENT_COMM_EST), EINVAL);
	FAILS(rdma_accept(server, &(struct rdma_conn_param){ .qp_num = 1001 }), EINVAL);
}

/* A disconnect overtakes no ACK that was sent before it, even where a polling program has left that ACK unread. */
void check_last_message(const char *host)
{
	for (int round = 0; round < 20; round++) {
		struct ends ends = prepare(host, RDMA_PS_TCP);
		give_qp(ends.client);
		CHECK(!rdma_connect(ends.client, NULL));
		struct rdma_cm_id *server = expect(ends.listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST).event.id;
		give_qp(server);
		CHECK(!rdma_accept(server, NULL));
		expect(ends.client->channel, RDMA_CM_EVENT_ESTABLISHED);
		expect(server->channel, RDMA_CM_EVENT_ESTABLISHED);

		struct ibv_cq *cq = server->qp->recv_cq;
		struct ibv_wc completion;
		for (int poll = 0; poll < 100; poll++)
			ibv_poll_cq(cq, 1, &completion);
		send_number(ends.client->qp, 1);
		while (!ibv_poll_cq(cq, 1, &completion))
			;
		CHECK(completion.opcode == IBV_WC_RECV && !rdma_disconnect(server));
		expect(ends.client->channel, RDMA_CM_EVENT_DISCONNECTED);
		CHECK(!rdma_disconnect(ends.client) && ibv_poll_cq(cq, 1, &completion) == 1);
		CHECK(completion.status == IBV_WC_SUCCESS && completion.opcode == IBV_WC_SEND);
	}
}

/* Makes a QP that the id does not know of, as UCX does. */
static struct ibv_qp *own_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr init = qp_template(id);
	struct ibv_qp *qp = ibv_create_qp(id->pd, &init);
	CHECK(qp);
	return qp;
}

static void ready(struct rdma_cm_id *id, struct ibv_qp *qp)
{
	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
		struct ibv_qp_attr attr = { .qp_state = state };
		int mask;
		CHECK(!rdma_init_qp_attr(id, &attr, &mask) && !ibv_modify_qp(qp, &attr, mask));
	}
	post_receive(qp);
}

void check_own_qp(const char *host)
{
	struct ends ends = prepare(host, RDMA_PS_TCP);
	struct ibv_qp *active = own_qp(ends.client);
	CHECK(!rdma_set_option(ends.client, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &(uint8_t){ 104 }, 1));
	CHECK(!rdma_set_option(ends.client, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &(uint8_t){ 19 }, 1));
	CHECK(!rdma_set_local_ece(ends.client, &(struct ibv_ece){ .vendor_id = 0x15b3, .options = 0x11223344 }));
	CHECK(!rdma_connect(ends.client, &(struct rdma_conn_param){ .qp_num = active->qp_num, .retry_count = 7 }));
	int mask;
	FAILS(rdma_init_qp_attr(ends.client, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RTR }, &mask), EINVAL);

	struct rdma_cm_id *server = expect(ends.listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST).event.id;
	struct ibv_ece ece;
	CHECK(!rdma_get_remote_ece(server, &ece) && ece.vendor_id == 0x15b3 && ece.options == 0x11223344);
	struct ibv_qp *passive = own_qp(server);
	ready(server, passive);
	CHECK(!rdma_accept(server, &(struct rdma_conn_param){ .qp_num = passive->qp_num }));
	expect(ends.client->channel, RDMA_CM_EVENT_CONNECT_RESPONSE);
	CHECK(!rdma_get_remote_ece(ends.client, &ece) && ece.vendor_id == 0x15b3 && ece.options == 0);
	ready(ends.client, active);
	for (int i = 0; i < 2; i++) {
		struct ibv_qp_attr attr = attributes(i ? active : passive);
		CHECK(attr.timeout == 19 && attr.ah_attr.grh.traffic_class == 104);
	}

	/* Data that arrives before the RTU stands in for it. */
	send_number(active, 2);
	CHECK(await_message().imm_data == 2 && !readable(server->channel->fd, 0));
	CHECK(!rdma_notify(server, IBV_EVENT_COMM_EST));
	expect(server->channel, RDMA_CM_EVENT_ESTABLISHED);
	CHECK(!rdma_establish(ends.client));
	FAILS(rdma_notify(server, IBV_EVENT_COMM_EST), EISCONN);

	destroy(ends.client);
	CHECK(next_event(server->channel).event.event == RDMA_CM_EVENT_DISCONNECTED);
	CHECK(attributes(passive).qp_state == IBV_QPS_RTS);
}

static void send_datagram(struct rdma_cm_id *id, struct rdma_ud_param *to, uint32_t number)
{
	struct ibv_send_wr request = { .opcode = IBV_WR_SEND_WITH_IMM, .imm_data = number }, *bad;
	CHECK((request.wr.ud.ah = ibv_create_ah(id->pd, &to->ah_attr)));
	request.wr.ud.remote_qpn = to->qp_num;
	request.wr.ud.remote_qkey = to->qkey;
	CHECK(!ibv_post_send(id->qp, &request, &bad));
}

void check_datagrams(const char *host)
{
	struct ends ends = prepare(host, RDMA_PS_UDP);
	give_qp(ends.client);
	struct rdma_conn_param param = with_data(180);
	CHECK(!rdma_connect(ends.client, &param));
	struct news news = expect(ends.listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
	struct rdma_cm_id *server = news.event.id;
	CHECK(has_data(&news, 180));
	give_qp(server);
	param = with_data(136);
	CHECK(!rdma_accept(server, &param));
	news = expect(ends.client->channel, RDMA_CM_EVENT_ESTABLISHED);
	CHECK(has_data(&news, 136) && news.event.param.ud.qkey == RDMA_UDP_QKEY);
	send_datagram(ends.client, &news.event.param.ud, 4);
	CHECK(await_message().qp_num == server->qp->qp_num);

	enum { UNSUPPORTED = 1, REJECTED = 2 };
	ends = prepare(host, RDMA_PS_UDP);
	CHECK(!rdma_connect(ends.client, &param));
	CHECK(!rdma_reject(expect(ends.listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST).event.id, filler, 136));
	news = expect(ends.client->channel, RDMA_CM_EVENT_UNREACHABLE);
	CHECK(news.event.status == REJECTED && has_data(&news, 136));
	ends = prepare(host, RDMA_PS_UDP);
	destroy(ends.listener);
	CHECK(!rdma_connect(ends.client, &param));
	CHECK(expect(ends.client->channel, RDMA_CM_EVENT_UNREACHABLE).event.status == UNSUPPORTED);
}

static struct rdma_cm_id *member(const char *host, const char *group, uint32_t flags, struct rdma_ud_param *to)
{
	struct rdma_cm_id *id = new_id(new_channel(), RDMA_PS_UDP);
	CHECK(!rdma_bind_addr(id, address(host, 0)));
	give_qp(id);
	FAILS(rdma_join_multicast(id, address(host, 0), NULL), EINVAL);
	struct rdma_cm_join_mc_attr_ex join = {
		RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS, flags, address(group, 0)
	};
	CHECK(!rdma_join_multicast_ex(id, &join, to));
	*to = expect(id->channel, RDMA_CM_EVENT_MULTICAST_JOIN).event.param.ud;
	CHECK(to->private_data == to && to->qp_num == 0xffffff);
	return id;
}

void check_multicast(const char *host)
{
	const char *hosts[] = { host, "fd77::1" }, *groups[] = { "239.77.0.2", "ff05::77" };
	for (int i = 0; i < 2; i++) {
		struct rdma_ud_param to;
		struct rdma_cm_id *first = member(hosts[i], groups[i], RDMA_MC_JOIN_FLAG_FULLMEMBER, &to);
		struct rdma_cm_id *second = member(hosts[i], groups[i], RDMA_MC_JOIN_FLAG_FULLMEMBER, &to);
		struct rdma_cm_id *sender = member(hosts[i], groups[i], RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER, &to);
		send_datagram(sender, &to, 1);
		CHECK((await_message().qp_num ^ await_message().qp_num) == (first->qp->qp_num ^ second->qp->qp_num));

		post_receive(first->qp), post_receive(second->qp), post_receive(second->qp);
		CHECK(!rdma_leave_multicast(first, address(groups[i], 0)));
		for (uint32_t number = 2; number <= 3; number++) {
			send_datagram(sender, &to, number);
			struct ibv_wc message = await_message();
			CHECK(message.qp_num == second->qp->qp_num && message.imm_data == number);
		}

		/* Leaving takes back a join's unread event. */
		CHECK(!rdma_join_multicast(first, address(groups[i], 0), NULL));
		CHECK(!rdma_leave_multicast(first, address(groups[i], 0)) && !readable(first->channel->fd, 0));
	}
}
