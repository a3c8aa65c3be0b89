/* A program that knows nothing of dpm, with the bad habits of real ones.
 *
 * It adds up its steps until the file "finish" exists. It writes its restart file "state" in place,
 * and would read a truncated one without a word. Each launch empties "frames", and adds to "log".
 * Its arguments are NAME=NUMBER, and it reads "state" only with resume=1. */
#define _GNU_SOURCE
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static volatile sig_atomic_t signals;
static char **arguments;

static int option(const char *name)
{
    size_t length = strlen(name);
    for (char **word = arguments; *word; word++)
        if (!strncmp(*word, name, length) && (*word)[length] == '=')
            return atoi(*word + length + 1);
    return 0;
}

static int exists(const char *path)
{
    return !access(path, F_OK);
}

static void count_signal(int number)
{
    (void)number;
    if (++signals > 1)
        _exit(134);
}

static void save(long step, long sum)
{
    FILE *file = fopen("state", "w");
    fprintf(file, "%ld\n", step);
    fflush(file);
    while (exists("stall"))
        usleep(10000);
    fprintf(file, "%ld\n", sum);
    fclose(file);
}

int main(int argc, char **argv)
{
    int rank, size;
    arguments = argv;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    long step = 0, sum = 0;
    FILE *state = option("resume") ? fopen("state", "r") : NULL;
    if (state && fscanf(state, "%ld %ld", &step, &sum) < 1)
        MPI_Abort(MPI_COMM_WORLD, 4);
    FILE *frames = fopen(rank ? "/dev/null" : "frames", "w");
    FILE *log = fopen(rank ? "/dev/null" : "log", "a");
    setvbuf(frames, NULL, _IOLBF, 0);
    setvbuf(log, NULL, _IOLBF, 0);
    fprintf(log, "step %ld of 100000 on %d\n", step, size);
    MPI_Barrier(MPI_COMM_WORLD);
    if (size == option("bad_size")) {
        fclose(fopen("state", "w"));
        MPI_Abort(MPI_COMM_WORLD, 3);
    }
    if (size == option("quitting_size"))
        return MPI_Finalize();
    while (exists("slow_start"))
        usleep(10000);
    if (option("signal"))
        signal(option("signal"), count_signal);

    int every = option("every"), news[2] = {0};
    while (!news[0] && !news[1]) {
        usleep(20000 / (option("scales") ? size : 1));
        sum += ++step;
        fprintf(frames, "%ld\n", step);
        fprintf(log, "step %ld of 100000 on %d\n", step, size);
        news[0] = exists("finish"), news[1] = signals || exists("STOP");
        MPI_Allreduce(MPI_IN_PLACE, news, 2, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
        if (!rank && (news[1] || (every && step % every == 0)))
            save(step, sum);
    }
    if (!rank && news[0]) {
        puts(sum == step * (step + 1) / 2 ? "right" : "wrong");
        fclose(fopen("done", "w"));
    }
    MPI_Finalize();
    return signals && !news[0];
}
