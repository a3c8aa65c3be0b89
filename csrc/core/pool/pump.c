/* Asking the owner, and acting on the messages that come to this process. */
#include "base/wait.h"
#include "pool/private.h"

#include <errno.h>
#include <signal.h>
#include <string.h>

int dpm_send_request(dpm_pool *pool, const dpm_pool_message *request)
{
    if (dpm_is_owner(pool))
        return dpm_serve(pool, request);
    pool->request_balance++;
    return dpm_send_to(pool, request, &(int){DPM_OWNER}, 1, DPM_TAG_REQUEST);
}

int dpm_send_note(dpm_pool *pool, const void *data, size_t size)
{
    dpm_pool_message note = {.kind = DPM_NOTE, .list = data, .list_bytes = size};
    return dpm_is_owner(pool) ? dpm_send_to(pool, &note, pool->table.members, 1, DPM_TAG_ORDER)
                              : dpm_send_request(pool, &note);
}

/* A parked owner is in no vote, so it tells the world's rank 0 of a spawn. */
static int send_news(dpm_pool *pool)
{
    if (pool->self.rank >= 0 || pool->news_sent || !dpm_tend_spawns(pool))
        return DPM_OK;
    pool->news_sent = true;
    return dpm_send_to(pool, &(dpm_pool_message){.kind = DPM_ORDER_NEWS}, pool->table.members, 1,
                       DPM_TAG_ORDER);
}

int dpm_pump(dpm_pool *pool, bool *handled)
{
    *handled = pool->backlog.first != NULL;
    if (!*handled)
        DPM_TRY(dpm_receive(pool, handled));
    const dpm_item *packed = dpm_queue_take(&pool->backlog);
    if (!packed)
        return dpm_is_owner(pool) ? send_news(pool) : DPM_OK;
    dpm_pool_message message;
    memcpy(&message, packed->data, sizeof message);
    message.list = packed->data + sizeof message;
    if (message.kind == DPM_NOTE)
        return dpm_queue_add(&pool->notes, message.list, message.list_bytes) ? DPM_OK
                                                                             : dpm_no_memory();
    return dpm_is_owner(pool) ? dpm_serve(pool, &message) : dpm_obey(pool, &message);
}

typedef struct {
    dpm_pool *pool;
    bool (*until)(void *);
    void *subject;
} pumping;

static int test_pumped(void *subject, bool *done)
{
    pumping *goal = subject;
    for (bool handled = true; !(*done = goal->until(goal->subject)) && handled;)
        DPM_TRY(dpm_pump(goal->pool, &handled));
    return DPM_OK;
}

/* When a spawned process dies, Open MPI 4 ends all the others but leaves a
 * singleton owner waiting. So watching one of them is enough. */
static int check_spawned_live(void *subject)
{
    const dpm_pool *pool = subject;
    const dpm_process *last = &pool->table.processes[pool->table.process_count - 1];
    if (last->launch_rank >= 0 || last->site != pool->self.site || kill(last->pid, 0) == 0 ||
        errno != ESRCH)
        return DPM_OK;
    return dpm_fail(DPM_ERR_LOST, "%s (pid %d) has died", last->name, last->pid);
}

int dpm_pump_until(dpm_pool *pool, bool (*until)(void *), void *subject, bool soon, double deadline)
{
    if (until(subject))
        return DPM_OK;
    pumping goal = {pool, until, subject};
    const dpm_process *sender =
        &pool->table.processes[dpm_is_owner(pool) ? pool->table.members[0]
                                                  : dpm_source_of_orders(pool, pool->rank)];
    bool is_near = pool->wakeup.socket >= 0 && sender->site == pool->self.site;
    return dpm_wait(&(dpm_waiting){.test = test_pumped,
                                   .subject = &goal,
                                   .patience = soon ? DPM_DOZE : DPM_SLEEP,
                                   .deadline = deadline,
                                   .wakeup = &pool->wakeup,
                                   .check = dpm_is_owner(pool) ? check_spawned_live : NULL,
                                   .guard = pool,
                                   .will_be_woken = is_near});
}

static bool is_answered(void *subject)
{
    const dpm_pool *pool = subject;
    return pool->asker < 0 || pool->has_ended || pool->comm == MPI_COMM_NULL;
}

int dpm_ask_owner(dpm_pool *pool, const dpm_pool_message *request)
{
    pool->asker = request->asker;
    pool->answer = DPM_OK;
    if (request->asker == pool->self.id)
        DPM_TRY(dpm_send_request(pool, request));
    DPM_TRY(dpm_pump_until(pool, is_answered, pool, true, 0));
    return pool->answer;
}
