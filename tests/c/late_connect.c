/* A preload that holds each rdma_connect back, for a client whose server names its port before it listens there. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <rdma/rdma_cma.h>
#include <unistd.h>

int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *param)
{
	__typeof__(rdma_connect) *connect = dlsym(RTLD_NEXT, "rdma_connect");
	sleep(1);
	return connect(id, param);
}
