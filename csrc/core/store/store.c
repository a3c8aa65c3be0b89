/* A store's list of data, and their memory. */
#include "platform/memory.h"
#include "store/private.h"

#include <string.h>

int dpm_add_datum(dpm_store *store, const dpm_datum *datum)
{
    dpm_datum *data = dpm_extend(store->data, store->count, sizeof *data);
    if (!data)
        return dpm_no_memory();
    store->data = data;
    data[store->count++] = *datum;
    return DPM_OK;
}

void dpm_clear_store(dpm_store *store)
{
    free(store->data);
    store->data = NULL;
    store->count = 0;
    dpm_free_heap(&store->heap);
}

static int adopt_split(dpm_store *store, dpm_split *made, const dpm_split **split)
{
    *split = dpm_adopt(&store->heap, made);
    return *split ? DPM_OK : dpm_no_memory();
}

int dpm_split_evenly(dpm_store *store, const dpm_spec *spec, int size, const dpm_split **split)
{
    int grid[DPM_MOST_AXES];
    for (int axis = 0; axis < spec->axis_count; axis++)
        grid[axis] = 1;
    for (int i = 0; i < spec->split_axis_count; i++)
        grid[spec->split_axes[i]] = 0;
    dpm_split *made;
    DPM_TRY(dpm_split_grid(spec->axes, spec->axis_count, grid, size, &made));
    return adopt_split(store, made, split);
}

int dpm_split_into(dpm_store *store, const dpm_axis *axes, int axis_count, const dpm_range *boxes,
                   int size, const dpm_split **split)
{
    dpm_split *made;
    DPM_TRY(dpm_split_create(axes, axis_count, boxes, size, &made));
    return adopt_split(store, made, split);
}

dpm_bytes dpm_list_boxes(const dpm_split *split)
{
    return (dpm_bytes){split->boxes,
                       (size_t)split->size * (size_t)split->axis_count * sizeof(dpm_range)};
}

void dpm_view_datum(const dpm_store *store, const dpm_datum *datum, dpm_view *view)
{
    const dpm_spec *spec = datum->spec;
    dpm_range box[DPM_MOST_AXES];
    int axis_count = spec->form == DPM_ARRAY ? spec->axis_count : 1;
    box[0] = (dpm_range){0, (int64_t)datum->count};
    for (int axis = 0; spec->form == DPM_ARRAY && axis < axis_count; axis++) {
        dpm_range own = dpm_box_of(datum->split, store->rank)[axis];
        box[axis] =
            (dpm_range){own.start - spec->axes[axis].halo, own.stop + spec->axes[axis].halo};
    }
    dpm_make_view(view, datum->data, spec->unit_bytes, axis_count, box, datum->strides);
}

size_t dpm_datum_bytes(const dpm_store *store, const dpm_datum *datum)
{
    dpm_view view;
    dpm_view_datum(store, datum, &view);
    return dpm_count_bytes(&view);
}

int dpm_local_shape(const dpm_store *store, const dpm_datum *datum,
                    int64_t shape[DPM_MOST_AXES + 1])
{
    const dpm_spec *spec = datum->spec;
    int count = 0;
    if (spec->form == DPM_ROWS || spec->form == DPM_SHARE)
        shape[count++] = (int64_t)datum->count;
    const dpm_range *box = spec->form == DPM_ARRAY ? dpm_box_of(datum->split, store->rank) : NULL;
    for (int axis = 0; axis < spec->axis_count; axis++)
        shape[count++] = box ? box[axis].stop - box[axis].start + 2 * (int64_t)spec->axes[axis].halo
                             : spec->axes[axis].length;
    return count;
}

static void allocate_own(dpm_store *store)
{
    for (dpm_datum *datum = store->data; datum < store->data + store->count; datum++) {
        if (datum->owner)
            continue;
        size_t bytes = dpm_datum_bytes(store, datum);
        datum->owner = datum->data = dpm_adopt(&store->heap, dpm_allocate_large(bytes));
        if (datum->data && datum->split && dpm_is_empty(datum->split, store->rank))
            memset(datum->data, 0, bytes);
    }
}

int dpm_make_room(dpm_store *store)
{
    if (store->count)
        (store->allocate ? store->allocate : allocate_own)(store);
    for (size_t i = 0; i < store->count; i++) {
        const dpm_datum *datum = &store->data[i];
        if (!datum->data)
            return dpm_fail(DPM_ERR_MEMORY, "rank %d has no room for its part of '%.*s'",
                            store->rank, (int)datum->name.size, (const char *)datum->name.data);
    }
    return DPM_OK;
}

int dpm_fill_halos(dpm_world *world, const dpm_store *store)
{
    unsigned key = 0;
    for (size_t i = 0; i < store->count; i++) {
        const dpm_datum *datum = &store->data[i];
        bool has_halo = false;
        for (int axis = 0; axis < datum->spec->axis_count; axis++)
            has_halo |= datum->spec->axes[axis].halo > 0;
        dpm_part part = {datum->split, datum->data, datum->strides};
        if (has_halo)
            DPM_TRY(dpm_update_halo(world, &(dpm_halo){NULL, part, datum->spec->item_bytes, key}));
        key += datum->spec->form == DPM_ARRAY;
    }
    return DPM_OK;
}
