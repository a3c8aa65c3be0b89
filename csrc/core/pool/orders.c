/* Any process may propose; the owner alone gives orders. MPI keeps one sender's messages in order,
 * so every process sees the same changes in the same order.
 *
 * The owner sends an order to the first process of each host, which hands it on to the rest there.
 * The world's rank 0 always has it from the owner, in order with what is for it alone. */
#include "base/wait.h"
#include "job.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

static int send_to(dpm_job *job, const dpm_order *order, const int *peers, int count, int tag)
{
    size_t size = sizeof *order + order->list_bytes;
    char *packed = malloc(size);
    if (!packed)
        return dpm_no_memory();
    memcpy(packed, order, sizeof *order);
    if (order->list_bytes)
        memcpy(packed + sizeof *order, order->list, order->list_bytes);
    dpm_requests sends = {0};
    int status = DPM_OK;
    for (int i = 0; i < count && status == DPM_OK; i++) {
        MPI_Request *request = dpm_requests_add(&sends);
        status =
            request
                ? DPM_MPI(MPI_Isend(packed, (int)size, MPI_BYTE, peers[i], tag, job->pool, request))
                : dpm_no_memory();
    }
    for (int i = 0; i < count; i++)
        dpm_wake(&job->wakeup, &job->self, &job->processes[peers[i]]);
    if (status == DPM_OK)
        status = dpm_requests_finish(&sends);
    dpm_requests_free(&sends);
    free(packed);
    return status;
}

static int source_of_orders(const dpm_job *job, int pool_rank)
{
    int first = job->hosts[job->processes[pool_rank].site].first_process;
    return first == pool_rank || job->processes[pool_rank].rank == 0 ? DPM_OWNER : first;
}

static int spread(dpm_job *job, const dpm_order *order)
{
    if (job->hosts[job->self.site].first_process != job->pool_rank)
        return DPM_OK;
    int count = 0, *peers = malloc((size_t)job->shared.process_count * sizeof *peers);
    if (!peers)
        return dpm_no_memory();
    for (int peer = job->pool_rank + 1; peer < job->shared.process_count; peer++)
        if (source_of_orders(job, peer) == job->pool_rank)
            peers[count++] = peer;
    int status = send_to(job, order, peers, count, DPM_TAG_ORDER);
    free(peers);
    return status;
}

int dpm_propose(dpm_job *job, const dpm_order *proposal)
{
    if (dpm_is_owner(job))
        return dpm_serve(job, proposal);
    job->proposal_balance++;
    return send_to(job, proposal, &(int){DPM_OWNER}, 1, DPM_TAG_PROPOSAL);
}

int dpm_send_note(dpm_job *job, const void *data, size_t size)
{
    dpm_order note = {.kind = DPM_NOTE, .list = data, .list_bytes = size};
    return dpm_is_owner(job) ? send_to(job, &note, job->world, 1, DPM_TAG_ORDER)
                             : dpm_propose(job, &note);
}

static int keep_note(dpm_job *job, const dpm_order *note)
{
    char *room = dpm_text_append(&job->notes, sizeof note->list_bytes + note->list_bytes);
    if (!room)
        return dpm_no_memory();
    memcpy(room, &note->list_bytes, sizeof note->list_bytes);
    memcpy(room + sizeof note->list_bytes, note->list, note->list_bytes);
    return DPM_OK;
}

static void settle_slots(dpm_job *job, const dpm_order *order, const dpm_assignment *roles,
                         int count)
{
    if (order->growth.refit != DPM_KEEP_HOSTS && !order->growth.size) {
        for (int site = 0; site < job->shared.host_count; site++)
            job->hosts[site].slots = job->hosts[site].planned;
        job->shared.ticket = order->growth.ticket;
    }
    for (int i = 0; i < count; i++) {
        const dpm_process *process = &job->processes[roles[i].pool_rank];
        dpm_host *host = &job->hosts[process->site];
        host->is_spent |= roles[i].role == DPM_EXITS && process->launch_rank >= 0 &&
                          process->site != job->processes[DPM_OWNER].site;
        if (roles[i].role == DPM_JOINS && host->slots == 0) /* it was asked for by name */
            host->slots = 1;
    }
}

