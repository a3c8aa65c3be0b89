/* Which processes a growth takes, and on which hosts the rest must be spawned. Free slots fill in
 * the order of the hosts. Slots are a limit while they suffice for the size, and beyond that a
 * proportion. */
#include "pool/planning.h"

#include <limits.h>
#include <stdlib.h>

/* The slots of a host that newcomers may go to, or 0. */
static int slots_for(const dpm_host *host, const dpm_growth *growth)
{
    int slots = growth->refit == DPM_KEEP_HOSTS ? host->slots : host->planned;
    if (!growth->is_confined)
        return slots;
    return host->is_named && slots == 0 ? 1 : slots * host->is_named;
}

int dpm_choose_site(const dpm_table *table, const dpm_growth *growth, const int *loads)
{
    int best = -1;
    int64_t best_slots = 0;
    for (int site = 0; site < table->host_count; site++) {
        int64_t slots = slots_for(&table->hosts[site], growth);
        if (loads[site] < slots)
            return site;
        if (slots > 0 && (best < 0 || (loads[site] + 1) * best_slots < (loads[best] + 1) * slots))
            best = site, best_slots = slots;
    }
    return best;
}

static bool do_slots_suffice(const dpm_table *table, const dpm_growth *growth)
{
    int64_t total = 0;
    for (int site = 0; site < table->host_count; site++)
        total += slots_for(&table->hosts[site], growth);
    return !growth->is_confined && total >= growth->size;
}

static int most_members(const dpm_host *host, dpm_refit refit)
{
    return refit == DPM_FIT_HOSTS || (refit == DPM_DRAIN_HOSTS && host->planned == 0)
               ? host->planned
               : INT_MAX;
}

static void place_members(const dpm_table *table, const dpm_plan *plan, const dpm_growth *growth,
                          dpm_placement *placement)
{
    for (int i = 0; i < plan->leaver_count; i++)
        placement->roles[dpm_pool_rank_of(table, plan->leavers[i])] = DPM_LEAVING;
    for (int rank = 0; rank < table->size; rank++) {
        int pool_rank = table->members[rank], site = table->processes[pool_rank].site;
        if (placement->roles[pool_rank] == DPM_LEAVING)
            continue;
        if (placement->loads[site] >= most_members(&table->hosts[site], growth->refit)) {
            placement->roles[pool_rank] = DPM_LEAVING;
            continue;
        }
        placement->loads[site]++;
        placement->missing--;
    }
}

static void take(const dpm_table *table, int pool_rank, dpm_placement *placement)
{
    int site = table->processes[pool_rank].site;
    placement->roles[pool_rank] = DPM_JOINING;
    placement->loads[site]++;
    placement->wanted[site]++;
    placement->missing--;
}

int dpm_place(const dpm_table *table, const dpm_plan *plan, const dpm_growth *growth, int kept,
              dpm_placement *placement)
{
    size_t hosts = (size_t)table->host_count;
    free(placement->loads);
    *placement = (dpm_placement){.missing = growth->size};
    placement->loads = calloc(2 * hosts + (size_t)table->process_count, sizeof(int));
    if (!placement->loads)
        return dpm_no_memory();
    placement->wanted = placement->loads + hosts;
    placement->roles = placement->wanted + hosts;

    place_members(table, plan, growth, placement);
    for (int i = 0; i < kept && placement->missing > 0; i++) {
        int pool_rank = dpm_pool_rank_of(table, plan->joiners[i]);
        if (most_members(&table->hosts[table->processes[pool_rank].site], growth->refit) > 0)
            take(table, pool_rank, placement);
    }
    /* Launch processes come first in the pool, and talk through shared memory. */
    bool is_limited = do_slots_suffice(table, growth);
    for (int i = 0; i < table->process_count && placement->missing > 0; i++) {
        const dpm_process *process = &table->processes[i];
        int slots = slots_for(&table->hosts[process->site], growth);
        if (process->rank < 0 && placement->roles[i] != DPM_JOINING &&
            slots > (is_limited ? placement->loads[process->site] : 0))
            take(table, i, placement);
    }
    for (int i = 0; i < placement->missing; i++) {
        int site = dpm_choose_site(table, growth, placement->loads);
        placement->loads[site]++;
        placement->wanted[site]++;
    }
    return DPM_OK;
}
