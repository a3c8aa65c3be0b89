/* The names of one entry. Its first step lists them, and each later one only notes where their data
 * is. The calls before one dpm_step are a round. */
#include "program.h"

#include <limits.h>

static dpm_kept *list;
static size_t kept_count;
static size_t named_count; /* in this round */
static int64_t this_round = 1;

static dpm_kept *find(const char *name)
{
    for (size_t i = 0; i < kept_count; i++)
        if (strcmp(list[i].name, name) == 0)
            return &list[i];
    return NULL;
}

void dpm_forget_kept(void)
{
    while (kept_count)
        free(list[--kept_count].name);
    named_count = 0;
    free(list);
    list = NULL;
}

static bool is_empty(const dpm_kept *kept)
{
    bool has_none = kept->form == DPM_ROWS && kept->row_count == 0;
    for (int axis = 0; axis < kept->axis_count; axis++)
        has_none |= kept->axes[axis].count == 0;
    return has_none;
}

/* ---- Splits and specs ---- */

static int split_by(const dpm_kept *kept, const dpm_range *boxes, dpm_split **split)
{
    dpm_axis axes[DPM_MOST_KEPT_AXES];
    for (int axis = 0; axis < kept->axis_count; axis++)
        axes[axis] = (dpm_axis){kept->axes[axis].length, (int)kept->axes[axis].halo, 0};
    int status =
        dpm_split_create(axes, kept->axis_count, boxes, dpm_job_size(dpm_program.job), split);
    if (status != DPM_ERR_ARGUMENT)
        return status;
    return dpm_fail(status,
                    "the members' boxes do not tile the array \"%s\": %s%s. Each item must be in "
                    "the box of one member, with its ghosts left out",
                    kept->name, dpm_error_message(),
                    dpm_program.is_fortran ? " (in C's order of axes, and from 0)" : "");
}

/* Collective over members that have just agreed. The heap gets the split. */
static int gather_split(const dpm_kept *kept, dpm_heap *heap, const dpm_split **split)
{
    dpm_range own[DPM_MOST_KEPT_AXES] = {{0}};
    for (int axis = 0; !is_empty(kept) && axis < kept->axis_count; axis++)
        own[axis] =
            (dpm_range){kept->axes[axis].start, kept->axes[axis].start + kept->axes[axis].count};
    int numbers = 2 * kept->axis_count;
    size_t size = (size_t)dpm_job_size(dpm_program.job);
    dpm_range *boxes = dpm_adopt(heap, calloc(size * DPM_MOST_KEPT_AXES, sizeof *boxes));
    if (!boxes)
        return dpm_no_memory();
    DPM_TRY(DPM_MPI(MPI_Allgather(own, numbers, MPI_INT64_T, boxes, numbers, MPI_INT64_T,
                                  dpm_job_describe(dpm_program.job).inner)));
    dpm_split *made = NULL;
    DPM_TRY(split_by(kept, boxes, &made));
    *split = dpm_adopt(heap, made);
    return *split ? DPM_OK : dpm_no_memory();
}

enum { SPEC_BYTES = 256 + 64 * DPM_MOST_KEPT_AXES };

static void spell_spec(const dpm_kept *kept, char text[SPEC_BYTES])
{
    static const char *const kinds[] = {"array", "rows", "state"};
    char dtype[DPM_DTYPE_BYTES];
    dpm_spell_dtype(kept->type, dtype);
    text += sprintf(text, "{\"kind\":\"%s\",\"dtype\":\"%s\",\"item_bytes\":%d,\"shape\":[",
                    kept->by_id.id_bytes ? "items" : kinds[kept->form], dtype, kept->type.bytes);
    int count = kept->form != DPM_ARRAY && kept->axes[0].length == 1 ? 0 : kept->axis_count;
    for (int axis = 0; axis < count; axis++)
        text += sprintf(text, "%s%" PRId64, axis ? "," : "", kept->axes[axis].length);
    if (kept->form == DPM_ARRAY) {
        for (int axis = 0; axis < count; axis++)
            text += sprintf(text, "%s%d", axis ? "," : "],\"axis\":[", axis);
        for (int axis = 0; axis < count; axis++)
            text += sprintf(text, "%s%" PRId64, axis ? "," : "],\"halo\":[", kept->axes[axis].halo);
        for (int axis = 0; axis < count; axis++)
            text += sprintf(text, "%sfalse", axis ? "," : "],\"periodic\":[");
    }
    sprintf(text, "]%s}", kept->form == DPM_ARRAY ? ",\"has_boxes\":true" : "");
}

