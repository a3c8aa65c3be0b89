/* Planning a size together: the members draft the plan, and ask the owner for the processes that it
 * lacks. */
#include "base/wait.h"
#include "world/private.h"

#include <stdlib.h>
#include <string.h>

int dpm_ask_for_spares(dpm_world *world, const int *wanted, bool wait)
{
    double started = dpm_seconds();
    size_t bytes = wanted ? (size_t)world->table->host_count * sizeof *wanted : 0;
    DPM_TRY(dpm_ask_owner(world->pool, &(dpm_pool_message){.kind = DPM_REQUEST_SPARES,
                                                           .asker = dpm_world_asker(world->table),
                                                           .wait = wait,
                                                           .list = wanted,
                                                           .list_bytes = bytes}));
    if (wanted)
        world->stall_seconds += dpm_seconds() - started;
    return DPM_OK;
}

static int draft_with_spares(dpm_world *world, const dpm_growth *growth, dpm_resize_kind how,
                             bool wait, dpm_placement *placement)
{
    DPM_TRY(dpm_draft_plan(world->table, &world->plan, growth, how, placement));
    if (placement->missing <= 0)
        return DPM_OK;
    DPM_TRY(dpm_ask_for_spares(world, placement->wanted, wait));
    return dpm_draft_plan(world->table, &world->plan, growth, how, placement);
}

int dpm_plan_resize(dpm_world *world, dpm_growth growth, dpm_resize_kind how, bool wait)
{
    dpm_plan *plan = &world->plan;
    if (dpm_plans_refit(plan) && plan->growth.refit > growth.refit)
        growth.refit = plan->growth.refit, wait = true; /* a drain must not be put off */
    dpm_placement placement = {0};
    int status = draft_with_spares(world, &growth, how, wait, &placement);
    if (status == DPM_OK) {
        world->is_held = !wait && placement.missing <= 0 && dpm_may_hold(world, &growth);
        placement.missing = world->is_held ? 1 : placement.missing;
    }
    if (status == DPM_OK)
        status = dpm_adopt_draft(world->table, plan, growth, how, &placement);
    if (status == DPM_OK)
        dpm_review_awaited_request(world, &growth, placement.missing <= 0);
    free(placement.loads);
    return status;
}

int dpm_await_growth(dpm_world *world)
{
    return world->plan.growth.size ? dpm_plan_resize(world, world->plan.growth, DPM_AGAIN, true)
                                   : DPM_OK;
}

/* Have the whole pool take the plans of these edited hosts. */
static int publish_hosts(dpm_world *world, const dpm_host *hosts)
{
    size_t bytes = (size_t)world->table->host_count * sizeof *hosts;
    if (memcmp(hosts, world->table->hosts, bytes) == 0)
        return DPM_OK;
    return dpm_ask_owner(world->pool, &(dpm_pool_message){.kind = DPM_REQUEST_HOSTS,
                                                          .asker = dpm_world_asker(world->table),
                                                          .list = hosts,
                                                          .list_bytes = bytes});
}

int dpm_plan_on_hosts(dpm_world *world, dpm_growth growth, const char *hosts, bool wait)
{
    size_t count = (size_t)world->table->host_count;
    dpm_host *before = malloc(2 * count * sizeof *before);
    if (!before)
        return dpm_no_memory();
    dpm_host *edited = before + count;
    memcpy(before, world->table->hosts, count * sizeof *before);
    memcpy(edited, before, count * sizeof *before);
    bool is_exact = !growth.is_confined && (growth.refit != DPM_DRAIN_HOSTS || growth.size);
    int status = dpm_edit_hosts(world->table, &world->plan, hosts, edited, &growth);
    if (status == DPM_OK)
        status = publish_hosts(world, edited);
    if (status == DPM_OK)
        status = dpm_plan_resize(world, growth, is_exact ? DPM_AFRESH : DPM_BY_MORE, wait);
    if (status == DPM_ERR_ARGUMENT || status == DPM_ERR_SPAWN)
        publish_hosts(world, before);
    free(before);
    return status;
}
