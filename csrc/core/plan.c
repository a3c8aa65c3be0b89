/* The next change. All members hold the same plan, because they alter it only in
 * collective calls and after votes. */
#include "job.h"
#include "wait.h"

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

static int planned_size(const dpm_job *job)
{
    if (job->plan.awaited.size)
        return job->plan.awaited.size;
    return job->plan.size ? job->plan.size : job->size;
}

bool dpm_change_is_due(const dpm_job *job)
{
    return job->plan.size && (job->plan.size != job->size || job->plan.leaver_count > 0);
}

void dpm_job_limit_size(dpm_job *job, int size, const char *reason)
{
    if (!job || size >= job->plan.limit)
        return;
    job->plan.limit = size;
    snprintf(job->plan.limit_reason, sizeof job->plan.limit_reason, "%s", reason ? reason : "");
}

static int check_size(const dpm_job *job, int64_t size)
{
    if (size < 1)
        return dpm_fail(DPM_ERR_ARGUMENT, "the world needs at least 1 member, not %lld",
                        (long long)size);
    if (size > job->plan.limit)
        return dpm_fail(DPM_ERR_ARGUMENT, "the world cannot have %lld members, only %d: %s",
                        (long long)size, job->plan.limit, job->plan.limit_reason);
    return DPM_OK;
}

static int check_hosts(const dpm_job *job, const char *hosts)
{
    if (strlen(hosts) >= DPM_HOST_BYTES)
        return dpm_fail(DPM_ERR_ARGUMENT, "the list of hosts is over %d bytes", DPM_HOST_BYTES - 1);
    for (size_t length = 0; *hosts; hosts += length + (hosts[length] == ',')) {
        char host[DPM_HOST_BYTES];
        length = strcspn(hosts, ",");
        snprintf(host, sizeof host, "%.*s", (int)length, hosts);
        int i = 0;
        while (i < job->shared.process_count && strcmp(job->processes[i].host, host) != 0)
            i++;
        /* Open MPI can kill a job that spawns on a host it was not launched with. */
        if (i == job->shared.process_count)
            return dpm_fail(DPM_ERR_SPAWN,
                            "the job has no process on host '%s', so it cannot "
                            "grow there; its owner is on '%s'",
                            host, job->processes[DPM_OWNER].host);
    }
    return DPM_OK;
}

static int ask_for_spares(dpm_job *job, int count, bool wait, const dpm_growth *growth)
{
    double started = dpm_seconds();
    int status = dpm_consult(job, &(dpm_order){.kind = DPM_PROPOSE_SPARES,
                                               .asker = dpm_world_asker(job),
                                               .size = count,
                                               .wait = wait,
                                               .awaited = *growth});
    if (status == DPM_OK && count > 0)
        job->stall_seconds += dpm_seconds() - started;
    return status;
}

static void answer(dpm_job *job, dpm_request request, int status, const char *outcome,
                   const char *reason)
{
    if (request.is_outside) {
        job->reply.status = status;
        snprintf(job->reply.text, sizeof job->reply.text, "the resize to %d %s%.8000s",
                 request.value, outcome, reason);
    } else if (request.is_removal) {
        dpm_warn(job, "the request to remove the member with id %d %s%s", request.value, outcome,
                 reason);
    } else {
        dpm_warn(job, "request_resize(%d) %s%s", request.value, outcome, reason);
    }
}

static void refuse(dpm_job *job, dpm_request request, int status)
{
    answer(job, request, status, "was refused: ", dpm_error_message());
}

static void supersede(dpm_job *job, dpm_request request, int size)
{
    char number[16];
    snprintf(number, sizeof number, "%d", size);
    answer(job, request, DPM_OK, "was superseded by a resize to ", number);
}

/* Replace the planned size. An error leaves the plan as it was. */
static int aim(dpm_job *job, dpm_growth growth, bool exact, bool wait)
{
    DPM_TRY(check_size(job, growth.size));
    int joiners = growth.size - staying(job);
    if (joiners > dpm_count_parked(job, growth.hosts))
        DPM_TRY(ask_for_spares(job, joiners, wait, &growth));
    bool ready = joiners <= dpm_count_parked(job, growth.hosts);

    dpm_request *own = &job->awaited_request;
    if (own->value && own->value != growth.size)
        supersede(job, *own, growth.size);
    if (ready || own->value != growth.size)
        own->value = 0;
    job->plan.exact = exact;
    job->plan.size = ready ? growth.size : staying(job);
    job->plan.awaited = growth;
    if (ready)
        job->plan.awaited.size = 0;
    return DPM_OK;
}

