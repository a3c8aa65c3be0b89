/* Planning one rank's part in a move: which pieces go where, and in which messages.
 *
 * A piece is an overlap of what one rank holds with what another wants. A rank holds its box, and
 * the ghosts beyond an end of the array that is not periodic. It wants its padded box, whose ghosts
 * beyond a periodic end come from the other end.
 *
 * Both ranks list their pieces in the same order, and cut them into messages by the splits alone,
 * so neither needs to know the other's strides. */
#include "base/error.h"
#include "data/private.h"

#include <stdlib.h>

#define SMALL_BYTES (DPM_CHUNK_BYTES / 4) /* smaller pieces share a message */

typedef struct {
    const dpm_move *move;
    const dpm_array *arrays;
    int count;
    bool halos_only;
    dpm_route *route;
} planner;

/* A stretch of one axis that is both held and wanted, from the start of each padded box. */
typedef struct {
    int64_t from, to, length;
} stretch;

/* Make room for `more` items in a list of `count`, whose room is the next power of two. */
static bool reserve(void **list, size_t count, size_t more, size_t item_bytes)
{
    size_t room = 64;
    while (room < count)
        room *= 2;
    if (*list && count + more <= room)
        return true;
    while (room < count + more)
        room *= 2;
    void *larger = realloc(*list, room * item_bytes);
    if (larger)
        *list = larger;
    return larger != NULL;
}

/* The range, with the ghosts that no neighbour can refill if they are `wanted`. */
static dpm_range lasting(dpm_range range, const dpm_axis *axis, bool wanted)
{
    int halo = wanted && !axis->periodic ? axis->halo : 0;
    return (dpm_range){range.start ? range.start : -halo,
                       range.stop + (range.stop == axis->length ? halo : 0)};
}

/* There are up to three: in place, and across each periodic end. */
static int find_stretches(const dpm_array *array, int axis, int holder, int taker, stretch *found)
{
    const dpm_axis *from = &array->from.split->axes[axis], *to = &array->to.split->axes[axis];
    dpm_range own = dpm_box_of(array->from.split, holder)[axis];
    dpm_range wanted = dpm_box_of(array->to.split, taker)[axis];
    if (own.start == own.stop || wanted.start == wanted.stop)
        return 0;
    wanted = (dpm_range){wanted.start - to->halo, wanted.stop + to->halo};
    dpm_range held = lasting(own, from, !to->periodic);
    int count = 0;
    for (int turn = -to->periodic; turn <= to->periodic; turn++) {
        int64_t shift = turn * to->length;
        if (shift > 0 && held.start >= to->halo)
            continue; /* which also keeps the sums from overflowing */
        int64_t stop = shift > 0 && held.stop > to->halo ? to->halo : held.stop;
        dpm_range both = dpm_overlap((dpm_range){held.start + shift, stop + shift}, wanted);
        if (both.start < both.stop)
            found[count++] = (stretch){both.start - shift - (own.start - from->halo),
                                       both.start - wanted.start, both.stop - both.start};
    }
    return count;
}

static int64_t padded_length(const dpm_split *split, int rank, int axis)
{
    dpm_range range = dpm_box_of(split, rank)[axis];
    return range.stop - range.start + 2 * (int64_t)split->axes[axis].halo;
}

/* Whether the box has no gaps in that rank's padded box, if that is in C order. */
static bool is_one_run(const dpm_split *split, int rank, const stretch *box, int axis_count)
{
    int axis = 0;
    while (axis < axis_count && box[axis].length == 1)
        axis++;
    for (axis++; axis < axis_count; axis++)
        if (box[axis].length != padded_length(split, rank, axis))
            return false;
    return true;
}

/* With a rank of -1, the side is a message, in which the piece lies densely. */
static void find_strides(const dpm_part *part, int rank, size_t item_bytes, const stretch *box,
                         int axis_count, ptrdiff_t *strides)
{
    const dpm_split *split = part->split;
    ptrdiff_t dense = (ptrdiff_t)item_bytes;
    for (int axis = axis_count - 1; axis >= 0; axis--) {
        strides[axis] = rank >= 0 && part->strides ? part->strides[axis] : dense;
        dense *= rank < 0 ? box[axis].length : padded_length(split, rank, axis);
    }
}

