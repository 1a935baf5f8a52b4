/* The RC workload on libibverbs: `peer BATCH ROUNDS [QPS [PAUSE]]` prints how many messages it carried.
 *
 * It uses the first two RDMA devices, whose ports must share an IPv4 subnet. Each has QPS QPs on one
 * CQ, and in a round each QP takes a turn. Every call into the library that the traffic needs is
 * inside measured_turn; the work requests are built once, outside it.
 *
 * It polls only when the completions are already waiting, and fails if they were not. With PAUSE it
 * gives them only that many microseconds, and after each further pause polls for any that are late.
 */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
	MESSAGE_LEN = 64,
	MAX_BATCH = 32,
	MAX_QPS = 1000,
	DEPTH = 128,
	MIN_CQ_ENTRIES = 8192,
	PORT = 1,
	/* Far longer than the software NICs take to carry a batch, and then each further QP's. */
	SETTLE_MICROSECONDS = 100000,
	MICROSECONDS_PER_QP = 3000,
	WARM_UP_SECONDS = 2,
	MAX_LATE_POLLS = 10000,
};

struct host {
	struct ibv_context *context;
	struct ibv_cq *cq;
	/* The one of qps whose turn it is. */
	struct ibv_qp *qp;
	struct ibv_gid_entry gid;
	char buffers[2][MAX_BATCH][MESSAGE_LEN];
	struct ibv_sge segments[2][MAX_BATCH];
	struct ibv_send_wr sends[MAX_BATCH];
	struct ibv_recv_wr receives[MAX_BATCH];
	struct ibv_wc completions[MAX_BATCH + 1];
	struct ibv_qp *qps[MAX_QPS];
};

/* Reaps the last batch and posts the next. Returns how many completions it reaped, or -1. */
__attribute__((noipa)) static int measured_turn(struct host *host, int expected)
{
	struct ibv_recv_wr *refused_receive;
	struct ibv_send_wr *refused_send;
	int reaped = ibv_poll_cq(host->cq, expected, host->completions);

	if (ibv_post_recv(host->qp, host->receives, &refused_receive) ||
	    ibv_post_send(host->qp, host->sends, &refused_send))
		return -1;
	return reaped;
}

static void require(int holds, const char *step)
{
	if (!holds) {
		fprintf(stderr, "peer: failed at: %s\n", step);
		exit(1);
	}
}

static void find_ipv4_gid(struct host *host)
{
	static const uint8_t mapped[12] = { [10] = 0xff, [11] = 0xff };

	for (int index = 0;; index++) {
		require(index < 16, "finding an IPv4 RoCEv2 GID");
		if (!ibv_query_gid_ex(host->context, PORT, index, &host->gid, 0) &&
		    host->gid.gid_type == IBV_GID_TYPE_ROCE_V2 &&
		    !memcmp(host->gid.gid.raw, mapped, sizeof(mapped)))
			return;
	}
}

static void build_requests(struct host *host, uint32_t key, int batch)
{
	for (int at = 0; at < batch; at++) {
		int last = at == batch - 1;

		for (int side = 0; side < 2; side++)
			host->segments[side][at] =
				(struct ibv_sge){ (uintptr_t)host->buffers[side][at], MESSAGE_LEN, key };
		host->sends[at] = (struct ibv_send_wr){
			.next = last ? NULL : &host->sends[at + 1],
			.sg_list = &host->segments[0][at],
			.num_sge = 1,
			.opcode = IBV_WR_SEND,
			.send_flags = last ? IBV_SEND_SIGNALED : 0,
		};
		host->receives[at] = (struct ibv_recv_wr){
			.next = last ? NULL : &host->receives[at + 1],
			.sg_list = &host->segments[1][at],
			.num_sge = 1,
		};
	}
}

static void open_host(struct host *host, struct ibv_device *device, int batch, int qps)
{
	host->context = ibv_open_device(device);
	require(!!host->context, "opening a device");
	find_ipv4_gid(host);
	struct ibv_pd *pd = ibv_alloc_pd(host->context);
	int entries = 2 * qps * (batch + 1);
	host->cq = ibv_create_cq(host->context, entries > MIN_CQ_ENTRIES ? entries : MIN_CQ_ENTRIES,
				 NULL, NULL, 0);
	require(pd && host->cq, "creating a PD and a CQ");
	struct ibv_mr *region =
		ibv_reg_mr(pd, host->buffers, sizeof(host->buffers), IBV_ACCESS_LOCAL_WRITE);
	struct ibv_qp_init_attr shape = {
		.send_cq = host->cq,
		.recv_cq = host->cq,
		.cap = { .max_send_wr = DEPTH, .max_recv_wr = DEPTH, .max_send_sge = 1, .max_recv_sge = 1 },
		.qp_type = IBV_QPT_RC,
	};
	require(!!region, "registering memory");
	for (int at = 0; at < qps; at++) {
		struct ibv_qp_init_attr asked = shape;

		host->qps[at] = ibv_create_qp(pd, &asked);
		require(!!host->qps[at], "creating a QP");
	}
	build_requests(host, region->lkey, batch);
}

