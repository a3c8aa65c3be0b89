/* Exchange, exchanger, rollup, handshake and clock, each against a plain answer. */
#include "check.h"

#include "clock.h"
#include "exchange.h"
#include "rollup.h"
#include "wait.h"

#include <math.h>

static int rank, size;

/* The bytes from one rank to another in a round, or -1 for no message. */
static int planned(unsigned round, int from, int to)
{
    static const int sizes[] = {-1, -1, -1, 0, 7, 5000};
    unsigned seed = round * 7919U + (unsigned)(from * 131 + to);
    draw(&seed, 2);
    return sizes[draw(&seed, 6)];
}

static void test_exchange(void)
{
    static char data[64][5000];
    dpm_exchange_state *state = NULL;
    OK(dpm_exchange_state_of(MPI_COMM_WORLD, &state));
    for (unsigned round = 0; round < 60; round++) {
        dpm_message sends[64], *got = NULL;
        int count = 0, got_count = 0, seen = 0;
        if (round >= 20) /* after the trials, each method in turn */
            state->chosen = round % 2 ? DPM_METHOD_NBX : DPM_METHOD_DENSE;
        for (int to = size - 1; to >= 0; to--) {
            memset(data[to], rank + to, sizeof data[to]);
            if (planned(round, rank, to) >= 0)
                sends[count++] = (dpm_message){to, data[to], (size_t)planned(round, rank, to)};
        }
        dpm_message twice[2] = {{0}, {0}};
        if (round % 5 == 0)
            FAILS(dpm_exchange(MPI_COMM_WORLD, rank ? sends : twice, rank ? count : 2, &got,
                               &got_count),
                  DPM_ERR_ARGUMENT, "two messages");
        OK(dpm_exchange(MPI_COMM_WORLD, sends, count, &got, &got_count));
        for (int from = 0; from < size; from++) {
            if (planned(round, from, rank) < 0)
                continue;
            CHECK(seen < got_count && got[seen].rank == from);
            CHECK((int)got[seen].size == planned(round, from, rank));
            CHECK(memcmp(got[seen].data, data[from], got[seen].size) == 0);
            seen++;
        }
        CHECK(seen == got_count);
        free(got);
    }
}

static void test_exchanger(void)
{
    dpm_exchanger *plan = NULL;
    dpm_message buffer;
    int next = (rank + 1) % size, previous = (rank + size - 1) % size, peer = -1;
    OK(dpm_exchanger_create(MPI_COMM_WORLD, 3, 1, &plan));
    OK(dpm_exchanger_set(plan, DPM_RECEIVE, previous, 100001));
    OK(dpm_exchanger_discover(plan, DPM_SEND));
    CHECK(dpm_exchanger_next_peer(plan, DPM_SEND, -1) == next);
    OK(dpm_exchanger_start(plan, DPM_RECEIVE, DPM_ALL_PEERS));
    for (int round = 0; round < 3; round++) {
        OK(dpm_exchanger_buffer(plan, DPM_SEND, next, &buffer));
        memset(buffer.data, rank + round, buffer.size);
        OK(dpm_exchanger_start(plan, DPM_SEND, next));
        OK(dpm_exchanger_wait_any(plan, DPM_RECEIVE, NULL, 0, &peer));
        OK(dpm_exchanger_wait(plan, DPM_SEND, next));
        OK(dpm_exchanger_buffer(plan, DPM_RECEIVE, peer, &buffer));
        CHECK(((char *)buffer.data)[100000] == previous + round);
    }
    for (int round = 0; round < 2; round++) {
        OK(dpm_exchanger_start(plan, DPM_SEND, next));
        OK(dpm_exchanger_cancel(plan, DPM_SEND, next));
    }
    OK(dpm_exchanger_free(&plan));
}

static int concatenate(void *fails, const dpm_message *left, const dpm_message *right,
                       dpm_message *both)
{
    if (fails)
        return 1;
    both->size = left->size + right->size;
    both->data = malloc(both->size);
    memcpy(both->data, left->data, left->size);
    memcpy((char *)both->data + left->size, right->data, right->size);
    return 0;
}

