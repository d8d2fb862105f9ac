/* Event channels as descriptors: waiting on them, and sharing them between threads and processes. */
#include "cm.h"
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

static struct rdma_cm_id *with_unread_event(struct rdma_event_channel *channel, const char *host)
{
	struct rdma_cm_id *id = new_id(channel, RDMA_PS_TCP);
	CHECK(!rdma_resolve_addr(id, NULL, address(host, 1), 1000));
	return id;
}

void check_channels(const char *host)
{
	struct rdma_event_channel *channel = new_channel(), *other = new_channel();
	struct rdma_cm_event *event;
	CHECK(fcntl(channel->fd, F_GETFD) == FD_CLOEXEC && !fcntl(channel->fd, F_SETFL, O_NONBLOCK));
	FAILS(rdma_get_cm_event(channel, &event), EAGAIN);

	int epoll = epoll_create1(0);
	struct epoll_event ready = { .events = EPOLLIN | EPOLLET };
	CHECK(!epoll_ctl(epoll, EPOLL_CTL_ADD, channel->fd, &ready) && epoll_wait(epoll, &ready, 1, 0) == 0);
	struct rdma_cm_id *destroyed = with_unread_event(channel, host);
	CHECK(epoll_wait(epoll, &ready, 1, -1) == 1);
	struct rdma_cm_id *moved = with_unread_event(channel, host), *kept = with_unread_event(channel, host);
	CHECK(epoll_wait(epoll, &ready, 1, -1) == 1);

	/* An id's unread events go with it. */
	destroy(destroyed);
	CHECK(!rdma_migrate_id(moved, other));
	CHECK(expect(channel, RDMA_CM_EVENT_ADDR_RESOLVED).event.id == kept && !readable(channel->fd, 0));
	CHECK(expect(other, RDMA_CM_EVENT_ADDR_RESOLVED).event.id == moved && !readable(other->fd, 0));

	/* With no channel, each call waits for its own event. */
	CHECK(!rdma_migrate_id(moved, NULL) && !rdma_resolve_route(moved, 1000) && moved->route.num_paths == 1);
	FAILS(rdma_connect(moved, &(struct rdma_conn_param){ .qp_num = 1000 }), ECONNREFUSED);
	destroy(moved);

	/* So do a listener's unread requests. */
	struct rdma_cm_id *listener = listening(new_id(new_channel(), RDMA_PS_TCP), host, 1, 1);
	struct rdma_event_channel *former = listener->channel;
	CHECK(!rdma_resolve_route(kept, 1000) && !rdma_connect(kept, &(struct rdma_conn_param){ .qp_num = 1000 }));
	CHECK(readable(former->fd, -1) && !rdma_migrate_id(listener, other));
	rdma_destroy_event_channel(former);
	CHECK(!rdma_reject(expect(other, RDMA_CM_EVENT_CONNECT_REQUEST).event.id, NULL, 0));
}

static void *await_event(void *channel)
{
	return next_event(channel).event.id;
}

static void ignore(int signal)
{
	(void)signal;
}

void check_interruption(const char *host)
{
	struct rdma_event_channel *channel = new_channel();
	struct rdma_cm_event *event;
	CHECK(!sigaction(SIGALRM, &(struct sigaction){ .sa_handler = ignore }, NULL));
	CHECK(!setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 20000 }, { 0, 20000 } }, NULL));
	FAILS(rdma_get_cm_event(channel, &event), EINTR);
	CHECK(!setitimer(ITIMER_REAL, &(struct itimerval){ 0 }, NULL));

	pthread_t thread;
	void *result;
	CHECK(!pthread_create(&thread, NULL, await_event, channel));
	usleep(20000);
	CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED);

	CHECK(!pthread_create(&thread, NULL, await_event, channel));
	struct rdma_cm_id *id = with_unread_event(channel, host);
	CHECK(!pthread_join(thread, &result) && result == id);
}

/* As on Linux, a child cannot use its parent's channels, and neither harms them nor is kept from making its own. */
void check_fork(const char *host)
{
	struct rdma_cm_id *listener = listening(new_id(new_channel(), RDMA_PS_TCP), "0.0.0.0", 0, 1);
	struct rdma_event_channel *channel = new_channel();
	with_unread_event(channel, host);
	pid_t child = fork();
	if (!child) {
		struct rdma_cm_event *event;
		FAILS(rdma_get_cm_event(channel, &event), EACCES);
		FAILS(rdma_destroy_id(listener), EACCES);
		rdma_destroy_event_channel(listener->channel);
		struct rdma_cm_id *id = resolved(new_id(new_channel(), RDMA_PS_TCP), host, port_of(listener));
		give_qp(id);
		CHECK(!rdma_connect(id, NULL));
		expect(id->channel, RDMA_CM_EVENT_ESTABLISHED);
		send_number(id->qp, 5);
		CHECK(await_message().imm_data == 6);
		exit(0);
	}
	struct rdma_cm_id *server = expect(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST).event.id;
	give_qp(server);
	CHECK(!rdma_accept(server, NULL));
	expect(server->channel, RDMA_CM_EVENT_ESTABLISHED);
	send_number(server->qp, await_message().imm_data + 1);
	expect(server->channel, RDMA_CM_EVENT_DISCONNECTED);
	int status;
	CHECK(waitpid(child, &status, 0) == child && status == 0);
	expect(channel, RDMA_CM_EVENT_ADDR_RESOLVED);
}

#ifdef HAVE_USER_EVENTS
void check_user_events(const char *host)
{
	struct rdma_cm_id *id = new_id(new_channel(), RDMA_PS_TCP);
	FAILS(rdma_write_cm_event(id, RDMA_CM_EVENT_ESTABLISHED, 0, 0), EINVAL);
	CHECK(!rdma_write_cm_event(id, RDMA_CM_EVENT_USER, 7, 0x1122334455667788));
	struct rdma_cm_event event = expect(id->channel, RDMA_CM_EVENT_USER).event;
	CHECK(event.id == id && event.status == 7 && event.param.arg == 0x1122334455667788);
	CHECK(!rdma_resolve_addrinfo(id, host, "1", &(struct rdma_addrinfo){ .ai_flags = RAI_DNS }));
	expect(id->channel, RDMA_CM_EVENT_ADDRINFO_RESOLVED);
}
#endif
