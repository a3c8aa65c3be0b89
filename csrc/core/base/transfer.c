#include "base/transfer.h"

#include "base/error.h"
#include "base/wait.h"

#include <stdlib.h>

static size_t least(size_t a, size_t b)
{
    return a < b ? a : b;
}

MPI_Request *dpm_requests_add(dpm_requests *requests)
{
    if (requests->count == requests->capacity) {
        int capacity = 2 * requests->capacity + 8;
        MPI_Request *items = realloc(requests->items, (size_t)capacity * sizeof(MPI_Request));
        if (!items)
            return NULL;
        requests->items = items;
        requests->capacity = capacity;
    }
    requests->items[requests->count] = MPI_REQUEST_NULL;
    return &requests->items[requests->count++];
}

int dpm_test_requests(void *requests, bool *done)
{
    dpm_requests *list = requests;
    for (*done = true; list->finished < list->count; list->finished++) {
        DPM_TRY(dpm_test_request(&list->items[list->finished], done));
        if (!*done)
            return DPM_OK;
    }
    list->count = list->finished = 0;
    return DPM_OK;
}

int dpm_requests_finish(dpm_requests *requests)
{
    int count = requests->count;
    requests->count = requests->finished = 0;
    return count ? DPM_MPI(MPI_Waitall(count, requests->items, MPI_STATUSES_IGNORE)) : DPM_OK;
}

void dpm_requests_free(dpm_requests *requests)
{
    free(requests->items);
    *requests = (dpm_requests){0};
}

dpm_span dpm_span_of(size_t size)
{
    if (size <= DPM_PIECE_BYTES)
        return (dpm_span){(int)size, MPI_BYTE};
    dpm_span span = {.count = 1};
    MPI_Datatype types[2] = {MPI_DATATYPE_NULL, MPI_BYTE};
    int counts[2] = {(int)(size / DPM_PIECE_BYTES), (int)(size % DPM_PIECE_BYTES)};
    MPI_Aint offsets[2] = {0, (MPI_Aint)(size - size % DPM_PIECE_BYTES)};
    MPI_Type_contiguous((int)DPM_PIECE_BYTES, MPI_BYTE, &types[0]);
    MPI_Type_create_struct(2, counts, offsets, types, &span.type);
    MPI_Type_commit(&span.type);
    MPI_Type_free(&types[0]);
    return span;
}

void dpm_span_free(dpm_span *span)
{
    if (span->type != MPI_BYTE)
        MPI_Type_free(&span->type);
}

int dpm_post(dpm_requests *requests, dpm_direction direction, const void *data, size_t size,
             int peer, int tag, MPI_Comm comm)
{
    for (size_t at = 0; at < size; at += DPM_PIECE_BYTES) {
        MPI_Request *request = dpm_requests_add(requests);
        if (!request)
            return dpm_no_memory();
        char *piece = (char *)data + at;
        int count = (int)least(DPM_PIECE_BYTES, size - at);
        DPM_TRY(direction == DPM_SEND
                    ? DPM_MPI(MPI_Isend(piece, count, MPI_BYTE, peer, tag, comm, request))
                    : DPM_MPI(MPI_Irecv(piece, count, MPI_BYTE, peer, tag, comm, request)));
    }
    return DPM_OK;
}

/* Receive over and over into one small buffer. A receive that is too short would
 * be simpler, but over TCP Open MPI writes past its end. */
static void drop_one(size_t size, int peer, int tag, MPI_Comm comm)
{
    char scratch[1 << 14];
    MPI_Datatype overlapping;
    MPI_Type_create_hvector((int)(size / sizeof scratch) + 1, sizeof scratch, 0, MPI_BYTE,
                            &overlapping);
    MPI_Type_commit(&overlapping);
    MPI_Recv(scratch, 1, overlapping, peer, tag, comm, MPI_STATUS_IGNORE);
    MPI_Type_free(&overlapping);
}

void dpm_drop(size_t size, int peer, int tag, MPI_Comm comm)
{
    for (size_t at = 0; at < size; at += DPM_PIECE_BYTES)
        drop_one(least(DPM_PIECE_BYTES, size - at), peer, tag, comm);
}

int dpm_drop_next(int peer, int tag, MPI_Comm comm)
{
    MPI_Status envelope;
    MPI_Count size = 0;
    DPM_TRY(DPM_MPI(MPI_Probe(peer, tag, comm, &envelope)));
    MPI_Get_elements_x(&envelope, MPI_BYTE, &size);
    drop_one((size_t)size, peer, tag, comm);
    return DPM_OK;
}

int dpm_broadcast(void *data, size_t size, int root, MPI_Comm comm)
{
    for (size_t at = 0; at < size; at += DPM_PIECE_BYTES) {
        int count = (int)least(DPM_PIECE_BYTES, size - at);
        DPM_TRY(DPM_MPI(MPI_Bcast((char *)data + at, count, MPI_BYTE, root, comm)));
    }
    return DPM_OK;
}

int dpm_drop_strays(MPI_Comm comm, MPI_Status *first)
{
    int count = 0;
    dpm_expected stray = {.comm = comm, .source = MPI_ANY_SOURCE, .tag = MPI_ANY_TAG};
    for (int misses = 0; misses < 2;) {
        bool found = false;
        if (dpm_test_arrival(&stray, &found) != DPM_OK || !found) {
            misses++;
            continue;
        }
        if (count++ == 0 && first)
            *first = stray.status;
        dpm_drop_next(stray.status.MPI_SOURCE, stray.status.MPI_TAG, comm);
        misses = 0;
    }
    return count;
}
