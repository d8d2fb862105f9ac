/* Calls every verb that `--fail` can name. One that fails is printed with its errno and called again. */
#define _GNU_SOURCE
#include <arpa/inet.h>

#include "../loopback.h"

/* `error` is an expression that makes the call and gives its errno. */
#define TRY(verb, error) \
	for (int code, tries = 0; errno = 0, (code = (error)); tries++) { \
		printf("%s=%s\n", #verb, strerrorname_np(code) ?: "nonsense"); \
		CHECK(tries < 2); \
	}
#define CALL(verb, ...) TRY(verb, ibv_##verb(__VA_ARGS__))
#define CALL_WITH_ERRNO(verb, ...) TRY(verb, ibv_##verb(__VA_ARGS__) < 0 ? errno : 0)
#define MAKE(object, verb, ...) \
	__typeof__(ibv_##verb(__VA_ARGS__)) object; \
	TRY(verb, (object = ibv_##verb(__VA_ARGS__)) ? 0 : errno)

static char buffer[4096];

static void use_device_memory(struct ibv_pd *pd)
{
	MAKE(dm, alloc_dm, pd->context, &(struct ibv_alloc_dm_attr){ .length = 64 });
	CALL(memcpy_to_dm, dm, 0, buffer, 64);
	CALL(memcpy_from_dm, buffer, dm, 0, 64);
	MAKE(mr, reg_dm_mr, pd, dm, 0, 64, IBV_ACCESS_ZERO_BASED);
	CALL(dereg_mr, mr);
	CALL(free_dm, dm);
}

static void use_domains(struct ibv_pd *pd)
{
	MAKE(td, alloc_td, pd->context, &(struct ibv_td_init_attr){ 0 });
	MAKE(parent, alloc_parent_domain, pd->context, &(struct ibv_parent_domain_init_attr){ .pd = pd, .td = td });
	CALL(dealloc_pd, parent);
	CALL(dealloc_td, td);
}

static void use_srq(struct ibv_pd *pd)
{
	struct ibv_recv_wr *bad;
	MAKE(srq, create_srq, pd, &(struct ibv_srq_init_attr){ .attr = { .max_wr = 4, .max_sge = 1 } });
	CALL(post_srq_recv, srq, &(struct ibv_recv_wr){ 0 }, &bad);
	CALL(modify_srq, srq, &(struct ibv_srq_attr){ .srq_limit = 1 }, IBV_SRQ_LIMIT);
	CALL(query_srq, srq, &(struct ibv_srq_attr){ 0 });
	CALL(destroy_srq, srq);
}

static void use_datagrams(struct ibv_pd *pd, struct ibv_qp_init_attr init)
{
	struct ibv_ah_attr address = { .is_global = 1, .port_num = 1 };
	CALL_WITH_ERRNO(query_gid, pd->context, 1, 0, &address.grh.dgid);
	MAKE(ah, create_ah, pd, &address);
	CALL(destroy_ah, ah);

	union ibv_gid group;
	CHECK(inet_pton(AF_INET6, "::ffff:239.77.0.1", group.raw) == 1);
	init.qp_type = IBV_QPT_UD;
	MAKE(qp, create_qp, pd, &init);
	CALL(modify_qp, qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RESET }, IBV_QP_STATE);
	CALL(attach_mcast, qp, &group, 0);
	CALL(detach_mcast, qp, &group, 0);
	CALL(destroy_qp, qp);
}

static void use_memory_and_post(struct ibv_pd *pd, struct ibv_qp_init_attr init)
{
	const int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND;
	MAKE(lazy, reg_mr, pd, buffer, sizeof(buffer), IBV_ACCESS_ON_DEMAND);
	struct ibv_sge range = { (uintptr_t)buffer, sizeof(buffer), lazy->lkey };
	CALL(advise_mr, pd, IBV_ADVISE_MR_ADVICE_PREFETCH, IBV_ADVISE_MR_FLAG_FLUSH, &range, 1);
	MAKE(mr, reg_mr, pd, buffer, sizeof(buffer), 0);
	CALL_WITH_ERRNO(rereg_mr, mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, access);
	MAKE(mw, alloc_mw, pd, IBV_MW_TYPE_1);

	struct ibv_recv_wr *bad_receive;
	struct ibv_send_wr *bad_send;
	MAKE(qp, create_qp, pd, &init);
	connect_to_itself(qp);
	CALL(query_qp, qp, &(struct ibv_qp_attr){ 0 }, IBV_QP_STATE, &init);
	CALL(bind_mw, qp, mw, &(struct ibv_mw_bind){ .bind_info = { mr, (uintptr_t)buffer, 8, IBV_ACCESS_REMOTE_READ } });
	CALL(post_recv, qp, &(struct ibv_recv_wr){ 0 }, &bad_receive);
	CALL(post_send, qp, &(struct ibv_send_wr){ .opcode = IBV_WR_SEND }, &bad_send);

	struct ibv_wc wc;
	for (int found = 0; !found;)
		TRY(poll_cq, (found = ibv_poll_cq(init.recv_cq, 1, &wc)) < 0 ? -found : 0);
	CHECK(wc.status == IBV_WC_SUCCESS);
	CALL(destroy_qp, qp);
	CALL(dealloc_mw, mw);
}

int main(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	CHECK(devices && devices[0]);
	MAKE(context, open_device, devices[0]);
	CALL(query_device, context, &(struct ibv_device_attr){ 0 });
	CALL(query_port, context, 1, &(struct ibv_port_attr){ 0 });
	MAKE(pd, alloc_pd, context);
	MAKE(channel, create_comp_channel, context);
	MAKE(cq, create_cq, context, 8, NULL, channel, 0);
	CALL(resize_cq, cq, 16);
	CALL(req_notify_cq, cq, 0);

	struct ibv_qp_init_attr init = { .qp_type = IBV_QPT_RC, .send_cq = cq, .recv_cq = cq, .cap = { 4, 4, 1, 1, 0 } };
	use_device_memory(pd);
	use_domains(pd);
	use_srq(pd);
	use_datagrams(pd, init);
	use_memory_and_post(pd, init);
	CALL(destroy_cq, cq);
	return 0;
}
