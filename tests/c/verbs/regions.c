/* Memory regions: registering, changing, addressing, on-demand paging and device memory. */
#include "verbs.h"

#define ON_DEMAND (ALL_ACCESS | IBV_ACCESS_ON_DEMAND)

CASE(a_region_describes_itself)
{
	struct side *a = new_side(near, SHAPE());
	struct ibv_mr *mr = MADE(ibv_reg_mr(a->pd, a->memory + 3, 5, 0));
	CHECK(mr->context == near && mr->pd == a->pd && mr->addr == a->memory + 3 && mr->length == 5);
	CHECK(mr->lkey != a->mr->lkey && mr->rkey != a->mr->rkey);
}

CASE(access_flags_must_make_sense)
{
	struct side *a = new_side(near, SHAPE());
	FOR_EACH(access, IBV_ACCESS_REMOTE_WRITE, IBV_ACCESS_REMOTE_ATOMIC, REMOTE_ACCESS, 1 << 15, 1 << 30)
		REFUSED(ibv_reg_mr(a->pd, a->memory, PAGE, access), EINVAL);
	/* A device must ignore the optional flags that it does not know. */
	FOR_EACH(access, IBV_ACCESS_REMOTE_READ, IBV_ACCESS_MW_BIND, IBV_ACCESS_RELAXED_ORDERING,
		 IBV_ACCESS_OPTIONAL_FIRST << 5)
		region(a, access);
}

CASE(memory_must_be_there_and_allow_the_access)
{
	struct ibv_pd *pd = MADE(ibv_alloc_pd(near));
	uint8_t *memory = new_memory(4 * PAGE, 0);
	REFUSED(ibv_reg_mr(pd, NULL, PAGE, 0), EFAULT);
	REFUSED(ibv_reg_mr(pd, memory, SIZE_MAX, 0), EINVAL);
	OK(mprotect(memory + PAGE, PAGE, PROT_READ));
	MADE(ibv_reg_mr(pd, memory, 2 * PAGE, IBV_ACCESS_REMOTE_READ));
	MADE(ibv_reg_mr(pd, memory, PAGE, IBV_ACCESS_LOCAL_WRITE));
	REFUSED(ibv_reg_mr(pd, memory, PAGE + 1, IBV_ACCESS_LOCAL_WRITE), EFAULT);
	OK(mprotect(memory + PAGE, PAGE, PROT_NONE));
	REFUSED(ibv_reg_mr(pd, memory, PAGE + 1, 0), EFAULT);
	OK(munmap(memory + PAGE, PAGE));
	REFUSED(ibv_reg_mr(pd, memory, 4 * PAGE, 0), EFAULT);

	int file = memfd_create("short", 0);
	OK(ftruncate(file, PAGE));
	REFUSED(ibv_reg_mr(pd, mmap(NULL, 2 * PAGE, PROT_READ, MAP_SHARED, file, 0), 2 * PAGE, 0), EFAULT);
}

/* The kernel counts the pages that a range touches, and refuses only a count of 0. */
TRAFFIC_CASE(an_empty_region_must_lie_inside_a_page)
{
	PAIR();
	REFUSED(ibv_reg_mr(b->pd, b->memory, 0, ALL_ACCESS), EINVAL);
	struct ibv_mr *empty = MADE(ibv_reg_mr(b->pd, b->memory + 8, 0, ALL_ACCESS));
	run(a, through(work(a, WRITE, 0), empty), SUCCESS);
	denied(a, through(work(a, WRITE, 1), empty));
}

