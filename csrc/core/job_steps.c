/* The calls of dpm.h by which members step, plan a change and stop. A collective one spells itself
 * out for the vote, which shows members that differ. */
#include "base/hash.h"
#include "job_layers.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int dpm_job_set_command(dpm_job *job, const char *const *command, int reserve)
{
    if (!job || !command || !command[0] || reserve < 0)
        return dpm_fail(DPM_ERR_ARGUMENT, "%s needs a job, a program and a reserve of 0 or more",
                        __func__);
    if (!dpm_is_owner(&job->pool))
        return DPM_OK;
    DPM_TRY(dpm_check_process_count(&job->pool.table, (int64_t)job->pool.table.size + reserve));
    char **copy = dpm_copy_command(command);
    if (!copy)
        return dpm_no_memory();
    free((void *)job->pool.command);
    job->pool.command = copy;
    job->pool.reserve = reserve;
    dpm_tend_spawns(&job->pool);
    return DPM_OK;
}

void dpm_job_limit_size(dpm_job *job, int size, const char *reason)
{
    if (!job || size >= job->world.plan.limit)
        return;
    job->world.plan.limit = size;
    snprintf(job->world.plan.limit_reason, sizeof job->world.plan.limit_reason, "%s",
             reason ? reason : "");
}

void dpm_job_shield_newcomers(dpm_job *job)
{
    job->pool.shields_newcomers = true;
}

void dpm_job_divert_resizes(dpm_job *job, dpm_diverter *divert)
{
    job->divert = divert;
}

void dpm_job_lift_limit(dpm_job *job)
{
    dpm_lift_limit(&job->world);
}

bool dpm_job_count_step(dpm_job *job)
{
    return dpm_count_step(&job->world);
}

int dpm_job_reach_safe_point(dpm_job *job, bool is_counted, int planned, int *actions)
{
    int outcome = 0;
    DPM_TRY(is_counted || planned ? DPM_OK : dpm_take_early_request(job->reporter));
    DPM_TRY(is_counted ? DPM_OK : dpm_finish_step(&job->world, &outcome));
    *actions = dpm_decide(&job->world, job->guard, outcome, planned);
    return *actions ? dpm_tend_requests(job->reporter, actions) : DPM_OK;
}

int dpm_job_step(dpm_job *job, int *due)
{
    int actions = 0;
    *due = 0;
    if (!job)
        return dpm_require_state(NULL, DPM_ACTIVE, "step");
    if (dpm_count_step(&job->world))
        return DPM_OK;
    DPM_TRY(dpm_job_reach_safe_point(job, false, 0, &actions));
    *due = (actions & DPM_ENTER_AGAIN) != 0;
    return DPM_OK;
}

int dpm_job_resize(dpm_job *job, int size, int wait)
{
    char call[DPM_CALL_BYTES];
    snprintf(call, sizeof call, "resize(%d%s)", size, wait ? "" : ", wait=False");
    DPM_TRY(dpm_agree(world_of(job), call, 0, DPM_OK, 0));
    if (job->divert && job->divert(size, false))
        return DPM_OK;
    return dpm_plan_resize(world_of(job), (dpm_growth){.size = size}, DPM_AFRESH, wait);
}

static int change_by(dpm_job *job, const char *verb, int by, int sign, const char *hosts, int wait)
{
    char call[DPM_MESSAGE_BYTES];
    snprintf(call, sizeof call, "%s(%d%s%s%s)", verb, by, wait ? "" : ", wait=False",
             hosts[0] ? ", hosts=" : "", hosts);
    DPM_TRY(dpm_agree(world_of(job), call, dpm_hash(hosts, strlen(hosts), 1), DPM_OK, 0));
    if (by < 0)
        return dpm_fail(DPM_ERR_ARGUMENT, "cannot %s by %d: the number must be 0 or more", verb,
                        by);
    int64_t size = dpm_planned_size(&job->pool.table, &job->world.plan) + (int64_t)sign * by;
    DPM_TRY(dpm_check_size(&job->pool.table, &job->world.plan, size));
    if (by == 0 || (!hosts[0] && job->divert && job->divert((int)size, false)))
        return DPM_OK;
    /* A growth that is awaited has one set of hosts. */
    if (hosts[0] || job->world.plan.growth.is_confined)
        DPM_TRY(dpm_await_growth(world_of(job)));
    dpm_growth growth = {.size = (int)size, .is_confined = hosts[0] != '\0'};
    return hosts[0] ? dpm_plan_on_hosts(world_of(job), growth, hosts, wait)
                    : dpm_plan_resize(world_of(job), growth, DPM_BY_MORE, wait);
}

