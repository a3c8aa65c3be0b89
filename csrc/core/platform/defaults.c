#include "platform/defaults.h"

#include "base/error.h"
#include "platform/connect.h"
#include "platform/forwarding.h"
#include "platform/library.h"
#include "platform/mpich.h"
#include "platform/progress.h"
#include "platform/settings.h"
#include "platform/site.h"
#include "platform/ucx.h"
#include "platform/workarounds.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define FIRST_OF(...) dpm_find_runtime_setting((const char *[]){__VA_ARGS__, NULL})
#define ANY_OF(...) FIRST_OF(__VA_ARGS__).is_set

/* Transports for networks. A job on one host has no use for them, and probing for them makes each
 * spawn a second slower. */
static const char network_btls[] = "ofi,openib,portals4,uct,ugni,usnic";

static bool has_chosen; /* in time for MPI_Init */

static bool wants_defaults(void)
{
    const char *choice = getenv("DPM_MPI_DEFAULTS");
    return !choice || (strcasecmp(choice, "off") != 0 && strcmp(choice, "0") != 0);
}

static bool is_spawned(void)
{
    return getenv("OMPI_PARENT_PORT") != NULL;
}

static bool is_singleton(void)
{
    return !getenv("OMPI_COMM_WORLD_SIZE") && !getenv("PMIX_RANK") && !getenv("PMI_RANK") &&
           !getenv("PMI_PORT");
}

static long number_in(const char *name, long otherwise)
{
    const char *text = getenv(name);
    return text ? strtol(text, NULL, 10) : otherwise;
}

static bool is_on_one_host(void)
{
    if (dpm_getenv("DPM_HOSTS") || getenv(DPM_SPAWNED_ACROSS) || dpm_allocation_spans_hosts() ||
        number_in("OMPI_MCA_orte_num_nodes", 1) > 1)
        return false;
    if (getenv("OMPI_COMM_WORLD_SIZE"))
        return number_in("OMPI_COMM_WORLD_SIZE", 0) == number_in("OMPI_COMM_WORLD_LOCAL_SIZE", 0);
    return is_singleton() || getenv("SLURM_JOB_NUM_NODES");
}

/* Whether a choice of components leaves dpm room to narrow it: there is none, or it only rules
 * some out. */
static bool can_narrow(const dpm_site_setting *choice)
{
    return !choice->is_final && (!choice->value[0] || choice->value[0] == '^');
}

/* Spawns talk by TCP, which skips loopback by default, and a host may have no other interface. A
 * list of interfaces to leave out is meant for jobs across hosts, so loopback is taken off it.
 * Adding a list to include would turn TCP off altogether. */
static void allow_loopback(void)
{
    dpm_site_setting excluded = dpm_find_mpi_setting("btl_tcp_if_exclude");
    if (dpm_find_mpi_setting("btl_tcp_if_include").is_set || excluded.is_final)
        return;
    if (!excluded.is_set) {
        dpm_add_setting("OMPI_MCA_btl_tcp_if_include", "lo");
        return;
    }
    char kept[DPM_SETTING_BYTES + 8] = "sppp", *end = kept + strlen(kept), *rest = NULL;
    bool has_loopback = false;
    for (char *name = strtok_r(excluded.value, ",", &rest); name;
         name = strtok_r(NULL, ",", &rest)) {
        if (strcmp(name, "lo") == 0 || strncmp(name, "127.", strlen("127.")) == 0)
            has_loopback = true;
        else
            end = stpcpy(stpcpy(end, ","), name);
    }
    if (has_loopback)
        dpm_add_setting("OMPI_MCA_btl_tcp_if_exclude", kept);
}

static void skip_networks(void)
{
    char narrowed[DPM_SETTING_BYTES + sizeof network_btls + 2];
    dpm_site_setting pml = dpm_find_mpi_setting("pml"), mtl = dpm_find_mpi_setting("mtl");
    dpm_site_setting btl = dpm_find_mpi_setting("btl");
    if (!can_narrow(&pml) || strstr(pml.value, "ob1") || (mtl.value[0] && mtl.value[0] != '^'))
        return;
    dpm_add_setting("OMPI_MCA_pml", "ob1");
    snprintf(narrowed, sizeof narrowed, "%s%s%s", btl.value[0] ? btl.value : "^",
             btl.value[0] ? "," : "", network_btls);
    if (can_narrow(&btl))
        dpm_add_setting("OMPI_MCA_btl", narrowed);
}

