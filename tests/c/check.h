/* What the C tests share. A failed check ends the job. */
#ifndef CHECK_H
#define CHECK_H

#include <dpm.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: %s is false; the last error was: %s\n", __FILE__, __LINE__,    \
                    #condition, dpm_error_message());                                              \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)
#define OK(call) CHECK((call) == DPM_OK)
#define FAILS(call, code, words) CHECK((call) == (code) && strstr(dpm_error_message(), words))

/* The same numbers on every rank. */
static inline int draw(unsigned *seed, int below)
{
    *seed = *seed * 1103515245U + 12345U;
    return (int)((*seed >> 16) % (unsigned)below);
}

static inline int finish(void)
{
    int rank;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
    if (rank == 0)
        puts("passed");
    return 0;
}

#endif
