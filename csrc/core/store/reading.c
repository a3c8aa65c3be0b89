/* Working out from a manifest what one member of any world must read. The manifest may be damaged
 * in any way, and every member finds the same fault in it. */
#include "store/private.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    const dpm_file *file;
    uint64_t offset;
    size_t datum;
    bool is_transposed; /* in Fortran's order, as older formats may have it */
    int axis_count;
    dpm_range stored[]; /* in the coordinates of that datum's view */
} planned_read;

typedef struct {
    dpm_reading *reading;
    dpm_store *store;
    int size;
    yyjson_val *entry;
    dpm_datum datum;
} planner;

static int refuse(const char *problem)
{
    return dpm_fail(DPM_ERR_ARGUMENT, "%s", problem);
}

static bool get_count(yyjson_val *object, const char *key, int64_t *number)
{
    return dpm_get_integer(yyjson_obj_get(object, key), 0, INT64_MAX, number);
}

/* ---- The files ---- */

static int by_name(const void *a, const void *b)
{
    return strcmp(((const dpm_file *)a)->name, ((const dpm_file *)b)->name);
}

static bool read_file_entry(yyjson_val *key, int size, dpm_file *file)
{
    yyjson_val *entry = yyjson_obj_iter_get_val(key), *sums = yyjson_obj_get(entry, "crc32"), *sum;
    int64_t rank, bytes, chunk_bytes = 0, number;
    if (!dpm_is_stored_file(yyjson_get_str(key)) || !get_count(entry, "bytes", &bytes) ||
        !dpm_get_integer(yyjson_obj_get(entry, "rank"), 0, size - 1, &rank))
        return false;
    *file = (dpm_file){.name = yyjson_get_str(key), .rank = (int)rank, .bytes = (uint64_t)bytes};
    if (!sums)
        return true;
    yyjson_arr_iter each;
    if (!get_count(entry, "chunk_bytes", &chunk_bytes) || !chunk_bytes ||
        !yyjson_arr_iter_init(sums, &each) ||
        yyjson_arr_size(sums) != (size_t)(bytes / chunk_bytes + (bytes % chunk_bytes > 0)))
        return false;
    while ((sum = yyjson_arr_iter_next(&each)))
        if (!dpm_get_integer(sum, 0, UINT32_MAX, &number))
            return false;
    file->chunk_bytes = (uint64_t)chunk_bytes;
    file->checksums = sums;
    return true;
}

static int list_files(yyjson_val *files, dpm_reading *reading)
{
    yyjson_obj_iter each;
    if (!yyjson_obj_iter_init(files, &each))
        return refuse("it has no 'files'");
    reading->files = calloc(yyjson_obj_size(files) + 1, sizeof *reading->files);
    if (!reading->files)
        return dpm_no_memory();
    for (yyjson_val *key; (key = yyjson_obj_iter_next(&each));) {
        dpm_file *file = &reading->files[reading->file_count];
        if (!read_file_entry(key, reading->size, file))
            return dpm_fail(DPM_ERR_ARGUMENT, "its entry for the file '%.80s' is wrong",
                            yyjson_get_str(key));
        if (reading->file_count++ && file[-1].rank == file->rank)
            file->before = file[-1].before + file[-1].bytes;
        reading->bytes += file->bytes;
    }
    qsort(reading->files, reading->file_count, sizeof *reading->files, by_name);
    return DPM_OK;
}

