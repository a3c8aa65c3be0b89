/* Open MPI 6 calls PMIx_Connect from libopen_mpi. The argument is a library of that name whose
 * function `imported` returns its entry for the call. */
#include "platform/connect.h"

#include <dlfcn.h>
#include <stdio.h>

int main(int argc, char **argv)
{
    void *(*imported)(void) = NULL;
    *(void **)&imported = dlsym(dlopen(argv[argc - 1], RTLD_NOW), "imported");
    void *before = imported();
    bool can_connect = dpm_can_connect_across_hosts();
    puts(can_connect && before && imported() != before ? "diverted" : "missed");
    return 0;
}
