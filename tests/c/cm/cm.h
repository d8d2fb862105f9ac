/* An rdma_cm program for tests: see main.c. */
#pragma once
#define _GNU_SOURCE

#include "../loopback.h"
#include <rdma/rdma_cma.h>
#include <stdbool.h>

#define FAILS(call, error) CHECK((call) == -1 && errno == (error))

/* The reasons in a REJECTED event's status. */
enum { NO_LISTENER = 8, WRONG_TRANSPORT = 9, REJECTED_BY_PROGRAM = 28 };

/* An event that has been acknowledged, with its private data. */
struct news {
	struct rdma_cm_event event;
	char data[256];
};

/* support.c. The result of `address` lasts until the fourth call after it. */
struct sockaddr *address(const char *host, int port);
const char *describe(const struct sockaddr *address);
int port_of(struct rdma_cm_id *id);
bool readable(int fd, int milliseconds);
struct rdma_event_channel *new_channel(void);
struct rdma_cm_id *new_id(struct rdma_event_channel *channel, enum rdma_port_space space);
struct rdma_cm_id *listening(struct rdma_cm_id *id, const char *host, int port, int backlog);
struct rdma_cm_id *resolved(struct rdma_cm_id *id, const char *host, int port);
struct news next_event(struct rdma_event_channel *channel);
/* Skips the ends of time-wait, unless that is what it expects. */
struct news expect(struct rdma_event_channel *channel, enum rdma_cm_event_type type);

/* traffic.c. Messages are empty and carry an immediate, and all QPs share one CQ. */
struct ibv_qp_init_attr qp_template(struct rdma_cm_id *id);
void post_receive(struct ibv_qp *qp);
void give_qp(struct rdma_cm_id *id);
void destroy(struct rdma_cm_id *id);
void send_number(struct ibv_qp *qp, uint32_t number);
/* Readable when `poll_message` may have something, provided that it last had nothing. -1 until there is a QP. */
int message_fd(void);
bool poll_message(struct ibv_wc *message);
struct ibv_wc await_message(void);

/* stream.c. A stream gives its id a QP; there is none for a request that has been withdrawn. */
struct stream;
struct stream *open_stream(struct rdma_cm_id *id, uint32_t longest);
void close_stream(struct stream *stream);
/* Never waits, and returns the first error. */
enum ibv_wc_status advance_stream(struct stream *stream);
/* How many messages have gone each way. */
uint32_t stream_progress(const struct stream *stream);

/* node.c */
void node(void);

/* peers.c */
/* Prints `stage` and waits for a byte of input. */
void pause_at(const char *stage);
void serve(const char *host, int port);
void dial(const char *host, int port);
void cycle(const char *host, int port, int count);
void crowd(const char *host, int port, int count);

/* The checks, which play both ends. `host` is an IPv4 address of this host other than loopback. */
typedef void check(const char *host);
check check_ports, check_addresses, check_ib_addresses, check_backlog;
check check_parameters, check_rejection, check_withdrawal, check_last_message, check_own_qp, check_datagrams, check_multicast;
check check_channels, check_interruption, check_fork, check_user_events;