static void connect_host(struct host *host, const struct host *peer)
{
	static const struct {
		enum ibv_qp_state state;
		int fields;
	} steps[] = {
		{ IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS },
		{ IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				       IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER },
		{ IBV_QPS_RTS, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
				       IBV_QP_MAX_QP_RD_ATOMIC },
	};
	struct ibv_qp_attr settings = {
		.port_num = PORT,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = peer->qp->qp_num,
		.max_dest_rd_atomic = 1,
		.max_rd_atomic = 1,
		.min_rnr_timer = 12,
		.timeout = 18,
		.retry_cnt = 7,
		.rnr_retry = 7,
		.ah_attr = {
			.is_global = 1,
			.port_num = PORT,
			.grh = { .dgid = peer->gid.gid, .sgid_index = host->gid.gid_index, .hop_limit = 64 },
		},
	};

	for (size_t step = 0; step < sizeof(steps) / sizeof(*steps); step++) {
		settings.qp_state = steps[step].state;
		require(!ibv_modify_qp(host->qp, &settings, IBV_QP_STATE | steps[step].fields),
			"connecting a QP");
	}
}

/* Starts the traffic with a batch of receives to spare, so that no send ever finds none. */
static void prime(struct host hosts[2])
{
	struct ibv_recv_wr *refused_receive;
	struct ibv_send_wr *refused_send;

	for (int at = 0; at < 4; at++)
		require(!ibv_post_recv(hosts[at % 2].qp, hosts[at % 2].receives, &refused_receive),
			"posting receives");
	for (int at = 0; at < 2; at++)
		require(!ibv_post_send(hosts[at].qp, hosts[at].sends, &refused_send), "posting sends");
}

static void give_turn(struct host hosts[2], int qp)
{
	for (int at = 0; at < 2; at++)
		hosts[at].qp = hosts[at].qps[qp];
}

static void take_turn(struct host *host, int expected, int pause)
{
	int reaped = measured_turn(host, expected);

	for (int polls = 0; pause && reaped >= 0 && reaped < expected; polls++) {
		usleep(pause);
		int late = ibv_poll_cq(host->cq, expected - reaped, host->completions + reaped);
		require(late >= 0 && polls < MAX_LATE_POLLS, "polling for late completions");
		reaped += late;
	}
	require(reaped == expected, "finding every completion waiting");
	for (int at = 0; at < expected; at++)
		require(host->completions[at].status == IBV_WC_SUCCESS, "completing with success");
}

int main(int count, char **arguments)
{
	static struct host hosts[2];
	int device_count = 0;

	require(count >= 3 && count <= 5, "reading the arguments BATCH ROUNDS [QPS [PAUSE]]");
	int batch = atoi(arguments[1]), rounds = atoi(arguments[2]);
	int qps = count > 3 ? atoi(arguments[3]) : 1, pause = count > 4 ? atoi(arguments[4]) : 0;
	require(batch >= 1 && batch <= MAX_BATCH && rounds >= 1 && qps >= 1 && qps <= MAX_QPS && pause >= 0,
		"checking the arguments");
	struct ibv_device **devices = ibv_get_device_list(&device_count);
	require(device_count >= 2, "finding two RDMA devices");

	for (int at = 0; at < 2; at++)
		open_host(&hosts[at], devices[at], batch, qps);
	for (int qp = 0; qp < qps; qp++) {
		give_turn(hosts, qp);
		for (int at = 0; at < 2; at++)
			connect_host(&hosts[at], &hosts[1 - at]);
		prime(hosts);
	}
	/* valgrind is slow with code that it meets for the first time. */
	sleep(WARM_UP_SECONDS);
	for (int round = 0; round < rounds; round++) {
		usleep(pause ? pause : SETTLE_MICROSECONDS + (qps - 1) * MICROSECONDS_PER_QP);
		for (int qp = 0; qp < qps; qp++) {
			give_turn(hosts, qp);
			for (int at = 0; at < 2; at++)
				take_turn(&hosts[at], batch + 1, pause);
		}
	}
	/* So that the last round is carried too. */
	usleep(SETTLE_MICROSECONDS);
	printf("%d\n", rounds * qps * 2 * batch);
	return 0;
}
