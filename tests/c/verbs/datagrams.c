/* UD: address handles, the GRH, Q_Keys and multicast. */
#include "verbs.h"

#include <arpa/inet.h>
#include <netinet/ip.h>

#define PORT_MTU 4096
#define MULTICAST_QPN 0xffffff

static struct work to(struct work request, struct ibv_ah *ah, uint32_t qpn, uint32_t qkey)
{
	request.wr.wr.ud.ah = ah;
	request.wr.wr.ud.remote_qpn = qpn;
	request.wr.wr.ud.remote_qkey = qkey;
	return request;
}

CASE(an_address_handle_needs_a_usable_route)
{
	struct ibv_pd *pd = MADE(ibv_alloc_pd(near));
	struct ibv_ah_attr attr;
#define BAD_ADDRESS(change) (attr = own_address(), attr.change, REFUSED(ibv_create_ah(pd, &attr), EINVAL))
	BAD_ADDRESS(is_global = 0);
	BAD_ADDRESS(port_num = 0);
	BAD_ADDRESS(port_num = 2);
	BAD_ADDRESS(grh.sgid_index = 63);
	BAD_ADDRESS(grh.sgid_index = 255);
	BAD_ADDRESS(grh.dgid = gid_of("::"));

	attr = own_address();
	attr.dlid = 0xc000;
	attr.grh.flow_label = UINT32_MAX;
	struct ibv_ah *ah = MADE(ibv_create_ah(pd, &attr));
	CHECK(ah->context == near && ah->pd == pd);
}

TRAFFIC_CASE(a_receiver_sees_the_ip_header_and_can_answer)
{
	FOR_EACH(is_ipv4, true, false) {
		PAIR(.type = UD);
		struct ibv_ah_attr attr = { .is_global = 1, .port_num = 1, .grh = { .hop_limit = 9, .traffic_class = 0x68 } };
		attr.grh.dgid = gid_of(is_ipv4 ? "::ffff:127.0.0.1" : "::1");
		attr.grh.sgid_index = index_of(attr.grh.dgid);
		receive(b, 1);
		run(a, to(work(a, SEND, 100), MADE(ibv_create_ah(a->pd, &attr)), b->qp->qp_num, QKEY), SUCCESS);
		struct ibv_wc wc = expect(b, 1, SUCCESS);
		CHECK(wc.src_qp == a->qp->qp_num && all_are(b->memory + GRH, 100, a->fill));

		struct ibv_grh *grh = (struct ibv_grh *)b->memory;
		struct iphdr *ip = (struct iphdr *)(b->memory + GRH) - 1;
		if (is_ipv4)
			CHECK(ip->version == 4 && ip->ttl == 9 && ip->tos == 0x68 && ip->saddr == htonl(INADDR_LOOPBACK));
		else
			CHECK(ntohl(grh->version_tclass_flow) >> 20 == 0x668 && grh->hop_limit == 9);

		struct ibv_ah_attr back;
		OK(ibv_init_ah_from_wc(far, 1, &wc, grh, &back));
		CHECK(!memcmp(&back.grh.dgid, &attr.grh.dgid, 16) && back.grh.traffic_class == 0x68);
		receive(a, 2);
		run(b, to(work(b, SEND, 8), MADE(ibv_create_ah_from_wc(b->pd, &wc, grh, 1)), wc.src_qp, QKEY), SUCCESS);
		expect(a, 2, SUCCESS);
	}
}

TRAFFIC_CASE(the_grh_can_have_a_buffer_of_its_own)
{
	PAIR(.type = UD);
	struct ibv_grh grh;
	struct ibv_mr *mr = MADE(ibv_reg_mr(b->pd, &grh, GRH, IBV_ACCESS_LOCAL_WRITE));
	struct ibv_sge list[] = { { (uintptr_t)&grh, GRH, mr->lkey }, range(b, 0, 100) };
	struct ibv_recv_wr *bad, wr = { .sg_list = list, .num_sge = 2 };
	OK(ibv_post_recv(b->qp, &wr, &bad));
	run(a, work(a, SEND, 100), SUCCESS);
	expect(b, 0, SUCCESS);
	CHECK(got_only(b, 0, 100));
}

TRAFFIC_CASE(a_datagram_is_at_most_one_mtu)
{
	PAIR(.type = UD);
	receive(b, 1);
	receive(b, 2);
	run(a, work(a, SEND, PORT_MTU), SUCCESS);
	EQUAL(expect(b, 1, SUCCESS).byte_len, GRH + PORT_MTU);
	run(a, work(a, SEND, PORT_MTU + 1), LOC_LEN_ERR);
	EQUAL(state_of(a), IBV_QPS_SQE);
	expect_nothing(b);
}

