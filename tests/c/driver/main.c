#include "driver.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

static const char usage[] =
	"usage: driver [-d DEVICE] [-p TCP_PORT] target\n"
	"       driver [-d DEVICE] [-p TCP_PORT] initiator TARGET_ADDRESS CASE...\n"
	"       driver [-d DEVICE] gid-index OWN_ADDRESS\n"
	"\n"
	"Each case gets new QPs, and both ends check every completion and every byte. It prints a line that starts\n"
	"with ok, skip (a device lacks something) or FAIL, which ends the run. A case is KEY=VALUE,KEY=VALUE...:\n"
	"  qp      rc uc ud\n"
	"  op      send send-imm send-inv write write-imm read compare-swap fetch-add atomic-write flush\n"
	"  fault   no-receive late-receive short-receive bad-rkey out-of-bounds wrong-qkey\n"
	"  numbers mtu size count offset sges inline window psn timeout tclass hops lenient\n";

static void run_case(const struct device *device, const char *text, void (*run)(const struct endpoint *))
{
	report_begin(text);
	struct test_case test = parse_case(text);
	struct endpoint end;
	if (endpoint_connect(&end, device, &test)) {
		run(&end);
		report("ok", "%ju bytes", (uintmax_t)test.size * test.count);
	}
	endpoint_destroy(&end);
}

int main(int argc, char **argv)
{
	const char *device_name = NULL, *port = "18600";
	setlinebuf(stdout);
	for (int option; (option = getopt(argc, argv, "d:p:")) != -1;) {
		if (option == '?')
			return fputs(usage, stderr), 2;
		*(option == 'd' ? &device_name : &port) = optarg;
	}
	char **words = argv + optind;
	int count = argc - optind;
	bool target = count == 1 && !strcmp(words[0], "target");
	bool initiator = count > 2 && !strcmp(words[0], "initiator");
	bool gid_index = count == 2 && !strcmp(words[0], "gid-index");
	if (!target && !initiator && !gid_index)
		return fputs(usage, stderr), 2;

	struct device device = device_open(device_name);
	if (target) {
		channel_listen(port);
		for (const char *text; *(text = hear());)
			run_case(&device, text, run_target);
	} else if (initiator) {
		channel_connect(words[1], port);
		for (char **text = words + 2; *text; text++) {
			say("%s", *text);
			run_case(&device, *text, run_initiator);
		}
		say("%s", "");
	} else {
		printf("gid-index %d\n", device_gid_index(&device, gid_of_address(words[1])));
	}
	device_close(&device);
	return 0;
}
