/* Carrying requests and orders, and obeying an order.
 *
 * The owner sends an order to the first process of each host, which hands it on to the rest there.
 * The world's rank 0 always has it from the owner, in order with what is for it alone. */
#include "base/transfer.h"
#include "base/wait.h"
#include "pool/private.h"

#include <stdlib.h>
#include <string.h>

int dpm_send_to(dpm_pool *pool, const dpm_pool_message *message, const int *peers, int count,
                int tag)
{
    size_t size = sizeof *message + message->list_bytes;
    char *packed = malloc(size);
    if (!packed)
        return dpm_no_memory();
    memcpy(packed, message, sizeof *message);
    if (message->list_bytes)
        memcpy(packed + sizeof *message, message->list, message->list_bytes);
    dpm_requests sends = {0};
    int status = DPM_OK;
    for (int i = 0; i < count && status == DPM_OK; i++) {
        MPI_Request *request = dpm_requests_add(&sends);
        status = request ? DPM_MPI(MPI_Isend(packed, (int)size, MPI_BYTE, peers[i], tag, pool->comm,
                                             request))
                         : dpm_no_memory();
    }
    for (int i = 0; i < count; i++)
        dpm_wake(&pool->wakeup, &pool->self, &pool->table.processes[peers[i]]);
    if (status == DPM_OK)
        status = dpm_requests_finish(&sends);
    dpm_requests_free(&sends);
    free(packed);
    return status;
}

int dpm_source_of_orders(const dpm_pool *pool, int pool_rank)
{
    int first = pool->table.hosts[pool->table.processes[pool_rank].site].first_process;
    return first == pool_rank || pool->table.processes[pool_rank].rank == 0 ? DPM_OWNER : first;
}

static int spread(dpm_pool *pool, const dpm_pool_message *order)
{
    if (pool->table.hosts[pool->self.site].first_process != pool->rank)
        return DPM_OK;
    int count = 0, *peers = malloc((size_t)pool->table.process_count * sizeof *peers);
    if (!peers)
        return dpm_no_memory();
    for (int peer = pool->rank + 1; peer < pool->table.process_count; peer++)
        if (dpm_source_of_orders(pool, peer) == pool->rank)
            peers[count++] = peer;
    int status = dpm_send_to(pool, order, peers, count, DPM_TAG_ORDER);
    free(peers);
    return status;
}

int dpm_receive(dpm_pool *pool, bool *found)
{
    dpm_expected expected = {
        .comm = pool->comm, dpm_source_of_orders(pool, pool->rank), DPM_TAG_ORDER};
    if (dpm_is_owner(pool))
        expected = (dpm_expected){.comm = pool->comm, MPI_ANY_SOURCE, DPM_TAG_REQUEST};
    DPM_TRY(dpm_test_arrival(&expected, found));
    if (!*found)
        return DPM_OK;
    int size = 0;
    MPI_Get_count(&expected.status, MPI_BYTE, &size);
    char *room = dpm_queue_add(&pool->backlog, NULL, (size_t)size);
    if (!room)
        return dpm_no_memory();
    pool->request_balance -= dpm_is_owner(pool);
    return DPM_MPI(MPI_Recv(room, size, MPI_BYTE, expected.status.MPI_SOURCE, expected.tag,
                            pool->comm, MPI_STATUS_IGNORE));
}

int dpm_flush_requests(dpm_pool *pool)
{
    /* Those who have not polled yet may be long, so this is also where to nap. */
    int in_flight = 0;
    MPI_Request request;
    DPM_TRY(DPM_MPI(MPI_Iallreduce(&pool->request_balance, &in_flight, 1, MPI_INT, MPI_SUM,
                                   pool->comm, &request)));
    DPM_TRY(dpm_wait(
        &(dpm_waiting){.test = dpm_test_request, .subject = &request, .patience = DPM_DOZE}));
    for (bool found = false; dpm_is_owner(pool) && in_flight > 0; in_flight -= found)
        DPM_TRY(dpm_receive(pool, &found));
    pool->request_balance = 0;
    return DPM_OK;
}

static void take_answer(dpm_pool *pool, const dpm_pool_message *order)
{
    if (order->asker != pool->asker)
        return;
    pool->asker = -1;
    pool->answer = order->status;
    if (order->status != DPM_OK)
        dpm_set_message("%s", (const char *)order->list);
}

/* Without the memory to keep it, this process merely does not get ready. */
static void keep_forecast(dpm_pool *pool, const dpm_pool_message *order)
{
    const char *list = order->list;
    dpm_queue_clear(&pool->forecasts);
    if (pool->rank < order->size && list[pool->rank])
        dpm_queue_add(&pool->forecasts, list + order->size,
                      order->list_bytes - (size_t)order->size);
}

int dpm_obey(dpm_pool *pool, const dpm_pool_message *order)
{
    if (order->kind != DPM_ORDER_NEWS)
        DPM_TRY(spread(pool, order));
    pool->has_news = order->kind == DPM_ORDER_NEWS;
    pool->news_sent = false;
    pool->is_by_notice |= order->by_notice != 0;
    pool->more_orders = order->by_notice && order->kind != DPM_ORDER_CHANGE;
    switch (order->kind) {
    case DPM_ORDER_CONNECT:
        if (order->by_notice)
            DPM_TRY(dpm_flush_requests(pool));
        return dpm_start_admission(pool, !order->wait);
    case DPM_ORDER_ADMIT:
        return dpm_finish_admission(pool);
    case DPM_ORDER_HOSTS:
        dpm_copy_host_plans(&pool->table, order->list);
        take_answer(pool, order);
        return DPM_OK;
    case DPM_ORDER_FORECAST:
        keep_forecast(pool, order);
        take_answer(pool, order);
        return DPM_OK;
    case DPM_ORDER_ANSWER:
        take_answer(pool, order);
        return DPM_OK;
    case DPM_ORDER_CHANGE:
        dpm_queue_clear(&pool->forecasts);
        take_answer(pool, order);
        /* An unread wakeup would keep a leaver spinning beside those who stay. */
        dpm_wakeup_sleep(&pool->wakeup, 0);
        return pool->listener.obey(pool->listener.context, order);
    case DPM_ORDER_END:
        pool->has_ended = true;
        return pool->listener.obey(pool->listener.context, order);
    default:
        return DPM_OK;
    }
}
