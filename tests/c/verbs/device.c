/* The device, its port, and what it does not support. */
#include "verbs.h"

#include <dirent.h>
#include <endian.h>
#include <fcntl.h>
#include <net/if.h>

CASE(the_device_has_one_identity)
{
	int count = 0;
	struct ibv_device **devices = MADE(ibv_get_device_list(&count));
	CHECK(count == 1 && !devices[1]);
	CHECK(!strcmp(ibv_get_device_name(devices[0]), "softverbs0"));
	EQUAL(devices[0]->node_type, IBV_NODE_CA);
	EQUAL(devices[0]->transport_type, IBV_TRANSPORT_IB);

	struct ibv_device_attr attr;
	OK(ibv_query_device(far, &attr));
	CHECK(attr.node_guid && attr.node_guid == ibv_get_device_guid(devices[0]));
	EQUAL(attr.node_guid, device.orig_attr.node_guid);
	EQUAL(attr.device_cap_flags, device.orig_attr.device_cap_flags);
	EQUAL(attr.phys_port_cnt, 1);
	EQUAL(ibv_query_device_ex(near, &(struct ibv_query_device_ex_input){ .comp_mask = 1 }, &device), EINVAL);
}

CASE(what_works_is_advertised)
{
	FOR_EACH(flag, IBV_DEVICE_BAD_PKEY_CNTR, IBV_DEVICE_BAD_QKEY_CNTR, IBV_DEVICE_PORT_ACTIVE_EVENT,
		 IBV_DEVICE_RC_RNR_NAK_GEN, IBV_DEVICE_SRQ_RESIZE, IBV_DEVICE_MEM_WINDOW, IBV_DEVICE_MEM_WINDOW_TYPE_2B,
		 IBV_DEVICE_MEM_MGT_EXTENSIONS)
		CHECK(device.orig_attr.device_cap_flags & flag);
	CHECK(device.orig_attr.atomic_cap != IBV_ATOMIC_NONE);
	CHECK(device.max_dm_size && device.completion_timestamp_mask && device.hca_core_clock);
	EQUAL(device.odp_caps.general_caps, IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT);
	FOR_EACH(flag, IBV_ODP_SUPPORT_SEND, IBV_ODP_SUPPORT_RECV, IBV_ODP_SUPPORT_WRITE, IBV_ODP_SUPPORT_READ,
		 IBV_ODP_SUPPORT_ATOMIC, IBV_ODP_SUPPORT_SRQ_RECV)
		CHECK(device.odp_caps.per_transport_caps.rc_odp_caps & flag);
}

CASE(what_is_unsupported_is_not_advertised)
{
	FOR_EACH(flag, IBV_DEVICE_RESIZE_MAX_WR, IBV_DEVICE_AUTO_PATH_MIG, IBV_DEVICE_XRC, IBV_DEVICE_RAW_MULTI,
		 IBV_DEVICE_UD_IP_CSUM, IBV_DEVICE_RC_IP_CSUM, IBV_DEVICE_RAW_IP_CSUM, IBV_DEVICE_MANAGED_FLOW_STEERING,
		 IBV_DEVICE_MEM_WINDOW_TYPE_2A, IBV_DEVICE_N_NOTIFY_CQ)
		CHECK(!((device.orig_attr.device_cap_flags | device.device_cap_flags_ex) & flag));
	FOR_EACH(capability, device.tso_caps.max_tso, device.rss_caps.max_rwq_indirection_tables, device.max_wq_type_rq,
		 device.packet_pacing_caps.qp_rate_limit_max, device.raw_packet_caps, device.tm_caps.max_num_tags,
		 device.cq_mod_caps.max_cq_count, device.xrc_odp_caps, device.orig_attr.max_raw_ethy_qp,
		 device.orig_attr.max_ee, device.orig_attr.max_fmr)
		EQUAL(capability, 0);
}

