/* How a process becomes part of the job: as one of the launch, or as a newcomer. */
#include "program.h"

#include <signal.h>
#include <unistd.h>

static const int job_signals[] = {SIGINT, SIGTERM, SIGUSR1};
static const double report_seconds = 0.1, folder_report_seconds = 1; /* between two positions */

typedef struct {
    dpm_identity identity;
    bool has_options;
    char folder[PATH_MAX]; /* in which the owner has started */
} greeting;

static char newcomers_problem[DPM_MESSAGE_BYTES];

static bool is_ignored(int number)
{
    struct sigaction present;
    sigaction(number, NULL, &present);
    return present.sa_handler == SIG_IGN;
}

/* A signal that the program has given a meaning stays the program's. */
static int start_watchdog(void)
{
    const dpm_options *options = &dpm_program.options;
    bool is_singleton = !getenv("PMIX_RANK") && !getenv("PMI_RANK");
    bool is_shielded = dpm_program.is_newcomer && options->checkpoint;
    DPM_TRY(dpm_start_watchdog(
        dpm_job_watchdog(dpm_program.job),
        (dpm_watchdog_options){options->checkpoint != NULL, is_singleton, options->recovers, -1}));
    for (size_t i = 0; i < sizeof job_signals / sizeof *job_signals; i++)
        if (dpm_is_signal_free(job_signals[i]) || (is_shielded && is_ignored(job_signals[i])))
            dpm_catch_signal(job_signals[i], false);
    dpm_report_crashes(true);
    return DPM_OK;
}

void dpm_release_signals(void)
{
    dpm_report_crashes(false);
    dpm_release_signal(SIGINT);
    dpm_release_signal(SIGTERM);
    dpm_stop_watchdog(dpm_job_watchdog(dpm_program.job));
}

/* ---- The launch ---- */

typedef struct {
    int saved_size;
    double clock_shift;
} choices;

static int claim(choices *chosen, greeting *welcome)
{
    const dpm_options *options = &dpm_program.options;
    welcome->has_options = options->connector != NULL;
    if (!getcwd(welcome->folder, sizeof welcome->folder))
        welcome->folder[0] = '\0';
    DPM_TRY(dpm_own_identity(&welcome->identity));
    if (!options->connector)
        return DPM_OK;
    if (!dpm_reach_supervisor())
        return DPM_ERR_IO;
    if (options->is_successor)
        return dpm_await_brief(&chosen->clock_shift);
    DPM_TRY(dpm_claim_name());
    return options->checkpoint ? dpm_claim_checkpoints(&chosen->saved_size) : DPM_OK;
}

static int64_t count_most_wanted(int size)
{
    const dpm_options *options = &dpm_program.options;
    int64_t most = (int64_t)size + options->reserve;
    yyjson_arr_iter each = yyjson_arr_iter_with(options->schedule);
    for (yyjson_val *entry; (entry = yyjson_arr_iter_next(&each));) {
        int wanted = yyjson_get_int(yyjson_arr_get(entry, 1));
        most = wanted > most ? wanted : most;
    }
    return options->room ? size : most;
}

int dpm_found_job(int problem)
{
    static greeting welcome;
    dpm_program_state *program = &dpm_program;
    const dpm_options *options = &program->options;
    choices chosen = {0};
    int rank, size;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (problem == DPM_OK && rank == 0)
        problem = claim(&chosen, &welcome);
    DPM_TRY(dpm_share_error(MPI_COMM_WORLD, problem));
    DPM_TRY(DPM_MPI(MPI_Bcast(&chosen, sizeof chosen, MPI_BYTE, 0, MPI_COMM_WORLD)));
    program->deferred_size = chosen.saved_size > size ? chosen.saved_size : 0;
    size = chosen.saved_size && chosen.saved_size < size ? chosen.saved_size : size;
    DPM_TRY(dpm_job_create_for(MPI_COMM_WORLD, size, DPM_LEAVERS_AUTO, 0, count_most_wanted(size),
                               &program->job));
    dpm_job_shift_clock(program->job, chosen.clock_shift);
    if (options->checkpoint)
        dpm_job_shield_newcomers(program->job);
    program->run.source = options->is_successor ? DPM_FROM_LAUNCH
                          : options->checkpoint ? DPM_FROM_CHECKPOINT
                                                : DPM_IN_MEMORY;
    if (rank > 0)
        return DPM_OK;
    char begin[128];
    snprintf(begin, sizeof begin, "{\"saves\":%s,\"cores\":%d}",
             options->checkpoint ? "true" : "false", dpm_count_cores());
    if (options->connector)
        dpm_tell(dpm_reach_supervisor(), "begin", begin);
    return dpm_job_add_greeting(program->job, &welcome, sizeof welcome);
}

/* ---- A newcomer ---- */

static int heed_greeting(const dpm_message *part)
{
    const greeting *welcome = part->data;
    if (part->size != sizeof *welcome || dpm_compare_identity(&welcome->identity) != DPM_OK)
        return dpm_fail(DPM_ERR_SPAWN,
                        "The program's file has changed since the job began, so a new "
                        "process would compute something else");
    if (welcome->has_options && !dpm_program.options.connector)
        return dpm_fail(DPM_ERR_SPAWN, "It did not get the environment of `dpm run`");
    if (welcome->folder[0] && chdir(welcome->folder) != 0)
        return dpm_fail(DPM_ERR_SPAWN, "It cannot enter %s", welcome->folder);
    return DPM_OK;
}

int dpm_arrive_in_job(int problem)
{
    dpm_message part = {0};
    snprintf(newcomers_problem, sizeof newcomers_problem, "%s", problem ? dpm_error_message() : "");
    DPM_TRY(dpm_job_arrive(&dpm_program.job));
    if (dpm_job_take_greeting(dpm_program.job, 0, &part) && !problem &&
        heed_greeting(&part) != DPM_OK)
        snprintf(newcomers_problem, sizeof newcomers_problem, "%s", dpm_error_message());
    free(part.data);
    return DPM_OK;
}

/* ---- Both, once the program has come to dpm_enter ---- */

int dpm_join_job(bool will_compute)
{
    dpm_program_state *program = &dpm_program;
    const dpm_options *options = &program->options;
    dpm_job *job = program->job;
    bool is_owner = !program->is_newcomer && dpm_job_id(job) == 0;
    static bool has_joined;
    if (has_joined)
        return DPM_OK;
    has_joined = true;
    if (options->has_tcp)
        dpm_prepare_cipher();
    if (program->is_newcomer) {
        const char *problem = will_compute ? NULL : "It ended before its first dpm_enter";
        DPM_TRY(dpm_job_enter(job, newcomers_problem[0] ? newcomers_problem : problem));
    }
    if (dpm_job_state(job) == DPM_EXITED)
        return DPM_OK;
    dpm_job_divert_resizes(job, dpm_wish_for);
    if (options->connector)
        dpm_start_reports(dpm_job_reporter(job), is_owner ? dpm_reach_supervisor() : NULL,
                          options->has_folder ? folder_report_seconds : report_seconds);
    dpm_begin_protection();
    DPM_TRY(start_watchdog());
    return is_owner && will_compute ? dpm_set_newcomers_command() : DPM_OK;
}
