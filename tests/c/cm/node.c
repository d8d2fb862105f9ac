/*
 * A process that keeps a stream going on each of its connections, and outlives their ends.
 *
 * Each line of input is a command, and is answered with a line of figures that starts with "> ". Failed connections,
 * asynchronous events and the first connection's success are printed as they come.
 *
 * listen PORT
 * dial HOST PORT
 * churn HOST PORT     dials, hangs up after a few messages and dials again, until `rest`
 * timeout EXPONENT    the ACK timeout of later dials
 * mark                starts `flowing` afresh: the connections that have since carried a few messages each way
 * die EVENTS MICROS   has SIGKILL strike this long after that many more rdma_cm events
 * hoard SPARED        takes all free descriptors but that many, until `release`
 * status
 */
#include "cm.h"
#include <poll.h>
#include <signal.h>
#include <sys/queue.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#define LONGEST 100000
#define DESCRIPTORS 1024
#define FEW_MESSAGES 8

struct link {
	LIST_ENTRY(link) others;
	struct rdma_cm_id *id;
	struct stream *stream;
	uint32_t mark;
	bool is_established, has_worked, is_churn;
};

static LIST_HEAD(, link) links;
static struct rdma_event_channel *channel;
static struct ibv_context *device;
static uint8_t ack_timeout = 17;
static struct { char host[64]; int port; } churn;
static struct { int fds[DESCRIPTORS], count; } hoarded;
static struct { int events; long micros; } doom;
/* Connections that were established, that ended after that, and that ended before. */
static unsigned established, ended, refused;

static void arm_doom(void)
{
	timer_t timer;
	struct itimerspec when = { .it_value = { doom.micros / 1000000, doom.micros % 1000000 * 1000 } };
	CHECK(!timer_create(CLOCK_MONOTONIC, &(struct sigevent){ .sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL }, &timer));
	CHECK(!timer_settime(timer, 0, &when, NULL));
}

static struct rdma_cm_id *fresh_id(void)
{
	if (!channel)
		channel = new_channel();
	return new_id(channel, RDMA_PS_TCP);
}

static struct link *add_link(struct rdma_cm_id *id)
{
	struct link *link = id->context = calloc(1, sizeof *link);
	link->id = id;
	LIST_INSERT_HEAD(&links, link, others);
	return link;
}

static struct link *start_dialling(const char *host, int port)
{
	struct rdma_cm_id *id = fresh_id();
	CHECK(!rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &ack_timeout, 1));
	CHECK(!rdma_resolve_addr(id, NULL, address(host, port), 1000));
	return add_link(id);
}

static void churn_on(void)
{
	if (churn.port)
		start_dialling(churn.host, churn.port)->is_churn = true;
}

static void drop(struct link *link)
{
	++*(link->is_established ? &ended : &refused);
	if (link->stream)
		close_stream(link->stream);
	CHECK(!rdma_destroy_id(link->id));
	LIST_REMOVE(link, others);
	if (link->is_churn)
		churn_on();
	free(link);
}

/* A request names its longest message, so that a flood of others costs this program next to no memory. */
static int take_step(struct link *link, const struct news *news)
{
	uint32_t longest = LONGEST;
	struct rdma_conn_param param = { .private_data = &longest, .private_data_len = sizeof longest, .retry_count = 7, .rnr_retry_count = 7 };
	switch (news->event.event) {
	case RDMA_CM_EVENT_ADDR_RESOLVED:
		return rdma_resolve_route(link->id, 1000);
	case RDMA_CM_EVENT_ROUTE_RESOLVED:
		link->stream = open_stream(link->id, longest);
		return rdma_connect(link->id, &param);
	case RDMA_CM_EVENT_CONNECT_REQUEST:
		link->stream = open_stream(link->id, memcmp(news->data, &longest, sizeof longest) ? 1 : longest);
		return link->stream ? rdma_accept(link->id, &param) : -1;
	case RDMA_CM_EVENT_ESTABLISHED:
		link->is_established = true;
		established++;
		/* rdma_cm's own choice would pause the peer for 655 ms whenever this end falls behind. */
		return ibv_modify_qp(link->id->qp, &(struct ibv_qp_attr){ .min_rnr_timer = 14 }, IBV_QP_MIN_RNR_TIMER);
	default:
		return -1;
	}
}

