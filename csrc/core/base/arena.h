/* A block of memory that grows at its end, and is reused by setting its size to 0. */
#ifndef DPM_ARENA_H
#define DPM_ARENA_H

#include <stddef.h>

typedef struct {
    char *data;
    size_t size, capacity;
} dpm_arena;

/* The room that `size` bytes take in an arena. */
static inline size_t dpm_arena_room(size_t size)
{
    return (size + 7) & ~(size_t)7;
}

/* Append room for `size` bytes, aligned to 8, and return it, or NULL. */
void *dpm_arena_add(dpm_arena *arena, size_t size);

#endif