static int add_piece(const planner *plan, int index, const stretch *box, int source, int target)
{
    const dpm_array *array = &plan->arrays[index];
    dpm_route *route = plan->route;
    int axis_count = array->from.split->axis_count, new_rank = dpm_new_rank(plan->move, target);
    int holder = source == plan->move->rank ? source : -1;
    int taker = target == plan->move->rank ? new_rank : -1;
    if (!reserve((void **)&route->pieces, route->piece_count, 1, sizeof *route->pieces) ||
        !reserve((void **)&route->repeats, route->repeat_count, (size_t)axis_count,
                 sizeof *route->repeats))
        return dpm_no_memory();
    ptrdiff_t from[DPM_MOST_AXES], to[DPM_MOST_AXES];
    find_strides(&array->from, holder, array->item_bytes, box, axis_count, from);
    find_strides(&array->to, taker, array->item_bytes, box, axis_count, to);
    dpm_piece *piece = &route->pieces[route->piece_count++];
    bool is_dense = is_one_run(array->from.split, source, box, axis_count) &&
                    is_one_run(array->to.split, new_rank, box, axis_count);
    *piece = (dpm_piece){.array = index,
                         .repeat_count = axis_count,
                         .first_repeat = route->repeat_count,
                         .run_bytes = array->item_bytes,
                         .bytes = array->item_bytes,
                         .message_bytes = is_dense ? DPM_WINDOW_BYTES : DPM_CHUNK_BYTES};
    dpm_repeat *repeats = route->repeats + route->repeat_count;
    for (int axis = 0; axis < axis_count; axis++) {
        repeats[axis] = (dpm_repeat){(size_t)box[axis].length, from[axis], to[axis]};
        piece->from_offset += holder < 0 ? 0 : box[axis].from * from[axis];
        piece->to_offset += taker < 0 ? 0 : box[axis].to * to[axis];
        piece->bytes *= (size_t)box[axis].length;
    }
    /* Open MPI calls memcpy for each run of 16 bytes, which costs more than packing's extra copy.
     */
    piece->is_described = plan->move->prefers_datatypes && piece->bytes >= SMALL_BYTES &&
                          piece->bytes <= DPM_WINDOW_BYTES &&
                          (size_t)box[axis_count - 1].length * array->item_bytes != 16;
    if (piece->is_described)
        piece->message_bytes = piece->bytes;
    dpm_fold_piece(piece, repeats);
    route->repeat_count += (size_t)piece->repeat_count;
    return DPM_OK;
}

/* Add the pieces of one array that go from one rank of the communicator to another. */
static int add_pieces(const planner *plan, int index, int source, int target)
{
    const dpm_array *array = &plan->arrays[index];
    int axis_count = array->from.split->axis_count;
    int taker = dpm_new_rank(plan->move, target), counts[DPM_MOST_AXES], chosen[DPM_MOST_AXES];
    stretch stretches[DPM_MOST_AXES][3], box[DPM_MOST_AXES];
    if (source >= plan->move->old_size || taker < 0 || array->item_bytes == 0 || axis_count < 1)
        return DPM_OK;
    for (int axis = 0; axis < axis_count; axis++) {
        counts[axis] = find_stretches(array, axis, source, taker, stretches[axis]);
        chosen[axis] = 0;
        if (counts[axis] == 0)
            return DPM_OK;
    }
    for (int turning = 0; turning >= 0;) { /* through every choice of stretches, as an odometer */
        bool is_in_place = plan->halos_only && source == target;
        for (int axis = 0; axis < axis_count; axis++) {
            box[axis] = stretches[axis][chosen[axis]];
            is_in_place &= box[axis].from == box[axis].to;
        }
        if (!is_in_place)
            DPM_TRY(add_piece(plan, index, box, source, target));
        for (turning = axis_count - 1; turning >= 0 && ++chosen[turning] == counts[turning];)
            chosen[turning--] = 0;
    }
    return DPM_OK;
}

/* Have MPI take a whole piece where it lies. Memory that runs backwards stays packed, since Open
 * MPI reads a stride of -1 as one that was not given. */
static void describe(const dpm_route *route, dpm_direction side, dpm_packet *packet)
{
    const dpm_piece *piece = &route->pieces[packet->piece];
    const dpm_repeat *repeats = route->repeats + piece->first_repeat;
    for (int i = 0; i < piece->repeat_count; i++)
        if ((side == DPM_SEND ? repeats[i].from_stride : repeats[i].to_stride) <= 0)
            return;
    MPI_Type_contiguous((int)piece->run_bytes, MPI_BYTE, &packet->type);
    for (int i = piece->repeat_count - 1; i >= 0; i--) {
        dpm_repeat repeat = repeats[i];
        MPI_Datatype inner = packet->type;
        MPI_Type_create_hvector((int)repeat.count, 1,
                                side == DPM_SEND ? repeat.from_stride : repeat.to_stride, inner,
                                &packet->type);
        MPI_Type_free(&inner);
    }
    MPI_Type_commit(&packet->type);
    packet->is_packed = false;
}

