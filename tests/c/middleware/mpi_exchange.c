/* Point-to-point and collective MPI traffic, from eager to rendezvous sizes, with every word checked. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static int rank, ranks;

static int word(int from, int to, int index)
{
	return (from * 31 + to) * 1000003 + index;
}

static void expect(int found, int wanted, const char *what, int count)
{
	if (found == wanted)
		return;
	fprintf(stderr, "rank %d: %s of %d words gave %d, not %d\n", rank, what, count, found, wanted);
	MPI_Abort(MPI_COMM_WORLD, 1);
}

static void exchange(int count)
{
	/* New buffers each time, so that the library's registration cache sees memory come and go. */
	int *out = malloc(sizeof(int) * count * ranks), *in = calloc(count * ranks, sizeof(int));
	for (int to = 0; to < ranks; to++)
		for (int i = 0; i < count; i++)
			out[to * count + i] = word(rank, to, i);

	int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
	MPI_Sendrecv(out + next * count, count, MPI_INT, next, 0, in, count, MPI_INT, previous, 0, MPI_COMM_WORLD,
		     MPI_STATUS_IGNORE);
	for (int i = 0; i < count; i++)
		expect(in[i], word(previous, rank, i), "Sendrecv", count);

	MPI_Alltoall(out, count, MPI_INT, in, count, MPI_INT, MPI_COMM_WORLD);
	for (int from = 0; from < ranks; from++)
		for (int i = 0; i < count; i++)
			expect(in[from * count + i], word(from, rank, i), "Alltoall", count);

	MPI_Allreduce(out, in, count, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
	for (int i = 0; i < count; i++)
		expect(in[i], word(ranks - 1, 0, i), "Allreduce", count);
	free(out);
	free(in);
}

int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	for (int count = 1; count <= 1 << 18; count <<= 6)
		exchange(count);
	MPI_Finalize();
	printf("rank %d of %d is right\n", rank, ranks);
}
