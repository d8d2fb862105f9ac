/* One end of a connection between two test programs, on the first device and its first GID. */
#pragma once

#include "../driver/driver.h"

#define QUEUE_DEPTH 512

struct shape {
	enum ibv_qp_type type;
	size_t size; /* of a message */
	unsigned sges;
	bool inline_data;
	uint64_t extended_ops; /* for ibv_wr_*, whose completions are then read with ibv_start_poll; or 0 */
	int extra_access;
};

/* What a peer needs to know of a QP. */
struct card {
	union ibv_gid gid;
	uint32_t qpn, rkey;
	uint64_t address;
};

struct peer {
	struct shape shape;
	struct ibv_cq *cq;
	struct ibv_cq_ex *cq_ex;
	struct ibv_qp *qp;
	struct ibv_qp_ex *qp_ex;
	struct ibv_ah *ah;
	struct ibv_mr *mr; /* a message to send, then room for one to arrive */
	struct ibv_sge outgoing[MAX_SGES], incoming[MAX_SGES];
	struct card own, remote;
};

/* Opens the device at the first call. */
struct ibv_pd *shared_pd(void);
/* With an address it calls there, and otherwise it listens. */
void meet(const char *address, const char *port);
/* Returns once the other program has called it too. */
void rendezvous(void);

void *map_resident(size_t length);
struct card card_of(struct ibv_qp *qp, const struct ibv_mr *target);
/* Returns what the other program gave. */
struct card exchange(struct card own);
void bring_up(struct ibv_qp *qp, const struct card *remote, int extra_access);
/* An RC QP with the shortest queues. */
struct ibv_qp *create_small_qp(struct ibv_cq *cq);
/* Writes nothing to the remote, and waits until that has completed. */
void greet(struct ibv_qp *qp);

/* Connects to the program that `meet` reached, and fills the receive queue. */
void peer_connect(struct peer *peer, struct shape shape);
void peer_post_receive(struct peer *peer);
/* Fails at a completion that is not a success. */
int peer_poll(struct peer *peer, int most, struct ibv_wc *completions);
