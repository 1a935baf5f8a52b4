/*
 * Talks to an ibv_rc_pingpong server, kills it, and goes on sending. The stock tools stop at
 * their first error, so they cannot show that flushes follow it.
 *
 * Usage: survivor DEVICE GID_INDEX SERVER_ADDRESS SERVER_PORT SERVER_PID
 */
#include <arpa/inet.h>
#include <signal.h>

#include "qp.h"

/* The server's protocol is one line of hexadecimal each way, LID:QPN:PSN:GID, and then "done". */
static struct address exchange(const char *host, int port, struct address own)
{
	struct sockaddr_in server = { .sin_family = AF_INET, .sin_port = htons(port) };
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	char line[sizeof "0000:000000:000000:" + 2 * sizeof own.gid];
	int gid_at = snprintf(line, sizeof line, "0000:%06x:%06x:", own.qpn, own.psn);
	struct address peer;

	for (size_t i = 0; i < sizeof own.gid; i++)
		sprintf(line + gid_at + 2 * i, "%02x", own.gid.raw[i]);
	REQUIRE(inet_pton(AF_INET, host, &server.sin_addr) == 1);
	REQUIRE(connect(fd, (struct sockaddr *)&server, sizeof server) == 0);
	REQUIRE(write(fd, line, sizeof line) == sizeof line);
	REQUIRE(recv(fd, line, sizeof line, MSG_WAITALL) == sizeof line);
	REQUIRE(write(fd, "done", sizeof "done") == sizeof "done");
	REQUIRE(sscanf(line, "%*x:%x:%x:", &peer.qpn, &peer.psn) == 2);
	for (size_t i = 0; i < sizeof peer.gid; i++)
		REQUIRE(sscanf(line + gid_at + 2 * i, "%2hhx", &peer.gid.raw[i]) == 1);
	return peer;
}

int main(int argc, char **argv)
{
	REQUIRE(argc == 6);
	struct ibv_context *context = open_device(argv[1]);
	int gid_index = atoi(argv[2]);
	pid_t server = atoi(argv[5]);

	REQUIRE(context && server > 1);
	create_qp(context);
	struct address own = { .qpn = qp->qp_num };
	REQUIRE(!ibv_query_gid(context, PORT, gid_index, &own.gid));
	connect_qp(exchange(argv[3], atoi(argv[4]), own), gid_index);
	expect(1, IBV_WC_SUCCESS, IBV_WC_SUCCESS);

	REQUIRE(!kill(server, SIGKILL));
	while (!kill(server, 0))
		usleep(NAP_US);
	expect(DEPTH, IBV_WC_RETRY_EXC_ERR, IBV_WC_WR_FLUSH_ERR);
	return 0;
}