TRAFFIC_CASE(a_region_is_addressed_by_its_iova)
{
	const int zero_based = -1;
	FOR_EACH(choice, 0, 0x123000, INT64_MIN, zero_based)
	FOR_EACH(is_local, false, true) {
		PAIR();
		uint64_t iova = choice == zero_based ? 0 : choice;
		struct ibv_mr *mr = choice == zero_based ? region(b, ALL_ACCESS | IBV_ACCESS_ZERO_BASED) :
							   MADE(ibv_reg_mr_iova(b->pd, b->memory, MEMORY, iova, ALL_ACCESS));
		if (is_local)
			run(b, from(work(b, READ, LONG), iova + 100, mr->lkey), SUCCESS);
		else
			run(a, aimed(work(a, WRITE, LONG), iova + 100, mr->rkey), SUCCESS);
		CHECK(got_only(b, 100, LONG));
		denied(a, aimed(work(a, WRITE, 8), is_local ? (uintptr_t)b->memory : iova + MEMORY - 7, mr->rkey));
	}
}

CASE(an_iova_keeps_its_offset_in_the_page)
{
	struct side *a = new_side(near, SHAPE());
	MADE(ibv_reg_mr_iova(a->pd, a->memory + 8, 8, 0x5008, 0));
	REFUSED(ibv_reg_mr_iova(a->pd, a->memory + 8, 8, 0x5000, 0), EINVAL);
	REFUSED(ibv_reg_mr_iova(a->pd, a->memory, 2 * PAGE, -PAGE, 0), EINVAL);
}

TRAFFIC_CASE(regions_over_the_same_memory_are_independent)
{
	PAIR();
	struct ibv_mr *relaxed = region(b, ALL_ACCESS | IBV_ACCESS_RELAXED_ORDERING);
	struct work stale = work(a, WRITE, 16);
	OK(ibv_dereg_mr(b->mr));
	b->mr = relaxed;
	run(a, work(a, WRITE, 8), SUCCESS);
	denied(a, stale);
}

TRAFFIC_CASE(rereg_changes_the_translation)
{
	PAIR();
	OK(ibv_rereg_mr(b->mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, b->memory + PAGE, PAGE, 0));
	CHECK(b->mr->addr == b->memory + PAGE && b->mr->length == PAGE);
	run(a, work(a, WRITE, PAGE), SUCCESS);
	CHECK(got_only(b, PAGE, PAGE));
	denied(a, aimed(work(a, WRITE, 8), (uintptr_t)b->memory, b->mr->rkey));
}

TRAFFIC_CASE(rereg_changes_the_access)
{
	PAIR();
	struct ibv_mr *mr = region(b, 0);
	OK(change_access(mr, ALL_ACCESS));
	run(a, through(work(a, WRITE, 8), mr), SUCCESS);
	OK(change_access(mr, IBV_ACCESS_REMOTE_READ));
	run(a, through(work(a, READ, 8), mr), SUCCESS);
	denied(a, through(work(a, WRITE, 16), mr));
}

TRAFFIC_CASE(rereg_changes_the_pd)
{
	PAIR();
	struct ibv_pd *other = MADE(ibv_alloc_pd(far));
	struct ibv_mr *mr = MADE(ibv_reg_mr(other, b->memory, 8, 0));
	OK(ibv_rereg_mr(mr, IBV_REREG_MR_FLAGS_SUPPORTED, b->pd, b->memory, MEMORY, ALL_ACCESS));
	OK(ibv_dealloc_pd(other));
	run(a, through(work(a, WRITE, LONG), mr), SUCCESS);

	other = MADE(ibv_alloc_pd(far));
	OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, other, NULL, 0, 0));
	CHECK(mr->pd == other);
	EQUAL(ibv_dealloc_pd(other), EBUSY);
	denied(a, through(work(a, WRITE, MEMORY), mr));
}

CASE(a_failed_rereg_leaves_a_region_to_deregister)
{
	struct side *a = new_side(near, SHAPE());
	uint8_t *read_only = mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	EQUAL(ibv_rereg_mr(a->mr, 0, NULL, NULL, 0, 0), IBV_REREG_MR_ERR_CMD);
	EQUAL(change_access(a->mr, IBV_ACCESS_REMOTE_WRITE), IBV_REREG_MR_ERR_CMD);
	EQUAL(errno, EINVAL);
	EQUAL(ibv_rereg_mr(a->mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, read_only, PAGE, 0), IBV_REREG_MR_ERR_CMD);
	EQUAL(errno, EFAULT);
	struct ibv_mr *mr = MADE(ibv_reg_mr(a->pd, read_only, PAGE, 0));
	EQUAL(change_access(mr, IBV_ACCESS_LOCAL_WRITE), IBV_REREG_MR_ERR_CMD);
	OK(ibv_dereg_mr(mr));
	free_side(a);
}

