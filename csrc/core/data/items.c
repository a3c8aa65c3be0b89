/* Items by global id. Narrow rows travel through the directory. Of wide or ragged ones it holds
 * only the place, and the rows then come straight from their holders. */
#include "base/error.h"
#include "base/hash.h"
#include "data/lookup.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_NARROW_BYTES = 48 };

/* ---- What the ranks first tell each other ---- */

typedef struct {
    int64_t least, most;
    uint64_t count, digest;
} id_summary;

typedef struct {
    id_summary held, owned;
    int64_t row_count, used_rows; /* which it holds, and which its items have; or -1 */
} summary;

typedef struct {
    dpm_stages stages;
    summary total;
    int64_t *row_starts; /* by rank, and then the end */
    int64_t first_used;  /* of this rank's first item */
    uint64_t bytes_moved;
} fetching;

static const id_summary no_ids = {INT64_MAX, INT64_MIN, 0, 0};

static void merge(id_summary *total, id_summary part)
{
    total->least = part.least < total->least ? part.least : total->least;
    total->most = part.most > total->most ? part.most : total->most;
    total->count += part.count;
    total->digest += part.digest;
}

static id_summary summarize(const int64_t *ids, size_t count)
{
    id_summary total = no_ids;
    for (size_t i = 0; i < count; i++)
        merge(&total, (id_summary){ids[i], ids[i], 1, dpm_mix((uint64_t)ids[i]) + 1});
    return total;
}

static int64_t count_used_rows(const dpm_items *held)
{
    int64_t total = held->is_ragged ? 0 : (int64_t)held->count;
    for (size_t i = 0; held->is_ragged && i < held->count; i++)
        if (held->lengths[i] < 0 || __builtin_add_overflow(total, held->lengths[i], &total))
            return -1;
    return total;
}

static int survey(fetching *work, const dpm_items *held, dpm_id_list named)
{
    dpm_stages *stages = &work->stages;
    MPI_Comm comm = stages->state->private_comm->comm;
    size_t size = (size_t)stages->size;
    summary own = {summarize(held->ids, held->count), summarize(named.ids, named.owned),
                   (int64_t)held->row_count, count_used_rows(held)};
    summary *all = dpm_stage_memory(stages, size * sizeof *all), *total = &work->total;
    work->row_starts = dpm_stage_memory(stages, (size + 1) * sizeof *work->row_starts);
    DPM_TRY(dpm_share_error(comm, stages->problem));
    DPM_TRY(stages->problem);
    DPM_TRY(DPM_MPI(MPI_Allgather(&own, sizeof own, MPI_BYTE, all, sizeof own, MPI_BYTE, comm)));
    *total = (summary){no_ids, no_ids, 0, 0};
    bool is_sound = true;
    for (size_t rank = 0; rank < size; rank++) {
        work->row_starts[rank] = total->row_count;
        if (rank == (size_t)stages->rank)
            work->first_used = total->used_rows;
        merge(&total->held, all[rank].held);
        merge(&total->owned, all[rank].owned);
        total->row_count += all[rank].row_count;
        is_sound &=
            all[rank].used_rows >= 0 &&
            (held->is_ragged || all[rank].used_rows == all[rank].row_count) &&
            !__builtin_add_overflow(total->used_rows, all[rank].used_rows, &total->used_rows);
    }
    work->row_starts[size] = total->row_count;
    if (is_sound && total->used_rows == total->row_count)
        return DPM_OK;
    return dpm_fail(DPM_ERR_USAGE, "the items \"%s\" have other rows than their ids call for",
                    held->name);
}

/* Never 0, which callers have before their first check. */
static uint64_t digest_of(const fetching *work)
{
    return work->total.owned.digest | 1;
}

static dpm_entries entries_of(const char *name, id_summary all, const int64_t *ids, size_t count,
                              const char *missing)
{
    return (dpm_entries){name, all.least, all.most, all.count, ids, NULL, count, 0, missing};
}

/* Require that the named ids have one owner each, and that those have the `others` too. */
static int check_owners(fetching *work, const char *name, dpm_id_list named, const int64_t *others,
                        size_t count, const char *missing)
{
    dpm_entries owners = entries_of(name, work->total.owned, named.ids, named.owned, missing);
    return dpm_look_up(&work->stages, &owners, others, count, NULL, &work->bytes_moved);
}