static void take_cm_event(void)
{
	struct news news = next_event(channel);
	struct rdma_cm_event *event = &news.event;
	if (doom.events && !--doom.events)
		arm_doom();
	struct link *link = event->event == RDMA_CM_EVENT_CONNECT_REQUEST ? add_link(event->id) : event->id->context;
	device = device ?: event->id->verbs;
	if (!take_step(link, &news))
		return;
	if (event->event != RDMA_CM_EVENT_DISCONNECTED || event->status)
		printf("%s %d\n", rdma_event_str(event->event) + strlen("RDMA_CM_EVENT_"), event->status);
	drop(link);
}

static void take_async_event(void)
{
	struct ibv_async_event event;
	CHECK(!ibv_get_async_event(device, &event));
	if (event.event_type != IBV_EVENT_COMM_EST)
		puts(ibv_event_type_str(event.event_type));
	ibv_ack_async_event(&event);
}

static void advance(struct link *link)
{
	enum ibv_wc_status status = advance_stream(link->stream);
	if (status != IBV_WC_SUCCESS) {
		puts(ibv_wc_status_str(status));
		drop(link);
	} else if (!link->has_worked && stream_progress(link->stream) >= FEW_MESSAGES) {
		link->has_worked = true;
		if (link->is_churn)
			CHECK(!rdma_disconnect(link->id));
		else if (established == 1)
			puts("a connection works");
	}
}

static void release(int count)
{
	while (count-- && hoarded.count)
		close(hoarded.fds[--hoarded.count]);
}

/* A limit that is low in itself would also bound the descriptors in transit, which count all this user's tests. */
static void hoard(int spared)
{
	struct rlimit limit;
	CHECK(!getrlimit(RLIMIT_NOFILE, &limit));
	limit.rlim_cur = DESCRIPTORS;
	CHECK(!setrlimit(RLIMIT_NOFILE, &limit));
	for (int fd; (fd = dup(0)) >= 0;)
		hoarded.fds[hoarded.count++] = fd;
	release(spared);
}

static void obey(const char *line)
{
	char host[64];
	int port, spared;
	struct link *link;
	if (sscanf(line, "listen %d", &port) == 1) {
		listening(fresh_id(), "::", port, 0);
	} else if (sscanf(line, "dial %63s %d", host, &port) == 2) {
		start_dialling(host, port);
	} else if (sscanf(line, "churn %63s %d", churn.host, &churn.port) == 2) {
		churn_on();
	} else if (!strcmp(line, "rest\n")) {
		churn.port = 0;
	} else if (!strcmp(line, "mark\n")) {
		LIST_FOREACH(link, &links, others)
			link->mark = link->stream ? stream_progress(link->stream) : 0;
	} else if (sscanf(line, "die %d %ld", &doom.events, &doom.micros) == 2) {
		if (!doom.events)
			arm_doom();
	} else if (sscanf(line, "hoard %d", &spared) == 1) {
		hoard(spared);
	} else if (!strcmp(line, "release\n")) {
		release(DESCRIPTORS);
	} else {
		CHECK(sscanf(line, "timeout %hhu", &ack_timeout) == 1 || !strcmp(line, "status\n"));
	}

	unsigned open = 0, flowing = 0;
	LIST_FOREACH(link, &links, others) {
		open++;
		flowing += link->stream && stream_progress(link->stream) - link->mark >= FEW_MESSAGES;
	}
	printf("> open=%u flowing=%u established=%u ended=%u refused=%u\n", open, flowing, established, ended, refused);
}

void node(void)
{
	setbuf(stdin, NULL);
	for (;;) {
		struct pollfd fds[] = { { 0, POLLIN, 0 }, { channel ? channel->fd : -1, POLLIN, 0 }, { device ? device->async_fd : -1, POLLIN, 0 } };
		/* The pause leaves the cores to other tests. */
		CHECK(poll(fds, 3, LIST_EMPTY(&links) ? -1 : 1) >= 0 || errno == EINTR);
		/* First, because a command or the end of a connection could withdraw the event. */
		if (fds[2].revents)
			take_async_event();
		if (fds[1].revents)
			take_cm_event();
		if (fds[0].revents) {
			char line[128];
			if (!fgets(line, sizeof line, stdin))
				return;
			obey(line);
		}
		for (struct link *link = LIST_FIRST(&links), *next; link; link = next) {
			next = LIST_NEXT(link, others);
			if (link->is_established && !(link->is_churn && link->has_worked))
				advance(link);
		}
	}
}
