#include "runtime.h"

#include "defaults.h"
#include "error.h"
#include "settings.h"
#include "wait.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { DEPARTURES_KEPT = 256 };
static const double departure_seconds = 3;

/* These describe the process, so they outlive every job. */
static pthread_mutex_t departures_lock = PTHREAD_MUTEX_INITIALIZER;
static int departures[DEPARTURES_KEPT], departure_count;
static MPI_Group exited_launchers;
static bool has_exited_launchers;

int dpm_init(int *argc, char ***argv)
{
    int initialised = 0, provided = 0;
    dpm_configure();
    MPI_Initialized(&initialised);
    if (initialised)
        return DPM_OK;
    dpm_show_defaults();
    int status = DPM_MPI(MPI_Init_thread(argc, argv, MPI_THREAD_MULTIPLE, &provided));
    dpm_hide_settings();
    return status;
}

/* A C program's own spawns need the settings of their parent. These two stand in for MPI's, as its
 * profiling interface allows. */
__attribute__((weak)) int MPI_Comm_spawn(const char *command, char *argv[], int maxprocs,
                                         MPI_Info info, int root, MPI_Comm comm,
                                         MPI_Comm *intercomm, int array_of_errcodes[])
{
    dpm_show_settings();
    int status =
        PMPI_Comm_spawn(command, argv, maxprocs, info, root, comm, intercomm, array_of_errcodes);
    dpm_hide_settings();
    return status;
}

__attribute__((weak)) int
MPI_Comm_spawn_multiple(int count, char *array_of_commands[], char **array_of_argv[],
                        const int array_of_maxprocs[], const MPI_Info array_of_info[], int root,
                        MPI_Comm comm, MPI_Comm *intercomm, int array_of_errcodes[])
{
    dpm_show_settings();
    int status =
        PMPI_Comm_spawn_multiple(count, array_of_commands, array_of_argv, array_of_maxprocs,
                                 array_of_info, root, comm, intercomm, array_of_errcodes);
    dpm_hide_settings();
    return status;
}

const char *dpm_mpi_path(void)
{
    Dl_info library;
    void *function = dlsym(RTLD_DEFAULT, "PMPI_Init");
    return function && dladdr(function, &library) ? library.dli_fname : "";
}

bool dpm_find_mpi_program(const char *name, char folder[PATH_MAX])
{
    char program[PATH_MAX];
    const char *library = dpm_mpi_path(), *slash = strrchr(library, '/');
    return slash &&
           snprintf(folder, PATH_MAX, "%.*s/../bin", (int)(slash - library), library) < PATH_MAX &&
           snprintf(program, sizeof program, "%s/%s", folder, name) < PATH_MAX &&
           access(program, X_OK) == 0;
}

/* Open MPI exports these names but declares them in no installed header. */
static void *mpi_symbol(const char *name)
{
    return dlsym(RTLD_DEFAULT, name);
}

int dpm_require_mpi(void)
{
    int initialised = 0, finalised = 0;
    MPI_Initialized(&initialised);
    MPI_Finalized(&finalised);
    if (initialised && !finalised)
        return DPM_OK;
    return dpm_fail(DPM_ERR_USAGE, "MPI is %s", finalised ? "finalised" : "not initialised");
}

static bool holds_exited_launcher(MPI_Comm comm)
{
    MPI_Group group, gone;
    int count = 0;
    if (!has_exited_launchers)
        return false;
    MPI_Comm_group(comm, &group);
    MPI_Group_intersection(group, exited_launchers, &gone);
    MPI_Group_size(gone, &count);
    if (count > 0)
        MPI_Group_free(&gone);
    MPI_Group_free(&group);
    return count > 0;
}

int dpm_require_intracomm(MPI_Comm comm)
{
    int inter = 0;
    DPM_TRY(dpm_require_mpi());
    if (comm == MPI_COMM_NULL)
        return dpm_fail(DPM_ERR_ARGUMENT, "the communicator is null: it was freed, or this "
                                          "process is not in it");
    DPM_TRY(DPM_MPI(MPI_Comm_test_inter(comm, &inter)));
    if (inter)
        return dpm_fail(DPM_ERR_ARGUMENT, "dpm needs an intracommunicator; merge this "
                                          "intercommunicator first");
    if (holds_exited_launcher(comm))
        return dpm_fail(DPM_ERR_USAGE, "some processes of this communicator exited when they left "
                                       "an earlier job; let them park (leavers=\"auto\") instead");
    return DPM_OK;
}

int dpm_open_port(char port[DPM_PORT_BYTES])
{
    /* Over UCX, MPICH's names outgrow its MPI_MAX_PORT_NAME. It takes a hint of more room. */
    char room[16];
    MPI_Info info;
    snprintf(room, sizeof room, "%d", DPM_PORT_BYTES);
    MPI_Info_create(&info);
    MPI_Info_set(info, "port_name_size", room);
    int status = DPM_MPI(MPI_Open_port(info, port));
    MPI_Info_free(&info);
    return status;
}

bool dpm_has_threads(void)
{
    int provided = 0;
    MPI_Query_thread(&provided);
    return provided == MPI_THREAD_MULTIPLE;
}

/* Runs at the start of MPI_Finalize. If two or more communicators that span
 * spawns were never freed, Open MPI would go on to exchange messages with all
 * their members, and hang on those that have exited or are still computing. */
