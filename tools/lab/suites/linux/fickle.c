/*
 * Does what no stock tool does: posts to a QP in RESET, and then, with the QP connected to itself,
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

int main(int argc, char **argv)
{
	REQUIRE(argc == 3);
	struct ibv_context *context = open_device(argv[1]);
	struct ibv_send_wr early = { .opcode = IBV_WR_SEND }, *bad;
	int gid_index = atoi(argv[2]);

	REQUIRE(context);
	create_qp(context);
	printf("posting in RESET: %d\n", ibv_post_send(qp, &early, &bad));
	REQUIRE(!ibv_destroy_qp(qp));

	create_qp(context);
	struct address own = { .qpn = qp->qp_num };
	REQUIRE(!ibv_query_gid(context, PORT, gid_index, &own.gid));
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
