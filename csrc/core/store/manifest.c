/* Describing the files of all members' stores. Rank 0 knows every array's boxes already, and asks
 * the members only for the lengths of their rows and shares. */
#include "store/private.h"

#include <stdlib.h>

typedef struct {
    int64_t count, objects;
} length;

typedef struct {
    yyjson_mut_doc *document;
    int size;
    const dpm_bytes *lengths; /* by rank, one for each datum of rows and each share */
    size_t measured;          /* of those so far */
    uint64_t *share_offsets;  /* by rank */
    uint64_t value_offset;
    size_t counts[DPM_SHARE + 1]; /* of each form so far */
    bool is_fine;                 /* or memory has run out */
} describer;

static void add(describer *own, yyjson_mut_val *object, const char *key, yyjson_mut_val *value)
{
    own->is_fine &= yyjson_mut_obj_add_val(own->document, object, key, value);
}

static void add_number(describer *own, yyjson_mut_val *object, const char *key, int64_t number)
{
    add(own, object, key, yyjson_mut_sint(own->document, number));
}

static yyjson_mut_val *add_list(describer *own, yyjson_mut_val *object, const char *key)
{
    yyjson_mut_val *list = yyjson_mut_arr(own->document);
    add(own, object, key, list);
    return list;
}

static void add_place(describer *own, yyjson_mut_val *part, const dpm_spec *spec, int rank,
                      int number, uint64_t offset)
{
    char file[DPM_FILE_NAME_BYTES];
    dpm_name_file(spec->form, own->counts[spec->form], rank, number, file);
    add(own, part, "file", yyjson_mut_strcpy(own->document, file));
    add_number(own, part, "offset", (int64_t)offset);
}

static yyjson_mut_val *add_npy_part(describer *own, yyjson_mut_val *parts, const dpm_spec *spec,
                                    int rank, int number, const dpm_range *box)
{
    yyjson_mut_val *part = yyjson_mut_arr_add_obj(own->document, parts);
    dpm_bytes header = dpm_make_header(spec, box);
    own->is_fine &= header.data != NULL;
    free(header.data);
    add_place(own, part, spec, rank, number, header.size);
    return part;
}

static void describe_array(describer *own, yyjson_mut_val *entry, const dpm_datum *datum)
{
    const dpm_spec *spec = datum->spec;
    yyjson_mut_val *lists[] = {add_list(own, entry, "parts"), add_list(own, entry, "ghosts")};
    yyjson_mut_obj_remove_key(entry, "has_boxes");
    dpm_range box[DPM_MOST_AXES];
    for (int rank = 0; rank < own->size; rank++) {
        for (int number = 0; dpm_stored_box(datum->split, rank, number, box); number++) {
            yyjson_mut_val *part = add_npy_part(own, lists[number > 0], spec, rank, number, box);
            int64_t ends[2][DPM_MOST_AXES] = {{0}};
            for (int i = 0; i < spec->split_axis_count; i++) {
                ends[0][i] = box[spec->split_axes[i]].start;
                ends[1][i] = box[spec->split_axes[i]].stop;
            }
            for (int side = 0; side < 2; side++)
                add(own, part, side ? "stop" : "start",
                    spec->is_slabs ? yyjson_mut_sint(own->document, ends[side][0])
                                   : yyjson_mut_arr_with_sint64(own->document, ends[side],
                                                                (size_t)spec->split_axis_count));
        }
    }
}

