/* What the device costs apart from its traffic. */
#include "workload.h"

#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MOST_PROCESSES 256
#define ROUND_TRIPS_BEFORE_IDLING 1000
#define SETTLING_MICROSECONDS 100000
#define SETTLING_TRIES 30

static struct ibv_cq *create_small_cq(void)
{
	return must_get(ibv_create_cq(shared_pd()->context, 1, NULL, NULL, 0));
}

/* Each is its own peer, and has carried a message. */
static void create_looped_qps(unsigned long count)
{
	struct ibv_cq *cq = create_small_cq();
	while (count--) {
		struct ibv_qp *qp = create_small_qp(cq);
		struct card own = card_of(qp, NULL);
		bring_up(qp, &own, 0);
		greet(qp);
	}
}

/* The QPs lead to the other program, and each has carried a message. */
void create_idle_objects(const struct options *options)
{
	static char memory[64];
	struct ibv_cq *cq = create_small_cq();
	struct ibv_qp **qps = must_get(calloc(options->idle_qps + 1, sizeof(*qps)));
	for (unsigned index = 0; index < options->idle_qps; index++) {
		struct card remote = exchange(card_of(qps[index] = create_small_qp(cq), NULL));
		bring_up(qps[index], &remote, 0);
	}
	rendezvous();
	for (struct ibv_qp **qp = qps; *qp && options->address; qp++)
		greet(*qp);
	rendezvous();
	free(qps);
	for (unsigned made = 0; made < options->idle_mrs; made++)
		must_get(ibv_reg_mr(shared_pd(), memory, sizeof(memory), IBV_ACCESS_LOCAL_WRITE));
}

/* Adds up the numbers after `label` in a file under /proc. */
static long sum_of(const char *path, const char *label)
{
	FILE *file = must_get(fopen(path, "r"));
	char line[256], *found;
	long sum = 0;
	while (fgets(line, sizeof(line), file))
		if ((found = strstr(line, label)))
			sum += atol(found + strlen(label));
	fclose(file);
	return sum;
}

struct usage {
	long processes, wakes, resident_kib;
	double cpu_seconds;
};

static void add_usage(struct usage *usage, pid_t pid)
{
	char path[64], caller[64];
	glob_t threads;
	snprintf(caller, sizeof(caller), "/proc/%d/task/%d/status", getpid(), getpid());
	snprintf(path, sizeof(path), "/proc/%d/task/*/status", pid);
	must(glob(path, 0, NULL, &threads));
	for (char **thread = threads.gl_pathv; *thread; thread++)
		if (strcmp(*thread, caller))
			usage->wakes += sum_of(*thread, "voluntary_ctxt_switches:");
	globfree(&threads);

	snprintf(path, sizeof(path), "/proc/%d/smaps_rollup", pid);
	usage->resident_kib += sum_of(path, "Rss:");

	clockid_t clock;
	struct timespec used, own = {};
	must(clock_getcpuclockid(pid, &clock));
	must(clock_gettime(clock, &used));
	if (pid == getpid())
		must(clock_gettime(CLOCK_THREAD_CPUTIME_ID, &own));
	usage->cpu_seconds += used.tv_sec - own.tv_sec + (used.tv_nsec - own.tv_nsec) / 1e9;
	usage->processes++;
}

static bool links_to(pid_t pid, const char *link, const char *expected)
{
	char path[64], target[PATH_MAX] = "";
	snprintf(path, sizeof(path), "/proc/%d/%s", pid, link);
	return readlink(path, target, sizeof(target) - 1) > 0 && !strcmp(target, expected);
}

/* Of this process, less the calling thread's work, and of its host service. */
static struct usage device_usage(void)
{
	struct usage usage = {};
	char network[64] = "";
	glob_t processes;
	require(readlink("/proc/self/ns/net", network, sizeof(network) - 1) > 0, "/proc is not mounted");
	add_usage(&usage, getpid());
	must(glob("/proc/[0-9]*", 0, NULL, &processes));
	for (char **process = processes.gl_pathv; *process; process++) {
		pid_t pid = atoi(*process + strlen("/proc/"));
		if (links_to(pid, "exe", must_get(getenv("SOFTVERBS_EXE"))) && links_to(pid, "ns/net", network))
			add_usage(&usage, pid);
	}
	globfree(&processes);
	require(usage.processes == 2, "found %ld host services", usage.processes - 1);
	return usage;
}

