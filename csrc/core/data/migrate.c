/* Rows to their destinations: a sparse exchange of their counts, one pass that sorts them, and then
 * the messages. Rows that stay are copied once, straight into the result. */
#include "base/alike.h"
#include "base/error.h"
#include "platform/memory.h"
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
    dpm_parcel *sends; /* each is only a label, with its count */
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
        dpm_allocate_large((work->count - work->counts[private_comm->rank]) * work->row_bytes);
    if (!next)
        return dpm_no_memory();
    for (int rank = 0; rank < private_comm->size; rank++) {
        if (work->counts[rank] == 0)
            continue;
        size_t bytes = rank == private_comm->rank ? 0 : work->counts[rank] * work->row_bytes;
        work->cursors[rank] = next;
        work->sends[work->send_count++] =
            (dpm_parcel){rank, &work->counts[rank], sizeof *work->counts, NULL, 0};
        next += bytes;
    }
    return DPM_OK;
}

/* For `width` to twice as many bytes. */
static inline void copy_ends(char *to, const char *from, size_t bytes, size_t width)
{
    memcpy(to, from, width);
    memcpy(to + bytes - width, from + bytes - width, width);
}

/* A short row takes a few loads and stores, and no call. */
static inline void copy_row(char *to, const char *from, size_t bytes)
{
    if (bytes > 64 || bytes < 4)
        memcpy(to, from, bytes);
    else if (bytes > 32)
        copy_ends(to, from, bytes, 32);
    else if (bytes > 16)
        copy_ends(to, from, bytes, 16);
    else if (bytes > 8)
        copy_ends(to, from, bytes, 8);
    else
        copy_ends(to, from, bytes, 4);
}

/* No branch depends on a destination, since random ones cannot be predicted. */
static void sort_rows(migration work)
{
    size_t row_bytes = work.row_bytes;
    for (size_t i = 0; i < work.count; i++) {
        char **cursor = &work.cursors[work.destinations[i]], *place = *cursor;
        *cursor = place + row_bytes;
        copy_row(place, work.rows + i * row_bytes, row_bytes);
    }
}

static int send_rows(migration *work, dpm_exchange_state *state, const dpm_parcel *arrivals,
                     int count, char *room)
{
    const dpm_private_comm *own = state->private_comm;
    for (int i = 0; i < count; i++) {
        size_t bytes = *(const size_t *)arrivals[i].label * work->row_bytes;
        if (arrivals[i].rank == own->rank)
            work->cursors[own->rank] = room;
        else
            DPM_TRY(dpm_post(&state->requests, DPM_RECEIVE, room, bytes, arrivals[i].rank,
                             DPM_TAG_PAYLOAD, own->comm));
        room += bytes;
    }
    sort_rows(*work);
    for (int i = 0; i < work->send_count; i++) {
        int rank = work->sends[i].rank;
        size_t bytes = work->counts[rank] * work->row_bytes;
        if (rank != own->rank)
            DPM_TRY(dpm_post(&state->requests, DPM_SEND, work->cursors[rank] - bytes, bytes, rank,
                             DPM_TAG_PAYLOAD, own->comm));
    }
    return dpm_requests_finish(&state->requests);
}

static int receive(migration *work, dpm_exchange_state *state, const dpm_parcel *arrivals,
                   int count, dpm_allocator allocate, void *context)
{
    int rank = state->private_comm->rank, problem = DPM_OK;
    size_t total = 0;
    for (int i = 0; i < count; i++)
        total += *(const size_t *)arrivals[i].label;
    char *room = allocate(context, total);
    if (!room && total * work->row_bytes > 0)
        problem = dpm_fail(DPM_ERR_MEMORY, "rank %d has no room for %zu rows", rank, total);
    DPM_TRY(dpm_require_alike(state->private_comm->comm, problem,
                              &(dpm_signature){"dpm_migrate", {{"row_bytes", work->row_bytes}}}));
    return problem == DPM_OK && work->row_bytes ? send_rows(work, state, arrivals, count, room)
                                                : problem;
}

int dpm_migrate(MPI_Comm comm, const void *rows, size_t count, size_t row_bytes,
                const int64_t *destinations, dpm_allocator allocate, void *context)
{
    dpm_exchange_state *state = NULL;
    DPM_TRY(dpm_exchange_state_of(comm, &state));
    migration work = {
        .rows = rows, .count = count, .row_bytes = row_bytes, .destinations = destinations};
    int status = plan(&work, state->private_comm), arrival_count = 0;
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
