/* A shell between the launcher and each spawned program.
 *
 * A program that ends before it joins would leave MPI_Comm_spawn waiting, and its
 * exit status would end the job or become the job's. So on the owner's host the shell
 * writes the program's pid and status to a log, and while that exists it exits with 0.
 * Later, and on other hosts, it passes on how the program ended, if that started at all. */
#ifndef DPM_SHIM_H
#define DPM_SHIM_H

#include <limits.h>
#include <stdbool.h>

typedef struct {
    int descriptor; /* -1 without a log */
    char path[PATH_MAX];
} dpm_shim_log;

extern const char dpm_shim_program[];

void dpm_shim_open(dpm_shim_log *log);
void dpm_shim_close(dpm_shim_log *log);

typedef struct {
    const char *log; /* its path, or "-" on another host */
    const char *name, *folder;
    const char *across; /* the value of DPM_SPAWNED_ACROSS, or "-" */
    const char *program, *const *arguments;
} dpm_shim_call;

/* The shell's arguments, as dpm_copy_command gives them. */
char **dpm_shim_arguments(const dpm_shim_call *call);

/* The shell's status of the first program that has ended, or -1. */
int dpm_shim_first_status(const dpm_shim_log *log);

/* Kill the programs that are still running, and wait a moment for their shells. */
void dpm_shim_kill_all(const dpm_shim_log *log);

/* In the program: die with the shell, as the launcher takes the two for one. */
void dpm_shim_follow(void);

#endif