/* Find where a part's bytes are. A .npy file ends with them. */
static int find_place(const planner *plan, yyjson_val *part, uint64_t bytes, planned_read *place)
{
    const dpm_reading *reading = plan->reading;
    dpm_file wanted = {.name = yyjson_get_str(yyjson_obj_get(part, "file"))};
    dpm_form form = plan->datum.spec->form;
    bool is_npy = form == DPM_ARRAY || form == DPM_ROWS;
    int64_t offset;
    *place = (planned_read){0};
    if (!wanted.name || !get_count(part, "offset", &offset))
        return refuse("a part lacks its 'file' or its 'offset'");
    if (!bytes && !is_npy)
        return DPM_OK;
    place->file = bsearch(&wanted, reading->files, reading->file_count, sizeof wanted, by_name);
    place->offset = (uint64_t)offset;
    place->is_transposed = is_npy && plan->datum.spec->axis_count < DPM_MOST_AXES &&
                           yyjson_is_true(yyjson_obj_get(part, "fortran_order"));
    if (!place->file)
        return dpm_fail(DPM_ERR_ARGUMENT, "it has no checksum for %.80s", wanted.name);
    uint64_t end = place->offset + bytes;
    if (end > place->file->bytes || (is_npy && end != place->file->bytes))
        return dpm_fail(DPM_ERR_ARGUMENT, "a part does not match the size of %s", wanted.name);
    return DPM_OK;
}

/* It is for the datum that is added next. */
static int plan_read(planner *plan, const planned_read *place, int axis_count,
                     const dpm_range *stored)
{
    size_t box_bytes = (size_t)axis_count * sizeof *stored;
    if (!place->file)
        return DPM_OK;
    planned_read *read = dpm_arena_add(&plan->reading->reads, sizeof *read + box_bytes);
    if (!read)
        return dpm_no_memory();
    memcpy(read, place, sizeof *place);
    read->datum = plan->store->count;
    read->axis_count = axis_count;
    memcpy(read->stored, stored, box_bytes);
    return DPM_OK;
}

/* ---- Each form ---- */

static bool overlap(const dpm_range *a, const dpm_range *b, int axis_count, dpm_range *both)
{
    bool meets = true;
    for (int axis = 0; axis < axis_count; axis++) {
        both[axis] = dpm_overlap(a[axis], b[axis]);
        meets &= both[axis].start < both[axis].stop;
    }
    return meets;
}

static bool read_box(const dpm_spec *spec, yyjson_val *part, dpm_range *box)
{
    int64_t starts[DPM_MOST_AXES] = {0}, stops[DPM_MOST_AXES] = {0};
    bool is_fine =
        dpm_get_by_axis(spec, yyjson_obj_get(part, "start"), INT_MIN, INT64_MAX, starts) &&
        dpm_get_by_axis(spec, yyjson_obj_get(part, "stop"), INT_MIN, INT64_MAX, stops);
    for (int axis = 0; axis < spec->axis_count; axis++)
        box[axis] = (dpm_range){0, spec->axes[axis].length};
    for (int i = 0; i < spec->split_axis_count; i++)
        box[spec->split_axes[i]] = (dpm_range){starts[i], stops[i]};
    return is_fine;
}

static int read_saved_split(const planner *plan, dpm_split **split)
{
    const dpm_spec *spec = plan->datum.spec;
    size_t axis_count = (size_t)spec->axis_count;
    dpm_range *boxes = calloc((size_t)plan->reading->size * axis_count, sizeof *boxes);
    if (!boxes)
        return dpm_no_memory();
    yyjson_arr_iter parts = yyjson_arr_iter_with(yyjson_obj_get(plan->entry, "parts"));
    bool is_fine = true;
    for (size_t rank = 0; rank < (size_t)plan->reading->size; rank++)
        is_fine &= read_box(spec, yyjson_arr_iter_next(&parts), boxes + rank * axis_count);
    int status =
        is_fine ? dpm_split_create(spec->axes, spec->axis_count, boxes, plan->reading->size, split)
                : refuse("a part lacks its 'start' or its 'stop'");
    free(boxes);
    return status;
}