CASE(unsupported_objects_are_refused)
{
	struct side *a = new_side(near, SHAPE(.type = UD));
	struct ibv_xrcd_init_attr xrcd = { IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT };
	REFUSED(ibv_open_xrcd(near, &xrcd), EOPNOTSUPP);
	REFUSED(ibv_open_qp(near, &(struct ibv_qp_open_attr){ .qp_num = a->qp->qp_num }), EOPNOTSUPP);
	REFUSED(ibv_create_flow(a->qp, &(struct ibv_flow_attr){ .size = sizeof(struct ibv_flow_attr), .port = 1 }),
		EOPNOTSUPP);
	REFUSED(ibv_create_flow_action_esp(near, &(struct ibv_flow_action_esp_attr){ 0 }), EOPNOTSUPP);
	REFUSED(ibv_create_counters(near, &(struct ibv_counters_init_attr){ 0 }), EOPNOTSUPP);
	REFUSED(ibv_create_wq(near, &(struct ibv_wq_init_attr){ .max_wr = 1, .pd = a->pd, .cq = a->cq }), EOPNOTSUPP);
	REFUSED(ibv_create_rwq_ind_table(near, &(struct ibv_rwq_ind_table_init_attr){ 0 }), EOPNOTSUPP);
	REFUSED(ibv_alloc_null_mr(a->pd), EOPNOTSUPP);
	REFUSED(ibv_reg_dmabuf_mr(a->pd, 0, PAGE, 0, -1, 0), EOPNOTSUPP);
	REFUSED(ibv_import_pd(far, a->pd->handle), EOPNOTSUPP);
	REFUSED(ibv_import_mr(a->pd, a->mr->handle), EOPNOTSUPP);
	REFUSED(ibv_import_dm(near, 1), EOPNOTSUPP);
	CHECK(!ibv_import_device(dup(near->cmd_fd)));

	FOR_EACH(type, IBV_QPT_RAW_PACKET, IBV_QPT_XRC_SEND, IBV_QPT_XRC_RECV, IBV_QPT_DRIVER) {
		struct ibv_qp_init_attr init = small_qp(a->cq);
		init.qp_type = type;
		REFUSED(ibv_create_qp(a->pd, &init), EOPNOTSUPP);
	}
	FOR_EACH(type, IBV_SRQT_XRC, IBV_SRQT_TM) {
		struct ibv_srq_init_attr_ex init = { .attr = { 1, 1 }, .srq_type = type, .pd = a->pd, .cq = a->cq };
		init.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_CQ;
		REFUSED(ibv_create_srq_ex(near, &init), EOPNOTSUPP);
	}
}

CASE(unsupported_changes_are_refused)
{
	PAIR();
	struct ibv_srq *srq = new_srq(a->pd, 1);
	struct ibv_ops_wr *bad, tag = { .opcode = IBV_WR_TAG_SYNC };
	EQUAL(ibv_post_srq_ops(srq, &tag, &bad), EOPNOTSUPP);
	EQUAL(ibv_get_srq_num(srq, &(uint32_t){ 0 }), EOPNOTSUPP);
	EQUAL(ibv_modify_cq(a->cq, &(struct ibv_modify_cq_attr){ IBV_CQ_ATTR_MODERATE, { 4, 4 } }), EOPNOTSUPP);
	EQUAL(ibv_modify_qp_rate_limit(a->qp, &(struct ibv_qp_rate_limit_attr){ .rate_limit = 1000 }), EOPNOTSUPP);
	EQUAL(ibv_query_ece(a->qp, &(struct ibv_ece){ 0 }), EOPNOTSUPP);
	EQUAL(ibv_set_ece(a->qp, &(struct ibv_ece){ .vendor_id = 1 }), EOPNOTSUPP);
	a->attr.alt_ah_attr = own_address();
	a->attr.alt_port_num = 1;
	EQUAL(modify(a, IBV_QPS_RTS, IBV_QP_ALT_PATH), EOPNOTSUPP);
}

