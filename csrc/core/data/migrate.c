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

static int plan(migration *work, const dpm_private_comm *private_comm)
{
    size_t size = (size_t)private_comm->size;
    work->counts = calloc(size, sizeof *work->counts);
    work->cursors = (char **)calloc(size, sizeof *work->cursors);
    work->sends = calloc(size, sizeof *work->sends);
    if (!work->counts || !work->cursors || !work->sends)
        return dpm_no_memory();
    for (size_t i = 0; i < work->count; i++) {
        if ((uint64_t)work->destinations[i] >= size)
            return dpm_fail(DPM_ERR_ARGUMENT,
                            "rank %d sends row %zu to rank %" PRId64 ", but the ranks are 0 to %zu",
                            private_comm->rank, i, work->destinations[i], size - 1);
        work->counts[work->destinations[i]]++;
    }
    char *next = work->leaving =
        malloc((work->count - work->counts[private_comm->rank]) * work->row_bytes + 1);
    if (!next)
        return dpm_no_memory();
    for (int rank = 0; rank < private_comm->size; rank++) {
        if (work->counts[rank] == 0)
            continue;
        size_t bytes = rank == private_comm->rank ? 0 : work->counts[rank] * work->row_bytes;
        work->cursors[rank] = next;
        work->sends[work->send_count++] =
            (dpm_parcel){rank, &work->counts[rank], sizeof *work->counts, next, bytes};
        next += bytes;
    }
    return DPM_OK;
}

/* Copy either the rows that stay on `rank` or those that leave it, a run of equal
 * destinations at a time. */
static void sort_rows(migration *work, int rank, bool staying)
{
    for (size_t first = 0, end = 0; first < work->count; first = end) {
        int64_t destination = work->destinations[first];
        while (end < work->count && work->destinations[end] == destination)
            end++;
        if ((destination == rank) != staying || !work->cursors[destination])
            continue;
        size_t bytes = (end - first) * work->row_bytes;
        memcpy(work->cursors[destination], work->rows + first * work->row_bytes, bytes);
        work->cursors[destination] += bytes;
    }
}

static int receive(migration *work, dpm_exchange_state *state, dpm_parcel *arrivals, int count,
                   dpm_allocator allocate, void *context)
{
    int rank = state->private_comm->rank, problem = DPM_OK;
    size_t total = 0;
    for (int i = 0; i < count; i++) {
        size_t rows = *(const size_t *)arrivals[i].label;
        total += rows;
        if (arrivals[i].rank != rank && arrivals[i].size != rows * work->row_bytes)
            problem = dpm_fail(DPM_ERR_ARGUMENT, "the rows of ranks %d and %d differ in size",
                               arrivals[i].rank, rank);
    }
    char *room = problem == DPM_OK ? allocate(context, total) : NULL;
    if (problem == DPM_OK && !room && total * work->row_bytes > 0)
        problem = dpm_fail(DPM_ERR_MEMORY, "rank %d has no room for %zu rows", rank, total);
    for (int i = 0; room && i < count; i++) {
        arrivals[i].data = room;
        room += *(const size_t *)arrivals[i].label * work->row_bytes;
        if (arrivals[i].rank == rank) {
            work->cursors[rank] = arrivals[i].data;
            sort_rows(work, rank, true);
        }
    }
    DPM_TRY(dpm_deliver(state));
    return dpm_require_alike(state->private_comm->comm, problem,
                             &(dpm_signature){"dpm_migrate", {{"row_bytes", work->row_bytes}}});
}

int dpm_migrate(MPI_Comm comm, const void *rows, size_t count, size_t row_bytes,
                const int64_t *destinations, dpm_allocator allocate, void *context)
{
    dpm_exchange_state *state = NULL;
    DPM_TRY(dpm_exchange_state_of(comm, &state));
    migration work = {
        .rows = rows, .count = count, .row_bytes = row_bytes, .destinations = destinations};
    int status = plan(&work, state->private_comm), arrival_count = 0;
    if (status == DPM_OK)
        sort_rows(&work, state->private_comm->rank, false);
    dpm_parcel *arrivals = NULL;
    int shared = dpm_announce(state, DPM_METHOD_AUTO, work.sends, work.send_count, status,
                              &arrivals, &arrival_count);
    if (status == DPM_OK && shared == DPM_OK)
        shared = receive(&work, state, arrivals, arrival_count, allocate, context);
    free(work.counts);
    free((void *)work.cursors);
    free(work.sends);
    free(work.leaving);
    return shared;
}
