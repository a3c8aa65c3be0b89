/* Rounds and messages, which say more than time does with few cores. The baselines
 * are those of rank 0 dealing with each rank in turn: p - 1. */
#include "report.h"

#include "../csrc/core/protocols/clock.h"
#include "../csrc/core/protocols/rollup.h"

/* A source of its own makes each rank's clock a distinct one. */
static double own_time(void *unused)
{
    (void)unused;
    return MPI_Wtime();
}

int main(int argc, char **argv)
{
    int size, levels = 0;
    char name[64];
    dpm_clock *clock;
    dpm_rollup *rollup;
    must(dpm_init(&argc, &argv));
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    while (1 << levels < size)
        levels++;
    double linear = size - 1;

    must(dpm_clock_create(MPI_COMM_WORLD, 0, own_time, NULL, &clock));
    snprintf(name, sizeof name, "clock rounds, %d ranks", size);
    report(name, &(double){clock->rounds}, "one by one", &linear, 1, levels / linear + 1e-5, "");
    dpm_clock_free(&clock);

    must(dpm_rollup_begin(MPI_COMM_WORLD, "x", 1, 0, 4, NULL, NULL, -1, &rollup));
    must(dpm_rollup_wait(rollup));
    snprintf(name, sizeof name, "messages to a rollup's root, fan-out 4, %d ranks", size);
    report(name, &(double){dpm_rollup_messages(rollup)}, "one by one", &linear, 1,
           4 / linear + 1e-5, "");
    dpm_rollup_free(&rollup);
    MPI_Finalize();
    return 0;
}
