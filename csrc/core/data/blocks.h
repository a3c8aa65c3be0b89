/* Arrays split in blocks along one axis: moving rows, and halos. */
#ifndef DPM_BLOCKS_H
#define DPM_BLOCKS_H

#include "base/transfer.h"

/* A buffer that stores the rows `stored` of each outer index. */
typedef struct {
    char *data;
    dpm_range stored;
} dpm_part;

/* The padded block of `rank`. */
dpm_part dpm_padded_part(const dpm_layout *layout, const void *data, int size, int rank);

/* The block of `rank`, and the ghost rows that no neighbour can refill. */
dpm_range dpm_lasting_rows(const dpm_layout *layout, int size, int rank);

/* DPM_ERR_ARGUMENT if the layout cannot be split among `size` ranks. */
int dpm_check_layout(const dpm_layout *layout, int size);

/* The same, and also if `rank` has rows but no block. */
int dpm_check_block(const dpm_layout *layout, const void *block, int size, int rank);

static inline bool dpm_has_bytes(const dpm_layout *layout, dpm_range rows)
{
    return rows.stop > rows.start && layout->outer > 0 && layout->row_bytes > 0;
}

/* Without a halo, `periodic` means nothing. */
static inline bool dpm_wraps(const dpm_layout *layout)
{
    return layout->periodic && layout->halo;
}

/* Spell a call as "name(layout more)", for a vote. The layout may be NULL. */
enum { DPM_LAYOUT_CALL_BYTES = 256 };
void dpm_spell_layout(char call[DPM_LAYOUT_CALL_BYTES], const char *name, const dpm_layout *layout,
                      const char *more);

/* The rank that fills the ghost rows of `rank` below (side 0) or above (1), or -1. */
int dpm_neighbour(const dpm_layout *layout, int size, int rank, int side);

/* Copy the rows held[r] of each rank r to the ranks that want them, straight into
 * `target`. Adds to *bytes_moved what went between ranks, in all. Collective. */
int dpm_redistribute(MPI_Comm comm, int tag, const dpm_layout *layout, const dpm_range *held,
                     dpm_part source, const dpm_range *wanted, dpm_part target,
                     uint64_t *bytes_moved);

/* Start a halo update, on `tag` and `tag + 1`. */
int dpm_post_halo(dpm_requests *receives, dpm_requests *sends, MPI_Comm comm, int tag,
                  const dpm_layout *layout, void *block);

#endif
