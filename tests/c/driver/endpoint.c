/* What both ends do alike: open the device, connect a QP, and wait for completions. */
#include "driver.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>

#define PORT 1
#define MAX_READ_DEPTH 16
#define DEFAULT_HOP_LIMIT 64
#define RNR_TIMER_640_US 12
#define RETRY_FOREVER 7

struct device device_open(const char *name)
{
	struct ibv_device **list = must_get(ibv_get_device_list(NULL)), **found = list;
	while (*found && name && strcmp(ibv_get_device_name(*found), name))
		found++;
	require(*found, "no RDMA device%s%s", name ? " named " : "", name ?: "");

	struct device device = { .context = must_get(ibv_open_device(*found)) };
	ibv_free_device_list(list);
	must(ibv_query_device(device.context, &device.attr));
	must(ibv_query_port(device.context, PORT, &device.port));
	device.pd = must_get(ibv_alloc_pd(device.context));
	device.channel = must_get(ibv_create_comp_channel(device.context));
	return device;
}

void device_close(struct device *device)
{
	must(ibv_destroy_comp_channel(device->channel));
	must(ibv_dealloc_pd(device->pd));
	must(ibv_close_device(device->context));
}

int device_gid_index(const struct device *device, union ibv_gid gid)
{
	for (int index = 0; index < device->port.gid_tbl_len; index++) {
		struct ibv_gid_entry entry;
		if (!ibv_query_gid_ex(device->context, PORT, index, &entry, 0) &&
		    entry.gid_type == IBV_GID_TYPE_ROCE_V2 && !memcmp(&entry.gid, &gid, sizeof(gid)))
			return index;
	}
	fail("the device has no RoCEv2 GID for this host's address");
}

/* Only what the operation needs, so that a device which checks the wrong right fails. */
int remote_access(const struct test_case *test)
{
	if (test->op == READ)
		return IBV_ACCESS_REMOTE_READ;
	if (is_atomic(test->op))
		return IBV_ACCESS_REMOTE_ATOMIC;
#ifdef HAVE_FLUSH
	if (test->op == FLUSH)
		return IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_FLUSH_GLOBAL;
#endif
	return test->op == SEND || test->op == SEND_IMM ? 0 : IBV_ACCESS_REMOTE_WRITE;
}

static enum ibv_mtu mtu_code(unsigned bytes)
{
	for (enum ibv_mtu code = IBV_MTU_256; code <= IBV_MTU_4096; code++)
		if (128u << code == bytes)
			return code;
	fail("%u is not an MTU", bytes);
}

/* Returns what this device lacks for the case, if anything. */
static const char *create_qp(struct endpoint *end)
{
	const struct test_case *test = end->test;
	const struct device *device = end->device;
	const unsigned window_flags[] = {
		[IBV_MW_TYPE_1] = IBV_DEVICE_MEM_WINDOW,
		[IBV_MW_TYPE_2] = IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B,
	};
	require(test->window <= IBV_MW_TYPE_2, "there is no such type of window");
	if (test->window && !(device->attr.device_cap_flags & window_flags[test->window]))
		return "this type of memory window";
	if (is_atomic(test->op) && device->attr.atomic_cap == IBV_ATOMIC_NONE)
		return "atomics";
	if (mtu_code(test->mtu) > device->port.active_mtu)
		return "this MTU";

	/* A message may take two requests, and a case adds a spare receive or a bind. */
	unsigned depth = 2 * test->count + 2;
	end->cq = must_get(ibv_create_cq(device->context, 2 * depth, NULL, device->channel, 0));
	struct ibv_qp_init_attr_ex attr = {
		.send_cq = end->cq,
		.recv_cq = end->cq,
		.cap = { depth, depth, test->sges, test->sges + 2, test->inline_data ? test->size : 0 },
		.qp_type = test->qp_type,
		.comp_mask = IBV_QP_INIT_ATTR_PD,
		.pd = device->pd,
	};
	if (test->op == ATOMIC_WRITE)
		attr.send_ops_flags = IBV_QP_EX_WITH_ATOMIC_WRITE;
	if (test->op == FLUSH)
#ifdef HAVE_FLUSH
		attr.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_FLUSH;
#else
		return "flush in its rdma-core";
#endif
	if (attr.send_ops_flags)
		attr.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
	end->qp = ibv_create_qp_ex(device->context, &attr);
	if (!end->qp && errno == EOPNOTSUPP)
		return "this operation or type of QP";
	must_exist(end->qp, "ibv_create_qp_ex");
	return NULL;
}

