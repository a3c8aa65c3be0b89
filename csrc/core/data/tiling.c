/* Checking that the boxes of a split tile its array, and saying where they do not. */
#include "base/error.h"
#include "data/private.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { TEXT_BYTES = 512 };
static const uint64_t prime = (UINT64_C(1) << 61) - 1;
__extension__ typedef unsigned __int128 wide;

static uint64_t scramble(int axis, int64_t index)
{
    uint64_t value = (uint64_t)index + 0x9e3779b97f4a7c15U * (uint64_t)(axis + 1);
    for (int round = 0; round < 3; round++)
        value = (value ^ value >> 31) * 0xbf58476d1ce4e5b9U;
    return value % prime;
}

/* A box's volume on a ruler whose marks are scrambled. Volumes on any ruler add up if the boxes
 * tile the array, and on this one almost surely only then. So no pairs need comparing. */
static uint64_t scrambled_volume(const dpm_range *box, int axis_count)
{
    wide volume = 1;
    for (int axis = 0; axis < axis_count; axis++)
        volume = volume *
                 (prime + scramble(axis, box[axis].stop) - scramble(axis, box[axis].start)) % prime;
    return (uint64_t)volume;
}

static uint64_t common_volume(const dpm_range *a, const dpm_range *b, int axis_count)
{
    uint64_t volume = 1;
    for (int axis = 0; axis < axis_count && volume; axis++) {
        dpm_range both = dpm_overlap(a[axis], b[axis]);
        volume *= both.stop > both.start ? (uint64_t)(both.stop - both.start) : 0;
    }
    return volume;
}

static const char *spell(const dpm_range *a, const dpm_range *b, int axis_count, char *text)
{
    size_t length = 0;
    for (int axis = 0; axis < axis_count && length < TEXT_BYTES; axis++) {
        dpm_range both = dpm_overlap(a[axis], b[axis]);
        length += (size_t)snprintf(text + length, TEXT_BYTES - length, "%s%" PRId64 ":%" PRId64,
                                   axis ? ", " : "", both.start, both.stop);
    }
    return text;
}

static uint64_t covered_volume(const dpm_split *split, const dpm_range *region)
{
    uint64_t volume = 0;
    for (int rank = 0; rank < split->size; rank++)
        volume += common_volume(dpm_box_of(split, rank), region, split->axis_count);
    return volume;
}

/* Narrow a region to its first index that no box holds, and widen that to a box that none meets. */
static void find_gap(const dpm_split *split, dpm_range *region)
{
    int axis_count = split->axis_count;
    for (dpm_range *range = region; range < region + axis_count; range++) {
        while (range->stop - range->start > 1) {
            int64_t stop = range->stop;
            range->stop = range->start + (stop - range->start) / 2;
            if (covered_volume(split, region) == common_volume(region, region, axis_count))
                *range = (dpm_range){range->stop, stop};
        }
    }
    for (int axis = axis_count - 1; axis >= 0; axis--) {
        region[axis].stop = split->axes[axis].length;
        for (int rank = 0; rank < split->size; rank++)
            if (common_volume(dpm_box_of(split, rank), region, axis_count))
                region[axis].stop = dpm_box_of(split, rank)[axis].start;
    }
}

int dpm_check_tiling(const dpm_split *split)
{
    int axis_count = split->axis_count;
    char text[TEXT_BYTES];
    dpm_range whole[DPM_MOST_AXES];
    for (int axis = 0; axis < axis_count; axis++)
        whole[axis] = (dpm_range){0, split->axes[axis].length};
    uint64_t sum = 0;
    for (int rank = 0; rank < split->size; rank++) {
        const dpm_range *box = dpm_box_of(split, rank);
        for (int axis = 0; axis < axis_count; axis++)
            if (box[axis].start < 0 || box[axis].start > box[axis].stop ||
                box[axis].stop > whole[axis].stop)
                return dpm_fail(DPM_ERR_ARGUMENT,
                                "the box of rank %d is [%s], but axis %d runs from 0 to %" PRId64,
                                rank, spell(box, box, axis_count, text), axis, whole[axis].stop);
        sum = (sum + scrambled_volume(box, axis_count)) % prime;
    }
    if (sum == scrambled_volume(whole, axis_count))
        return DPM_OK;
    for (int second = 1; second < split->size; second++) {
        for (int first = 0; first < second; first++) {
            const dpm_range *a = dpm_box_of(split, first), *b = dpm_box_of(split, second);
            if (common_volume(a, b, axis_count))
                return dpm_fail(DPM_ERR_ARGUMENT, "the boxes of ranks %d and %d overlap in [%s]",
                                first, second, spell(a, b, axis_count, text));
        }
    }
    find_gap(split, whole);
    return dpm_fail(DPM_ERR_ARGUMENT, "the boxes leave a gap: no rank holds [%s]",
                    spell(whole, whole, axis_count, text));
}
