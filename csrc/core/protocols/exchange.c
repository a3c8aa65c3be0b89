/* The sparse exchange. Each destination gets a notice: the payload's size, its
 * label and, if that keeps the notice eager, the payload too. Larger payloads
 * follow once every rank knows that no rank had a problem. */
#include "protocols/exchange.h"

#include "base/error.h"
#include "base/wait.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { TRIALS = 16 };

typedef struct {
    uint64_t size, label_size;
} notice_head;

static void destroy_state(void *subject)
{
    dpm_exchange_state *state = subject;
    if (!state->abandoned) { /* else MPI may still use them */
        free(state->sent.data);
        free(state->received.data);
    }
    free(state->outgoing.data);
    free(state->incoming.data);
    free(state->parcels_out.data);
    free(state->parcels_in.data);
    dpm_requests_free(&state->requests);
    free(state);
}

int dpm_exchange_state_of(MPI_Comm comm, dpm_exchange_state **state)
{
    dpm_private_comm *private_comm = NULL;
    DPM_TRY(dpm_private_comm_of(comm, &private_comm));
    *state = dpm_private_comm_state(private_comm, DPM_SLOT_EXCHANGE, sizeof **state, destroy_state);
    if (!*state)
        return dpm_no_memory();
    (*state)->private_comm = private_comm;
    return DPM_OK;
}

/* Notices and parcels both begin with their rank. */
static int by_rank(const void *a, const void *b)
{
    int first, second;
    memcpy(&first, a, sizeof first);
    memcpy(&second, b, sizeof second);
    return (first > second) - (first < second);
}

static void sort_by_rank(dpm_arena *list, size_t item_size)
{
    for (size_t at = item_size; at + item_size <= list->size; at += item_size) {
        if (by_rank(list->data + at - item_size, list->data + at) > 0) {
            qsort(list->data, list->size / item_size, item_size, by_rank);
            return;
        }
    }
}

static dpm_parcel *parcels(const dpm_arena *list, int *count)
{
    *count = (int)(list->size / sizeof(dpm_parcel));
    return (void *)list->data;
}

static bool rides_along(const dpm_parcel *parcel)
{
    return parcel->size == 0 ||
           sizeof(notice_head) + dpm_arena_room(parcel->label_size) + parcel->size <=
               DPM_EAGER_BYTES;
}

static int write_notice(dpm_exchange_state *state, const dpm_parcel *parcel)
{
    size_t payload_at = sizeof(notice_head) + dpm_arena_room(parcel->label_size);
    size_t payload_size = rides_along(parcel) ? parcel->size : 0;
    dpm_notice notice = {parcel->rank, state->sent.size, payload_at + dpm_arena_room(payload_size)};
    char *room = dpm_arena_add(&state->sent, notice.size);
    dpm_notice *entry = room ? dpm_arena_add(&state->outgoing, sizeof notice) : NULL;
    if (!entry)
        return dpm_no_memory();
    *entry = notice;
    memset(room + payload_at - 8, 0, 8); /* the padding */
    memset(room + notice.size - 8, 0, 8);
    *(notice_head *)room = (notice_head){parcel->size, parcel->label_size};
    if (parcel->label_size)
        memcpy(room + sizeof(notice_head), parcel->label, parcel->label_size);
    if (payload_size)
        memcpy(room + payload_at, parcel->data, payload_size);
    return DPM_OK;
}

static int write_notices(dpm_exchange_state *state, const dpm_parcel *sends, int count)
{
    const dpm_private_comm *private_comm = state->private_comm;
    if (count == 0)
        return DPM_OK;
    dpm_parcel *sorted = dpm_arena_add(&state->parcels_out, (size_t)count * sizeof *sends);
    if (!sorted)
        return dpm_no_memory();
    memcpy(sorted, sends, (size_t)count * sizeof *sends);
    sort_by_rank(&state->parcels_out, sizeof *sends);
    for (int i = 0; i < count; i++) {
        int rank = sorted[i].rank;
        if (rank < 0 || rank >= private_comm->size)
            return dpm_fail(DPM_ERR_ARGUMENT, "rank %d sends to rank %d, but the ranks are 0 to %d",
                            private_comm->rank, rank, private_comm->size - 1);
        if (i > 0 && rank == sorted[i - 1].rank)
            return dpm_fail(DPM_ERR_ARGUMENT, "rank %d has two messages for rank %d",
                            private_comm->rank, rank);
        if (!sorted[i].data && sorted[i].size > 0)
            return dpm_fail(DPM_ERR_ARGUMENT, "rank %d has no data in its message for rank %d",
                            private_comm->rank, rank);
        if (rank != private_comm->rank)
            DPM_TRY(write_notice(state, &sorted[i]));
    }
    return DPM_OK;
}

