/* The data between two entries. The program frees its own memory as it leaves one, so dpm holds a
 * copy until the first step of the next has named everything again. */
#include "program.h"

static dpm_store held;
static dpm_store moved_from; /* which has the specs, and what did not have to move */
static dpm_heap copies;
static char *origin; /* the checkpoint that the data is from */

dpm_store *dpm_empty_held(void)
{
    dpm_clear_store(&held);
    dpm_clear_store(&moved_from);
    dpm_free_heap(&copies);
    free(origin);
    origin = NULL;
    held = (dpm_store){.rank = dpm_job_rank(dpm_program.job)};
    return &held;
}

const dpm_store *dpm_held_store(void)
{
    return &held;
}

const dpm_datum *dpm_find_held(const char *name)
{
    static size_t last; /* the names mostly come in order, and each more than once */
    size_t size = strlen(name);
    for (size_t tried = 0; tried < held.count; tried++, last++) {
        const dpm_datum *datum = &held.data[last % held.count];
        if (datum->name.size == size && (!size || memcmp(datum->name.data, name, size) == 0))
            return datum;
    }
    return NULL;
}

/* ---- The run is a value without a name, followed by the lineage. ---- */

int dpm_add_run(dpm_store *store)
{
    dpm_bytes lineage = dpm_program.lineage;
    size_t size = sizeof(dpm_run) + lineage.size;
    char spec[128];
    snprintf(spec, sizeof spec,
             "{\"kind\":\"run\",\"dtype\":\"|u1\",\"item_bytes\":1,\"shape\":[%zu]}", size);
    dpm_datum datum = {.name = dpm_bytes_of(""), .count = 1};
    DPM_TRY(dpm_make_spec(store, DPM_VALUE, dpm_bytes_of(spec), &datum.spec));
    datum.data = dpm_adopt(&store->heap, malloc(size));
    if (!datum.data)
        return dpm_no_memory();
    char *rest = mempcpy(datum.data, &dpm_program.run, sizeof(dpm_run));
    if (lineage.size)
        memcpy(rest, lineage.data, lineage.size);
    return dpm_add_datum(store, &datum);
}

int dpm_adopt_run(void)
{
    const dpm_datum *datum = dpm_find_held("");
    if (!datum || datum->spec->unit_bytes < sizeof(dpm_run))
        return dpm_fail(DPM_ERR_USAGE, "the job's data has come without its step");
    size_t size = datum->spec->unit_bytes - sizeof(dpm_run);
    memcpy(&dpm_program.run, datum->data, sizeof(dpm_run));
    free(dpm_program.lineage.data);
    dpm_program.lineage = (dpm_bytes){malloc(size + 1), size};
    if (!dpm_program.lineage.data)
        return dpm_no_memory();
    memcpy(dpm_program.lineage.data, (char *)datum->data + sizeof(dpm_run), size);
    return DPM_OK;
}

/* ---- A change ---- */

int dpm_hold_copy(dpm_store *store)
{
    *dpm_empty_held() = *store;
    *store = (dpm_store){0};
    for (dpm_datum *datum = held.data; datum < held.data + held.count; datum++) {
        size_t bytes = dpm_datum_bytes(&held, datum);
        dpm_heap *heap = datum->spec->form == DPM_VALUE ? &held.heap : &copies;
        void *copy = dpm_adopt(heap, dpm_allocate_large(bytes));
        if (!copy)
            return dpm_fail(DPM_ERR_MEMORY, "rank %d has no room for a copy of \"%s\"", held.rank,
                            (const char *)datum->name.data);
        if (bytes)
            memcpy(copy, datum->data, bytes);
        datum->data = datum->owner = copy;
    }
    return DPM_OK;
}

int dpm_move_held(bool is_joiner)
{
    moved_from = held;
    held = (dpm_store){0};
    bool has_leavers = dpm_job_describe(dpm_program.job).has_leavers;
    DPM_TRY(dpm_move_store(dpm_program.world, &moved_from, &held));
    if (has_leavers) /* then every array and all rows have moved */
        dpm_free_heap(&copies);
    for (size_t i = 0; i < moved_from.count; i++)
        if (moved_from.data[i].spec->form == DPM_VALUE)
            DPM_TRY(dpm_add_datum(&held, &moved_from.data[i]));
    return is_joiner ? dpm_adopt_run() : DPM_OK;
}

/* ---- Filling the program's memory ---- */

void dpm_name_origin(const char *folder)
{
    origin = strdup(folder);
}

bool dpm_may_differ(void)
{
    return origin && dpm_program.options.accepts_changes;
}

int dpm_refuse_misfit(void)
{
    if (!origin)
        return dpm_fail(DPM_ERR_USAGE,
                        "after a change, %s. Every entry must keep the same names, with the same "
                        "types and shapes",
                        dpm_error_message());
    return dpm_fail(DPM_ERR_USAGE,
                    "the checkpoint %s does not fit this run: %s. To start afresh, remove %s or "
                    "choose another directory",
                    origin, dpm_error_message(), dpm_program.options.checkpoint);
}

static bool is_same_type(dpm_item_type a, dpm_item_type b)
{
    return a.kind == b.kind && a.bytes == b.bytes;
}

