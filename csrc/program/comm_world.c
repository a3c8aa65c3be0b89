/* Refusing MPI_COMM_WORLD. It is the launch's processes, or one batch of newcomers, and so is the
 * job only until the first change. While it is, a use is noted, and rules out changes. */
#include "program.h"

#include <dlfcn.h>
#include <stdatomic.h>

static const char remedy[] =
    "Use the communicator that dpm_enter gives, in place of MPI_COMM_WORLD";

static void *programs_object; /* where the code that has called dpm_start is loaded */
static atomic_bool is_guarded;
static int fortran_handle;
static _Atomic(const char *) first_call;

static void *object_of(const void *code)
{
    Dl_info found;
    return dladdr(code, &found) ? found.dli_fbase : NULL;
}

void dpm_guard_comm_world(const void *caller)
{
    if (caller) {
        programs_object = object_of(caller);
        fortran_handle = dpm_comm_to_handle(MPI_COMM_WORLD);
    }
    is_guarded = caller != NULL;
}

bool dpm_is_comm_world(const void *argument, bool is_fortran)
{
    if (!atomic_load_explicit(&is_guarded, memory_order_relaxed))
        return false;
    if (is_fortran)
        return *(const int *)argument == fortran_handle;
    return dpm_comm_in(argument) == MPI_COMM_WORLD;
}

static bool is_launch_the_world(void)
{
    int launched = 0;
    PMPI_Comm_size(MPI_COMM_WORLD, &launched);
    return !dpm_program.is_newcomer && dpm_job_generation(dpm_program.job) == 0 &&
           dpm_job_size(dpm_program.job) == launched;
}

void dpm_note_comm_world(const char *call, const void *caller)
{
    static _Thread_local const void *last_library;
    if (caller && (caller == last_library || object_of(caller) != programs_object)) {
        last_library = caller;
        return;
    }
    if (!first_call)
        first_call = call;
    if (dpm_program.phase == DPM_BETWEEN_ENTRIES || is_launch_the_world())
        return;
    dpm_say("%s was given MPI_COMM_WORLD, which is not the job once that has changed. %s%s", call,
            remedy, dpm_program.phase == DPM_OVER ? ", and within its loop" : "");
    if (dpm_job_state(dpm_program.job) == DPM_EXITED) /* the job goes on without this process */
        dpm_program.leave_quietly();
    fflush(NULL);
    dpm_abort(DPM_FAILED_STATUS);
}

int dpm_require_no_comm_world(void)
{
    if (!first_call)
        return DPM_OK;
    return dpm_fail(DPM_ERR_USAGE,
                    "%s was given MPI_COMM_WORLD, which would not be the job after a change. %s",
                    first_call, remedy);
}

void dpm_note_abort(void)
{
    dpm_give_up_if_lost();
    dpm_tell_news("\"status\":%d,\"aborts\":true", DPM_FAILED_STATUS);
}
