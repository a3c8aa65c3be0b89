/* The wrapper shell's log outlives the programs in it, whose pids may go to other processes. */
#include "check.h"

#include "base/wait.h"
#include "spawn/wrapper_shell.h"

#include <signal.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static pid_t start_shell(const dpm_wrapper_log *log)
{
    const char *seconds[] = {"60", NULL};
    char **arguments = dpm_wrapper_arguments(
        &(dpm_wrapper_call){log->path, "sleep", "/", "-", "sleep", seconds, false, false});
    char *words[16] = {(char *)dpm_wrapper_program};
    for (int i = 0; arguments[i]; i++)
        words[i + 1] = arguments[i];
    pid_t shell = fork();
    if (shell == 0)
        _exit(execv(dpm_wrapper_program, words));
    free(arguments);
    return shell;
}

int main(void)
{
    dpm_wrapper_log log;
    dpm_wrapper_open(&log);
    pid_t shell = start_shell(&log), bystander = fork();
    if (bystander == 0)
        _exit(pause());
    for (struct stat file = {0}; file.st_size == 0; dpm_wakeup_sleep(NULL, 1e-3))
        CHECK(fstat(log.descriptor, &file) == 0);

    /* A second program has ended with status 7, and the bystander has the pid that it had. */
    lseek(log.descriptor, 0, SEEK_END);
    dprintf(log.descriptor, "%d -1\n0 7\n", (int)bystander);
    CHECK(dpm_wrapper_first_status(&log) == 7);
    dpm_wrapper_kill_all(&log);

    int status = 0;
    kill(bystander, SIGTERM);
    CHECK(waitpid(bystander, &status, 0) == bystander && WTERMSIG(status) == SIGTERM);
    CHECK(waitpid(shell, &status, 0) == shell && status == 0);
    char text[128] = "";
    CHECK(pread(log.descriptor, text, sizeof text - 1, 0) > 0 && strstr(text, "\n0 137\n"));
    dpm_wrapper_close(&log);
    puts("passed");
    return 0;
}
