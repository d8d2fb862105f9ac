/*
 * cm serve HOST PORT        accepts connections and echoes their messages, until its input ends
 * cm serve HOST PORT OTHER  also listens on the OTHER port, but never looks at its requests
 * cm dial HOST PORT         makes one connection; each line of input, "ping" or "disconnect", acts on it
 * cm cycle HOST PORT COUNT  connects and disconnects COUNT times
 * cm crowd HOST PORT COUNT  holds COUNT connections at once
 * cm node                   listens, dials and keeps its connections busy, as its input says: see node.c
 * cm CHECK HOST             checks one part of librdmacm's interface
 * cm late ARGUMENTS         first makes a call that must fail, and waits for a line of input
 */
#include "cm.h"

static const struct {
	const char *name;
	check *run;
} checks[] = {
	{ "ports", check_ports },
	{ "addresses", check_addresses },
	{ "ib_addresses", check_ib_addresses },
	{ "backlog", check_backlog },
	{ "parameters", check_parameters },
	{ "rejection", check_rejection },
	{ "withdrawal", check_withdrawal },
	{ "last_message", check_last_message },
	{ "own_qp", check_own_qp },
	{ "datagrams", check_datagrams },
	{ "multicast", check_multicast },
	{ "channels", check_channels },
	{ "interruption", check_interruption },
	{ "fork", check_fork },
#ifdef HAVE_USER_EVENTS
	{ "user_events", check_user_events },
#endif
};

int main(int argc, char **argv)
{
	setlinebuf(stdout);
	if (argc > 1 && !strcmp(argv[1], "late")) {
		CHECK(rdma_bind_addr(new_id(new_channel(), RDMA_PS_TCP), address("::", 0)));
		pause_at("failed");
		argc--, argv++;
	}
	for (size_t i = 0; i < sizeof checks / sizeof *checks; i++) {
		if (argc == 3 && !strcmp(argv[1], checks[i].name)) {
			checks[i].run(argv[2]);
			return 0;
		}
	}
	if (argc == 2 && !strcmp(argv[1], "node"))
		node();
	else if (argc == 4 && !strcmp(argv[1], "serve"))
		serve(argv[2], atoi(argv[3]));
	else if (argc == 5 && !strcmp(argv[1], "serve") && listening(new_id(new_channel(), RDMA_PS_TCP), argv[2], atoi(argv[4]), 1))
		serve(argv[2], atoi(argv[3]));
	else if (argc == 4 && !strcmp(argv[1], "dial"))
		dial(argv[2], atoi(argv[3]));
	else if (argc == 5 && !strcmp(argv[1], "cycle"))
		cycle(argv[2], atoi(argv[3]), atoi(argv[4]));
	else if (argc == 5 && !strcmp(argv[1], "crowd"))
		crowd(argv[2], atoi(argv[3]), atoi(argv[4]));
	else
		CHECK(!"a known command");
	return 0;
}
