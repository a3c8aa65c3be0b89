/* Editing the plan of the next change, within the limits on the world's size. */
#include "pool/planning.h"

#include <stdlib.h>

static int staying(const dpm_table *table, const dpm_plan *plan)
{
    return table->size - plan->leaver_count;
}

int dpm_planned_size(const dpm_table *table, const dpm_plan *plan)
{
    if (plan->growth.size)
        return plan->growth.size;
    return plan->size ? plan->size : table->size;
}

bool dpm_change_is_due(const dpm_table *table, const dpm_plan *plan)
{
    return plan->size && (plan->size != table->size || plan->leaver_count > 0 ||
                          (plan->growth.refit != DPM_KEEP_HOSTS && !plan->growth.size));
}

void dpm_clear_plan(dpm_plan *plan, dpm_growth awaited)
{
    plan->size = plan->leaver_count = plan->joiner_count = 0;
    plan->growth = awaited.size ? awaited : (dpm_growth){0};
}

int dpm_check_size(const dpm_table *table, const dpm_plan *plan, int64_t size)
{
    if (size < 1)
        return dpm_fail(DPM_ERR_ARGUMENT, "the world needs at least 1 member, not %lld",
                        (long long)size);
    if (size > plan->limit)
        return dpm_fail(DPM_ERR_ARGUMENT, "the world cannot have %lld members, only %d: %s",
                        (long long)size, plan->limit, plan->limit_reason);
    return dpm_check_process_count(table, size);
}

int dpm_check_removal(const dpm_table *table, int rank, int staying)
{
    if (table->keep_root && rank == 0)
        return dpm_fail(DPM_ERR_ARGUMENT, "rank 0 cannot be removed, because keep_root is set");
    if (staying < 1)
        return dpm_fail(DPM_ERR_ARGUMENT, "cannot remove every member: one must stay");
    return DPM_OK;
}

static int make_room(const dpm_table *table, dpm_plan *plan)
{
    int **lists[] = {&plan->leavers, &plan->joiners};
    for (int i = 0; i < 2; i++) {
        int *list = realloc(*lists[i], (size_t)table->process_count * sizeof *list);
        if (!list)
            return dpm_no_memory();
        *lists[i] = list;
    }
    return DPM_OK;
}

int dpm_plan_removal(const dpm_table *table, dpm_plan *plan, int rank)
{
    DPM_TRY(dpm_require_rank(table, rank));
    int id = dpm_member_of(table, rank)->id;
    for (int i = 0; i < plan->leaver_count; i++)
        if (plan->leavers[i] == id)
            return DPM_OK;
    /* A size that was asked for as such stands, as long as it needs no more joiners. */
    int size = plan->size ? plan->size : table->size;
    if (!plan->size || !plan->exact || size >= staying(table, plan))
        size--;
    DPM_TRY(dpm_check_removal(table, rank,
                              size < staying(table, plan) ? size : staying(table, plan) - 1));
    DPM_TRY(make_room(table, plan));
    plan->leavers[plan->leaver_count++] = id;
    plan->size = size;
    return DPM_OK;
}

static int joiners_kept(const dpm_plan *plan, dpm_resize_kind how)
{
    return how == DPM_AFRESH ? 0 : plan->joiner_count;
}

int dpm_draft_plan(const dpm_table *table, const dpm_plan *plan, const dpm_growth *growth,
                   dpm_resize_kind how, dpm_placement *placement)
{
    DPM_TRY(dpm_check_size(table, plan, growth->size));
    DPM_TRY(dpm_place(table, plan, growth, joiners_kept(plan, how), placement));
    bool root_leaves = placement->roles[table->members[0]] == DPM_LEAVING;
    return root_leaves ? dpm_check_removal(table, 0, growth->size) : DPM_OK;
}

int dpm_adopt_draft(const dpm_table *table, dpm_plan *plan, dpm_growth growth, dpm_resize_kind how,
                    const dpm_placement *placement)
{
    DPM_TRY(make_room(table, plan));
    plan->exact = how != DPM_BY_MORE;
    plan->growth = growth;
    if (placement->missing > 0) {
        plan->size = staying(table, plan);
        plan->joiner_count = joiners_kept(plan, how);
        return DPM_OK;
    }
    plan->size = growth.size;
    plan->growth.size = plan->leaver_count = plan->joiner_count = 0;
    for (int i = 0; i < table->process_count; i++) {
        if (placement->roles[i] == DPM_LEAVING)
            plan->leavers[plan->leaver_count++] = table->processes[i].id;
        else if (placement->roles[i] == DPM_JOINING)
            plan->joiners[plan->joiner_count++] = table->processes[i].id;
    }
    return DPM_OK;
}
