/* dpm_enter: takes one process through the job, in which it is by turns parked, moving data and
 * computing. */
#include "program.h"

static const double relay_seconds = 0.1; /* between the looks of a parked owner at its link */

static bool is_owner(void)
{
    return dpm_job_id(dpm_program.job) == 0;
}

/* End the job with an error that every member has. */
static int end_with(int status)
{
    if (dpm_is_loss(status))
        return DPM_ERR_LOST;
    if (!dpm_program.has_the_job)
        dpm_fail_as_successor(dpm_is_first_member());
    if (dpm_is_first_member())
        dpm_say("%s", dpm_error_message());
    dpm_program.exit_status = DPM_FAILED_STATUS;
    return dpm_job_end(dpm_program.job);
}

/* ---- Leaving an entry ---- */

static int move_data(bool is_joiner)
{
    dpm_job *job = dpm_program.job;
    uint64_t bytes = 0;
    int problem = dpm_move_held(is_joiner);
    if (problem != DPM_ERR_MEMORY)
        DPM_TRY(problem);
    if (problem != DPM_OK) {
        dpm_program.arrival_error = problem;
        snprintf(dpm_program.error_text, sizeof dpm_program.error_text, "%s", dpm_error_message());
    }
    DPM_TRY(dpm_job_commit(job, &bytes));
    dpm_program.run.pending.bytes_moved += bytes;
    if (dpm_job_state(job) != DPM_ACTIVE) {
        dpm_empty_held();
        dpm_tell_news("\"rank\":null");
    }
    return DPM_OK;
}

static int change(void)
{
    DPM_TRY(dpm_job_change(dpm_program.job));
    return move_data(false);
}

static int hand_over(void)
{
    int status = dpm_hand_over();
    if (dpm_is_loss(status)) /* the successor may have the job by now */
        dpm_give_up("the job was being handed over");
    if (status != DPM_ERR_IO)
        return status == DPM_OK ? dpm_job_end(dpm_program.job) : status;
    dpm_resume(dpm_program.world, false);
    dpm_repeat_signals(dpm_job_watchdog(dpm_program.job));
    return DPM_OK;
}

/* Wait until every member has left the program's code. The error is alike on all. */
static int settle(void)
{
    static const char *const reasons[] = {"the end of the loop", "a resize", "a resize", "a stop"};
    dpm_program_state *program = &dpm_program;
    if (program->phase == DPM_SETTING_UP && (program->run.has_data || !program->has_the_job))
        dpm_note_error(dpm_fail(DPM_ERR_USAGE,
                                "the job is at step %" PRId64 ", but the program did not come back "
                                "to dpm_step. Every entry must reach it",
                                program->run.step));
    if (program->error == DPM_ERR_LOST && program->is_protected)
        return DPM_ERR_LOST;
    int verdict = dpm_settle(program->world, reasons[program->ending]);
    if (verdict == DPM_ERR_LOST || verdict == DPM_ERR_MPI)
        return verdict;
    char reason[DPM_MESSAGE_BYTES];
    snprintf(reason, sizeof reason, "%s", dpm_error_message());
    DPM_TRY(dpm_finish_writing(false));
    if (verdict == DPM_OK)
        return program->is_protected && program->ending == DPM_BY_ITSELF
                   ? dpm_certify(program->world)
                   : DPM_OK;
    dpm_set_message("%s", program->error_text);
    DPM_TRY(dpm_share_error(dpm_job_describe(program->job).inner,
                            program->is_own_error ? program->error : DPM_OK));
    return dpm_fail(verdict, "%s", reason);
}

static void tell_of_unreached_sizes(void)
{
    if (dpm_scheduled_step() < INT64_MAX && dpm_is_first_member())
        dpm_say("the loop ended before step %" PRId64 " of --schedule", dpm_scheduled_step());
}

static int leave(void)
{
    dpm_program_state *program = &dpm_program;
    int status = settle();
    program->phase = DPM_BETWEEN_ENTRIES;
    program->is_computing = false;
    dpm_note_stage(dpm_job_watchdog(program->job), DPM_OUTSIDE);
    dpm_forget_kept();
    if (status == DPM_ERR_LOST || status == DPM_ERR_MPI)
        return status;
    if (status != DPM_OK)
        return end_with(status);
    if (program->ending == DPM_FOR_RESIZE)
        return change();
    if (program->ending == DPM_FOR_HANDOVER)
        return hand_over();
    program->has_completed = program->ending == DPM_BY_ITSELF;
    if (program->has_completed)
        tell_of_unreached_sizes();
    DPM_TRY(dpm_report_step(false));
    return dpm_job_end(program->job);
}

/* ---- Beginning one ---- */