static int list_one(const dpm_kept *kept, dpm_store *store)
{
    char spec[SPEC_BYTES], *name = dpm_adopt(&store->heap, strdup(kept->name));
    if (!name)
        return dpm_no_memory();
    dpm_datum datum = {.name = dpm_bytes_of(name),
                       .data = kept->data,
                       .count = kept->form == DPM_ROWS ? (size_t)kept->row_count : 1,
                       .stays = kept->by_id.id_bytes != 0};
    spell_spec(kept, spec);
    DPM_TRY(dpm_make_spec(store, kept->form, dpm_bytes_of(spec), &datum.spec));
    if (kept->form == DPM_ARRAY)
        DPM_TRY(gather_split(kept, &store->heap, &datum.split));
    if (is_empty(kept)) /* the program need have no memory for it */
        datum.data = dpm_adopt(&store->heap, calloc(dpm_datum_bytes(store, &datum) + 1, 1));
    return datum.data ? dpm_add_datum(store, &datum) : dpm_no_memory();
}

static int list_items(dpm_kept *kept, dpm_store *store)
{
    dpm_kept parts[DPM_ITEM_PARTS];
    int count;
    DPM_TRY(dpm_list_item_parts(kept, &store->heap, parts, &count));
    for (int i = 0; i < count; i++)
        DPM_TRY(list_one(&parts[i], store));
    return DPM_OK;
}

int dpm_list_kept(dpm_store *store)
{
    *store = (dpm_store){.rank = dpm_job_rank(dpm_program.job)};
    fflush(NULL); /* the steps before a save will not write their output again */
    DPM_TRY(dpm_agree(dpm_program.world, "a pause between steps", 0, DPM_OK, 0));
    for (size_t i = 0; i < kept_count; i++)
        DPM_TRY(list[i].by_id.id_bytes ? list_items(&list[i], store) : list_one(&list[i], store));
    return dpm_add_outputs(store);
}

/* ---- The first round ---- */

static int check_place(const dpm_kept *kept)
{
    bool is_negative = kept->row_count < 0;
    for (int axis = 0; axis < kept->axis_count; axis++)
        is_negative |=
            kept->axes[axis].length < 0 || kept->axes[axis].count < 0 || kept->axes[axis].halo < 0;
    if (is_negative)
        return dpm_fail(DPM_ERR_ARGUMENT, "\"%s\" has a negative shape, count or halo", kept->name);
    if (!kept->data && !is_empty(kept) && !kept->by_id.id_bytes)
        return dpm_fail(DPM_ERR_ARGUMENT, "\"%s\" has no memory", kept->name);
    return DPM_OK;
}

static int check_new(const dpm_kept *kept)
{
    if (!kept->name[0] || strlen(kept->name) > DPM_LONGEST_NAME)
        return dpm_fail(DPM_ERR_ARGUMENT, "kept data needs a name of 1 to %d bytes",
                        DPM_LONGEST_NAME);
    if (find(kept->name) || strcmp(kept->name, DPM_OUTPUTS) == 0)
        return dpm_fail(DPM_ERR_USAGE, "\"%s\" is kept twice before one dpm_step", kept->name);
    if (!kept->type.bytes)
        return dpm_fail(DPM_ERR_TYPE,
                        "the type of \"%s\" is null or has gaps. For a struct, use one of its "
                        "whole size, from MPI_Type_contiguous(sizeof(...), MPI_BYTE, ...)",
                        kept->name);
    if (kept->axis_count < 1)
        return dpm_fail(DPM_ERR_ARGUMENT,
                        "the array \"%s\" needs 1 to %d axes, with a shape, a start and a count",
                        kept->name, DPM_MOST_KEPT_AXES);
    double bytes = kept->type.bytes;
    for (int axis = 0; axis < kept->axis_count; axis++) {
        int64_t length = kept->axes[axis].length, halo = kept->axes[axis].halo;
        bytes *= (double)length + 4 * (double)halo;
        if (halo > INT_MAX || (halo > length && length >= 0))
            return dpm_fail(DPM_ERR_ARGUMENT, "a halo of \"%s\" is wider than the array",
                            kept->name);
    }
    if (bytes > 9e18)
        return dpm_fail(DPM_ERR_ARGUMENT, "\"%s\" has more bytes than can be addressed",
                        kept->name);
    return check_place(kept);
}

