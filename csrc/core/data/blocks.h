/* Which rows a rank holds, and where they lie in its buffer. Private to the layer. */
#ifndef DPM_BLOCKS_H
#define DPM_BLOCKS_H

#include "data/data.h"

/* A buffer that stores the rows `stored` of each outer index. */
typedef struct {
    char *data;
    dpm_range stored;
} dpm_part;

/* The padded block of `rank`. */
dpm_part dpm_padded_part(const dpm_layout *layout, const void *data, int size, int rank);

/* The block of `rank`, and the ghost rows that no neighbour can refill. */
dpm_range dpm_lasting_rows(const dpm_layout *layout, int size, int rank);

/* Where `rows` lie in a part that stores them. */
dpm_region dpm_region_of(const dpm_layout *layout, dpm_part part, dpm_range rows);

static inline size_t dpm_row_count(dpm_range rows)
{
    return (size_t)(rows.stop - rows.start);
}

static inline bool dpm_has_bytes(const dpm_layout *layout, dpm_range rows)
{
    return rows.stop > rows.start && layout->outer > 0 && layout->row_bytes > 0;
}

/* Without a halo, `periodic` means nothing. */
static inline bool dpm_wraps(const dpm_layout *layout)
{
    return layout->periodic && layout->halo;
}

#endif