/* Memory of which no page exists yet, and none comes into being with its neighbour. */
static uint8_t *fresh_memory(void)
{
	uint8_t *memory = new_memory(MEMORY, 0);
	madvise(memory, MEMORY, MADV_NOHUGEPAGE);
	return memory;
}

TRAFFIC_CASE(on_demand_pages_come_when_they_are_used)
{
	FOR_EACH(is_implicit, false, true) {
		PAIR();
		uint8_t *memory = fresh_memory();
		size_t length = is_implicit ? SIZE_MAX : MEMORY;
		struct ibv_mr *mr = MADE(ibv_reg_mr(b->pd, is_implicit ? NULL : memory, length, ON_DEMAND));
		EQUAL(resident_pages(memory), 0);
		run(a, aimed(work(a, WRITE, PAGE), (uintptr_t)memory, mr->rkey), SUCCESS);
		run(a, aimed(work(a, ADD, 8), (uintptr_t)memory + PAGE, mr->rkey), SUCCESS);
		OK(try_receive(b, 1, (struct ibv_sge){ (uintptr_t)memory + 2 * PAGE, PAGE, mr->lkey }));
		run(a, work(a, SEND, PAGE), SUCCESS);
		EQUAL(resident_pages(memory), 3);
		CHECK(all_are(memory, PAGE, a->fill) && memory[PAGE] == 1 && !memcmp(memory + 2 * PAGE, a->memory, PAGE));
	}
}

