/* A job's queries, requests and spawns, on 3 ranks. A second thread watches each job
 * throughout, which gives ThreadSanitizer every thread that the core knows. */
#include "check.h"

#include "base/wait.h"

#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

static const char *program;
static dpm_job *job;
static pthread_t watcher;
static _Atomic bool is_closing;
static _Atomic int watched_status;

static void *watch(void *unused)
{
    while (!is_closing) {
        watched_status = dpm_job_watch(job);
        dpm_wakeup_sleep(NULL, 200e-6);
    }
    return unused;
}

static void start_watching(void)
{
    is_closing = false;
    watched_status = DPM_OK;
    CHECK(pthread_create(&watcher, NULL, watch, NULL) == 0);
}

static void create(int size)
{
    OK(dpm_job_create(MPI_COMM_WORLD, size, DPM_LEAVERS_AUTO, 0, &job));
    start_watching();
}

static int close_job(void)
{
    is_closing = true;
    pthread_join(watcher, NULL);
    return dpm_job_close(&job);
}

/* The members have these ids, a digit each, by every query. */
static void check_world(const char *ids)
{
    int size = (int)strlen(ids), rank = dpm_job_rank(job), pids[8], pid = getpid();
    CHECK(dpm_job_size(job) == size && dpm_job_id(job) == ids[rank] - '0');
    MPI_Allgather(&pid, 1, MPI_INT, pids, 1, MPI_INT, dpm_job_comm(job));
    dpm_clock *clock = dpm_job_clock(job);
    CHECK(dpm_clock_peer_count(clock) == size);
    dpm_member member;
    dpm_offset peer;
    for (int other = 0; other < size; other++) {
        OK(dpm_job_member(job, other, &member));
        CHECK(member.id == ids[other] - '0' && member.rank == other && member.pid == pids[other]);
        OK(dpm_clock_peer_offset(clock, other, &peer));
        CHECK(peer.pid == pids[other]);
    }
    CHECK(dpm_job_member(job, size, &member) == DPM_ERR_ARGUMENT && member.rank == size - 1);
    dpm_clock_free(&clock);

    int block[3] = {-1, dpm_job_id(job), -1}, whole[8];
    OK(dpm_job_gather(job, &(dpm_layout){1, size, sizeof(int), 1, 0}, block, whole, size - 1));
    for (int other = 0; rank == size - 1 && other < size; other++)
        CHECK(whole[other] == ids[other] - '0');
}

/* What the members do in each generation, so as to reach the next. */
static void plan_change(int generation)
{
    dpm_member self;
    OK(dpm_job_member(job, dpm_job_rank(job), &self));
    if (generation == 0) {
        FAILS(dpm_job_drain(job, self.host), DPM_ERR_ARGUMENT, "drain every member");
        dpm_job_limit_size(job, 3, "three are enough");
        FAILS(dpm_job_resize(job, 4, 1), DPM_ERR_ARGUMENT, "three are enough");
        CHECK(dpm_job_warning(job) == NULL);
        if (self.rank == 1) {
            OK(dpm_job_request_resize(job, 3));
            OK(dpm_job_request_resize(job, 9));
        }
    } else if (generation == 1) {
        const char *warning = dpm_job_warning(job);
        CHECK(self.rank == 1 ? warning && strstr(warning, "request_resize(9) was refused")
                             : !warning);
        OK(dpm_job_grow(job, 1, NULL, 0));
    } else if (generation == 2) {
        if (self.rank == 3)
            OK(dpm_job_request_remove(job, 1));
    } else {
        OK(dpm_job_shrink(job, 2));
    }
}

