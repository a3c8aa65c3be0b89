/* Every request that is not applied gets an answer: a warning for a member's own, and a reply for
 * one from outside the job. */
#include "world/private.h"

#include <stdio.h>

static void answer(dpm_world *world, dpm_request request, int status, const char *outcome,
                   const char *reason)
{
    if (request.is_outside) {
        char size[16] = "";
        if (request.value)
            snprintf(size, sizeof size, " to %d", request.value);
        world->reply.status = status;
        snprintf(world->reply.text, sizeof world->reply.text, "the resize%s %s%.8000s", size,
                 outcome, reason);
    } else if (request.is_removal) {
        dpm_warn(&world->pool->warnings, "the request to remove the member with id %d %s%s",
                 request.value, outcome, reason);
    } else {
        dpm_warn(&world->pool->warnings, "request_resize(%d) %s%s", request.value, outcome, reason);
    }
}

void dpm_refuse_request(dpm_world *world, dpm_request request, int status)
{
    answer(world, request, status, "was refused: ", dpm_error_message());
}

void dpm_supersede_request(dpm_world *world, dpm_request request, int size)
{
    char number[16];
    snprintf(number, sizeof number, "%d", size);
    answer(world, request, DPM_OK, "was superseded by a resize to ", number);
}

void dpm_review_awaited_request(dpm_world *world, const dpm_growth *growth, bool ready)
{
    dpm_request *own = &world->awaited_request;
    bool stands = own->value == growth->size &&
                  (own->refit == DPM_KEEP_HOSTS || own->ticket == growth->ticket);
    if (own->value && !stands)
        dpm_supersede_request(world, *own, growth->size);
    if (ready || !stands)
        own->value = 0;
}

void dpm_drop_outside_requests(dpm_world *world)
{
    int kept = 0;
    for (int i = 0; i < world->request_count; i++)
        if (!world->requests[i].is_outside)
            world->requests[kept++] = world->requests[i];
    world->request_count = kept;
}

void dpm_give_up_requests(dpm_world *world, bool ending)
{
    const char *reason = ending ? "the job had no more steps" : "its member left the world";
    bool quiet = world->watch.broken != DPM_OK;
    dpm_drop_outside_requests(world);
    if (world->awaited_request.is_outside)
        world->awaited_request.value = 0;
    for (int i = 0; i < world->request_count && !quiet; i++) {
        dpm_request request = world->requests[i];
        if (request.is_removal ? world->pool->comm != MPI_COMM_NULL &&
                                     dpm_rank_of(world->table, request.value) >= 0
                               : request.value != world->size)
            answer(world, request, DPM_OK, "came too late: ", reason);
    }
    if (ending && !quiet && world->awaited_request.value)
        answer(world, world->awaited_request, DPM_OK, "came too late: ", reason);
    bool planned = dpm_change_is_due(world->table, &world->plan) ||
                   (world->plan.growth.size && !world->plan.growth.requested);
    if (ending && !quiet && planned && world->rank == 0)
        dpm_warn(&world->pool->warnings, "the resize to %d came too late: %s",
                 dpm_planned_size(world->table, &world->plan), reason);
    world->request_count = world->awaited_request.value = 0;
    if (ending)
        dpm_clear_plan(&world->plan, (dpm_growth){0});
}
