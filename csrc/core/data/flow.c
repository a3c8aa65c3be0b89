/* Sending and receiving the messages of a route, with a bounded number in flight. Those that do not
 * lie in one run of the array's memory are packed into a window, or unpacked from one. */
#include "base/error.h"
#include "base/wait.h"
#include "data/private.h"

#include <stdlib.h>

enum { POSTS_IN_A_TURN = 4 };

static char *place_in_window(const dpm_flow *flow, dpm_direction side, const dpm_packet *packet)
{
    return flow->windows + side * DPM_WINDOW_BYTES + packet->position % DPM_WINDOW_BYTES;
}

static char *place_in_array(const dpm_flow *flow, dpm_direction side, const dpm_packet *packet)
{
    const dpm_piece *piece = &flow->route->pieces[packet->piece];
    const dpm_array *array = &flow->arrays[piece->array];
    ptrdiff_t from, to;
    dpm_locate(piece, flow->route->repeats + piece->first_repeat, packet->at, &from, &to);
    return side == DPM_SEND ? (char *)array->from.data + from : (char *)array->to.data + to;
}

/* Pack a message that is to be sent, or unpack one that has been received. */
static void convert(const dpm_flow *flow, dpm_direction side, const dpm_packet *packet)
{
    char *packed = place_in_window(flow, side, packet);
    const dpm_piece *next = &flow->route->pieces[packet->piece];
    for (size_t left = packet->bytes, at = packet->at; left > 0; at = 0) {
        dpm_piece piece = *next++;
        const dpm_array *array = &flow->arrays[piece.array];
        size_t bytes = piece.bytes - at < left ? piece.bytes - at : left;
        *(side == DPM_SEND ? &piece.to_offset : &piece.from_offset) -= (ptrdiff_t)at;
        dpm_copy_piece(&piece, flow->route->repeats + piece.first_repeat,
                       side == DPM_SEND ? array->from.data : packed,
                       side == DPM_SEND ? packed : array->to.data, at, bytes);
        packed += bytes;
        left -= bytes;
    }
}

static int post_what_fits(dpm_flow *flow, dpm_direction side)
{
    const dpm_packet *packets = flow->route->packets[side];
    size_t *posted = &flow->sides[side].posted, oldest = flow->sides[side].finished;
    for (; *posted < flow->route->packet_counts[side]; ++*posted) {
        const dpm_packet *packet = &packets[*posted];
        size_t end = packet->position + (packet->is_packed ? packet->bytes : 0);
        if (*posted - oldest == DPM_MOST_IN_FLIGHT ||
            end - packets[oldest].position > DPM_WINDOW_BYTES)
            break;
        char *data = (packet->is_packed ? place_in_window : place_in_array)(flow, side, packet);
        MPI_Request *request = &flow->sides[side].requests[*posted % DPM_MOST_IN_FLIGHT];
        MPI_Datatype type = packet->type;
        int count = type == MPI_BYTE ? (int)packet->bytes : 1, peer = packet->peer;
        if (side == DPM_SEND && packet->is_packed)
            convert(flow, side, packet);
        DPM_TRY(side == DPM_SEND
                    ? DPM_MPI(MPI_Isend(data, count, type, peer, flow->tag, flow->comm, request))
                    : DPM_MPI(MPI_Irecv(data, count, type, peer, flow->tag, flow->comm, request)));
    }
    return DPM_OK;
}

int dpm_reserve_windows(dpm_flow *flow)
{
    if (!flow->windows)
        flow->windows = malloc(2 * DPM_WINDOW_BYTES);
    return flow->windows ? DPM_OK : dpm_no_memory();
}

/* A new block may lie within the old one. */
static bool is_in_place(const dpm_piece *piece, const dpm_repeat *repeats, const dpm_array *array)
{
    for (int i = 0; i < piece->repeat_count; i++)
        if (repeats[i].from_stride != repeats[i].to_stride)
            return false;
    return (char *)array->from.data + piece->from_offset ==
           (char *)array->to.data + piece->to_offset;
}

int dpm_start_flow(dpm_flow *flow, const dpm_route *route, const dpm_array *arrays, MPI_Comm comm,
                   int tag)
{
    flow->route = route;
    flow->arrays = arrays;
    flow->comm = comm;
    flow->tag = tag;
    DPM_TRY(post_what_fits(flow, DPM_RECEIVE));
    DPM_TRY(post_what_fits(flow, DPM_SEND));
    for (size_t i = 0; i < route->kept_count; i++) {
        const dpm_piece *piece = &route->pieces[i];
        const dpm_array *array = &arrays[piece->array];
        if (is_in_place(piece, route->repeats + piece->first_repeat, array))
            continue;
        for (size_t at = 0; at < piece->bytes; at += DPM_WINDOW_BYTES) {
            size_t left = piece->bytes - at;
            bool done;
            if (at > 0) /* so that the others need not wait for a long copy */
                DPM_TRY(dpm_test_flow(flow, &done));
            dpm_copy_piece(piece, route->repeats + piece->first_repeat, array->from.data,
                           array->to.data, at, left < DPM_WINDOW_BYTES ? left : DPM_WINDOW_BYTES);
        }
    }
    return DPM_OK;
}

/* Messages are finished in order, which frees the window in order. MPI may copy a message as its
 * receive is posted, so one turn posts only a few, lest the other side starve. */
static int advance(dpm_flow *flow, dpm_direction side)
{
    size_t *finished = &flow->sides[side].finished, *posted = &flow->sides[side].posted;
    for (size_t most = *posted + POSTS_IN_A_TURN; *finished < *posted && *posted < most;) {
        bool done = false;
        DPM_TRY(
            dpm_test_request(&flow->sides[side].requests[*finished % DPM_MOST_IN_FLIGHT], &done));
        if (!done)
            break;
        const dpm_packet *packet = &flow->route->packets[side][(*finished)++];
        if (side == DPM_RECEIVE && packet->is_packed)
            convert(flow, side, packet);
        DPM_TRY(post_what_fits(flow, side));
    }
    return DPM_OK;
}

int dpm_test_flow(void *subject, bool *done)
{
    dpm_flow *flow = subject;
    *done = true;
    for (dpm_direction side = DPM_SEND; side <= DPM_RECEIVE; side++) {
        DPM_TRY(advance(flow, side));
        *done &= flow->sides[side].finished == flow->route->packet_counts[side];
    }
    return DPM_OK;
}

void dpm_stop_flow(dpm_flow *flow, dpm_requests *unfinished)
{
    for (dpm_direction side = DPM_SEND; side <= DPM_RECEIVE; side++) {
        for (size_t i = flow->sides[side].finished; i < flow->sides[side].posted; i++) {
            MPI_Request *request = &flow->sides[side].requests[i % DPM_MOST_IN_FLIGHT];
            if (side == DPM_RECEIVE && *request != MPI_REQUEST_NULL)
                MPI_Cancel(request);
            MPI_Request *kept = unfinished ? dpm_requests_add(unfinished) : NULL;
            if (kept)
                *kept = *request;
            flow->windows = NULL; /* left to MPI, which may yet use them */
        }
        flow->sides[side].posted = flow->sides[side].finished = 0;
    }
}