static void describe_in_order(describer *own, yyjson_mut_val *entry, const dpm_spec *spec)
{
    yyjson_mut_val *parts = add_list(own, entry, "parts"), *part;
    dpm_range range = {0, 0};
    for (int rank = 0; rank < own->size; rank++) {
        length held = ((const length *)own->lengths[rank].data)[own->measured];
        range = (dpm_range){range.stop,
                            range.stop + (spec->form == DPM_ROWS ? held.count : held.objects)};
        if (spec->form == DPM_ROWS) {
            part = add_npy_part(own, parts, spec, rank, 0, &range);
        } else {
            part = yyjson_mut_arr_add_obj(own->document, parts);
            add_place(own, part, spec, rank, 0, own->share_offsets[rank]);
            add_number(own, part, "bytes", held.count);
            own->share_offsets[rank] += (uint64_t)held.count;
        }
        add_number(own, part, "start", range.start);
        add_number(own, part, "stop", range.stop);
    }
    own->measured++;
}

static void describe_all(describer *own, const dpm_store *store)
{
    yyjson_mut_doc *document = own->document;
    yyjson_mut_val *root = yyjson_mut_obj(document);
    yyjson_mut_doc_set_root(document, root);
    add(own, root, "format", yyjson_mut_str(document, DPM_FORMAT));
    add_number(own, root, "version", DPM_FORMAT_VERSION);
    add_number(own, root, "size", own->size);
    yyjson_mut_val *sections[] = {yyjson_mut_obj_add_obj(document, root, "arrays"),
                                  yyjson_mut_obj_add_obj(document, root, "rows"),
                                  add_list(own, root, "values"), add_list(own, root, "shares")};
    for (size_t i = 0; i < store->count; i++) {
        const dpm_datum *datum = &store->data[i];
        const dpm_spec *spec = datum->spec;
        yyjson_mut_val *entry = yyjson_mut_obj(document);
        yyjson_mut_val *name = yyjson_mut_strncpy(document, datum->name.data, datum->name.size);
        if (spec->form == DPM_ARRAY || spec->form == DPM_ROWS) {
            own->is_fine &= yyjson_mut_obj_add(sections[spec->form], name, entry);
        } else {
            own->is_fine &= yyjson_mut_arr_append(sections[spec->form], entry);
            add(own, entry, "name", name);
        }
        own->is_fine &= dpm_merge_json(document, entry, spec->text);
        if (spec->form == DPM_ARRAY) {
            describe_array(own, entry, datum);
        } else if (spec->form == DPM_VALUE) {
            add_place(own, entry, spec, 0, 0, own->value_offset);
            own->value_offset += spec->unit_bytes;
        } else {
            describe_in_order(own, entry, spec);
        }
        own->counts[spec->form]++;
    }
}

static int describe(const dpm_store *store, int size, const dpm_bytes *lengths,
                    yyjson_mut_doc **manifest)
{
    for (int rank = 1; rank < size; rank++)
        if (lengths[rank].size != lengths[0].size)
            return dpm_fail(DPM_ERR_USAGE, "ranks 0 and %d have declared different data", rank);
    describer own = {.document = *manifest = yyjson_mut_doc_new(NULL),
                     .size = size,
                     .lengths = lengths,
                     .share_offsets = calloc((size_t)size, sizeof(uint64_t))};
    own.is_fine = own.document && own.share_offsets;
    if (own.is_fine)
        describe_all(&own, store);
    free(own.share_offsets);
    return own.is_fine ? DPM_OK : dpm_no_memory();
}

int dpm_describe_store(dpm_world *world, const dpm_store *store, yyjson_mut_doc **manifest)
{
    length *own = calloc(store->count + 1, sizeof *own);
    if (!own)
        return dpm_no_memory();
    size_t count = 0;
    for (size_t i = 0; i < store->count; i++) {
        const dpm_datum *datum = &store->data[i];
        if (datum->spec->form == DPM_ROWS || datum->spec->form == DPM_SHARE)
            own[count++] = (length){(int64_t)datum->count, datum->objects.stop};
    }
    dpm_bytes *all = NULL;
    int status = dpm_gather_bytes(world->inner, (dpm_bytes){own, count * sizeof *own}, &all);
    if (status == DPM_OK && all)
        status = describe(store, world->size, all, manifest);
    free(all);
    free(own);
    return status;
}
