/* Registered memory whose every byte is accounted for: it is either data or a guard. */
#include "driver.h"

#include <string.h>

#define GUARD_BYTE 0xa5
/* Unregistered, before and after the region. */
#define MARGIN 4096
/* A prime, so that data which is misplaced by whole packets or pages never matches. */
#define PERIOD 262139

struct piece {
	uint8_t *start;
	size_t length;
	size_t position; /* in its message */
};

/* Bytes that look random, and are never a guard's. */
static const uint8_t *pattern(void)
{
	static uint8_t bytes[PERIOD];
	static uint32_t state;
	if (!state) {
		state = 1;
		for (size_t i = 0; i < PERIOD; i++) {
			state = state * 1664525 + 1013904223;
			bytes[i] = state >> 24 == GUARD_BYTE ? 0 : state >> 24;
		}
	}
	return bytes;
}

static size_t pattern_index(const struct buffer *buffer, unsigned salt, size_t message, size_t position)
{
	return (salt + (uint64_t)message * (buffer->size + 1) + position) % PERIOD;
}

static size_t stride(const struct buffer *buffer)
{
	return buffer->size + buffer->sges * GAP;
}

static size_t allocation_size(const struct buffer *buffer, size_t offset)
{
	return MARGIN + offset + buffer->count * stride(buffer) + MARGIN;
}

static uint8_t *allocation_end(const struct buffer *buffer)
{
	return buffer_message(buffer, buffer->count) + MARGIN;
}

static struct piece piece_of(const struct buffer *buffer, size_t message, size_t index)
{
	size_t position = buffer->size * index / buffer->sges, end = buffer->size * (index + 1) / buffer->sges;
	return (struct piece){ buffer_message(buffer, message) + position + index * GAP, end - position, position };
}

struct buffer buffer_create(struct ibv_pd *pd, size_t size, size_t count, size_t sges, size_t offset, int access)
{
	struct buffer buffer = { .size = size, .count = count, .sges = sges };
	must(posix_memalign((void **)&buffer.allocation, MARGIN, allocation_size(&buffer, offset)));
	memset(buffer.allocation, GUARD_BYTE, allocation_size(&buffer, offset));
	buffer.start = buffer.allocation + MARGIN + offset;
	buffer.mr = must_get(ibv_reg_mr(pd, buffer.start, count * stride(&buffer), access));
	return buffer;
}

void buffer_destroy(struct buffer *buffer)
{
	must(ibv_dereg_mr(buffer->mr));
	free(buffer->allocation);
}

uint8_t *buffer_message(const struct buffer *buffer, size_t message)
{
	return buffer->start + message * stride(buffer);
}

int buffer_sges(const struct buffer *buffer, size_t message, struct ibv_sge *list)
{
	int used = 0;
	for (size_t i = 0; i < buffer->sges; i++) {
		struct piece piece = piece_of(buffer, message, i);
		if (piece.length)
			list[used++] = (struct ibv_sge){ (uintptr_t)piece.start, piece.length, buffer->mr->lkey };
	}
	return used;
}

/* Visits the data in runs, each with the stretch of the pattern that belongs there. */
static void for_each_run(const struct buffer *buffer, unsigned salt,
			 void (*visit)(struct piece run, size_t message, const uint8_t *expected))
{
	for (size_t message = 0; message < buffer->count; message++) {
		for (size_t i = 0; i < buffer->sges; i++) {
			struct piece piece = piece_of(buffer, message, i);
			for (size_t done = 0; done < piece.length;) {
				size_t from = pattern_index(buffer, salt, message, piece.position + done);
				size_t length = piece.length - done < PERIOD - from ? piece.length - done : PERIOD - from;
				visit((struct piece){ piece.start + done, length, piece.position + done }, message,
				      pattern() + from);
				done += length;
			}
		}
	}
}

static void fill_run(struct piece run, __attribute__((unused)) size_t message, const uint8_t *expected)
{
	memcpy(run.start, expected, run.length);
}

static void check_run(struct piece run, size_t message, const uint8_t *expected)
{
	if (!memcmp(run.start, expected, run.length))
		return;
	for (size_t i = 0; i < run.length; i++)
		require(run.start[i] == expected[i], "byte %zu of message %zu is 0x%02x, not 0x%02x", run.position + i,
			message, run.start[i], expected[i]);
	fail("message %zu was still being written", message);
}

void buffer_fill(const struct buffer *buffer, unsigned salt)
{
	for_each_run(buffer, salt, fill_run);
}

void buffer_check_data(const struct buffer *buffer, unsigned salt)
{
	for_each_run(buffer, salt, check_run);
	buffer_check_guards(buffer);
}

static void check_guard(const struct buffer *buffer, const uint8_t *from, const uint8_t *to)
{
	for (const uint8_t *byte = from; byte < to; byte++)
		require(*byte == GUARD_BYTE, "a stray write at offset %td of the region", byte - buffer->start);
}

void buffer_check_guards(const struct buffer *buffer)
{
	const uint8_t *from = buffer->allocation;
	for (size_t message = 0; message < buffer->count; message++) {
		for (size_t i = 0; i < buffer->sges; i++) {
			struct piece piece = piece_of(buffer, message, i);
			check_guard(buffer, from, piece.start);
			from = piece.start + piece.length;
		}
	}
	check_guard(buffer, from, allocation_end(buffer));
}

void buffer_check_untouched(const struct buffer *buffer)
{
	check_guard(buffer, buffer->allocation, allocation_end(buffer));
}

bool buffer_has_last_byte(const struct buffer *buffer)
{
	struct piece last = piece_of(buffer, buffer->count - 1, buffer->sges - 1);
	return !last.length || __atomic_load_n(last.start + last.length - 1, __ATOMIC_ACQUIRE) != GUARD_BYTE;
}