static int obey_change(dpm_job *job, const dpm_order *order)
{
    /* A ring that was not heard would keep a leaver spinning beside those who stay. */
    dpm_wakeup_sleep(&job->wakeup, 0);
    dpm_clear_plan(job, order->growth);
    const dpm_role_run *runs = order->list;
    dpm_assignment *roles = malloc((size_t)job->shared.process_count * sizeof *roles);
    if (!roles)
        return dpm_no_memory();
    int count = 0;
    for (size_t i = 0; i < order->list_bytes / sizeof *runs; i++)
        for (int j = 0; j < runs[i].count; j++)
            roles[count++] = (dpm_assignment){runs[i].first + j, runs[i].role};
    settle_slots(job, order, roles, count);
    int status = dpm_reassign(job, roles, count, order->by_notice);
    free(roles);
    DPM_TRY(status);
    return order->by_notice && job->state == DPM_MOVING ? dpm_job_commit(job, NULL) : DPM_OK;
}

int dpm_obey(dpm_job *job, const dpm_order *order)
{
    if (order->kind != DPM_ORDER_NEWS)
        DPM_TRY(spread(job, order));
    job->has_news = order->kind == DPM_ORDER_NEWS;
    job->news_sent = false;
    job->is_by_notice |= order->by_notice != 0;
    job->more_orders = order->by_notice && order->kind != DPM_ORDER_CHANGE;
    if (order->kind == DPM_ORDER_CONNECT) {
        if (order->by_notice)
            DPM_TRY(dpm_flush_proposals(job));
        return dpm_start_admission(job, !order->wait);
    }
    if (order->kind == DPM_ORDER_ADMIT)
        return dpm_finish_admission(job);
    if (order->kind == DPM_ORDER_END)
        job->state = DPM_ENDED;
    if (order->kind == DPM_ORDER_HOSTS)
        dpm_copy_host_plans(job, order->list);
    else if (order->kind != DPM_ORDER_CHANGE && order->kind != DPM_ORDER_ANSWER)
        return DPM_OK;
    if (order->asker == job->asker) {
        job->asker = -1;
        job->answer = order->status;
        if (order->status != DPM_OK)
            dpm_set_message("%s", (const char *)order->list);
    }
    return order->kind == DPM_ORDER_CHANGE ? obey_change(job, order) : DPM_OK;
}

/* Move a message that has come for this process to the end of the backlog. */
static int receive(dpm_job *job, bool *found)
{
    dpm_expected expected = {
        .comm = job->pool, source_of_orders(job, job->pool_rank), DPM_TAG_ORDER};
    if (dpm_is_owner(job))
        expected = (dpm_expected){.comm = job->pool, MPI_ANY_SOURCE, DPM_TAG_PROPOSAL};
    DPM_TRY(dpm_test_arrival(&expected, found));
    if (!*found)
        return DPM_OK;
    int size = 0;
    MPI_Get_count(&expected.status, MPI_BYTE, &size);
    char *room = dpm_text_append(&job->backlog, (size_t)size);
    if (!room)
        return dpm_no_memory();
    job->proposal_balance -= dpm_is_owner(job);
    return DPM_MPI(MPI_Recv(room, size, MPI_BYTE, expected.status.MPI_SOURCE, expected.tag,
                            job->pool, MPI_STATUS_IGNORE));
}

/* A parked owner is in no vote, so it tells the world's rank 0 of a spawn. */
static int send_news(dpm_job *job)
{
    if (job->state != DPM_PARKED || job->news_sent || !dpm_tend_spawns(job))
        return DPM_OK;
    job->news_sent = true;
    return send_to(job, &(dpm_order){.kind = DPM_ORDER_NEWS}, job->world, 1, DPM_TAG_ORDER);
}

