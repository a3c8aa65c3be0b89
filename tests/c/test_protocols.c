/* Exchange, exchanger, rollup, handshake and clock, each against a plain answer. */
#include "check.h"

#include "base/handles.h"
#include "base/wait.h"
#include "protocols/clock.h"
#include "protocols/exchange.h"
#include "protocols/rollup.h"

#include <math.h>
#include <unistd.h>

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

static bool is_filled(dpm_exchanger *plan, int peer, char value)
{
    dpm_message buffer;
    OK(dpm_exchanger_buffer(plan, DPM_RECEIVE, peer, &buffer));
    for (size_t i = 0; i < buffer.size; i++)
        if (((char *)buffer.data)[i] != value)
            return false;
    return true;
}

static void set_filled(dpm_exchanger *plan, dpm_direction side, int peer, size_t bytes, char value)
{
    dpm_message buffer;
    OK(dpm_exchanger_set(plan, side, peer, bytes));
    OK(dpm_exchanger_buffer(plan, side, peer, &buffer));
    memset(buffer.data, value, bytes);
}

/* After a discovery of `agreed` bytes, 1 MiB is sent into 100. */
static void test_a_send_that_is_too_long(int continuous, size_t agreed)
{
    dpm_exchanger *plan = NULL;
    int next = (rank + 1) % size, previous = (rank + size - 1) % size;
    OK(dpm_exchanger_create(MPI_COMM_WORLD, 32767, continuous, &plan));
    OK(dpm_exchanger_set(plan, DPM_SEND, next, agreed));
    OK(dpm_exchanger_discover(plan, DPM_RECEIVE));
    set_filled(plan, DPM_SEND, next, 1 << 20, 1);
    set_filled(plan, DPM_RECEIVE, previous, 100, 2);
    for (int round = 0; round < 3; round++) {
        OK(dpm_exchanger_start(plan, DPM_RECEIVE, previous));
        OK(dpm_exchanger_start(plan, DPM_SEND, next));
        CHECK(dpm_exchanger_is_active(plan, DPM_RECEIVE, previous));
        FAILS(dpm_exchanger_clear(plan, DPM_RECEIVE, previous), DPM_ERR_USAGE, "in flight");
        if (round == 1) {
            OK(dpm_exchanger_cancel_together(plan));
        } else {
            FAILS(dpm_exchanger_wait(plan, DPM_RECEIVE, previous), DPM_ERR_ARGUMENT,
                  "more than the 100 bytes");
            OK(dpm_exchanger_wait(plan, DPM_SEND, next));
        }
        CHECK(!dpm_exchanger_is_active(plan, DPM_RECEIVE, DPM_ALL_PEERS));
        CHECK(is_filled(plan, previous, 2));
    }
    set_filled(plan, DPM_SEND, next, 100, 3);
    OK(dpm_exchanger_start(plan, DPM_RECEIVE, previous));
    OK(dpm_exchanger_start(plan, DPM_SEND, next));
    OK(dpm_exchanger_wait(plan, DPM_RECEIVE, previous));
    OK(dpm_exchanger_wait(plan, DPM_SEND, next));
    CHECK(is_filled(plan, previous, 3));
    OK(dpm_exchanger_clear(plan, DPM_SEND, DPM_ALL_PEERS));
    CHECK(dpm_exchanger_next_peer(plan, DPM_SEND, -1) == -1);
    OK(dpm_exchanger_free(&plan));
}

static void *room_for_all(void *rows, size_t count)
{
    CHECK(count == (size_t)size);
    return rows;
}

