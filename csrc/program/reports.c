/* Adds the loop and its changes to the core's reports. */
#include "program.h"

void dpm_spell_change(const dpm_change *change, char text[DPM_CHANGE_BYTES])
{
    snprintf(text, DPM_CHANGE_BYTES,
             "[%" PRId64 ",%d,%d," DPM_SECONDS ",%" PRIu64 "," DPM_SECONDS "]", change->step,
             change->old_size, change->new_size, change->pause_seconds * 1e9, change->bytes_moved,
             change->time * 1e9);
}

static bool is_reporting(void)
{
    return dpm_program.options.connector && dpm_job_is_asker(dpm_program.job);
}

int dpm_report_changes(void)
{
    char facts[(DPM_RECENT_CHANGES + 1) * DPM_CHANGE_BYTES];
    if (!is_reporting())
        return DPM_OK;
    int64_t first = dpm_first_recent_change();
    char *end =
        facts + sprintf(facts,
                        "{\"starts\":[%" PRId64 ",0],\"clock\":" DPM_SECONDS ",\"history\":[",
                        first, dpm_job_now(dpm_program.job) * 1e9);
    for (int64_t number = first; number < dpm_program.run.change_count; number++) {
        if (number > first)
            *end++ = ',';
        dpm_spell_change(dpm_recent_change(number), end);
        end += strlen(end);
    }
    memcpy(end, "]}", sizeof "]}");
    return dpm_report_view(dpm_job_reporter(dpm_program.job), facts);
}

int dpm_report_step(bool has_opened)
{
    static int64_t first_step;
    static double opened_at;
    if (!is_reporting())
        return DPM_OK;
    double now = dpm_job_now(dpm_program.job);
    if (has_opened) {
        first_step = dpm_program.run.step;
        opened_at = now;
    }
    char steps[24] = "null", facts[256];
    if (dpm_program.steps >= 0)
        snprintf(steps, sizeof steps, "%" PRId64, dpm_program.steps);
    snprintf(facts, sizeof facts,
             "{\"loop\":\"main\",\"step\":%" PRId64 ",\"steps\":%s,\"opened\":[%" PRId64
             "," DPM_SECONDS "],\"clock\":" DPM_SECONDS "}",
             dpm_program.run.step, steps, first_step, opened_at * 1e9, now * 1e9);
    return dpm_report_position(dpm_job_reporter(dpm_program.job), facts);
}