static void follow_steps(void)
{
    static const char *const worlds[] = {"01", "012", "0123", "023", "0"};
    while (dpm_job_state(job) < DPM_EXITED) {
        int generation = dpm_job_generation(job);
        if (dpm_job_state(job) == DPM_PARKED) {
            CHECK(dpm_job_comm(job) == MPI_COMM_NULL && dpm_job_rank(job) == -1);
            OK(dpm_job_wait(job, -1));
        } else if (dpm_job_state(job) == DPM_MOVING) {
            OK(dpm_job_commit(job, NULL));
        } else {
            check_world(worlds[generation]);
            if (generation == 4)
                break;
            plan_change(generation);
            for (int due = 0; !due; dpm_wakeup_sleep(NULL, 1e-3))
                OK(dpm_job_step(job, &due));
            OK(dpm_job_change(job));
            CHECK(dpm_job_generation(job) == generation + 1);
        }
    }
    OK(close_job());
}

static void test_steps(void)
{
    create(2);
    FAILS(dpm_job_set_command(job, NULL, 0), DPM_ERR_ARGUMENT, "a program");
    OK(dpm_job_set_command(job, (const char *[]){program, "steps", NULL}, 0));
    follow_steps();
}

static void poll_until(int generation)
{
    for (int changed; dpm_job_state(job) == DPM_ACTIVE && dpm_job_generation(job) < generation;) {
        OK(dpm_job_poll(job, &changed));
        dpm_wakeup_sleep(NULL, 1e-3);
    }
}

/* The newcomer evicts rank 1. */
static void follow_notices(void)
{
    poll_until(1);
    dpm_member newcomer;
    OK(dpm_job_member(job, 3, &newcomer));
    CHECK(strcmp(newcomer.name, "guest") == 0);
    MPI_Barrier(dpm_job_comm(job));
    if (dpm_job_rank(job) == 3)
        OK(dpm_job_evict(job, 1));
    poll_until(2);
    if (dpm_job_id(job) == 1)
        CHECK(dpm_job_state(job) == DPM_PARKED);
    else
        CHECK(dpm_job_size(job) == 3 &&
              dpm_job_rank(job) == dpm_job_id(job) - (dpm_job_id(job) > 0));
    OK(close_job());
}

static void test_notices(void)
{
    create(0);
    if (dpm_job_rank(job) == 0) {
        FAILS(dpm_job_spawn(job, (const char *[]){"./absent", NULL}, 1, NULL), DPM_ERR_SPAWN,
              "no such program");
        OK(dpm_job_spawn(job, (const char *[]){program, "notices", NULL}, 1,
                         (const char *[]){"guest"}));
    }
    follow_notices();
}

static void test_the_watcher_hears_of_a_failure(void)
{
    create(0);
    check_world("012");
    OK(dpm_job_watch(job));
    MPI_Barrier(dpm_job_comm(job));
    if (dpm_job_rank(job) == 2)
        OK(dpm_job_fail(job, "no luck"));
    while (watched_status == DPM_OK)
        dpm_wakeup_sleep(NULL, 1e-3);
    FAILS(dpm_job_watch(job), DPM_ERR_MEMBER, "rank 2 failed: no luck");
    FAILS(close_job(), DPM_ERR_MEMBER, "no luck");
}

static void test_a_failure_before_any_vote_reaches_all(void)
{
    OK(dpm_job_create(MPI_COMM_WORLD, 0, DPM_LEAVERS_AUTO, 0, &job));
    if (dpm_job_rank(job) == 1)
        OK(dpm_job_fail(job, "too early"));
    FAILS(dpm_job_close(&job), DPM_ERR_MEMBER, "rank 1 failed: too early");
}

int main(int argc, char **argv)
{
    OK(dpm_init(&argc, &argv));
    program = argv[0];
    CHECK(dpm_spawned() == (argc > 1));
    if (dpm_spawned()) {
        OK(dpm_job_join(&job));
        CHECK(!dpm_spawned());
        start_watching();
        (strcmp(argv[1], "steps") == 0 ? follow_steps : follow_notices)();
        MPI_Finalize();
        return 0;
    }
    test_the_watcher_hears_of_a_failure();
    test_a_failure_before_any_vote_reaches_all();
    test_steps();
    test_notices();
    return finish();
}
