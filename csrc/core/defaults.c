/* The MPI settings that a job on one host gets unless its user chose others. */
#include "connect.h"
#include "error.h"
#include "mpich.h"
#include "runtime.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Slurm's PMI and PMIx servers cannot spawn, and asking them ends the job. */
static int require_no_srun(void)
{
    const char *job = getenv("PMIX_NAMESPACE");
    if (job ? strncmp(job, "slurm.", strlen("slurm.")) != 0
            : !getenv("SLURM_STEP_ID") || !getenv("PMI_JOBID"))
        return DPM_OK;
    return dpm_fail(DPM_ERR_SPAWN,
                    "a job that srun has started cannot spawn, so it is elastic only within its "
                    "tasks. Ask srun for more and start with a smaller size=, or use `dpm run`");
}

#ifdef OPEN_MPI

/* Lists what dpm set, so that a job launched from this process can tell those
 * variables from its user's. The prefix makes mpiexec carry it to other hosts with them. */
#define CHOSEN "OMPI_MCA_dpm_chosen_settings"

static bool configured, in_time;

static long number_in(const char *name, long otherwise)
{
    const char *text = getenv(name);
    return text ? strtol(text, NULL, 10) : otherwise;
}

static bool is_singleton(void)
{
    return !getenv("OMPI_COMM_WORLD_SIZE") && !getenv("PMIX_RANK") && !getenv("PMI_RANK");
}

static bool on_one_host(void)
{
    if (getenv("DPM_HOSTS") || getenv(DPM_SPAWNED_ACROSS))
        return false;
    if (number_in("SLURM_JOB_NUM_NODES", 1) > 1 || number_in("PBS_NUM_NODES", 1) > 1 ||
        number_in("OMPI_MCA_orte_num_nodes", 1) > 1)
        return false;
    if (getenv("OMPI_COMM_WORLD_SIZE"))
        return number_in("OMPI_COMM_WORLD_SIZE", 0) == number_in("OMPI_COMM_WORLD_LOCAL_SIZE", 0);
    return is_singleton() || getenv("SLURM_JOB_NUM_NODES");
}

static bool in_users_file(const char *parameter)
{
    char line[PATH_MAX];
    const char *home = getenv("HOME");
    snprintf(line, sizeof line, "%s/.openmpi/mca-params.conf", home ? home : "");
    FILE *file = fopen(line, "r");
    if (!file)
        return false;
    bool found = false;
    while (!found && fgets(line, sizeof line, file)) {
        char *key = line + strspn(line, " \t");
        key[strcspn(key, " \t=")] = '\0';
        found = strcmp(key, parameter) == 0;
    }
    fclose(file);
    return found;
}

static bool is_set(const char *parameter)
{
    char name[64];
    snprintf(name, sizeof name, "OMPI_MCA_%s", parameter);
    return getenv(name) || in_users_file(parameter);
}

static bool has_chosen_interfaces(void)
{
    return is_set("btl_tcp_if_include") || is_set("btl_tcp_if_exclude");
}

static void choose(const char *name, const char *value)
{
    char list[1024];
    const char *before = getenv(CHOSEN);
    if (getenv(name))
        return;
    snprintf(list, sizeof list, "%s%s=%s;", before ? before : "", name, value);
    setenv(CHOSEN, list, 1);
    setenv(name, value, 1);
}

static void forget_inherited_choices(void)
{
    char list[1024], *rest = NULL;
    const char *inherited = getenv(CHOSEN);
    snprintf(list, sizeof list, "%s", inherited ? inherited : "");
    for (char *name = strtok_r(list, ";", &rest); name; name = strtok_r(NULL, ";", &rest)) {
        char *value = strchr(name, '=');
        if (!value)
            continue;
        *value++ = '\0';
        const char *current = getenv(name);
        if (current && strcmp(current, value) == 0)
            unsetenv(name);
    }
    unsetenv(CHOSEN);
}

/* Open MPI 5 starts its runtime from PATH, where an environment that was not
 * activated does not have it (open-mpi/ompi#12349). */
static void put_runtime_on_path(void)
{
    char folder[PATH_MAX], *path = NULL;
    struct stat facts;
    const char *old = getenv("PATH");
    if (dpm_find_mpi_program("prte", folder, &facts) &&
        asprintf(&path, "%s:%s", old ? old : "/usr/bin:/bin", folder) >= 0) {
        setenv("PATH", path, 1);
        free(path);
    }
}

void dpm_configure(void)
{
    int initialised = 0;
    MPI_Initialized(&initialised);
    if (configured)
        return;
    configured = true;
    /* A spawned process must keep what it inherits: both sides need the same pml. */
    bool spawned = getenv("OMPI_PARENT_PORT") != NULL;
    in_time = !initialised || spawned;
    const char *across = getenv(DPM_SPAWNED_ACROSS);
    dpm_connect_across_hosts(spawned && !initialised && across && strcmp(across, "far") == 0);
    if (initialised || spawned)
        return;
    forget_inherited_choices();
    if (!on_one_host())
        return;

    /* Spawns talk by TCP, which skips loopback unless it is told otherwise. */
    if (!has_chosen_interfaces())
        choose("OMPI_MCA_btl_tcp_if_include", "lo");
    /* Probing for networks makes each spawn a second slower. The other programs
     * of a launch may not use dpm, and all must agree on the pml. */
    if (number_in("OMPI_NUM_APP_CTX", 1) == 1 && !is_set("pml") && !is_set("mtl")) {
        choose("OMPI_MCA_pml", "ob1");
        if (!is_set("btl"))
            choose("OMPI_MCA_btl", OMPI_MAJOR_VERSION < 5 ? "self,vader,tcp" : "self,sm,tcp");
    }
    if (!is_singleton())
        return;
    if (!is_set("oob_tcp_if_include") && !is_set("oob_tcp_if_exclude"))
        choose("OMPI_MCA_oob_tcp_if_include", "lo");
    if (OMPI_MAJOR_VERSION < 5)
        return;
    put_runtime_on_path();
    /* PMIx's shared store must be mapped at the launcher's address. Where that is
     * taken, a spawn dies in MPI_Init (openpmix/openpmix#3886). Only a singleton
     * can choose: a launcher crashes if its processes differ in their store. */
    choose("PMIX_MCA_gds", "hash");
    /* The process is root already; its spawns would only be refused. */
    if (geteuid() == 0) {
        choose("PRTE_ALLOW_RUN_AS_ROOT", "1");
        choose("PRTE_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
    }
}

int dpm_require_spawn_settings(void)
{
    DPM_TRY(require_no_srun());
    if (in_time || !on_one_host() || has_chosen_interfaces())
        return DPM_OK;
    return dpm_fail(DPM_ERR_SPAWN,
                    "MPI was initialised before dpm could choose its network settings, and a "
                    "spawn could now crash the job. Put `import dpm` above `from mpi4py import "
                    "MPI` (in C, call dpm_init in place of MPI_Init), or set "
                    "OMPI_MCA_btl_tcp_if_include=lo before the launch");
}

#else

void dpm_configure(void)
{
    dpm_configure_mpich();
}

int dpm_require_spawn_settings(void)
{
    return require_no_srun();
}

#endif
