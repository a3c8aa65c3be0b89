#include "farm/index.h"

#include "base/error.h"

#include <stdlib.h>

enum { LEAST_BUCKETS = 16 };

static size_t bucket_of(const dpm_index *index, uint64_t number)
{
    return number & (index->bucket_count - 1);
}

static void insert(dpm_index *index, dpm_indexed *entry)
{
    dpm_indexed **bucket = &index->buckets[bucket_of(index, entry->number)];
    entry->chain = *bucket;
    *bucket = entry;
}

static int widen(dpm_index *index)
{
    dpm_index wider = *index;
    wider.bucket_count = index->bucket_count ? 2 * index->bucket_count : LEAST_BUCKETS;
    wider.buckets = (dpm_indexed **)calloc(wider.bucket_count, sizeof(dpm_indexed *));
    if (!wider.buckets)
        return dpm_no_memory();
    for (dpm_indexed *entry = dpm_index_next(index, NULL), *next; entry; entry = next) {
        next = dpm_index_next(index, entry);
        insert(&wider, entry);
    }
    free((void *)index->buckets);
    *index = wider;
    return DPM_OK;
}

int dpm_index_add(dpm_index *index, dpm_indexed *entry)
{
    if (index->count == index->bucket_count)
        DPM_TRY(widen(index));
    insert(index, entry);
    index->count++;
    return DPM_OK;
}

static dpm_indexed **locate(const dpm_index *index, uint64_t number)
{
    dpm_indexed **place = &index->buckets[bucket_of(index, number)];
    while (*place && (*place)->number != number)
        place = &(*place)->chain;
    return place;
}

void *dpm_index_find(const dpm_index *index, uint64_t number)
{
    return index->count ? *locate(index, number) : NULL;
}

void *dpm_index_take(dpm_index *index, uint64_t number)
{
    if (!index->count)
        return NULL;
    dpm_indexed **place = locate(index, number), *entry = *place;
    if (entry) {
        *place = entry->chain;
        index->count--;
    }
    return entry;
}

void *dpm_index_next(const dpm_index *index, const void *record)
{
    const dpm_indexed *entry = record;
    if (entry && entry->chain)
        return entry->chain;
    for (size_t i = entry ? bucket_of(index, entry->number) + 1 : 0; i < index->bucket_count; i++)
        if (index->buckets[i])
            return index->buckets[i];
    return NULL;
}

void dpm_index_clear(dpm_index *index, void (*release)(void *record))
{
    for (void *record = dpm_index_next(index, NULL), *next; record; record = next) {
        next = dpm_index_next(index, record);
        release(record);
    }
    free((void *)index->buckets);
    *index = (dpm_index){0};
}
