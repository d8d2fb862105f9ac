/*
 * Cases at a size that the environment sets, on the fixture of ../verbs. Some take a team of processes, which are
 * numbered by RANK and find each other through the file BOARD. tests/tests/scale.rs starts them.
 */
#pragma once

#include "../verbs/verbs.h"

/* measure.c */

/* The number in an environment variable. */
size_t parameter(const char *name);
/* Starts the clock, and takes the present memory as the base for all later phases. */
void begin_phases(void);
/* Prints the CPU time since the last phase, and the memory gained since the first began. */
void end_phase(const char *name);

/* Fills memory with bytes that depend on the seed and their place. */
void stamp(uint8_t *bytes, size_t length, uint64_t seed);
bool is_stamped(const uint8_t *bytes, size_t length, uint64_t seed);
uint64_t scramble(uint64_t number);

/* team.c */

#define MOST_RANKS 64

extern int rank, ranks;

/* What a peer needs to know of a side. */
struct card {
	union ibv_gid gid;
	uint64_t address;
	uint32_t qpn, rkey;
};

void join_team(void);
/* Returns once every rank has called it. */
void barrier(void);
void offer(int other, struct card card);
/* Waits for the card that matches our latest offer. */
struct card collect(int other);
struct card trade(int other, struct card card);
#define meet(other) trade(other, (struct card){ 0 })

struct card card_of(struct side *side);
/* Brings a side to RTS. Its `peer`, which is to be freed with it, then has the remote region and nothing else. */
void connect_side(struct side *side, struct card remote);
/* Gives a side `length` bytes of zeros in place of its memory. */
void enlarge(struct side *side, size_t length);
