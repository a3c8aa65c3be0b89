/* The parts of compiled.py, which names one as the argument. Each prints its seconds.
 *
 * With -DPLAIN this program knows nothing of dpm, and is the baseline. */
#define main example_main
#ifdef PLAIN
#include "../tests/plain_examples/stencil_3d.c"
#else
#include "../examples/stencil_3d.c"
#endif
#undef main

#include <string.h>

enum { BLOCKS = 41, STEPS = 500, IDLE_STEPS = 1000000, GROWS = 15 };

static int by_size(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void print_median(MPI_Comm comm, double *samples, size_t count)
{
    int rank;
    MPI_Comm_rank(comm, &rank);
    qsort(samples, count, sizeof *samples, by_size);
    if (rank == 0)
        printf("%g\n", samples[count / 2]);
}

static void stencil(MPI_Comm comm, int64_t n)
{
    domain d = split(comm, n);
    double *u = first_values(&d), *v = first_values(&d), samples[BLOCKS];
    for (int block = 0; block < BLOCKS; block++) {
        double started = MPI_Wtime();
        for (int i = 0; i < STEPS; i++) {
#ifndef PLAIN
            dpm_keep_array("u", u, MPI_DOUBLE, 3, d.shape, d.start, d.count, (int64_t[]){1, 1, 1});
            dpm_step(NULL, -1);
#endif
            exchange_ghosts(&d, u);
            diffuse(&d, u, v);
            double *next = v;
            v = u, u = next;
        }
        samples[block] = (MPI_Wtime() - started) / STEPS;
    }
    qsort(samples, BLOCKS, sizeof *samples, by_size);
    print_median(comm, samples, 1); /* the best block, since noise only adds time */
}

#ifdef PLAIN

/* What a program pays at each step to find out by hand whether it must change. */
static void idle(MPI_Comm comm)
{
    double started = MPI_Wtime();
    for (int i = 0, is_due = 0; i < IDLE_STEPS / 10; i++)
        MPI_Allreduce(MPI_IN_PLACE, &is_due, 1, MPI_INT, MPI_MAX, comm);
    print_median(comm, &(double){(MPI_Wtime() - started) / IDLE_STEPS * 10}, 1);
}

static void grow(char **argv)
{
    MPI_Comm parent, others, merged;
    MPI_Comm_get_parent(&parent);
    double started = MPI_Wtime();
    if (parent == MPI_COMM_NULL)
        MPI_Comm_spawn(argv[0], argv + 1, 1, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &others,
                       MPI_ERRCODES_IGNORE);
    else
        others = parent;
    MPI_Intercomm_merge(others, parent != MPI_COMM_NULL, &merged);
    MPI_Barrier(merged);
    print_median(merged, &(double){MPI_Wtime() - started}, 1);
    MPI_Comm_free(&merged);
    MPI_Comm_disconnect(&others);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    if (strcmp(argv[1], "grow") == 0)
        grow(argv);
    else if (strcmp(argv[1], "idle") == 0)
        idle(MPI_COMM_WORLD);
    else
        stencil(MPI_COMM_WORLD, atol(argv[2]));
    return MPI_Finalize();
}

#else

static void keep_five(const domain *d, double *u, double *v)
{
    static double time, rows[6];
    static int count;
    dpm_keep("time", &time, 1, MPI_DOUBLE);
    dpm_keep("count", &count, 1, MPI_INT);
    dpm_keep_array("u", u, MPI_DOUBLE, 3, d->shape, d->start, d->count, (int64_t[]){1, 1, 1});
    dpm_keep_array("v", v, MPI_DOUBLE, 3, d->shape, d->start, d->count, (int64_t[]){1, 1, 1});
    dpm_keep_rows("rows", rows, dpm_count_rows("rows", 1), 3, MPI_DOUBLE);
}

static void idle(MPI_Comm comm)
{
    domain d = split(comm, 8);
    double *u = first_values(&d), *v = first_values(&d), started = MPI_Wtime();
    do
        keep_five(&d, u, v);
    while (dpm_step(NULL, IDLE_STEPS));
    print_median(comm, &(double){(MPI_Wtime() - started) / IDLE_STEPS}, 1);
}

/* The pause lasts from rank 0's last step until both members have begun one. The spare then sleeps
 * for 100 ms before the next grow. */
static void grow(MPI_Comm comm, int64_t n)
{
    static double samples[GROWS], stopped_at;
    static int count;
    domain d = split(comm, n);
    double *u = first_values(&d), entered_at = MPI_Wtime();
    for (int64_t step;;) {
        dpm_keep("count", &count, 1, MPI_INT);
        dpm_keep_array("u", u, MPI_DOUBLE, 3, d.shape, d.start, d.count, (int64_t[]){1, 1, 1});
        if (!dpm_step(&step, -1))
            break;
        if (dpm_job_size(dpm_running_job()) == 2) {
            MPI_Barrier(comm);
            if (step > 0)
                samples[count++] = MPI_Wtime() - stopped_at;
            if (count == GROWS)
                break;
            dpm_job_resize(dpm_running_job(), 1, 1);
        } else if (MPI_Wtime() > entered_at + 0.1) {
            stopped_at = MPI_Wtime();
            dpm_job_resize(dpm_running_job(), 2, 1);
        }
    }
    if (dpm_done())
        print_median(comm, samples, GROWS);
    free(u);
    free_domain(&d);
}

/* The whole of a grow by spawning, which `dpm run` schedules for the second step. */
static void grow_cold(MPI_Comm comm)
{
    static double stopped_at;
    for (int64_t step; dpm_step(&step, 2); stopped_at = MPI_Wtime()) {
        MPI_Barrier(comm);
        if (step == 1)
            print_median(comm, &(double){MPI_Wtime() - stopped_at}, 1);
    }
}

int main(int argc, char **argv)
{
    dpm_start(&argc, &argv);
    for (MPI_Comm comm; dpm_enter(&comm);) {
        if (strcmp(argv[1], "grow") == 0)
            grow(comm, atol(argv[2]));
        else if (strcmp(argv[1], "cold") == 0)
            grow_cold(comm);
        else if (strcmp(argv[1], "idle") == 0)
            idle(comm);
        else
            stencil(comm, atol(argv[2]));
    }
    return dpm_finish();
}

#endif
