/*
 * fork exit | exec | reopen | query | destroy | linger
 *
 * Forks with a message in flight. The child does what the argument says, and the parent's QP must go on working.
 */
#include "loopback.h"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

struct loop {
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	struct {
		char sent[3000], received[3000];
	} *data;
};

static struct loop open_loop(void)
{
	struct loop loop = { .pd = open_pd() };
	/* Pages of its own: after ibv_fork_init, libibverbs keeps registered pages from the child. */
	loop.data = mmap(NULL, sizeof(*loop.data), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(loop.mr = ibv_reg_mr(loop.pd, loop.data, sizeof(*loop.data), IBV_ACCESS_LOCAL_WRITE));
	CHECK(loop.cq = ibv_create_cq(loop.pd->context, 2, NULL, NULL, 0));
	struct ibv_qp_init_attr attr = {
		.qp_type = IBV_QPT_RC, .send_cq = loop.cq, .recv_cq = loop.cq, .cap = { 1, 1, 1, 1, 0 }, .sq_sig_all = 1,
	};
	CHECK(loop.qp = ibv_create_qp(loop.pd, &attr));
	connect_to_itself(loop.qp);
	return loop;
}

static void close_loop(const struct loop *loop)
{
	struct ibv_context *context = loop->pd->context;
	CHECK(!ibv_destroy_qp(loop->qp) && !ibv_destroy_cq(loop->cq) && !ibv_dereg_mr(loop->mr));
	CHECK(!ibv_dealloc_pd(loop->pd) && !ibv_close_device(context));
}

/* The message stays in flight until `receive` makes room for it. */
static void send_message(const struct loop *loop, char filling)
{
	memset(loop->data->sent, filling, sizeof(loop->data->sent));
	struct ibv_sge sge = { (uintptr_t)loop->data->sent, sizeof(loop->data->sent), loop->mr->lkey };
	struct ibv_send_wr *bad, wr = { .opcode = IBV_WR_SEND, .sg_list = &sge, .num_sge = 1 };
	CHECK(!ibv_post_send(loop->qp, &wr, &bad));
}

static void receive(const struct loop *loop)
{
	struct ibv_sge sge = { (uintptr_t)loop->data->received, sizeof(loop->data->received), loop->mr->lkey };
	struct ibv_recv_wr *bad, wr = { .sg_list = &sge, .num_sge = 1 };
	CHECK(!ibv_post_recv(loop->qp, &wr, &bad));
	for (int pending = 2; pending; usleep(100)) {
		struct ibv_wc wc;
		int found = ibv_poll_cq(loop->cq, 1, &wc);
		CHECK(found == 0 || (found == 1 && wc.status == IBV_WC_SUCCESS));
		pending -= found;
	}
	CHECK(!memcmp(loop->data->sent, loop->data->received, sizeof(loop->data->sent)));
}

static void be_child(const char *mode, const struct loop *inherited, int parent_done)
{
	if (!strcmp(mode, "exec")) {
		CHECK(execlp("ibv_devinfo", "ibv_devinfo", NULL) == 0);
	} else if (!strcmp(mode, "reopen")) {
		struct loop own = open_loop();
		CHECK(own.qp->qp_num != inherited->qp->qp_num);
		send_message(&own, 'c');
		receive(&own);
		close_loop(&own);
	} else if (!strcmp(mode, "query")) {
		struct ibv_port_attr port;
		CHECK(!ibv_query_port(inherited->pd->context, 1, &port) && port.state == IBV_PORT_ACTIVE);
		struct ibv_pd *pd = ibv_alloc_pd(inherited->pd->context);
		CHECK(pd && !ibv_dealloc_pd(pd));
	} else if (!strcmp(mode, "destroy")) {
		close_loop(inherited);
	} else if (!strcmp(mode, "linger")) {
		char nothing;
		CHECK(read(parent_done, &nothing, 1) == 0);
	} else {
		CHECK(!strcmp(mode, "exit"));
	}
	exit(0);
}

static void reap(pid_t child)
{
	int status;
	CHECK(waitpid(child, &status, 0) == child && status == 0);
}

int main(int argc, char **argv)
{
	CHECK(argc == 2 && !ibv_fork_init());
	struct loop loop = open_loop();
	/* Often enough to meet the device's own thread in the middle of its work. */
	for (char round = 1; round <= 20; round++) {
		int done[2];
		CHECK(!pipe(done));
		send_message(&loop, round);
		pid_t child = fork();
		CHECK(child >= 0);
		if (!child) {
			close(done[1]);
			be_child(argv[1], &loop, done[0]);
		}
		int lingers = !strcmp(argv[1], "linger");
		if (!lingers)
			reap(child);
		receive(&loop);
		close(done[0]);
		close(done[1]);
		if (lingers)
			reap(child);
	}
	close_loop(&loop);
	puts("the parent went on");
	return 0;
}
