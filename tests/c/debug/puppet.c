/*
 * A verbs program that does what its standard input says, so that a test can make any mistake with it.
 *
 * Each line is a command and NAME=VALUE arguments, and gets one line in reply: what the command found, "ok", or the
 * name of an errno. Commands act on the latest object of each kind. Nothing is destroyed unless a command asks.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../loopback.h"

#define BUFFER_SIZE 65536
#define QKEY 0x1111
#define ALL_RIGHTS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ)

static char line[256];
static char *buffer;
static struct ibv_pd *pd;
static struct ibv_comp_channel *channel;
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static struct ibv_mr *mr;
static struct ibv_ah *ah;
static uint64_t last_wr_id;

static const char *argument(const char *name)
{
	char pattern[32];
	int len = snprintf(pattern, sizeof(pattern), " %s=", name);
	const char *found = strstr(line, pattern);
	return found ? found + len : NULL;
}

static long number(const char *name, long fallback)
{
	return argument(name) ? strtol(argument(name), NULL, 0) : fallback;
}

static int is(const char *name, const char *value)
{
	return argument(name) && !strncmp(argument(name), value, strlen(value));
}

static int failure_of(const void *object)
{
	return object ? 0 : errno;
}

static struct ibv_ah_attr address_vector(void)
{
	struct ibv_ah_attr vector = { .is_global = number("is_global", 1), .port_num = 1, .grh.hop_limit = 64 };
	char text[64] = "";
	sscanf(argument("gid"), "%50s", text);
	if (inet_pton(AF_INET, text, vector.grh.dgid.raw + 12) == 1)
		vector.grh.dgid.raw[10] = vector.grh.dgid.raw[11] = 0xff;
	else
		CHECK(inet_pton(AF_INET6, text, vector.grh.dgid.raw) == 1);
	vector.grh.sgid_index = number("sgid_index", 0);
	return vector;
}

static int create_cq(void)
{
	return failure_of(cq = ibv_create_cq(pd->context, number("cqe", 256), NULL, channel, 0));
}

static int create_srq(void)
{
	struct ibv_srq_init_attr init = { .attr = { .max_wr = number("max_wr", 1), .max_sge = number("max_sge", 1) } };
	return failure_of(ibv_create_srq(pd, &init));
}

static int create_qp(void)
{
	struct ibv_qp_init_attr init = {
		.qp_type = is("type", "ud") ? IBV_QPT_UD : is("type", "uc") ? IBV_QPT_UC : IBV_QPT_RC,
		.send_cq = cq,
		.recv_cq = cq,
		.cap = { number("max_send_wr", 128), 128, number("max_send_sge", 1), 1, number("max_inline_data", 64) },
	};
	if (!(qp = ibv_create_qp(pd, &init)))
		return errno;
	printf("qpn=%#08x depth=%u ", qp->qp_num, init.cap.max_send_wr);
	return 0;
}

/* `toggle` names mask bits to leave out or add. */
static int modify(struct ibv_qp_attr attr, int mask, int if_connected, int if_reliable)
{
	mask |= (qp->qp_type != IBV_QPT_UD ? if_connected : 0) | (qp->qp_type == IBV_QPT_RC ? if_reliable : 0);
	return ibv_modify_qp(qp, &attr, (mask | IBV_QP_STATE) ^ number("toggle", 0));
}

static int to_init(void)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT,
		.port_num = number("port_num", 1),
		.qkey = QKEY,
		.qp_access_flags = number("access", ALL_RIGHTS),
	};
	int qkey = qp->qp_type == IBV_QPT_UD ? IBV_QP_QKEY : 0;
	return modify(attr, IBV_QP_PKEY_INDEX | IBV_QP_PORT | qkey, IBV_QP_ACCESS_FLAGS, 0);
}

static int to_rtr(void)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_RTR,
		.path_mtu = __builtin_ctz(number("mtu", 1024) / 128),
		.dest_qp_num = number("qpn", 0),
		.rq_psn = number("rq_psn", 0),
		.max_dest_rd_atomic = 16,
		.min_rnr_timer = 14,
		.ah_attr = address_vector(),
	};
	return modify(attr, 0, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN,
		      IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
}

static int to_rts(void)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_RTS,
		.sq_psn = number("sq_psn", 0),
		.timeout = number("timeout", 18),
		.retry_cnt = number("retry_cnt", 7),
		.rnr_retry = number("rnr_retry", 7),
		.max_rd_atomic = 16,
	};
	return modify(attr, IBV_QP_SQ_PSN, 0,
		      IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
}