static void test_migrate(void)
{
    int rows[64], arrived[64];
    int64_t destinations[64];
    for (int i = 0; i < size; i++) {
        destinations[i] = size - 1 - i;
        rows[i] = 100 * rank + size - 1 - i;
    }
    OK(dpm_migrate(MPI_COMM_WORLD, rows, (size_t)size, sizeof *rows, destinations, room_for_all,
                   arrived));
    for (int source = 0; source < size; source++)
        CHECK(arrived[source] == 100 * source + rank);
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

/* The last rank comes only once the root has given up on it. */
static void test_rollup_timeout(void)
{
    dpm_rollup *rollup = NULL;
    int status = DPM_OK;
    if (rank < size - 1) {
        OK(dpm_rollup_begin(MPI_COMM_WORLD, NULL, 0, 0, size, NULL, NULL, 0, &rollup));
        for (int done = 0; !done && status == DPM_OK;)
            status = dpm_rollup_test(rollup, &done);
        CHECK(status == (rank ? DPM_OK : DPM_ERR_TIMEOUT));
        CHECK(dpm_rollup_is_missing(rollup, size - 1) == (rank == 0));
        CHECK(!dpm_rollup_is_missing(rollup, 0) && !dpm_rollup_is_missing(rollup, size));
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == size - 1) {
        OK(dpm_rollup_begin(MPI_COMM_WORLD, NULL, 0, 0, size, NULL, NULL, 0, &rollup));
        OK(dpm_rollup_wait(rollup));
    }
    dpm_rollup_free(&rollup);
}

static void test_handshake(void)
{
    const char *names[] = {"all", rank % 2 ? "odd" : "even", "all"};
    dpm_fint groups[3];
    OK(dpm_handshake_fortran(dpm_comm_to_handle(MPI_COMM_WORLD), names, 3, groups));
    CHECK(groups[0] == groups[2]);
    for (int i = 0; i < 2; i++) {
        int members;
        MPI_Comm group = dpm_comm_from_handle(groups[i]);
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
        dpm_wakeup_sleep(NULL, 0.01);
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

static void test_clock_queries(void)
{
    double rate = 0;
    int on_time = 0;
    dpm_clock *clock = NULL;
    dpm_offset peer;
    OK(dpm_clock_create(MPI_COMM_WORLD, 0, skewed, &rate, &clock));
    CHECK(fabs(dpm_clock_offset(clock) - 1000.0 * rank) <= dpm_clock_error_bound(clock) + 1e-9);
    CHECK(dpm_clock_peer_count(clock) == size);
    for (int other = 0; other < size; other++) {
        OK(dpm_clock_peer_offset(clock, other, &peer));
        CHECK(peer.rank == other && fabs(peer.offset - 1000.0 * other) <= peer.error_bound + 1e-9);
    }
    FAILS(dpm_clock_peer_offset(clock, size, &peer), DPM_ERR_ARGUMENT, "no rank");

    double goal = dpm_clock_now(clock) + 0.01;
    OK(dpm_clock_wait_until(clock, goal, &on_time));
    CHECK(dpm_clock_now(clock) >= goal);
    OK(dpm_clock_wait_until(clock, goal - 1, &on_time));
    CHECK(!on_time);
    double called = dpm_clock_now(clock);
    OK(dpm_clock_start_together(clock, MPI_COMM_WORLD, &on_time));
    double started = dpm_clock_now(clock);
    MPI_Allreduce(MPI_IN_PLACE, &called, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    CHECK(started > called);
    dpm_clock_free(&clock);
}

static void test_a_refused_sync(void)
{
    dpm_clock *clock = NULL;
    dpm_offset before, after;
    OK(dpm_clock_create(MPI_COMM_SELF, 0, NULL, NULL, &clock));
    OK(dpm_clock_peer_offset(clock, 0, &before));
    FAILS(dpm_clock_sync(clock, MPI_COMM_WORLD, rank ? 0 : -1), DPM_ERR_ARGUMENT, "on rank 0");
    CHECK(dpm_clock_peer_count(clock) == 1);
    OK(dpm_clock_peer_offset(clock, 0, &after));
    CHECK(after.pid == getpid() && after.host == before.host);
    dpm_clock_free(&clock);
}

int main(int argc, char **argv)
{
    OK(dpm_init(&argc, &argv));
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    test_exchange();
    test_exchanger();
    for (int continuous = 0; continuous < 2; continuous++) {
        test_a_send_that_is_too_long(continuous, 100);
        test_a_send_that_is_too_long(continuous, 1 << 20);
    }
    test_migrate();
    test_rollup();
    test_rollup_timeout();
    test_handshake();
    test_clock(200e-6, 0);
    test_clock(1000e-6, 0.2);
    test_clock_queries();
    test_a_refused_sync();
    return finish();
}