CASE(there_is_one_ethernet_port)
{
	struct ibv_port_attr port;
	OK(ibv_query_port(near, 1, &port));
	EQUAL(port.state, IBV_PORT_ACTIVE);
	EQUAL(port.link_layer, IBV_LINK_LAYER_ETHERNET);
	EQUAL(port.active_mtu, IBV_MTU_4096);
	EQUAL(port.max_msg_sz, 1u << 31);
	EQUAL(port.lid, 0);
	CHECK(port.flags & IBV_QPF_GRH_REQUIRED);
	FOR_EACH(number, 0, 2, 255) {
		EQUAL(ibv_query_port(near, number, &port), EINVAL);
		CHECK(ibv_query_gid(near, number, 0, &(union ibv_gid){ 0 }));
		EQUAL(ibv_query_gid_ex(near, number, 0, &(struct ibv_gid_entry){ 0 }, 0), EINVAL);
		CHECK(ibv_query_pkey(near, number, 0, &(__be16){ 0 }));
	}
}

CASE(there_is_one_partition)
{
	__be16 pkey;
	EQUAL(device.orig_attr.max_pkeys, 1);
	OK(ibv_query_pkey(near, 1, 0, &pkey));
	EQUAL(pkey, 0xffff);
	EQUAL(ibv_query_pkey(near, 1, 1, &pkey), -1);
	EQUAL(ibv_get_pkey_index(near, 1, 0xffff), 0);
	EQUAL(ibv_get_pkey_index(near, 1, htobe16(0x8001)), -1);
}

CASE(the_three_ways_to_read_gids_agree)
{
	struct ibv_port_attr port;
	OK(ibv_query_port(near, 1, &port));
	struct ibv_gid_entry table[port.gid_tbl_len], entry;
	int used = ibv_query_gid_table(near, table, port.gid_tbl_len, 0);
	CHECK(used >= 2 && used < port.gid_tbl_len);
	for (int index = 0; index < port.gid_tbl_len; index++) {
		note("index %d", index);
		union ibv_gid gid;
		OK(ibv_query_gid(near, 1, index, &gid));
		EQUAL(ibv_query_gid_ex(near, 1, index, &entry, 0), index < used ? 0 : ENODATA);
		EQUAL(all_are(gid.raw, sizeof(gid), 0), index >= used);
		if (index >= used)
			continue;
		CHECK(!memcmp(&entry, &table[index], sizeof(entry)) && !memcmp(&entry.gid, &gid, sizeof(gid)));
		CHECK(entry.gid_index == (uint32_t)index && entry.port_num == 1 && entry.gid_type == IBV_GID_TYPE_ROCE_V2);
		CHECK(if_indextoname(entry.ndev_ifindex, (char[IF_NAMESIZE]){ 0 }));
	}
	CHECK(ibv_query_gid(near, 1, port.gid_tbl_len, &entry.gid));
	EQUAL(ibv_query_gid_ex(near, 1, port.gid_tbl_len, &entry, 0), EINVAL);
	EQUAL(ibv_query_gid_ex(near, 1, 0, &entry, 1), EINVAL);
	EQUAL(ibv_query_gid_table(near, table, used - 1, 0), -EINVAL);
	EQUAL(ibv_query_gid_table(near, table, used, 1), -EINVAL);
}

static int open_descriptors(void)
{
	int count = 0;
	DIR *folder = MADE(opendir("/proc/self/fd"));
	while (readdir(folder))
		count++;
	closedir(folder);
	return count;
}

CASE(a_closed_context_leaves_no_descriptor)
{
	int before = open_descriptors();
	for (int round = 0; round < 20; round++) {
		struct ibv_context *context = open_context();
		free_side(new_side(context, SHAPE(.with_channel = true)));
		OK(ibv_close_device(context));
	}
	EQUAL(open_descriptors(), before);
}

TRAFFIC_CASE(closing_a_context_ends_what_it_still_owns)
{
	struct ibv_context *context = open_context();
	UNLIKE_PAIR(SHAPE(.impatient = true), SHAPE(.pd = MADE(ibv_alloc_pd(context))));
	struct work write = work(a, WRITE, 8);
	OK(ibv_close_device(context));
	run(a, write, RETRY_EXC_ERR);
	CHECK(untouched(b));
}

TRAFFIC_CASE(the_device_opens_again_after_its_last_context_closed)
{
	for (int round = 0; round < 3; round++) {
		OK(ibv_close_device(near));
		OK(ibv_close_device(far));
		near = open_context();
		far = open_context();
		PAIR();
		expect_working(a);
	}
}
