#include "data/directory.h"

#include "base/error.h"
#include "base/hash.h"
#include "platform/memory.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* ---- Stages ---- */

void *dpm_stage_memory(dpm_stages *stages, size_t bytes)
{
    if (stages->problem != DPM_OK)
        return NULL;
    void *block = dpm_adopt(&stages->heap, dpm_allocate_large(bytes));
    if (!block)
        stages->problem =
            dpm_fail(DPM_ERR_MEMORY, "rank %d has no room for %zu bytes", stages->rank, bytes);
    return block;
}

void dpm_drop_stage_memory(dpm_stages *stages, void *block)
{
    for (size_t i = 0; i < stages->heap.count; i++) {
        if (stages->heap.blocks[i] == block) {
            free(block);
            stages->heap.blocks[i] = NULL;
            return;
        }
    }
}

int dpm_begin_stages(MPI_Comm comm, dpm_stages *stages)
{
    *stages = (dpm_stages){0};
    DPM_TRY(dpm_exchange_state_of(comm, &stages->state));
    stages->rank = stages->state->private_comm->rank;
    stages->size = stages->state->private_comm->size;
    stages->parcels = dpm_stage_memory(stages, (size_t)stages->size * sizeof *stages->parcels);
    stages->cursors = dpm_stage_memory(stages, (size_t)stages->size * sizeof *stages->cursors);
    return DPM_OK;
}

int dpm_end_stages(dpm_stages *stages, int status)
{
    if (status == DPM_OK)
        status = dpm_share_error(stages->state->private_comm->comm, stages->problem);
    if (status != DPM_ERR_LOST && status != DPM_ERR_MPI) /* or MPI may yet write there */
        dpm_free_heap(&stages->heap);
    return status;
}

bool dpm_lay_out_records(dpm_stages *stages, size_t record_bytes, dpm_records *records)
{
    size_t size = (size_t)stages->size;
    size_t *starts = records->starts = dpm_stage_memory(stages, (size + 1) * sizeof *starts);
    if (!starts)
        return false;
    starts[0] = 0;
    for (size_t rank = 0; rank < size; rank++) {
        starts[rank + 1] = starts[rank] + stages->cursors[rank];
        stages->cursors[rank] = starts[rank];
    }
    records->data = dpm_stage_memory(stages, starts[size] * record_bytes);
    return records->data != NULL;
}

int dpm_swap_records(dpm_stages *stages, size_t record_bytes, dpm_records *out, dpm_records *in)
{
    int count = 0, arrival_count = 0, problem = stages->problem;
    for (int rank = 0; problem == DPM_OK && rank < stages->size; rank++) {
        size_t first = out->starts[rank], bytes = (out->starts[rank + 1] - first) * record_bytes;
        if (bytes)
            stages->parcels[count++] =
                (dpm_parcel){.rank = rank, .data = out->data + first * record_bytes, .size = bytes};
    }
    dpm_parcel *arrivals = NULL;
    DPM_TRY(dpm_announce(stages->state, DPM_METHOD_AUTO, stages->parcels, count, problem, &arrivals,
                         &arrival_count));
    DPM_TRY(problem);
    memset(stages->cursors, 0, (size_t)stages->size * sizeof *stages->cursors);
    for (int i = 0; i < arrival_count; i++)
        stages->cursors[arrivals[i].rank] = arrivals[i].size / record_bytes;
    bool has_room = dpm_lay_out_records(stages, record_bytes, in);
    for (int i = 0; has_room && i < arrival_count; i++)
        arrivals[i].data = in->data + in->starts[arrivals[i].rank] * record_bytes;
    DPM_TRY(dpm_deliver(stages->state));
    dpm_drop_stage_memory(stages, out->data);
    return DPM_OK;
}

/* ---- Homes. Ids with few gaps are cut into ranges, where they never collide. Others are hashed.
 */

