/* The C benchmarks' way to write a line for run.py. */
#ifndef REPORT_H
#define REPORT_H

#include <dpm.h>

#include <stdio.h>
#include <stdlib.h>

static void must(int status)
{
    if (status != DPM_OK) {
        fprintf(stderr, "%s\n", dpm_error_message());
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static void print_samples(const char *name, const double *samples, int count)
{
    printf("\"%s\", [", name);
    for (int i = 0; i < count; i++)
        printf("%s%g", i ? ", " : "", samples[i]);
    printf("], ");
}

static void report(const char *name, const double *ours, const char *baseline_name,
                   const double *baseline, int count, double most, const char *unit)
{
    int rank;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank != 0)
        return;
    printf("MEASURE [");
    print_samples(name, ours, count);
    print_samples(baseline_name, baseline, count);
    printf("%g, \"%s\"]\n", most, unit);
}

#endif
