/* Binding, listening, and which addresses reach a listener. */
#include "cm.h"
#include <infiniband/ib.h>

static struct rdma_cm_id *with_option(struct rdma_cm_id *id, int option)
{
	CHECK(!rdma_set_option(id, RDMA_OPTION_ID, option, &(int){ 1 }, sizeof(int)));
	return id;
}

void check_ports(const char *host)
{
	struct rdma_event_channel *channel = new_channel();
	struct rdma_cm_id *first = new_id(channel, RDMA_PS_TCP), *second = new_id(channel, RDMA_PS_TCP);
	CHECK(!rdma_bind_addr(first, address("0.0.0.0", 0)));
	int port = port_of(first);
	CHECK(port >= 32768 && !first->verbs);
	FAILS(rdma_bind_addr(first, address(host, 1)), EINVAL);
	FAILS(rdma_bind_addr(second, address(host, port)), EADDRINUSE);
	FAILS(rdma_bind_addr(second, address("::", port)), EADDRINUSE);
	FAILS(rdma_bind_addr(second, address("10.77.0.99", 0)), EADDRNOTAVAIL);
	CHECK(!rdma_bind_addr(with_option(new_id(channel, RDMA_PS_TCP), RDMA_OPTION_ID_AFONLY), address("::", port)));
	CHECK(!rdma_bind_addr(new_id(channel, RDMA_PS_UDP), address(host, port)));
	CHECK(!rdma_bind_addr(new_id(channel, RDMA_PS_IB), address(host, port)));
	destroy(first);
	CHECK(!rdma_bind_addr(second, address(host, port)));
	CHECK(second->verbs && second->port_num == 1 && !strcmp(describe(rdma_get_local_addr(second)), host));

	first = with_option(new_id(channel, RDMA_PS_TCP), RDMA_OPTION_ID_REUSEADDR);
	second = with_option(new_id(channel, RDMA_PS_TCP), RDMA_OPTION_ID_REUSEADDR);
	CHECK(!rdma_bind_addr(first, address(host, 7000)) && !rdma_bind_addr(second, address(host, 7000)));
	FAILS(rdma_listen(first, 1), EADDRINUSE);
	destroy(second);
	CHECK(!rdma_listen(first, 1));
	second = with_option(new_id(channel, RDMA_PS_TCP), RDMA_OPTION_ID_REUSEADDR);
	FAILS(rdma_bind_addr(second, address(host, 7000)), EADDRINUSE);
	FAILS(rdma_set_option(second, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &port, sizeof port), EINVAL);

	/* Listening binds by itself, and closing a channel frees the ports of its ids. */
	CHECK(!rdma_listen(second, 1) && port_of(second));
	rdma_destroy_event_channel(channel);
	listening(new_id(new_channel(), RDMA_PS_TCP), host, 7000, 1);
}

/* Whether a request to `host` reaches the listener, which then turns it down. */
static bool reaches(struct rdma_cm_id *listener, const char *host)
{
	struct rdma_cm_id *client = resolved(new_id(new_channel(), RDMA_PS_TCP), host, port_of(listener));
	CHECK(!rdma_connect(client, &(struct rdma_conn_param){ .qp_num = 1000 }));
	while (!readable(client->channel->fd, 0)) {
		if (!readable(listener->channel->fd, 10))
			continue;
		struct rdma_cm_id *passive = expect(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST).event.id;
		CHECK(passive->verbs && port_of(passive) == port_of(listener));
		CHECK(rdma_get_dst_port(passive) == rdma_get_src_port(client));
		CHECK(!memcmp(rdma_get_peer_addr(passive), rdma_get_local_addr(client), sizeof(struct sockaddr_in)));
		CHECK(!memcmp(&passive->route.path_rec->dgid, &client->route.addr.addr.ibaddr.sgid, 16));
		destroy(passive);
	}
	int reason = expect(client->channel, RDMA_CM_EVENT_REJECTED).event.status;
	CHECK(reason == NO_LISTENER || reason == REJECTED_BY_PROGRAM);
	return reason == REJECTED_BY_PROGRAM;
}

void check_addresses(const char *host)
{
	struct rdma_event_channel *channel = new_channel();
	struct rdma_cm_id *id = listening(new_id(channel, RDMA_PS_TCP), "::", 0, 1);
	const char *all[] = { host, "127.0.0.1", "127.0.0.2", "0.0.0.0", "::1", "fd77::1" };
	for (size_t i = 0; i < sizeof all / sizeof *all; i++)
		CHECK(reaches(id, all[i]));
	id = listening(with_option(new_id(channel, RDMA_PS_TCP), RDMA_OPTION_ID_AFONLY), "::", 0, 1);
	CHECK(reaches(id, "::1") && !reaches(id, host));
	id = listening(new_id(channel, RDMA_PS_TCP), "0.0.0.0", 0, 1);
	CHECK(reaches(id, host) && !reaches(id, "::1"));
	id = listening(new_id(channel, RDMA_PS_TCP), "127.0.0.1", 0, 1);
	CHECK(reaches(id, "127.0.0.1") && !reaches(id, host));

	id = new_id(channel, RDMA_PS_TCP);
	FAILS(rdma_resolve_addr(id, address("::1", 0), address(host, 1), 1000), EINVAL);
	id = new_id(channel, RDMA_PS_TCP);
	CHECK(!rdma_resolve_addr(id, NULL, address("10.77.0.99", 1), 1000));
	CHECK(expect(channel, RDMA_CM_EVENT_ADDR_ERROR).event.status == -ENETUNREACH);
	resolved(id, host, 1);
}

