/* A queue of byte strings, as a linked list. */
#include "pool/queue.h"

#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

char *dpm_queue_add(dpm_queue *queue, const void *data, size_t size)
{
    dpm_item **end = &queue->first;
    while (*end)
        end = &(*end)->next;
    *end = calloc(1, sizeof **end + size);
    if (!*end)
        return NULL;
    (*end)->size = size;
    return data ? memcpy((*end)->data, data, size) : (*end)->data;
}

void dpm_warn(dpm_queue *warnings, const char *format, ...)
{
    char text[DPM_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    dpm_queue_add(warnings, text, strlen(text) + 1);
}

const dpm_item *dpm_queue_take(dpm_queue *queue)
{
    free(queue->taken);
    queue->taken = queue->first;
    if (queue->taken)
        queue->first = queue->taken->next;
    return queue->taken;
}

void dpm_queue_clear(dpm_queue *queue)
{
    while (dpm_queue_take(queue)) {
    }
}
