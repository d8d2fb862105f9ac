/* The TCP connection that keeps the two ends in step. Its addresses are also their GIDs. */
#include "driver.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static const int yes = 1, no = 0;
static int connection;
static FILE *input;

static void adopt(int fd)
{
	connection = fd;
	must(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof(yes)));
	input = must_get(fdopen(fd, "r"));
}

/* IPv4 addresses are mapped, as in a GID. */
static struct sockaddr_in6 socket_address(const char *address, const char *port)
{
	struct addrinfo *found, hints = { .ai_family = AF_INET6, .ai_flags = AI_NUMERICHOST | AI_V4MAPPED };
	int error = getaddrinfo(address, port, &hints, &found);
	require(!error, "%s: %s", address, gai_strerror(error));
	struct sockaddr_in6 result = *(struct sockaddr_in6 *)found->ai_addr;
	freeaddrinfo(found);
	return result;
}

static int dual_stack_socket(void)
{
	int fd = socket(AF_INET6, SOCK_STREAM, 0);
	must(setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &no, sizeof(no)));
	return fd;
}

void channel_listen(const char *port)
{
	struct sockaddr_in6 any = socket_address("::", port);
	int listener = dual_stack_socket();
	must(setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes)));
	must(bind(listener, (struct sockaddr *)&any, sizeof(any)));
	must(listen(listener, 1));
	puts("waiting for the initiator");
	adopt(accept(listener, NULL, NULL));
	close(listener);
}

void channel_connect(const char *address, const char *port)
{
	struct sockaddr_in6 target = socket_address(address, port);
	int fd = dual_stack_socket();
	must(connect(fd, (struct sockaddr *)&target, sizeof(target)));
	adopt(fd);
}

static union ibv_gid gid_of(struct sockaddr_in6 address)
{
	union ibv_gid gid;
	memcpy(gid.raw, &address.sin6_addr, sizeof(gid.raw));
	return gid;
}

union ibv_gid gid_of_address(const char *address)
{
	return gid_of(socket_address(address, NULL));
}

static union ibv_gid gid_of_end(int (*get_name)(int, struct sockaddr *, socklen_t *))
{
	struct sockaddr_in6 address;
	socklen_t length = sizeof(address);
	must(get_name(connection, (struct sockaddr *)&address, &length));
	return gid_of(address);
}

union ibv_gid channel_local_gid(void)
{
	return gid_of_end(getsockname);
}

union ibv_gid channel_peer_gid(void)
{
	return gid_of_end(getpeername);
}

void say(const char *format, ...)
{
	char line[256];
	va_list arguments;
	va_start(arguments, format);
	size_t length = vsnprintf(line, sizeof(line), format, arguments);
	va_end(arguments);
	require(length < sizeof(line), "the line is too long");
	line[length++] = '\n';
	require(send(connection, line, length, MSG_NOSIGNAL) == (ssize_t)length, "the peer has gone");
}

const char *hear(void)
{
	static char line[257];
	require(fgets(line, sizeof(line), input), "the peer has gone");
	line[strcspn(line, "\n")] = 0;
	return line;
}

void await(const char *line)
{
	const char *heard = hear();
	require(!strcmp(heard, line), "the peer said \"%s\" instead of \"%s\"", heard, line);
}
