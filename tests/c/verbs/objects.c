/* Handles, ownership, and objects that are in use. */
#include "verbs.h"

/* Runs a check while an object's handle is one that was never given out. */
#define WITH_BAD_HANDLE(object, check) \
	do { \
		(object)->handle ^= 0x5a000000; \
		check; \
		(object)->handle ^= 0x5a000000; \
	} while (0)

static struct ibv_dm *new_dm(struct ibv_context *context)
{
	return MADE(ibv_alloc_dm(context, &(struct ibv_alloc_dm_attr){ .length = 64 }));
}

CASE(a_pd_is_busy_while_anything_uses_it)
{
	struct side *a = new_side(near, SHAPE());
	struct ibv_pd *pd = MADE(ibv_alloc_pd(near));
	struct ibv_qp_init_attr init = small_qp(a->cq);
#define HOLDS_THE_PD(create, destroy) \
	do { \
		__auto_type object = MADE(create); \
		EQUAL(ibv_dealloc_pd(pd), EBUSY); \
		OK(destroy(object)); \
	} while (0)
	HOLDS_THE_PD(ibv_reg_mr(pd, a->memory, PAGE, 0), ibv_dereg_mr);
	HOLDS_THE_PD(ibv_reg_dm_mr(pd, new_dm(near), 0, 64, IBV_ACCESS_ZERO_BASED), ibv_dereg_mr);
	HOLDS_THE_PD(ibv_alloc_mw(pd, IBV_MW_TYPE_1), ibv_dealloc_mw);
	HOLDS_THE_PD(ibv_alloc_mw(pd, IBV_MW_TYPE_2), ibv_dealloc_mw);
	HOLDS_THE_PD(ibv_create_ah(pd, &a->attr.ah_attr), ibv_destroy_ah);
	HOLDS_THE_PD(ibv_create_qp(pd, &init), ibv_destroy_qp);
	HOLDS_THE_PD(new_srq(pd, 1), ibv_destroy_srq);
	HOLDS_THE_PD(ibv_alloc_parent_domain(near, &(struct ibv_parent_domain_init_attr){ .pd = pd }), ibv_dealloc_pd);
	OK(ibv_dealloc_pd(pd));
}

TRAFFIC_CASE(what_a_qp_uses_is_busy_and_keeps_working)
{
	struct ibv_pd *pd = MADE(ibv_alloc_pd(near));
	struct ibv_srq *srq = new_srq(pd, 1);
	struct ibv_cq *receive_cq = MADE(ibv_create_cq(near, 1, NULL, NULL, 0));
	UNLIKE_PAIR(SHAPE(.pd = pd, .srq = srq, .receive_cq = receive_cq, .with_channel = true), SHAPE());
	EQUAL(ibv_destroy_comp_channel(a->channel), EBUSY);
	EQUAL(ibv_destroy_cq(a->cq), EBUSY);
	EQUAL(ibv_destroy_cq(receive_cq), EBUSY);
	EQUAL(ibv_destroy_srq(srq), EBUSY);
	EQUAL(ibv_dealloc_pd(pd), EBUSY);
	expect_working(a);

	OK(ibv_destroy_qp(a->qp));
	a->qp = NULL;
	OK(ibv_destroy_srq(srq));
	OK(ibv_destroy_cq(receive_cq));
	free_side(a);
}

CASE(a_refused_creation_holds_nothing)
{
	struct side *a = new_side(near, SHAPE(.with_channel = true));
	struct ibv_srq *srq = new_srq(a->pd, 1);
	struct ibv_qp_init_attr init = small_qp(a->cq);
	init.cap.max_recv_sge = device.orig_attr.max_sge + 1;
	REFUSED(ibv_create_qp(a->pd, &init), EINVAL);
	init.srq = srq;
	init.cap.max_send_sge = device.orig_attr.max_sge + 1;
	REFUSED(ibv_create_qp(a->pd, &init), EINVAL);
	REFUSED(ibv_create_cq(near, 0, NULL, a->channel, 0), EINVAL);
	REFUSED(ibv_create_srq(a->pd, &(struct ibv_srq_init_attr){ 0 }), EINVAL);
	REFUSED(ibv_create_ah(a->pd, &(struct ibv_ah_attr){ 0 }), EINVAL);
	REFUSED(ibv_reg_mr(a->pd, NULL, PAGE, 0), EFAULT);
	OK(ibv_destroy_srq(srq));
	free_side(a);
}