TRAFFIC_CASE(a_datagram_that_cannot_be_delivered_is_dropped_and_uses_no_receive)
{
	PAIR(.type = UD);
	OK(try_receive(b, 1, range(b, 0, GRH + 8)));
	run(a, work(a, SEND, 9), SUCCESS);
	run(a, to(work(a, SEND, 1), a->ah, b->qp->qp_num, QKEY + 1), SUCCESS);
	FOR_EACH(qpn, 0, b->qp->qp_num ^ 0x100, MULTICAST_QPN)
		run(a, to(work(a, SEND, 2), a->ah, qpn, QKEY), SUCCESS);
	run(a, work(a, SEND, 8), SUCCESS);
	EQUAL(expect(b, 1, SUCCESS).byte_len, GRH + 8);

	struct ibv_port_attr port;
	OK(ibv_query_port(far, 1, &port));
	EQUAL(port.qkey_viol_cntr, 1);
}

TRAFFIC_CASE(a_datagram_is_not_kept_for_a_later_receive)
{
	PAIR(.type = UD);
	run(a, work(a, SEND, 8), SUCCESS);
	/* Both directions share one link, so this arrives after it. */
	expect_working(b);
	receive(b, 1);
	expect_nothing(b);
}

TRAFFIC_CASE(the_top_bit_of_a_qkey_stands_for_the_senders_own)
{
	PAIR(.type = UD);
	a->attr.qkey = b->attr.qkey = 0x7654321;
	OK(ibv_modify_qp(a->qp, &a->attr, IBV_QP_QKEY));
	OK(ibv_modify_qp(b->qp, &b->attr, IBV_QP_QKEY));
	EQUAL(query(a).qkey, 0x7654321);
	receive(b, 1);
	run(a, work(a, SEND, 1), SUCCESS);
	run(a, to(work(a, SEND, 2), a->ah, b->qp->qp_num, 0x80000000), SUCCESS);
	EQUAL(expect(b, 1, SUCCESS).byte_len, GRH + 2);

	/* As a QP's own key, it takes CAP_NET_RAW. */
	a->attr.qkey = 0x80010000;
	EQUAL(ibv_modify_qp(a->qp, &a->attr, IBV_QP_QKEY), EPERM);
}

TRAFFIC_CASE(a_request_needs_an_address_handle_of_any_pd_while_it_is_posted)
{
	PAIR(.type = UD);
	EQUAL(try_post(a, to(work(a, SEND, 8), NULL, b->qp->qp_num, QKEY)), EINVAL);
	struct ibv_ah *ah = MADE(ibv_create_ah(MADE(ibv_alloc_pd(near)), &a->attr.ah_attr));
	advance(a, IBV_QPS_SQD);
	post(a, to(work(a, SEND, 8), ah, b->qp->qp_num, QKEY));
	OK(ibv_destroy_ah(ah));
	receive(b, 1);
	OK(modify(a, IBV_QPS_RTS, 0));
	expect(b, 1, SUCCESS);
}

CASE(only_ud_attaches_and_only_to_a_group)
{
	union ibv_gid group = gid_of("::ffff:239.77.0.1"), other = gid_of("ff0e::77"), unicast = own_address().grh.dgid;
	FOR_EACH(type, RC, UC)
		EQUAL(ibv_attach_mcast(new_side(near, SHAPE(.type = type))->qp, &group, 0), EINVAL);
	struct side *a = new_side(near, SHAPE(.type = UD));
	EQUAL(ibv_attach_mcast(a->qp, &unicast, 0), EINVAL);
	EQUAL(ibv_detach_mcast(a->qp, &group, 0), EINVAL);
	OK(ibv_attach_mcast(a->qp, &group, 0));
	OK(ibv_attach_mcast(a->qp, &group, 0));
	EQUAL(ibv_detach_mcast(a->qp, &other, 0), EINVAL);
	EQUAL(ibv_destroy_qp(a->qp), EBUSY);
	OK(ibv_detach_mcast(a->qp, &group, 0));
	EQUAL(ibv_detach_mcast(a->qp, &group, 0), EINVAL);
	free_side(a);
}

TRAFFIC_CASE(each_member_of_a_group_gets_one_copy)
{
	PAIR(.type = UD);
	struct side *leaver = new_pair(SHAPE(.type = UD), SHAPE(.type = UD));
	struct ibv_ah_attr attr = own_address();
	attr.grh.dgid = gid_of("::ffff:239.77.0.1");
	struct work shout = to(unsignalled(work(a, SEND, 8)), MADE(ibv_create_ah(a->pd, &attr)), MULTICAST_QPN, QKEY);
	struct side *members[] = { a, b, b, leaver };
	for (size_t i = 0; i < COUNT(members); i++) {
		OK(ibv_attach_mcast(members[i]->qp, &attr.grh.dgid, 0));
		OK(try_receive(members[i], 1, range(members[i], PAGE, PAGE)));
		OK(try_receive(members[i], 1, range(members[i], PAGE, PAGE)));
	}
	for (int round = 0; round < 2; round++) {
		post(a, shout);
		EQUAL(expect(b, 1, SUCCESS).src_qp, a->qp->qp_num);
		expect(a, 1, SUCCESS);
		if (round == 0) {
			expect(leaver, 1, SUCCESS);
			OK(ibv_detach_mcast(leaver->qp, &attr.grh.dgid, 0));
		}
	}
	expect_nothing(b);
	expect_nothing(leaver);
	expect_working(leaver);
}