/* Several in flight, waited for in opposite orders on neighbouring ranks. */
static void test_rollup(void)
{
    enum { FLYING = 6 };
    dpm_rollup *rollups[FLYING];
    for (int i = 0; i < FLYING; i++)
        OK(dpm_rollup_begin(MPI_COMM_WORLD, &rank, sizeof rank, 5 * i % size, 1 + i / 2,
                            i % 2 ? concatenate : NULL, NULL, -1, &rollups[i]));
    for (int turn = 0; turn < FLYING; turn++) {
        int i = rank % 2 ? turn : FLYING - 1 - turn, is_root = rank == 5 * i % size;
        OK(dpm_rollup_wait(rollups[i]));
        CHECK(dpm_rollup_count(rollups[i]) == (!is_root ? 0 : i % 2 ? 1 : size));
        CHECK(!is_root || dpm_rollup_messages(rollups[i]) == (int)fmin(1 + i / 2, size - 1));
        for (int r = 0; is_root && r < size; r++)
            CHECK(((int *)dpm_rollup_result(rollups[i], i % 2 ? 0 : r).data)[i % 2 ? r : 0] == r);
        dpm_rollup_free(&rollups[i]);
    }
    OK(dpm_rollup_begin(MPI_COMM_WORLD, NULL, 0, 0, 2, concatenate, &rank, -1, rollups));
    CHECK(dpm_rollup_wait(rollups[0]) == (rank ? DPM_OK : DPM_ERR_MEMBER));
    dpm_rollup_free(rollups);
}

static void test_handshake(void)
{
    const char *names[] = {"all", rank % 2 ? "odd" : "even", "all"};
    MPI_Fint groups[3];
    OK(dpm_handshake_fortran(MPI_Comm_c2f(MPI_COMM_WORLD), names, 3, groups));
    CHECK(groups[0] == groups[2]);
    for (int i = 0; i < 2; i++) {
        int members;
        MPI_Comm group = MPI_Comm_f2c(groups[i]);
        MPI_Comm_size(group, &members);
        CHECK(members == (i ? (size + 1 - rank % 2) / 2 : size));
        MPI_Comm_free(&group);
    }
    FAILS(dpm_handshake(MPI_COMM_WORLD, NULL, 1, NULL), DPM_ERR_ARGUMENT, "took part");
}

/* Rank 0 reads the truth. The others are far off, and drift by up to *rate. */
static double skewed(void *rate)
{
    return dpm_seconds() * (1 + *(double *)rate * sin(rank)) - 1000.0 * rank;
}

static void check_within_bound(dpm_clock *clock)
{
    for (int i = 0; i < 20; i++) {
        dpm_bell_sleep(NULL, 0.01);
        double before = dpm_seconds(), now = dpm_clock_now(clock), after = dpm_seconds();
        double bound = dpm_clock_error_bound(clock) + 1e-9;
        CHECK(before - bound <= now && now <= after + bound);
    }
}

static void test_clock(double rate, double drift_seconds)
{
    dpm_clock *clock = NULL;
    OK(dpm_clock_create(MPI_COMM_WORLD, drift_seconds, skewed, &rate, &clock));
    CHECK(clock->rounds == (int)ceil(log2(size)));
    CHECK(dpm_clock_error_bound(clock) < 1); /* against offsets of 1000 s */
    check_within_bound(clock);
    double before = dpm_clock_now(clock);
    OK(dpm_clock_sync(clock, MPI_COMM_WORLD, drift_seconds));
    CHECK(dpm_clock_now(clock) >= before);
    check_within_bound(clock);
    dpm_clock_free(&clock);
}

int main(int argc, char **argv)
{
    OK(dpm_init(&argc, &argv));
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    test_exchange();
    test_exchanger();
    test_rollup();
    test_handshake();
    test_clock(200e-6, 0);
    test_clock(1000e-6, 0.2);
    return finish();
}
