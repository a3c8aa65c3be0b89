#include "platform/library.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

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
