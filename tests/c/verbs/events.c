/* Async events as such, and those of the port. The other files check the events of their own errors. */
#include "verbs.h"

enum owner { QP, CQ, SRQ };

/* Raises an event for an object that nothing uses any more, unless it is the QP. Returns the object. */
static void *object_with_event(enum owner owner, enum ibv_event_type *type)
{
	struct ibv_pd *pd = MADE(ibv_alloc_pd(far));
	struct ibv_srq *srq = new_srq(pd, 4);
	UNLIKE_PAIR(SHAPE(), SHAPE(.pd = pd, .srq = srq, .cqe = 1));
	expect_working(a);
	if (owner == QP) {
		advance(b, IBV_QPS_ERR);
		*type = IBV_EVENT_QP_LAST_WQE_REACHED;
		return b->qp;
	}
	if (owner == SRQ) {
		OK(ibv_modify_srq(srq, &(struct ibv_srq_attr){ .srq_limit = 1 }, IBV_SRQ_LIMIT));
		expect_working(a);
	} else {
		post(b, work(b, WRITE, 8));
		post(b, work(b, WRITE, 8));
		UNTIL(state_of(b) == IBV_QPS_ERR);
	}
	OK(ibv_destroy_qp(b->qp));
	*type = owner == SRQ ? IBV_EVENT_SRQ_LIMIT_REACHED : IBV_EVENT_CQ_ERR;
	return owner == SRQ ? (void *)srq : b->cq;
}

static int (*const destroy[])(void *) = { (void *)ibv_destroy_qp, (void *)ibv_destroy_cq, (void *)ibv_destroy_srq };

TRAFFIC_CASE(destroying_an_object_drops_its_unread_events)
{
	FOR_EACH(owner, QP, CQ, SRQ) {
		enum ibv_event_type type;
		void *object = object_with_event(owner, &type);
		CHECK(is_readable(far->async_fd) && !is_readable(near->async_fd));
		OK(destroy[owner](object));
		CHECK(!is_readable(far->async_fd));
	}
}

TRAFFIC_CASE(destroying_an_object_waits_for_its_events_to_be_acknowledged)
{
	FOR_EACH(owner, QP, CQ, SRQ) {
		enum ibv_event_type type;
		void *object = object_with_event(owner, &type);
		struct ibv_async_event event = AT(take_event(far, type, object));
		expect_blocked_until(destroy[owner], object, (void (*)(void *))ibv_ack_async_event, &event);
	}
}

TRAFFIC_CASE(communication_is_established_again_after_a_reset)
{
	PAIR(.idle = true);
	for (int round = 0; round < 2; round++) {
		advance(a, IBV_QPS_RTS);
		advance(b, IBV_QPS_RTR);
		expect_no_event(far);
		run(a, work(a, WRITE, LONG), SUCCESS);
		expect_qp_event(b, COMM_EST);
		OK(modify(a, IBV_QPS_RESET, 0));
		OK(modify(b, IBV_QPS_RESET, 0));
		/* A repeated packet that is still on its way must find the QP in RESET. */
		struct side *other = new_pair(SHAPE(), SHAPE());
		expect_working(other);
	}
}

/* Has the harness run a command as the host's administrator, and waits until it has. */
static void step(const char *command)
{
	printf("step: %s\n", command);
	EQUAL(getchar(), '\n');
}

/* An address that comes or goes with the link also changes the GID table. */
static void expect_port_event(struct ibv_context *context, enum ibv_event_type type, enum ibv_port_state state)
{
	struct ibv_async_event event;
	do {
		UNTIL(is_readable(context->async_fd));
		OK(ibv_get_async_event(context, &event));
		ibv_ack_async_event(&event);
		EQUAL(event.element.port_num, 1);
	} while (event.event_type == IBV_EVENT_GID_CHANGE);
	EQUAL(event.event_type, type);
	struct ibv_port_attr port;
	OK(ibv_query_port(context, 1, &port));
	EQUAL(port.state, state);
}

GUIDED_CASE(the_port_follows_its_interface)
{
	/* Without IPv6 no address changes after the port's event. */
	step("ip -6 address flush dev veth0; ip link set veth0 addrgenmode none");
	PAIR();
	step("ip link set veth0 down");
	expect_port_event(near, IBV_EVENT_PORT_ERR, IBV_PORT_DOWN);
	expect_port_event(far, IBV_EVENT_PORT_ERR, IBV_PORT_DOWN);
	EQUAL(state_of(a), IBV_QPS_RTS);
	step("ip link set veth0 up");
	expect_port_event(near, IBV_EVENT_PORT_ACTIVE, IBV_PORT_ACTIVE);
	expect_port_event(far, IBV_EVENT_PORT_ACTIVE, IBV_PORT_ACTIVE);
	expect_working(a);

	struct ibv_port_attr port;
	step("ip link set veth0 mtu 1500");
	UNTIL((OK(ibv_query_port(near, 1, &port)), port.active_mtu == IBV_MTU_1024));
}

GUIDED_CASE(the_gid_table_follows_the_addresses)
{
	union ibv_gid added = gid_of("::ffff:10.77.1.1"), first = own_address().grh.dgid;
	PAIR();
	FOR_EACH(is_added, true, false) {
		step(is_added ? "ip address add 10.77.1.1/24 dev veth0" : "ip address del 10.77.1.1/24 dev veth0");
		expect_event(near, GID_CHANGE, NULL);
		expect_event(far, GID_CHANGE, NULL);
		EQUAL(index_of(added) >= 0, is_added);
		EQUAL(index_of(first), 0);
		expect_working(a);
	}
}
