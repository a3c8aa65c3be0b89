/* The next change. All members hold the same plan, because they alter it only in
 * collective calls and after votes. */
#include "base/wait.h"
#include "job.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int dpm_world_asker(const dpm_job *job)
{
    return job->processes[DPM_OWNER].rank >= 0 ? DPM_OWNER : job->processes[job->world[0]].id;
}

static int staying(const dpm_job *job)
{
    return job->size - job->plan.leaver_count;
}

int dpm_planned_size(const dpm_job *job)
{
    if (job->plan.growth.size)
        return job->plan.growth.size;
    return job->plan.size ? job->plan.size : job->size;
}

bool dpm_change_is_due(const dpm_job *job)
{
    const dpm_plan *plan = &job->plan;
    return plan->size && (plan->size != job->size || plan->leaver_count > 0 ||
                          (plan->growth.refit != DPM_KEEP_HOSTS && !plan->growth.size));
}

void dpm_job_limit_size(dpm_job *job, int size, const char *reason)
{
    if (!job || size >= job->plan.limit)
        return;
    job->plan.limit = size;
    snprintf(job->plan.limit_reason, sizeof job->plan.limit_reason, "%s", reason ? reason : "");
}

int dpm_check_size(const dpm_job *job, int64_t size)
{
    if (size < 1)
        return dpm_fail(DPM_ERR_ARGUMENT, "the world needs at least 1 member, not %lld",
                        (long long)size);
    if (size > job->plan.limit)
        return dpm_fail(DPM_ERR_ARGUMENT, "the world cannot have %lld members, only %d: %s",
                        (long long)size, job->plan.limit, job->plan.limit_reason);
    return dpm_check_process_count(job, size);
}

void dpm_clear_plan(dpm_job *job, dpm_growth awaited)
{
    job->plan.size = job->plan.leaver_count = job->plan.joiner_count = 0;
    job->plan.growth = awaited.size ? awaited : (dpm_growth){0};
}

int dpm_ask_for_spares(dpm_job *job, const int *wanted, bool wait)
{
    double started = dpm_seconds();
    size_t bytes = wanted ? (size_t)job->shared.host_count * sizeof *wanted : 0;
    DPM_TRY(dpm_consult(job, &(dpm_order){.kind = DPM_PROPOSE_SPARES,
                                          .asker = dpm_world_asker(job),
                                          .wait = wait,
                                          .list = wanted,
                                          .list_bytes = bytes}));
    if (wanted)
        job->stall_seconds += dpm_seconds() - started;
    return DPM_OK;
}

static int make_room(dpm_job *job)
{
    int **lists[] = {&job->plan.leavers, &job->plan.joiners};
    for (int i = 0; i < 2; i++) {
        int *list = realloc(*lists[i], (size_t)job->shared.process_count * sizeof *list);
        if (!list)
            return dpm_no_memory();
        *lists[i] = list;
    }
    return DPM_OK;
}

static int adopt_seating(dpm_job *job, const dpm_seating *seating)
{
    dpm_plan *plan = &job->plan;
    DPM_TRY(make_room(job));
    plan->leaver_count = plan->joiner_count = 0;
    for (int i = 0; i < job->shared.process_count; i++) {
        if (seating->roles[i] == DPM_LEAVING)
            plan->leavers[plan->leaver_count++] = job->processes[i].id;
        else if (seating->roles[i] == DPM_JOINING)
            plan->joiners[plan->joiner_count++] = job->processes[i].id;
    }
    return DPM_OK;
}

static int find_seats(dpm_job *job, const dpm_growth *growth, int kept, bool wait,
                      dpm_seating *seating)
{
    DPM_TRY(dpm_seat(job, growth, kept, seating));
    if (seating->roles[job->world[0]] == DPM_LEAVING)
        DPM_TRY(dpm_check_removal(job, 0, growth->size));
    if (seating->missing > 0) {
        DPM_TRY(dpm_ask_for_spares(job, seating->wanted, wait));
        DPM_TRY(dpm_seat(job, growth, kept, seating));
    }
    return seating->missing > 0 ? DPM_OK : adopt_seating(job, seating);
}

int dpm_aim(dpm_job *job, dpm_growth growth, dpm_aiming how, bool wait)
{
    dpm_plan *plan = &job->plan;
    DPM_TRY(dpm_check_size(job, growth.size));
    if (plan->growth.refit > growth.refit && !plan->growth.requested)
        growth.refit = plan->growth.refit, wait = true; /* a drain must not be put off */
    int kept = how == DPM_AFRESH ? 0 : plan->joiner_count;
    dpm_seating seating = {0};
    int status = find_seats(job, &growth, kept, wait, &seating);
    bool ready = seating.missing <= 0;
    free(seating.loads);
    DPM_TRY(status);

    dpm_review_awaited_request(job, &growth, ready);
    plan->exact = how != DPM_BY_MORE;
    plan->size = ready ? growth.size : staying(job);
    plan->growth = growth;
    if (ready)
        plan->growth.size = 0;
    else
        plan->joiner_count = kept;
    return DPM_OK;
}

