/*
 * The fixture that every case uses. A case runs in a process of its own, with two contexts open, and fails by ending
 * that process. It also fails if it leaves an async event unread.
 */
#pragma once

#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof(*(array)))

/* Cases (main.c) */

struct test_case {
	const char *file, *name;
	/* "quiet" sends no packet, "traffic" does, and "guided" needs the harness to act at each step(). */
	const char *kind;
	void (*body)(void);
	struct test_case *next;
};

void add_case(struct test_case *test);

#define DEFINE_CASE(kind, name) \
	static void name(void); \
	__attribute__((constructor)) static void add_##name(void) \
	{ \
		static struct test_case test = { __FILE__, #name, kind, name, NULL }; \
		add_case(&test); \
	} \
	static void name(void)
#define CASE(name) DEFINE_CASE("quiet", name)
#define TRAFFIC_CASE(name) DEFINE_CASE("traffic", name)
#define GUIDED_CASE(name) DEFINE_CASE("guided", name)

extern struct ibv_context *near, *far;
extern struct ibv_device_attr_ex device;
/* Whether sides post with ibv_wr_*() and poll with ibv_start_poll(), even if their shape does not ask for it. */
extern bool all_extended;

struct ibv_context *open_context(void);

/* Checks (check.c) */

/* The line of a case that is running, and the row of its table, for the message of a failure. */
extern __thread const char *current_line;
void note(const char *format, ...) __attribute__((format(printf, 1, 2)));
void fail(const char *format, ...) __attribute__((format(printf, 1, 2), noreturn));
void check_equal(long long found, long long expected, const char *text);

#define TEXT_(line) #line
#define TEXT(line) TEXT_(line)
#define HERE __FILE__ ":" TEXT(__LINE__)
#define AT(call) (current_line = HERE, call)

#define CHECK(condition) ((condition) ? (void)0 : fail(HERE ": not %s (errno %d)", #condition, errno))
#define EQUAL(found, expected) check_equal(found, expected, HERE ": " #found)
#define OK(call) EQUAL(call, 0)
#define MADE(call) ({ __auto_type made_ = (call); made_ ? (void)0 : fail(HERE ": %s: errno %d", #call, errno); made_; })
#define REFUSED(call, error) check_equal((errno = 0, call) ? 0 : errno, error, HERE ": errno of " #call)

/* Runs the next statement once for each value. */
#define FOR_EACH(name, ...) \
	for (long name##_all[] = { __VA_ARGS__ }, name##_at = 0, name; \
	     name##_at < (long)COUNT(name##_all) && (name = name##_all[name##_at], note(#name " %ld", name), true); \
	     name##_at++)

/* Runs the next statement until the condition holds. It fails after a time that only a hang can take. */
#define UNTIL(condition) \
	for (struct patience patience_ = { 0 }; !(condition); be_patient(&patience_, HERE ": " #condition))
struct patience {
	unsigned rounds;
	uint64_t since;
};
#define HANG_SECONDS 90
void be_patient(struct patience *patience, const char *what);
uint64_t nanoseconds(clockid_t clock);
/* Gives something that must not happen the time to happen. */
void linger(void);
bool is_readable(int fd);

/* Runs `count` threads, numbered from 0, to their end. */
void in_threads(int count, void (*body)(int number, void *shared), void *shared);
/* Checks that `destroy` blocks until `acknowledge` is called, and then succeeds. */
void expect_blocked_until(int (*destroy)(void *), void *object, void (*acknowledge)(void *), void *event);

/* Sides (side.c) */

#define PAGE 4096
#define MEMORY (16 * PAGE)
#define MTU 1024
/* Three packets. */
#define LONG (2 * MTU + 100)
#define GRH 40
#define DEPTH 16
#define SGES 4
#define INLINE 64
#define QKEY 0x1234
#define IMMEDIATE 0x01020304
#define REMOTE_ACCESS (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)
#define ALL_ACCESS (IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS | IBV_ACCESS_MW_BIND)

#define RC IBV_QPT_RC
#define UC IBV_QPT_UC
#define UD IBV_QPT_UD

/* What a side is made of. Whatever is left out is new, or has its default. */
struct shape {
	enum ibv_qp_type type;
	struct ibv_pd *pd;
	struct ibv_cq *cq, *receive_cq;
	struct ibv_srq *srq;
	int depth, cqe;
	uint64_t more_operations;
	bool signal_all, extended, with_channel;
	/* It stays in RESET, so that the case can change its attributes. */
	bool idle;
	/* It gives up on a silent peer after 134 ms. Otherwise that takes longer than any case. */
	bool impatient;
};

/* One end of a connection. */
struct side {
	struct side *peer;
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	/* Present if it uses the extended calls. */
	struct ibv_cq_ex *cq_ex;
	struct ibv_qp_ex *qp_ex;
	/* Of a UD side: leads to its peer. */
	struct ibv_ah *ah;
	/* What advance() passes to ibv_modify_qp(). */
	struct ibv_qp_attr attr;
	/* MEMORY bytes of `fill`, registered with ALL_ACCESS. */
	uint8_t *memory, fill;
	struct ibv_mr *mr;
};

struct side *new_side(struct ibv_context *context, struct shape shape);
/* Makes the first side on `near` and its peer on `far`, unless a shape has a PD. Returns the first. */
struct side *new_pair(struct shape first, struct shape second);
/* Only for a side that shares nothing. */
void free_side(struct side *side);

#define SHAPE(...) ((struct shape){ __VA_ARGS__ })
#define UNLIKE_PAIR(first, second) struct side *a = AT(new_pair(first, second)), *b __attribute__((unused)) = a->peer
#define PAIR(...) UNLIKE_PAIR(SHAPE(__VA_ARGS__), SHAPE(__VA_ARGS__))

/* The attributes that the step up to `state` requires. */
int required_mask(enum ibv_qp_type type, enum ibv_qp_state state);
int modify(struct side *side, enum ibv_qp_state state, int mask);
/* Takes each step from the QP's state to INIT, RTR, RTS, SQD or ERR. */
void advance(struct side *side, enum ibv_qp_state state);
struct ibv_qp_attr query(struct side *side);
#define state_of(side) (query(side).qp_state)

union ibv_gid gid_of(const char *address);
/* Its place in the GID table, or -1. */
int index_of(union ibv_gid gid);
struct ibv_ah_attr own_address(void);
uint8_t *new_memory(size_t length, uint8_t fill);
/* How many pages of the MEMORY bytes there exist. */
int resident_pages(uint8_t *memory);
/* Registers the side's memory again. */
struct ibv_mr *region(struct side *side, int access);
#define change_access(mr, access) ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, access)
struct ibv_srq *new_srq(struct ibv_pd *pd, uint32_t depth);
struct ibv_qp_init_attr small_qp(struct ibv_cq *cq);

bool all_are(const uint8_t *bytes, size_t length, uint8_t value);
#define untouched(side) all_are((side)->memory, MEMORY, (side)->fill)
/* Whether that range, and no other, holds the peer's fill. */
bool got_only(struct side *side, size_t offset, size_t length);
#define word(side) (*(volatile uint64_t *)(side)->memory)

/* Work (work.c) */

#define SEND IBV_WR_SEND
#define SEND_IMM IBV_WR_SEND_WITH_IMM
#define SEND_INV IBV_WR_SEND_WITH_INV
#define WRITE IBV_WR_RDMA_WRITE
#define WRITE_IMM IBV_WR_RDMA_WRITE_WITH_IMM
#define READ IBV_WR_RDMA_READ
#define ADD IBV_WR_ATOMIC_FETCH_AND_ADD
#define SWAP IBV_WR_ATOMIC_CMP_AND_SWP

/* A send request with its list. */
struct work {
	struct ibv_send_wr wr;
	struct ibv_sge sge[SGES + 1];
};

/*
 * A signalled request from the start of the side's memory to the start of its peer's. An atomic is always 8 bytes long,
 * and changes the peer's word.
 */
struct work work(struct side *side, enum ibv_wr_opcode opcode, uint32_t length);
struct work aimed(struct work work, uint64_t address, uint32_t rkey);
struct work through(struct work work, struct ibv_mr *remote);
struct work from(struct work work, uint64_t address, uint32_t lkey);
struct work numbered(struct work work, uint64_t id);
struct work flagged(struct work work, unsigned flags);
struct work unsignalled(struct work work);
struct work invalidation(struct side *side, enum ibv_wr_opcode opcode, uint32_t rkey);
/* A key that differs from a real one only in the part that a window's bind changes. */
#define wrong(key) ((key) ^ 1)

int try_post(struct side *side, struct work work);
int try_receive(struct side *side, uint64_t id, struct ibv_sge sge);
struct ibv_sge range(struct side *side, size_t offset, uint32_t length);
#define post(side, work) OK(try_post(side, work))
#define receive(side, id) OK(try_receive(side, id, range(side, 0, MEMORY)))

bool poll_one(struct side *side, struct ibv_wc *wc);
struct ibv_wc next_completion(struct side *side);
struct ibv_wc expect_completion(struct side *side, uint64_t id, enum ibv_wc_status status);
void expect_no_completion(struct side *side);
/* Sends a message, and checks that it arrives. */
void expect_delivery(struct side *side);
#define expect(side, id, status) AT(expect_completion(side, id, IBV_WC_##status))
#define expect_nothing(side) AT(expect_no_completion(side))
#define expect_working(side) AT(expect_delivery(side))
/* Posts a request that has no number, and checks how it ends. */
#define run(side, work, status) (post(side, work), expect(side, 0, status))

/* Waits for one on the side's channel, and acknowledges it. */
void consume_cq_event(struct side *side);
/* Returns it unacknowledged. `object` is its QP, CQ or SRQ, or NULL for the port. */
struct ibv_async_event take_event(struct ibv_context *context, enum ibv_event_type type, void *object);
void expect_async_event(struct ibv_context *context, enum ibv_event_type type, void *object);
#define expect_event(context, type, object) AT(expect_async_event(context, IBV_EVENT_##type, object))
#define expect_qp_event(side, type) expect_event((side)->context, type, (side)->qp)
#define expect_no_event(context) (linger(), CHECK(!is_readable((context)->async_fd)))

/* Checks that the peer of an RC side refuses a request, that both QPs stop, and that no memory changes. */
void expect_refusal(struct side *side, struct work work, enum ibv_wc_status status, enum ibv_event_type event);
#define denied(side, work) AT(expect_refusal(side, work, IBV_WC_REM_ACCESS_ERR, IBV_EVENT_QP_ACCESS_ERR))
#define rejected(side, work) AT(expect_refusal(side, work, IBV_WC_REM_INV_REQ_ERR, IBV_EVENT_QP_REQ_ERR))

/* The device's progress thread (progress_thread.c) */

/* Returns once it has started. */
void await_progress_thread(void);
/* Until it is released, packets move only inside this thread's calls. The rest here needs a first call of this. */
void hold_progress_thread(void);
void release_progress_thread(void);
/* Polls an empty CQ. */
void move_packets(void);
/* Returns once the packets that have been sent so far have arrived. */
void drain_link(void);
/* The last to run into memory that is not there. */
extern _Atomic pid_t faulting_thread;
