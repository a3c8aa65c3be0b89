/* Growing an arena. */
#include "base/arena.h"

#include <stdlib.h>

void *dpm_arena_add(dpm_arena *arena, size_t size)
{
    size_t needed = arena->size + dpm_arena_room(size);
    if (needed > arena->capacity || !arena->data) {
        char *data = realloc(arena->data, 2 * needed + 256);
        if (!data)
            return NULL;
        arena->data = data;
        arena->capacity = 2 * needed + 256;
    }
    char *room = arena->data + arena->size;
    arena->size = needed;
    return room;
}
