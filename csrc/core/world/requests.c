/* What one member asks for, and what it passes on from outside the job. The members learn of it
 * at a vote, and make it their plan. Every request that is not applied gets an answer. */
#include "job.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void answer(dpm_job *job, dpm_request request, int status, const char *outcome,
                   const char *reason)
{
    if (request.is_outside) {
        char size[16] = "";
        if (request.value)
            snprintf(size, sizeof size, " to %d", request.value);
        job->reply.status = status;
        snprintf(job->reply.text, sizeof job->reply.text, "the resize%s %s%.8000s", size, outcome,
                 reason);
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

void dpm_review_awaited_request(dpm_job *job, const dpm_growth *growth, bool ready)
{
    dpm_request *own = &job->awaited_request;
    bool stands = own->value == growth->size &&
                  (own->refit == DPM_KEEP_HOSTS || own->ticket == growth->ticket);
    if (own->value && !stands)
        supersede(job, *own, growth->size);
    if (ready || !stands)
        own->value = 0;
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
        return dpm_check_size(job, size);
    return queue(job, (dpm_request){.value = size});
}

int dpm_job_request_remove(dpm_job *job, int rank)
{
    DPM_TRY(dpm_require_member(job, "request_remove"));
    DPM_TRY(dpm_require_rank(job, rank));
    return queue(job,
                 (dpm_request){.is_removal = true, .value = job->processes[job->world[rank]].id});
}

int dpm_pass_on_request(dpm_job *job, dpm_growth growth, const char *hosts)
{
    dpm_drop_outside_requests(job);
    free(job->outside_hosts);
    job->outside_hosts = strdup(hosts);
    if (!job->outside_hosts)
        return dpm_no_memory();
    return queue(job, (dpm_request){.value = growth.size,
                                    .is_outside = true,
                                    .refit = growth.refit,
                                    .ticket = growth.ticket,
                                    .host_bytes = (int)strlen(hosts) + 1});
}

void dpm_drop_outside_requests(dpm_job *job)
{
    int kept = 0;
    for (int i = 0; i < job->request_count; i++)
        if (!job->requests[i].is_outside)
            job->requests[kept++] = job->requests[i];
    job->request_count = kept;
}

static int grant(dpm_job *job, dpm_request request)
{
    dpm_growth growth = {
        .size = request.value, .requested = true, .refit = request.refit, .ticket = request.ticket};
    if (request.refit == DPM_KEEP_HOSTS)
        return dpm_aim(job, growth, DPM_AFRESH, false);
    int asker = job->processes[dpm_pool_rank_of(job, dpm_world_asker(job))].rank;
    char *hosts = malloc((size_t)request.host_bytes);
    if (!hosts)
        return dpm_no_memory();
    if (job->self.rank == asker)
        memcpy(hosts, job->outside_hosts, (size_t)request.host_bytes);
    int status = dpm_broadcast(hosts, (size_t)request.host_bytes, asker, job->inner);
    if (status == DPM_OK)
        status = dpm_aim_at_hosts(job, growth, hosts, false);
    free(hosts);
    return status;
}

/* Removals first, then the last resize. The caller's are own_start to own_end. */
static int weigh(dpm_job *job, const dpm_request *requests, int count, int own_start, int own_end)
{
    int winner = job->plan.size != job->size && job->plan.leaver_count == 0 ? job->plan.size : 0;
    if (job->plan.growth.refit != DPM_KEEP_HOSTS && !job->plan.growth.requested)
        winner = dpm_planned_size(job);
    bool decided = winner != 0; /* the members' joint call in this step comes first */
    for (int i = 0; i < count; i++) {
        int pool_rank = requests[i].is_removal ? dpm_pool_rank_of(job, requests[i].value) : -1;
        if (pool_rank >= 0 && job->processes[pool_rank].rank >= 0 &&
            dpm_plan_removal(job, job->processes[pool_rank].rank) != DPM_OK && i >= own_start &&
            i < own_end)
            refuse(job, requests[i], DPM_ERR_ARGUMENT);
    }
    for (int i = count - 1; i >= 0; i--) {
        int size = requests[i].value, status = DPM_OK;
        if (requests[i].is_removal)
            continue;
        if (!decided)
            status = grant(job, requests[i]);
        if (status != DPM_OK && status != DPM_ERR_ARGUMENT && status != DPM_ERR_SPAWN)
            return status;
        bool is_granted = !decided && status == DPM_OK;
        if (is_granted) {
            decided = true;
            winner = dpm_planned_size(job);
        }
        if (i < own_start || i >= own_end)
            continue;
        if (status != DPM_OK)
            refuse(job, requests[i], status);
        else if (!is_granted && (size != winner || requests[i].refit != DPM_KEEP_HOSTS))
            supersede(job, requests[i], winner);
        else if (job->plan.growth.size) {
            job->awaited_request = requests[i];
            job->awaited_request.value = winner;
        }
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
    dpm_growth awaited = job->plan.growth;
    dpm_seating seating = {0};
    int status = awaited.size ? dpm_seat(job, &awaited, job->plan.joiner_count, &seating) : DPM_OK;
    free(seating.loads);
    DPM_TRY(status);
    if (seating.missing <= 0) /* or else aiming asks */
        DPM_TRY(dpm_ask_for_spares(job, NULL, false));
    status = awaited.size ? dpm_aim(job, awaited, DPM_AGAIN, wait) : DPM_OK;
    if (status != DPM_ERR_ARGUMENT && status != DPM_ERR_SPAWN)
        return status;
    job->plan.growth = (dpm_growth){0};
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
    return job->plan.growth.size ? hear_of_spawn(job, true) : DPM_OK;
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
    bool planned = dpm_change_is_due(job) || (job->plan.growth.size && !job->plan.growth.requested);
    if (ending && !quiet && planned && job->self.rank == 0)
        dpm_warn(job, "the resize to %d came too late: %s", dpm_planned_size(job), reason);
    job->request_count = job->awaited_request.value = 0;
    if (ending)
        dpm_clear_plan(job, (dpm_growth){0});
}