/* Python has one kind of integer and one of float, so a value may come back in a wider type. */
static bool convert(const dpm_datum *datum, const dpm_kept *kept)
{
    dpm_item_type saved = dpm_type_of_spec(datum->spec);
    size_t count = (size_t)kept->axes[0].length;
    bool fits = saved.bytes && datum->spec->unit_bytes == count * (size_t)saved.bytes;
    for (size_t i = 0; fits && i < count; i++) {
        long double number;
        fits =
            dpm_read_number(saved, (char *)datum->data + i * (size_t)saved.bytes, &number) &&
            dpm_write_number(kept->type, number, (char *)kept->data + i * (size_t)kept->type.bytes);
    }
    return fits;
}

static bool has_same_items(const dpm_spec *spec, const dpm_kept *kept)
{
    dpm_item_type saved = dpm_type_of_spec(spec);
    if (spec->form != kept->form || !saved.bytes)
        return false;
    if (kept->form != DPM_ARRAY) { /* a record may be kept as its bytes */
        bool is_raw = saved.kind == 'V' && is_same_type(kept->type, (dpm_item_type){'u', 1});
        return (is_raw || is_same_type(saved, kept->type)) &&
               spec->unit_bytes == (size_t)kept->axes[0].length * (size_t)kept->type.bytes;
    }
    bool is_same = is_same_type(saved, kept->type) && spec->axis_count == kept->axis_count;
    for (int axis = 0; is_same && axis < kept->axis_count; axis++)
        is_same = spec->axes[axis].length == kept->axes[axis].length;
    return is_same;
}

void dpm_describe_kept(const dpm_kept *kept, char text[DPM_DESCRIPTION_BYTES])
{
    static const char *const forms[] = {"an array", "rows", "values", "a share"};
    char dtype[DPM_DTYPE_BYTES];
    dpm_spell_dtype(kept->type, dtype);
    const char *form = kept->by_id.id_bytes ? "items" : forms[kept->form];
    text += sprintf(text, "%s%s of %s", kept->by_id.offsets ? "ragged " : "", form,
                    kept->type.bytes ? dtype : "objects");
    for (int i = 0; i < kept->axis_count; i++) {
        int axis = dpm_program.is_fortran ? kept->axis_count - 1 - i : i;
        text += sprintf(text, "%s%" PRId64, i ? " x " : ", shape ", kept->axes[axis].length);
    }
}

static int refuse_other_items(const dpm_spec *spec, const dpm_kept *kept)
{
    dpm_kept saved = {.form = spec->form, .type = dpm_type_of_spec(spec), .axis_count = 1};
    saved.by_id = kept->by_id;
    saved.axes[0].length = 1;
    for (int axis = 0; axis < spec->axis_count && axis < DPM_MOST_KEPT_AXES; axis++) {
        saved.axis_count = axis + 1;
        saved.axes[axis].length = spec->axes[axis].length;
    }
    char was[DPM_DESCRIPTION_BYTES], is[DPM_DESCRIPTION_BYTES];
    dpm_describe_kept(&saved, was);
    dpm_describe_kept(kept, is);
    dpm_set_message("\"%s\" was %s, but is now %s", kept->name, was, is);
    return dpm_refuse_misfit();
}

int dpm_fill(const dpm_kept *kept, const dpm_datum *datum)
{
    if (!dpm_program.run.has_data)
        return DPM_OK;
    if (!datum && dpm_may_differ()) {
        if (dpm_is_first_member())
            dpm_say("%s has no \"%s\", which starts as the set-up made it", origin, kept->name);
        return DPM_OK;
    }
    if (!datum) {
        dpm_set_message("\"%s\" is new", kept->name);
        return dpm_refuse_misfit();
    }
    if (!has_same_items(datum->spec, kept)) {
        bool are_values = kept->form == DPM_VALUE && datum->spec->form == DPM_VALUE;
        return are_values && convert(datum, kept) ? DPM_OK : refuse_other_items(datum->spec, kept);
    }
    if (kept->by_id.id_bytes)
        return DPM_OK;
    if (kept->form == DPM_ROWS && (size_t)kept->row_count != datum->count)
        return dpm_fail(DPM_ERR_USAGE,
                        "rank %d now holds %zu rows of \"%s\", but gave room for %" PRId64
                        ". Take their number from dpm_count_rows before dpm_keep_rows",
                        held.rank, datum->count, kept->name, kept->row_count);
    size_t bytes = kept->form == DPM_ARRAY ? 0 : dpm_datum_bytes(&held, datum);
    if (bytes)
        memcpy(kept->data, datum->data, bytes);
    return DPM_OK;
}

int dpm_fill_array(const dpm_kept *kept, const dpm_split *split)
{
    const dpm_datum *datum = dpm_find_held(kept->name);
    uint64_t bytes = 0;
    if (!datum)
        return DPM_OK;
    dpm_array array = {
        datum->spec->item_bytes, {datum->split, datum->data, NULL}, {split, kept->data, NULL}};
    DPM_TRY(dpm_job_carry_arrays(dpm_program.job, &array, 1, &bytes));
    dpm_program.run.pending.bytes_moved += bytes;
    return DPM_OK;
}

int64_t dpm_count_rows(const char *name, int64_t count)
{
    const dpm_datum *datum = held.count && name ? dpm_find_held(name) : NULL;
    bool has_come = datum && datum->spec->form == DPM_ROWS && dpm_program.phase == DPM_SETTING_UP;
    return has_come ? (int64_t)datum->count : count;
}
