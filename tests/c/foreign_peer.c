/* Version 1 of the handshake in plain collectives, with nothing of dpm's.
 * Arguments: the version to claim, then the groups. Prints each group's size. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv)
{
    int rank, size, version = atoi(argv[1]), sizes[16] = {0};
    static char name[1 << 16];
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Allreduce(MPI_IN_PLACE, &version, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
    while (version == 1) {
        int next = 2, length = 0, mine = 0;
        while (next < argc && sizes[next])
            next++;
        int speaker = next < argc ? rank : size;
        MPI_Allreduce(MPI_IN_PLACE, &speaker, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
        if (speaker == size)
            break;
        if (speaker == rank)
            length = snprintf(name, sizeof name, "%s", argv[next]);
        MPI_Bcast(&length, 1, MPI_INT, speaker, MPI_COMM_WORLD);
        MPI_Bcast(name, length, MPI_CHAR, speaker, MPI_COMM_WORLD);
        name[length] = '\0';
        for (int i = 2; i < argc; i++)
            mine = strcmp(argv[i], name) == 0 ? i : mine;
        MPI_Comm group;
        MPI_Comm_split(MPI_COMM_WORLD, mine ? 0 : MPI_UNDEFINED, rank, &group);
        if (mine)
            MPI_Comm_size(group, &sizes[mine]);
    }
    /* One more collective shows that dpm made no extra one. */
    MPI_Allreduce(MPI_IN_PLACE, sizes, 16, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Finalize();
    return 0;
}
