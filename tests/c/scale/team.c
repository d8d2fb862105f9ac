/* Keeping processes in step and connecting their QPs, through a file that they all map. */
#include "scale.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>

int rank, ranks;

/* A rank can be one offer ahead of the rank that collects. */
struct mailbox {
	atomic_uint offers;
	struct card cards[2];
};

static struct {
	atomic_uint arrivals;
	struct mailbox boxes[MOST_RANKS][MOST_RANKS];
} *board;

void join_team(void)
{
	rank = parameter("RANK");
	ranks = parameter("RANKS");
	CHECK(rank < ranks && ranks <= MOST_RANKS);
	int file = open(MADE(getenv("BOARD")), O_RDWR | O_CREAT, 0600);
	OK(ftruncate(file, sizeof(*board)));
	board = mmap(NULL, sizeof(*board), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	CHECK(board != MAP_FAILED);
	close(file);
}

static void wake(atomic_uint *count)
{
	syscall(SYS_futex, count, FUTEX_WAKE, INT_MAX);
}

static void await_count(atomic_uint *count, unsigned wanted)
{
	for (unsigned seen; (seen = *count) < wanted;)
		if (syscall(SYS_futex, count, FUTEX_WAIT, seen, &(struct timespec){ .tv_sec = HANG_SECONDS }))
			CHECK(errno != ETIMEDOUT);
}

void barrier(void)
{
	unsigned place = board->arrivals++, everyone = (place / ranks + 1) * ranks;
	if (place + 1 == everyone)
		wake(&board->arrivals);
	await_count(&board->arrivals, everyone);
}

void offer(int other, struct card card)
{
	struct mailbox *box = &board->boxes[rank][other];
	box->cards[(box->offers + 1) % 2] = card;
	box->offers++;
	wake(&box->offers);
}

struct card collect(int other)
{
	unsigned number = board->boxes[rank][other].offers;
	await_count(&board->boxes[other][rank].offers, number);
	return board->boxes[other][rank].cards[number % 2];
}

struct card trade(int other, struct card card)
{
	offer(other, card);
	return collect(other);
}

struct card card_of(struct side *side)
{
	return (struct card){ own_address().grh.dgid, (uintptr_t)side->memory, side->qp->qp_num, side->mr->rkey };
}

void connect_side(struct side *side, struct card remote)
{
	struct {
		struct side side;
		struct ibv_mr mr;
	} *peer = MADE(calloc(1, sizeof(*peer)));
	peer->mr = (struct ibv_mr){ .addr = (void *)remote.address, .rkey = remote.rkey };
	peer->side.mr = &peer->mr;
	side->peer = &peer->side;

	side->attr.ah_attr.grh.dgid = remote.gid;
	side->attr.dest_qp_num = remote.qpn;
	side->attr.timeout = parameter("ACK_TIMEOUT");
	if (side->ah) {
		OK(ibv_destroy_ah(side->ah));
		side->ah = MADE(ibv_create_ah(side->pd, &side->attr.ah_attr));
	}
	advance(side, IBV_QPS_RTS);
}

void enlarge(struct side *side, size_t length)
{
	OK(munmap(side->memory, side->mr->length));
	side->memory = new_memory(length, 0);
	OK(ibv_rereg_mr(side->mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, side->memory, length, 0));
}
