/* The arithmetic of an array that is split in blocks, and the checks of its layout. */
#include "data/blocks.h"

#include "base/error.h"

#include <inttypes.h>
#include <stdio.h>

static int ranks_with_rows(const dpm_layout *layout, int size)
{
    return layout->length < size ? (int)layout->length : size;
}

dpm_part dpm_padded_part(const dpm_layout *layout, const void *data, int size, int rank)
{
    dpm_range block = dpm_block(layout->length, size, rank);
    return (dpm_part){(char *)data, {block.start - layout->halo, block.stop + layout->halo}};
}

dpm_range dpm_lasting_rows(const dpm_layout *layout, int size, int rank)
{
    dpm_range rows = dpm_block(layout->length, size, rank);
    if (!layout->periodic && rank == 0)
        rows.start -= layout->halo;
    if (!layout->periodic && rank == ranks_with_rows(layout, size) - 1)
        rows.stop += layout->halo;
    return rows;
}

dpm_region dpm_region_of(const dpm_layout *layout, dpm_part part, dpm_range rows)
{
    if (dpm_row_count(rows) == 0 || layout->outer == 0 || layout->row_bytes == 0)
        return (dpm_region){0};
    return (dpm_region){part.data + (size_t)(rows.start - part.stored.start) * layout->row_bytes,
                        layout->outer, dpm_row_count(rows) * layout->row_bytes,
                        dpm_row_count(part.stored) * layout->row_bytes};
}

int dpm_check_layout(const dpm_layout *layout, int size)
{
    if (!layout || layout->length < 0 || layout->halo < 0)
        return dpm_fail(DPM_ERR_ARGUMENT, "a layout needs a length and a halo of 0 or more");
    double rows = (double)layout->length + 2.0 * layout->halo;
    if (layout->length > INT64_MAX - layout->halo ||
        rows * (double)layout->outer * (double)layout->row_bytes >= (double)SIZE_MAX)
        return dpm_fail(DPM_ERR_ARGUMENT, "a layout has more bytes than can be addressed");
    if (layout->halo == 0)
        return DPM_OK;
    int64_t narrowest = layout->length ? layout->length / ranks_with_rows(layout, size) : 0;
    if (layout->halo > narrowest)
        return dpm_fail(DPM_ERR_ARGUMENT,
                        "a halo of %d is wider than a block: %" PRId64
                        " rows among %d members leave a block of %" PRId64,
                        layout->halo, layout->length, size, narrowest);
    return DPM_OK;
}

int dpm_check_block(const dpm_layout *layout, const void *block, int size, int rank)
{
    DPM_TRY(dpm_check_layout(layout, size));
    if (!block && dpm_has_bytes(layout, dpm_block(layout->length, size, rank)))
        return dpm_fail(DPM_ERR_ARGUMENT, "rank %d has rows of an array, but gave no block", rank);
    return DPM_OK;
}

void dpm_spell_layout(char call[DPM_LAYOUT_CALL_BYTES], const char *name, const dpm_layout *layout,
                      const char *more)
{
    dpm_layout given = layout ? *layout : (dpm_layout){0};
    snprintf(call, DPM_LAYOUT_CALL_BYTES,
             "%s(outer=%zu, length=%" PRId64 ", row_bytes=%zu, halo=%d%s%s)", name, given.outer,
             given.length, given.row_bytes, given.halo, dpm_wraps(&given) ? ", periodic" : "",
             more);
}

int dpm_neighbour(const dpm_layout *layout, int size, int rank, int side)
{
    int ring = ranks_with_rows(layout, size), peer = rank + (side ? 1 : -1);
    if (rank >= ring || (!layout->periodic && (peer < 0 || peer >= ring)))
        return -1;
    return (peer + ring) % ring;
}