int dpm_job_resize(dpm_job *job, int size, int wait)
{
    char call[DPM_CALL_BYTES];
    snprintf(call, sizeof call, "resize(%d%s)", size, wait ? "" : ", wait=False");
    DPM_TRY(dpm_agree(job, call, 0, DPM_OK, 0));
    return aim(job, (dpm_growth){.size = size}, true, wait);
}

static int change_by(dpm_job *job, const char *verb, int by, int sign, const char *hosts, int wait)
{
    char call[DPM_CALL_BYTES];
    snprintf(call, sizeof call, "%s(%d%s%s%s)", verb, by, wait ? "" : ", wait=False",
             hosts[0] ? ", hosts=" : "", hosts);
    DPM_TRY(dpm_agree(job, call, dpm_hash(hosts, strlen(hosts), 1), DPM_OK, 0));
    if (by < 0)
        return dpm_fail(DPM_ERR_ARGUMENT, "cannot %s by %d: the number must be 0 or more", verb,
                        by);
    DPM_TRY(check_hosts(job, hosts));
    int64_t size = planned_size(job) + (int64_t)sign * by;
    DPM_TRY(check_size(job, size));
    dpm_growth growth = {.size = (int)size};
    snprintf(growth.hosts, sizeof growth.hosts, "%s", hosts);
    return by == 0 ? DPM_OK : aim(job, growth, false, wait);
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

static int plan_removal(dpm_job *job, int rank)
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
    int *leavers = realloc(plan->leavers, (size_t)job->size * sizeof *leavers);
    if (!leavers)
        return dpm_no_memory();
    plan->leavers = leavers;
    plan->leavers[plan->leaver_count++] = id;
    plan->size = size;
    return DPM_OK;
}

int dpm_job_remove(dpm_job *job, const int *ranks, int count)
{
    char call[DPM_CALL_BYTES + 16] = "remove([";
    size_t length = strlen(call);
    for (int i = 0; i < count && length < DPM_CALL_BYTES; i++)
        length += (size_t)snprintf(call + length, 14, "%s%d", i ? ", " : "", ranks[i]);
    memcpy(call + length, "])", 3);
    size_t bytes = count > 0 ? (size_t)count * sizeof *ranks : 0;
    DPM_TRY(dpm_agree(job, call, dpm_hash(ranks, bytes, 1), DPM_OK, 0));
    int size = job->plan.size, leaver_count = job->plan.leaver_count, status = DPM_OK;
    for (int i = 0; i < count && status == DPM_OK; i++)
        status = plan_removal(job, ranks[i]);
    if (status != DPM_OK) {
        job->plan.size = size;
        job->plan.leaver_count = leaver_count;
    }
    return status;
}

static int queue(dpm_job *job, dpm_request request)
{
    dpm_request *requests =
        realloc(job->requests, (size_t)(job->request_count + 1) * sizeof *requests);
    if (!requests)
        return dpm_no_memory();
    job->requests = requests;
    job->requests[job->request_count++] = request;
    return DPM_OK;
}

int dpm_job_request_resize(dpm_job *job, int size)
{
    DPM_TRY(dpm_require_member(job, "request_resize"));
    if (size < 1)
        return check_size(job, size);
    return queue(job, (dpm_request){.value = size});
}

int dpm_job_request_remove(dpm_job *job, int rank)
{
    DPM_TRY(dpm_require_member(job, "request_remove"));
    DPM_TRY(dpm_require_rank(job, rank));
    return queue(job,
                 (dpm_request){.is_removal = true, .value = job->processes[job->world[rank]].id});
}

int dpm_pass_on_request(dpm_job *job, int size)
{
    return queue(job, (dpm_request){.value = size, .is_outside = true});
}

void dpm_drop_outside_requests(dpm_job *job)
{
    int kept = 0;
    for (int i = 0; i < job->request_count; i++)
        if (!job->requests[i].is_outside)
            job->requests[kept++] = job->requests[i];
    job->request_count = kept;
}

