/* Loads libibverbs as NCCL does, with dlopen and dlvsym, and makes NCCL's probes. It unloads it and starts again. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

static void *library;

#define CALL(name, version, ...) ((typeof(&name))symbol(#name, "IBVERBS_" version))(__VA_ARGS__)

static void *symbol(const char *name, const char *version)
{
	void *address = dlvsym(library, name, version);

	assert(address);
	return address;
}

static void print_gid_type(struct ibv_device *device)
{
	char path[PATH_MAX], type[32];
	FILE *file;

	snprintf(path, sizeof(path), "%s/ports/1/gid_attrs/types/0", device->ibdev_path);
	file = fopen(path, "r");
	assert(file && fgets(type, sizeof(type), file));
	fclose(file);
	printf("%s: %s", device->name, type);
}

static void probe(struct ibv_context *context)
{
	struct ibv_pd *pd = CALL(ibv_alloc_pd, "1.1", context);
	struct ibv_cq *cq = CALL(ibv_create_cq, "1.1", context, 4, NULL, NULL, 0);
	struct ibv_qp_init_attr wanted = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC };
	struct ibv_qp *qp = CALL(ibv_create_qp, "1.1", pd, &wanted);
	struct ibv_ece ece;

	assert(qp);
	/* NCCL takes any other errno for support. */
	assert(!CALL(ibv_reg_dmabuf_mr, "1.12", pd, 0, 0, 0, -1, 0) && errno == EOPNOTSUPP);
	assert(CALL(ibv_query_ece, "1.10", qp, &ece) == EOPNOTSUPP);
	assert(!CALL(ibv_destroy_qp, "1.1", qp) && !CALL(ibv_destroy_cq, "1.1", cq));
	assert(!CALL(ibv_dealloc_pd, "1.1", pd));
}

int main(int argc, char **argv)
{
	int flags = RTLD_NOW | RTLD_LOCAL | (argc > 1 && argv[1][0] == 'd' ? RTLD_DEEPBIND : 0);

	assert(!dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD));
	for (int round = 0; round < 2; round++) {
		struct ibv_device **devices;
		struct ibv_context *context;
		int count;

		library = dlopen("libibverbs.so.1", flags);
		assert(library);
		devices = CALL(ibv_get_device_list, "1.1", &count);
		assert(devices && count == 1);
		assert(!dlerror());
		context = CALL(ibv_open_device, "1.1", devices[0]);
		assert(context);
		print_gid_type(devices[0]);
		probe(context);
		assert(!CALL(ibv_close_device, "1.1", context));
		CALL(ibv_free_device_list, "1.1", devices);
		assert(!dlclose(library));
	}
	return 0;
}