int dpm_check_ids(MPI_Comm comm, const char *name, dpm_id_list named, uint64_t *digest)
{
    fetching work = {0};
    DPM_TRY(dpm_begin_stages(comm, &work.stages));
    int status = survey(&work, &(dpm_items){.name = name}, named);
    uint64_t found = digest_of(&work);
    size_t ghosts = named.count - named.owned;
    if (status == DPM_OK && found != *digest)
        status = check_owners(&work, name, named, ghosts ? named.ids + named.owned : NULL, ghosts,
                              "only as a ghost, and no member owns it");
    DPM_TRY(dpm_end_stages(&work.stages, status));
    *digest = found;
    return DPM_OK;
}

/* ---- Rows from their holders ---- */

/* It goes through the wanted ranges of rows as pieces, each as long as one rank can give. */
typedef struct {
    const fetching *work;
    const dpm_range *next, *end;
    dpm_range rest, piece;
    size_t holder;
} walk;

static bool find_piece(walk *own)
{
    while (own->rest.start == own->rest.stop) {
        if (own->next == own->end)
            return false;
        own->rest = *own->next++;
        while (own->next < own->end && own->next->start == own->rest.stop)
            own->rest.stop = own->next++->stop;
    }
    const int64_t *starts = own->work->row_starts;
    own->holder = 0;
    for (size_t left = (size_t)own->work->stages.size; left > 1; left -= left / 2)
        own->holder += starts[own->holder + left / 2] <= own->rest.start ? left / 2 : 0;
    int64_t limit = starts[own->holder + 1];
    own->piece = (dpm_range){own->rest.start, own->rest.stop < limit ? own->rest.stop : limit};
    own->rest.start = own->piece.stop;
    return true;
}

static size_t length_of(dpm_range range)
{
    return (size_t)(range.stop - range.start);
}

static const char *own_rows(const fetching *work, const dpm_items *held, dpm_range piece)
{
    size_t first = (size_t)(piece.start - work->row_starts[work->stages.rank]);
    return (const char *)held->rows + first * held->row_bytes;
}

static void list_pieces(dpm_stages *stages, walk start, dpm_records *pieces)
{
    size_t rank = (size_t)stages->rank, *cursors = stages->cursors;
    memset(cursors, 0, (size_t)stages->size * sizeof *cursors);
    for (walk each = start; find_piece(&each);)
        cursors[each.holder] += each.holder != rank;
    if (dpm_lay_out_records(stages, sizeof(dpm_range), pieces))
        for (walk each = start; find_piece(&each);)
            if (each.holder != rank)
                ((dpm_range *)pieces->data)[cursors[each.holder]++] = each.piece;
}

static void pack_pieces(fetching *work, const dpm_items *held, const dpm_records *asked,
                        dpm_records *packed)
{
    dpm_stages *stages = &work->stages;
    const dpm_range *pieces = (const dpm_range *)asked->data;
    for (int rank = 0; rank < stages->size; rank++) {
        stages->cursors[rank] = 0;
        for (size_t i = asked->starts[rank]; i < asked->starts[rank + 1]; i++)
            stages->cursors[rank] += length_of(pieces[i]);
    }
    if (!dpm_lay_out_records(stages, held->row_bytes, packed))
        return;
    char *next = packed->data;
    for (size_t i = 0; i < asked->starts[stages->size]; i++)
        next =
            mempcpy(next, own_rows(work, held, pieces[i]), length_of(pieces[i]) * held->row_bytes);
    work->bytes_moved += (uint64_t)(next - packed->data);
}

static int fetch_ranges(fetching *work, const dpm_items *held, const dpm_range *ranges,
                        size_t count, char *rows)
{
    dpm_stages *stages = &work->stages;
    dpm_records pieces = {0}, asked = {0}, packed = {0}, arrived = {0};
    walk start = {.work = work, .next = ranges, .end = ranges ? ranges + count : NULL};
    if (stages->problem == DPM_OK)
        list_pieces(stages, start, &pieces);
    DPM_TRY(dpm_swap_records(stages, sizeof(dpm_range), &pieces, &asked));
    if (stages->problem == DPM_OK)
        pack_pieces(work, held, &asked, &packed);
    DPM_TRY(dpm_swap_records(stages, held->row_bytes, &packed, &arrived));
    for (walk each = start; stages->problem == DPM_OK && rows && find_piece(&each);) {
        size_t length = length_of(each.piece), *cursor = &arrived.starts[each.holder];
        bool is_own = each.holder == (size_t)stages->rank;
        const char *from =
            is_own ? own_rows(work, held, each.piece) : arrived.data + *cursor * held->row_bytes;
        *cursor += is_own ? 0 : length;
        rows = mempcpy(rows, from, length * held->row_bytes);
    }
    return DPM_OK;
}

