/* Addresses, ids and events. */
#include "cm.h"
#include <arpa/inet.h>
#include <netdb.h>
#include <poll.h>

struct sockaddr *address(const char *host, int port)
{
	static struct sockaddr_in6 recent[4];
	static unsigned count;
	struct addrinfo *found;
	CHECK(!getaddrinfo(host, NULL, &(struct addrinfo){ .ai_flags = AI_NUMERICHOST }, &found));
	struct sockaddr_in6 *result = memcpy(&recent[count++ % 4], found->ai_addr, found->ai_addrlen);
	freeaddrinfo(found);
	/* Both families keep the port in the same place. */
	result->sin6_port = htons(port);
	return (struct sockaddr *)result;
}

const char *describe(const struct sockaddr *address)
{
	static char host[NI_MAXHOST];
	CHECK(!getnameinfo(address, sizeof(struct sockaddr_in6), host, sizeof host, NULL, 0, NI_NUMERICHOST));
	return host;
}

int port_of(struct rdma_cm_id *id)
{
	return ntohs(rdma_get_src_port(id));
}

bool readable(int fd, int milliseconds)
{
	return poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, milliseconds) == 1;
}

struct rdma_event_channel *new_channel(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	CHECK(channel);
	return channel;
}

struct rdma_cm_id *new_id(struct rdma_event_channel *channel, enum rdma_port_space space)
{
	struct rdma_cm_id *id;
	CHECK(!rdma_create_id(channel, &id, NULL, space));
	return id;
}

struct rdma_cm_id *listening(struct rdma_cm_id *id, const char *host, int port, int backlog)
{
	CHECK(!rdma_bind_addr(id, address(host, port)));
	CHECK(!rdma_listen(id, backlog));
	return id;
}

struct rdma_cm_id *resolved(struct rdma_cm_id *id, const char *host, int port)
{
	CHECK(!rdma_resolve_addr(id, NULL, address(host, port), 1000));
	expect(id->channel, RDMA_CM_EVENT_ADDR_RESOLVED);
	CHECK(!rdma_resolve_route(id, 1000));
	expect(id->channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
	return id;
}

struct news next_event(struct rdma_event_channel *channel)
{
	struct rdma_cm_event *event;
	CHECK(!rdma_get_cm_event(channel, &event));
	struct news news = { .event = *event };
	/* The two kinds of parameters start alike. Later types of event have neither. */
	if (event->event <= RDMA_CM_EVENT_TIMEWAIT_EXIT && event->param.conn.private_data_len)
		memcpy(news.data, event->param.conn.private_data, event->param.conn.private_data_len);
	CHECK(!rdma_ack_cm_event(event));
	return news;
}

struct news expect(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	for (;;) {
		struct news news = next_event(channel);
		if (news.event.event == type)
			return news;
		if (news.event.event != RDMA_CM_EVENT_TIMEWAIT_EXIT) {
			fprintf(stderr, "expected %s, got %s with status %d\n", rdma_event_str(type),
				rdma_event_str(news.event.event), news.event.status);
			exit(1);
		}
	}
}