static int before_finalize(MPI_Comm comm, int key, void *value, void *extra)
{
    (void)comm, (void)key, (void)value, (void)extra;
    int *spanning = mpi_symbol("ompi_comm_num_dyncomm");
    if (spanning)
        *spanning = 0;
    dpm_await_departures(); /* a singleton's exit takes its runtime from under them */
    return MPI_SUCCESS;
}

void dpm_prepare_for_spawns(void)
{
    static bool prepared;
    if (prepared)
        return;
    prepared = true;

    /* The launcher did not count the spawns, which may outnumber the cores. */
    bool (*set_yield)(bool) = NULL;
    *(void **)&set_yield = mpi_symbol("opal_progress_set_yield_when_idle");
    if (set_yield && dpm_may_yield())
        set_yield(true);

    int key = MPI_KEYVAL_INVALID;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, before_finalize, &key, NULL);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
    MPI_Comm_free_keyval(&key);
}

bool dpm_has_fault_tolerance(void)
{
    return mpi_symbol("ompi_ftmpi_enabled") != NULL;
}

bool dpm_tolerates_faults(void)
{
    const bool *is_enabled = mpi_symbol("ompi_ftmpi_enabled");
    return is_enabled && *is_enabled;
}

static bool uses_pml(const char *name)
{
    const struct { /* how every component of Open MPI begins */
        int version[3];
        char project[16];
        int project_version[3];
        char framework[32];
        int framework_version[3];
        char name[64];
    } *pml = mpi_symbol("mca_pml_base_selected_component");
    return pml && strcmp(pml->name, name) == 0;
}

bool dpm_lacks_network(void)
{
    static const char *const networks[] = {"tcp", "ofi",  "openib", "portals4",
                                           "uct", "ugni", "usnic"};
    /* A transport that has found no device is closed, and its group of variables goes with it. */
    int (*find_group)(const char *, const char *, const char *) = NULL;
    *(void **)&find_group = mpi_symbol("mca_base_var_group_find");
    bool lacks = uses_pml("ob1") && find_group && find_group("opal", "btl", "self") >= 0;
    for (size_t i = 0; lacks && i < sizeof networks / sizeof *networks; i++)
        lacks = find_group("opal", "btl", networks[i]) < 0;
    return lacks;
}

bool dpm_can_exit_early(void)
{
    /* UCX finalises with a fence over the whole launch or batch, and spins in it. */
    return mpi_symbol("ompi_async_mpi_finalize") && !uses_pml("ucx");
}

void dpm_allow_early_exit(void)
{
    bool *skips_fence = mpi_symbol("ompi_async_mpi_finalize");
    if (skips_fence)
        *skips_fence = true;
}

static pid_t leaver; /* its forked children are not */

static void replace_status(int status, void *unused)
{
    (void)unused;
    if (status == 0 || !dpm_has_left())
        return;
    fprintf(stderr,
            "dpm: process %d exited with status %d after it had left the job, which goes on\n",
            (int)leaver, status);
    exit(0); /* glibc runs the remaining exit handlers */
}

void dpm_note_own_departure(void)
{
    int (*on_exit_of_glibc)(void (*)(int, void *), void *) = NULL;
    *(void **)&on_exit_of_glibc = dlsym(RTLD_DEFAULT, "on_exit");
    if (on_exit_of_glibc && !dpm_has_left())
        on_exit_of_glibc(replace_status, NULL);
    leaver = getpid();
}

bool dpm_has_left(void)
{
    return leaver == getpid();
}

static int test_departed(void *unused, bool *done)
{
    (void)unused;
    pthread_mutex_lock(&departures_lock);
    while (departure_count > 0 && kill(departures[departure_count - 1], 0) != 0)
        departure_count--;
    *done = departure_count == 0;
    pthread_mutex_unlock(&departures_lock);
    return DPM_OK;
}

void dpm_note_departure(int pid)
{
    pthread_mutex_lock(&departures_lock);
    if (departure_count == DEPARTURES_KEPT)
        departure_count--;
    departures[departure_count++] = pid;
    pthread_mutex_unlock(&departures_lock);
}

void dpm_await_departures(void)
{
    dpm_waiting waiting = {.test = test_departed,
                           .patience = DPM_SLEEP,
                           .deadline = dpm_seconds() + departure_seconds};
    if (dpm_wait(&waiting) == DPM_OK)
        return;
    pthread_mutex_lock(&departures_lock);
    departure_count = 0; /* programs with work of their own after the job */
    pthread_mutex_unlock(&departures_lock);
}

int dpm_note_launch_exit(int world_rank)
{
    MPI_Group world, one, all;
    DPM_TRY(DPM_MPI(MPI_Comm_group(MPI_COMM_WORLD, &world)));
    MPI_Group_incl(world, 1, &world_rank, &one);
    MPI_Group_union(has_exited_launchers ? exited_launchers : MPI_GROUP_EMPTY, one, &all);
    if (has_exited_launchers)
        MPI_Group_free(&exited_launchers);
    exited_launchers = all;
    has_exited_launchers = true;
    MPI_Group_free(&one);
    MPI_Group_free(&world);
    return DPM_OK;
}

double dpm_setting_seconds(const char *name, double otherwise)
{
    const char *text = getenv(name);
    double seconds = text ? strtod(text, NULL) : 0;
    return seconds > 0 ? seconds : otherwise;
}
