/* Sizes, costs, and contents that can be checked. */
#include "scale.h"

#include <sys/param.h>
#include <sys/prctl.h>
#include <time.h>

static uint64_t phase_start;
static long base_kib;

/* A huge page would make the memory in use jump. The host service inherits this, so it comes before main(). */
__attribute__((constructor)) static void avoid_huge_pages(void)
{
	OK(prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0));
}

size_t parameter(const char *name)
{
	const char *value = getenv(name);
	if (!value)
		fail("%s is not set", name);
	return strtoull(value, NULL, 0);
}

/* Rings are shared memory of a fixed size, and not part of this. */
static long private_kib(void)
{
	FILE *file = MADE(fopen("/proc/self/smaps_rollup", "r"));
	char line[256];
	long kib;
	while (sscanf(MADE(fgets(line, sizeof(line), file)), "Anonymous: %ld", &kib) != 1)
		;
	fclose(file);
	return kib;
}

void begin_phases(void)
{
	base_kib = private_kib();
	phase_start = nanoseconds(CLOCK_PROCESS_CPUTIME_ID);
}

void end_phase(const char *name)
{
	double milliseconds = (nanoseconds(CLOCK_PROCESS_CPUTIME_ID) - phase_start) / 1e6;
	printf("phase %s cpu-ms=%.2f kib=%ld\n", name, milliseconds, private_kib() - base_kib);
	phase_start = nanoseconds(CLOCK_PROCESS_CPUTIME_ID);
}

uint64_t scramble(uint64_t number)
{
	number = (number + 1) * 0x9e3779b97f4a7c15;
	number = (number ^ number >> 32) * 0x9e3779b97f4a7c15;
	return number ^ number >> 32;
}

void stamp(uint8_t *bytes, size_t length, uint64_t seed)
{
	uint64_t value = scramble(seed);
	size_t at = 0;
	for (; at + 8 <= length; at += 8, value++)
		memcpy(bytes + at, &value, 8);
	memcpy(bytes + at, &value, length - at);
}

bool is_stamped(const uint8_t *bytes, size_t length, uint64_t seed)
{
	uint64_t value = scramble(seed);
	size_t at = 0;
	while (at + 8 <= length && !memcmp(bytes + at, &value, 8))
		at += 8, value++;
	return !memcmp(bytes + at, &value, MIN(length - at, 8));
}
