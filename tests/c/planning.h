/* A job without processes: a table and a plan, driven as the world and the owner drive theirs. */
#ifndef PLANNING_H
#define PLANNING_H

#include "check.h"

#include "pool/planning.h"

#include <limits.h>

enum { MOST_PROCESSES = 256, MOST_HOSTS = 4 };

typedef struct {
    dpm_table table;
    dpm_plan plan;
    dpm_queue warnings;
    int reserve;
    bool can_exit_early;
    int exited; /* in the latest change */
} model;

static inline void add_process(model *job, int site, bool is_launched, int rank)
{
    dpm_table *table = &job->table;
    CHECK(table->process_count < MOST_PROCESSES);
    int id = table->next_id++;
    dpm_process *process = &table->processes[table->process_count++];
    *process = (dpm_process){.id = id,
                             .rank = rank,
                             .site = site,
                             .launch_rank = is_launched ? id : -1,
                             .has_served = rank >= 0};
    snprintf(process->name, sizeof process->name, "member-%d", id);
    OK(dpm_index_table(table));
}

/* All are launched on the first host, and the first `size` compute. Each host has one core. */
static inline model launch(const char *hosts, int count, int size, dpm_leavers leavers)
{
    model job = {.table.leavers = leavers, .plan.limit = INT_MAX, .can_exit_early = true};
    job.table.launchers_can_exit = true;
    job.table.processes = calloc(MOST_PROCESSES, sizeof *job.table.processes);
    OK(dpm_add_listed_hosts(&job.table, hosts, "here"));
    for (int i = 0; i < count; i++)
        add_process(&job, 0, true, i < size ? i : -1);
    OK(dpm_add_launch_hosts(&job.table));
    dpm_set_process_limit(&job.table, 1, 0);
    return job;
}

static inline void end(model *job)
{
    dpm_free_table(&job->table);
    dpm_queue_clear(&job->warnings);
    free(job->plan.leavers);
    free(job->plan.joiners);
}

static inline int count_on(const model *job, int site, bool are_members)
{
    int count = 0;
    for (int i = 0; i < job->table.process_count; i++)
        count += job->table.processes[i].site == site &&
                 (job->table.processes[i].rank >= 0) == are_members;
    return count;
}

/* Plan a growth, and spawn what it lacks. `list` is NULL unless it is confined or refits. */
static inline int plan(model *job, dpm_growth growth, const char *list)
{
    dpm_table *table = &job->table;
    dpm_host hosts[MOST_HOSTS];
    memcpy(hosts, table->hosts, (size_t)table->host_count * sizeof *hosts);
    if (list)
        DPM_TRY(dpm_edit_hosts(table, &job->plan, list, hosts, &growth));
    dpm_copy_host_plans(table, hosts);
    dpm_placement placement = {0};
    int status = dpm_draft_plan(table, &job->plan, &growth, DPM_AFRESH, &placement);
    if (status == DPM_OK) {
        for (int site = 0; site < table->host_count; site++)
            while (count_on(job, site, false) < placement.wanted[site])
                add_process(job, site, false, -1);
        OK(dpm_draft_plan(table, &job->plan, &growth, DPM_AFRESH, &placement));
        CHECK(placement.missing <= 0); /* one round of spawns is enough */
        OK(dpm_adopt_draft(table, &job->plan, growth, DPM_AFRESH, &placement));
    }
    free(placement.loads);
    return status;
}

/* Make the planned change, and return the number of runs in its order. */
static inline int change(model *job)
{
    dpm_table *table = &job->table;
    const dpm_plan *planned = &job->plan;
    int ids[MOST_PROCESSES];
    for (int i = 0; i < planned->leaver_count; i++)
        ids[i] = planned->leavers[i];
    for (int i = 0; i < planned->joiner_count; i++)
        ids[planned->leaver_count + i] = planned->joiners[i];
    dpm_due_change due = {.size = planned->size,
                          .ids = ids,
                          .leaver_count = planned->leaver_count,
                          .joiner_count = planned->joiner_count,
                          .growth = planned->growth,
                          .reserve = job->reserve,
                          .can_exit_early = job->can_exit_early,
                          .warnings = &job->warnings};
    dpm_role_run *runs = calloc((size_t)table->process_count, sizeof *runs);
    int run_count = dpm_assign_roles(table, &due, runs), kept = 0;
    dpm_movers movers = {0};
    OK(dpm_apply_roles(table, &due.growth, runs, run_count, &movers));
    for (int i = 0; i < table->process_count; i++) {
        CHECK(!movers.exits[i] || table->processes[i].rank < 0);
        if (!movers.exits[i])
            table->processes[kept++] = table->processes[i];
    }
    job->exited = table->process_count - kept;
    CHECK(movers.has_exits == (job->exited > 0));
    table->process_count = kept;
    OK(dpm_index_table(table));
    dpm_clear_plan(&job->plan, due.growth);
    free(movers.pool_ranks);
    free(runs);
    return run_count;
}

#endif
