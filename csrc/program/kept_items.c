/* Items by global id. The store has each set as two or three sets of rows, as it has a script's. */
#include "program.h"

static const char *const prefixes[DPM_ITEM_PARTS] = {"dpm.ids:", "dpm.lengths:", "dpm.values:"};
static const dpm_item_type integers = {'i', sizeof(int64_t)};

static int64_t number_at(const void *list, int bytes, int64_t index)
{
    return bytes == sizeof(int32_t) ? ((const int32_t *)list)[index]
                                    : ((const int64_t *)list)[index];
}

/* Of the items before that one. */
static int64_t count_rows_before(const dpm_kept *kept, int64_t item)
{
    const dpm_kept_ids *own = &kept->by_id;
    if (!own->offsets || !item)
        return item;
    return number_at(own->offsets, own->offset_bytes, item) -
           number_at(own->offsets, own->offset_bytes, 0);
}

dpm_item_part dpm_part_of(const dpm_datum *datum, dpm_bytes *name)
{
    *name = datum->name;
    for (int part = 0; part < DPM_ITEM_PARTS; part++) {
        size_t size = strlen(prefixes[part]);
        if (name->size >= size && memcmp(name->data, prefixes[part], size) == 0) {
            *name = (dpm_bytes){(char *)name->data + size, name->size - size};
            return (dpm_item_part)part;
        }
    }
    return DPM_ITEM_PARTS;
}

static const dpm_datum *find_part(const dpm_kept *kept, dpm_item_part part)
{
    char name[DPM_LONGEST_NAME + 16];
    snprintf(name, sizeof name, "%s%s", prefixes[part], kept->name);
    return dpm_find_held(name);
}

static int check_arguments(const dpm_kept *kept)
{
    const dpm_kept_ids *own = &kept->by_id;
    if (own->owned < 0 || own->owned > kept->row_count)
        return dpm_fail(DPM_ERR_ARGUMENT, "\"%s\" has %" PRId64 " ids, so it cannot own %" PRId64,
                        kept->name, kept->row_count, own->owned);
    if (kept->row_count && !own->ids)
        return dpm_fail(DPM_ERR_ARGUMENT, "\"%s\" has no ids", kept->name);
    for (int64_t i = 0; own->offsets && i < kept->row_count; i++)
        if (count_rows_before(kept, i + 1) < count_rows_before(kept, i))
            return dpm_fail(DPM_ERR_ARGUMENT, "the offsets of \"%s\" must not fall", kept->name);
    int64_t row_count = count_rows_before(kept, kept->row_count);
    if (row_count > own->room)
        return dpm_fail(DPM_ERR_ARGUMENT,
                        "\"%s\" needs %" PRId64 " rows for its ids, but has %" PRId64, kept->name,
                        row_count, own->room);
    if (!kept->data && row_count && kept->axes[0].length)
        return dpm_fail(DPM_ERR_ARGUMENT, "\"%s\" has no memory", kept->name);
    return DPM_OK;
}

/* Check the arguments, and give the ids in 64 bits. Collective. */
static int name_ids(const dpm_kept *kept, dpm_heap *heap, dpm_id_list *named)
{
    size_t count = (size_t)kept->row_count;
    int problem = check_arguments(kept);
    int64_t *ids =
        problem == DPM_OK ? dpm_adopt(heap, dpm_allocate_large(count * sizeof *ids)) : NULL;
    for (size_t i = 0; ids && i < count; i++)
        ids[i] = number_at(kept->by_id.ids, kept->by_id.id_bytes, (int64_t)i);
    *named = (dpm_id_list){ids, count, (size_t)kept->by_id.owned};
    problem = problem == DPM_OK && !ids ? dpm_no_memory() : problem;
    DPM_TRY(dpm_agree(dpm_program.world, "dpm_keep_items()", 0, problem, 0));
    return problem;
}

static int add_part(const dpm_kept *kept, dpm_item_part part, const void *data, dpm_heap *heap,
                    dpm_kept *made)
{
    *made = *kept;
    made->data = (void *)data;
    made->row_count = kept->by_id.owned;
    if (part == DPM_ITEM_VALUES) {
        made->row_count = count_rows_before(kept, kept->by_id.owned);
    } else {
        made->type = integers;
        made->axes[0] = (dpm_kept_axis){.length = 1, .count = 1};
    }
    if (asprintf(&made->name, "%s%s", prefixes[part], kept->name) < 0)
        return dpm_no_memory();
    return dpm_adopt(heap, made->name) ? DPM_OK : dpm_no_memory();
}