enum { MOST_SLOTS_PER_ID = 4, ID_BYTES = sizeof(int64_t) };

typedef struct {
    bool is_dense;
    uint64_t least, span;
    uint64_t stretch; /* spreads the keys over all 64 bits */
    uint64_t size;
} homes;

static homes find_homes(const dpm_entries *entries, int size)
{
    uint64_t width = (uint64_t)entries->most - (uint64_t)entries->least;
    if (width / MOST_SLOTS_PER_ID >= entries->total)
        return (homes){.stretch = 1, .size = (uint64_t)size};
    return (homes){true, (uint64_t)entries->least, width + 1, UINT64_MAX / (width + 1),
                   (uint64_t)size};
}

static inline uint64_t key_of(homes rule, int64_t id)
{
    return rule.is_dense ? (uint64_t)id - rule.least : dpm_mix((uint64_t)id);
}

static inline size_t home_of(homes rule, int64_t id)
{
    return (size_t)((key_of(rule, id) * rule.stretch >> 32) * rule.size >> 32);
}

static inline void copy_value(char *to, const char *from, size_t bytes)
{
    if (bytes == 8) /* the common sizes take no call */
        memcpy(to, from, 8);
    else if (bytes == 16)
        memcpy(to, from, 16);
    else if (bytes)
        memcpy(to, from, bytes);
}

/* A record is an id and its value. */
static int send_home(dpm_stages *stages, homes rule, const int64_t *ids, const char *values,
                     size_t count, size_t value_bytes, dpm_records *out, dpm_records *in)
{
    size_t record_bytes = ID_BYTES + value_bytes, *cursors = stages->cursors;
    if (stages->problem == DPM_OK) {
        memset(cursors, 0, rule.size * sizeof *cursors);
        for (size_t i = 0; i < count; i++)
            cursors[home_of(rule, ids[i])]++;
    }
    char *data = dpm_lay_out_records(stages, record_bytes, out) ? out->data : NULL;
    for (size_t i = 0; data && i < count; i++) {
        char *record = data + cursors[home_of(rule, ids[i])]++ * record_bytes;
        memcpy(record, &ids[i], ID_BYTES);
        if (value_bytes)
            copy_value(record + ID_BYTES, values + i * value_bytes, value_bytes);
    }
    return dpm_swap_records(stages, record_bytes, out, in);
}

/* ---- At home: a table with open addressing, whose slots hold a record's number plus 1 ---- */

typedef struct {
    homes rule;
    const char *records;
    size_t record_bytes, mask;
    uint32_t *slots;
} table;

static inline int64_t id_at(const char *record)
{
    int64_t id;
    memcpy(&id, record, sizeof id);
    return id;
}

static inline uint32_t *find_slot(const table *own, int64_t id)
{
    size_t at = key_of(own->rule, id) & own->mask;
    while (own->slots[at] && id_at(own->records + (own->slots[at] - 1) * own->record_bytes) != id)
        at = (at + 1) & own->mask;
    return &own->slots[at];
}

static int sender_of(const dpm_records *records, size_t number)
{
    int rank = 0;
    while (records->starts[rank + 1] <= number)
        rank++;
    return rank;
}

static int refuse_twins(const dpm_entries *entries, int64_t id, int first, int second)
{
    char who[64];
    if (first == second)
        snprintf(who, sizeof who, "twice by rank %d", first);
    else
        snprintf(who, sizeof who, "by both rank %d and rank %d", first, second);
    return dpm_fail(DPM_ERR_USAGE,
                    "the id %" PRId64 " of the items \"%s\" is owned %s. Ids must be global. List "
                    "any ghosts last, and say with `owned` how many ids come before them",
                    id, entries->name, who);
}

