#include "platform/mpich.h"

#include "base/command.h"
#include "base/error.h"
#include "platform/settings.h"
#include "platform/workarounds.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

bool dpm_is_under_hydra(void)
{
    return getenv("HYDI_CONTROL_FD") || getenv("HYDRA_BSTRAP_PGID");
}

static FILE *open_in_proc(long pid, const char *part)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%ld/%s", pid, part);
    return fopen(path, "re");
}

/* Returns the parent, or 0, and says whether the process itself is a launcher. */
static long read_stat(long pid, bool *is_launcher)
{
    char text[512] = "";
    FILE *file = open_in_proc(pid, "stat");
    if (!file)
        return 0;
    const char *name_end = fgets(text, sizeof text, file) ? strrchr(text, ')') : NULL;
    fclose(file);
    *is_launcher = strstr(text, " (mpiexec") != NULL;
    return name_end ? strtol(name_end + strlen(") S"), NULL, 10) : 0;
}

static bool lists_programs(long launcher)
{
    FILE *file = open_in_proc(launcher, "cmdline");
    if (!file)
        return false;
    char *word = NULL;
    size_t room = 0;
    bool lists = false;
    while (!lists && getdelim(&word, &room, '\0', file) > 0)
        lists = strcmp(word, ":") == 0 || strcmp(word, "-configfile") == 0;
    free(word);
    fclose(file);
    return lists;
}

/* Before MPI_Init, only the launcher's command line tells. */
bool dpm_is_among_programs_on_one_host(void)
{
    const char *size = getenv("PMI_SIZE"), *local_size = getenv("MPI_LOCALNRANKS");
    if (getenv("PMI_SPAWNED") || !size || !local_size || strcmp(size, local_size) != 0)
        return false;
    for (long pid = getppid(); pid > 0;) {
        bool is_launcher = false;
        long parent = read_stat(pid, &is_launcher);
        if (is_launcher)
            return lists_programs(pid);
        pid = parent;
    }
    return false;
}

static bool is_proxy_started_by_srun(void)
{
    char name[32] = "";
    const char *task = getenv("SLURM_TASK_PID");
    FILE *file = open_in_proc(task ? strtol(task, NULL, 10) : 0, "comm");
    if (!file)
        return false;
    bool is_proxy = fgets(name, sizeof name, file) && strcmp(name, "hydra_pmi_proxy\n") == 0;
    fclose(file);
    return is_proxy;
}

int dpm_require_hydra_to_spawn(bool is_far)
{
    int launched = 0;
    PMPI_Comm_size(MPI_COMM_WORLD, &launched);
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