int dpm_job_grow(dpm_job *job, int by, const char *hosts, int wait)
{
    return change_by(job, "grow", by, 1, hosts ? hosts : "", wait);
}

int dpm_job_shrink(dpm_job *job, int by)
{
    return change_by(job, "shrink", by, -1, "", 1);
}

int dpm_job_remove(dpm_job *job, const int *ranks, int count)
{
    char call[DPM_MESSAGE_BYTES + 16] = "remove([";
    size_t length = strlen(call);
    for (int i = 0; i < count && length < DPM_MESSAGE_BYTES; i++)
        length += (size_t)snprintf(call + length, 14, "%s%d", i ? ", " : "", ranks[i]);
    memcpy(call + length, "])", 3);
    size_t bytes = count > 0 ? (size_t)count * sizeof *ranks : 0;
    DPM_TRY(dpm_agree(world_of(job), call, dpm_hash(ranks, bytes, 1), DPM_OK, 0));
    int size = job->world.plan.size, leaver_count = job->world.plan.leaver_count, status = DPM_OK;
    for (int i = 0; i < count && status == DPM_OK; i++)
        status = dpm_plan_removal(&job->pool.table, &job->world.plan, ranks[i]);
    if (status != DPM_OK) {
        job->world.plan.size = size;
        job->world.plan.leaver_count = leaver_count;
    }
    return status;
}

int dpm_job_refit(dpm_job *job, int size, dpm_refit refit, int ticket, const char *hosts)
{
    dpm_growth growth = {.size = size, .refit = refit, .ticket = ticket};
    char call[DPM_MESSAGE_BYTES];
    snprintf(call, sizeof call, "%s(%s)", refit == DPM_FIT_HOSTS ? "resize" : "drain", hosts);
    DPM_TRY(dpm_agree(world_of(job), call, dpm_hash(hosts, strlen(hosts), 1), DPM_OK, 0));
    if (refit == DPM_DRAIN_HOSTS && !job->world.plan.growth.requested)
        DPM_TRY(
            dpm_await_growth(world_of(job))); /* to know which members it brings to those hosts */
    int status = hosts[0] ? dpm_plan_on_hosts(world_of(job), growth, hosts, true) : DPM_OK;
    return status == DPM_ERR_SPAWN && !size && refit == DPM_DRAIN_HOSTS ? DPM_ERR_ARGUMENT : status;
}

int dpm_job_drain(dpm_job *job, const char *hosts)
{
    return dpm_job_refit(job, 0, DPM_DRAIN_HOSTS, 0, hosts ? hosts : "");
}

int dpm_job_request_resize(dpm_job *job, int size)
{
    DPM_TRY(dpm_require_member(world_of(job), "request_resize"));
    if (size < 1)
        return dpm_check_size(&job->pool.table, &job->world.plan, size);
    if (job->divert && job->divert(size, true))
        return DPM_OK;
    return dpm_queue_request(&job->world, (dpm_request){.value = size});
}

int dpm_job_request_remove(dpm_job *job, int rank)
{
    DPM_TRY(dpm_require_member(world_of(job), "request_remove"));
    DPM_TRY(dpm_require_rank(&job->pool.table, rank));
    return dpm_queue_request(
        &job->world,
        (dpm_request){.is_removal = true, .value = dpm_member_of(&job->pool.table, rank)->id});
}

int dpm_job_fail(dpm_job *job, const char *reason)
{
    DPM_TRY(dpm_require_state(world_of(job), DPM_ACTIVE, __func__));
    dpm_report_failure(&job->world, reason);
    return DPM_OK;
}

int dpm_job_watch(dpm_job *job)
{
    return job ? dpm_check_watch(&job->world) : DPM_OK;
}