static int plan_boxes(planner *plan, const dpm_split *saved)
{
    const dpm_spec *spec = plan->datum.spec;
    yyjson_arr_iter lists[] = {yyjson_arr_iter_with(yyjson_obj_get(plan->entry, "parts")),
                               yyjson_arr_iter_with(yyjson_obj_get(plan->entry, "ghosts"))};
    dpm_range box[DPM_MOST_AXES], listed[DPM_MOST_AXES], both[DPM_MOST_AXES];
    dpm_view own, stored;
    dpm_view_datum(plan->store, &plan->datum, &own);
    bool has_items = !dpm_is_empty(plan->datum.split, plan->store->rank);
    for (int rank = 0; rank < saved->size; rank++) {
        for (int number = 0; dpm_stored_box(saved, rank, number, box); number++) {
            yyjson_val *part = yyjson_arr_iter_next(&lists[number > 0]);
            if (!read_box(spec, part, listed) ||
                memcmp(box, listed, (size_t)spec->axis_count * sizeof *box) != 0)
                return refuse("it has not the ghosts of each part");
            planned_read place;
            dpm_make_view(&stored, NULL, spec->item_bytes, spec->axis_count, box, NULL);
            DPM_TRY(find_place(plan, part, dpm_count_bytes(&stored), &place));
            if (has_items && overlap(box, own.box, spec->axis_count, both))
                DPM_TRY(plan_read(plan, &place, spec->axis_count, box));
        }
    }
    return yyjson_arr_iter_has_next(&lists[1]) ? refuse("it has too many ghosts") : DPM_OK;
}

static int plan_array(planner *plan)
{
    dpm_split *saved = NULL;
    DPM_TRY(read_saved_split(plan, &saved));
    int status = dpm_split_evenly(plan->store, plan->datum.spec, plan->size, &plan->datum.split);
    status = status == DPM_OK ? plan_boxes(plan, saved) : status;
    dpm_split_free(&saved);
    return status == DPM_OK ? dpm_add_datum(plan->store, &plan->datum) : status;
}

static int plan_value(planner *plan)
{
    planned_read place;
    DPM_TRY(find_place(plan, plan->entry, plan->datum.spec->unit_bytes, &place));
    DPM_TRY(plan_read(plan, &place, 1, &(dpm_range){0, 1}));
    plan->datum.count = 1;
    return dpm_add_datum(plan->store, &plan->datum);
}

static dpm_range range_of(yyjson_val *part)
{
    dpm_range range;
    bool is_fine = get_count(part, "start", &range.start) && get_count(part, "stop", &range.stop);
    return is_fine ? range : (dpm_range){-1, -1};
}

/* The rows or objects that are this member's. In a world of the same size, it has those that it
 * had. */
static int find_dealt(const planner *plan, dpm_range *dealt)
{
    yyjson_val *parts = yyjson_obj_get(plan->entry, "parts");
    yyjson_arr_iter each = yyjson_arr_iter_with(parts);
    int64_t total = 0;
    for (yyjson_val *part; (part = yyjson_arr_iter_next(&each)); total = range_of(part).stop)
        if (range_of(part).start != total || range_of(part).stop < total)
            return refuse("its parts are not end to end");
    if ((double)total * (double)plan->datum.spec->unit_bytes > (double)INT64_MAX / 2)
        return refuse("it has more rows than can be addressed");
    *dealt = plan->size == plan->reading->size
                 ? range_of(yyjson_arr_get(parts, (size_t)plan->store->rank))
                 : dpm_block(total, plan->size, plan->store->rank);
    return DPM_OK;
}

static int plan_rows(planner *plan)
{
    dpm_range dealt, both;
    DPM_TRY(find_dealt(plan, &dealt));
    yyjson_arr_iter each = yyjson_arr_iter_with(yyjson_obj_get(plan->entry, "parts"));
    for (yyjson_val *part; (part = yyjson_arr_iter_next(&each));) {
        dpm_range held = range_of(part);
        planned_read place;
        uint64_t bytes = (uint64_t)(held.stop - held.start) * plan->datum.spec->unit_bytes;
        DPM_TRY(find_place(plan, part, bytes, &place));
        dpm_range stored = {held.start - dealt.start, held.stop - dealt.start};
        if (overlap(&held, &dealt, 1, &both))
            DPM_TRY(plan_read(plan, &place, 1, &stored));
    }
    plan->datum.count = (size_t)(dealt.stop - dealt.start);
    return dpm_add_datum(plan->store, &plan->datum);
}

