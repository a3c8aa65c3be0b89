#include "spawn/wrapper_shell.h"

#include "base/command.h"
#include "base/wait.h"
#include "platform/connect.h"
#include "platform/settings.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/prctl.h>
#endif

const char dpm_wrapper_program[] = "/bin/sh";

/* $0 is the log, or - on another host. MPICH may have its socket at 7 or 9. The launcher signals
 * the whole process group, which the shell outlasts. Without a log, only 126 and 127 surely mean
 * that the program never started. The shell's own word on a death, such as "Killed", is dropped.
 * The launcher gives the first of a batch a pipe for its input, and never closes it.
 *
 * The owner locks the log until it removes it. So a log that is left unlocked tells of the owner's
 * death, after which the program would wait in MPI_Init for ever, and the launcher for it.
 *
 * Hydra's exit status leaves out spawned processes, and can be 0 after one has crashed. So the
 * shell hides a crash from it for a moment, in which an owner on this host ends the job. */
static const char script[] = "trap : INT TERM USR1 USR2\n"
                             "name=$1 folder=$2 across=$3 shield=$4; shift 4\n"
                             "[ $shield = - ] || trap '' INT TERM USR1\n"
                             "while [ \"$1\" != -- ]; do export \"$1\"; shift; done; shift\n"
                             "[ $across = - ] || export " DPM_SPAWNED_ACROSS "=$across\n"
                             "case ${PMI_FD-} in 7|9) exec 8<&$PMI_FD; PMI_FD=8; esac\n"
                             "logs() { [ \"$0\" != - ] && [ -O \"$0\" ] && [ ! -h \"$0\" ]; }\n"
                             "if logs; then exec 9>>\"$0\"; else exec 9>/dev/null; fi\n"
                             "(logs && flock -s \"$0\" true && logs && "
                             "kill -s KILL -- -$$) >/dev/null 2>&1 8<&- 9>&- &\n"
                             "if [ \"$0\" = - ] && ! cd \"$folder\"; then status=127; else\n"
                             "  /bin/sh -c 'exec 2>&7 7>&-; echo $$ -1 >&9; exec \"$@\" 9>&-' "
                             "\"$1\" \"$@\" 7>&2 2>/dev/null </dev/null\n"
                             "  status=$?\n"
                             "fi\n"
                             "case $0$status in -126|-127)\n"
                             "  echo \"dpm: $name cannot start in $folder on $(uname -n)\" >&2\n"
                             "  exit 0\n"
                             "esac\n"
                             "if logs; then\n"
                             "  how=\"exited with status $status\"\n"
                             "  [ $status -gt 128 ] && how=\"died of signal $((status - 128))\"\n"
                             "  echo \"dpm: $name $how before it joined the job\" >&2\n"
                             "  echo 0 $status >&9; exit 0\n"
                             "fi\n"
                             "trap - INT TERM USR1 USR2\n"
                             "case ${PMI_FD+hydra}$0:$status in hydra/*:13[2-9]) sleep 3; esac\n"
                             "if [ $status -gt 128 ] && [ $status -lt 144 ]; then ulimit -c 0; "
                             "kill -$((status - 128)) $$; fi\n"
                             "exit $status";

void dpm_wrapper_open(dpm_wrapper_log *log)
{
    /* The first is the launcher's, and goes with it even if the owner is killed. */
    const char *folders[] = {getenv("PMIX_SERVER_TMPDIR"), getenv("TMPDIR"), "/tmp"};
    log->descriptor = -1;
    for (size_t i = 0; i < sizeof folders / sizeof *folders && log->descriptor < 0; i++) {
        if (folders[i] && folders[i][0] == '/') {
            snprintf(log->path, sizeof log->path, "%s/dpm-spawn-XXXXXX", folders[i]);
            log->descriptor = mkostemp(log->path, O_CLOEXEC);
        }
    }
    if (log->descriptor >= 0)
        flock(log->descriptor, LOCK_EX); /* where there are no locks, the shell's fails too */
}

