/* Random splits and memories, and what each item of a padded box must hold, found one by one. */
#ifndef BOXES_H
#define BOXES_H

#include "check.h"

#include <stdbool.h>

enum { MOST_AXES = 4, MOST_RANKS = 8 };
enum { UNTOUCHED = 255, STALE = 254 }; /* no item's byte has these values */

/* What all ranks know of an array, however it is split. */
typedef struct {
    int axis_count;
    int64_t lengths[MOST_AXES];
    size_t item_bytes;
    unsigned salt;
} shape;

/* A split of an array, and one rank's memory for it. */
typedef struct {
    shape whole;
    dpm_axis axes[MOST_AXES];
    dpm_split *split;
    const dpm_range *box; /* NULL if this rank has no items */
    ptrdiff_t strides[MOST_AXES], first_item;
    bool has_strides;
    unsigned char *memory;
    size_t bytes;
} block;

static inline shape draw_shape(unsigned *seed)
{
    static const size_t item_sizes[] = {1, 2, 3, 4, 8, 8, 16, 24, 70};
    static const int longest[MOST_AXES] = {200, 24, 9, 5};
    shape whole = {.axis_count = 1 + draw(seed, MOST_AXES)};
    whole.item_bytes = draw(seed, 40) ? item_sizes[draw(seed, 9)] : 0;
    whole.salt = (unsigned)draw(seed, 1000);
    for (int axis = 0; axis < whole.axis_count; axis++)
        whole.lengths[axis] = draw(seed, 50) ? 1 + draw(seed, longest[whole.axis_count - 1]) : 0;
    return whole;
}

/* Each rank in turn takes a side of an earlier one's box. A cut at an end leaves one empty. */
static inline dpm_split *draw_boxes(unsigned *seed, const dpm_axis *axes, int axis_count, int size)
{
    dpm_range boxes[MOST_RANKS * MOST_AXES];
    for (int axis = 0; axis < axis_count; axis++)
        boxes[axis] = (dpm_range){0, axes[axis].length};
    for (int rank = 1; rank < size; rank++) {
        dpm_range *own = boxes + rank * axis_count, *other = boxes + draw(seed, rank) * axis_count;
        memcpy(own, other, (size_t)axis_count * sizeof *own);
        int axis = draw(seed, axis_count);
        int64_t cut = own[axis].start + draw(seed, 1 + (int)(own[axis].stop - own[axis].start));
        if (draw(seed, 2))
            own[axis].start = other[axis].stop = cut;
        else
            own[axis].stop = other[axis].start = cut;
    }
    dpm_split *split = NULL;
    OK(dpm_split_create(axes, axis_count, boxes, size, &split));
    return split;
}

static inline int64_t padded_length(const block *part, int axis)
{
    return part->box[axis].stop - part->box[axis].start + 2 * part->axes[axis].halo;
}

/* C order, or else the axes in any order, some backwards and some with gaps. The memory ends with
 * its outermost items, so that the sanitizers see a write beyond them. */
static inline void draw_memory(unsigned seed, block *part)
{
    int count = part->whole.axis_count, order[MOST_AXES] = {0};
    part->has_strides = draw(&seed, 3) > 0;
    for (int i = 0; i < count; i++) {
        int place = part->has_strides && draw(&seed, 2) ? draw(&seed, i + 1) : i;
        order[i] = order[place];
        order[place] = i;
    }
    part->bytes = part->whole.item_bytes;
    part->first_item = 0;
    for (int i = count - 1; i >= 0; i--) {
        size_t step = part->bytes + (size_t)(part->has_strides && !draw(&seed, 3) ? 5 : 0);
        size_t reach = step * (size_t)(padded_length(part, order[i]) - 1);
        bool is_backwards = part->has_strides && !draw(&seed, 4);
        part->strides[order[i]] = is_backwards ? -(ptrdiff_t)step : (ptrdiff_t)step;
        part->first_item += is_backwards ? (ptrdiff_t)reach : 0;
        part->bytes += reach;
    }
    free(part->memory);
    part->memory = malloc(part->bytes);
    memset(part->memory, UNTOUCHED, part->bytes);
}

