/*
 * Does what no stock tool does: posts to a QP in RESET, and then, with another connected to itself,
 * resizes its CQ and drains its send queue.
 *
 * Usage: fickle DEVICE GID_INDEX
 */
#include "qp.h"

/* Enough to go round each size of CQ. */
enum { ROUNDS = 40 };

static void enter(enum ibv_qp_state state)
{
	struct ibv_qp_attr attr = { .qp_state = state };

	REQUIRE(!ibv_modify_qp(qp, &attr, IBV_QP_STATE));
}

/* With a UD QP: on an RC one, libbnxt_re divides by the path MTU, which is still 0. */
static void post_in_reset(struct address to, int gid_index)
{
	struct ibv_qp_init_attr shape = {
		.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_UD,
		.cap = { .max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1 },
	};
	struct ibv_ah_attr path = {
		.is_global = 1, .port_num = PORT,
		.grh = { .dgid = to.gid, .sgid_index = gid_index, .hop_limit = 1 },
	};
	struct ibv_qp *fresh = ibv_create_qp(qp->pd, &shape);
	struct ibv_send_wr early = { .opcode = IBV_WR_SEND, .sg_list = &sge, .num_sge = 1 }, *bad;

	REQUIRE(fresh);
	REQUIRE(early.wr.ud.ah = ibv_create_ah(qp->pd, &path));
	printf("posting in RESET: %d\n", ibv_post_send(fresh, &early, &bad));
	REQUIRE(!ibv_destroy_qp(fresh));
}

int main(int argc, char **argv)
{
	REQUIRE(argc == 3);
	struct ibv_context *context = open_device(argv[1]);
	int gid_index = atoi(argv[2]);

	REQUIRE(context);
	create_qp(context);
	struct address own = { .qpn = qp->qp_num };
	REQUIRE(!ibv_query_gid(context, PORT, gid_index, &own.gid));
	post_in_reset(own, gid_index);
	connect_qp(own, gid_index);
	for (int entries = 8 * DEPTH; entries >= 2 * DEPTH; entries /= 2) {
		expect(1, IBV_WC_SUCCESS, IBV_WC_SUCCESS);
		REQUIRE(!ibv_resize_cq(cq, entries));
		for (int round = 0; round < ROUNDS; round++)
			expect(DEPTH, IBV_WC_SUCCESS, IBV_WC_SUCCESS);
		enter(IBV_QPS_SQD);
		enter(IBV_QPS_RTS);
	}
	return 0;
}
