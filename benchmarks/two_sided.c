/* Each rank sends 1 KiB to its two neighbours, who do not know that: dpm against PETSc. */
#include "report.h"

#include <petscsys.h>

enum { TURNS = 15, BYTES = 1024 };
static int peers[2], peer_count;
static char out[2][BYTES];

static void by_dpm(void)
{
    dpm_message sends[] = {{peers[0], out[0], BYTES}, {peers[1], out[1], BYTES}}, *received;
    int count;
    must(dpm_exchange(MPI_COMM_WORLD, sends, peer_count, &received, &count));
    free(received);
}

/* It is told the size, which dpm has to send. */
static void by_petsc(void)
{
    PetscMPIInt count, *sources;
    char *received;
    PetscCallAbort(PETSC_COMM_WORLD,
                   PetscCommBuildTwoSided(PETSC_COMM_WORLD, BYTES, MPI_BYTE, peer_count, peers, out,
                                          &count, &sources, &received));
    PetscCallAbort(PETSC_COMM_WORLD, PetscFree(sources));
    PetscCallAbort(PETSC_COMM_WORLD, PetscFree(received));
}

static double time_each(void (*way)(void), int repeats)
{
    for (int i = 0; i < 20; i++)
        way();
    MPI_Barrier(MPI_COMM_WORLD);
    double seconds = -MPI_Wtime();
    for (int i = 0; i < repeats; i++)
        way();
    seconds += MPI_Wtime();
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds / repeats;
}

int main(int argc, char **argv)
{
    int rank, size;
    must(dpm_init(&argc, &argv));
    PetscCall(PetscInitializeNoArguments());
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    peers[0] = (rank + 1) % size;
    peers[1] = (rank + size - 1) % size;
    peer_count = size > 2 ? 2 : 1;

    /* PETSc keeps its copy of a communicator only while some object uses that. */
    MPI_Comm kept;
    PetscCall(PetscCommDuplicate(PETSC_COMM_WORLD, &kept, NULL));
    double ours[TURNS], theirs[TURNS];
    for (int turn = 0; turn < TURNS; turn++) {
        ours[turn] = time_each(by_dpm, size > 2 ? 100 : 2000);
        theirs[turn] = time_each(by_petsc, size > 2 ? 100 : 2000);
    }
    char name[64];
    snprintf(name, sizeof name, "exchange in C, 1 KiB, %d ranks", size);
    report(name, ours, "`PetscCommBuildTwoSided`", theirs, TURNS, 1, "s");
    PetscCall(PetscCommDestroy(&kept));
    PetscCall(PetscFinalize());
    MPI_Finalize();
    return 0;
}