/* With a GID and a service ID for an address, all 92 bytes of private data are the program's. */
void check_ib_addresses(const char *host)
{
	struct rdma_cm_id *by_ip = listening(new_id(new_channel(), RDMA_PS_TCP), host, 0, 1);
	struct sockaddr_ib place = { .sib_family = AF_IB, .sib_pkey = 0xffff, .sib_sid_mask = ~0ull,
				     .sib_sid = htobe64(RDMA_IB_PS_IB | 7001) };
	memcpy(&place.sib_addr, &by_ip->route.addr.addr.ibaddr.sgid, 16);

	struct rdma_cm_id *listener = new_id(new_channel(), RDMA_PS_IB), *client = new_id(new_channel(), RDMA_PS_IB);
	FAILS(rdma_bind_addr(new_id(listener->channel, RDMA_PS_TCP), (struct sockaddr *)&place), EINVAL);
	CHECK(!rdma_bind_addr(listener, (struct sockaddr *)&place) && !rdma_listen(listener, 1));
	CHECK(port_of(listener) == 7001);
	CHECK(!rdma_resolve_addr(client, NULL, (struct sockaddr *)&place, 1000));
	expect(client->channel, RDMA_CM_EVENT_ADDR_RESOLVED);

	struct ibv_path_data own_path = {
		.flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL,
		.path = { .mtu = IBV_MTU_512, .tclass = 32, .flowlabel_hoplimit = htobe32(5 << 8 | 9), .packetlifetime = 13 },
	};
	CHECK(!rdma_set_option(client, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &own_path, sizeof own_path));
	expect(client->channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
	give_qp(client);
	char data[92] = { [0] = 'a', [91] = 'z' };
	CHECK(!rdma_connect(client, &(struct rdma_conn_param){ .private_data = data, .private_data_len = sizeof data }));

	struct news request = expect(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
	CHECK(request.event.param.conn.private_data_len == sizeof data && !memcmp(request.data, data, sizeof data));
	struct ibv_sa_path_rec *path = request.event.id->route.path_rec;
	CHECK(path->mtu == IBV_MTU_512 && path->traffic_class == 32 && path->hop_limit == 9);
	CHECK(path->flow_label == htobe32(5) && path->packet_life_time == 13);
	give_qp(request.event.id);
	CHECK(!rdma_accept(request.event.id, NULL));
	expect(client->channel, RDMA_CM_EVENT_ESTABLISHED);
	send_number(client->qp, 3);
	CHECK(await_message().imm_data == 3);
}

void check_backlog(const char *host)
{
	struct rdma_cm_id *listener = listening(new_id(new_channel(), RDMA_PS_TCP), host, 0, 2);
	struct rdma_event_channel *channel = new_channel();
	struct rdma_cm_id *clients[3];
	for (int i = 0; i < 3; i++)
		clients[i] = resolved(new_id(channel, RDMA_PS_TCP), host, port_of(listener));
	for (int i = 0; i < 3; i++)
		CHECK(!rdma_connect(clients[i], &(struct rdma_conn_param){ .qp_num = 1000 + i }));
	/* Events come in order, so once this one is refused the three requests have been dealt with. */
	CHECK(!reaches(listening(new_id(new_channel(), RDMA_PS_TCP), "::1", 0, 1), host));

	/* Only two were queued, so only two are rejected for the listener. The third finds no listener when it retries. */
	destroy(listener);
	int reasons[] = { REJECTED_BY_PROGRAM, REJECTED_BY_PROGRAM, NO_LISTENER };
	for (int i = 0; i < 3; i++) {
		struct rdma_cm_event event = expect(channel, RDMA_CM_EVENT_REJECTED).event;
		CHECK(event.id == clients[i] && event.status == reasons[i]);
	}

	/* A request that comes just before its listener is back is not turned away. */
	int port = be16toh(rdma_get_dst_port(clients[0]));
	listener = new_id(new_channel(), RDMA_PS_TCP);
	CHECK(!rdma_connect(resolved(new_id(channel, RDMA_PS_TCP), host, port), &(struct rdma_conn_param){ .qp_num = 1 }));
	expect(listening(listener, host, port, 1)->channel, RDMA_CM_EVENT_CONNECT_REQUEST);

	/* Nor is one that comes between the bind and the listen. */
	listener = new_id(new_channel(), RDMA_PS_TCP);
	CHECK(!rdma_bind_addr(listener, address(host, 0)));
	struct rdma_cm_id *early = resolved(new_id(channel, RDMA_PS_TCP), host, port_of(listener));
	CHECK(!rdma_connect(early, &(struct rdma_conn_param){ .qp_num = 2 }) && !rdma_listen(listener, 1));
	expect(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
}