/* ---- The call ---- */

typedef struct {
    dpm_id_list named;
    int64_t *offsets;
    dpm_allocator allocate;
    void *context;
} request;

static char *make_room(dpm_stages *stages, const dpm_items *held, const request *wanted,
                       size_t count)
{
    if (stages->problem != DPM_OK)
        return NULL;
    char *rows = wanted->allocate(wanted->context, count);
    if (!rows && count && held->row_bytes)
        stages->problem = dpm_fail(DPM_ERR_MEMORY, "rank %d has no room for %zu rows of \"%s\"",
                                   stages->rank, count, held->name);
    return rows;
}

static int fetch_by_place(fetching *work, const dpm_items *held, dpm_entries entries,
                          const request *wanted)
{
    dpm_stages *stages = &work->stages;
    size_t count = wanted->named.count;
    dpm_range *places = dpm_stage_memory(stages, held->count * sizeof *places);
    dpm_range *ranges = dpm_stage_memory(stages, count * sizeof *ranges);
    int64_t next = work->first_used;
    for (size_t i = 0; places && i < held->count; next = places[i++].stop)
        places[i] = (dpm_range){next, next + (held->is_ragged ? held->lengths[i] : 1)};
    entries.values = places;
    entries.value_bytes = sizeof *places;
    DPM_TRY(dpm_look_up(stages, &entries, wanted->named.ids, count, ranges, &(uint64_t){0}));
    size_t row_count = count;
    if (held->is_ragged && stages->problem == DPM_OK) {
        wanted->offsets[0] = 0;
        for (size_t i = 0; i < count; i++)
            wanted->offsets[i + 1] = wanted->offsets[i] + (int64_t)length_of(ranges[i]);
        row_count = (size_t)wanted->offsets[count];
    }
    char *rows = make_room(stages, held, wanted, row_count);
    return held->row_bytes ? fetch_ranges(work, held, ranges, count, rows) : DPM_OK;
}

static int fetch(fetching *work, const dpm_items *held, const request *wanted)
{
    dpm_id_list named = wanted->named;
    DPM_TRY(survey(work, held, named));
    dpm_entries entries = entries_of(held->name, work->total.held, held->ids, held->count,
                                     "no member had it before the change. Every entry must name "
                                     "the ids that the last one ended with, whatever the size");
    if (work->total.owned.digest != work->total.held.digest) { /* one of these finds why */
        DPM_TRY(check_owners(work, held->name, named, NULL, 0, ""));
        DPM_TRY(dpm_look_up(&work->stages, &entries, named.ids, named.count, NULL, &(uint64_t){0}));
        return check_owners(work, held->name, named, held->ids, held->count,
                            "only from before the change: no member owns it now, so it would be "
                            "lost. Every entry must name the ids that the last one ended with");
    }
    if (held->is_ragged || held->row_bytes > MOST_NARROW_BYTES)
        return fetch_by_place(work, held, entries, wanted);
    entries.values = held->rows;
    entries.value_bytes = held->row_bytes;
    char *rows = make_room(&work->stages, held, wanted, named.count);
    return dpm_look_up(&work->stages, &entries, named.ids, named.count, rows, &work->bytes_moved);
}

int dpm_fetch_items(MPI_Comm comm, const dpm_items *held, dpm_id_list named, int64_t *offsets,
                    dpm_allocator allocate, void *context, dpm_fetched *fetched)
{
    fetching work = {0};
    DPM_TRY(dpm_begin_stages(comm, &work.stages));
    int status = fetch(&work, held, &(request){named, offsets, allocate, context});
    DPM_TRY(dpm_end_stages(&work.stages, status));
    fetched->digest = digest_of(&work);
    return DPM_MPI(MPI_Allreduce(&work.bytes_moved, &fetched->bytes_moved, 1, MPI_UINT64_T, MPI_SUM,
                                 work.stages.state->private_comm->comm));
}
