/*
 * A registration cache in miniature: every malloc, free, mmap and munmap, from any thread, first deregisters a
 * region. This hangs if the device enters one of them while it holds a lock that ibv_dereg_mr needs.
 */
#define _GNU_SOURCE
#include <assert.h>
#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define CACHED 4000

void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *block, size_t size);
void __libc_free(void *block);

static struct ibv_mr *cache[CACHED];
static atomic_int cached;

static void evict(void)
{
	static __thread bool evicting;
	int left;

	if (evicting || cached <= 0 || (left = --cached) < 0)
		return;
	evicting = true;
	assert(!ibv_dereg_mr(cache[left]));
	evicting = false;
}

void *malloc(size_t size)
{
	evict();
	return __libc_malloc(size);
}

void *calloc(size_t count, size_t size)
{
	evict();
	return __libc_calloc(count, size);
}

void *realloc(void *block, size_t size)
{
	evict();
	return __libc_realloc(block, size);
}

void free(void *block)
{
	evict();
	__libc_free(block);
}

void *mmap(void *address, size_t length, int protection, int flags, int fd, off_t offset)
{
	evict();
	return (void *)syscall(SYS_mmap, address, length, protection, flags, fd, offset);
}

int munmap(void *address, size_t length)
{
	evict();
	return syscall(SYS_munmap, address, length);
}

static void send_to_self(struct ibv_pd *pd)
{
	struct ibv_comp_channel *channel = ibv_create_comp_channel(pd->context);
	struct ibv_cq *cq = ibv_create_cq(pd->context, 100000, NULL, channel, 0);
	struct ibv_qp_init_attr wanted = {
		.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_UD, .cap = { 4096, 4096, 1, 1, 0 }, .sq_sig_all = 1,
	};
	struct ibv_qp *qp = ibv_create_qp(pd, &wanted);
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = 1 };
	struct ibv_ah_attr path = { .is_global = 1, .port_num = 1, .grh.hop_limit = 1 };
	struct ibv_send_wr send = { .opcode = IBV_WR_SEND }, *refused;
	struct ibv_wc wc;

	assert(qp && !ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
	attr.qp_state = IBV_QPS_RTR;
	assert(!ibv_modify_qp(qp, &attr, IBV_QP_STATE));
	attr.qp_state = IBV_QPS_RTS;
	assert(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
	assert(!ibv_query_gid(pd->context, 1, 0, &path.grh.dgid));
	send.wr.ud.ah = ibv_create_ah(pd, &path);
	send.wr.ud.remote_qpn = qp->qp_num;
	assert(send.wr.ud.ah && !ibv_post_send(qp, &send, &refused));
	while (!ibv_poll_cq(cq, 1, &wc))
		;
	assert(wc.status == IBV_WC_SUCCESS);
	assert(!ibv_destroy_ah(send.wr.ud.ah) && !ibv_destroy_qp(qp) && !ibv_destroy_cq(cq));
	assert(!ibv_destroy_comp_channel(channel));
}

int main(void)
{
	static char memory[64];
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_pd *pd = ibv_alloc_pd(ibv_open_device(devices[0]));

	for (int i = 0; i < CACHED; i++)
		assert((cache[i] = ibv_reg_mr(pd, memory, sizeof(memory), 0)));
	cached = CACHED;
	for (int round = 0; round < 10; round++)
		send_to_self(pd);
	/* The hooks ran, and had something to do to the end. */
	assert(cached > 0 && cached < CACHED);
	puts("no deadlock");
	return 0;
}
