/* Plans that name hosts: growing on some, draining some, and fitting the world to some. Each edits
 * a copy of the hosts, given the slots that the request has `named` by site. */
#include "pool/planning.h"

#include <stdlib.h>

static int site_of(const dpm_table *table, int id)
{
    return table->processes[dpm_pool_rank_of(table, id)].site;
}

static int require_unspent(const dpm_table *table, const int *named)
{
    for (int site = 0; site < table->host_count; site++)
        if (named[site] && table->hosts[site].is_spent)
            return dpm_fail(DPM_ERR_SPAWN,
                            "host '%s' was drained, and Open MPI cannot spawn where a job's launch "
                            "processes have exited",
                            table->hosts[site].name);
    return DPM_OK;
}

static int confine(const dpm_table *table, const dpm_plan *plan, const int *named, dpm_host *hosts)
{
    DPM_TRY(require_unspent(table, named));
    for (int site = 0; site < table->host_count; site++) {
        hosts[site].is_named = named[site] > 0;
        if (named[site] && dpm_plans_refit(plan) && hosts[site].planned == 0 &&
            hosts[site].slots > 0)
            return dpm_fail(DPM_ERR_ARGUMENT, "cannot grow on host '%s' in the step that drains it",
                            hosts[site].name);
    }
    return DPM_OK;
}

/* Without a size, the world loses those members that it would have had there. */
static int drain(const dpm_table *table, const dpm_plan *plan, const int *named, dpm_host *hosts,
                 dpm_growth *growth)
{
    int size = dpm_planned_size(table, plan),
        placed = table->size - plan->leaver_count + plan->joiner_count;
    for (int site = 0; site < table->host_count; site++) {
        int slots = dpm_plans_refit(plan) ? hosts[site].planned : hosts[site].slots;
        hosts[site].planned = named[site] ? 0 : slots;
    }
    int gone = 0;
    for (int rank = 0; rank < table->size; rank++)
        gone += named[dpm_member_of(table, rank)->site] > 0;
    for (int i = 0; i < plan->leaver_count; i++)
        gone -= named[site_of(table, plan->leavers[i])] > 0;
    for (int i = 0; i < plan->joiner_count; i++) {
        int site = site_of(table, plan->joiners[i]);
        gone += named[site] > 0;
        hosts[site].planned += !named[site] && hosts[site].planned == 0; /* back in use */
    }
    int open = 0;
    for (int site = 0; site < table->host_count; site++)
        open += hosts[site].planned > 0;
    if (!growth->size)
        growth->size = size >= placed ? size - gone : size < placed - gone ? size : placed - gone;
    if (open == 0 || growth->size < 1)
        return dpm_fail(DPM_ERR_ARGUMENT, "that would drain every member: add one on another host "
                                          "first");
    return dpm_check_size(table, plan, growth->size);
}

/* Without a size, the world fills the slots. With a greater one, they grow in proportion. */
static int fit(const dpm_table *table, const dpm_plan *plan, const int *named, dpm_host *hosts,
               dpm_growth *growth)
{
    DPM_TRY(require_unspent(table, named));
    int64_t total = 0;
    for (int site = 0; site < table->host_count; site++)
        total += named[site];
    int64_t size = growth->size ? growth->size : total;
    DPM_TRY(dpm_check_size(table, plan, total ? size : 0));
    for (int site = 0; site < table->host_count && total; site++)
        hosts[site].planned =
            size > total ? (int)((named[site] * size + total - 1) / total) : named[site];
    growth->size = (int)size;
    return DPM_OK;
}

int dpm_edit_hosts(const dpm_table *table, const dpm_plan *plan, const char *list, dpm_host *hosts,
                   dpm_growth *growth)
{
    int *named = malloc((size_t)table->host_count * sizeof *named);
    int status = named ? dpm_read_slots(table, list, named) : dpm_no_memory();
    if (status == DPM_OK)
        status = growth->is_confined                ? confine(table, plan, named, hosts)
                 : growth->refit == DPM_DRAIN_HOSTS ? drain(table, plan, named, hosts, growth)
                                                    : fit(table, plan, named, hosts, growth);
    free(named);
    return status;
}

void dpm_copy_host_plans(dpm_table *table, const dpm_host *hosts)
{
    for (int site = 0; site < table->host_count; site++) {
        table->hosts[site].planned = hosts[site].planned;
        table->hosts[site].is_named = hosts[site].is_named;
    }
}
