/* Letting the processes get ready for a change while the world still steps.
 *
 * A resize that nobody waits for can be held: it stays awaited, as it does during a spawn, until
 * the members release it. A forecast goes to the processes that a size would make members. */
#include "world/private.h"

#include <stdlib.h>
#include <string.h>

void dpm_hold_changes(dpm_world *world)
{
    world->holds_changes = true;
}

int dpm_held_size(const dpm_world *world)
{
    return world->is_held ? world->plan.growth.size : 0;
}

bool dpm_may_hold(const dpm_world *world, const dpm_growth *growth)
{
    return world->holds_changes && growth->size != world->size && !growth->is_confined &&
           growth->refit == DPM_KEEP_HOSTS && world->plan.leaver_count == 0;
}

/* The order lists a byte for each process, which says whether it is meant, and then the data. */
int dpm_forecast(dpm_world *world, int size, const void *data, size_t bytes)
{
    const dpm_table *table = world->table;
    size_t count = (size_t)table->process_count;
    dpm_placement placement = {0};
    char *list = malloc(count + bytes);
    int status = list ? dpm_place(table, &world->plan, &(dpm_growth){.size = size}, 0, &placement)
                      : dpm_no_memory();
    if (list && status == DPM_OK) {
        for (size_t i = 0; i < count; i++) {
            int rank = table->processes[i].rank;
            list[i] = (char)(rank >= 0 ? rank < size : placement.roles[i] == DPM_JOINING);
        }
        memcpy(list + count, data, bytes);
        status = dpm_ask_owner(world->pool, &(dpm_pool_message){.kind = DPM_REQUEST_FORECAST,
                                                                .asker = dpm_world_asker(table),
                                                                .size = (int)count,
                                                                .list = list,
                                                                .list_bytes = count + bytes});
    }
    free(placement.loads);
    free(list);
    return status;
}
