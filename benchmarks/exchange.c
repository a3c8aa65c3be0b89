/* Each of 2 ranks sends one message to the other: dpm against plain MPI. */
#include "report.h"

enum { TURNS = 15, EXCHANGE = 0, NBX, DENSE, EXCHANGER, BY_HAND, WAYS };
static int peer, size, rounds;
static char *out, *in;
static dpm_exchanger *plan;

static void by_exchange(void)
{
    dpm_message *received;
    int count;
    must(dpm_exchange(MPI_COMM_WORLD, &(dpm_message){peer, out, (size_t)size}, 1, &received,
                      &count));
    free(received);
}

static void by_nbx(void)
{
    MPI_Request send, barrier;
    int tag = rounds++ % 2, sent = 0, done = 0;
    MPI_Issend(out, size, MPI_BYTE, peer, tag, MPI_COMM_WORLD, &send);
    while (!done) {
        MPI_Message message;
        MPI_Status status;
        int found, bytes;
        MPI_Improbe(MPI_ANY_SOURCE, tag, MPI_COMM_WORLD, &found, &message, &status);
        if (found) {
            MPI_Get_count(&status, MPI_BYTE, &bytes);
            char *room = malloc((size_t)bytes);
            MPI_Mrecv(room, bytes, MPI_BYTE, &message, MPI_STATUS_IGNORE);
            free(room);
        }
        if (sent)
            MPI_Test(&barrier, &done, MPI_STATUS_IGNORE);
        else if (MPI_Test(&send, &sent, MPI_STATUS_IGNORE), sent)
            MPI_Ibarrier(MPI_COMM_WORLD, &barrier);
    }
}

static void by_alltoall(void)
{
    int sent[2] = {0}, received[2], offsets[2] = {0};
    sent[peer] = size;
    MPI_Alltoall(sent, 1, MPI_INT, received, 1, MPI_INT, MPI_COMM_WORLD);
    char *room = malloc((size_t)received[peer]);
    MPI_Alltoallv(out, sent, offsets, MPI_BYTE, room, received, offsets, MPI_BYTE, MPI_COMM_WORLD);
    free(room);
}

static void by_exchanger(void)
{
    must(dpm_exchanger_start(plan, DPM_RECEIVE, DPM_ALL_PEERS));
    must(dpm_exchanger_start(plan, DPM_SEND, DPM_ALL_PEERS));
    must(dpm_exchanger_wait(plan, DPM_RECEIVE, DPM_ALL_PEERS));
    must(dpm_exchanger_wait(plan, DPM_SEND, DPM_ALL_PEERS));
}

static void by_hand(void)
{
    MPI_Request requests[2];
    MPI_Irecv(in, size, MPI_BYTE, peer, 2, MPI_COMM_WORLD, &requests[0]);
    MPI_Isend(out, size, MPI_BYTE, peer, 2, MPI_COMM_WORLD, &requests[1]);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void compare(const char *label)
{
    void (*ways[WAYS])(void) = {by_exchange, by_nbx, by_alltoall, by_exchanger, by_hand};
    double seconds[WAYS][TURNS];
    int repeats = size > 1 << 20 ? 5 : 2000;
    for (int turn = 0; turn < TURNS * WAYS; turn++) {
        /* The cache takes several rounds to turn from one way's memory to the next's. */
        for (int i = 0; i < 10; i++)
            ways[turn % WAYS]();
        MPI_Barrier(MPI_COMM_WORLD);
        double started = MPI_Wtime();
        for (int i = 0; i < repeats; i++)
            ways[turn % WAYS]();
        seconds[turn % WAYS][turn / WAYS] = (MPI_Wtime() - started) / repeats;
    }
    for (int way = 0; way < WAYS; way++)
        qsort(seconds[way], TURNS, sizeof(double), ascending);
    int better = seconds[NBX][TURNS / 2] < seconds[DENSE][TURNS / 2] ? NBX : DENSE;
    char name[64];
    snprintf(name, sizeof name, "exchange in C, %s", label);
    report(name, seconds[EXCHANGE], better == NBX ? "NBX" : "Alltoall + Alltoallv", seconds[better],
           TURNS, size > 1 << 20 ? 1 : 1.1, "s");
    snprintf(name, sizeof name, "exchanger in C, %s", label);
    report(name, seconds[EXCHANGER], "Isend + Irecv", seconds[BY_HAND], TURNS, 1.1, "s");
}

int main(int argc, char **argv)
{
    const int sizes[] = {8, 1 << 10, 1 << 16, 1 << 23};
    const char *labels[] = {"8 B", "1 KiB", "64 KiB", "8 MiB"};
    must(dpm_init(&argc, &argv));
    MPI_Comm_rank(MPI_COMM_WORLD, &peer);
    peer = 1 - peer;
    must(dpm_exchanger_create(MPI_COMM_WORLD, 0, 0, &plan));
    for (int i = 0; i < 4; i++) {
        dpm_message buffer;
        size = sizes[i];
        must(dpm_exchanger_set(plan, DPM_SEND, peer, (size_t)size));
        must(dpm_exchanger_discover(plan, DPM_RECEIVE));
        /* All ways use the same memory. */
        must(dpm_exchanger_buffer(plan, DPM_SEND, peer, &buffer));
        out = buffer.data;
        for (int at = 0; at < size; at++)
            out[at] = (char)at;
        must(dpm_exchanger_buffer(plan, DPM_RECEIVE, peer, &buffer));
        in = buffer.data;
        compare(labels[i]);
    }
    must(dpm_exchanger_free(&plan));
    MPI_Finalize();
    return 0;
}
