/* Reaches the device's files through the libc functions that shell tools do not use. */
#define _GNU_SOURCE
#include <assert.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define DEVICE "/sys/class/infiniband/softverbs0"

int main(void)
{
	char text[PATH_MAX] = "";
	struct dirent **entries;
	struct stat status;
	glob_t found;
	FILE *file;
	int port, fd;

	assert(!glob("/sys/class/infiniband/*/device/net/*", 0, NULL, &found) && found.gl_pathc == 1);
	puts(found.gl_pathv[0]);
	assert(scandir("/sys/class/infiniband", &entries, NULL, alphasort) == 3);
	puts(entries[2]->d_name);
	puts(realpath(DEVICE "/../..", text));
	puts(realpath(DEVICE "/device", NULL));

	assert((file = fopen(DEVICE "/ports/1/gid_attrs/ndevs/0", "re")) && fgets(text, sizeof(text), file));
	assert(fcntl(fileno(file), F_GETFD) == FD_CLOEXEC);
	fputs(text, stdout);

	port = open(DEVICE "/ports/1", O_PATH);
	errno = EDOM;
	fd = openat(port, "gids/0", O_RDONLY);
	assert(fd >= 0 && errno == EDOM && fcntl(fd, F_GETFD) == 0);
	assert(read(fd, text, sizeof(text)) == 40);
	printf("%.40s", text);

	assert(!stat("/dev/infiniband/rdma_cm", &status) && S_ISCHR(status.st_mode));
	assert(!access("/dev/infiniband/rdma_cm", R_OK | W_OK));
	assert(open(DEVICE "/node_desc", O_WRONLY) < 0 && errno == EACCES);
	assert(open(DEVICE "/new", O_RDONLY | O_CREAT, 0600) < 0 && errno == ENOENT);
	return 0;
}
