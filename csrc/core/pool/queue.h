/* A queue of byte strings: warnings, notes and messages. Start it as {0}. */
#ifndef DPM_QUEUE_H
#define DPM_QUEUE_H

#include <stddef.h>

typedef struct dpm_item {
    struct dpm_item *next;
    size_t size;
    char data[];
} dpm_item;

typedef struct {
    dpm_item *first, *taken;
} dpm_queue;

/* Append a copy of `data`, or room alone if that is NULL. Returns it, or NULL without memory. */
char *dpm_queue_add(dpm_queue *queue, const void *data, size_t size);
void dpm_warn(dpm_queue *warnings, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Remove the oldest item, or return NULL. The queue frees it at the next take. */
const dpm_item *dpm_queue_take(dpm_queue *queue);
void dpm_queue_clear(dpm_queue *queue);

#endif
