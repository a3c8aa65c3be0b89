/* Finds records by their numbers, which are mostly consecutive. A record starts with its entry. */
#ifndef DPM_INDEX_H
#define DPM_INDEX_H

#include <stddef.h>
#include <stdint.h>

typedef struct dpm_indexed {
    uint64_t number;
    struct dpm_indexed *chain;
} dpm_indexed;

typedef struct {
    dpm_indexed **buckets;
    size_t bucket_count, count;
} dpm_index; /* all zero is an empty one */

int dpm_index_add(dpm_index *index, dpm_indexed *entry);

/* Each returns the record, or NULL. */
void *dpm_index_find(const dpm_index *index, uint64_t number);
void *dpm_index_take(dpm_index *index, uint64_t number);
void *dpm_index_next(const dpm_index *index, const void *record); /* NULL gives the first */

/* Call `release` on each record, and leave the index empty. */
void dpm_index_clear(dpm_index *index, void (*release)(void *record));

#endif
