#include "platform/hangup.h"

#include "platform/runtime.h"
#include "platform/workarounds.h"

#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* As in ompi/mca/bml/bml.h, which is not installed. */
typedef void error_handler(void *transport, int32_t flags, void *process, char *cause);
typedef struct {
    void *earlier_fields[8];
    int (*register_error)(error_handler *);
} transport_table;

/* For the launcher to hear how the other has ended, and make that the job's status. */
enum { GRACE_MICROSECONDS = 100000 };

static error_handler *usual_handler;

static void on_error(void *transport, int32_t flags, void *process, char *cause)
{
    int is_finalised = 0;
    MPI_Finalized(&is_finalised);
    if (is_finalised || !cause || strcmp(cause, "Socket closed") != 0) {
        usual_handler(transport, flags, process, cause);
        return;
    }
    usleep(GRACE_MICROSECONDS);
    fputs("dpm: another process of the job has ended abruptly, so this one stops too\n", stderr);
    MPI_Abort(MPI_COMM_SELF, 1);
}

static void install(void)
{
    const transport_table *table = dpm_mpi_symbol("mca_bml");
    *(void **)&usual_handler = dpm_mpi_symbol("mca_pml_ob1_error_handler");
    if (table && table->register_error && usual_handler && !dpm_tolerates_faults())
        table->register_error(on_error);
}

void dpm_handle_hangups(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (dpm_uses(DPM_HANGUP_STATUS))
        pthread_once(&once, install);
}