void run_idle(const struct options *options)
{
	struct options traffic = *options;
	traffic.count = ROUND_TRIPS_BEFORE_IDLING;
	run_latency(&traffic);
	if (options->address) {
		struct usage before = device_usage(), earlier;
		int tries = SETTLING_TRIES;
		do {
			usleep(SETTLING_MICROSECONDS);
			earlier = before;
			before = device_usage();
		} while (before.wakes != earlier.wakes && --tries);

		usleep(options->seconds * 1e6);
		struct usage after = device_usage();
		/* The two clocks of this process are not read at the same instant. */
		double busy = after.cpu_seconds > before.cpu_seconds ? after.cpu_seconds - before.cpu_seconds : 0;
		printf("wakes=%ld cpu-percent=%.3f resident-mib=%g\n", after.wakes - before.wakes,
		       100 * busy / options->seconds, after.resident_kib / 1024.0);
	}
	rendezvous();
}

void run_qp_memory(const struct options *options)
{
	/* Rings are shared memory and so not counted: they belong to no QP. */
	create_looped_qps(1);
	long before = sum_of("/proc/self/smaps_rollup", "Anonymous:");
	create_looped_qps(options->count);
	printf("kib=%g\n", (double)(sum_of("/proc/self/smaps_rollup", "Anonymous:") - before) / options->count);
}

struct mesh {
	pthread_barrier_t barrier;
	struct card cards[MOST_PROCESSES][MOST_PROCESSES];
	_Atomic size_t mapped_bytes;
};

/* The whole size, touched or not. */
static size_t mapped_memfd_bytes(void)
{
	FILE *maps = must_get(fopen("/proc/self/maps", "r"));
	char line[PATH_MAX];
	size_t from, to, sum = 0;
	while (fgets(line, sizeof(line), maps))
		if (strstr(line, "/memfd:") && sscanf(line, "%zx-%zx", &from, &to) == 2)
			sum += to - from;
	fclose(maps);
	return sum;
}

static void join_mesh(struct mesh *mesh, unsigned self, unsigned count)
{
	struct ibv_qp *qps[MOST_PROCESSES];
	struct ibv_cq *cq = create_small_cq();
	for (unsigned other = 0; other < count; other++)
		mesh->cards[self][other] = card_of(qps[other] = create_small_qp(cq), NULL);
	pthread_barrier_wait(&mesh->barrier);
	for (unsigned other = 0; other < count; other++)
		bring_up(qps[other], &mesh->cards[other][self], 0);
	pthread_barrier_wait(&mesh->barrier);
	for (unsigned step = 1; step < count; step++)
		greet(qps[(self + step) % count]);
	pthread_barrier_wait(&mesh->barrier);
	mesh->mapped_bytes += mapped_memfd_bytes();
	pthread_barrier_wait(&mesh->barrier);
}

void run_mesh(const struct options *options)
{
	require(options->count <= MOST_PROCESSES, "count must be at most %d", MOST_PROCESSES);
	struct mesh *mesh = mmap(NULL, sizeof(*mesh), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	must(mesh == MAP_FAILED ? -1 : 0);
	pthread_barrierattr_t shared;
	must(pthread_barrierattr_init(&shared));
	must(pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED));
	must(pthread_barrier_init(&mesh->barrier, &shared, options->count));
	for (unsigned self = 0; self < options->count; self++) {
		pid_t child = fork();
		must(child < 0 ? -1 : 0);
		if (!child)
			return join_mesh(mesh, self, options->count);
	}
	for (int status; wait(&status) > 0;)
		require(!status, "a process failed");
	/* Both ends map each ring. */
	printf("mib=%g\n", mesh->mapped_bytes / 2.0 / (1 << 20));
}

static void register_once(void *argument)
{
	const struct iovec *range = argument;
	int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
	must(ibv_dereg_mr(must_get(ibv_reg_mr(shared_pd(), range->iov_base, range->iov_len, access))));
}

void run_registration(const struct options *options)
{
	struct iovec range = { map_resident(options->shape.size), options->shape.size };
	register_once(&range);
	time_steps(options, 1, register_once, &range);
}
