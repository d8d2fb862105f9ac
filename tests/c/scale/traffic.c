/* Many processes, and much data. */
#include "scale.h"

#include <poll.h>
#include <sys/param.h>

/* The requests that a QP keeps outstanding, as perftest does. */
#define STREAM_DEPTH 128

/* Every rank sends a message to every other. */
TRAFFIC_CASE(mesh)
{
	const size_t length = 2 * PAGE;
	struct side *sides[MOST_RANKS];
	join_team();
	for (int other = 0; other < ranks; other++) {
		sides[other] = new_side(near, SHAPE());
		stamp(sides[other]->memory, length, rank * ranks + other);
	}
	barrier();

	begin_phases();
	for (int other = 0; other < ranks; other++)
		offer(other, card_of(sides[other]));
	for (int other = 0; other < ranks; other++) {
		connect_side(sides[other], collect(other));
		OK(try_receive(sides[other], 0, range(sides[other], length, length)));
	}
	barrier();
	end_phase("create");

	for (int step = 1; step < ranks; step++)
		post(sides[(rank + step) % ranks], work(sides[(rank + step) % ranks], SEND, length));
	/* Polling would measure the wait for the other ranks to get a core. */
	barrier();
	for (int step = 1; step < ranks; step++) {
		int other = (rank + step) % ranks;
		expect(sides[other], 0, SUCCESS);
		expect(sides[other], 0, SUCCESS);
		CHECK(is_stamped(sides[other]->memory + length, length, other * ranks + rank));
	}
	barrier();
	end_phase("use");

	for (int other = 0; other < ranks; other++)
		free_side(sides[other]);
	barrier();
	end_phase("destroy");
}

/* One side's part in moving the whole of a sender's memory, a message at a time. */
struct stream {
	struct side *side;
	size_t posted, completed;
};

static size_t size, message;

static struct ibv_sge message_at(struct side *side, size_t offset)
{
	return range(side, offset, MIN(message, size - offset));
}

/* Takes the completions and fills the send queue. Without `is_requester` the completions are those of receives. */
static void drive(struct stream *stream, enum ibv_wr_opcode opcode, bool is_requester)
{
	struct side *side = stream->side;
	for (struct ibv_wc wc; poll_one(side, &wc);) {
		uint32_t length = message_at(side, stream->completed).length;
		EQUAL(wc.status, IBV_WC_SUCCESS);
		EQUAL(wc.wr_id, stream->completed);
		if (opcode == READ || !is_requester)
			EQUAL(wc.byte_len, length);
		stream->completed += length;
	}
	while (is_requester && stream->posted < size && stream->posted - stream->completed < STREAM_DEPTH * message) {
		struct ibv_mr *remote = side->peer->mr;
		struct work request = aimed(work(side, opcode, 0), (uintptr_t)remote->addr + stream->posted, remote->rkey);
		request.sge[0] = message_at(side, stream->posted);
		post(side, numbered(request, stream->posted));
		stream->posted += request.sge[0].length;
	}
}

/* Sleeps between completions, so that the CPU time is that of the work and not of the waiting. */
static void drive_to_the_end(struct stream *streams, int count, enum ibv_wr_opcode opcode, bool is_requester)
{
	for (;;) {
		struct pollfd channels[MOST_RANKS];
		bool have_ended = true;
		for (int i = 0; i < count; i++) {
			drive(&streams[i], opcode, is_requester);
			OK(ibv_req_notify_cq(streams[i].side->cq, 0));
			channels[i] = (struct pollfd){ .fd = streams[i].side->channel->fd, .events = POLLIN };
			have_ended &= streams[i].completed == size;
		}
		if (have_ended)
			return;
		CHECK(poll(channels, count, HANG_SECONDS * 1000) > 0);
		for (int i = 0; i < count; i++)
			if (channels[i].revents)
				consume_cq_event(streams[i].side);
	}
}

/* Rank 0 gets SIZE bytes from each other rank, from all at once, in messages of MESSAGE bytes. */
TRAFFIC_CASE(gather)
{
	struct stream streams[MOST_RANKS];
	join_team();
	size = parameter("SIZE");
	message = parameter("MESSAGE");
	int count = rank == 0 ? ranks - 1 : 1;
	for (int i = 0; i < count; i++) {
		struct side *side = new_side(near, SHAPE(.depth = size / message + 1, .with_channel = true));
		streams[i].side = side;
		enlarge(side, size);
		side->attr.path_mtu = IBV_MTU_4096;
		side->attr.max_rd_atomic = side->attr.max_dest_rd_atomic = 16;
		connect_side(side, trade(rank == 0 ? i + 1 : 0, card_of(side)));
	}

	FOR_EACH(opcode, SEND, WRITE, READ) {
		for (int i = 0; i < count; i++) {
			struct side *side = streams[i].side;
			streams[i] = (struct stream){ side, 0, 0 };
			if (rank != 0)
				stamp(side->memory, size, opcode * ranks + rank);
			for (size_t offset = 0; rank == 0 && opcode == SEND && offset < size; offset += message)
				OK(try_receive(side, offset, message_at(side, offset)));
		}
		barrier();
		begin_phases();
		bool is_requester = (opcode == READ) == (rank == 0);
		if (is_requester || opcode == SEND)
			drive_to_the_end(streams, count, opcode, is_requester);
		barrier();
		end_phase(opcode == SEND ? "send" : opcode == WRITE ? "write" : "read");
		for (int i = 0; rank == 0 && i < count; i++)
			CHECK(is_stamped(streams[i].side->memory, size, opcode * ranks + i + 1));
	}
}