static int fetch_data(void)
{
    dpm_data_source source = dpm_program.run.source;
    if (dpm_program.arrival_error != DPM_OK)
        return dpm_fail(dpm_program.arrival_error, "%s", dpm_program.error_text);
    if (source == DPM_FROM_CHECKPOINT || source == DPM_FROM_LAUNCH) {
        bool is_timed = dpm_program.options.checkpoint && !dpm_program.options.checkpoint_every;
        dpm_pace_saves(dpm_program.world, is_timed ? DPM_SAVE_SECONDS : 0);
    }
    dpm_program.run.source = DPM_IN_MEMORY;
    DPM_TRY(source == DPM_FROM_CHECKPOINT ? dpm_resume_from_checkpoint()
            : source == DPM_FROM_SNAPSHOT ? dpm_restore_held()
            : source == DPM_FROM_LAUNCH   ? dpm_fetch_job()
                                          : DPM_OK);
    return dpm_adopt_outputs(source == DPM_FROM_CHECKPOINT || source == DPM_FROM_SNAPSHOT);
}

/* Unless it is ready to compute, the entry has failed and is to be left. */
static void begin_entry(void)
{
    dpm_program_state *program = &dpm_program;
    dpm_job *job = program->job;
    program->phase = DPM_SETTING_UP;
    program->ending = DPM_BY_ITSELF;
    program->is_computing = true;
    program->has_been_done = program->has_wished = program->has_completed = false;
    dpm_job_name_in_crashes(job, false);
    dpm_set_label(dpm_job_rank(job));
    dpm_note_stage(dpm_job_watchdog(job), DPM_BEFORE_STEPS);
    if (dpm_note_error(fetch_data()) != DPM_OK)
        return;
    dpm_note_error(dpm_finish_comm(program->world));
    dpm_note_error(dpm_report_entry(dpm_job_reporter(job)));
    if (!program->run.has_data)
        dpm_note_error(dpm_report_changes());
}

/* With too few spares, the world grows before it gets its data. */
static int repair(void)
{
    dpm_program_state *program = &dpm_program;
    int size = 0;
    dpm_finish_writing(true);
    dpm_repair_job(&size);
    program->error = program->arrival_error = DPM_OK;
    program->exit_status = 0;
    if (dpm_job_state(program->job) != DPM_ACTIVE || dpm_job_size(program->job) >= size)
        return DPM_OK;
    dpm_job_divert_resizes(program->job, NULL);
    int status = dpm_job_resize(program->job, size, 1);
    dpm_job_divert_resizes(program->job, dpm_wish_for);
    if (status == DPM_ERR_SPAWN)
        dpm_give_up(dpm_error_message());
    DPM_TRY(status);
    DPM_TRY(dpm_add_run(dpm_empty_held()));
    return change();
}

static int wait_parked(void)
{
    bool relays = is_owner() && dpm_program.options.connector;
    DPM_TRY(dpm_job_wait(dpm_program.job, relays ? relay_seconds : -1));
    if (relays)
        dpm_relay(dpm_job_reporter(dpm_program.job));
    return DPM_OK;
}

/* Returns whether there is an entry to compute. */
static bool advance(bool may_compute)
{
    dpm_program_state *program = &dpm_program;
    int status = program->is_computing ? leave() : dpm_join_job(may_compute);
    for (;;) {
        dpm_state state = dpm_job_state(program->job);
        if (status != DPM_OK && dpm_is_loss(status)) {
            status = repair();
        } else if (status != DPM_OK) { /* the others may be waiting for this process */
            dpm_say("%s", dpm_error_message());
            if (status == DPM_ERR_LOST && program->options.recovers)
                dpm_give_up(dpm_error_message());
            dpm_abort(DPM_FAILED_STATUS);
        } else if (state == DPM_EXITED || state == DPM_ENDED) {
            program->phase = DPM_OVER;
            return false;
        } else if (state == DPM_PARKED) {
            status = wait_parked();
        } else if (state == DPM_MOVING) {
            status = move_data(true);
        } else {
            begin_entry();
            if (program->error == DPM_OK && may_compute)
                return true;
            status = leave();
        }
    }
}

int dpm_enter(MPI_Comm *comm)
{
    dpm_phase phase = dpm_program.phase;
    if (phase == DPM_UNSTARTED || phase >= DPM_OVER)
        dpm_refuse_out_of_place("dpm_enter");
    dpm_is_in_programs_code = false;
    bool computes = dpm_program.job && phase < DPM_OVER && advance(true);
    MPI_Comm given = computes ? dpm_job_comm(dpm_program.job) : MPI_COMM_NULL;
    if (computes && given == MPI_COMM_NULL) /* the same world again, and the program has freed it */
        MPI_Comm_dup(dpm_job_describe(dpm_program.job).inner, &given);
    if (computes) {
        dpm_protect_comm(given);
        dpm_follow_traffic(given);
    }
    dpm_is_in_programs_code = computes;
    if (comm)
        *comm = given;
    return computes;
}

void dpm_end_entries(void)
{
    dpm_program_state *program = &dpm_program;
    dpm_is_in_programs_code = false;
    dpm_give_up_if_lost();
    bool would_go_on = program->ending == DPM_FOR_RESIZE || program->ending == DPM_FOR_HANDOVER;
    if (program->is_computing && would_go_on)
        dpm_note_error(dpm_fail(DPM_ERR_USAGE,
                                "dpm_step returned 0 for a change, but the program did not call "
                                "dpm_enter again. Put the set-up and the loop inside a loop over "
                                "dpm_enter, and see dpm_done for the end"));
    if (program->phase < DPM_OVER)
        advance(false);
}
