/* The data layer: arrays that are split in blocks along one axis, and rows. It moves them between
 * the ranks of any communicator, and knows nothing of a job. The caller owns every buffer. */
#ifndef DPM_DATA_H
#define DPM_DATA_H

#include "base/transfer.h"

/* Lower tags are the caller's. A refill takes two, and halos take all from theirs on. */
enum { DPM_TAG_ROWS = 8, DPM_TAG_REFILL, DPM_TAG_HALO = DPM_TAG_REFILL + 2 };

/* ---- blocks.c. All are local. ---- */

/* DPM_ERR_ARGUMENT if the layout cannot be split among `size` ranks. The second also gives it if
 * `rank` has rows but no block. */
int dpm_check_layout(const dpm_layout *layout, int size);
int dpm_check_block(const dpm_layout *layout, const void *block, int size, int rank);

/* Spell a call as "name(layout more)", for a vote. The layout may be NULL. */
enum { DPM_LAYOUT_CALL_BYTES = 256 };
void dpm_spell_layout(char call[DPM_LAYOUT_CALL_BYTES], const char *name, const dpm_layout *layout,
                      const char *more);

/* The rank that fills the ghost rows of `rank` below (side 0) or above (1), or -1. */
int dpm_neighbour(const dpm_layout *layout, int size, int rank, int side);

/* ---- halos.c. All are local. ---- */

/* The arrays whose layouts the ranks have compared, and the update that is in flight. Each array
 * has a slot with two tags, and MPI guarantees tags up to 32767. */
enum { DPM_HALO_SLOTS = 4096 };
typedef struct {
    dpm_requests receives, sends;
    uint64_t agreed[DPM_HALO_SLOTS]; /* digests, or 0 in a free slot */
} dpm_halos;

/* Never 0. And the slot that has that digest, or else the one to put it in. */
uint64_t dpm_halo_digest(const dpm_layout *layout, unsigned key);
int dpm_find_halo_slot(const dpm_halos *halos, uint64_t digest);

/* Start an update, on `tag` and `tag + 1`. Both neighbours must do the same. */
int dpm_post_halo(dpm_requests *receives, dpm_requests *sends, MPI_Comm comm, int tag,
                  const dpm_layout *layout, void *block);

/* A test for dpm_waiting. A cancelled receive must still be completed. */
int dpm_test_halos(void *halos, bool *done);
void dpm_cancel_halo_receives(dpm_halos *halos);

/* ---- move.c ---- */

/* A move from one set of ranks to another. It borrows the communicators and the list. */
typedef struct {
    MPI_Comm comm;     /* the old ranks, and then those that join */
    MPI_Comm new_comm; /* the new ranks; null on a process that leaves */
    int size, old_size, new_size;
    int new_rank;         /* this process's, or -1 */
    const int *new_ranks; /* by rank of `comm`; -1 for one that leaves */
    uint64_t bytes_moved;
} dpm_move;

/* As dpm_job_broadcast, dpm_job_move and dpm_job_move_rows. Collective over move->comm. */
int dpm_move_bytes(const dpm_move *move, void *data, size_t size);
int dpm_move_blocks(dpm_move *move, const dpm_layout *layout, const void *old_block,
                    void *new_block);
int dpm_move_rows(dpm_move *move, const void *rows, size_t count, size_t row_bytes,
                  dpm_allocator allocate, void *context);

/* Check one rank's arguments for a gather, locally; and gather, which is collective. */
int dpm_check_gather(const dpm_layout *layout, const void *block, void *whole, int size, int rank,
                     int root);
int dpm_gather(MPI_Comm comm, const dpm_layout *layout, const void *block, void *whole, int root);

#endif
