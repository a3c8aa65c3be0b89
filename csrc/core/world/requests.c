/* What one member asks for, and what it passes on from outside the job. The members learn of it
 * at a vote, and make it their plan. */
#include "world/private.h"

#include <stdlib.h>
#include <string.h>

int dpm_queue_request(dpm_world *world, dpm_request request)
{
    dpm_request *requests =
        realloc(world->requests, (size_t)(world->request_count + 1) * sizeof *requests);
    if (!requests)
        return dpm_no_memory();
    world->requests = requests;
    world->requests[world->request_count++] = request;
    return DPM_OK;
}

static int grant(dpm_world *world, dpm_request request)
{
    dpm_growth growth = {
        .size = request.value, .requested = true, .refit = request.refit, .ticket = request.ticket};
    if (request.refit == DPM_KEEP_HOSTS)
        return dpm_plan_resize(world, growth, DPM_AFRESH, false);
    int asker = dpm_rank_of(world->table, dpm_world_asker(world->table));
    char *hosts = malloc((size_t)request.host_bytes);
    if (!hosts)
        return dpm_no_memory();
    if (world->rank == asker)
        memcpy(hosts, world->outside_hosts, (size_t)request.host_bytes);
    int status = dpm_broadcast(hosts, (size_t)request.host_bytes, asker, world->inner);
    if (status == DPM_OK)
        status = dpm_plan_on_hosts(world, growth, hosts, false);
    free(hosts);
    return status;
}

/* Removals first, then the last resize. The caller's are own_start to own_end. */
static int apply_requests(dpm_world *world, const dpm_request *requests, int count, int own_start,
                          int own_end)
{
    int winner =
        world->plan.size != world->size && world->plan.leaver_count == 0 ? world->plan.size : 0;
    if (dpm_plans_refit(&world->plan))
        winner = dpm_planned_size(world->table, &world->plan);
    bool decided = winner != 0; /* the members' joint call in this step comes first */
    for (int i = 0; i < count; i++) {
        int rank = requests[i].is_removal ? dpm_rank_of(world->table, requests[i].value) : -1;
        if (rank >= 0 && dpm_plan_removal(world->table, &world->plan, rank) != DPM_OK &&
            i >= own_start && i < own_end)
            dpm_refuse_request(world, requests[i], DPM_ERR_ARGUMENT);
    }
    for (int i = count - 1; i >= 0; i--) {
        int size = requests[i].value, status = DPM_OK;
        if (requests[i].is_removal)
            continue;
        if (!decided)
            status = grant(world, requests[i]);
        if (status != DPM_OK && status != DPM_ERR_ARGUMENT && status != DPM_ERR_SPAWN)
            return status;
        bool is_granted = !decided && status == DPM_OK;
        if (is_granted) {
            decided = true;
            winner = dpm_planned_size(world->table, &world->plan);
        }
        if (i < own_start || i >= own_end)
            continue;
        if (status != DPM_OK)
            dpm_refuse_request(world, requests[i], status);
        else if (!is_granted && (size != winner || requests[i].refit != DPM_KEEP_HOSTS))
            dpm_supersede_request(world, requests[i], winner);
        else if (world->plan.growth.size) {
            world->awaited_request = requests[i];
            world->awaited_request.value = winner;
        }
    }
    return DPM_OK;
}

static int gather_requests(dpm_world *world, int *bytes, int *offsets)
{
    int own = world->request_count * (int)sizeof(dpm_request), total = 0;
    DPM_TRY(DPM_MPI(MPI_Allgather(&own, 1, MPI_INT, bytes, 1, MPI_INT, world->inner)));
    for (int rank = 0; rank < world->size; total += bytes[rank++])
        offsets[rank] = total;
    dpm_request *all = malloc((size_t)total + 1);
    if (!all)
        return dpm_no_memory();
    int status = DPM_MPI(MPI_Allgatherv(world->requests, own, MPI_BYTE, all, bytes, offsets,
                                        MPI_BYTE, world->inner));
    int start = offsets[world->rank] / (int)sizeof *all, end = start + world->request_count;
    world->request_count = 0;
    if (status == DPM_OK)
        status = apply_requests(world, all, total / (int)sizeof *all, start, end);
    free(all);
    return status;
}

static int replan_after_spawn(dpm_world *world, bool wait)
{
    dpm_growth awaited = world->plan.growth;
    dpm_placement placement = {0};
    int status = awaited.size ? dpm_place(world->table, &world->plan, &awaited,
                                          world->plan.joiner_count, &placement)
                              : DPM_OK;
    free(placement.loads);
    DPM_TRY(status);
    if (placement.missing <= 0) /* otherwise dpm_plan_resize asks */
        DPM_TRY(dpm_ask_for_spares(world, NULL, false));
    status = awaited.size ? dpm_plan_resize(world, awaited, DPM_AGAIN, wait) : DPM_OK;
    if (status != DPM_ERR_ARGUMENT && status != DPM_ERR_SPAWN)
        return status;
    world->plan.growth = (dpm_growth){0};
    world->stall_seconds = 0;
    if (world->awaited_request.value)
        dpm_refuse_request(world, world->awaited_request, status);
    world->awaited_request.value = 0;
    return awaited.requested ? DPM_OK : status;
}

int dpm_update_plan(dpm_world *world, int flags)
{
    DPM_TRY(dpm_agree(world, "the answer to a request", 0, DPM_OK, 0));
    if (flags & DPM_VOTE_REQUESTS) {
        int *scratch = malloc(2 * (size_t)world->size * sizeof *scratch);
        int status =
            scratch ? gather_requests(world, scratch, scratch + world->size) : dpm_no_memory();
        free(scratch);
        DPM_TRY(status);
    }
    return flags & DPM_VOTE_NEWS ? replan_after_spawn(world, false) : DPM_OK;
}

int dpm_complete_plan(dpm_world *world)
{
    DPM_TRY(dpm_update_plan(world, DPM_VOTE_REQUESTS));
    return world->plan.growth.size ? replan_after_spawn(world, true) : DPM_OK;
}
