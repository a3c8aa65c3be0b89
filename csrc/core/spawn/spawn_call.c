#include "spawn/spawn_call.h"

#include "base/error.h"
#include "platform/connect.h"
#include "platform/defaults.h"
#include "platform/mpich.h"
#include "platform/runtime.h"
#include "platform/settings.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static bool is_executable(const char *path)
{
    struct stat file;
    return stat(path, &file) == 0 && S_ISREG(file.st_mode) && access(path, X_OK) == 0;
}

static bool find_in(const char *folder, int length, const char *name, const char *cwd,
                    char program[PATH_MAX])
{
    bool absolute = length ? folder[0] == '/' : name[0] == '/';
    int needed = snprintf(program, PATH_MAX, "%s%s%.*s%s%s", absolute ? "" : cwd,
                          absolute ? "" : "/", length, folder, length ? "/" : "", name);
    return needed < PATH_MAX && is_executable(program);
}

/* A launch that fails inside MPI spoils the job's exit status, even if handled. */
static int find_program(const char *name, char cwd[PATH_MAX], char program[PATH_MAX])
{
    if (!getcwd(cwd, PATH_MAX))
        return dpm_fail(DPM_ERR_SPAWN, "cannot spawn from the working directory: %s",
                        strerror(errno));
    const char *path = strchr(name, '/') ? NULL : getenv("PATH");
    while (path && *path) {
        size_t length = strcspn(path, ":");
        if (find_in(path, (int)length, name, cwd, program))
            return DPM_OK;
        path += length + (path[length] == ':');
    }
    if (find_in("", 0, name, cwd, program))
        return DPM_OK;
    return dpm_fail(DPM_ERR_SPAWN, "cannot spawn '%s': %s", name,
                    access(program, F_OK) == 0 ? "it is not an executable file"
                                               : "there is no such program");
}

/* What csrc/stub/stub.c becomes if no warm process answers. */
static const char *const *without_stub(const char *const *command)
{
    const char *name = strrchr(command[0], '/');
    return name && strcmp(name, "/dpm-stub") == 0 && command[1] && command[2] ? command + 2
                                                                              : command;
}

/* For messages: the program itself, behind any `env NAME=VALUE...`. */
static const char *name_of(const char *const *command)
{
    int i = strcmp(command[0], "/usr/bin/env") == 0;
    while (i > 0 && command[i] && strchr(command[i], '='))
        i++;
    return command[i] ? command[i] : command[0];
}

/* A launcher that has read Slurm's allocation knows a host by its node's name. `dpm run` lists
 * those that differ, as in n1=host1,n2=host2. Returns the name's length. */
static int find_node_name(const char *host, const char **name)
{
    const char *entry = dpm_getenv("DPM_SLURM_STEPS") ? NULL : getenv("DPM_NODE_NAMES");
    size_t wanted = strcspn(host, ".");
    while (entry && strchr(entry, '=')) {
        const char *equals = strchr(entry, '=');
        if (strcspn(equals + 1, ".,") == wanted && strncasecmp(equals + 1, host, wanted) == 0) {
            *name = entry + (*entry == ',');
            return (int)(equals - *name);
        }
        entry = strchr(equals, ',');
    }
    *name = host;
    return (int)strlen(host);
}

static void name_host(dpm_spawn_call *call, const dpm_spawn_plan *plan)
{
    const char *name = NULL;
    int length = find_node_name(plan->host, &name);
    if (DPM_IS_MPICH)
        snprintf(call->host, sizeof call->host, "%.*s", length, name);
    else
        snprintf(call->host, sizeof call->host, "%.*s:%d", length, name, plan->count);
}

int dpm_spawn_call_prepare(dpm_spawn_call *call, const dpm_spawn_plan *plan)
{
    char cwd[PATH_MAX], program[PATH_MAX];
    call->log.descriptor = -1;
    DPM_TRY(dpm_require_spawn_settings());
    if (plan->across_hosts && !dpm_can_connect_across_hosts())
        return dpm_fail(DPM_ERR_SPAWN, "this build of Open MPI cannot spawn in a job with several "
                                       "hosts. Launch all the processes that the job will need");
    if (DPM_IS_MPICH)
        DPM_TRY(dpm_require_hydra_to_spawn(plan->is_far));
    const char *const *command = plan->is_far ? without_stub(plan->command) : plan->command;
    DPM_TRY(find_program(command[0], cwd, program));
    snprintf(call->name, sizeof call->name, "%s", name_of(without_stub(command)));
    call->count = plan->count;
    call->is_far = plan->is_far;
    /* The launcher may have more hosts than the job knows of, and would use their free slots. */
    if (plan->across_hosts || getenv("OMPI_COMM_WORLD_SIZE") || dpm_is_under_hydra())
        name_host(call, plan);
    if (!plan->is_far)
        dpm_wrapper_open(&call->log);
    const char *across = plan->is_far ? "far" : plan->across_hosts ? "near" : "-";
    call->arguments = dpm_wrapper_arguments(
        &(dpm_wrapper_call){plan->is_far ? "-" : call->log.path, call->name, cwd, across, program,
                            command + 1, plan->is_shielded, plan->is_ahead});
    if (!call->arguments)
        return dpm_no_memory();
    return dpm_protect_shell_arguments(&call->arguments);
}

int dpm_spawn_call_run(dpm_spawn_call *call, MPI_Comm *children)
{
    MPI_Comm self;
    MPI_Info info;
    dpm_await_departures(); /* Open MPI 4.1 can hang on a spawn while others finalise */
    DPM_TRY(DPM_MPI(MPI_Comm_dup(MPI_COMM_SELF, &self)));
    MPI_Comm_set_errhandler(self, MPI_ERRORS_RETURN);
    MPI_Info_create(&info);
#ifdef OPEN_MPI
    /* A spawn without a free slot ruins the job, and slots are freed late. */
    MPI_Info_set(info, "map_by", "slot:OVERSUBSCRIBE");
    MPI_Info_set(info, "bind_to", "none");
#endif
    if (call->host[0])
        MPI_Info_set(info, "host", call->host);
    if (call->is_far) /* the wrapper shell changes it, and can report a failure */
        MPI_Info_set(info, "wdir", "/");
    sigset_t blocked, before;
    sigemptyset(&blocked);
    if (DPM_IS_MPICH) /* the mpiexec that a singleton forks here would answer Ctrl-C by killing it
                       */
        sigaddset(&blocked, SIGINT);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    dpm_connect_across_hosts(call->is_far);
    dpm_mark_spawn(true);
    int status = DPM_MPI(PMPI_Comm_spawn(dpm_wrapper_program, call->arguments, call->count, info, 0,
                                         self, children, MPI_ERRCODES_IGNORE));
    dpm_mark_spawn(false);
    dpm_connect_across_hosts(false);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    MPI_Info_free(&info);
    MPI_Comm_free(&self);
    if (status != DPM_OK)
        return dpm_fail(DPM_ERR_SPAWN, "cannot spawn '%s': %s", call->name, dpm_error_message());
    MPI_Comm_set_errhandler(*children, MPI_ERRORS_RETURN);
    return DPM_OK;
}

void dpm_spawn_call_free(dpm_spawn_call *call)
{
    dpm_wrapper_close(&call->log);
    free((void *)call->arguments);
}