int dpm_pump(dpm_job *job, bool *handled)
{
    *handled = job->backlog != NULL;
    if (!*handled)
        DPM_TRY(receive(job, handled));
    if (!job->backlog)
        return dpm_is_owner(job) ? send_news(job) : DPM_OK;
    dpm_text *message = job->backlog;
    job->backlog = message->next;
    dpm_order order;
    memcpy(&order, message->text, sizeof order);
    order.list = message->text + sizeof order;
    int status = order.kind == DPM_NOTE ? keep_note(job, &order)
                 : dpm_is_owner(job)    ? dpm_serve(job, &order)
                                        : dpm_obey(job, &order);
    free(message);
    return status;
}

typedef struct {
    dpm_job *job;
    bool (*until)(const dpm_job *);
} pumping;

static int test_pumped(void *subject, bool *done)
{
    pumping *goal = subject;
    for (bool handled = true; !(*done = goal->until(goal->job)) && handled;)
        DPM_TRY(dpm_pump(goal->job, &handled));
    return DPM_OK;
}

/* When a spawned process dies, Open MPI 4 ends all the others but leaves a
 * singleton owner waiting. So watching one of them is enough. */
static int check_spawned_live(void *subject)
{
    const dpm_job *job = subject;
    const dpm_process *last = &job->processes[job->shared.process_count - 1];
    if (last->launch_rank >= 0 || last->site != job->self.site || kill(last->pid, 0) == 0 ||
        errno != ESRCH)
        return DPM_OK;
    return dpm_fail(DPM_ERR_LOST, "%s (pid %d) has died", last->name, last->pid);
}

int dpm_pump_until(dpm_job *job, bool (*until)(const dpm_job *), bool soon, double deadline)
{
    if (until(job))
        return DPM_OK;
    pumping goal = {job, until};
    const dpm_process *sender =
        &job->processes[dpm_is_owner(job) ? job->world[0] : source_of_orders(job, job->pool_rank)];
    bool is_near = job->wakeup.socket >= 0 && sender->site == job->self.site;
    return dpm_wait(&(dpm_waiting){.test = test_pumped,
                                   .subject = &goal,
                                   .patience = soon ? DPM_DOZE : DPM_SLEEP,
                                   .deadline = deadline,
                                   .wakeup = &job->wakeup,
                                   .check = dpm_is_owner(job) ? check_spawned_live : NULL,
                                   .guard = job,
                                   .will_be_rung = is_near});
}

static bool is_answered(const dpm_job *job)
{
    return job->asker < 0 || job->state == DPM_EXITED || job->state == DPM_ENDED;
}

int dpm_consult(dpm_job *job, const dpm_order *proposal)
{
    job->asker = proposal->asker;
    job->answer = DPM_OK;
    if (proposal->asker == job->self.id)
        DPM_TRY(dpm_propose(job, proposal));
    DPM_TRY(dpm_pump_until(job, is_answered, true, 0));
    return job->answer;
}

int dpm_flush_proposals(dpm_job *job)
{
    /* Those who have not polled yet may be long, so this is also where to nap. */
    int in_flight = 0;
    MPI_Request request;
    DPM_TRY(DPM_MPI(MPI_Iallreduce(&job->proposal_balance, &in_flight, 1, MPI_INT, MPI_SUM,
                                   job->pool, &request)));
    DPM_TRY(dpm_wait(
        &(dpm_waiting){.test = dpm_test_request, .subject = &request, .patience = DPM_DOZE}));
    for (bool found = false; dpm_is_owner(job) && in_flight > 0; in_flight -= found)
        DPM_TRY(receive(job, &found));
    job->proposal_balance = 0;
    return DPM_OK;
}