/* Intel MPI gets ready for spawns only if it is told to, in parents and children alike. */
static void enable_spawns(dpm_setter *set, void *target)
{
    if (dpm_has_loaded_intel_mpi() && wants_defaults() && !getenv("I_MPI_SPAWN"))
        set("I_MPI_SPAWN", "on", target);
}

void dpm_choose_for_launcher(bool on_one_host, dpm_setter *set, void *target)
{
    enable_spawns(set, target);
    if (DPM_IS_MPICH || !wants_defaults())
        return;
    /* Open MPI 5 refuses loopback if a host has more, and PMIx would copy this to its programs. */
    if (DPM_OPEN_MPI_MAJOR < 5 && on_one_host &&
        !ANY_OF("oob_tcp_if_include", "oob_tcp_if_exclude", "prte_if_include", "prte_if_exclude",
                "if_include", "if_exclude"))
        set("OMPI_MCA_oob_tcp_if_include", "lo", target);
    /* PMIx's shared store must be mapped at the launcher's address. Where that is taken, a spawn
     * dies in MPI_Init (openpmix/openpmix#3886). Only the launcher can choose, because it crashes
     * if its processes differ in their store. */
    if (DPM_OPEN_MPI_MAJOR >= 5 && !ANY_OF("gds"))
        set("PMIX_MCA_gds", "hash", target);
}

static void add_setting(const char *name, const char *value, void *unused)
{
    (void)unused;
    dpm_add_setting(name, value);
}

