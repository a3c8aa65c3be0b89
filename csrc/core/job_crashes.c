/* Names the member in a crash, since the launcher knows only the rank that it launched.
 * And gives some others a moment to say where they are, before the launcher kills them. */
#include "job_layers.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static const int fatal_signals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};
enum { SIGNAL_COUNT = sizeof fatal_signals / sizeof *fatal_signals, MOST_OTHERS = 8 };

/* Signal handlers belong to the process, so these do too. */
static struct sigaction earlier[SIGNAL_COUNT];
static char report[256];
static pid_t others[MOST_OTHERS];
static int other_count;
static bool is_installed;

static void on_crash(int number)
{
    for (int i = 0; i < SIGNAL_COUNT; i++)
        sigaction(fatal_signals[i], &earlier[i], NULL);
    ssize_t written = write(STDERR_FILENO, report, strlen(report));
    (void)written;
    for (int i = 0; i < other_count; i++)
        kill(others[i], SIGURG);
    if (other_count > 0)
        nanosleep(&(struct timespec){.tv_nsec = 500000000}, NULL);
    raise(number);
}

void dpm_job_name_in_crashes(const dpm_job *job, bool tells_others)
{
    other_count = 0;
    for (int rank = 0; tells_others && rank < job->pool.table.size && other_count < MOST_OTHERS;
         rank++) {
        const dpm_process *other = dpm_member_of(&job->pool.table, rank);
        if (other->site == job->pool.self.site && rank != job->pool.self.rank)
            others[other_count++] = other->pid;
    }
    snprintf(report, sizeof report, "dpm: rank %d of %d has crashed\n", job->pool.self.rank,
             job->pool.table.size);
}

void dpm_report_crashes(bool is_wanted)
{
    other_count = 0;
    report[0] = '\0';
    struct sigaction action = {.sa_handler = on_crash, .sa_flags = SA_ONSTACK | SA_NODEFER};
    for (int i = 0; i < SIGNAL_COUNT && is_installed != is_wanted; i++) {
        struct sigaction current;
        sigaction(fatal_signals[i], NULL, &current);
        if (is_wanted)
            sigaction(fatal_signals[i], &action, &earlier[i]);
        else if (current.sa_handler == on_crash)
            sigaction(fatal_signals[i], &earlier[i], NULL);
    }
    is_installed = is_wanted;
}