/* The split is the same on all ranks, and the memory is not. `rank` is -1 outside the split. */
static inline block draw_block(unsigned seed, shape whole, int size, int rank)
{
    block part = {.whole = whole};
    for (int axis = 0; axis < whole.axis_count; axis++) {
        int length = (int)whole.lengths[axis], halo = draw(&seed, 2) ? draw(&seed, 4) : 0;
        part.axes[axis] = (dpm_axis){length, halo < length ? halo : length, draw(&seed, 2)};
    }
    if (draw(&seed, 3))
        part.split = draw_boxes(&seed, part.axes, whole.axis_count, size);
    else
        OK(dpm_split_grid(part.axes, whole.axis_count, (int[MOST_AXES]){0}, size, &part.split));
    part.box = dpm_split_box(part.split, rank);
    for (int axis = 0; part.box && axis < whole.axis_count; axis++)
        if (part.box[axis].start == part.box[axis].stop)
            part.box = NULL;
    if (part.box)
        draw_memory(seed + 7919U * (unsigned)rank, &part);
    return part;
}

static inline void free_block(block *part)
{
    dpm_split_free(&part->split);
    free(part->memory);
}

static inline dpm_part part_of(const block *part)
{
    return (dpm_part){part->split, part->box ? part->memory + part->first_item : NULL,
                      part->has_strides ? part->strides : NULL};
}

static inline bool is_within(int64_t index, int64_t start, int64_t stop)
{
    return start <= index && index < stop;
}

/* Write the memory as it must be once it has been filled from `source`. Without one, write only
 * what the rank holds: its box, and the ghosts beyond an end that is not periodic. */
static inline void paint(const block *part, const block *source, unsigned char *memory)
{
    int64_t count = part->box != NULL;
    for (int axis = 0; count && axis < part->whole.axis_count; axis++)
        count *= padded_length(part, axis);
    for (int64_t item = 0; item < count; item++) {
        unsigned char *at = memory + part->first_item;
        unsigned value = part->whole.salt;
        bool is_known = true;
        int64_t rest = item;
        for (int axis = 0; axis < part->whole.axis_count; rest /= padded_length(part, axis++)) {
            dpm_axis own = part->axes[axis];
            dpm_range box = part->box[axis];
            int64_t place = rest % padded_length(part, axis), index = box.start - own.halo + place;
            at += place * part->strides[axis];
            if (!source) {
                int beyond = own.periodic ? 0 : own.halo;
                is_known &= is_within(index, box.start == 0 ? -beyond : box.start,
                                      box.stop + (box.stop == own.length ? beyond : 0));
            } else if (own.periodic) {
                index = (index + own.length) % own.length;
            } else {
                int beyond = source->axes[axis].periodic ? 0 : source->axes[axis].halo;
                is_known &= is_within(index, -beyond, own.length + beyond);
            }
            value = value * 2654435761U + (unsigned)(index + 10);
        }
        for (size_t byte = 0; byte < part->whole.item_bytes; byte++)
            at[byte] = is_known ? (unsigned char)((value + 7 * byte) % 251)
                       : source ? UNTOUCHED
                                : STALE;
    }
}

static inline void fill(block *part)
{
    paint(part, NULL, part->memory);
}

/* Compare every byte, also those in the gaps. */
static inline bool is_filled_from(const block *part, const block *source)
{
    if (!part->box)
        return true;
    unsigned char *expected = malloc(part->bytes);
    memset(expected, UNTOUCHED, part->bytes);
    paint(part, source, expected);
    bool is_equal = memcmp(expected, part->memory, part->bytes) == 0;
    free(expected);
    return is_equal;
}

static inline bool is_untouched(const block *part)
{
    for (size_t i = 0; i < part->bytes; i++)
        if (part->memory[i] != UNTOUCHED)
            return false;
    return true;
}

#endif
