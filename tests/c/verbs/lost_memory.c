/* Memory that is unmapped, protected or truncated while it is still registered. */
#include "verbs.h"

#include <sys/wait.h>

#define MIB (1 << 20)
#define LARGE (11 * MIB)
/* The page that is lost. A new ring tries non-temporal stores from 8 to 12 MiB. */
#define HOLE (10 * MIB)
#define ROOM (LARGE + PAGE)

enum damage { UNMAPPED, FORBIDDEN, READ_ONLY, TRUNCATED };

/* How a message lies across the hole. */
static const struct span {
	uint32_t before, length;
} spans[] = { { 0, 8 }, { 300, 600 }, { LONG, 3 * LONG }, { HOLE, LARGE } };

struct trial {
	enum ibv_qp_type type;
	enum ibv_wr_opcode opcode;
	struct span span;
	enum damage damage;
	bool at_requester, on_progress_thread;
};

static int file;
static uint8_t *fragile, *sound;

static void map_file(size_t offset, size_t length, int flags)
{
	OK(ftruncate(file, ROOM));
	uint8_t *place = mmap(fragile + offset, length, PROT_READ | PROT_WRITE, MAP_SHARED | flags, file, offset);
	CHECK(place != MAP_FAILED);
	fragile = place - offset;
}

static void inflict(enum damage damage)
{
	if (damage == UNMAPPED)
		OK(munmap(fragile + HOLE, PAGE));
	else if (damage == TRUNCATED)
		OK(ftruncate(file, HOLE));
	else
		OK(mprotect(fragile + HOLE, PAGE, damage == READ_ONLY ? PROT_READ : PROT_NONE));
}

static bool is_send(enum ibv_wr_opcode opcode)
{
	return opcode == SEND || opcode == SEND_IMM || opcode == SEND_INV;
}

static bool fetches(enum ibv_wr_opcode opcode)
{
	return opcode == READ || opcode == ADD || opcode == SWAP;
}

static bool is_possible(struct trial trial)
{
	enum ibv_wr_opcode opcode = trial.opcode;
	bool is_written = trial.at_requester ? fetches(opcode) : opcode != READ;
	bool is_plain = opcode == SEND || opcode == WRITE || opcode == READ;
	if (trial.damage == READ_ONLY && !is_written)
		return false;
	if (opcode == ADD || opcode == SWAP || opcode == IBV_WR_ATOMIC_WRITE)
		/* The value of an atomic write is in no region. */
		return trial.type == RC && trial.span.length == 8 && (fetches(opcode) || !trial.at_requester);
	if (trial.span.length == LARGE)
		return trial.type == RC && is_plain;
	if (trial.type == UD)
		return (opcode == SEND || opcode == SEND_IMM) && trial.span.length <= MTU;
	return trial.type == RC || (opcode != READ && opcode != SEND_INV);
}

/* Posts the request, and waits until the chosen thread has run into the hole. */
static void provoke_fault(struct trial trial, struct side *a, struct work request)
{
	faulting_thread = 0;
	if (trial.type == RC) {
		/* The fence keeps the call that posts from reading the source. */
		post(a, unsignalled(work(a, READ, 8)));
		request = flagged(request, IBV_SEND_FENCE);
	}
	post(a, request);
	bool has_faulted_in_post = faulting_thread;
	CHECK(!has_faulted_in_post || (trial.type != RC && trial.at_requester));
	if (trial.on_progress_thread)
		release_progress_thread();
	UNTIL(faulting_thread)
		if (!trial.on_progress_thread)
			move_packets();
	EQUAL(faulting_thread != gettid(), trial.on_progress_thread && !has_faulted_in_post);
	release_progress_thread();
}

static void expect_outcome(struct trial trial, struct side *a, struct side *b)
{
	if (trial.at_requester) {
		expect(a, 0, LOC_PROT_ERR);
		EQUAL(state_of(a), trial.type == RC ? IBV_QPS_ERR : IBV_QPS_SQE);
		drain_link();
		EQUAL(state_of(b), IBV_QPS_RTS);
	} else if (is_send(trial.opcode)) {
		expect_completion(a, 0, trial.type == RC ? IBV_WC_REM_OP_ERR : IBV_WC_SUCCESS);
		expect(b, 1, LOC_PROT_ERR);
		EQUAL(state_of(b), IBV_QPS_ERR);
	} else if (trial.type == RC) {
		expect(a, 0, REM_ACCESS_ERR);
		CHECK(next_completion(b).status != IBV_WC_SUCCESS);
		EQUAL(state_of(b), IBV_QPS_ERR);
	} else {
		expect(a, 0, SUCCESS);
		drain_link();
		EQUAL(state_of(b), IBV_QPS_RTS);
	}
	CHECK(!poll_one(b, &(struct ibv_wc){ 0 }));
}

