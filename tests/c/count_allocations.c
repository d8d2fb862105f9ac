/*
 * A preload that prints, as the process exits, how often it allocated.
 *
 * The plugin has a heap of its own, which shows from outside only as a pthread mutex in the plugin's data, taken once
 * for each allocation or release. The test that uses this checks that the count still sees that heap.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

static _Atomic unsigned long plugin_heap, libc_heap;

int pthread_mutex_lock(pthread_mutex_t *mutex)
{
	static int (*_Atomic next)(pthread_mutex_t *);
	Dl_info owner;
	if (!next)
		next = dlsym(RTLD_NEXT, "pthread_mutex_lock");
	if (dladdr(mutex, &owner) && strstr(owner.dli_fname, "/libsoftverbs"))
		plugin_heap++;
	return next(mutex);
}

void *__libc_malloc(size_t size), *__libc_calloc(size_t count, size_t size), *__libc_realloc(void *block, size_t size);

void *malloc(size_t size)
{
	libc_heap++;
	return __libc_malloc(size);
}

void *calloc(size_t count, size_t size)
{
	libc_heap++;
	return __libc_calloc(count, size);
}

void *realloc(void *block, size_t size)
{
	libc_heap++;
	return __libc_realloc(block, size);
}

__attribute__((destructor)) static void print_counts(void)
{
	printf("plugin-heap=%lu libc-heap=%lu\n", plugin_heap, libc_heap);
}