/* A process that was started without a launcher starts one itself. */
static void prepare_own_launcher(void)
{
    char folder[PATH_MAX];
    if (dpm_uses(DPM_OWN_LAUNCHER) &&
        dpm_find_mpi_program(DPM_OPEN_MPI_MAJOR ? "prte" : "mpiexec", folder))
        dpm_set_runtime_folder(folder);
    if (dpm_uses(DPM_FORWARD_OUTPUT))
        dpm_forward_output_of_spawns();
    dpm_choose_for_launcher(is_on_one_host(), add_setting, NULL);
    /* The process is root already, so refusing root would stop only its spawns. */
    if (DPM_OPEN_MPI_MAJOR >= 5 && geteuid() == 0 && !getenv("PRTE_ALLOW_RUN_AS_ROOT")) {
        dpm_add_setting("PRTE_ALLOW_RUN_AS_ROOT", "1");
        dpm_add_setting("PRTE_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
    }
}

static void choose_for_process(void)
{
    if (is_singleton())
        prepare_own_launcher();
    if (!wants_defaults())
        return;
    /* On one host that setting also chooses the fabric, and MPI_Init hangs if the other programs of
     * a launch have another. Under srun, which may have such programs too, nothing can spawn. */
    if (dpm_has_loaded_intel_mpi() && dpm_is_under_hydra() && !dpm_is_among_programs_on_one_host())
        enable_spawns(add_setting, NULL);
    /* MPICH does not notice when processes outnumber the cores, and spins through their turns. */
    if (DPM_IS_MPICH && !dpm_getenv("MPIR_CVAR_POLLS_BEFORE_YIELD"))
        dpm_add_setting("MPIR_CVAR_POLLS_BEFORE_YIELD", "1");
    if (dpm_uses(DPM_UCX_ADDRESS) && is_on_one_host())
        dpm_publish_whole_ucx_address();
    /* A spawned process keeps to what it was given, because both sides need the same pml. */
    if (DPM_IS_MPICH || is_spawned() || !is_on_one_host())
        return;
    allow_loopback();
    /* The other programs of a launch may not use dpm, and they too need the same pml. */
    if (number_in("OMPI_NUM_APP_CTX", 1) == 1)
        skip_networks();
}

static bool is_initialised(void)
{
    int initialised = 0;
    MPI_Initialized(&initialised);
    return initialised;
}

void dpm_show_defaults(void)
{
    if (!has_chosen && !is_initialised()) {
        const char *across = getenv(DPM_SPAWNED_ACROSS);
        has_chosen = true;
        dpm_adopt_settings();
        choose_for_process();
        dpm_connect_across_hosts(is_spawned() && across && strcmp(across, "far") == 0);
        if (is_spawned() && dpm_may_share_memory()) /* its parent may call during MPI_Init */
            dpm_share_memory_with_spawns();
    }
    dpm_show_settings();
}

void dpm_choose_placement(bool lists_hosts, dpm_setter *set, void *target)
{
    dpm_site_setting mapping =
        FIRST_OF("mapby", "map_by", "rmaps_default_mapping_policy", "rmaps_base_mapping_policy");
    dpm_site_setting binding =
        FIRST_OF("bindto", "bind_to", "hwloc_default_binding_policy", "hwloc_base_binding_policy");
    /* Open MPI 5 drops a policy that is not on the command line once it may oversubscribe. */
    if (mapping.value[0] || lists_hosts)
        set("--map-by", mapping.value[0] ? mapping.value : "slot", target);
    if (binding.value[0])
        set("--bind-to", binding.value, target);
    /* A policy for mapping can imply one for binding, as with PE=2. */
    else if (wants_defaults() && !mapping.value[0] &&
             !ANY_OF("hwloc_base_cpu_list", "hwloc_default_cpu_list"))
        set("--bind-to", "none", target);
}

bool dpm_may_wrap_daemons(void)
{
    return dpm_uses(DPM_SHIELD_DAEMONS) && wants_defaults() &&
           !ANY_OF("orte_launch_agent", "prte_launch_agent");
}

bool dpm_may_yield(void)
{
    return wants_defaults() && !dpm_find_mpi_setting("mpi_yield_when_idle").is_set;
}

bool dpm_may_share_memory(void)
{
    return dpm_uses(DPM_SHARED_MEMORY) && wants_defaults() &&
           dpm_allows_component("btl", "sm", "vader");
}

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

static int require_timely_choice(void)
{
    if (DPM_IS_MPICH || has_chosen || is_spawned() || !wants_defaults() || !is_on_one_host() ||
        dpm_find_mpi_setting("btl_tcp_if_include").is_set ||
        dpm_find_mpi_setting("btl_tcp_if_exclude").is_set)
        return DPM_OK;
    return dpm_fail(DPM_ERR_SPAWN,
                    "MPI was initialised before dpm could choose its network settings, and a "
                    "spawn could now crash the job. Put `import dpm` above `from mpi4py import "
                    "MPI` (in C, call dpm_init in place of MPI_Init), or set "
                    "OMPI_MCA_btl_tcp_if_include=lo before the launch");
}

static bool is_on_for_intel(const char *value)
{
    return value && (strcasecmp(value, "on") == 0 || strcasecmp(value, "yes") == 0 ||
                     strcasecmp(value, "enable") == 0 || strcasecmp(value, "true") == 0 ||
                     strcmp(value, "1") == 0);
}

static int require_intel_to_spawn(void)
{
    const char *choice = dpm_getenv("I_MPI_SPAWN"), *fabrics = getenv("I_MPI_FABRICS");
    if (fabrics && strcasecmp(fabrics, "shm") == 0)
        return dpm_fail(DPM_ERR_SPAWN, "Intel MPI cannot spawn with I_MPI_FABRICS=shm. Unset it, "
                                       "or set it to shm:ofi");
    if (is_on_for_intel(choice))
        return DPM_OK;
    if (choice)
        return dpm_fail(DPM_ERR_SPAWN,
                        "Intel MPI cannot spawn with I_MPI_SPAWN=%s. Unset it, or set it to on",
                        choice);
    return dpm_fail(DPM_ERR_SPAWN,
                    "Intel MPI has started without I_MPI_SPAWN=on, and cannot spawn. Set that "
                    "before the launch. dpm sets it only for a launch of one program, in which "
                    "`import dpm` is above `from mpi4py import MPI` (in C, dpm_init stands in "
                    "place of MPI_Init), and not with DPM_MPI_DEFAULTS=off");
}

/* Every connection to a spawned process begins on a network. */
static bool lacks_network(void)
{
    char names[sizeof network_btls], *rest = NULL;
    bool lacks = dpm_uses_pml("ob1") && dpm_has_btl("self") && !dpm_has_btl("tcp");
    memcpy(names, network_btls, sizeof names);
    for (char *name = strtok_r(names, ",", &rest); name; name = strtok_r(NULL, ",", &rest))
        lacks = lacks && !dpm_has_btl(name);
    return lacks;
}

int dpm_require_spawn_settings(void)
{
    DPM_TRY(require_no_srun());
    DPM_TRY(require_timely_choice());
    if (dpm_has_loaded_intel_mpi())
        return require_intel_to_spawn();
    if (!lacks_network())
        return DPM_OK;
    return dpm_fail(DPM_ERR_SPAWN,
                    "Open MPI has started without a network transport, and reaches spawned "
                    "processes only through one. Leave tcp in its btl setting, and give it an "
                    "interface that this host has, as with OMPI_MCA_btl_tcp_if_include=lo");
}
