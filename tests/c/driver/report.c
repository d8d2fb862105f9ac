/* Verdicts: one line each on standard output. */
#include "driver.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

static char current[256] = "set-up";

void report_begin(const char *text)
{
	snprintf(current, sizeof(current), "%s", text);
}

void report(const char *verdict, const char *format, ...)
{
	va_list arguments;
	va_start(arguments, format);
	printf("%s %s: ", verdict, current);
	vprintf(format, arguments);
	putchar('\n');
	va_end(arguments);
}

void must_succeed(int error, const char *call)
{
	require(!error, "%s: %s", call, strerror(error > 0 ? error : errno));
}

void *must_exist(void *object, const char *call)
{
	require(object, "%s: %s", call, strerror(errno));
	return object;
}

double seconds(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}
