/* How the owner answers each request. */
#include "platform/runtime.h"
#include "pool/private.h"

#include <stdlib.h>
#include <string.h>

static int answer(dpm_pool *pool, int asker, int status)
{
    const char *message = status == DPM_OK ? "" : dpm_error_message();
    return dpm_obey(pool, &(dpm_pool_message){.kind = DPM_ORDER_ANSWER,
                                              .asker = asker,
                                              .status = status,
                                              .list = message,
                                              .list_bytes = strlen(message) + 1});
}

static int change(dpm_pool *pool, const dpm_pool_message *request)
{
    /* A batch could no longer be joined or dismissed once its host's launch processes had gone. */
    if (pool->batch && dpm_drains(&pool->table, &request->growth, dpm_batch_site(pool->batch)))
        dpm_dismiss_batch(pool);
    DPM_TRY(dpm_admit_batch(pool, false));
    dpm_role_run *runs = calloc((size_t)pool->table.process_count, sizeof *runs);
    if (!runs)
        return dpm_no_memory();
    bool may_exit =
        pool->table.leavers != DPM_LEAVERS_PARK || request->growth.refit != DPM_KEEP_HOSTS;
    dpm_due_change due = {.size = request->size,
                          .ids = request->list,
                          .leaver_count =
                              (int)(request->list_bytes / sizeof(int)) - request->joiner_count,
                          .joiner_count = request->joiner_count,
                          .growth = request->growth,
                          .reserve = pool->reserve,
                          .can_exit_early = may_exit && dpm_can_exit_early(),
                          .survives_exits_across_hosts = dpm_survives_exits_across_hosts(),
                          .warnings = &pool->warnings};
    dpm_pool_message order = *request;
    order.kind = DPM_ORDER_CHANGE;
    order.list_bytes = (size_t)dpm_assign_roles(&pool->table, &due, runs) * sizeof *runs;
    order.list = runs;
    int status = dpm_obey(pool, &order);
    free(runs);
    return status;
}

static int end_if_all_closed(dpm_pool *pool)
{
    for (int rank = 0; rank < pool->table.size; rank++)
        if (!dpm_member_of(&pool->table, rank)->has_closed)
            return DPM_OK;
    DPM_TRY(dpm_admit_batch(pool, false));
    return dpm_obey(pool, &(dpm_pool_message){.kind = DPM_ORDER_END});
}

static int evict(dpm_pool *pool, const dpm_pool_message *request)
{
    int rank = dpm_rank_of(&pool->table, *(const int *)request->list);
    if (rank < 0)
        return answer(pool, request->asker, DPM_OK); /* it has left already */
    int status = dpm_check_removal(&pool->table, rank, pool->table.size - 1);
    if (status != DPM_OK)
        return answer(pool, request->asker, status);
    dpm_pool_message smaller = *request;
    smaller.size = pool->table.size - 1;
    DPM_TRY(change(pool, &smaller));
    return end_if_all_closed(pool);
}

int dpm_serve(dpm_pool *pool, const dpm_pool_message *request)
{
    if (request->kind == DPM_REQUEST_SPARES)
        return answer(pool, request->asker, dpm_provide_spares(pool, request));
    if (request->kind == DPM_REQUEST_HOSTS || request->kind == DPM_REQUEST_FORECAST) {
        dpm_pool_message order = *request;
        order.kind = request->kind == DPM_REQUEST_HOSTS ? DPM_ORDER_HOSTS : DPM_ORDER_FORECAST;
        return dpm_obey(pool, &order);
    }
    if (request->kind == DPM_REQUEST_CHANGE)
        return change(pool, request);
    if (request->kind == DPM_REQUEST_EVICT)
        return evict(pool, request);
    int pool_rank = dpm_pool_rank_of(&pool->table, request->asker);
    if (pool_rank >= 0)
        pool->table.processes[pool_rank].has_closed = true;
    return end_if_all_closed(pool);
}
