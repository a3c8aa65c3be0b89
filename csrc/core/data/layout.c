/* A dpm_layout: the special case of a split in even blocks along one axis. */
#include "base/error.h"
#include "data/private.h"

#include <inttypes.h>
#include <stdio.h>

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
    int64_t narrowest = layout->length < size ? layout->length > 0 : layout->length / size;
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
    if (!block && rank < layout->length && layout->outer > 0 && layout->row_bytes > 0)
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

int dpm_split_layout(const dpm_layout *layout, int size, dpm_split **split)
{
    dpm_axis axes[] = {{(int64_t)layout->outer, 0, 0},
                       {layout->length, layout->halo, layout->periodic}};
    return dpm_split_grid(axes, 2, (int[]){1, size}, size, split);
}
