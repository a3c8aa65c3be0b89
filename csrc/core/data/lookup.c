#include "data/lookup.h"

#include "base/error.h"
#include "base/hash.h"
#include "platform/memory.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* ---- Stages ---- */

/* Large blocks are cut from larger ones, which get huge pages. What is never touched costs nothing.
 */
enum { LARGE_BYTES = 1 << 19, LEAST_SPARE_BYTES = 1 << 24 };

void *dpm_stage_memory(dpm_stages *stages, size_t bytes)
{
    if (stages->problem != DPM_OK)
        return NULL;
    size_t room = dpm_arena_room(bytes);
    if (bytes && room <= stages->spare.size) {
        char *start = stages->spare.data;
        stages->spare = (dpm_bytes){start + room, stages->spare.size - room};
        return start;
    }
    size_t size = bytes < LARGE_BYTES ? room : room + LEAST_SPARE_BYTES;
    char *block = dpm_adopt(&stages->heap, dpm_allocate_large(size));
    if (block)
        dpm_drop_stage_memory(stages, block + room, size - room);
    if (!block)
        stages->problem =
            dpm_fail(DPM_ERR_MEMORY, "rank %d has no room for %zu bytes", stages->rank, bytes);
    return block;
}

void dpm_drop_stage_memory(dpm_stages *stages, void *block, size_t bytes)
{
    if (block && bytes > stages->spare.size)
        stages->spare = (dpm_bytes){block, bytes};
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
    for (int rank = 0; problem == DPM_OK && out->data && rank < stages->size; rank++) {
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
    if (out->data)
        dpm_drop_stage_memory(stages, out->data, out->starts[stages->size] * record_bytes);
    return DPM_OK;
}

/* ---- Homes. Ids with few gaps are cut into ranges, and others are hashed. ---- */

enum { MOST_SLOTS_PER_ID = 4, ID_BYTES = sizeof(int64_t) };

/* The loops below are compiled apart for each constant that their callers give. */
#define SPECIALISED static inline __attribute__((always_inline))

typedef struct {
    uint64_t least, span; /* of dense ids */
    uint64_t stretch;     /* spreads their keys over all 64 bits */
    uint64_t size;
    bool is_dense;
    size_t value_bytes;
} scheme;

static scheme choose_scheme(const dpm_entries *entries, int size)
{
    uint64_t least = (uint64_t)entries->least, span = (uint64_t)entries->most - least + 1;
    bool is_dense = span && span / MOST_SLOTS_PER_ID < entries->total;
    return (scheme){least,          span,     is_dense ? UINT64_MAX / span : 1,
                    (uint64_t)size, is_dense, entries->value_bytes};
}

SPECIALISED uint64_t key_of(scheme rule, int64_t id)
{
    return rule.is_dense ? (uint64_t)id - rule.least : dpm_mix((uint64_t)id);
}

SPECIALISED size_t home_of(scheme rule, int64_t id)
{
    uint64_t key = key_of(rule, id);
    return (size_t)(((rule.is_dense ? key * rule.stretch : key) >> 32) * rule.size >> 32);
}

static inline int64_t id_at(const char *record)
{
    int64_t id;
    memcpy(&id, record, sizeof id);
    return id;
}

/* A record is an id and its value. */
SPECIALISED int send_home(dpm_stages *stages, scheme rule, const int64_t *restrict ids,
                          const char *restrict values, size_t count, dpm_records *out,
                          dpm_records *in)
{
    size_t bytes = rule.value_bytes, *cursors = stages->cursors;
    if (stages->problem == DPM_OK) {
        memset(cursors, 0, rule.size * sizeof *cursors);
        for (size_t i = 0; i < count; i++)
            cursors[home_of(rule, ids[i])]++;
    }
    char *data = dpm_lay_out_records(stages, ID_BYTES + bytes, out) ? out->data : NULL;
    for (size_t i = 0; data && i < count; i++) {
        char *record = data + cursors[home_of(rule, ids[i])]++ * (ID_BYTES + bytes);
        memcpy(record, &ids[i], ID_BYTES);
        if (bytes)
            memcpy(record + ID_BYTES, values + i * bytes, bytes);
    }
    return dpm_swap_records(stages, ID_BYTES + bytes, out, in);
}

/* ---- At home: a table with open addressing, whose slots hold a record's number plus 1 ---- */

enum { LOOK_AHEAD = 64 }; /* ids, whose slots are on their way into the cache */

typedef struct {
    const char *records;
    size_t mask;
    uint32_t *slots;
} table;

SPECIALISED const char *record_at(scheme rule, table own, size_t number)
{
    return own.records + number * (ID_BYTES + rule.value_bytes);
}

SPECIALISED uint32_t *first_slot(scheme rule, table own, int64_t id)
{
    return &own.slots[key_of(rule, id) & own.mask];
}

/* The dense ids of one home never collide. */
SPECIALISED uint32_t *find_slot(scheme rule, table own, int64_t id)
{
    uint32_t *slot = first_slot(rule, own, id);
    while (!rule.is_dense && *slot && id_at(record_at(rule, own, *slot - 1)) != id)
        slot = &own.slots[(size_t)(slot - own.slots + 1) & own.mask];
    return slot;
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

static table make_table(dpm_stages *stages, scheme rule, const dpm_entries *entries,
                        const dpm_records *held)
{
    size_t count = held->starts[stages->size], size = 1;
    if (count >= UINT32_MAX)
        stages->problem =
            dpm_fail(DPM_ERR_ARGUMENT, "the items \"%s\" have more than 2^32 ids for each member",
                     entries->name);
    size_t longest_range = rule.span / rule.size + (rule.span >> 30) + 2;
    while (size < (rule.is_dense ? longest_range : 3 * count + 1))
        size *= 2;
    uint32_t *slots = dpm_stage_memory(stages, size * sizeof *slots);
    if (slots)
        memset(slots, 0, size * sizeof *slots);
    return (table){held->data, size - 1, slots};
}

SPECIALISED int fill_table(scheme rule, table own, const dpm_entries *entries,
                           const dpm_records *held)
{
    for (size_t i = 0, count = held->starts[rule.size]; i < count; i++) {
        if (i + LOOK_AHEAD < count)
            __builtin_prefetch(first_slot(rule, own, id_at(record_at(rule, own, i + LOOK_AHEAD))));
        int64_t id = id_at(record_at(rule, own, i));
        uint32_t *slot = find_slot(rule, own, id);
        if (*slot)
            return refuse_twins(entries, id, sender_of(held, *slot - 1), sender_of(held, i));
        *slot = (uint32_t)i + 1;
    }
    return DPM_OK;
}

SPECIALISED int answer(scheme rule, table own, const dpm_entries *entries, const dpm_records *asked,
                       char *restrict values)
{
    const int64_t *ids = (const int64_t *)asked->data;
    for (size_t i = 0, count = asked->starts[rule.size]; i < count; i++) {
        if (i + LOOK_AHEAD < count) {
            __builtin_prefetch(first_slot(rule, own, ids[i + LOOK_AHEAD]));
            size_t soon = *first_slot(rule, own, ids[i + LOOK_AHEAD / 2]);
            __builtin_prefetch(record_at(rule, own, soon - (soon > 0)));
        }
        size_t number = *find_slot(rule, own, ids[i]);
        if (!number || id_at(record_at(rule, own, number - 1)) != ids[i])
            return dpm_fail(DPM_ERR_USAGE,
                            "rank %d has the id %" PRId64 " of the items \"%s\", but %s",
                            sender_of(asked, i), ids[i], entries->name, entries->missing);
        if (rule.value_bytes)
            memcpy(values + i * rule.value_bytes, record_at(rule, own, number - 1) + ID_BYTES,
                   rule.value_bytes);
    }
    return DPM_OK;
}

static size_t count_for_others(const dpm_stages *stages, const dpm_records *records)
{
    const size_t *starts = records->starts;
    return starts[stages->size] - (starts[stages->rank + 1] - starts[stages->rank]);
}

typedef struct {
    dpm_stages *stages;
    const dpm_entries *entries;
    const int64_t *wanted;
    size_t count;
    char *values;
    uint64_t *bytes_moved;
} query;

SPECIALISED int look_up(query call, scheme rule, bool is_dense, size_t bytes)
{
    dpm_stages *stages = call.stages;
    const dpm_entries *entries = call.entries;
    dpm_records sent = {0}, held = {0}, questions = {0}, asked = {0}, answered = {0};
    rule.is_dense = is_dense;
    rule.value_bytes = 0;
    scheme ids_alone = rule;
    rule.value_bytes = bytes;
    DPM_TRY(send_home(stages, rule, entries->ids, entries->values, entries->count, &sent, &held));
    DPM_TRY(send_home(stages, ids_alone, call.wanted, NULL, call.count, &questions, &asked));
    dpm_records answers = {NULL, asked.starts};
    if (held.data && asked.data) {
        table own = make_table(stages, rule, entries, &held);
        answers.data = dpm_stage_memory(stages, asked.starts[rule.size] * bytes);
        if (own.slots && answers.data)
            stages->problem = fill_table(rule, own, entries, &held);
        if (own.slots && answers.data && stages->problem == DPM_OK)
            stages->problem = answer(rule, own, entries, &asked, answers.data);
        dpm_drop_stage_memory(stages, held.data, held.starts[rule.size] * (ID_BYTES + bytes));
    }
    if (!bytes)
        return DPM_OK;
    DPM_TRY(dpm_swap_records(stages, bytes, &answers, &answered));
    if (!answered.data)
        return DPM_OK;
    *call.bytes_moved +=
        (count_for_others(stages, &sent) + count_for_others(stages, &answers)) * bytes;
    /* Each home has answered in the order in which it was asked. */
    size_t *restrict cursors = answered.starts;
    for (size_t i = 0; i < call.count; i++)
        memcpy(call.values + i * bytes,
               answered.data + cursors[home_of(rule, call.wanted[i])]++ * bytes, bytes);
    return DPM_OK;
}

int dpm_look_up(dpm_stages *stages, const dpm_entries *entries, const int64_t *wanted, size_t count,
                void *values, uint64_t *bytes_moved)
{
    query call = {stages, entries, wanted, count, values, bytes_moved};
    scheme rule = choose_scheme(entries, stages->size);
    size_t bytes = rule.value_bytes;
    if (bytes == 8)
        return rule.is_dense ? look_up(call, rule, true, 8) : look_up(call, rule, false, 8);
    return rule.is_dense ? look_up(call, rule, true, bytes) : look_up(call, rule, false, bytes);
}