CASE(a_wrong_handle_destroys_nothing)
{
	struct side *a = new_side(near, SHAPE(.type = UD));
	struct ibv_srq *srq = new_srq(a->pd, 1);
	struct ibv_mw *mw = MADE(ibv_alloc_mw(a->pd, IBV_MW_TYPE_1));
	struct ibv_dm *dm = new_dm(near);
#define SURVIVES(object, destroy) \
	do { \
		WITH_BAD_HANDLE(object, EQUAL(destroy(object), ENOENT)); \
		OK(destroy(object)); \
	} while (0)
	SURVIVES(dm, ibv_free_dm);
	SURVIVES(mw, ibv_dealloc_mw);
	SURVIVES(srq, ibv_destroy_srq);
	SURVIVES(a->ah, ibv_destroy_ah);
	SURVIVES(a->qp, ibv_destroy_qp);
	SURVIVES(a->cq, ibv_destroy_cq);
	SURVIVES(a->mr, ibv_dereg_mr);
	SURVIVES(a->pd, ibv_dealloc_pd);
}

CASE(a_wrong_handle_changes_nothing)
{
	struct side *a = new_side(near, SHAPE());
	struct ibv_srq *srq = new_srq(a->pd, 1);
	struct ibv_qp_init_attr init;
	WITH_BAD_HANDLE(a->qp, EQUAL(modify(a, IBV_QPS_INIT, required_mask(RC, IBV_QPS_INIT)), ENOENT));
	WITH_BAD_HANDLE(a->qp, EQUAL(ibv_query_qp(a->qp, &(struct ibv_qp_attr){ 0 }, IBV_QP_STATE, &init), ENOENT));
	WITH_BAD_HANDLE(a->cq, EQUAL(ibv_resize_cq(a->cq, 1000), ENOENT));
	WITH_BAD_HANDLE(srq, EQUAL(ibv_query_srq(srq, &(struct ibv_srq_attr){ 0 }), ENOENT));
	WITH_BAD_HANDLE(srq, EQUAL(ibv_modify_srq(srq, &(struct ibv_srq_attr){ .srq_limit = 1 }, IBV_SRQ_LIMIT), ENOENT));
	WITH_BAD_HANDLE(a->mr, EQUAL(change_access(a->mr, 0), IBV_REREG_MR_ERR_CMD));
	EQUAL(state_of(a), IBV_QPS_RESET);
}

CASE(a_wrong_handle_creates_nothing)
{
	struct side *a = new_side(near, SHAPE());
	struct ibv_qp_init_attr init = small_qp(a->cq);
	init.srq = new_srq(a->pd, 1);
	WITH_BAD_HANDLE(a->pd, REFUSED(ibv_reg_mr(a->pd, a->memory, PAGE, 0), EINVAL));
	WITH_BAD_HANDLE(a->pd, REFUSED(ibv_alloc_mw(a->pd, IBV_MW_TYPE_1), EINVAL));
	WITH_BAD_HANDLE(a->pd, REFUSED(ibv_create_ah(a->pd, &a->attr.ah_attr), EINVAL));
	WITH_BAD_HANDLE(a->pd, REFUSED(ibv_create_srq(a->pd, &(struct ibv_srq_init_attr){ .attr = { 1, 1 } }), EINVAL));
	WITH_BAD_HANDLE(a->pd, REFUSED(ibv_create_qp(a->pd, &init), EINVAL));
	WITH_BAD_HANDLE(a->cq, REFUSED(ibv_create_qp(a->pd, &init), EINVAL));
	WITH_BAD_HANDLE(init.srq, REFUSED(ibv_create_qp(a->pd, &init), EINVAL));
}

CASE(a_stale_or_foreign_handle_finds_nothing)
{
	PAIR(.type = UD);
	struct side *gone = new_side(near, SHAPE(.type = UD));
	uint32_t stale[] = { gone->qp->handle, gone->cq->handle, gone->mr->handle, gone->ah->handle, gone->pd->handle };
	uint32_t foreign[] = { b->qp->handle, b->cq->handle, b->mr->handle, b->ah->handle, b->pd->handle };
	free_side(gone);
	new_side(near, SHAPE(.type = UD));
	FOR_EACH(is_stale, true, false) {
		uint32_t *handle = is_stale ? stale : foreign;
		EQUAL((a->qp->handle = handle[0], ibv_destroy_qp(a->qp)), ENOENT);
		EQUAL((a->cq->handle = handle[1], ibv_destroy_cq(a->cq)), ENOENT);
		EQUAL((a->mr->handle = handle[2], ibv_dereg_mr(a->mr)), ENOENT);
		EQUAL((a->ah->handle = handle[3], ibv_destroy_ah(a->ah)), ENOENT);
		EQUAL((a->pd->handle = handle[4], ibv_dealloc_pd(a->pd)), ENOENT);
	}
	free_side(b);
}