/* Cut the pieces from `first` on into messages. */
static int add_packets(dpm_route *route, dpm_direction side, int peer, size_t first)
{
    size_t *count = &route->packet_counts[side];
    size_t turn = 0;
    dpm_packet *shared = NULL; /* the last, if small pieces may join it */
    for (size_t i = first; i < route->piece_count; i++) {
        const dpm_piece *piece = &route->pieces[i];
        bool is_small = piece->bytes < SMALL_BYTES;
        if (is_small && shared && shared->bytes + piece->bytes <= DPM_CHUNK_BYTES) {
            shared->bytes += piece->bytes;
            shared->is_packed = true;
            continue;
        }
        for (size_t at = 0; at < piece->bytes; at += piece->message_bytes) {
            if (!reserve((void **)&route->packets[side], *count, 1, sizeof(dpm_packet)))
                return dpm_no_memory();
            size_t left = piece->bytes - at;
            size_t bytes = left < piece->message_bytes ? left : piece->message_bytes;
            bool is_packed = at % piece->run_bytes + bytes > piece->run_bytes;
            route->packets[side][(*count)++] =
                (dpm_packet){peer, is_packed, i, at, bytes, turn++, 0, MPI_BYTE};
            if (is_packed && piece->is_described)
                describe(route, side, &route->packets[side][*count - 1]);
        }
        shared = is_small ? &route->packets[side][*count - 1] : NULL;
    }
    return DPM_OK;
}

static int compare_turns(const void *left, const void *right)
{
    const dpm_packet *a = left, *b = right;
    if (a->turn != b->turn)
        return a->turn < b->turn ? -1 : 1;
    return (a->piece > b->piece) - (a->piece < b->piece);
}

/* Packed messages follow each other round the window, and none straddles its end. */
static void place_packets(dpm_packet *packets, size_t count)
{
    for (size_t i = 0, position = 0; i < count; i++) {
        size_t bytes = packets[i].is_packed ? packets[i].bytes : 0;
        if (position % DPM_WINDOW_BYTES + bytes > DPM_WINDOW_BYTES)
            position += DPM_WINDOW_BYTES - position % DPM_WINDOW_BYTES;
        packets[i].position = position;
        position += bytes;
    }
}

/* In each turn a rank sends one message to the next rank, one to the rank after that, and so on, so
 * that all its takers work at once. It receives in the matching order. The oldest unfinished
 * message is therefore posted at both ends, however small the window, and no move can lock up. */
int dpm_plan_route(const dpm_move *move, const dpm_array *arrays, int count, bool halos_only,
                   dpm_route *route)
{
    planner plan = {move, arrays, count, halos_only, route};
    int rank = move->rank, size = move->size;
    *route = (dpm_route){0};
    for (int i = 0; i < count; i++)
        DPM_TRY(add_pieces(&plan, i, rank, rank));
    route->kept_count = route->piece_count;
    for (dpm_direction side = DPM_SEND; side <= DPM_RECEIVE; side++) {
        for (int distance = 1; distance < size; distance++) {
            int peer = (side == DPM_SEND ? rank + distance : rank + size - distance) % size;
            size_t first = route->piece_count;
            for (int i = 0; i < count; i++)
                DPM_TRY(add_pieces(&plan, i, side == DPM_SEND ? rank : peer,
                                   side == DPM_SEND ? peer : rank));
            DPM_TRY(add_packets(route, side, peer, first));
        }
        if (route->packet_counts[side] > 1)
            qsort(route->packets[side], route->packet_counts[side], sizeof(dpm_packet),
                  compare_turns);
        place_packets(route->packets[side], route->packet_counts[side]);
    }
    return DPM_OK;
}

void dpm_free_route(dpm_route *route)
{
    for (dpm_direction side = DPM_SEND; side <= DPM_RECEIVE; side++)
        for (size_t i = 0; i < route->packet_counts[side]; i++)
            if (route->packets[side][i].type != MPI_BYTE)
                MPI_Type_free(&route->packets[side][i].type);
    free(route->repeats);
    free(route->pieces);
    free(route->packets[DPM_SEND]);
    free(route->packets[DPM_RECEIVE]);
    *route = (dpm_route){0};
}

static uint64_t count_arriving(const dpm_move *move, const dpm_array *array, int rank)
{
    const dpm_split *from = array->from.split, *to = array->to.split;
    int taker = dpm_new_rank(move, rank);
    if (taker < 0 || dpm_is_empty(to, taker))
        return 0;
    uint64_t all = 1, kept = rank < move->old_size && !dpm_is_empty(from, rank);
    for (int axis = 0; axis < to->axis_count; axis++) {
        dpm_range wanted = lasting(dpm_box_of(to, taker)[axis], &to->axes[axis], true);
        all *= (uint64_t)(wanted.stop - wanted.start);
        if (kept) {
            wanted =
                dpm_overlap(wanted, lasting(dpm_box_of(from, rank)[axis], &from->axes[axis], true));
            kept *= wanted.stop > wanted.start ? (uint64_t)(wanted.stop - wanted.start) : 0;
        }
    }
    return (all - kept) * array->item_bytes;
}

uint64_t dpm_count_moving_bytes(const dpm_move *move, const dpm_array *arrays, int count)
{
    uint64_t bytes = 0;
    for (int i = 0; i < count; i++)
        for (int rank = 0; rank < move->size; rank++)
            bytes += count_arriving(move, &arrays[i], rank);
    return bytes;
}
