/* Who joins, parks or exits in a change, and what that makes of the table. */
#include "pool/planning.h"

#include <stdlib.h>
#include <string.h>

static bool refits_now(const dpm_growth *growth)
{
    return growth->refit != DPM_KEEP_HOSTS && !growth->size;
}

bool dpm_drains(const dpm_table *table, const dpm_growth *growth, int site)
{
    return refits_now(growth) && table->hosts[site].planned == 0 && table->hosts[site].slots > 0;
}

static const char *why_it_cannot_exit(const dpm_table *table, const dpm_due_change *change,
                                      const dpm_process *process, bool drains)
{
    if (!change->can_exit_early)
        return "this MPI cannot finalise one process before the others";
    if (process->launch_rank < 0)
        return NULL;
    if (!table->launchers_can_exit)
        return "the job has only a part of MPI_COMM_WORLD, and the rest would wait for it in "
               "MPI_Finalize";
    if (table->launch_spans_hosts && !(drains && change->survives_exits_across_hosts))
        return "the exit of a launch process would keep this MPI from spawning across hosts";
    return NULL;
}

static dpm_role role_of_leaver(const dpm_table *table, const dpm_due_change *change, int pool_rank)
{
    const dpm_process *process = &table->processes[pool_rank];
    bool drains = dpm_drains(table, &change->growth, process->site);
    dpm_leavers leavers = drains ? DPM_LEAVERS_EXIT : table->leavers;
    if (pool_rank == DPM_OWNER || leavers == DPM_LEAVERS_PARK ||
        ((process->launch_rank >= 0 || !change->can_exit_early) && leavers == DPM_LEAVERS_AUTO))
        return DPM_PARKS;
    const char *obstacle = why_it_cannot_exit(table, change, process, drains);
    if (obstacle)
        dpm_warn(change->warnings, "%s parks instead of exiting: %s", process->name, obstacle);
    return obstacle ? DPM_PARKS : DPM_EXITS;
}

/* Returns the new number of runs. Joiners keep their order, and that of leavers does not matter. */
static int add_role(dpm_role_run *runs, int count, int pool_rank, dpm_role role)
{
    dpm_role_run *last = count && runs[count - 1].role == role ? &runs[count - 1] : NULL;
    if (last && role != DPM_JOINS && pool_rank == last->first - 1)
        last->first--, last->count++;
    else if (last && pool_rank == last->first + last->count)
        last->count++;
    else
        runs[count++] = (dpm_role_run){pool_rank, 1, role};
    return count;
}

static bool has_role(const dpm_role_run *runs, int count, int pool_rank)
{
    for (int i = 0; i < count; i++)
        if (pool_rank >= runs[i].first && pool_rank < runs[i].first + runs[i].count)
            return true;
    return false;
}

int dpm_assign_roles(const dpm_table *table, const dpm_due_change *change, dpm_role_run *runs)
{
    int count = 0, size = table->size;
    for (int i = 0; i < change->leaver_count; i++, size--) {
        int pool_rank = dpm_pool_rank_of(table, change->ids[i]);
        count = add_role(runs, count, pool_rank, role_of_leaver(table, change, pool_rank));
    }
    for (int i = 0; i < change->joiner_count && size < change->size; i++, size++) {
        int pool_rank = dpm_pool_rank_of(table, change->ids[change->leaver_count + i]);
        count = add_role(runs, count, pool_rank, DPM_JOINS);
    }
    for (int rank = table->size - 1; size > change->size; rank--) {
        int pool_rank = table->members[rank];
        if (!has_role(runs, count, pool_rank)) {
            count = add_role(runs, count, pool_rank, role_of_leaver(table, change, pool_rank));
            size--;
        }
    }
    /* Beyond the reserve, processes that were spawned for a superseded resize exit. */
    bool trims =
        table->leavers != DPM_LEAVERS_PARK && !change->growth.size && change->can_exit_early;
    for (int i = 0, spares = 0; i < table->process_count; i++) {
        const dpm_process *process = &table->processes[i];
        if (process->rank >= 0 || has_role(runs, count, i))
            continue;
        if (dpm_drains(table, &change->growth, process->site))
            count = add_role(runs, count, i, role_of_leaver(table, change, i));
        else if (table->hosts[process->site].slots > 0 && ++spares > change->reserve && trims &&
                 process->launch_rank < 0 && !process->has_served)
            count = add_role(runs, count, i, DPM_EXITS);
    }
    return count;
}

static void apply_role(dpm_table *table, int pool_rank, dpm_role role, dpm_movers *movers)
{
    dpm_process *process = &table->processes[pool_rank];
    dpm_host *host = &table->hosts[process->site];
    process->rank = role == DPM_JOINS ? 0 : -1;
    if (role == DPM_JOINS) {
        movers->pool_ranks[movers->count++] = pool_rank;
        host->slots += host->slots == 0; /* a drained host that was asked for by name */
    } else if (role == DPM_EXITS) {
        movers->exits[pool_rank] = movers->has_exits = true;
        host->is_spent |=
            process->launch_rank >= 0 && process->site != table->processes[DPM_OWNER].site;
    }
}

int dpm_apply_roles(dpm_table *table, const dpm_growth *growth, const dpm_role_run *runs,
                    int run_count, dpm_movers *movers)
{
    size_t most = (size_t)table->process_count;
    int *lists = calloc(3 * most, sizeof *lists);
    if (!lists)
        return dpm_no_memory();
    free(movers->pool_ranks);
    *movers = (dpm_movers){table->size, table->size, lists, lists + most, lists + 2 * most, false};
    memcpy(movers->pool_ranks, table->members, (size_t)table->size * sizeof *lists);
    table->generation++;
    if (refits_now(growth)) {
        for (int site = 0; site < table->host_count; site++)
            table->hosts[site].slots = table->hosts[site].planned;
        table->ticket = growth->ticket;
    }
    for (int i = 0; i < run_count; i++)
        for (int j = 0; j < runs[i].count; j++)
            apply_role(table, runs[i].first + j, runs[i].role, movers);
    for (int i = 0, next = 0; i < movers->count; i++) {
        dpm_process *process = &table->processes[movers->pool_ranks[i]];
        process->has_served = true;
        movers->new_ranks[i] = process->rank = process->rank < 0 ? -1 : next++;
    }
    return DPM_OK;
}