static const dpm_parcel *parcel_to_self(const dpm_exchange_state *state)
{
    int count;
    const dpm_parcel *sends = parcels(&state->parcels_out, &count);
    return count ? bsearch(&state->private_comm->rank, sends, (size_t)count, sizeof *sends, by_rank)
                 : NULL;
}

static int read_notices(dpm_exchange_state *state)
{
    const dpm_notice *notices = (void *)state->incoming.data;
    size_t count = state->incoming.size / sizeof *notices;
    const dpm_parcel *own = parcel_to_self(state);
    dpm_parcel *arrivals =
        dpm_arena_add(&state->parcels_in, (count + (own != NULL)) * sizeof *arrivals);
    if (!arrivals)
        return dpm_no_memory();
    for (size_t i = 0; i < count; i++) {
        const notice_head *head = (void *)(state->received.data + notices[i].offset);
        arrivals[i] = (dpm_parcel){notices[i].rank, head + 1, head->label_size, NULL, head->size};
    }
    if (own)
        arrivals[count] = (dpm_parcel){own->rank, own->label, own->label_size, NULL, own->size};
    sort_by_rank(&state->parcels_in, sizeof *arrivals);
    return DPM_OK;
}

static int discover_by(dpm_exchange_state *state, dpm_method method)
{
    return method == DPM_METHOD_NBX ? dpm_discover_nbx(state) : dpm_discover_dense(state);
}

/* The first exchanges on a communicator take turns with the two methods. Each
 * rank keeps its best time with each, and the lower sum wins. */
static int discover(dpm_exchange_state *state, dpm_method method)
{
    if (method == DPM_METHOD_AUTO)
        method = state->private_comm->size <= 2 ? DPM_METHOD_DENSE : state->chosen;
    if (method != DPM_METHOD_AUTO)
        return discover_by(state, method);

    int turn = state->trials++ % 2;
    double *best = state->best_seconds, started = dpm_seconds();
    DPM_TRY(discover_by(state, turn ? DPM_METHOD_NBX : DPM_METHOD_DENSE));
    best[turn] = fmin(state->trials > 2 ? best[turn] : INFINITY, dpm_seconds() - started);
    if (state->trials < TRIALS)
        return DPM_OK;
    int64_t sums[2] = {(int64_t)(best[0] * 1e9), (int64_t)(best[1] * 1e9)};
    DPM_TRY(DPM_MPI(
        MPI_Allreduce(MPI_IN_PLACE, sums, 2, MPI_INT64_T, MPI_SUM, state->private_comm->comm)));
    state->chosen = sums[1] < sums[0] ? DPM_METHOD_NBX : DPM_METHOD_DENSE;
    return DPM_OK;
}

int dpm_announce(dpm_exchange_state *state, dpm_method method, const dpm_parcel *sends, int count,
                 int problem, dpm_parcel **arrivals, int *arrival_count)
{
    if (state->abandoned)
        return dpm_fail(DPM_ERR_USAGE, "an exchange on this communicator was interrupted, so its "
                                       "ranks are out of step; use a new communicator");
    state->sent.size = state->received.size = state->outgoing.size = state->incoming.size = 0;
    state->parcels_out.size = state->parcels_in.size = 0;
    if (problem == DPM_OK)
        problem = write_notices(state, sends, count);
    state->failed = problem != DPM_OK;
    if (state->failed)
        state->outgoing.size = 0;

    int status = discover(state, method);
    state->round++;
    state->abandoned = status != DPM_OK;
    state->private_comm->must_last |= state->abandoned;
    DPM_TRY(status);
    if (state->failed)
        return dpm_share_error(state->private_comm->comm, problem);
    DPM_TRY(read_notices(state));
    *arrivals = parcels(&state->parcels_in, arrival_count);
    return DPM_OK;
}

