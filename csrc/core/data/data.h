/* The data layer: arrays that are split in boxes, and rows. It moves them between the ranks of any
 * communicator, and knows nothing of a job. The caller owns every buffer.
 *
 * A resize, a gather, a change of layout and a halo update are one operation: each rank gets the
 * overlaps of its padded box with the boxes that the ranks hold. route.c finds those, and flow.c
 * sends them. */
#ifndef DPM_DATA_H
#define DPM_DATA_H

#include "base/transfer.h"
#include "data/calls.h"

/* Lower tags are the caller's, and halos take all from theirs on. */
enum { DPM_TAG_MOVE = 8, DPM_TAG_HALO };

/* ---- split.c. All are local. ---- */

struct dpm_split {
    int axis_count, size;
    uint64_t digest; /* equal for equal splits */
    dpm_axis *axes;  /* `periodic` is 0 or 1, and 0 without a halo */
    dpm_range *boxes;
};

static inline const dpm_range *dpm_box_of(const dpm_split *split, int rank)
{
    return split->boxes + (size_t)rank * (size_t)split->axis_count;
}

static inline bool dpm_is_empty(const dpm_split *split, int rank)
{
    const dpm_range *box = dpm_box_of(split, rank);
    for (int axis = 0; axis < split->axis_count; axis++)
        if (box[axis].stop <= box[axis].start)
            return true;
    return false;
}

static inline dpm_range dpm_overlap(dpm_range a, dpm_range b)
{
    return (dpm_range){a.start > b.start ? a.start : b.start, a.stop < b.stop ? a.stop : b.stop};
}

/* Gives `code` if `rank`, which may be -1, has items of the part but no memory for them, and
 * DPM_ERR_ARGUMENT unless the part is split among `size` ranks. */
int dpm_check_part(const dpm_part *part, size_t item_bytes, int size, int rank, int code);

/* ---- layout.c. All are local. ---- */

/* DPM_ERR_ARGUMENT if the layout cannot be split among `size` ranks. The second also gives it if
 * `rank` has rows but no block. */
int dpm_check_layout(const dpm_layout *layout, int size);
int dpm_check_block(const dpm_layout *layout, const void *block, int size, int rank);

/* Without a halo, `periodic` means nothing. */
static inline bool dpm_wraps(const dpm_layout *layout)
{
    return layout->periodic && layout->halo;
}

/* Spell a call as "name(layout more)", for a vote. The layout may be NULL. */
enum { DPM_LAYOUT_CALL_BYTES = 256 };
void dpm_spell_layout(char call[DPM_LAYOUT_CALL_BYTES], const char *name, const dpm_layout *layout,
                      const char *more);

/* ---- flow.c. All are local. ---- */

typedef struct dpm_route dpm_route;

/* The messages of a route on their way. Start it as {0}, and use it for one route after another. */
enum { DPM_MOST_IN_FLIGHT = 64 };
typedef struct {
    const dpm_route *route;
    const dpm_array *arrays;
    MPI_Comm comm;
    int tag;
    char *windows; /* for packed messages */
    struct {
        size_t posted, finished;
        MPI_Request requests[DPM_MOST_IN_FLIGHT];
    } sides[2]; /* by dpm_direction */
} dpm_flow;

/* A test for dpm_waiting. */
int dpm_test_flow(void *flow, bool *done);

/* End it, and cancel any receives. Requests that are left go to `unfinished`, if that is not NULL.
 * MPI may then still use the arrays. */
void dpm_stop_flow(dpm_flow *flow, dpm_requests *unfinished);

/* ---- halos.c. All are local. ---- */

/* An update of one array's halo. It has a layout, or else a split in its part. */
typedef struct {
    const dpm_layout *layout;
    dpm_part part;
    size_t item_bytes;
    unsigned key;
} dpm_halo;

/* The arrays whose splits the ranks have compared, and the update that is in flight. Each array has
 * a slot with a tag, and MPI guarantees tags up to 32767. Start it as {0}. */
enum { DPM_HALO_SLOTS = 4096 };
typedef struct {
    uint64_t agreed;  /* a digest, or 0 in a free slot */
    uint64_t planned; /* a digest of that and of the strides, for which the route is */
    dpm_route *route;
} dpm_halo_slot;

typedef struct {
    dpm_halo_slot *slots;   /* NULL until the first update */
    bool prefers_datatypes; /* as in dpm_move */
    dpm_array array;
    dpm_flow flow;
    dpm_requests unfinished; /* of an update that was given up */
} dpm_halos;

/* Never 0. */
uint64_t dpm_halo_digest(const dpm_halo *halo);

/* Check the arguments, and find the slot that has that digest, or else the one to put it in. Its
 * route is then ready. */
int dpm_prepare_halo(dpm_halos *halos, const dpm_halo *halo, uint64_t digest, int size, int rank,
                     dpm_halo_slot **slot);

/* Start the update, as the neighbours must too. halos->flow then has its messages. */
int dpm_start_halo(dpm_halos *halos, const dpm_halo *halo, const dpm_halo_slot *slot,
                   MPI_Comm comm);

/* The next rank that the running update receives from, or -1. Start *cursor from 0. */
int dpm_next_neighbour(const dpm_halos *halos, size_t *cursor);

void dpm_forget_halos(dpm_halos *halos);
void dpm_free_halos(dpm_halos *halos);

/* ---- move.c and rows.c ---- */

/* A move from one set of ranks to another. It borrows the communicator and the list. */
typedef struct {
    MPI_Comm comm; /* the old ranks, and then those that join */
    int rank, size, old_size, new_size;
    const int *new_ranks;   /* by rank of `comm`, -1 for one that leaves; NULL if all stay */
    bool prefers_datatypes; /* to packing, for large pieces; alike on all ranks */
    uint64_t bytes_moved;
} dpm_move;

static inline int dpm_new_rank(const dpm_move *move, int rank)
{
    return move->new_ranks ? move->new_ranks[rank] : rank;
}

/* A move among the ranks of `comm`. Local. */
dpm_move dpm_move_within(MPI_Comm comm);

/* As dpm_job_broadcast, dpm_job_move_arrays, dpm_job_move and dpm_job_move_rows, whose `weights`
 * are as in dpm_deal. A `problem` of one rank's becomes the error of all. Collective over
 * move->comm. */
int dpm_move_bytes(const dpm_move *move, void *data, size_t size);
int dpm_move_arrays(dpm_move *move, const dpm_array *arrays, int count, int problem);
int dpm_move_blocks(dpm_move *move, const dpm_layout *layout, const void *old_block,
                    void *new_block);
int dpm_move_rows(dpm_move *move, const void *rows, size_t count, size_t row_bytes,
                  const double *weights, dpm_allocator allocate, void *context);

/* Check one rank's arguments for a gather, locally; and gather, which is collective. */
int dpm_check_gather(const dpm_layout *layout, const void *block, void *whole, int size, int rank,
                     int root);
int dpm_gather(MPI_Comm comm, const dpm_layout *layout, const void *block, void *whole, int root);

#endif
