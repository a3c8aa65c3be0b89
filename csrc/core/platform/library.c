#include "platform/library.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static char library_version[MPI_MAX_LIBRARY_VERSION_STRING];

static void read_version(void)
{
    int length = 0;
    MPI_Get_library_version(library_version, &length);
}

static bool is_named(const char *name)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_version);
    return strncmp(library_version, name, strlen(name)) == 0;
}

bool dpm_has_loaded_mpich(void)
{
    return DPM_IS_MPICH && is_named("MPICH");
}

bool dpm_has_loaded_intel_mpi(void)
{
    return DPM_IS_MPICH && is_named("Intel(R) MPI");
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

void *dpm_mpi_symbol(const char *name)
{
    return dlsym(RTLD_DEFAULT, name);
}

bool dpm_uses_pml(const char *name)
{
    const struct { /* how every component of Open MPI begins */
        int version[3];
        char project[16];
        int project_version[3];
        char framework[32];
        int framework_version[3];
        char name[64];
    } *pml = dpm_mpi_symbol("mca_pml_base_selected_component");
    return pml && strcmp(pml->name, name) == 0;
}

bool dpm_has_btl(const char *name)
{
    /* A transport that has found no device is closed, and its group of variables goes with it. */
    int (*find_group)(const char *, const char *, const char *) = NULL;
    *(void **)&find_group = dpm_mpi_symbol("mca_base_var_group_find");
    return find_group && find_group("opal", "btl", name) >= 0;
}