/* Removals first, then the last resize. The caller's are own_start to own_end. */
static int weigh(dpm_job *job, const dpm_request *requests, int count, int own_start, int own_end)
{
    int winner = job->plan.size != job->size && job->plan.leaver_count == 0 ? job->plan.size : 0;
    bool decided = winner != 0; /* the members' joint call in this step comes first */
    for (int i = 0; i < count; i++) {
        int pool_rank = requests[i].is_removal ? dpm_pool_rank_of(job, requests[i].value) : -1;
        if (pool_rank >= 0 && job->processes[pool_rank].rank >= 0 &&
            plan_removal(job, job->processes[pool_rank].rank) != DPM_OK && i >= own_start &&
            i < own_end)
            refuse(job, requests[i], DPM_ERR_ARGUMENT);
    }
    for (int i = count - 1; i >= 0; i--) {
        int size = requests[i].value, status = DPM_OK;
        if (requests[i].is_removal)
            continue;
        if (!decided)
            status = aim(job, (dpm_growth){.size = size, .requested = true}, true, false);
        if (status != DPM_OK && status != DPM_ERR_ARGUMENT && status != DPM_ERR_SPAWN)
            return status;
        if (!decided && status == DPM_OK) {
            decided = true;
            winner = size;
        }
        if (i < own_start || i >= own_end)
            continue;
        if (status != DPM_OK)
            refuse(job, requests[i], status);
        else if (size != winner)
            supersede(job, requests[i], winner);
        else if (job->plan.awaited.size)
            job->awaited_request = requests[i];
    }
    return DPM_OK;
}

static int gather_requests(dpm_job *job, int *bytes, int *offsets)
{
    int own = job->request_count * (int)sizeof(dpm_request), total = 0;
    DPM_TRY(DPM_MPI(MPI_Allgather(&own, 1, MPI_INT, bytes, 1, MPI_INT, job->inner)));
    for (int rank = 0; rank < job->size; total += bytes[rank++])
        offsets[rank] = total;
    dpm_request *all = malloc((size_t)total + 1);
    if (!all)
        return dpm_no_memory();
    int status = DPM_MPI(
        MPI_Allgatherv(job->requests, own, MPI_BYTE, all, bytes, offsets, MPI_BYTE, job->inner));
    int start = offsets[job->self.rank] / (int)sizeof *all, end = start + job->request_count;
    job->request_count = 0;
    if (status == DPM_OK)
        status = weigh(job, all, total / (int)sizeof *all, start, end);
    free(all);
    return status;
}

static int hear_of_spawn(dpm_job *job, bool wait)
{
    dpm_growth awaited = job->plan.awaited;
    int joiners = awaited.size - staying(job);
    if (joiners <= dpm_count_parked(job, awaited.hosts))
        DPM_TRY(ask_for_spares(job, 0, false, &awaited));
    int status = awaited.size ? aim(job, awaited, true, wait) : DPM_OK;
    if (status != DPM_ERR_ARGUMENT && status != DPM_ERR_SPAWN)
        return status;
    job->plan.awaited.size = 0;
    job->stall_seconds = 0;
    if (job->awaited_request.value)
        refuse(job, job->awaited_request, status);
    job->awaited_request.value = 0;
    return awaited.requested ? DPM_OK : status;
}

int dpm_update_plan(dpm_job *job, int flags)
{
    DPM_TRY(dpm_agree(job, "the answer to a request", 0, DPM_OK, 0));
    if (flags & DPM_VOTE_REQUESTS) {
        int *scratch = malloc(2 * (size_t)job->size * sizeof *scratch);
        int status = scratch ? gather_requests(job, scratch, scratch + job->size) : dpm_no_memory();
        free(scratch);
        DPM_TRY(status);
    }
    return flags & DPM_VOTE_NEWS ? hear_of_spawn(job, false) : DPM_OK;
}

int dpm_complete_plan(dpm_job *job)
{
    DPM_TRY(dpm_update_plan(job, DPM_VOTE_REQUESTS));
    return job->plan.awaited.size ? hear_of_spawn(job, true) : DPM_OK;
}

void dpm_give_up_requests(dpm_job *job, bool ending)
{
    const char *reason = ending ? "the job had no more steps" : "its member left the world";
    bool quiet = job->watch.broken != DPM_OK;
    dpm_drop_outside_requests(job);
    if (job->awaited_request.is_outside)
        job->awaited_request.value = 0;
    for (int i = 0; i < job->request_count && !quiet; i++) {
        dpm_request request = job->requests[i];
        int pool_rank = request.is_removal && job->pool != MPI_COMM_NULL
                            ? dpm_pool_rank_of(job, request.value)
                            : -1;
        if (request.is_removal ? pool_rank >= 0 && job->processes[pool_rank].rank >= 0
                               : request.value != job->size)
            answer(job, request, DPM_OK, "came too late: ", reason);
    }
    if (ending && !quiet && job->awaited_request.value)
        answer(job, job->awaited_request, DPM_OK, "came too late: ", reason);
    bool planned =
        dpm_change_is_due(job) || (job->plan.awaited.size && !job->plan.awaited.requested);
    if (ending && !quiet && planned && job->self.rank == 0)
        dpm_warn(job, "the resize to %d came too late: %s", planned_size(job), reason);
    job->request_count = job->awaited_request.value = 0;
    if (ending)
        job->plan.size = job->plan.awaited.size = 0;
}
