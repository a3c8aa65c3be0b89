/* The one job of this process, and what all files do with it. */
#include "program.h"

#include <time.h>

dpm_program_state dpm_program;
_Thread_local bool dpm_is_in_programs_code;

static const double news_seconds = 1; /* for the news of a death to follow an error of MPI's */

bool dpm_await_loss(void)
{
    double deadline = dpm_seconds() + news_seconds;
    while (!dpm_job_has_lost(dpm_program.job) && dpm_seconds() < deadline)
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    return dpm_job_has_lost(dpm_program.job);
}

bool dpm_is_loss(int status)
{
    if (!dpm_program.is_protected || status == DPM_OK)
        return false;
    return status == DPM_ERR_LOST ||
           (status == DPM_ERR_MPI ? dpm_await_loss() : dpm_job_has_lost(dpm_program.job));
}

int dpm_note_error(int status)
{
    dpm_program_state *program = &dpm_program;
    if (status == DPM_OK || program->error != DPM_OK)
        return program->error;
    snprintf(program->error_text, sizeof program->error_text, "%s", dpm_error_message());
    program->error = dpm_is_loss(status) ? DPM_ERR_LOST : status;
    program->is_own_error = program->error != DPM_ERR_LOST && status != DPM_ERR_MEMBER;
    if (program->is_own_error && dpm_job_watch(program->job) == DPM_OK)
        dpm_job_fail(program->job, program->error_text);
    dpm_set_message("%s", program->error_text);
    return program->error;
}

int dpm_refuse_call(const char *reason)
{
    dpm_program_state *program = &dpm_program;
    dpm_set_message("%s", reason);
    if (program->is_computing)
        return dpm_note_error(DPM_ERR_USAGE);
    if (program->job && program->phase == DPM_BETWEEN_ENTRIES) {
        if (program->arrival_error == DPM_OK)
            snprintf(program->error_text, sizeof program->error_text, "%s", dpm_error_message());
        return program->arrival_error = DPM_ERR_USAGE;
    }
    if (program->exit_status != DPM_FAILED_STATUS)
        dpm_say("%s", dpm_error_message());
    program->exit_status = DPM_FAILED_STATUS;
    return DPM_ERR_USAGE;
}

int dpm_refuse_out_of_place(const char *call)
{
    static const char *const places[] = {
        [DPM_UNSTARTED] = "before dpm_start",
        [DPM_BETWEEN_ENTRIES] = "before dpm_enter",
        [DPM_CLEANING_UP] =
            ("after dpm_step had returned 0. Leave the loop then. A program has one "
             "loop, so choose among its phases by the step"),
        [DPM_OVER] = "after dpm_enter had returned 0",
        [DPM_FINISHED] = "after dpm_finish"};
    dpm_set_message("%s was called %s", call, places[dpm_program.phase]);
    return dpm_refuse_call(dpm_error_message());
}

int dpm_find_sure_checks(void)
{
    const dpm_options *options = &dpm_program.options;
    if (yyjson_arr_size(options->schedule) || options->has_policy || options->recovers ||
        options->may_queue)
        return DPM_CHECK_FILES | DPM_CHECK_COMM_WORLD;
    return options->checkpoint ? DPM_CHECK_FILES : 0;
}

int64_t dpm_scheduled_step(void)
{
    yyjson_val *entry = yyjson_arr_get(dpm_program.options.schedule, dpm_program.run.scheduled);
    return entry ? yyjson_get_sint(yyjson_arr_get(entry, 0)) : INT64_MAX;
}

void dpm_begin_pause(int old_size, double time)
{
    dpm_program.run.pending = (dpm_change){.old_size = old_size, .time = time};
}

int64_t dpm_first_recent_change(void)
{
    int64_t count = dpm_program.run.change_count;
    return count > DPM_RECENT_CHANGES ? count - DPM_RECENT_CHANGES : 0;
}

dpm_change *dpm_recent_change(int64_t number)
{
    return &dpm_program.run.changes[number % DPM_RECENT_CHANGES];
}

dpm_job *dpm_running_job(void)
{
    return dpm_program.job;
}
