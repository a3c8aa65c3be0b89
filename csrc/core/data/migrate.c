/* Rows to their destinations: a counting sort, then one sparse exchange. Rows that
 * stay are copied once, straight into the result. */
#include "base/alike.h"
#include "base/error.h"
#include "protocols/exchange.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    const char *rows;
    size_t count, row_bytes;
    const int64_t *destinations;
    size_t *counts;    /* by destination */
    char **cursors;    /* by destination */
    char *leaving;     /* the rows for other ranks, sorted */
    dpm_parcel *sends; /* each labelled with its count */
    int send_count;
} migration;

static int plan(migration *job, const dpm_private_comm *channel)
{
    size_t size = (size_t)channel->size;
    job->counts = calloc(size, sizeof *job->counts);
    job->cursors = (char **)calloc(size, sizeof *job->cursors);
    job->sends = calloc(size, sizeof *job->sends);
    if (!job->counts || !job->cursors || !job->sends)
        return dpm_no_memory();
    for (size_t i = 0; i < job->count; i++) {
        if ((uint64_t)job->destinations[i] >= size)
            return dpm_fail(DPM_ERR_ARGUMENT,
                            "rank %d sends row %zu to rank %" PRId64 ", but the ranks are 0 to %zu",
                            channel->rank, i, job->destinations[i], size - 1);
        job->counts[job->destinations[i]]++;
    }
    char *next = job->leaving =
        malloc((job->count - job->counts[channel->rank]) * job->row_bytes + 1);
    if (!next)
        return dpm_no_memory();
    for (int rank = 0; rank < channel->size; rank++) {
        if (job->counts[rank] == 0)
            continue;
        size_t bytes = rank == channel->rank ? 0 : job->counts[rank] * job->row_bytes;
        job->cursors[rank] = next;
        job->sends[job->send_count++] =
            (dpm_parcel){rank, &job->counts[rank], sizeof *job->counts, next, bytes};
        next += bytes;
    }
    return DPM_OK;
}

/* Copy either the rows that stay on `rank` or those that leave it, a run of equal
 * destinations at a time. */
static void sort_rows(migration *job, int rank, bool staying)
{
    for (size_t first = 0, end = 0; first < job->count; first = end) {
        int64_t destination = job->destinations[first];
        while (end < job->count && job->destinations[end] == destination)
            end++;
        if ((destination == rank) != staying || !job->cursors[destination])
            continue;
        size_t bytes = (end - first) * job->row_bytes;
        memcpy(job->cursors[destination], job->rows + first * job->row_bytes, bytes);
        job->cursors[destination] += bytes;
    }
}

static int receive(migration *job, dpm_exchange_state *state, dpm_parcel *arrivals, int count,
                   dpm_allocator allocate, void *context)
{
    int rank = state->channel->rank, problem = DPM_OK;
    size_t total = 0;
    for (int i = 0; i < count; i++) {
        size_t rows = *(const size_t *)arrivals[i].label;
        total += rows;
        if (arrivals[i].rank != rank && arrivals[i].size != rows * job->row_bytes)
            problem = dpm_fail(DPM_ERR_ARGUMENT, "the rows of ranks %d and %d differ in size",
                               arrivals[i].rank, rank);
    }
    char *room = problem == DPM_OK ? allocate(context, total) : NULL;
    if (problem == DPM_OK && !room && total * job->row_bytes > 0)
        problem = dpm_fail(DPM_ERR_MEMORY, "rank %d has no room for %zu rows", rank, total);
    for (int i = 0; room && i < count; i++) {
        arrivals[i].data = room;
        room += *(const size_t *)arrivals[i].label * job->row_bytes;
        if (arrivals[i].rank == rank) {
            job->cursors[rank] = arrivals[i].data;
            sort_rows(job, rank, true);
        }
    }
    DPM_TRY(dpm_deliver(state));
    return dpm_require_alike(state->channel->comm, problem,
                             &(dpm_signature){"dpm_migrate", {{"row_bytes", job->row_bytes}}});
}

int dpm_migrate(MPI_Comm comm, const void *rows, size_t count, size_t row_bytes,
                const int64_t *destinations, dpm_allocator allocate, void *context)
{
    dpm_exchange_state *state = NULL;
    DPM_TRY(dpm_exchange_state_of(comm, &state));
    migration job = {
        .rows = rows, .count = count, .row_bytes = row_bytes, .destinations = destinations};
    int status = plan(&job, state->channel), arrival_count = 0;
    if (status == DPM_OK)
        sort_rows(&job, state->channel->rank, false);
    dpm_parcel *arrivals = NULL;
    int shared = dpm_announce(state, DPM_METHOD_AUTO, job.sends, job.send_count, status, &arrivals,
                              &arrival_count);
    if (status == DPM_OK && shared == DPM_OK)
        shared = receive(&job, state, arrivals, arrival_count, allocate, context);
    free(job.counts);
    free((void *)job.cursors);
    free(job.sends);
    free(job.leaving);
    return shared;
}
