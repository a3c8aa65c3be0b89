/* A shell between the launcher and each spawned program.
 *
 * A program that ends before it joins would leave MPI_Comm_spawn waiting, and its
 * exit status would end the job or become the job's. So on the owner's host the shell
 * writes the program's pid and status to a log, and while that exists it exits with 0.
 * Later, and on other hosts, it passes on how the program ended, if that started at all. */
#ifndef DPM_WRAPPER_SHELL_H
#define DPM_WRAPPER_SHELL_H

#include <limits.h>
#include <stdbool.h>

typedef struct {
    int descriptor; /* -1 without a log */
    char path[PATH_MAX];
} dpm_wrapper_log;

extern const char dpm_wrapper_program[];

void dpm_wrapper_open(dpm_wrapper_log *log);
void dpm_wrapper_close(dpm_wrapper_log *log);

typedef struct {
    const char *log; /* its path, or "-" on another host */
    const char *name, *folder;
    const char *across; /* the value of DPM_SPAWNED_ACROSS, or "-" */
    const char *program, *const *arguments;
    bool is_shielded; /* the program starts with SIGINT, SIGTERM and SIGUSR1 ignored */
    bool is_ahead;    /* nobody waits for it yet, as DPM_SPAWNED_AHEAD tells it */
} dpm_wrapper_call;

/* The shell's arguments, as dpm_copy_command gives them. */
char **dpm_wrapper_arguments(const dpm_wrapper_call *call);

/* The shell's status of the first program that has ended, or -1. */
int dpm_wrapper_first_status(const dpm_wrapper_log *log);

/* Kill the programs that are still running, and wait a moment for their shells. */
void dpm_wrapper_kill_all(const dpm_wrapper_log *log);

/* In the program: die with the shell, as the launcher takes the two for one. */
void dpm_wrapper_follow(void);

#endif