static void try_with_lost_page(struct trial trial)
{
	struct shape shape = { .type = trial.type, .idle = true };
	if (trial.opcode == IBV_WR_ATOMIC_WRITE)
		shape.extended = true, shape.more_operations = IBV_QP_EX_WITH_ATOMIC_WRITE;
	UNLIKE_PAIR(shape, shape);
	a->attr.path_mtu = b->attr.path_mtu = trial.span.length == LARGE ? IBV_MTU_4096 : IBV_MTU_1024;
	advance(a, IBV_QPS_RTS);
	advance(b, IBV_QPS_RTS);

	uint8_t *doomed = fragile + HOLE - trial.span.before;
	uint32_t length = trial.span.length, room = length + GRH;
	struct ibv_mr *local = MADE(ibv_reg_mr(a->pd, trial.at_requester ? doomed : sound, room, ALL_ACCESS));
	struct ibv_mr *remote = MADE(ibv_reg_mr(b->pd, trial.at_requester ? sound : doomed, room, ALL_ACCESS));
	struct ibv_mw *window = MADE(ibv_alloc_mw(b->pd, IBV_MW_TYPE_2));
	struct work request = from(work(a, trial.opcode, length), (uintptr_t)local->addr, local->lkey);
	request = trial.type == UD ? request : through(request, remote);
	request.wr.invalidate_rkey = window->rkey;
	OK(try_receive(b, 1, (struct ibv_sge){ (uintptr_t)remote->addr, room, remote->lkey }));

	hold_progress_thread();
	inflict(trial.damage);
	provoke_fault(trial, a, request);
	expect_outcome(trial, a, b);
	map_file(HOLE, PAGE, MAP_FIXED);

	OK(ibv_dealloc_mw(window));
	OK(ibv_dereg_mr(local));
	OK(ibv_dereg_mr(remote));
	free_side(a);
	free_side(b);
}

static void make_memory(void)
{
	file = memfd_create("fragile", 0);
	map_file(0, ROOM, 0);
	sound = new_memory(ROOM, 0);
}

static void try_everything(bool on_progress_thread)
{
	make_memory();
	FOR_EACH(type, RC, UC, UD)
	FOR_EACH(opcode, SEND, SEND_IMM, SEND_INV, WRITE, WRITE_IMM, READ, ADD, SWAP, IBV_WR_ATOMIC_WRITE)
	FOR_EACH(span, 0, 1, 2, 3)
	FOR_EACH(damage, UNMAPPED, FORBIDDEN, READ_ONLY, TRUNCATED)
	FOR_EACH(at_requester, false, true) {
		struct trial trial = { type, opcode, spans[span], damage, at_requester, on_progress_thread };
		if (is_possible(trial))
			try_with_lost_page(trial);
	}
}

TRAFFIC_CASE(a_lost_page_fails_the_request_on_the_programs_thread)
{
	try_everything(false);
}

TRAFFIC_CASE(a_lost_page_fails_the_request_on_the_progress_thread)
{
	try_everything(true);
}

/* Each in a child, which has a ring of its own. */
TRAFFIC_CASE(a_lost_page_fails_the_first_long_message_of_a_ring)
{
	FOR_EACH(opcode, WRITE, READ)
	FOR_EACH(damage, UNMAPPED, TRUNCATED) {
		int status;
		if (!fork()) {
			near = far = open_context();
			make_memory();
			try_with_lost_page((struct trial){ RC, opcode, { HOLE, LARGE }, damage, opcode == WRITE, opcode == READ });
			exit(0);
		}
		CHECK(wait(&status) > 0 && status == 0);
	}
}

TRAFFIC_CASE(an_on_demand_region_may_name_addresses_that_cannot_exist)
{
	FOR_EACH(address, 0, 1l << 55, INT64_MIN, -PAGE)
	FOR_EACH(opcode, WRITE, READ, ADD)
	FOR_EACH(is_local, false, true) {
		PAIR();
		struct ibv_mr *mr = MADE(ibv_reg_mr(is_local ? a->pd : b->pd, NULL, SIZE_MAX, ALL_ACCESS | IBV_ACCESS_ON_DEMAND));
		if (is_local)
			run(a, from(work(a, opcode, LONG), address, mr->lkey), LOC_PROT_ERR);
		else
			denied(a, aimed(work(a, opcode, LONG), address, mr->rkey));
	}
}

/* There a peer would read and write them. */
TRAFFIC_CASE(the_device_maps_none_of_its_own_things_where_a_region_was)
{
	const int depth = 50000;
	PAIR(.depth = depth, .idle = true);
	/* libc maps an arena for a thread that starts. */
	await_progress_thread();
	uint8_t *memory = new_memory(LARGE, 0);
	struct ibv_mr *mr = MADE(ibv_reg_mr(b->pd, memory, LARGE, ALL_ACCESS));
	OK(munmap(memory, LARGE));
	advance(a, IBV_QPS_RTS);
	advance(b, IBV_QPS_RTS);
	for (int id = 0; id < depth; id++)
		receive(b, id);
	for (size_t offset = 0; offset < LARGE; offset += PAGE)
		CHECK(mincore(memory + offset, PAGE, &(unsigned char){ 0 }) && errno == ENOMEM);
	denied(a, aimed(work(a, WRITE, PAGE), (uintptr_t)memory + LARGE - PAGE, mr->rkey));
}
