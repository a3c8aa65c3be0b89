/* What the data layer's files need of each other. Each uses only those listed before it. A function
 * is local unless it says otherwise. */
#ifndef DPM_DATA_PRIVATE_H
#define DPM_DATA_PRIVATE_H

#include "data/data.h"
#include "data/piece.h"

/* ---- tiling.c ---- */

/* DPM_ERR_ARGUMENT, with the place, unless every index is in exactly one box. */
int dpm_check_tiling(const dpm_split *split);

/* ---- route.c ---- */

/* Messages that are packed share a window in each direction. A message is at most a chunk, which
 * stays in the cache while it is packed, or a window if it is unlikely to need packing. */
#define DPM_CHUNK_BYTES (DPM_PIECE_BYTES < (1 << 17) ? (size_t)DPM_PIECE_BYTES : (size_t)1 << 17)
#define DPM_WINDOW_BYTES (8 * DPM_CHUNK_BYTES)

/* One message: the bytes of one piece from `at` on, or several whole pieces. */
typedef struct {
    int peer;
    bool is_packed; /* or else MPI uses it in place */
    size_t piece, at, bytes;
    size_t turn;       /* how many go before it between the same two ranks */
    size_t position;   /* in the window, counted on and on */
    MPI_Datatype type; /* MPI_BYTE, or that of one whole piece with its gaps */
} dpm_packet;

struct dpm_route {
    dpm_repeat *repeats;
    dpm_piece *pieces;      /* those that stay on this rank come first */
    dpm_packet *packets[2]; /* by dpm_direction */
    size_t repeat_count, piece_count, kept_count, packet_counts[2];
};

/* Plan this rank's part in a move. With `halos_only`, each array's two parts are one, and its own
 * box is left alone. The route does not refer to the arrays. Free it also after an error. */
int dpm_plan_route(const dpm_move *move, const dpm_array *arrays, int count, bool halos_only,
                   dpm_route *route);
void dpm_free_route(dpm_route *route);

/* The bytes of those arrays that change their rank, ghosts that a neighbour could refill aside. */
uint64_t dpm_count_moving_bytes(const dpm_move *move, const dpm_array *arrays, int count);

/* ---- flow.c ---- */

/* A flow needs this first. The caller frees flow->windows. */
int dpm_reserve_windows(dpm_flow *flow);

/* Start the first messages and make the local copies. Then dpm_test_flow drives it to its end. */
int dpm_start_flow(dpm_flow *flow, const dpm_route *route, const dpm_array *arrays, MPI_Comm comm,
                   int tag);

/* ---- layout.c ---- */

/* The even blocks of a layout, whose items are its rows. */
int dpm_split_layout(const dpm_layout *layout, int size, dpm_split **split);

#endif