int dpm_list_item_parts(dpm_kept *kept, dpm_heap *heap, dpm_kept parts[DPM_ITEM_PARTS], int *count)
{
    dpm_id_list named;
    *count = 0;
    DPM_TRY(name_ids(kept, heap, &named));
    DPM_TRY(dpm_check_ids(dpm_job_describe(dpm_program.job).inner, kept->name, named,
                          &kept->id_digest));
    DPM_TRY(add_part(kept, DPM_ITEM_IDS, named.ids, heap, &parts[(*count)++]));
    if (kept->by_id.offsets) {
        int64_t *lengths = dpm_adopt(heap, dpm_allocate_large(named.owned * sizeof *lengths));
        if (!lengths)
            return dpm_no_memory();
        for (int64_t i = 0; i < kept->by_id.owned; i++)
            lengths[i] = count_rows_before(kept, i + 1) - count_rows_before(kept, i);
        DPM_TRY(add_part(kept, DPM_ITEM_LENGTHS, lengths, heap, &parts[(*count)++]));
    }
    return add_part(kept, DPM_ITEM_VALUES, kept->data, heap, &parts[(*count)++]);
}

/* ---- Filling the program's memory ---- */

const dpm_datum *dpm_find_held_items(const dpm_kept *kept)
{
    const dpm_datum *ids = find_part(kept, DPM_ITEM_IDS),
                    *lengths = find_part(kept, DPM_ITEM_LENGTHS);
    bool fits = ids && ids->spec->unit_bytes == sizeof(int64_t) && !lengths == !kept->by_id.offsets;
    if (fits && lengths)
        fits = lengths->count == ids->count && lengths->spec->unit_bytes == sizeof(int64_t);
    return fits ? find_part(kept, DPM_ITEM_VALUES) : NULL;
}

typedef struct {
    const dpm_kept *kept;
    int64_t *offsets; /* of ragged items, as they were kept */
    int problem;
    char message[DPM_LONGEST_NAME + 256];
} filling;

static void *give_memory(void *context, size_t row_count)
{
    (void)row_count;
    filling *own = context;
    const dpm_kept *kept = own->kept;
    for (int64_t i = 0; own->offsets && i < kept->row_count; i++) {
        if (own->offsets[i + 1] == count_rows_before(kept, i + 1))
            continue;
        own->problem = DPM_ERR_USAGE;
        snprintf(own->message, sizeof own->message,
                 "the id %" PRId64 " of \"%s\" has %" PRId64
                 " rows, but its offsets say otherwise. "
                 "Keep the lengths as items of their own first, and make the offsets from those",
                 number_at(kept->by_id.ids, kept->by_id.id_bytes, i), kept->name,
                 own->offsets[i + 1] - own->offsets[i]);
        return NULL;
    }
    return kept->data;
}

static int fetch(dpm_kept *kept, const dpm_datum *values, dpm_id_list named, dpm_heap *heap)
{
    const dpm_datum *ids = find_part(kept, DPM_ITEM_IDS),
                    *lengths = find_part(kept, DPM_ITEM_LENGTHS);
    dpm_items held = {
        kept->name,   ids->data,     lengths ? lengths->data : NULL, ids->count, lengths != NULL,
        values->data, values->count, values->spec->unit_bytes};
    filling own = {.kept = kept};
    if (lengths)
        own.offsets = dpm_adopt(heap, dpm_allocate_large((named.count + 1) * sizeof *own.offsets));
    if (lengths && !own.offsets)
        return dpm_no_memory();
    dpm_fetched fetched = {0};
    int status = dpm_fetch_items(dpm_job_describe(dpm_program.job).inner, &held, named, own.offsets,
                                 give_memory, &own, &fetched);
    if (status != DPM_OK && status != DPM_ERR_MEMORY)
        return status;
    int problem = own.problem ? dpm_fail(own.problem, "%s", own.message) : DPM_OK;
    DPM_TRY(dpm_agree(dpm_program.world, "dpm_keep_items(filled)", 0, problem, 0));
    kept->id_digest = fetched.digest;
    dpm_program.run.pending.bytes_moved += fetched.bytes_moved;
    return status;
}

int dpm_fill_items(dpm_kept *kept)
{
    dpm_heap heap = {0};
    dpm_id_list named;
    const dpm_datum *values = dpm_find_held_items(kept);
    MPI_Comm comm = dpm_job_describe(dpm_program.job).inner;
    kept->id_digest = 0;
    int status = name_ids(kept, &heap, &named);
    if (status == DPM_OK)
        status = values ? fetch(kept, values, named, &heap)
                        : dpm_check_ids(comm, kept->name, named, &kept->id_digest);
    dpm_free_heap(&heap);
    return status;
}