int dpm_job_resize(dpm_job *job, int size, int wait)
{
    char call[DPM_CALL_BYTES];
    snprintf(call, sizeof call, "resize(%d%s)", size, wait ? "" : ", wait=False");
    DPM_TRY(dpm_agree(job, call, 0, DPM_OK, 0));
    return dpm_aim(job, (dpm_growth){.size = size}, DPM_AFRESH, wait);
}

int dpm_await_growth(dpm_job *job)
{
    return job->plan.growth.size ? dpm_aim(job, job->plan.growth, DPM_AGAIN, true) : DPM_OK;
}

static int change_by(dpm_job *job, const char *verb, int by, int sign, const char *hosts, int wait)
{
    char call[DPM_MESSAGE_BYTES];
    snprintf(call, sizeof call, "%s(%d%s%s%s)", verb, by, wait ? "" : ", wait=False",
             hosts[0] ? ", hosts=" : "", hosts);
    DPM_TRY(dpm_agree(job, call, dpm_hash(hosts, strlen(hosts), 1), DPM_OK, 0));
    if (by < 0)
        return dpm_fail(DPM_ERR_ARGUMENT, "cannot %s by %d: the number must be 0 or more", verb,
                        by);
    int64_t size = dpm_planned_size(job) + (int64_t)sign * by;
    DPM_TRY(dpm_check_size(job, size));
    if (by == 0)
        return DPM_OK;
    /* A growth that is awaited has one set of hosts. */
    if (hosts[0] || job->plan.growth.is_confined)
        DPM_TRY(dpm_await_growth(job));
    dpm_growth growth = {.size = (int)size, .is_confined = hosts[0] != '\0'};
    return hosts[0] ? dpm_aim_at_hosts(job, growth, hosts, wait)
                    : dpm_aim(job, growth, DPM_BY_MORE, wait);
}

int dpm_job_grow(dpm_job *job, int by, const char *hosts, int wait)
{
    return change_by(job, "grow", by, 1, hosts ? hosts : "", wait);
}

int dpm_job_shrink(dpm_job *job, int by)
{
    return change_by(job, "shrink", by, -1, "", 1);
}

int dpm_check_removal(const dpm_job *job, int rank, int staying)
{
    if (job->shared.keep_root && rank == 0)
        return dpm_fail(DPM_ERR_ARGUMENT, "rank 0 cannot be removed, because keep_root is set");
    if (staying < 1)
        return dpm_fail(DPM_ERR_ARGUMENT, "cannot remove every member: one must stay");
    return DPM_OK;
}

int dpm_plan_removal(dpm_job *job, int rank)
{
    dpm_plan *plan = &job->plan;
    DPM_TRY(dpm_require_rank(job, rank));
    int id = job->processes[job->world[rank]].id;
    for (int i = 0; i < plan->leaver_count; i++)
        if (plan->leavers[i] == id)
            return DPM_OK;
    /* A size that was asked for as such stands, as long as it needs no more joiners. */
    int size = plan->size ? plan->size : job->size;
    if (!plan->size || !plan->exact || size >= staying(job))
        size--;
    DPM_TRY(dpm_check_removal(job, rank, size < staying(job) ? size : staying(job) - 1));
    DPM_TRY(make_room(job));
    plan->leavers[plan->leaver_count++] = id;
    plan->size = size;
    return DPM_OK;
}

int dpm_job_remove(dpm_job *job, const int *ranks, int count)
{
    char call[DPM_MESSAGE_BYTES + 16] = "remove([";
    size_t length = strlen(call);
    for (int i = 0; i < count && length < DPM_MESSAGE_BYTES; i++)
        length += (size_t)snprintf(call + length, 14, "%s%d", i ? ", " : "", ranks[i]);
    memcpy(call + length, "])", 3);
    size_t bytes = count > 0 ? (size_t)count * sizeof *ranks : 0;
    DPM_TRY(dpm_agree(job, call, dpm_hash(ranks, bytes, 1), DPM_OK, 0));
    int size = job->plan.size, leaver_count = job->plan.leaver_count, status = DPM_OK;
    for (int i = 0; i < count && status == DPM_OK; i++)
        status = dpm_plan_removal(job, ranks[i]);
    if (status != DPM_OK) {
        job->plan.size = size;
        job->plan.leaver_count = leaver_count;
    }
    return status;
}