CASE(objects_of_two_contexts_do_not_mix)
{
	PAIR(.with_channel = true);
	struct ibv_qp_init_attr init = small_qp(a->cq);
	init.send_cq = b->cq;
	REFUSED(ibv_create_qp(a->pd, &init), EINVAL);
	init = small_qp(a->cq);
	init.recv_cq = b->cq;
	REFUSED(ibv_create_qp(a->pd, &init), EINVAL);
	init = small_qp(a->cq);
	init.srq = new_srq(b->pd, 1);
	REFUSED(ibv_create_qp(a->pd, &init), EINVAL);
	REFUSED(ibv_create_cq(near, 1, NULL, b->channel, 0), EINVAL);
	REFUSED(ibv_reg_dm_mr(a->pd, new_dm(far), 0, 64, IBV_ACCESS_ZERO_BASED), ENOENT);
	REFUSED(ibv_alloc_parent_domain(near, &(struct ibv_parent_domain_init_attr){ .pd = b->pd }), EINVAL);
	EQUAL(ibv_rereg_mr(a->mr, IBV_REREG_MR_CHANGE_PD, b->pd, NULL, 0, 0), IBV_REREG_MR_ERR_CMD);
}

CASE(qp_numbers_are_ordinary_and_not_reused_soon)
{
	struct side *a = new_side(near, SHAPE());
	struct ibv_qp_init_attr init = small_qp(a->cq);
	uint32_t seen[200];
	for (size_t count = 0; count < COUNT(seen); count++) {
		struct ibv_qp *qp = MADE(ibv_create_qp(a->pd, &init));
		seen[count] = qp->qp_num;
		CHECK(qp->qp_num > 1 && qp->qp_num < 0xffffff && qp->qp_num != a->qp->qp_num);
		for (size_t earlier = 0; earlier < count; earlier++)
			CHECK(seen[earlier] != qp->qp_num);
		OK(ibv_destroy_qp(qp));
	}
}

CASE(a_thread_domain_is_busy_while_a_parent_domain_has_it)
{
	REFUSED(ibv_alloc_td(near, &(struct ibv_td_init_attr){ .comp_mask = 1 }), EINVAL);
	struct ibv_td *td = MADE(ibv_alloc_td(near, &(struct ibv_td_init_attr){ 0 }));
	struct ibv_parent_domain_init_attr init = { .td = td };
	REFUSED(ibv_alloc_parent_domain(near, &init), EINVAL);
	init.pd = MADE(ibv_alloc_pd(near));
	init.comp_mask = 1 << 30;
	REFUSED(ibv_alloc_parent_domain(near, &init), EINVAL);
	init.comp_mask = 0;
	struct ibv_pd *parent = MADE(ibv_alloc_parent_domain(near, &init));
	EQUAL(ibv_dealloc_td(td), EBUSY);

	struct ibv_cq_init_attr_ex cq_init = { .cqe = 1, .comp_mask = IBV_CQ_INIT_ATTR_MASK_PD, .parent_domain = parent };
	struct ibv_cq_ex *cq = MADE(ibv_create_cq_ex(near, &cq_init));
	EQUAL(ibv_dealloc_pd(parent), EBUSY);
	OK(ibv_destroy_cq(ibv_cq_ex_to_cq(cq)));
	struct ibv_srq *srq = new_srq(parent, 1);
	EQUAL(ibv_dealloc_pd(parent), EBUSY);
	OK(ibv_destroy_srq(srq));

	OK(ibv_dealloc_pd(parent));
	OK(ibv_dealloc_td(td));
	OK(ibv_dealloc_pd(init.pd));
}

TRAFFIC_CASE(a_parent_domain_protects_like_its_pd)
{
	struct ibv_parent_domain_init_attr init = {
		.pd = MADE(ibv_alloc_pd(far)),
		.td = MADE(ibv_alloc_td(far, &(struct ibv_td_init_attr){ 0 })),
	};
	struct ibv_pd *parent = MADE(ibv_alloc_parent_domain(far, &init));
	struct ibv_pd *sibling = MADE(ibv_alloc_parent_domain(far, &init));
	UNLIKE_PAIR(SHAPE(), SHAPE(.pd = parent));
	FOR_EACH(pd, (long)init.pd, (long)parent, (long)sibling) {
		struct ibv_mr *mr = MADE(ibv_reg_mr((struct ibv_pd *)pd, b->memory, MEMORY, ALL_ACCESS));
		run(a, through(work(a, WRITE, 8), mr), SUCCESS);
		run(b, from(work(b, WRITE, 8), (uintptr_t)b->memory, mr->lkey), SUCCESS);
	}
	denied(a, through(work(a, WRITE, 8), MADE(ibv_reg_mr(MADE(ibv_alloc_pd(far)), b->memory, MEMORY, ALL_ACCESS))));
}
