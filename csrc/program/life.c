/* dpm_start and dpm_finish, and the process's exit. */
#include "program.h"

#include <signal.h>
#include <unistd.h>

static pid_t own_pid; /* a forked child's exit is not the process's */

static void at_exit(int status, void *unused)
{
    (void)unused;
    dpm_program_state *program = &dpm_program;
    if (getpid() != own_pid)
        return;
    fflush(NULL);
    dpm_set_label(-1);
    dpm_give_up_if_lost();
    if (!program->has_the_job) {
        dpm_set_message("it exited with status %d before its first step", status);
        dpm_fail_as_successor(true);
    }
    dpm_report_exit(dpm_has_left() ? 0 : status ? status : program->exit_status);
    /* `dpm run` has been told. At any status but 0, the launcher would print a banner. */
    if (program->phase == DPM_FINISHED && program->has_reported_end && status &&
        status == program->exit_status)
        exit(0); /* glibc runs the remaining exit handlers */
    if (!program->has_reported_end && !status && program->exit_status && !dpm_has_left())
        exit(program->exit_status); /* the program has dropped the result of dpm_finish */
}

/* Only the members know how the job has ended, and the other processes of the pool are awake. */
static int share_exit_status(void)
{
    if (dpm_job_state(dpm_program.job) != DPM_ENDED)
        return DPM_OK;
    return DPM_MPI(MPI_Allreduce(MPI_IN_PLACE, &dpm_program.exit_status, 1, MPI_INT, MPI_MAX,
                                 dpm_job_describe(dpm_program.job).pool));
}

static void close_job(void)
{
    dpm_program_state *program = &dpm_program;
    dpm_end_entries();
    dpm_guard_comm_world(NULL);
    bool is_owner = !program->is_newcomer && dpm_job_id(program->job) == 0;
    dpm_tell_news("\"role\":\"%s\",\"rank\":null,\"has_run\":true",
                  program->is_newcomer ? "harmless" : "fragile");
    int status = share_exit_status();
    if (dpm_is_loss(status))
        dpm_give_up("the job was ending");
    dpm_release_signals();
    dpm_empty_held();
    dpm_release_checkpoints();
    if (dpm_job_close(&program->job) != DPM_OK && program->exit_status == 0) {
        dpm_say("%s", dpm_error_message());
        program->exit_status = DPM_FAILED_STATUS;
    }
    if (is_owner)
        dpm_report_end();
    program->has_reported_end = program->options.connector != NULL;
    program->world = NULL;
}

/* For a program that has kept its MPI_Finalize. */
static int before_finalize(MPI_Comm comm, int key, void *value, void *extra)
{
    (void)comm, (void)key, (void)value, (void)extra;
    if (dpm_program.job)
        close_job();
    dpm_program.phase = DPM_FINISHED;
    return MPI_SUCCESS;
}

static void leave_quietly(void)
{
    exit(dpm_finish());
}

static int open_job(int *argc, char ***argv)
{
    dpm_program_state *program = &dpm_program;
    const char *const *command;
    sigset_t termination; /* Hydra passes on the mask with which `dpm run` shields it */
    sigemptyset(&termination);
    sigaddset(&termination, SIGTERM);
    int problem = dpm_read_options(&program->options);
    problem = problem == DPM_OK ? dpm_own_command(&command) : problem;
    if (program->options.connector)
        pthread_sigmask(SIG_UNBLOCK, &termination, NULL);
    program->has_the_job = true;
    DPM_TRY(dpm_init(argc, argv));
    program->is_newcomer = dpm_spawned();
    program->has_the_job = program->is_newcomer || !program->options.is_successor;
    if (program->options.connector && dpm_is_signal_free(SIGUSR1))
        dpm_catch_signal(SIGUSR1, false);
    if (problem == DPM_OK && program->options.recovers && !dpm_reach_supervisor())
        problem = DPM_ERR_IO;
    return program->is_newcomer ? dpm_arrive_in_job(problem) : dpm_found_job(problem);
}

int dpm_start_from(const void *caller, int *argc, char ***argv)
{
    dpm_program_state *program = &dpm_program;
    if (program->phase != DPM_UNSTARTED) /* `dpm run` looks for this text */
        return dpm_refuse_call("dpm_start was called twice");
    program->phase = DPM_BETWEEN_ENTRIES;
    program->leave_quietly = leave_quietly;
    own_pid = getpid();
    int status = open_job(argc, argv), rank = 0, key;
    on_exit(at_exit, NULL);
    if (status == DPM_OK || dpm_require_mpi() == DPM_OK)
        MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (status != DPM_OK) {
        if (!program->has_the_job)
            dpm_fail_as_successor(rank == 0);
        if (rank == 0)
            dpm_say("%s", dpm_error_message());
        program->exit_status = DPM_FAILED_STATUS;
        return status;
    }
    program->world = dpm_job_world(program->job);
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, before_finalize, &key, NULL);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
    dpm_set_label(rank);
    dpm_note_open_files();
    dpm_guard_comm_world(caller);
    dpm_is_in_programs_code = true;
    return DPM_OK;
}

int dpm_start(int *argc, char ***argv)
{
    return dpm_start_from(__builtin_return_address(0), argc, argv);
}

int dpm_finish(void)
{
    dpm_program_state *program = &dpm_program;
    if (program->phase == DPM_UNSTARTED)
        dpm_refuse_out_of_place("dpm_finish");
    if (program->job)
        close_job();
    bool is_first_call = program->phase != DPM_FINISHED;
    program->phase = DPM_FINISHED;
    if (!is_first_call || dpm_require_mpi() != DPM_OK)
        return program->exit_status;
    /* With fault tolerance, MPI_Finalize would wait for the dead, or for those that stay. */
    if (!dpm_tolerates_faults())
        MPI_Finalize();
    else if (program->is_newcomer)
        usleep(200000); /* or the others would take this for a death */
    return program->exit_status;
}
