/*
 * verbs                    lists the cases, as "FILE NAME KIND"
 * verbs NAME [extended]    runs one
 */
#include "verbs.h"

struct ibv_context *near, *far;
struct ibv_device_attr_ex device;
bool all_extended;

static struct test_case *cases, **last = &cases;

void add_case(struct test_case *test)
{
	*last = test;
	last = &test->next;
}

struct ibv_context *open_context(void)
{
	struct ibv_device **devices = MADE(ibv_get_device_list(NULL));
	struct ibv_context *context = MADE(ibv_open_device(MADE(devices[0])));
	ibv_free_device_list(devices);
	return context;
}

static void check_no_event_is_left(struct ibv_context *context)
{
	struct ibv_async_event event;
	if (is_readable(context->async_fd) && !ibv_get_async_event(context, &event))
		fail("the case did not expect the event \"%s\"", ibv_event_type_str(event.event_type));
}

int main(int argc, char **argv)
{
	setlinebuf(stdout);
	struct test_case *test = cases;
	for (; test && (argc < 2 || strcmp(test->name, argv[1])); test = test->next)
		if (argc < 2)
			printf("%s %s %s\n", basename(test->file), test->name, test->kind);
	if (argc < 2)
		return 0;
	if (!test)
		fail("there is no case %s", argv[1]);

	all_extended = argc > 2 && !strcmp(argv[2], "extended");
	near = open_context();
	far = open_context();
	OK(ibv_query_device_ex(near, NULL, &device));
	test->body();
	check_no_event_is_left(near);
	check_no_event_is_left(far);
	OK(ibv_close_device(near));
	OK(ibv_close_device(far));
	return 0;
}
