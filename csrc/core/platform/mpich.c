#include "platform/mpich.h"

#include "base/command.h"
#include "base/error.h"
#include "platform/settings.h"
#include "platform/workarounds.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool is_proxy_started_by_srun(void)
{
    char path[64], name[32] = "";
    const char *task = getenv("SLURM_TASK_PID");
    snprintf(path, sizeof path, "/proc/%s/comm", task ? task : "0");
    FILE *file = fopen(path, "r");
    if (!file)
        return false;
    bool is_proxy = fgets(name, sizeof name, file) && strcmp(name, "hydra_pmi_proxy\n") == 0;
    fclose(file);
    return is_proxy;
}

int dpm_require_hydra_to_spawn(bool is_far)
{
    int launched = 0;
    MPI_Comm_size(MPI_COMM_WORLD, &launched);
    if (is_far && launched == 1)
        return dpm_fail(DPM_ERR_SPAWN, "MPICH would hang if a launch of one process spawned on "
                                       "another host. Launch two or more");
    /* Each spawn is then a job step, which waits for the launch's CPUs (pmodels/mpich#6804). */
    if (!dpm_getenv("SLURM_OVERLAP") && is_proxy_started_by_srun())
        return dpm_fail(DPM_ERR_SPAWN, "MPICH would hang if it spawned in this Slurm allocation. "
                                       "Set SLURM_OVERLAP=1 for mpiexec, or use `dpm run`");
    return DPM_OK;
}

enum { LONGEST_COMMAND = 60000 }; /* Hydra ends the job at a request of 64 KiB */

/* Sets $n to a newline and $b to a backslash, whether or not the pair arrives halved. */
static const char prelude[] = "n=${IFS#??}; b='\\\\'; b=${b%\"${b#?}\"}; exec /bin/sh";

static char *append_quoted(char *end, const char *word)
{
    end = stpcpy(end, " '");
    for (; *word; word++) {
        if (*word == '\n')
            end = stpcpy(end, "'\"$n\"'");
        else if (*word == '\\')
            end = stpcpy(end, "'\"$b\"'");
        else if (*word == '\'')
            end = stpcpy(end, "'\"'\"'");
        else
            *end++ = *word;
    }
    return stpcpy(end, "'");
}

/* Hydra cuts a spawn's argument at a newline, drops its backslashes, and crashes on an
 * empty one. So all travel in one line without any of those, which a shell takes apart. */
int dpm_protect_shell_arguments(char ***arguments)
{
    if (!dpm_uses(DPM_QUOTE_ARGUMENTS))
        return DPM_OK;
    size_t room = sizeof prelude;
    for (char **word = *arguments; *word; word++)
        room += strlen(" ''") + strlen("'\"$n\"'") * strlen(*word);
    char *line = malloc(room);
    if (!line)
        return dpm_no_memory();
    char *end = stpcpy(line, prelude);
    for (char **word = *arguments; *word; word++)
        end = append_quoted(end, *word);
    long length = end - line;
    free((void *)*arguments);
    *arguments = dpm_copy_command((const char *[]){"-c", line, NULL});
    free(line);
    if (length > LONGEST_COMMAND)
        return dpm_fail(DPM_ERR_SPAWN, "cannot spawn a command of %ld bytes: MPICH takes %d",
                        length, LONGEST_COMMAND);
    return *arguments ? DPM_OK : dpm_no_memory();
}
