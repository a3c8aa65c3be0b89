/* Planning and placement by example. MPI is never initialised. */
#include "planning.h"

static void resize(model *job, int size)
{
    OK(plan(job, (dpm_growth){.size = size}, NULL));
    change(job);
}

static bool has_loads(const model *job, int first, int second)
{
    return count_on(job, 0, true) == first && count_on(job, 1, true) == second;
}

static void free_slots_fill_in_order_and_then_in_proportion(void)
{
    model job = launch("a:2,b:4", 1, 1, DPM_LEAVERS_AUTO);
    resize(&job, 3);
    CHECK(has_loads(&job, 2, 1));
    resize(&job, 12);
    CHECK(has_loads(&job, 4, 8));
    end(&job);
}

static void the_parked_join_before_any_is_spawned(void)
{
    model job = launch("a:8", 4, 1, DPM_LEAVERS_AUTO);
    resize(&job, 3);
    CHECK(job.table.process_count == 4 && dpm_count_parked(&job.table) == 1);
    end(&job);
}

static void a_growth_is_awaited_while_processes_are_missing(void)
{
    model job = launch("a:2,b:2", 2, 1, DPM_LEAVERS_AUTO);
    dpm_growth growth = {.size = 4};
    dpm_placement placement = {0};
    OK(dpm_draft_plan(&job.table, &job.plan, &growth, DPM_AFRESH, &placement));
    CHECK(placement.missing == 2 && placement.wanted[0] == 1 && placement.wanted[1] == 2);
    OK(dpm_adopt_draft(&job.table, &job.plan, growth, DPM_AFRESH, &placement));
    CHECK(dpm_planned_size(&job.table, &job.plan) == 4 &&
          !dpm_change_is_due(&job.table, &job.plan));
    free(placement.loads);
    end(&job);
}

static void leavers_park_or_exit(dpm_leavers leavers, bool can_exit_early, int exited)
{
    model job = launch("a:8", 3, 3, leavers);
    job.can_exit_early = can_exit_early;
    resize(&job, 5);
    resize(&job, 1);
    CHECK(job.exited == exited);
    const dpm_item *warning = dpm_queue_take(&job.warnings);
    if (leavers == DPM_LEAVERS_EXIT && !can_exit_early)
        CHECK(warning && strstr(warning->data, "member-4 parks instead of exiting"));
    else
        CHECK(!warning);
    end(&job);
}

static void the_owner_parks_unless_it_is_kept(void)
{
    model job = launch("a:8", 2, 2, DPM_LEAVERS_EXIT);
    job.table.keep_root = true;
    FAILS(dpm_plan_removal(&job.table, &job.plan, 0), DPM_ERR_ARGUMENT, "keep_root");
    job.table.keep_root = false;
    OK(dpm_plan_removal(&job.table, &job.plan, 0));
    FAILS(dpm_plan_removal(&job.table, &job.plan, 1), DPM_ERR_ARGUMENT, "one must stay");
    FAILS(dpm_plan_removal(&job.table, &job.plan, 2), DPM_ERR_ARGUMENT, "no rank 2");
    change(&job);
    CHECK(job.exited == 0 && dpm_rank_of(&job.table, DPM_OWNER) == -1 &&
          dpm_world_asker(&job.table) == 1);
    end(&job);
}

static void spares_beyond_the_reserve_exit(void)
{
    model job = launch("a:8", 1, 1, DPM_LEAVERS_AUTO);
    job.reserve = 1;
    OK(plan(&job, (dpm_growth){.size = 6}, NULL));
    resize(&job, 2);
    CHECK(job.exited == 3 && dpm_count_parked(&job.table) == 1);
    end(&job);
}

static void a_drained_host_is_used_again_only_by_name(void)
{
    model job = launch("a:2,b:2", 2, 2, DPM_LEAVERS_PARK);
    dpm_growth drain = {.refit = DPM_DRAIN_HOSTS};
    resize(&job, 4);
    FAILS(plan(&job, drain, "a,b"), DPM_ERR_ARGUMENT, "drain every member");
    FAILS(plan(&job, drain, "c"), DPM_ERR_SPAWN, "Its hosts are a, b");
    OK(plan(&job, drain, "b"));
    FAILS(plan(&job, (dpm_growth){.size = 3, .is_confined = true}, "b"), DPM_ERR_ARGUMENT,
          "in the step that drains it");
    change(&job);
    CHECK(has_loads(&job, 2, 0) && job.exited == 2);
    resize(&job, 5);
    CHECK(has_loads(&job, 5, 0));
    OK(plan(&job, (dpm_growth){.size = 6, .is_confined = true}, "b"));
    change(&job);
    CHECK(has_loads(&job, 5, 1));
    end(&job);
}

static void a_fit_fills_the_listed_slots(void)
{
    model job = launch("a:4,b:4", 4, 4, DPM_LEAVERS_AUTO);
    OK(plan(&job, (dpm_growth){.refit = DPM_FIT_HOSTS, .ticket = 7}, "a:1,b:2"));
    change(&job);
    CHECK(has_loads(&job, 1, 2) && job.table.ticket == 7);
    end(&job);
}

static void the_limits_hold(void)
{
    model job = launch("a:2,b:2", 1, 1, DPM_LEAVERS_AUTO);
    FAILS(plan(&job, (dpm_growth){.size = 129}, NULL), DPM_ERR_ARGUMENT,
          "limit of 128 for 2 cores");
    FAILS(plan(&job, (dpm_growth){.refit = DPM_FIT_HOSTS}, "a:129"), DPM_ERR_ARGUMENT, "limit");
    FAILS(plan(&job, (dpm_growth){0}, NULL), DPM_ERR_ARGUMENT, "at least 1");
    dpm_set_process_limit(&job.table, 1, 129);
    OK(plan(&job, (dpm_growth){.size = 129}, NULL));
    job.plan.limit = 3;
    FAILS(plan(&job, (dpm_growth){.size = 4}, NULL), DPM_ERR_ARGUMENT, "only 3");
    end(&job);
}

static void an_order_is_short_however_many_it_moves(void)
{
    model job = launch("a:100", 100, 100, DPM_LEAVERS_PARK);
    for (int size = 1; size <= 100; size += 99) {
        OK(plan(&job, (dpm_growth){.size = size}, NULL));
        CHECK(change(&job) == 1);
    }
    end(&job);
}

int main(void)
{
    free_slots_fill_in_order_and_then_in_proportion();
    the_parked_join_before_any_is_spawned();
    a_growth_is_awaited_while_processes_are_missing();
    leavers_park_or_exit(DPM_LEAVERS_PARK, true, 0);
    leavers_park_or_exit(DPM_LEAVERS_AUTO, true, 2);
    leavers_park_or_exit(DPM_LEAVERS_EXIT, true, 4);
    leavers_park_or_exit(DPM_LEAVERS_AUTO, false, 0);
    leavers_park_or_exit(DPM_LEAVERS_EXIT, false, 0);
    the_owner_parks_unless_it_is_kept();
    spares_beyond_the_reserve_exit();
    a_drained_host_is_used_again_only_by_name();
    a_fit_fills_the_listed_slots();
    the_limits_hold();
    an_order_is_short_however_many_it_moves();
    puts("passed");
}
