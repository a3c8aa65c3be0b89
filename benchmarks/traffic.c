/* A library for traffic.py: reads Open MPI's counts of what this process has sent, which take in
 * the messages of collectives. */
#include <mpi.h>
#include <stdlib.h>

static MPI_T_pvar_session session;
static MPI_T_pvar_handle handles[2];
static int peers;

/* Returns whether this MPI has the counts. */
int start_counting(void)
{
    const char *names[] = {"pml_monitoring_messages_count", "pml_monitoring_messages_size"};
    MPI_Comm world = MPI_COMM_WORLD;
    int provided, index;
    MPI_T_init_thread(MPI_THREAD_MULTIPLE, &provided);
    MPI_T_pvar_session_create(&session);
    for (int i = 0; i < 2; i++)
        if (MPI_T_pvar_get_index(names[i], MPI_T_PVAR_CLASS_SIZE, &index) != MPI_SUCCESS ||
            MPI_T_pvar_handle_alloc(session, index, (void *)&world, &handles[i], &peers) !=
                MPI_SUCCESS ||
            MPI_T_pvar_start(session, handles[i]) != MPI_SUCCESS)
            return 0;
    return 1;
}

/* Messages with 0, and bytes with 1. */
long long count_sent(int which)
{
    long long total = 0;
    size_t *by_peer = calloc((size_t)peers, sizeof *by_peer);
    MPI_T_pvar_read(session, handles[which], by_peer);
    for (int peer = 0; by_peer && peer < peers; peer++)
        total += (long long)by_peer[peer];
    free(by_peer);
    return total;
}