static void fill_table(dpm_stages *stages, const dpm_entries *entries, const dpm_records *held,
                       table *own)
{
    size_t count = held->starts[stages->size], size = 1;
    if (count >= UINT32_MAX)
        stages->problem =
            dpm_fail(DPM_ERR_ARGUMENT, "the items \"%s\" have more than 2^32 ids for each member",
                     entries->name);
    while (size <=
           (own->rule.is_dense ? own->rule.span / own->rule.size + count / 64 + 2 : 2 * count))
        size *= 2;
    own->records = held->data;
    own->mask = size - 1;
    own->slots = dpm_stage_memory(stages, size * sizeof *own->slots);
    if (!own->slots)
        return;
    memset(own->slots, 0, size * sizeof *own->slots);
    const table fixed = *own;
    for (size_t i = 0; i < count; i++) {
        int64_t id = id_at(fixed.records + i * fixed.record_bytes);
        uint32_t *slot = find_slot(&fixed, id);
        if (*slot) {
            stages->problem =
                refuse_twins(entries, id, sender_of(held, *slot - 1), sender_of(held, i));
            return;
        }
        *slot = (uint32_t)i + 1;
    }
}

static void answer(dpm_stages *stages, const dpm_entries *entries, const table own,
                   const dpm_records *asked, dpm_records *answers)
{
    size_t count = asked->starts[stages->size], bytes = entries->value_bytes;
    char *data = dpm_stage_memory(stages, count * bytes);
    const char *ids = asked->data;
    *answers = (dpm_records){data, asked->starts};
    for (size_t i = 0; data && i < count; i++) {
        int64_t id = id_at(ids + i * ID_BYTES);
        size_t number = *find_slot(&own, id);
        if (!number) {
            stages->problem = dpm_fail(DPM_ERR_USAGE,
                                       "rank %d has the id %" PRId64 " of the items \"%s\", but %s",
                                       sender_of(asked, i), id, entries->name, entries->missing);
            return;
        }
        copy_value(data + i * bytes, own.records + (number - 1) * own.record_bytes + ID_BYTES,
                   bytes);
    }
}

static size_t count_for_others(const dpm_stages *stages, const dpm_records *records)
{
    const size_t *starts = records->starts;
    return starts[stages->size] - (starts[stages->rank + 1] - starts[stages->rank]);
}

int dpm_look_up(dpm_stages *stages, const dpm_entries *entries, const int64_t *wanted, size_t count,
                void *values, uint64_t *bytes_moved)
{
    homes rule = find_homes(entries, stages->size);
    size_t bytes = entries->value_bytes;
    dpm_records sent = {0}, held = {0}, questions = {0}, asked = {0}, answers = {0}, answered = {0};
    table own = {.rule = rule, .record_bytes = ID_BYTES + bytes};
    DPM_TRY(send_home(stages, rule, entries->ids, entries->values, entries->count, bytes, &sent,
                      &held));
    DPM_TRY(send_home(stages, rule, wanted, NULL, count, 0, &questions, &asked));
    if (stages->problem == DPM_OK)
        fill_table(stages, entries, &held, &own);
    if (stages->problem == DPM_OK)
        answer(stages, entries, own, &asked, &answers);
    dpm_drop_stage_memory(stages, own.slots);
    dpm_drop_stage_memory(stages, held.data);
    dpm_drop_stage_memory(stages, asked.data);
    if (!bytes)
        return DPM_OK;
    DPM_TRY(dpm_swap_records(stages, bytes, &answers, &answered));
    if (stages->problem != DPM_OK)
        return DPM_OK;
    *bytes_moved += (count_for_others(stages, &sent) + count_for_others(stages, &answers)) * bytes;
    /* Each home has answered in the order in which it was asked. */
    size_t *cursors = answered.starts;
    const char *data = answered.data;
    for (size_t i = 0; i < count; i++)
        copy_value((char *)values + i * bytes, data + cursors[home_of(rule, wanted[i])]++ * bytes,
                   bytes);
    dpm_drop_stage_memory(stages, answered.data);
    return DPM_OK;
}
