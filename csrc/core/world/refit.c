/* Plans that name hosts: growing on some, draining some, and fitting the world to some. */
#include "job.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* confine, drain and fit each edit a copy of the table, given the slots that a list names. */

static int require_unspent(const dpm_job *job, const int *named)
{
    for (int site = 0; site < job->shared.host_count; site++)
        if (named[site] && job->hosts[site].is_spent)
            return dpm_fail(DPM_ERR_SPAWN,
                            "host '%s' was drained, and Open MPI cannot spawn where a job's launch "
                            "processes have exited",
                            job->hosts[site].name);
    return DPM_OK;
}

static int confine(dpm_job *job, const int *named, dpm_host *hosts)
{
    DPM_TRY(require_unspent(job, named));
    bool refits = job->plan.growth.refit != DPM_KEEP_HOSTS && !job->plan.growth.requested;
    for (int site = 0; site < job->shared.host_count; site++) {
        hosts[site].is_named = named[site] > 0;
        if (named[site] && refits && hosts[site].planned == 0 && hosts[site].slots > 0)
            return dpm_fail(DPM_ERR_ARGUMENT, "cannot grow on host '%s' in the step that drains it",
                            hosts[site].name);
    }
    return DPM_OK;
}

/* Without a size, the world loses those members that it would have had there. */
static int drain(dpm_job *job, const int *named, dpm_host *hosts, dpm_growth *growth)
{
    const dpm_plan *plan = &job->plan;
    bool follows_one = plan->growth.refit != DPM_KEEP_HOSTS && !plan->growth.requested;
    int size = dpm_planned_size(job), seated = job->size - plan->leaver_count + plan->joiner_count;
    for (int site = 0; site < job->shared.host_count; site++) {
        int slots = follows_one ? hosts[site].planned : hosts[site].slots;
        hosts[site].planned = named[site] ? 0 : slots;
    }
    int gone = 0;
    for (int rank = 0; rank < job->size; rank++)
        gone += named[job->processes[job->world[rank]].site] > 0;
    for (int i = 0; i < plan->leaver_count; i++)
        gone -= named[job->processes[dpm_pool_rank_of(job, plan->leavers[i])].site] > 0;
    for (int i = 0; i < plan->joiner_count; i++) {
        int site = job->processes[dpm_pool_rank_of(job, plan->joiners[i])].site;
        gone += named[site] > 0;
        hosts[site].planned += !named[site] && hosts[site].planned == 0; /* back in use */
    }
    int open = 0;
    for (int site = 0; site < job->shared.host_count; site++)
        open += hosts[site].planned > 0;
    if (!growth->size)
        growth->size = size >= seated ? size - gone : size < seated - gone ? size : seated - gone;
    if (open == 0 || growth->size < 1)
        return dpm_fail(DPM_ERR_ARGUMENT, "that would drain every member: add one on another host "
                                          "first");
    return dpm_check_size(job, growth->size);
}

/* Without a size, the world fills the slots. With a greater one, they grow in proportion. */
static int fit(dpm_job *job, const int *named, dpm_host *hosts, dpm_growth *growth)
{
    DPM_TRY(require_unspent(job, named));
    int64_t total = 0;
    for (int site = 0; site < job->shared.host_count; site++)
        total += named[site];
    int64_t size = growth->size ? growth->size : total;
    DPM_TRY(dpm_check_size(job, total ? size : 0));
    for (int site = 0; site < job->shared.host_count && total; site++)
        hosts[site].planned =
            size > total ? (int)((named[site] * size + total - 1) / total) : named[site];
    growth->size = (int)size;
    return DPM_OK;
}

static int edit_and_aim(dpm_job *job, dpm_growth growth, const int *named, dpm_host *hosts,
                        bool wait)
{
    bool drains = growth.refit == DPM_DRAIN_HOSTS;
    bool is_exact = !growth.is_confined && (!drains || growth.size);
    DPM_TRY(growth.is_confined ? confine(job, named, hosts)
            : drains           ? drain(job, named, hosts, &growth)
                               : fit(job, named, hosts, &growth));
    DPM_TRY(dpm_publish_hosts(job, hosts));
    return dpm_aim(job, growth, is_exact ? DPM_AFRESH : DPM_BY_MORE, wait);
}

int dpm_aim_at_hosts(dpm_job *job, dpm_growth growth, const char *hosts, bool wait)
{
    size_t count = (size_t)job->shared.host_count;
    dpm_host *before = malloc(count * (2 * sizeof *before + sizeof(int)));
    if (!before)
        return dpm_no_memory();
    dpm_host *edited = before + count;
    int *named = (int *)(edited + count);
    memcpy(before, job->hosts, count * sizeof *before);
    memcpy(edited, job->hosts, count * sizeof *before);
    int status = dpm_read_slots(job, hosts, named);
    if (status == DPM_OK)
        status = edit_and_aim(job, growth, named, edited, wait);
    if (status == DPM_ERR_ARGUMENT || status == DPM_ERR_SPAWN)
        dpm_publish_hosts(job, before);
    free(before);
    return status;
}

int dpm_refit_hosts(dpm_job *job, dpm_growth growth, const char *hosts)
{
    char call[DPM_MESSAGE_BYTES];
    snprintf(call, sizeof call, "%s(%s)", growth.refit == DPM_FIT_HOSTS ? "resize" : "drain",
             hosts);
    DPM_TRY(dpm_agree(job, call, dpm_hash(hosts, strlen(hosts), 1), DPM_OK, 0));
    if (growth.refit == DPM_DRAIN_HOSTS && !job->plan.growth.requested)
        DPM_TRY(dpm_await_growth(job)); /* to know which members it brings to those hosts */
    int status = hosts[0] ? dpm_aim_at_hosts(job, growth, hosts, true) : DPM_OK;
    return status == DPM_ERR_SPAWN && !growth.size && growth.refit == DPM_DRAIN_HOSTS
               ? DPM_ERR_ARGUMENT
               : status;
}

int dpm_job_drain(dpm_job *job, const char *hosts)
{
    return dpm_refit_hosts(job, (dpm_growth){.refit = DPM_DRAIN_HOSTS}, hosts ? hosts : "");
}