static int add(const dpm_kept *wanted)
{
    char description[DPM_DESCRIPTION_BYTES] = "", spec[SPEC_BYTES] = "";
    char call[DPM_DESCRIPTION_BYTES + DPM_LONGEST_NAME + 32];
    int problem = check_new(wanted);
    if (problem == DPM_OK) {
        dpm_describe_kept(wanted, description);
        spell_spec(wanted, spec);
        problem = dpm_fill(wanted, wanted->by_id.id_bytes ? dpm_find_held_items(wanted)
                                                          : dpm_find_held(wanted->name));
    }
    snprintf(call, sizeof call, "dpm_keep(\"%.200s\", %s)", wanted->name, description);
    DPM_TRY(dpm_agree(dpm_program.world, call, dpm_checksum(0, spec, strlen(spec)), problem, 0));
    if (wanted->form == DPM_ARRAY) {
        dpm_heap heap = {0};
        const dpm_split *split = NULL;
        int status = gather_split(wanted, &heap, &split);
        status = status == DPM_OK ? dpm_fill_array(wanted, split) : status;
        dpm_free_heap(&heap);
        DPM_TRY(status);
    }
    char *name = strdup(wanted->name);
    dpm_kept *longer = name ? dpm_extend(list, kept_count, sizeof *list) : NULL;
    if (!longer) {
        free(name);
        return dpm_no_memory();
    }
    list = longer;
    list[kept_count] = *wanted;
    list[kept_count].name = name;
    list[kept_count++].round = this_round;
    named_count++;
    return wanted->by_id.id_bytes ? dpm_fill_items(&list[kept_count - 1]) : DPM_OK;
}

/* ---- Later rounds ---- */

static int refuse_change(const dpm_kept *known, const dpm_kept *wanted)
{
    char was[DPM_DESCRIPTION_BYTES], is[DPM_DESCRIPTION_BYTES];
    int64_t step = dpm_program.run.step;
    if (!known)
        return dpm_fail(DPM_ERR_USAGE,
                        "\"%s\" is kept before step %" PRId64 ", but was not before the earlier "
                        "ones. Keep every name before every step",
                        wanted->name, step);
    if (known->round == this_round)
        return dpm_fail(DPM_ERR_USAGE, "\"%s\" is kept twice before step %" PRId64, known->name,
                        step);
    dpm_describe_kept(known, was);
    dpm_describe_kept(wanted, is);
    return dpm_fail(DPM_ERR_USAGE,
                    "\"%s\" was %s, but before step %" PRId64 " it is %s. Its type, shape and halo "
                    "must stay the same. For data whose amount changes, use dpm_keep_rows",
                    known->name, was, step, is);
}

static int keep_slowly(const dpm_kept *wanted, dpm_kept *known)
{
    dpm_phase phase = dpm_program.phase;
    if (phase == DPM_SETTING_UP || phase == DPM_STEPPING) {
        if (dpm_program.error != DPM_OK)
            return dpm_program.error;
        return dpm_note_error(phase == DPM_SETTING_UP ? add(wanted) : refuse_change(known, wanted));
    }
    return dpm_refuse_out_of_place("dpm_keep");
}

static inline int repeat(dpm_kept *known, void *data)
{
    known->data = data;
    known->round = this_round;
    named_count++;
    return DPM_OK;
}

int dpm_keep_as(const dpm_kept *wanted)
{
    if (dpm_program.phase != DPM_STEPPING)
        return keep_slowly(wanted, NULL);
    bool is_next = named_count < kept_count && strcmp(list[named_count].name, wanted->name) == 0;
    dpm_kept *known = is_next ? &list[named_count] : find(wanted->name);
    bool is_same = known && known->round != this_round && known->form == wanted->form &&
                   known->type.kind == wanted->type.kind &&
                   known->type.bytes == wanted->type.bytes &&
                   known->axis_count == wanted->axis_count &&
                   !known->by_id.id_bytes == !wanted->by_id.id_bytes &&
                   !known->by_id.offsets == !wanted->by_id.offsets;
    bool is_doubtful = !wanted->data || wanted->row_count < 0;
    for (int axis = 0; is_same && axis < wanted->axis_count; axis++) {
        is_same = known->axes[axis].length == wanted->axes[axis].length &&
                  known->axes[axis].halo == wanted->axes[axis].halo;
        known->axes[axis].start = wanted->axes[axis].start;
        known->axes[axis].count = wanted->axes[axis].count;
    }
    if (!is_same)
        return keep_slowly(wanted, known);
    known->row_count = wanted->row_count;
    known->by_id = wanted->by_id;
    repeat(known, wanted->data);
    return is_doubtful ? dpm_note_error(check_place(known)) : DPM_OK;
}

bool dpm_pass_round(void)
{
    if (named_count != kept_count)
        return false;
    named_count = 0;
    this_round++;
    return true;
}

int dpm_refuse_round(void)
{
    const dpm_kept *missing = list;
    while (missing->round == this_round)
        missing++;
    return dpm_fail(DPM_ERR_USAGE,
                    "\"%s\" was left out before step %" PRId64 ". Keep every name before every "
                    "step: dpm must know where the data is whenever it may have to move",
                    missing->name, dpm_program.run.step);
}

