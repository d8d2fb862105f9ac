#include "workload.h"

#include <stdio.h>

/* Enough for a median, even if each takes longer than the whole run should. */
#define FEWEST_SAMPLES 5
#define MOST_SAMPLES (1 << 20)

static int ascending(const void *left, const void *right)
{
	float a = *(const float *)left, b = *(const float *)right;
	return (a > b) - (a < b);
}

void time_steps(const struct options *options, double share, void (*step)(void *), void *argument)
{
	float *samples = must_get(malloc(MOST_SAMPLES * sizeof(*samples)));
	size_t taken = 0, most = options->count < MOST_SAMPLES ? options->count : MOST_SAMPLES;
	double before = seconds(), end = before + options->seconds;
	while (taken < most && (before < end || taken < FEWEST_SAMPLES)) {
		step(argument);
		double after = seconds();
		samples[taken++] = (after - before) * share * 1e6;
		before = after;
	}
	qsort(samples, taken, sizeof(*samples), ascending);
	printf("samples=%zu p50=%g p99=%g\n", taken, samples[taken / 2], samples[taken * 99 / 100]);
	free(samples);
}