TRAFFIC_CASE(an_on_demand_region_follows_the_mapping)
{
	PAIR();
	struct ibv_mr *mr = region(b, ON_DEMAND);
	run(a, through(work(a, READ, PAGE), mr), SUCCESS);
	CHECK(mmap(b->memory, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == b->memory);
	run(a, through(work(a, READ, PAGE), mr), SUCCESS);
	CHECK(all_are(a->memory, PAGE, 0));
}

static int advise(struct ibv_pd *pd, enum ibv_advise_mr_advice advice, void *memory, uint32_t length, uint32_t lkey)
{
	return ibv_advise_mr(pd, advice, IBV_ADVISE_MR_FLAG_FLUSH, &(struct ibv_sge){ (uintptr_t)memory, length, lkey }, 1);
}

CASE(advice_fetches_pages)
{
	struct ibv_pd *pd = MADE(ibv_alloc_pd(near));
	FOR_EACH(advice, IBV_ADVISE_MR_ADVICE_PREFETCH, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE,
		 IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT) {
		uint8_t *memory = fresh_memory();
		OK(advise(pd, advice, memory + PAGE, 2 * PAGE, MADE(ibv_reg_mr(pd, memory, MEMORY, ON_DEMAND))->lkey));
		EQUAL(resident_pages(memory), advice == IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT ? 0 : 2);
	}
}

CASE(bad_advice_gets_the_documented_errno)
{
	const int read = IBV_ADVISE_MR_ADVICE_PREFETCH, write = IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
	struct side *a = new_side(near, SHAPE());
	uint32_t lkey = region(a, IBV_ACCESS_ON_DEMAND)->lkey;
	OK(advise(a->pd, read, a->memory, MEMORY, lkey));
	EQUAL(advise(a->pd, write, a->memory, PAGE, lkey), EPERM);
	EQUAL(advise(MADE(ibv_alloc_pd(near)), read, a->memory, PAGE, lkey), EPERM);
	EQUAL(advise(a->pd, read, a->memory, MEMORY + 1, lkey), EFAULT);
	EQUAL(advise(a->pd, read, a->memory, PAGE, wrong(lkey)), ENOENT);
	EQUAL(advise(a->pd, read, a->memory, PAGE, a->mr->lkey), EINVAL);
	EQUAL(advise(a->pd, 99, a->memory, PAGE, lkey), EOPNOTSUPP);
	EQUAL(ibv_advise_mr(a->pd, read, 1 << 8, &(struct ibv_sge){ (uintptr_t)a->memory, PAGE, lkey }, 1), EINVAL);
	OK(munmap(a->memory, PAGE));
	EQUAL(advise(a->pd, read, a->memory, PAGE, lkey), EFAULT);
}

CASE(device_memory_checks_its_bounds)
{
	struct side *a = new_side(near, SHAPE());
	REFUSED(ibv_alloc_dm(near, &(struct ibv_alloc_dm_attr){ .length = 0 }), EINVAL);
	REFUSED(ibv_alloc_dm(near, &(struct ibv_alloc_dm_attr){ .length = 64, .comp_mask = 1 }), EINVAL);
	struct ibv_dm *dm = MADE(ibv_alloc_dm(near, &(struct ibv_alloc_dm_attr){ .length = 64, .log_align_req = 3 }));
	OK(ibv_memcpy_to_dm(dm, 32, a->memory, 32));
	OK(ibv_memcpy_from_dm(a->memory, dm, 0, 64));
	CHECK(all_are(a->memory, 32, 0) && all_are(a->memory + 32, 32, a->fill));
	FOR_EACH(offset, 36, 64, -4) {
		EQUAL(ibv_memcpy_to_dm(dm, offset, a->memory, 32), EFAULT);
		EQUAL(ibv_memcpy_from_dm(a->memory, dm, offset, 32), EFAULT);
		REFUSED(ibv_reg_dm_mr(a->pd, dm, offset, 32, IBV_ACCESS_ZERO_BASED), EINVAL);
	}
	EQUAL(ibv_memcpy_to_dm(dm, 2, a->memory, 4), EINVAL);
	EQUAL(ibv_memcpy_from_dm(a->memory, dm, 0, 3), EINVAL);
	REFUSED(ibv_reg_dm_mr(a->pd, dm, 0, 64, IBV_ACCESS_LOCAL_WRITE), EINVAL);
	REFUSED(ibv_reg_dm_mr(a->pd, dm, 0, 64, IBV_ACCESS_ZERO_BASED | IBV_ACCESS_REMOTE_WRITE), EINVAL);

	struct ibv_mr *mr = MADE(ibv_reg_dm_mr(a->pd, dm, 0, 64, IBV_ACCESS_ZERO_BASED));
	EQUAL(ibv_free_dm(dm), EBUSY);
	OK(ibv_dereg_mr(mr));
	OK(ibv_free_dm(dm));
}

TRAFFIC_CASE(device_memory_is_a_source_a_sink_and_a_target)
{
	PAIR();
	struct ibv_dm *dm = MADE(ibv_alloc_dm(far, &(struct ibv_alloc_dm_attr){ .length = 2 * PAGE }));
	struct ibv_mr *mr = MADE(ibv_reg_dm_mr(b->pd, dm, PAGE, PAGE, ALL_ACCESS | IBV_ACCESS_ZERO_BASED));
	run(a, aimed(work(a, WRITE, LONG), 16, mr->rkey), SUCCESS);
	OK(try_receive(b, 1, (struct ibv_sge){ 8, 8, mr->lkey }));
	run(a, work(a, SEND, 8), SUCCESS);
	expect(b, 1, SUCCESS);
	run(a, aimed(work(a, ADD, 8), 0, mr->rkey), SUCCESS);

	OK(ibv_memcpy_from_dm(b->memory, dm, PAGE, PAGE));
	CHECK(word(b) == 1 && all_are(b->memory + 8, LONG + 8, a->fill) && b->memory[LONG + 16] == 0);
	run(b, from(work(b, WRITE, PAGE), 0, mr->lkey), SUCCESS);
	CHECK(!memcmp(a->memory, b->memory, PAGE));
	denied(a, aimed(work(a, READ, 8), PAGE - 7, mr->rkey));
}
