/* What a case says, and the values that both ends derive from it. */
#include "driver.h"

#include <string.h>

#define LENGTH(array) (sizeof(array) / sizeof(*(array)))

static const char *const qp_types[] = { [IBV_QPT_RC] = "rc", [IBV_QPT_UC] = "uc", [IBV_QPT_UD] = "ud" };
static const char *const ops[] = {
	[SEND] = "send", [SEND_IMM] = "send-imm", [SEND_INV] = "send-inv",
	[WRITE] = "write", [WRITE_IMM] = "write-imm", [READ] = "read",
	[COMPARE_SWAP] = "compare-swap", [FETCH_ADD] = "fetch-add",
	[ATOMIC_WRITE] = "atomic-write", [FLUSH] = "flush",
};
static const char *const faults[] = {
	[NO_RECEIVE] = "no-receive", [LATE_RECEIVE] = "late-receive", [SHORT_RECEIVE] = "short-receive",
	[BAD_RKEY] = "bad-rkey", [OUT_OF_BOUNDS] = "out-of-bounds", [WRONG_QKEY] = "wrong-qkey",
};

static int find(const char *const *names, size_t count, const char *name)
{
	for (size_t i = 0; i < count; i++)
		if (names[i] && !strcmp(names[i], name))
			return i;
	fail("unknown value %s", name);
}

static void set_number(struct test_case *test, const char *key, const char *value)
{
	const struct {
		const char *key;
		unsigned *field;
	} numbers[] = {
		{ "mtu", &test->mtu }, { "size", &test->size }, { "count", &test->count },
		{ "offset", &test->offset }, { "sges", &test->sges }, { "inline", &test->inline_data },
		{ "window", &test->window }, { "psn", &test->psn }, { "timeout", &test->timeout },
		{ "tclass", &test->traffic_class }, { "hops", &test->hop_limit }, { "lenient", &test->lenient },
	};
	for (size_t i = 0; i < LENGTH(numbers); i++) {
		if (strcmp(numbers[i].key, key))
			continue;
		char *end;
		*numbers[i].field = strtoul(value, &end, 0);
		require(*value && !*end, "%s is not a number", value);
		return;
	}
	fail("unknown key %s", key);
}

struct test_case parse_case(const char *text)
{
	struct test_case test = {
		.qp_type = IBV_QPT_RC, .mtu = 1024, .size = 8, .count = 1, .sges = 1, .psn = 0x123456, .timeout = 18,
	};
	for (const char *c = text; *c; c++)
		test.salt = test.salt * 31 + *c;

	char *copy = must_get(strdup(text)), *rest = copy;
	for (char *value; (value = strsep(&rest, ","));) {
		const char *key = strsep(&value, "=");
		require(value, "%s has no value", key);
		if (!strcmp(key, "qp"))
			test.qp_type = find(qp_types, LENGTH(qp_types), value);
		else if (!strcmp(key, "op"))
			test.op = find(ops, LENGTH(ops), value);
		else if (!strcmp(key, "fault"))
			test.fault = find(faults, LENGTH(faults), value);
		else
			set_number(&test, key, value);
	}
	free(copy);

	require(test.count && test.sges && test.sges < MAX_SGES, "count or sges is out of range");
	if (test.op == SEND_INV) {
		require(test.count == 1, "a window can be invalidated only once");
		test.window = IBV_MW_TYPE_2;
	}
	return test;
}

bool is_send(enum op op)
{
	return op == SEND || op == SEND_IMM || op == SEND_INV;
}

bool is_atomic(enum op op)
{
	return op == COMPARE_SWAP || op == FETCH_ADD;
}

bool takes_receive(enum op op)
{
	return is_send(op) || op == WRITE_IMM;
}

uint32_t immediate_of(const struct test_case *test, unsigned message)
{
	return test->salt + message;
}

/* Every step leaves a value of its own, so one that is lost, repeated or out of order shows. */
struct atomic_step atomic_step(const struct test_case *test, unsigned message)
{
	const uint64_t stride = 0x0102030405060708, first = 0xf0e0d0c000000000 | test->salt;
	if (test->op == FETCH_ADD)
		return (struct atomic_step){ .before = first + message * stride, .compare_or_add = stride };
	/* Odd compare-swaps are made to miss. */
	uint64_t before = first + (message + 1) / 2 * stride;
	return (struct atomic_step){ .before = before, .compare_or_add = before ^ (message % 2), .swap = before + stride };
}