char **dpm_wrapper_arguments(const dpm_wrapper_call *call)
{
    const char *head[] = {"-c",
                          script,
                          call->log,
                          call->name,
                          call->folder,
                          call->across,
                          call->is_shielded ? "+" : "-",
                          call->is_ahead ? "DPM_SPAWNED_AHEAD=1" : NULL,
                          NULL};
    const char *program[] = {"--", call->program, NULL};
    const char *const *parts[] = {head, dpm_setting_assignments(), program, call->arguments};
    size_t count = 0;
    for (int part = 0; part < 4; part++)
        for (const char *const *word = parts[part]; *word; word++)
            count++;
    const char **words = (const char **)calloc(count + 1, sizeof *words), **end = words;
    if (!words)
        return NULL;
    for (int part = 0; part < 4; part++)
        for (const char *const *word = parts[part]; *word; word++)
            *end++ = *word;
    char **copy = dpm_copy_command(words);
    free((void *)words);
    return copy;
}

void dpm_wrapper_close(dpm_wrapper_log *log)
{
    if (log->descriptor < 0)
        return;
    unlink(log->path);
    flock(log->descriptor, LOCK_UN); /* a forked child may share it */
    close(log->descriptor);
    log->descriptor = -1;
}

/* Whether the process with that folder in /proc is the child of a shell that writes to the log. */
static bool is_logged_program(const dpm_wrapper_log *log, int folder)
{
    char text[512] = "", path[64];
    int file = openat(folder, "stat", O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return false;
    const char *name_end = read(file, text, sizeof text - 1) > 0 ? strrchr(text, ')') : NULL;
    close(file);
    if (!name_end)
        return false;
    long parent = strtol(name_end + strlen(") S"), NULL, 10);
    snprintf(path, sizeof path, "/proc/%ld/fd/9", parent);
    struct stat own, parents;
    return parent != getpid() && fstat(log->descriptor, &own) == 0 && stat(path, &parents) == 0 &&
           own.st_dev == parents.st_dev && own.st_ino == parents.st_ino;
}

/* The program may have ended, and another process may have its pid. An open folder in /proc
 * stands for one process for good, and since Linux 5.1 it can be signalled. */
static void kill_program(const dpm_wrapper_log *log, pid_t pid)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/%d", (int)pid);
    int folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0)
        return;
    bool is_due = is_logged_program(log, folder);
#ifdef SYS_pidfd_send_signal
    is_due =
        is_due && syscall(SYS_pidfd_send_signal, folder, SIGKILL, NULL, 0) < 0 && errno != ESRCH;
#endif
    if (is_due)
        kill(pid, SIGKILL);
    close(folder);
}

typedef struct {
    int running, first_status;
} tally;

/* Each line has a pid and -1, or 0 and a status. */
static tally read_log(const dpm_wrapper_log *log, bool kills)
{
    tally seen = {0, -1};
    char line[32];
    for (off_t at = 0; log->descriptor >= 0;) {
        ssize_t length = pread(log->descriptor, line, sizeof line - 1, at);
        char *end = length > 0 ? memchr(line, '\n', (size_t)length) : NULL, *rest = NULL;
        if (!end)
            break;
        *end = '\0';
        at += end - line + 1;
        pid_t pid = (pid_t)strtol(line, &rest, 10);
        seen.running += pid > 0 ? 1 : -1;
        if (pid > 0 && kills)
            kill_program(log, pid);
        if (pid == 0 && seen.first_status < 0)
            seen.first_status = (int)strtol(rest, NULL, 10);
    }
    return seen;
}

int dpm_wrapper_first_status(const dpm_wrapper_log *log)
{
    return read_log(log, false).first_status;
}

static int test_all_ended(void *log, bool *done)
{
    *done = read_log(log, false).running == 0;
    return DPM_OK;
}

void dpm_wrapper_kill_all(const dpm_wrapper_log *log)
{
    /* The rest may be about to fail alike, and to say why. */
    dpm_waiting waiting = {.test = test_all_ended, .subject = (void *)log, .patience = DPM_SLEEP};
    waiting.deadline = dpm_seconds() + 0.5;
    if (dpm_wait(&waiting) == DPM_OK)
        return;
    read_log(log, true);
    waiting.deadline = dpm_seconds() + 1;
    dpm_wait(&waiting);
}

void dpm_wrapper_follow(void)
{
#ifdef __linux__
    prctl(PR_SET_PDEATHSIG, SIGKILL);
#endif
}
