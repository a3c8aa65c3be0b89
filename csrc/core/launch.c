#include "launch.h"

#include "connect.h"
#include "error.h"
#include "runtime.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

char **dpm_copy_command(const char *const *command)
{
    size_t count = 0, bytes = 0;
    while (command[count])
        bytes += strlen(command[count++]) + 1;
    char **copy = (char **)malloc((count + 1) * sizeof *copy + bytes);
    if (!copy)
        return NULL;
    char *text = (char *)(copy + count + 1);
    for (size_t i = 0; i < count; i++) {
        copy[i] = text;
        text = stpcpy(text, command[i]) + 1;
    }
    copy[count] = NULL;
    return copy;
}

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

/* For messages: the program itself, behind any `env NAME=VALUE...`. */
static const char *name_of(const char *const *command)
{
    int i = strcmp(command[0], "/usr/bin/env") == 0;
    while (i > 0 && command[i] && strchr(command[i], '='))
        i++;
    return command[i] ? command[i] : command[0];
}

static MPI_Info describe_placement(const dpm_spawn_part *part, bool is_first, bool across_hosts)
{
    MPI_Info info;
    char host[DPM_HOST_BYTES + 16];
    MPI_Info_create(&info);
#ifdef OPEN_MPI
    /* A spawn without a free slot ruins the job, and slots are freed late. These two hold for the
     * whole batch, and are refused if they are repeated. */
    if (is_first) {
        MPI_Info_set(info, "map_by", "slot:OVERSUBSCRIBE");
        MPI_Info_set(info, "bind_to", "none");
    }
    snprintf(host, sizeof host, "%.200s:%d", part->host, part->count);
    /* The launcher may have more hosts than the job knows of, and would use their free slots. */
    across_hosts |= getenv("OMPI_COMM_WORLD_SIZE") != NULL;
#else
    (void)is_first;
    snprintf(host, sizeof host, "%s", part->host);
#endif
    if (across_hosts)
        MPI_Info_set(info, "host", host);
    if (part->is_far) /* the shim changes it, and can report a failure */
        MPI_Info_set(info, "wdir", "/");
    return info;
}

int dpm_launch_prepare(dpm_launch *launch, const dpm_spawn_plan *plan)
{
    char cwd[PATH_MAX], program[PATH_MAX];
    launch->log.descriptor = -1;
    DPM_TRY(dpm_require_spawn_settings());
    if (plan->across_hosts && !dpm_can_connect_across_hosts())
        return dpm_fail(DPM_ERR_SPAWN, "this build of Open MPI cannot spawn in a job with several "
                                       "hosts. Launch all the processes that the job will need");
    DPM_TRY(find_program(plan->command[0], cwd, program));
    snprintf(launch->name, sizeof launch->name, "%s", name_of(plan->command));
    size_t count = (size_t)plan->part_count;
    launch->programs = (char **)calloc(count, sizeof *launch->programs);
    launch->arguments = (char ***)calloc(count, sizeof *launch->arguments);
    launch->counts = calloc(count, sizeof *launch->counts);
    launch->placements = (MPI_Info *)calloc(count, sizeof(MPI_Info));
    if (!launch->programs || !launch->arguments || !launch->counts || !launch->placements)
        return dpm_no_memory();
    for (size_t i = 0; i < count; i++)
        launch->crosses_hosts |= plan->parts[i].is_far;
    dpm_shim_open(&launch->log);
    for (size_t i = 0; i < count; i++) {
        const dpm_spawn_part *part = &plan->parts[i];
        const char *across = launch->crosses_hosts ? "far" : plan->across_hosts ? "near" : "-";
        dpm_shim_call call = {part->is_far ? NULL : &launch->log,
                              launch->name,
                              cwd,
                              across,
                              program,
                              plan->command + 1};
        launch->arguments[i] = dpm_shim_arguments(&call);
        if (!launch->arguments[i])
            return dpm_no_memory();
        launch->programs[i] = (char *)dpm_shim_program;
        launch->counts[i] = part->count;
        launch->placements[i] = describe_placement(part, i == 0, plan->across_hosts);
        launch->part_count++;
    }
    return DPM_OK;
}

int dpm_launch_run(dpm_launch *launch, MPI_Comm *children)
{
    MPI_Comm self;
    dpm_await_departures(); /* Open MPI 4.1 can hang on a spawn while others finalise */
    DPM_TRY(DPM_MPI(MPI_Comm_dup(MPI_COMM_SELF, &self)));
    MPI_Comm_set_errhandler(self, MPI_ERRORS_RETURN);
    dpm_connect_across_hosts(launch->crosses_hosts);
    int status = DPM_MPI(MPI_Comm_spawn_multiple(
        launch->part_count, launch->programs, launch->arguments, launch->counts, launch->placements,
        0, self, children, MPI_ERRCODES_IGNORE));
    dpm_connect_across_hosts(false);
    MPI_Comm_free(&self);
    if (status != DPM_OK)
        return dpm_fail(DPM_ERR_SPAWN, "cannot spawn '%s': %s", launch->name, dpm_error_message());
    MPI_Comm_set_errhandler(*children, MPI_ERRORS_RETURN);
    return DPM_OK;
}

void dpm_launch_free(dpm_launch *launch)
{
    dpm_shim_close(&launch->log);
    for (int i = 0; i < launch->part_count; i++) {
        free((void *)launch->arguments[i]);
        MPI_Info_free(&launch->placements[i]);
    }
    free((void *)launch->programs);
    free((void *)launch->arguments);
    free(launch->counts);
    free((void *)launch->placements);
}
