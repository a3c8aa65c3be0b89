/* Stand-ins for the common calls that take a communicator, in C and in each Fortran binding. Each
 * shows the call to comm_world.c or traffic.c, and passes it on to the next library that has it: a
 * profiler, or MPI. They are weak, so a profiler that is linked statically takes their place. */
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

#define STAND_IN(symbol, before, after, own_of_mpi)                                                \
    __attribute__((weak, visibility("default"))) int stand_in_##symbol(PARAMETERS) __asm__(        \
        #symbol);                                                                                  \
    int stand_in_##symbol(PARAMETERS)                                                              \
    {                                                                                              \
        static _Atomic(mpi_call *) next;                                                           \
        before;                                                                                    \
        if (!next)                                                                                 \
            next = find_next(#symbol, (void (*)(void))(own_of_mpi));                               \
        int result = next(ARGUMENTS);                                                              \
        after;                                                                                     \
        return result;                                                                             \
    }

/* KIND_BEFORE and KIND_AFTER get the call's name, whether it is from Fortran, and two arguments. */
#define IN_ALL_BINDINGS(KIND, name, lower_case, a, b)                                              \
    STAND_IN(MPI_##name, KIND##_BEFORE(name, false, a, b),                                         \
             if (result == MPI_SUCCESS || KIND##_ALWAYS) KIND##_AFTER(name, false, a, b),          \
             PMPI_##name)                                                                          \
    IN_FORTRAN(KIND, name, mpi_##lower_case##_, a, b)                                              \
    IN_FORTRAN(KIND, name, mpi_##lower_case##_f08_, a, b)                                          \
    IN_FORTRAN(KIND, name, mpi_##lower_case##_f08ts_, a, b)
#define IN_FORTRAN(KIND, name, symbol, a, b)                                                       \
    STAND_IN(symbol, KIND##_BEFORE(name, true, a, b),                                              \
             if (dpm_program.error == DPM_OK || KIND##_ALWAYS) KIND##_AFTER(name, true, a, b), 0)

#define LOOK(name, is_fortran, comm, caller)                                                       \
    if (dpm_is_comm_world(comm, is_fortran))                                                       \
    dpm_note_comm_world("MPI_" #name, caller)

/* A plain call. Here and below, a number is the place of an argument. */
#define CALL(name, lower_case, comm) IN_ALL_BINDINGS(CALL, name, lower_case, a##comm, NULL)
#define CALL_BEFORE(name, is_fortran, comm, unused) LOOK(name, is_fortran, comm, NULL)
#define CALL_AFTER(...) (void)0

/* Libraries ask for these to label their messages, which does no harm. */
#define QUERY(name, lower_case) IN_ALL_BINDINGS(QUERY, name, lower_case, a1, NULL)
#define QUERY_BEFORE(name, is_fortran, comm, unused)                                               \
    LOOK(name, is_fortran, comm, (is_fortran) ? NULL : __builtin_return_address(0))
#define QUERY_AFTER CALL_AFTER

#define MAKER(name, lower_case, made) IN_ALL_BINDINGS(MAKER, name, lower_case, a1, a##made)
#define MAKER_BEFORE CALL_BEFORE
#define MAKER_AFTER(name, is_fortran, comm, made) dpm_note_new_comm(comm, made, is_fortran)

#define STARTER(name, lower_case, comm, request)                                                   \
    IN_ALL_BINDINGS(STARTER, name, lower_case, a##comm, a##request)
#define STARTER_BEFORE CALL_BEFORE
#define STARTER_AFTER(name, is_fortran, comm, request)                                             \
    dpm_note_request("MPI_" #name, comm, request, is_fortran)

/* Of one request, or of a count of them. */
#define ENDER(name, lower_case) IN_ALL_BINDINGS(ENDER, name, lower_case, a1, NULL)
#define LIST_ENDER(name, lower_case) IN_ALL_BINDINGS(ENDER, name, lower_case, a2, &a1)
#define ENDER_BEFORE(name, is_fortran, list, count)                                                \
    int length = count_of(count, is_fortran);                                                      \
    bool has_any = dpm_mark_requests(list, length, is_fortran)
#define ENDER_AFTER(name, is_fortran, list, count)                                                 \
    (has_any ? dpm_drop_completed(list, length, is_fortran) : (void)0)

#define ABORT_BEFORE(...) dpm_note_abort()
#define ABORT_AFTER CALL_AFTER

/* Whether KIND_AFTER follows a call that has failed. */
enum { CALL_ALWAYS = 0, QUERY_ALWAYS = 0, MAKER_ALWAYS = 0, STARTER_ALWAYS = 0, ABORT_ALWAYS = 0 };
enum { ENDER_ALWAYS = 1 };

static int count_of(const word *argument, bool is_fortran)
{
    return !argument ? 1 : is_fortran ? *(const int *)*argument : (int)(intptr_t)*argument;
}

IN_ALL_BINDINGS(ABORT, Abort, abort, NULL, NULL)
QUERY(Comm_rank, comm_rank)
QUERY(Comm_size, comm_size)

MAKER(Comm_dup, comm_dup, 2)
MAKER(Comm_split, comm_split, 4)
MAKER(Comm_split_type, comm_split_type, 5)
MAKER(Comm_create, comm_create, 3)
MAKER(Comm_create_group, comm_create_group, 4)
MAKER(Cart_create, cart_create, 6)
MAKER(Cart_sub, cart_sub, 3)
MAKER(Dist_graph_create_adjacent, dist_graph_create_adjacent, 10)
CALL(Comm_group, comm_group, 1)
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
CALL(Recv_init, recv_init, 6)
CALL(Sendrecv, sendrecv, 11)
CALL(Sendrecv_replace, sendrecv_replace, 8)
CALL(Probe, probe, 3)
CALL(Iprobe, iprobe, 3)

CALL(Barrier, barrier, 1)
CALL(Bcast, bcast, 5)
CALL(Reduce, reduce, 7)
CALL(Allreduce, allreduce, 6)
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

STARTER(Irecv, irecv, 6, 7)
STARTER(Ibarrier, ibarrier, 1, 2)
STARTER(Ibcast, ibcast, 5, 6)
STARTER(Ireduce, ireduce, 7, 8)
STARTER(Iallreduce, iallreduce, 6, 7)
STARTER(Iallgather, iallgather, 7, 8)
STARTER(Ialltoall, ialltoall, 7, 8)
STARTER(Ialltoallv, ialltoallv, 9, 10)

ENDER(Wait, wait)
ENDER(Test, test)
ENDER(Request_free, request_free)
LIST_ENDER(Waitall, waitall)
LIST_ENDER(Waitany, waitany)
LIST_ENDER(Waitsome, waitsome)
LIST_ENDER(Testall, testall)
LIST_ENDER(Testany, testany)
LIST_ENDER(Testsome, testsome)