bool dpm_delivery_waits(const dpm_exchange_state *state)
{
    const dpm_arena *lists[] = {&state->parcels_in, &state->parcels_out};
    for (int side = 0; side < 2; side++) {
        int count;
        const dpm_parcel *list = parcels(lists[side], &count);
        for (int i = 0; i < count; i++)
            if (!rides_along(&list[i]))
                return true;
    }
    return false;
}

int dpm_deliver(dpm_exchange_state *state)
{
    const dpm_private_comm *private_comm = state->private_comm;
    int in_count, out_count;
    const dpm_parcel *in = parcels(&state->parcels_in, &in_count);
    const dpm_parcel *out = parcels(&state->parcels_out, &out_count);
    for (int i = 0; i < in_count; i++)
        if (in[i].rank != private_comm->rank && in[i].data && !rides_along(&in[i]))
            DPM_TRY(dpm_post(&state->requests, DPM_RECEIVE, in[i].data, in[i].size, in[i].rank,
                             DPM_TAG_PAYLOAD, private_comm->comm));
    for (int i = 0; i < out_count; i++)
        if (out[i].rank != private_comm->rank && !rides_along(&out[i]))
            DPM_TRY(dpm_post(&state->requests, DPM_SEND, out[i].data, out[i].size, out[i].rank,
                             DPM_TAG_PAYLOAD, private_comm->comm));
    for (int i = 0; i < in_count; i++) {
        const dpm_parcel *own = in[i].rank == private_comm->rank ? parcel_to_self(state) : NULL;
        if (!in[i].data && !own && !rides_along(&in[i]))
            dpm_drop(in[i].size, in[i].rank, DPM_TAG_PAYLOAD, private_comm->comm);
        if (!in[i].data || in[i].size == 0)
            continue;
        if (own)
            memcpy(in[i].data, own->data, in[i].size);
        else if (rides_along(&in[i]))
            memcpy(in[i].data, (const char *)in[i].label + dpm_arena_room(in[i].label_size),
                   in[i].size);
    }
    return dpm_requests_finish(&state->requests);
}

static size_t aligned(size_t size)
{
    return (size + _Alignof(max_align_t) - 1) & ~(_Alignof(max_align_t) - 1);
}

/* Lay the list and its payloads out in one allocation. */
static dpm_message *make_room(dpm_parcel *arrivals, int count)
{
    size_t list_bytes = aligned((size_t)count * sizeof(dpm_message) + 1), total = list_bytes;
    for (int i = 0; i < count; i++)
        total += aligned(arrivals[i].size);
    dpm_message *messages = malloc(total);
    if (!messages)
        return NULL;
    char *room = (char *)messages + list_bytes;
    for (int i = 0; i < count; room += aligned(arrivals[i++].size)) {
        arrivals[i].data = room;
        messages[i] = (dpm_message){arrivals[i].rank, room, arrivals[i].size};
    }
    return messages;
}

int dpm_exchange(MPI_Comm comm, const dpm_message *sends, int send_count, dpm_message **received,
                 int *received_count)
{
    dpm_exchange_state *state = NULL;
    *received = NULL;
    *received_count = 0;
    DPM_TRY(dpm_exchange_state_of(comm, &state));

    int problem = DPM_OK, count = 0;
    bool listed = send_count == 0 || (send_count > 0 && sends);
    dpm_parcel few[8], *out = listed ? few : NULL, *arrivals = NULL;
    if (listed && (size_t)send_count > sizeof few / sizeof *few)
        out = calloc((size_t)send_count, sizeof *out);
    if (!listed)
        problem = dpm_fail(DPM_ERR_ARGUMENT, "rank %d gave no list of %d messages",
                           state->private_comm->rank, send_count);
    else if (!out)
        problem = dpm_no_memory();
    for (int i = 0; out && i < send_count; i++)
        out[i] = (dpm_parcel){.rank = sends[i].rank, .data = sends[i].data, .size = sends[i].size};
    int status = dpm_announce(state, DPM_METHOD_AUTO, out, send_count, problem, &arrivals, &count);
    if (out != few)
        free(out);
    DPM_TRY(status);

    dpm_message *messages = make_room(arrivals, count);
    status = dpm_deliver(state);
    if (status == DPM_OK && !messages)
        status = dpm_no_memory();
    if (status != DPM_OK) {
        free(messages);
        return status;
    }
    *received = messages;
    *received_count = count;
    return DPM_OK;
}