/* A member gets each old share that has some of its objects. Other shares go round the members. */
static int plan_shares(planner *plan)
{
    dpm_range dealt, both = {0, 0};
    DPM_TRY(find_dealt(plan, &dealt));
    yyjson_arr_iter each = yyjson_arr_iter_with(yyjson_obj_get(plan->entry, "parts"));
    bool is_list = plan->datum.spec->is_list;
    if (is_list) /* so that every member learns of it */
        DPM_TRY(dpm_add_datum(plan->store, &plan->datum));
    for (int rank = 0; rank < plan->reading->size; rank++) {
        yyjson_val *part = yyjson_arr_iter_next(&each);
        dpm_range held = range_of(part);
        planned_read place;
        int64_t bytes;
        if (!get_count(part, "bytes", &bytes))
            return refuse("a part lacks its 'bytes'");
        DPM_TRY(find_place(plan, part, (uint64_t)bytes, &place));
        if (is_list ? !overlap(&held, &dealt, 1, &both) : rank % plan->size != plan->store->rank)
            continue;
        plan->datum.count = (size_t)bytes;
        plan->datum.objects = (dpm_range){both.start - held.start, both.stop - held.start};
        DPM_TRY(plan_read(plan, &place, 1, &(dpm_range){0, bytes}));
        DPM_TRY(dpm_add_datum(plan->store, &plan->datum));
    }
    return DPM_OK;
}

/* ---- The whole ---- */

/* A spec is an entry without what says where its data is. */
static int read_spec(planner *plan, dpm_form form)
{
    static const char *const places[] = {"name", "parts", "ghosts", "file", "offset", "has_boxes"};
    yyjson_mut_doc *document = yyjson_mut_doc_new(NULL);
    yyjson_mut_val *copy = yyjson_val_mut_copy(document, plan->entry);
    for (size_t i = 0; i < sizeof places / sizeof *places; i++)
        yyjson_mut_obj_remove_key(copy, places[i]);
    dpm_bytes text = dpm_spell_json(copy);
    int status =
        text.data ? dpm_make_spec(plan->store, form, text, &plan->datum.spec) : dpm_no_memory();
    free(text.data);
    yyjson_mut_doc_free(document);
    return status;
}

static int plan_entry(planner *plan, dpm_form form, yyjson_val *name, yyjson_val *entry)
{
    static int (*const planners[])(planner *) = {plan_array, plan_rows, plan_value, plan_shares};
    if (!yyjson_is_str(name))
        return refuse("an entry has no name");
    size_t size = yyjson_get_len(name);
    char *copy = dpm_adopt(&plan->store->heap, malloc(size + 1));
    if (!copy)
        return dpm_no_memory();
    plan->entry = entry;
    plan->datum = (dpm_datum){.name = {memcpy(copy, yyjson_get_str(name), size + 1), size}};
    size_t parts = yyjson_arr_size(yyjson_obj_get(entry, "parts"));
    int status = form == DPM_VALUE || parts == (size_t)plan->reading->size
                     ? read_spec(plan, form)
                     : refuse("it has not a part for each member");
    status = status == DPM_OK ? planners[form](plan) : status;
    return status == DPM_ERR_ARGUMENT
               ? dpm_fail(status, "of '%.80s', %s", copy, dpm_error_message())
               : status;
}

