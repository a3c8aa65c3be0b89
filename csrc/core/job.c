#include "job.h"

#include "base/private_comm.h"
#include "base/wait.h"
#include "platform/connect.h"
#include "platform/hangup.h"
#include "platform/runtime.h"
#include "spawn/wrapper_shell.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

char *dpm_text_append(dpm_text **list, size_t size)
{
    while (*list)
        list = &(*list)->next;
    *list = calloc(1, sizeof **list + size);
    return *list ? (*list)->text : NULL;
}

void dpm_free_texts(dpm_text **list)
{
    while (*list) {
        dpm_text *next = (*list)->next;
        free(*list);
        *list = next;
    }
}

void dpm_warn(dpm_job *job, const char *format, ...)
{
    char text[DPM_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    char *room = dpm_text_append(&job->warnings, strlen(text) + 1);
    if (room)
        memcpy(room, text, strlen(text) + 1);
}

const char *dpm_job_warning(dpm_job *job)
{
    free(job->warning_read);
    job->warning_read = job->warnings;
    if (!job->warnings)
        return NULL;
    job->warnings = job->warnings->next;
    return job->warning_read->text;
}

int dpm_require_state(const dpm_job *job, dpm_state state, const char *call)
{
    static const char *const states[] = {"in the world", "parked", "in the middle of a change",
                                         "out of the job", "in a job that has ended"};
    if (!job)
        return dpm_fail(DPM_ERR_USAGE, "%s needs an open job", call);
    if (job->state == state)
        return DPM_OK;
    return dpm_fail(DPM_ERR_USAGE, "%s is for a process that is %s, but this one is %s", call,
                    states[state], states[job->state]);
}

int dpm_require_rank(const dpm_job *job, int rank)
{
    if (rank >= 0 && rank < job->size)
        return DPM_OK;
    return dpm_fail(DPM_ERR_ARGUMENT, "there is no rank %d: the ranks are 0 to %d", rank,
                    job->size - 1);
}

static void destroy(dpm_job *job)
{
    MPI_Comm *comms[] = {&job->comm, &job->inner, &job->pool};
    for (size_t i = 0; i < sizeof comms / sizeof *comms; i++)
        dpm_free_comm(comms[i]);
    for (int i = 0; !dpm_is_owner(job) && i < job->greeting.count; i++)
        free(job->greeting.parts[i].data);
    if (!dpm_is_owner(job))
        free(job->greeting.parts);
    dpm_votes_close(&job->votes);
    dpm_wakeup_close(&job->wakeup);
    dpm_clock_free(&job->clock);
    pthread_mutex_destroy(&job->watch.lock);
    dpm_requests_free(&job->halos.receives);
    dpm_requests_free(&job->halos.sends);
    if (job->watch.sends.count == 0)
        dpm_free_texts(&job->watch.sent);
    dpm_requests_free(&job->watch.sends);
    dpm_free_texts(&job->warnings);
    dpm_free_texts(&job->notes);
    dpm_free_texts(&job->backlog);
    free(job->warning_read);
    free((void *)job->command);
    free(job->requests);
    free(job->outside_hosts);
    free(job->plan.leavers);
    free(job->plan.joiners);
    free(job->hosts);
    free(job->transit.new_ranks);
    free(job->world);
    free(job->processes);
    free(job);
}

static int allocate(dpm_job **job)
{
    dpm_job *made = *job = calloc(1, sizeof *made);
    if (!made)
        return dpm_no_memory();
    made->state = DPM_PARKED;
    made->pool_rank = made->asker = -1;
    made->pool = made->inner = made->comm = made->parent = MPI_COMM_NULL;
    made->comm_request = MPI_REQUEST_NULL;
    made->transit.comm = made->transit.old_inner = MPI_COMM_NULL;
    pthread_mutex_init(&made->watch.lock, NULL);
    dpm_handle_hangups();
    dpm_wakeup_open(&made->wakeup);
    made->self = dpm_this_process(&made->wakeup);
    return dpm_votes_open(&made->votes);
}

static int keep_if_fine(dpm_job **job, int status)
{
    if (status != DPM_OK && *job) {
        destroy(*job);
        *job = NULL;
    }
    return status;
}

static int check_options(MPI_Comm pool, int size, dpm_leavers leavers, int keep_root)
{
    int count, options[6] = {size, (int)leavers, keep_root != 0};
    for (int i = 0; i < 3; i++)
        options[i + 3] = ~options[i];
    DPM_TRY(DPM_MPI(MPI_Allreduce(MPI_IN_PLACE, options, 6, MPI_INT, MPI_MAX, pool)));
    for (int i = 0; i < 3; i++)
        if (options[i] != ~options[i + 3])
            return dpm_fail(DPM_ERR_ARGUMENT, "the ranks gave different options for the job");
    MPI_Comm_size(pool, &count);
    if (size < 0 || size > count)
        return dpm_fail(DPM_ERR_ARGUMENT, "a world of %d cannot start among %d processes", size,
                        count);
    if ((unsigned)leavers > DPM_LEAVERS_EXIT)
        return dpm_fail(DPM_ERR_ARGUMENT, "%d is no dpm_leavers value", (int)leavers);
    return DPM_OK;
}

static int found(dpm_job *job, MPI_Comm comm, int size, dpm_leavers leavers, int keep_root,
                 int64_t wanted)
{
    int count, likeness;
    DPM_TRY(dpm_private_copy(comm, &job->pool));
    DPM_TRY(check_options(job->pool, size, leavers, keep_root));
    MPI_Comm_size(job->pool, &count);
    MPI_Comm_rank(job->pool, &job->pool_rank);
    /* The rest of a launch would wait in MPI_Finalize for those that left early. */
    MPI_Comm_compare(comm, MPI_COMM_WORLD, &likeness);
    job->shared = (dpm_shared){.leavers = leavers,
                               .keep_root = keep_root != 0,
                               .launchers_can_exit = likeness != MPI_UNEQUAL,
                               .next_id = count,
                               .process_count = count};
    job->self.id = job->pool_rank;
    job->self.has_served = size == 0 || job->pool_rank < size;
    job->self.rank = job->self.has_served ? job->pool_rank : -1;
    MPI_Comm_rank(MPI_COMM_WORLD, &job->self.launch_rank);
    snprintf(job->self.name, sizeof job->self.name, "member-%d", job->self.id);
    DPM_TRY(dpm_list_hosts(job));
    dpm_clock_model *clocks = NULL;
    job->self.clock.is_set = dpm_is_owner(job);
    int status = dpm_align_pool(job->pool, job->self.clock, &clocks);
    if (status == DPM_OK)
        job->self.clock = clocks[job->pool_rank];
    free(clocks);
    DPM_TRY(status);
    job->processes = calloc((size_t)count, sizeof *job->processes);
    if (!job->processes)
        return dpm_no_memory();
    DPM_TRY(DPM_MPI(MPI_Allgather(&job->self, sizeof job->self, MPI_BYTE, job->processes,
                                  sizeof job->self, MPI_BYTE, job->pool)));
    DPM_TRY(dpm_add_launch_hosts(job));
    DPM_TRY(dpm_set_process_limit(job, wanted));
    DPM_TRY(dpm_open_world(job));
    if (job->self.rank >= 0)
        dpm_begin_generation(job);
    return DPM_OK;
}

int dpm_job_create(MPI_Comm comm, int size, dpm_leavers leavers, int keep_root, dpm_job **job)
{
    return dpm_job_create_for(comm, size, leavers, keep_root, 0, job);
}

int dpm_job_create_for(MPI_Comm comm, int size, dpm_leavers leavers, int keep_root, int64_t wanted,
                       dpm_job **job)
{
    *job = NULL;
    dpm_configure();
    DPM_TRY(dpm_require_intracomm(comm));
    int status = allocate(job);
    if (status == DPM_OK)
        status = found(*job, comm, size, leavers, keep_root, wanted);
    return keep_if_fine(job, status);
}

int dpm_spawned(void)
{
    MPI_Comm parent = MPI_COMM_NULL;
    if (dpm_require_mpi() == DPM_OK)
        MPI_Comm_get_parent(&parent);
    return parent != MPI_COMM_NULL;
}

static int arrive(dpm_job *job)
{
    bool dismissed = false;
    MPI_Comm_get_parent(&job->parent);
    MPI_Comm_set_errhandler(job->parent, MPI_ERRORS_RETURN);
    dpm_connect_across_hosts(false);
    job->admission.across_hosts = getenv(DPM_SPAWNED_ACROSS) != NULL;
    dpm_wrapper_follow();
    dpm_prepare_for_spawns();
    dpm_allow_early_exit();
    DPM_TRY(dpm_receive_greeting(job->parent, &job->greeting, &dismissed));
    if (!dismissed)
        return DPM_OK;
    job->state = DPM_EXITED;
    return DPM_MPI(MPI_Comm_disconnect(&job->parent));
}

int dpm_job_arrive(dpm_job **job)
{
    *job = NULL;
    dpm_configure();
    DPM_TRY(dpm_require_mpi());
    if (!dpm_spawned())
        return dpm_fail(DPM_ERR_USAGE, "this process was not spawned, or has joined already");
    int status = allocate(job);
    return keep_if_fine(job, status == DPM_OK ? arrive(*job) : status);
}

static bool has_all_orders(const dpm_job *job)
{
    return !job->more_orders;
}

int dpm_job_enter(dpm_job *job, const char *problem)
{
    char port[DPM_PORT_BYTES];
    if (job->state == DPM_EXITED)
        return DPM_OK;
    DPM_TRY(dpm_await_verdict(job->parent, &job->wakeup, problem, port));
    if (!port[0]) {
        job->state = DPM_EXITED;
        return DPM_MPI(MPI_Comm_disconnect(&job->parent));
    }
    DPM_TRY(dpm_seek_admission(job, port));
    return dpm_pump_until(job, has_all_orders, true, 0);
}

int dpm_job_join(dpm_job **job)
{
    DPM_TRY(dpm_job_arrive(job));
    return keep_if_fine(job, dpm_job_enter(*job, NULL));
}

static bool is_awake(const dpm_job *job)
{
    return job->state != DPM_PARKED;
}

int dpm_job_wait(dpm_job *job, double timeout_seconds)
{
    if (!job)
        return dpm_require_state(job, DPM_PARKED, __func__);
    int status = dpm_pump_until(job, is_awake, false,
                                timeout_seconds < 0 ? 0 : dpm_seconds() + timeout_seconds);
    return status == DPM_ERR_TIMEOUT ? DPM_OK : status;
}

static bool is_over(const dpm_job *job)
{
    return job->state != DPM_ACTIVE && job->state != DPM_PARKED;
}

static void settle_last(dpm_job *job)
{
    job->verdict = dpm_settle(job, "the end of the job");
    snprintf(job->verdict_reason, sizeof job->verdict_reason, "%s", dpm_error_message());
}

/* A member that has failed before the world's first vote waits for the others in a vote. */
static bool is_over_or_stopped(const dpm_job *job)
{
    return is_over(job) || (job->state == DPM_ACTIVE && !job->votes.settled &&
                            dpm_job_watch((dpm_job *)job) != DPM_OK);
}

int dpm_job_end(dpm_job *job)
{
    if (job->state == DPM_ACTIVE) {
        dpm_give_up_requests(job, true);
        DPM_TRY(dpm_propose(job, &(dpm_order){.kind = DPM_PROPOSE_CLOSE, .asker = job->self.id}));
    }
    DPM_TRY(dpm_pump_until(job, is_over_or_stopped, true, 0));
    if (!is_over(job))
        settle_last(job);
    DPM_TRY(dpm_pump_until(job, is_over, true, 0));
    if (job->state == DPM_MOVING)
        return dpm_fail(DPM_ERR_USAGE, "the job was closed in the middle of a change");
    return DPM_OK;
}

static int disband(dpm_job *job)
{
    for (int i = 0; i < job->shared.process_count; i++)
        if (job->processes[i].launch_rank < 0 && i != job->pool_rank &&
            job->processes[i].site == job->self.site && job->self.launch_rank >= 0)
            dpm_note_departure(job->processes[i].pid);
    DPM_TRY(DPM_MPI(MPI_Barrier(job->pool)));
    dpm_dismiss_batch(job);
    if (job->comm != MPI_COMM_NULL)
        dpm_drop_strays(job->comm, NULL);
    return DPM_OK;
}

int dpm_job_close(dpm_job **job)
{
    dpm_job *closing = *job;
    if (!closing)
        return DPM_OK;
    *job = NULL;
    bool has_voted = closing->votes.used || (closing->halos.are_used && !closing->is_by_notice);
    if (closing->state == DPM_ACTIVE && has_voted && !closing->votes.settled)
        settle_last(closing);
    dpm_close_pace(closing);
    int status = dpm_job_end(closing), verdict = closing->verdict;
    char reason[DPM_MESSAGE_BYTES];
    memcpy(reason, closing->verdict_reason, sizeof reason);
    if (closing->state == DPM_EXITED)
        dpm_note_own_departure();
    if (status == DPM_OK && closing->state == DPM_ENDED)
        status = disband(closing);
    dpm_watch_stop(closing);
    /* Nobody can read these once the job is freed. */
    for (const char *text; (text = dpm_job_warning(closing));)
        fprintf(stderr, "dpm: %s\n", text);
    if (!closing->batch && !closing->admission.started) /* or a thread still uses the job */
        destroy(closing);
    if (verdict == DPM_OK)
        return status;
    if (status == DPM_OK)
        return dpm_fail(verdict, "%s", reason);
    return dpm_fail(status, "%s. Before that: %s", dpm_error_message(), reason);
}

dpm_state dpm_job_state(const dpm_job *job)
{
    return job ? job->state : DPM_ENDED;
}

MPI_Comm dpm_job_comm(const dpm_job *job)
{
    return job && dpm_finish_world((dpm_job *)job) == DPM_OK ? job->comm : MPI_COMM_NULL;
}

int dpm_job_rank(const dpm_job *job)
{
    return job ? job->self.rank : -1;
}

int dpm_job_size(const dpm_job *job)
{
    return job ? job->size : 0;
}

int dpm_job_generation(const dpm_job *job)
{
    return job ? job->shared.generation : 0;
}

int dpm_job_id(const dpm_job *job)
{
    return job ? job->self.id : -1;
}

int dpm_job_member(const dpm_job *job, int rank, dpm_member *member)
{
    if (!job)
        return dpm_require_state(job, DPM_ACTIVE, __func__);
    DPM_TRY(dpm_require_rank(job, rank));
    const dpm_process *process = &job->processes[job->world[rank]];
    *member = (dpm_member){process->id, rank, process->pid, process->name, process->host};
    return DPM_OK;
}

double dpm_job_now(dpm_job *job)
{
    return job->clock ? dpm_clock_now(job->clock)
                      : dpm_model_time(&job->self.clock, dpm_read_source((dpm_source){0}));
}

dpm_clock *dpm_job_clock(dpm_job *job)
{
    if (job && !job->clock)
        job->clock = dpm_new_clock((dpm_source){0}, job->self.clock);
    if (!job || !job->clock)
        return NULL;
    if (job->clock_generation != job->shared.generation + 1 && job->size > 0) {
        dpm_clock_peer *peers = dpm_resize_peers(job->clock, job->size);
        if (!peers)
            return NULL;
        for (int rank = 0; rank < job->size; rank++) {
            const dpm_process *process = &job->processes[job->world[rank]];
            peers[rank] = (dpm_clock_peer){.model = process->clock, .pid = process->pid};
            memcpy(peers[rank].host, process->host, sizeof peers[rank].host);
        }
        job->clock_generation = job->shared.generation + 1;
    }
    job->clock->users++;
    return job->clock;
}
