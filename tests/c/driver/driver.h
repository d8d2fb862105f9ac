/* A verbs test driver that runs unchanged on any RoCEv2 device. main.c explains its use. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

#define MAX_SGES 32
#define QKEY 0x11223344
#define GRH_SIZE 40

/* report.c */

/* Names the case that later reports are about. */
void report_begin(const char *text);
__attribute__((format(printf, 2, 3))) void report(const char *verdict, const char *format, ...);
#define fail(...) (report("FAIL", __VA_ARGS__), exit(1))
#define require(condition, ...) ((condition) ? (void)0 : fail(__VA_ARGS__))
#define depart(tolerated, ...) ((tolerated) ? report("note", __VA_ARGS__) : fail(__VA_ARGS__))
/* For calls that return an errno, and for those that return NULL and set errno. */
#define must(call) must_succeed(call, #call)
#define must_get(call) must_exist(call, #call)
void must_succeed(int error, const char *call);
void *must_exist(void *object, const char *call);
double seconds(void);
/* How long anything may take. It only ends a case that hangs. */
#define PATIENCE_SECONDS 60

/* case.c */

enum op { SEND, SEND_IMM, SEND_INV, WRITE, WRITE_IMM, READ, COMPARE_SWAP, FETCH_ADD, ATOMIC_WRITE, FLUSH };
enum fault { NO_FAULT, NO_RECEIVE, LATE_RECEIVE, SHORT_RECEIVE, BAD_RKEY, OUT_OF_BOUNDS, WRONG_QKEY };

struct test_case {
	enum ibv_qp_type qp_type;
	enum op op;
	enum fault fault;
	unsigned mtu, size, count;
	unsigned offset; /* of the buffers, from an aligned address */
	unsigned sges, inline_data;
	unsigned window; /* the type of memory window to go through, or 0 */
	unsigned psn, timeout, traffic_class, hop_limit;
	unsigned lenient; /* only note a wrong error status or completion flag, which a foreign target may have */
	unsigned salt; /* makes each case's data its own */
};

struct test_case parse_case(const char *text);
bool is_send(enum op op);
bool is_atomic(enum op op);
bool takes_receive(enum op op);
uint32_t immediate_of(const struct test_case *test, unsigned message);

/* The operands of an atomic, and the target's word before it. With `message` = count, the word at the end. */
struct atomic_step {
	uint64_t before, compare_or_add, swap;
};
struct atomic_step atomic_step(const struct test_case *test, unsigned message);

/* channel.c: lines of text over TCP */

void channel_listen(const char *port);
void channel_connect(const char *address, const char *port);
union ibv_gid channel_local_gid(void);
union ibv_gid channel_peer_gid(void);
union ibv_gid gid_of_address(const char *address);
__attribute__((format(printf, 1, 2))) void say(const char *format, ...);
/* Valid until the next call. */
const char *hear(void);
void await(const char *line);

/* buffer.c */

/* Registered room for `count` messages, each in `sges` pieces, with guard bytes around every piece. */
struct buffer {
	uint8_t *allocation, *start;
	size_t size, count, sges;
	struct ibv_mr *mr;
};
#define GAP 8

struct buffer buffer_create(struct ibv_pd *pd, size_t size, size_t count, size_t sges, size_t offset, int access);
void buffer_destroy(struct buffer *buffer);
uint8_t *buffer_message(const struct buffer *buffer, size_t message);
/* Returns how many entries it filled: empty pieces get none. */
int buffer_sges(const struct buffer *buffer, size_t message, struct ibv_sge *list);
void buffer_fill(const struct buffer *buffer, unsigned salt);
void buffer_check_data(const struct buffer *buffer, unsigned salt);
void buffer_check_guards(const struct buffer *buffer);
void buffer_check_untouched(const struct buffer *buffer);
/* Whether the last byte of the last message has been written. */
bool buffer_has_last_byte(const struct buffer *buffer);

/* endpoint.c */

struct device {
	struct ibv_context *context;
	struct ibv_device_attr attr;
	struct ibv_port_attr port;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
};

struct endpoint {
	const struct device *device;
	const struct test_case *test;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_ah *ah;
	uint32_t peer_qpn;
};

struct device device_open(const char *name);
void device_close(struct device *device);
int device_gid_index(const struct device *device, union ibv_gid gid);
int remote_access(const struct test_case *test);
/* Brings a QP to RTS together with the peer. False if either device cannot run the case. */
bool endpoint_connect(struct endpoint *end, const struct device *device, const struct test_case *test);
void endpoint_destroy(struct endpoint *end);
/* Waits for the next completion and checks its id and status. */
struct ibv_wc endpoint_expect(const struct endpoint *end, uint64_t id, enum ibv_wc_status status);
void endpoint_expect_nothing(const struct endpoint *end);

/* initiator.c and target.c */

void run_initiator(const struct endpoint *end);
void run_target(const struct endpoint *end);