static void bring_to_rts(struct endpoint *end, unsigned read_depth)
{
	const struct test_case *test = end->test;
	struct ibv_qp_attr attr = {
		.port_num = PORT,
		.qkey = QKEY,
		.qp_access_flags = remote_access(test),
		.path_mtu = mtu_code(test->mtu),
		.dest_qp_num = end->peer_qpn,
		.rq_psn = test->psn,
		.sq_psn = test->psn,
		.max_rd_atomic = read_depth,
		.max_dest_rd_atomic = read_depth,
		.min_rnr_timer = RNR_TIMER_640_US,
		.timeout = test->timeout,
		.retry_cnt = 7,
		.rnr_retry = test->fault == NO_RECEIVE ? 2 : RETRY_FOREVER,
		.ah_attr = {
			.is_global = 1,
			.port_num = PORT,
			.grh = {
				.dgid = channel_peer_gid(),
				.sgid_index = device_gid_index(end->device, channel_local_gid()),
				.hop_limit = test->hop_limit ?: DEFAULT_HOP_LIMIT,
				.traffic_class = test->traffic_class,
			},
		},
	};
	int init = IBV_QP_PKEY_INDEX | IBV_QP_PORT, rtr = 0, rts = IBV_QP_SQ_PSN;
	if (test->qp_type == IBV_QPT_UD) {
		init |= IBV_QP_QKEY;
		end->ah = must_get(ibv_create_ah(end->device->pd, &attr.ah_attr));
	} else {
		init |= IBV_QP_ACCESS_FLAGS;
		rtr |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
	}
	if (test->qp_type == IBV_QPT_RC) {
		rtr |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
		rts |= IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
	}
	attr.qp_state = IBV_QPS_INIT;
	must(ibv_modify_qp(end->qp, &attr, IBV_QP_STATE | init));
	attr.qp_state = IBV_QPS_RTR;
	must(ibv_modify_qp(end->qp, &attr, IBV_QP_STATE | rtr));
	attr.qp_state = IBV_QPS_RTS;
	must(ibv_modify_qp(end->qp, &attr, IBV_QP_STATE | rts));
}

static unsigned least(unsigned a, unsigned b)
{
	return a < b ? a : b;
}

bool endpoint_connect(struct endpoint *end, const struct device *device, const struct test_case *test)
{
	*end = (struct endpoint){ .device = device, .test = test };
	unsigned depth = least(MAX_READ_DEPTH, least(device->attr.max_qp_rd_atom, device->attr.max_qp_init_rd_atom));
	const char *lacking = create_qp(end);
	if (lacking)
		say("%s lacks %s", ibv_get_device_name(device->context->device), lacking);
	else
		say("qpn %u depth %u", end->qp->qp_num, depth);

	const char *answer = hear();
	unsigned peer_depth;
	if (lacking) {
		report("skip", "%s lacks %s", ibv_get_device_name(device->context->device), lacking);
		return false;
	}
	if (sscanf(answer, "qpn %u depth %u", &end->peer_qpn, &peer_depth) != 2) {
		report("skip", "%s", answer);
		return false;
	}
	bring_to_rts(end, least(depth, peer_depth));
	return true;
}

void endpoint_destroy(struct endpoint *end)
{
	if (end->qp)
		must(ibv_destroy_qp(end->qp));
	if (end->ah)
		must(ibv_destroy_ah(end->ah));
	if (end->cq)
		must(ibv_destroy_cq(end->cq));
}

static bool poll_once(const struct endpoint *end, struct ibv_wc *wc)
{
	int found = ibv_poll_cq(end->cq, 1, wc);
	require(found >= 0, "ibv_poll_cq failed");
	return found;
}

/* Polls briefly and then sleeps, which exercises both ways of waiting and spares a busy machine. */
static struct ibv_wc next_completion(const struct endpoint *end, uint64_t id)
{
	struct ibv_wc wc;
	for (int i = 0; i < 50; i++)
		if (poll_once(end, &wc))
			return wc;
	for (;;) {
		must(ibv_req_notify_cq(end->cq, 0));
		if (poll_once(end, &wc))
			return wc;
		struct pollfd event = { .fd = end->device->channel->fd, .events = POLLIN };
		require(poll(&event, 1, PATIENCE_SECONDS * 1000) == 1, "request %ju never completed", (uintmax_t)id);
		struct ibv_cq *cq;
		void *context;
		must(ibv_get_cq_event(end->device->channel, &cq, &context));
		ibv_ack_cq_events(cq, 1);
	}
}

struct ibv_wc endpoint_expect(const struct endpoint *end, uint64_t id, enum ibv_wc_status status)
{
	struct ibv_wc wc = next_completion(end, id);
	require(wc.wr_id == id, "request %ju completed (%s) instead of %ju", (uintmax_t)wc.wr_id,
		ibv_wc_status_str(wc.status), (uintmax_t)id);
	require(wc.qp_num == end->qp->qp_num, "a completion names QP %u", wc.qp_num);
	if (wc.status != status)
		depart(end->test->lenient && status != IBV_WC_SUCCESS && wc.status != IBV_WC_SUCCESS,
		       "request %ju ended with \"%s\", not \"%s\"", (uintmax_t)id, ibv_wc_status_str(wc.status),
		       ibv_wc_status_str(status));
	return wc;
}

void endpoint_expect_nothing(const struct endpoint *end)
{
	struct ibv_wc wc;
	require(!poll_once(end, &wc), "request %ju completed (%s) for no reason", (uintmax_t)wc.wr_id,
		ibv_wc_status_str(wc.status));
}
