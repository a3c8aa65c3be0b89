/* Which processes a growth takes, and on which hosts the rest must be spawned. Every member comes
 * to the same answer. Slots are a limit while they suffice for the size, and beyond that a
 * proportion. */
#include "job.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

/* The slots of a host that newcomers may go to, or 0. */
static int slots_for(const dpm_host *host, const dpm_growth *growth)
{
    int slots = growth->refit == DPM_KEEP_HOSTS ? host->slots : host->planned;
    if (!growth->is_confined)
        return slots;
    return host->is_named && slots == 0 ? 1 : slots * host->is_named;
}

int dpm_choose_site(const dpm_job *job, const dpm_growth *growth, const int *loads)
{
    int best = -1;
    int64_t best_slots = 0;
    for (int site = 0; site < job->shared.host_count; site++) {
        int64_t slots = slots_for(&job->hosts[site], growth);
        if (loads[site] < slots)
            return site;
        if (slots > 0 && (best < 0 || (loads[site] + 1) * best_slots < (loads[best] + 1) * slots))
            best = site, best_slots = slots;
    }
    return best;
}

int dpm_count_parked(const dpm_job *job)
{
    int count = 0;
    for (int i = 0; i < job->shared.process_count; i++) {
        const dpm_process *process = &job->processes[i];
        count += process->rank < 0 && job->hosts[process->site].slots > 0;
    }
    return count;
}

static bool do_slots_suffice(const dpm_job *job, const dpm_growth *growth)
{
    int64_t total = 0;
    for (int site = 0; site < job->shared.host_count; site++)
        total += slots_for(&job->hosts[site], growth);
    return !growth->is_confined && total >= growth->size;
}

static int most_members(const dpm_host *host, dpm_refit refit)
{
    return refit == DPM_FIT_HOSTS || (refit == DPM_DRAIN_HOSTS && host->planned == 0)
               ? host->planned
               : INT_MAX;
}

static void seat_members(const dpm_job *job, const dpm_growth *growth, dpm_seating *seating)
{
    for (int i = 0; i < job->plan.leaver_count; i++)
        seating->roles[dpm_pool_rank_of(job, job->plan.leavers[i])] = DPM_LEAVING;
    for (int rank = 0; rank < job->size; rank++) {
        int pool_rank = job->world[rank], site = job->processes[pool_rank].site;
        if (seating->roles[pool_rank] == DPM_LEAVING)
            continue;
        if (seating->loads[site] >= most_members(&job->hosts[site], growth->refit)) {
            seating->roles[pool_rank] = DPM_LEAVING;
            continue;
        }
        seating->loads[site]++;
        seating->missing--;
    }
}

static void take(const dpm_job *job, int pool_rank, dpm_seating *seating)
{
    int site = job->processes[pool_rank].site;
    seating->roles[pool_rank] = DPM_JOINING;
    seating->loads[site]++;
    seating->wanted[site]++;
    seating->missing--;
}

int dpm_seat(const dpm_job *job, const dpm_growth *growth, int kept, dpm_seating *seating)
{
    size_t hosts = (size_t)job->shared.host_count;
    free(seating->loads);
    *seating = (dpm_seating){.missing = growth->size};
    seating->loads = calloc(2 * hosts + (size_t)job->shared.process_count, sizeof(int));
    if (!seating->loads)
        return dpm_no_memory();
    seating->wanted = seating->loads + hosts;
    seating->roles = seating->wanted + hosts;

    seat_members(job, growth, seating);
    for (int i = 0; i < kept && seating->missing > 0; i++) {
        int pool_rank = dpm_pool_rank_of(job, job->plan.joiners[i]);
        if (most_members(&job->hosts[job->processes[pool_rank].site], growth->refit) > 0)
            take(job, pool_rank, seating);
    }
    /* Launch processes come first in the pool, and talk through shared memory. */
    bool is_limited = do_slots_suffice(job, growth);
    for (int i = 0; i < job->shared.process_count && seating->missing > 0; i++) {
        const dpm_process *process = &job->processes[i];
        int slots = slots_for(&job->hosts[process->site], growth);
        if (process->rank < 0 && seating->roles[i] != DPM_JOINING &&
            slots > (is_limited ? seating->loads[process->site] : 0))
            take(job, i, seating);
    }
    for (int i = 0; i < seating->missing; i++) {
        int site = dpm_choose_site(job, growth, seating->loads);
        seating->loads[site]++;
        seating->wanted[site]++;
    }
    return DPM_OK;
}