int dpm_require_all_held_kept(void)
{
    const dpm_store *held = dpm_held_store();
    for (const dpm_datum *datum = held->data; datum < held->data + held->count; datum++) {
        char name[DPM_LONGEST_NAME + 2];
        dpm_bytes known;
        bool is_minor_part = dpm_part_of(datum, &known) < DPM_ITEM_VALUES;
        snprintf(name, sizeof name, "%.*s", (int)known.size, (const char *)known.data);
        if (is_minor_part || !name[0] || strcmp(name, DPM_OUTPUTS) == 0 || find(name))
            continue;
        dpm_set_message("\"%s\" is no longer kept", name);
        if (!dpm_may_differ())
            return dpm_refuse_misfit();
        if (dpm_is_first_member())
            dpm_say("%s, and is dropped", dpm_error_message());
    }
    return DPM_OK;
}

/* ---- The calls of dpm.h. Most differ from the last round's only in the address. ---- */

static inline dpm_kept *find_repeated(const char *name, const void *data, dpm_form form,
                                      MPI_Datatype type)
{
    if (dpm_program.phase != DPM_STEPPING || named_count == kept_count || !name || !data)
        return NULL;
    dpm_kept *next = &list[named_count];
    bool is_alike = next->round != this_round && next->form == form && next->mpi_type == type &&
                    next->type.kind != 'V'; /* the handle of a freed type is used again */
    return is_alike && strcmp(next->name, name) == 0 ? next : NULL;
}

static int keep_anew(dpm_kept *kept, const char *name, void *data, dpm_form form, MPI_Datatype type)
{
    kept->name = (char *)(name ? name : "");
    kept->data = data;
    kept->form = form;
    kept->mpi_type = type;
    kept->type = dpm_program.job ? dpm_type_of(type) : (dpm_item_type){0};
    return dpm_keep_as(kept);
}

static inline int keep_in_one_axis(const char *name, void *data, dpm_form form, MPI_Datatype type,
                                   int64_t length, int64_t row_count)
{
    dpm_kept *known = find_repeated(name, data, form, type), kept;
    if (known && known->axes[0].length == length && row_count >= 0 && !known->by_id.id_bytes) {
        known->row_count = row_count;
        return repeat(known, data);
    }
    kept.row_count = row_count;
    kept.by_id = (dpm_kept_ids){0};
    kept.axis_count = 1;
    kept.axes[0] = (dpm_kept_axis){.length = length, .count = length};
    return keep_anew(&kept, name, data, form, type);
}

int dpm_keep(const char *name, void *data, int64_t count, MPI_Datatype type)
{
    return keep_in_one_axis(name, data, DPM_VALUE, type, count, 0);
}

int dpm_keep_rows(const char *name, void *data, int64_t count, int64_t width, MPI_Datatype type)
{
    return keep_in_one_axis(name, data, DPM_ROWS, type, width, count);
}

int dpm_keep_items(const char *name, void *data, int64_t count, int64_t width, MPI_Datatype type,
                   const int64_t *ids, int64_t owned, const int64_t *offsets)
{
    dpm_kept *known = find_repeated(name, data, DPM_ROWS, type), kept;
    dpm_kept_ids by_id = {ids, offsets, sizeof *ids, sizeof *offsets, owned, INT64_MAX};
    if (known && known->axes[0].length == width && count >= 0 && known->by_id.id_bytes &&
        !known->by_id.offsets == !offsets) {
        known->row_count = count;
        known->by_id = by_id;
        return repeat(known, data);
    }
    kept.row_count = count;
    kept.by_id = by_id;
    kept.axis_count = 1;
    kept.axes[0] = (dpm_kept_axis){.length = width, .count = width};
    return keep_anew(&kept, name, data, DPM_ROWS, type);
}

int dpm_keep_array(const char *name, void *data, MPI_Datatype type, int axes, const int64_t *shape,
                   const int64_t *start, const int64_t *count, const int64_t *halo)
{
    static const int64_t no_halo[DPM_MOST_KEPT_AXES];
    dpm_kept *known = find_repeated(name, data, DPM_ARRAY, type), kept;
    halo = halo ? halo : no_halo;
    axes = axes <= DPM_MOST_KEPT_AXES && shape && start && count ? axes : 0;
    if (known && known->axis_count == axes) {
        int64_t changes = 0;
        for (int i = 0; i < axes; i++)
            changes |= (known->axes[i].length ^ shape[i]) | (known->axes[i].halo ^ halo[i]) |
                       (known->axes[i].start ^ start[i]) | (known->axes[i].count ^ count[i]);
        if (!changes)
            return repeat(known, data);
    }
    kept.row_count = 0;
    kept.by_id = (dpm_kept_ids){0};
    kept.axis_count = axes;
    for (int i = 0; i < axes; i++)
        kept.axes[i] = (dpm_kept_axis){shape[i], halo[i], start[i], count[i]};
    return keep_anew(&kept, name, data, DPM_ARRAY, type);
}
