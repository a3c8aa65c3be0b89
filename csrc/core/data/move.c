/* Moving and gathering arrays. Cost: one reduction that compares the arguments, and then messages
 * only between ranks whose boxes overlap. The extra memory is the two windows of a flow. */
#include "base/alike.h"
#include "base/error.h"
#include "base/hash.h"
#include "base/private_comm.h"
#include "base/wait.h"
#include "data/private.h"

#include <stdlib.h>

dpm_move dpm_move_within(MPI_Comm comm)
{
    dpm_move move = {.comm = comm};
    MPI_Comm_rank(comm, &move.rank);
    MPI_Comm_size(comm, &move.size);
    move.old_size = move.new_size = move.size;
    return move;
}

int dpm_move_bytes(const dpm_move *move, void *data, size_t size)
{
    const char *call = "dpm_job_broadcast";
    int problem = data || size == 0
                      ? DPM_OK
                      : dpm_fail(DPM_ERR_ARGUMENT, "a process gave %s no buffer", call);
    DPM_TRY(dpm_require_alike(move->comm, problem, &(dpm_signature){call, {{"size", size}}}));
    return dpm_broadcast(data, size, 0, move->comm);
}

static int check_array(const dpm_move *move, const dpm_array *array, uint64_t *digest)
{
    int old_rank = move->rank < move->old_size ? move->rank : -1;
    DPM_TRY(dpm_check_part(&array->to, array->item_bytes, move->new_size,
                           dpm_new_rank(move, move->rank), DPM_ERR_MEMORY));
    DPM_TRY(dpm_check_part(&array->from, array->item_bytes, move->old_size, old_rank,
                           DPM_ERR_ARGUMENT));
    const dpm_split *from = array->from.split, *to = array->to.split;
    bool is_alike = from->axis_count == to->axis_count;
    for (int axis = 0; is_alike && axis < to->axis_count; axis++)
        is_alike = from->axes[axis].length == to->axes[axis].length;
    if (!is_alike)
        return dpm_fail(DPM_ERR_ARGUMENT, "the two splits of an array have different shapes");
    *digest = dpm_hash(&array->item_bytes, sizeof array->item_bytes, *digest);
    *digest = dpm_hash(&from->digest, sizeof from->digest, *digest);
    *digest = dpm_hash(&to->digest, sizeof to->digest, *digest);
    return DPM_OK;
}

/* Without a signature, the ranks compare the arrays' number and digest. */
static int move_alike(dpm_move *move, const dpm_array *arrays, int count, int problem,
                      const dpm_signature *signature)
{
    dpm_route route = {0};
    dpm_flow flow = {0};
    uint64_t digest = 1;
    if (problem == DPM_OK && (count < 0 || (count > 0 && !arrays)))
        problem = dpm_fail(DPM_ERR_ARGUMENT, "a process gave no list of arrays to move");
    for (int i = 0; problem == DPM_OK && i < count; i++)
        problem = check_array(move, &arrays[i], &digest);
    if (problem == DPM_OK)
        problem = dpm_plan_route(move, arrays, count, false, &route);
    if (problem == DPM_OK)
        problem = dpm_reserve_windows(&flow);
    dpm_signature own = {"a move of arrays",
                         {{"their number", (uint64_t)count},
                          {"the checksum of their splits and item sizes", digest}}};
    int status = dpm_require_alike(move->comm, problem, signature ? signature : &own);
    if (status == DPM_OK && problem == DPM_OK) {
        move->bytes_moved += dpm_count_moving_bytes(move, arrays, count);
        status = dpm_start_flow(&flow, &route, arrays, move->comm, DPM_TAG_MOVE);
        if (status == DPM_OK)
            status = dpm_wait(&(dpm_waiting){.test = dpm_test_flow, .subject = &flow});
        dpm_stop_flow(&flow, NULL);
    }
    free(flow.windows);
    dpm_free_route(&route);
    return status;
}

int dpm_move_arrays(dpm_move *move, const dpm_array *arrays, int count, int problem)
{
    return move_alike(move, arrays, count, problem, NULL);
}

int dpm_redistribute(MPI_Comm comm, const dpm_array *arrays, int count)
{
    dpm_private_comm *private_comm = NULL;
    DPM_TRY(dpm_private_comm_of(comm, &private_comm));
    dpm_move move = dpm_move_within(private_comm->comm);
    return dpm_move_arrays(&move, arrays, count, DPM_OK);
}

int dpm_move_blocks(dpm_move *move, const dpm_layout *layout, const void *old_block,
                    void *new_block)
{
    dpm_split *from = NULL, *to = NULL;
    int problem = dpm_check_layout(layout, move->new_size);
    if (problem == DPM_OK)
        problem = dpm_split_layout(layout, move->old_size, &from);
    if (problem == DPM_OK)
        problem = dpm_split_layout(layout, move->new_size, &to);
    dpm_layout given = layout ? *layout : (dpm_layout){0};
    dpm_signature signature = {"dpm_job_move",
                               {{"outer", given.outer},
                                {"length", (uint64_t)given.length},
                                {"row_bytes", given.row_bytes},
                                {"halo", (uint64_t)given.halo},
                                {"periodic", dpm_wraps(&given)}}};
    dpm_array array = {given.row_bytes, {from, (void *)old_block, NULL}, {to, new_block, NULL}};
    int status = move_alike(move, &array, 1, problem, &signature);
    dpm_split_free(&from);
    dpm_split_free(&to);
    return status;
}

int dpm_check_gather(const dpm_layout *layout, const void *block, void *whole, int size, int rank,
                     int root)
{
    DPM_TRY(dpm_check_block(layout, block, size, rank));
    if (rank == root && !whole && layout->outer && layout->length && layout->row_bytes)
        return dpm_fail(DPM_ERR_MEMORY, "rank %d has no room for its part of an array", rank);
    return DPM_OK;
}

int dpm_gather(MPI_Comm comm, const dpm_layout *layout, const void *block, void *whole, int root)
{
    dpm_move move = dpm_move_within(comm);
    dpm_split *from = NULL, *to = NULL;
    dpm_axis axes[] = {{(int64_t)layout->outer, 0, 0}, {layout->length, 0, 0}};
    dpm_range(*boxes)[2] = calloc((size_t)move.size, sizeof *boxes);
    int problem = boxes ? dpm_split_layout(layout, move.size, &from) : dpm_no_memory();
    if (problem == DPM_OK) {
        boxes[root][0].stop = axes[0].length;
        boxes[root][1].stop = axes[1].length;
        problem = dpm_split_create(axes, 2, *boxes, move.size, &to);
    }
    dpm_array array = {layout->row_bytes, {from, (void *)block, NULL}, {to, whole, NULL}};
    int status = dpm_move_arrays(&move, &array, 1, problem);
    dpm_split_free(&from);
    dpm_split_free(&to);
    free(boxes);
    return status;
}