static int plan_all(planner *plan, yyjson_val *root)
{
    static const char *const sections[] = {"arrays", "rows", "values", "shares"};
    int64_t size;
    if (!dpm_get_integer(yyjson_obj_get(root, "size"), 1, INT_MAX, &size))
        return refuse("its 'size' is missing or wrong");
    plan->reading->size = (int)size;
    DPM_TRY(list_files(yyjson_obj_get(root, "files"), plan->reading));
    for (dpm_form form = DPM_ARRAY; form <= DPM_SHARE; form++) {
        yyjson_val *section = yyjson_obj_get(root, sections[form]), *item;
        if (form <= DPM_ROWS ? !yyjson_is_obj(section) : !yyjson_is_arr(section))
            return dpm_fail(DPM_ERR_ARGUMENT, "it has no '%s'", sections[form]);
        yyjson_obj_iter pairs = yyjson_obj_iter_with(section);
        while ((item = yyjson_obj_iter_next(&pairs)))
            DPM_TRY(plan_entry(plan, form, item, yyjson_obj_iter_get_val(item)));
        yyjson_arr_iter entries = yyjson_arr_iter_with(section);
        while ((item = yyjson_arr_iter_next(&entries)))
            DPM_TRY(plan_entry(plan, form, yyjson_obj_get(item, "name"), item));
    }
    return DPM_OK;
}

int dpm_plan_reading(dpm_bytes manifest, int size, dpm_store *store, dpm_reading *reading)
{
    reading->manifest = dpm_parse_json(manifest);
    planner plan = {.reading = reading, .store = store, .size = size};
    int status = reading->manifest ? plan_all(&plan, yyjson_doc_get_root(reading->manifest))
                                   : DPM_ERR_ARGUMENT;
    if (status != DPM_ERR_ARGUMENT)
        return status;
    return dpm_fail(DPM_ERR_DAMAGED, DPM_MANIFEST " cannot be read (%s)", dpm_error_message());
}

/* Reverse the axes of a target and of what is stored, which is then in C order. */
static void transpose(const dpm_spec *spec, dpm_view *target, dpm_range *stored)
{
    if (spec->form == DPM_ROWS) {
        target->item_bytes = spec->item_bytes;
        ptrdiff_t stride = (ptrdiff_t)spec->item_bytes;
        for (int axis = spec->axis_count; axis > 0; stride *= spec->axes[--axis].length) {
            stored[axis] = target->box[axis] = (dpm_range){0, spec->axes[axis - 1].length};
            target->strides[axis] = stride;
        }
        target->axis_count += spec->axis_count;
    }
    dpm_view before = *target;
    dpm_range held[DPM_MOST_AXES];
    memcpy(held, stored, sizeof held);
    for (int axis = 0, other = before.axis_count - 1; other >= 0; axis++, other--) {
        target->box[axis] = before.box[other];
        target->strides[axis] = before.strides[other];
        stored[axis] = held[other];
    }
}

int dpm_read_planned(const dpm_reading *reading, dpm_store *store, dpm_source_of_items source,
                     void *context)
{
    DPM_TRY(dpm_make_room(store));
    for (size_t at = 0; at < reading->reads.size;) {
        const planned_read *read = (const planned_read *)(reading->reads.data + at);
        at += sizeof *read + (size_t)read->axis_count * sizeof(dpm_range);
        dpm_view target;
        dpm_range both[DPM_MOST_AXES], stored[DPM_MOST_AXES] = {{0}};
        memcpy(stored, read->stored, (size_t)read->axis_count * sizeof *stored);
        dpm_view_datum(store, &store->data[read->datum], &target);
        overlap(target.box, read->stored, read->axis_count, both);
        dpm_narrow(&target, both);
        if (read->is_transposed)
            transpose(store->data[read->datum].spec, &target, stored);
        if (dpm_count_bytes(&target))
            DPM_TRY(source(context, read->file, read->offset, stored, &target));
    }
    return DPM_OK;
}

void dpm_free_reading(dpm_reading *reading)
{
    yyjson_doc_free(reading->manifest);
    free(reading->files);
    free(reading->reads.data);
    *reading = (dpm_reading){0};
}
