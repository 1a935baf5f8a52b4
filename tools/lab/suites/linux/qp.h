/* One RC QP with its CQ and buffer, for the programs of this suite. */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { PORT = 1, DEPTH = 4, MESSAGE = 64, ACK_TIMEOUT = 14, RETRIES = 7, NAP_US = 1000 };
/* Work request ids count up from these. */
enum { SEND = 100, RECEIVE = 200 };

#define REQUIRE(condition) \
	do { \
		if (!(condition)) { \
			fprintf(stderr, "line %d: not true: %s\n", __LINE__, #condition); \
			exit(1); \
		} \
	} while (0)

struct address {
	unsigned qpn, psn;
	union ibv_gid gid;
};

static char buffer[MESSAGE];
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static struct ibv_sge sge = { .length = MESSAGE };

static struct ibv_context *open_device(const char *name)
{
	struct ibv_device **device = ibv_get_device_list(NULL);

	REQUIRE(device);
	while (*device && strcmp(ibv_get_device_name(*device), name))
		device++;
	REQUIRE(*device);
	return ibv_open_device(*device);
}

static void create_qp(struct ibv_context *context)
{
	struct ibv_pd *pd = ibv_alloc_pd(context);
	REQUIRE(pd);
	struct ibv_mr *mr = ibv_reg_mr(pd, buffer, MESSAGE, IBV_ACCESS_LOCAL_WRITE);
	REQUIRE(mr);
	sge.addr = (uintptr_t)buffer;
	sge.lkey = mr->lkey;
	REQUIRE(cq = ibv_create_cq(context, 4 * DEPTH, NULL, NULL, 0));
	struct ibv_qp_init_attr shape = {
		.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .sq_sig_all = 1,
		.cap = { .max_send_wr = DEPTH + 1, .max_recv_wr = DEPTH + 1,
			 .max_send_sge = 1, .max_recv_sge = 1 },
	};
	REQUIRE(qp = ibv_create_qp(pd, &shape));
}

static void connect_qp(struct address peer, int gid_index)
{
	struct ibv_qp_attr attr = {
		.port_num = PORT, .path_mtu = IBV_MTU_1024, .dest_qp_num = peer.qpn,
		.rq_psn = peer.psn, .max_dest_rd_atomic = 1, .max_rd_atomic = 1,
		.timeout = ACK_TIMEOUT, .retry_cnt = RETRIES, .rnr_retry = RETRIES,
		.ah_attr = { .is_global = 1, .port_num = PORT,
			     .grh = { .dgid = peer.gid, .sgid_index = gid_index, .hop_limit = 1 } },
	};

	attr.qp_state = IBV_QPS_INIT;
	REQUIRE(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
			       IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	REQUIRE(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU |
			       IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
			       IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	REQUIRE(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
			       IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

/* Posts that many receives and sends, and requires that they complete in order: the first send
 * with `first`, and all the others with `rest`. */
static void expect(int count, enum ibv_wc_status first, enum ibv_wc_status rest)
{
	struct ibv_recv_wr receives[DEPTH], *bad_receive;
	struct ibv_send_wr sends[DEPTH], *bad_send;
	uint64_t next_send = SEND, next_receive = RECEIVE;

	for (int i = 0; i < count; i++) {
		int more = i + 1 < count;

		receives[i] = (struct ibv_recv_wr){ .wr_id = RECEIVE + i, .sg_list = &sge,
			.num_sge = 1, .next = more ? &receives[i + 1] : NULL };
		sends[i] = (struct ibv_send_wr){ .wr_id = SEND + i, .sg_list = &sge, .num_sge = 1,
			.opcode = IBV_WR_SEND, .next = more ? &sends[i + 1] : NULL };
	}
	REQUIRE(!ibv_post_recv(qp, receives, &bad_receive));
	REQUIRE(!ibv_post_send(qp, sends, &bad_send));
	for (int done = 0; done < 2 * count; done++) {
		struct ibv_wc wc;
		int polled;

		while (!(polled = ibv_poll_cq(cq, 1, &wc)))
			usleep(NAP_US);
		REQUIRE(polled == 1);
		printf("%s %d: %s\n", wc.wr_id < RECEIVE ? "send" : "receive",
		       (int)(wc.wr_id % SEND), ibv_wc_status_str(wc.status));
		REQUIRE(wc.wr_id == (wc.wr_id < RECEIVE ? next_send++ : next_receive++));
		REQUIRE(wc.status == (wc.wr_id == SEND ? first : rest));
		REQUIRE(first == rest || done > 0 || wc.wr_id == SEND);
	}
}
