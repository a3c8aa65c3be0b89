/* A store as one block of memory, for another process of the same job. Each datum is a record and
 * then the parts that the record counts, each at a multiple of 8 bytes. */
#include "platform/memory.h"
#include "store/private.h"

#include <string.h>

typedef struct {
    dpm_form form;
    bool stays, is_whole;
    size_t spec_bytes; /* 0 if it has the spec of the datum before */
    size_t name_bytes, box_bytes, count;
    dpm_range objects;
} record;

typedef struct {
    char *start; /* NULL while only the size is wanted */
    size_t size;
} writer;

static char *reserve(writer *image, size_t size)
{
    char *place = image->start ? image->start + image->size : NULL;
    image->size += dpm_arena_room(size);
    return place;
}

static void put(writer *image, const void *data, size_t size)
{
    char *place = reserve(image, size);
    if (place && size)
        memcpy(place, data, size);
}

static void put_datum(writer *image, const dpm_store *store, const dpm_datum *datum,
                      bool has_new_spec, bool is_whole)
{
    const dpm_spec *spec = datum->spec;
    dpm_bytes boxes = spec->has_boxes ? dpm_list_boxes(datum->split) : (dpm_bytes){0};
    record own = {spec->form,       datum->stays, is_whole,     has_new_spec ? spec->text.size : 0,
                  datum->name.size, boxes.size,   datum->count, datum->objects};
    put(image, &own, sizeof own);
    put(image, spec->text.data, own.spec_bytes);
    put(image, datum->name.data, own.name_bytes);
    put(image, boxes.data, boxes.size);
    if (is_whole) {
        dpm_view view;
        dpm_view_datum(store, datum, &view);
        char *place = reserve(image, dpm_count_bytes(&view));
        if (place)
            dpm_pack_view(&view, place);
    }
}

int dpm_make_image(const dpm_store *store, size_t first, size_t count,
                   dpm_inclusion (*choose)(const dpm_datum *datum), dpm_bytes *image)
{
    writer made = {0};
    for (int pass = 0; pass < 2; pass++) {
        made = (writer){pass ? dpm_allocate_large(made.size) : NULL, 0};
        if (pass && !made.start)
            return dpm_fail(DPM_ERR_MEMORY, "rank %d has no room for a copy of its data",
                            store->rank);
        const dpm_spec *last = NULL;
        for (size_t i = first; i < first + count; i++) {
            const dpm_datum *datum = &store->data[i];
            dpm_inclusion inclusion = choose(datum);
            if (inclusion != DPM_OMITTED) {
                put_datum(&made, store, datum, !last || datum->spec != last,
                          inclusion == DPM_WHOLE);
                last = datum->spec;
            }
        }
    }
    *image = (dpm_bytes){made.start, made.size};
    return DPM_OK;
}

static dpm_bytes take(writer *image, size_t size)
{
    return (dpm_bytes){reserve(image, size), size};
}

int dpm_read_image(dpm_bytes image, int size, dpm_store *store)
{
    dpm_datum datum = {0};
    for (writer rest = {image.data, 0}; rest.start && rest.size < image.size;) {
        const record *own = take(&rest, sizeof *own).data;
        if (own->spec_bytes || !datum.spec) {
            datum.split = NULL;
            DPM_TRY(dpm_make_spec(store, own->form, take(&rest, own->spec_bytes), &datum.spec));
        }
        const dpm_spec *spec = datum.spec;
        datum.name = take(&rest, own->name_bytes);
        const dpm_range *boxes = take(&rest, own->box_bytes).data;
        if (spec->has_boxes)
            DPM_TRY(dpm_split_into(store, spec->axes, spec->axis_count, boxes, size, &datum.split));
        else if (spec->form == DPM_ARRAY && !datum.split)
            DPM_TRY(dpm_split_evenly(store, spec, size, &datum.split));
        datum.stays = own->stays;
        datum.count = own->count;
        datum.objects = own->objects;
        datum.data = own->is_whole ? take(&rest, dpm_datum_bytes(store, &datum)).data : NULL;
        DPM_TRY(dpm_add_datum(store, &datum));
    }
    return DPM_OK;
}
