/* Stand-ins for the common calls that take a communicator, in C and in each Fortran binding. Each
 * looks out for MPI_COMM_WORLD, and passes the call on to the next library that has it: a profiler,
 * or MPI. They are weak, so a profiler that is linked statically takes their place. */
#include "program.h"

#include <dlfcn.h>
#include <stdatomic.h>

/* Stands for any argument of these calls, all of which fit a register. The last ones may be unset.
 */
typedef void *word;
#define PARAMETERS                                                                                 \
    word a1, word a2, word a3, word a4, word a5, word a6, word a7, word a8, word a9, word a10,     \
        word a11, word a12, word a13
#define ARGUMENTS a1, a2, a3, a4, a5, a6, a7, a8, a9, a10, a11, a12, a13
typedef int mpi_call(PARAMETERS);

/* No library comes next if MPI is linked statically. */
static mpi_call *find_next(const char *symbol, void (*own_of_mpi)(void))
{
    mpi_call *call = NULL;
    *(void **)&call = dlsym(RTLD_NEXT, symbol);
    call = call ? call : (mpi_call *)own_of_mpi;
    if (!call) {
        dpm_say("no library has %s. Link the program with MPI's shared libraries", symbol);
        abort();
    }
    return call;
}

#define STAND_IN(symbol, action, own_of_mpi)                                                       \
    __attribute__((weak, visibility("default"))) int stand_in_##symbol(PARAMETERS) __asm__(        \
        #symbol);                                                                                  \
    int stand_in_##symbol(PARAMETERS)                                                              \
    {                                                                                              \
        static _Atomic(mpi_call *) next;                                                           \
        action;                                                                                    \
        if (!next)                                                                                 \
            next = find_next(#symbol, (void (*)(void))(own_of_mpi));                               \
        return next(ARGUMENTS);                                                                    \
    }

#define IN_ALL_BINDINGS(name, lower_case, in_c, in_fortran)                                        \
    STAND_IN(MPI_##name, in_c, PMPI_##name)                                                        \
    STAND_IN(mpi_##lower_case##_, in_fortran, 0)                                                   \
    STAND_IN(mpi_##lower_case##_f08_, in_fortran, 0)                                               \
    STAND_IN(mpi_##lower_case##_f08ts_, in_fortran, 0)

#define LOOK(name, comm, is_fortran, caller)                                                       \
    if (dpm_is_comm_world(comm, is_fortran))                                                       \
    dpm_note_comm_world("MPI_" #name, caller)

/* `place` is that of the communicator among the arguments. */
#define CALL(name, lower_case, place)                                                              \
    IN_ALL_BINDINGS(name, lower_case, LOOK(name, a##place, false, NULL),                           \
                    LOOK(name, a##place, true, NULL))
/* Libraries ask for these to label their messages, which does no harm. */
#define QUERY(name, lower_case)                                                                    \
    IN_ALL_BINDINGS(name, lower_case, LOOK(name, a1, false, __builtin_return_address(0)),          \
                    LOOK(name, a1, true, NULL))

IN_ALL_BINDINGS(Abort, abort, dpm_note_abort(), dpm_note_abort())
QUERY(Comm_rank, comm_rank)
QUERY(Comm_size, comm_size)

CALL(Comm_dup, comm_dup, 1)
CALL(Comm_split, comm_split, 1)
CALL(Comm_split_type, comm_split_type, 1)
CALL(Comm_create, comm_create, 1)
CALL(Comm_create_group, comm_create_group, 1)
CALL(Comm_group, comm_group, 1)
CALL(Cart_create, cart_create, 1)
CALL(Dist_graph_create_adjacent, dist_graph_create_adjacent, 1)
CALL(File_open, file_open, 1)
CALL(Win_create, win_create, 5)
CALL(Win_allocate, win_allocate, 4)

CALL(Send, send, 6)
CALL(Ssend, ssend, 6)
CALL(Bsend, bsend, 6)
CALL(Isend, isend, 6)
CALL(Issend, issend, 6)
CALL(Send_init, send_init, 6)
CALL(Recv, recv, 6)
CALL(Irecv, irecv, 6)
CALL(Recv_init, recv_init, 6)
CALL(Sendrecv, sendrecv, 11)
CALL(Sendrecv_replace, sendrecv_replace, 8)
CALL(Probe, probe, 3)
CALL(Iprobe, iprobe, 3)

CALL(Barrier, barrier, 1)
CALL(Ibarrier, ibarrier, 1)
CALL(Bcast, bcast, 5)
CALL(Ibcast, ibcast, 5)
CALL(Reduce, reduce, 7)
CALL(Ireduce, ireduce, 7)
CALL(Allreduce, allreduce, 6)
CALL(Iallreduce, iallreduce, 6)
CALL(Reduce_scatter, reduce_scatter, 6)
CALL(Reduce_scatter_block, reduce_scatter_block, 6)
CALL(Scan, scan, 6)
CALL(Exscan, exscan, 6)
CALL(Gather, gather, 8)
CALL(Gatherv, gatherv, 9)
CALL(Scatter, scatter, 8)
CALL(Scatterv, scatterv, 9)
CALL(Allgather, allgather, 7)
CALL(Allgatherv, allgatherv, 8)
CALL(Alltoall, alltoall, 7)
CALL(Alltoallv, alltoallv, 9)
CALL(Alltoallw, alltoallw, 9)