static int to_error(void)
{
	return modify((struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, 0, 0, 0);
}

static int create_ah(void)
{
	struct ibv_ah_attr vector = address_vector();
	return failure_of(ah = ibv_create_ah(pd, &vector));
}

static int register_buffer(void)
{
	if (!(mr = ibv_reg_mr(pd, buffer, number("len", BUFFER_SIZE), number("access", ALL_RIGHTS))))
		return errno;
	printf("address=%p rkey=%#010x ", buffer, mr->rkey);
	return 0;
}

static struct ibv_sge piece(long len)
{
	return (struct ibv_sge){ (uintptr_t)buffer + number("offset", 0), number("len", len), mr->lkey };
}

static int post_receive(void)
{
	struct ibv_sge sge = piece(BUFFER_SIZE);
	struct ibv_recv_wr wr = { .wr_id = ++last_wr_id, .sg_list = &sge, .num_sge = 1 }, *bad;
	return ibv_post_recv(qp, &wr, &bad);
}

static int post(enum ibv_wr_opcode opcode)
{
	struct ibv_sge sge = piece(100);
	struct ibv_send_wr *bad, wr = {
		.wr_id = ++last_wr_id,
		.opcode = opcode,
		.sg_list = &sge,
		.num_sge = 1,
		.send_flags = (number("signalled", 1) ? IBV_SEND_SIGNALED : 0) | (is("inline", "1") ? IBV_SEND_INLINE : 0),
		.wr.rdma = { number("address", 0) + number("remote_offset", 0), number("rkey", 0) },
	};
	if (qp->qp_type == IBV_QPT_UD) {
		wr.wr.ud.ah = ah;
		wr.wr.ud.remote_qpn = number("qpn", 0);
		wr.wr.ud.remote_qkey = number("qkey", QKEY);
	}
	return ibv_post_send(qp, &wr, &bad);
}

static int post_send(void) { return post(IBV_WR_SEND); }
static int post_write(void) { return post(IBV_WR_RDMA_WRITE); }
static int post_read(void) { return post(IBV_WR_RDMA_READ); }

/* Waits for a completion, and leaves the cores to other tests meanwhile. */
static int poll_one(void)
{
	struct ibv_wc wc;
	int found;
	while ((found = ibv_poll_cq(cq, 1, &wc)) == 0)
		usleep(200);
	if (found < 0)
		return errno;
	printf("%d ", wc.status);
	return 0;
}

/* One write, from its posting to its success. */
static int write_and_wait(void)
{
	struct ibv_wc wc;
	int error = post_write();
	while (!error && ibv_poll_cq(cq, 1, &wc) == 0)
		usleep(50);
	return error ? error : wc.status == IBV_WC_SUCCESS ? 0 : EIO;
}

static int async_event(void)
{
	struct ibv_async_event event;
	if (ibv_get_async_event(pd->context, &event))
		return errno;
	printf("%s ", ibv_event_type_str(event.event_type));
	if (number("ack", 1))
		ibv_ack_async_event(&event);
	return 0;
}

static int cq_event(void)
{
	void *context;
	if (ibv_get_cq_event(channel, &cq, &context))
		return errno;
	ibv_ack_cq_events(cq, number("ack", 1));
	return 0;
}

static int query_port(void)
{
	struct ibv_port_attr attr;
	int error = ibv_query_port(pd->context, 1, &attr);
	if (!error)
		printf("%s ", ibv_port_state_str(attr.state));
	return error;
}

static int find_gid(void)
{
	union ibv_gid wanted = address_vector().grh.dgid, gid;
	for (int index = 0; !ibv_query_gid(pd->context, 1, index, &gid); index++)
		if (!memcmp(&gid, &wanted, sizeof(gid)))
			return printf("sgid_index=%d ", index), 0;
	return ENOENT;
}

static int arm(void) { return ibv_req_notify_cq(cq, 0); }
static int scribble(void) { return buffer[0]++, 0; }
static int unmap(void) { return mprotect(buffer, BUFFER_SIZE, PROT_NONE) ? errno : 0; }
static int deregister(void) { return ibv_dereg_mr(mr); }
static int destroy_qp(void) { return ibv_destroy_qp(qp); }
static int destroy_cq(void) { return ibv_destroy_cq(cq); }
static int close_device(void) { return ibv_close_device(pd->context) ? errno : 0; }
static int leave(void) { exit(number("status", 0)); }

static const struct command {
	const char *name;
	int (*run)(void);
} commands[] = {
	{ "cq", create_cq },	      { "srq", create_srq },	    { "qp", create_qp },
	{ "init", to_init },	      { "rtr", to_rtr },	    { "rts", to_rts },
	{ "error", to_error },	      { "ah", create_ah },	    { "reg", register_buffer },
	{ "recv", post_receive },     { "send", post_send },	    { "write", post_write },
	{ "read", post_read },	      { "poll", poll_one },	    { "write_and_wait", write_and_wait },
	{ "event", async_event },     { "cq_event", cq_event },	    { "port", query_port },
	{ "find_gid", find_gid },     { "arm", arm },		    { "scribble", scribble },
	{ "unmap", unmap },	      { "dereg", deregister },	    { "destroy_qp", destroy_qp },
	{ "destroy_cq", destroy_cq }, { "close", close_device },    { "exit", leave },
	{ NULL, NULL },
};

int main(void)
{
	pd = open_pd();
	CHECK(channel = ibv_create_comp_channel(pd->context));
	buffer = mmap(NULL, BUFFER_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(buffer != MAP_FAILED);

	for (char name[32]; fgets(line, sizeof(line), stdin) && sscanf(line, "%31s", name) == 1;) {
		const struct command *command = commands;
		while (command->name && strcmp(command->name, name))
			command++;
		CHECK(command->name);
		int error = 0;
		printf("> ");
		for (long count = number("count", 1); count > 0 && !error; count--)
			error = command->run();
		puts(error ? strerrorname_np(error) : "ok");
		fflush(stdout);
	}
	return 0;
}
