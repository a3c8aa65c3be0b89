/* Recovering in place. No exception can take a compiled program out of its step, so after a death
 * its MPI calls return at once with an error, and it computes nonsense until its next dpm_step. */
#include "program.h"

#include <fcntl.h>
#include <unistd.h>

static int real_output = -1; /* while the nonsense is kept from it */

static void mute(void)
{
    int nothing = open("/dev/null", O_WRONLY | O_CLOEXEC);
    fflush(stdout);
    real_output = nothing < 0 ? -1 : fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0);
    if (real_output >= 0)
        dup2(nothing, STDOUT_FILENO);
    if (nothing >= 0)
        close(nothing);
}

static void unmute(void)
{
    fflush(NULL);
    if (real_output < 0)
        return;
    dup2(real_output, STDOUT_FILENO);
    close(real_output);
    real_output = -1;
}

// NOLINTNEXTLINE(readability-non-const-parameter): MPI's signature
static void on_error(MPI_Comm *comm, int *code, ...)
{
    (void)comm;
    if (dpm_program.error == DPM_ERR_LOST && real_output >= 0)
        return;
    if (!dpm_is_loss(dpm_check_mpi(*code, "a call of the program's"))) {
        if (!dpm_program.is_protected) /* the supervisor must first hear of any death behind it */
            sleep(1);
        dpm_say("on rank %d, %s", dpm_job_rank(dpm_program.job), dpm_error_message());
        dpm_abort(DPM_FAILED_STATUS);
    }
    if (dpm_program.has_been_done)
        dpm_give_up("the program was reporting its result");
    if (dpm_program.error != DPM_ERR_LOST) {
        dpm_program.error = DPM_ERR_LOST;
        dpm_job_note_comms(dpm_program.job);
        dpm_revoke_all(dpm_job_recovery(dpm_program.job));
    }
    mute();
}

void dpm_begin_protection(void)
{
    dpm_job *job = dpm_program.job;
    dpm_program.is_protected = dpm_program.options.recovers && dpm_protect(dpm_job_recovery(job));
    if (dpm_program.is_protected)
        dpm_tell_news("\"role\":\"%s\"", dpm_job_id(job) ? "protected" : "fragile");
}

void dpm_protect_comm(MPI_Comm comm)
{
    static MPI_Errhandler handler;
    static bool is_made;
    if (!dpm_program.options.recovers)
        return;
    if (!is_made)
        MPI_Comm_create_errhandler(on_error, &handler);
    is_made = true;
    MPI_Comm_set_errhandler(comm, handler);
    dpm_tell_news("\"rank\":%d", dpm_job_rank(dpm_program.job));
}

int dpm_snapshot_store(dpm_store *store, double started)
{
    static int64_t last_step;
    static double last_time;
    int64_t step = dpm_program.run.step;
    DPM_TRY(dpm_add_run(store));
    DPM_TRY(dpm_take_snapshot(dpm_job_guard(dpm_program.job), store, step, started));
    if (store->rank == 0 && last_time > 0 && step > last_step)
        dpm_tell_news("\"pace\":" DPM_SECONDS,
                      (started - last_time) / (double)(step - last_step) * 1e9);
    last_step = step;
    last_time = dpm_seconds();
    return DPM_OK;
}

int dpm_restore_held(void)
{
    int witness;
    uint64_t bytes;
    double noticed_at = dpm_program.run.pending.time;
    DPM_TRY(
        dpm_restore_snapshot(dpm_job_guard(dpm_program.job), dpm_empty_held(), &witness, &bytes));
    DPM_TRY(dpm_adopt_run());
    dpm_begin_pause(dpm_job_size(dpm_program.job), noticed_at);
    dpm_program.run.pending.bytes_moved = bytes;
    if (dpm_is_first_member())
        dpm_tell_news("\"restored\":%" PRId64, dpm_program.run.step);
    return DPM_OK;
}

typedef struct {
    int id, pid;
    char host[256];
} process;

static bool is_in_pool(int id)
{
    for (int i = 0; i < dpm_job_describe(dpm_program.job).process_count; i++)
        if (dpm_job_process(dpm_program.job, i).id == id)
            return true;
    return false;
}

void dpm_repair_job(int *size)
{
    dpm_job *job = dpm_program.job;
    int count = dpm_job_id(job) == 0 ? dpm_job_describe(job).process_count : 0;
    process *before = calloc((size_t)count + 1, sizeof *before);
    for (int i = 0; before && i < count; i++) {
        dpm_member member = dpm_job_process(job, i);
        before[i] = (process){.id = member.id, .pid = member.pid};
        snprintf(before[i].host, sizeof before[i].host, "%s", member.host);
    }
    unmute();
    dpm_tell_news("\"is_repairing\":true");
    dpm_progress progress = {dpm_program.run.step, dpm_program.run.step, dpm_job_now(job)};
    if (!before || dpm_repair(dpm_job_guard(job), &progress, size) != DPM_OK)
        dpm_give_up(before ? dpm_error_message() : "memory has run out");
    for (int i = 0; i < count; i++)
        if (!is_in_pool(before[i].id))
            dpm_tell_news("\"buried\":[[\"%s\",%d]]", before[i].host, before[i].pid);
    free(before);
    dpm_tell_news("\"is_repairing\":false");
    dpm_empty_held();
    dpm_program.run = (dpm_run){.source = DPM_FROM_SNAPSHOT, .pending.time = progress.time};
}
