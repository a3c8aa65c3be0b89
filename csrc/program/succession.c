/* A handover, in the old launch and in its successor. dpm/_link/messages.py draws the protocol. */
#include "program.h"

#include <math.h>
#include <time.h>
#include <unistd.h>

/* What a successor gets beside the store. */
typedef struct {
    dpm_identity identity;
    double sent_at;
} gift;

int dpm_hand_over(void)
{
    gift rest = {.sent_at = dpm_job_now(dpm_program.job)};
    bool is_first = dpm_is_first_member();
    if (is_first)
        DPM_TRY(dpm_own_identity(&rest.identity));
    fflush(NULL); /* before the successor's first lines */
    return dpm_give_job(dpm_program.world, dpm_held_store(),
                        &(dpm_gift){is_first ? dpm_reach_supervisor() : NULL,
                                    dpm_program.options.key,
                                    dpm_patience_seconds(),
                                    {&rest, sizeof rest}});
}

_Noreturn void dpm_fail_as_successor(bool tells)
{
    char reason[DPM_MESSAGE_BYTES];
    snprintf(reason, sizeof reason, "%s", dpm_error_message());
    if (tells && dpm_reach_supervisor())
        dpm_send_text("failed", "reason", reason);
    double deadline = dpm_seconds() + dpm_spawn_seconds();
    while (dpm_seconds() < deadline)
        sleep(1);
    _exit(DPM_FAILED_STATUS);
}

int dpm_await_brief(double *clock_shift)
{
    dpm_frame answer;
    double asked_at = dpm_seconds();
    DPM_TRY(dpm_ask(dpm_reach_supervisor(), "started", NULL, (dpm_bytes){0}, -1, &answer));
    double now = dpm_seconds();
    struct timespec wall;
    clock_gettime(CLOCK_REALTIME, &wall);
    yyjson_doc *document = dpm_parse_json(answer.json);
    yyjson_val *brief = yyjson_doc_get_root(document);
    double age = (double)wall.tv_sec + (double)wall.tv_nsec * 1e-9 -
                 yyjson_get_num(yyjson_obj_get(brief, "wall_clock"));
    /* The hosts' wall clocks are believed only as far as the message's own journey allows. */
    *clock_shift =
        yyjson_get_num(yyjson_obj_get(brief, "clock")) + fmin(fmax(age, 0), now - asked_at) - now;
    yyjson_doc_free(document);
    free(answer.whole.data);
    return DPM_OK;
}

static int fetch(dpm_bytes offer, dpm_bytes rest)
{
    gift given = {0};
    uint64_t bytes = 0;
    memcpy(&given, rest.data, rest.size < sizeof given ? rest.size : sizeof given);
    int status = dpm_is_first_member() ? dpm_compare_identity(&given.identity) : DPM_OK;
    DPM_TRY(dpm_agree(dpm_program.world, "resume()", 0, status, 0));
    DPM_TRY(dpm_fetch_store(dpm_program.world, offer, dpm_program.options.key, dpm_empty_held(),
                            &bytes));
    DPM_TRY(dpm_adopt_run());
    dpm_program.run.pending.bytes_moved = bytes;
    double early = given.sent_at - dpm_job_now(dpm_program.job);
    if (early > 0) /* so that the clock never goes back */
        usleep((useconds_t)(fmin(early, 1) * 1e6));
    return DPM_OK;
}

int dpm_fetch_job(void)
{
    dpm_bytes parcel = {0}, offer, rest;
    dpm_link *link = dpm_is_first_member() ? dpm_reach_supervisor() : NULL;
    int status = dpm_await_job(dpm_program.world, link, &parcel, &offer, &rest);
    status = status == DPM_OK ? fetch(offer, rest) : status;
    free(parcel.data);
    return status;
}

int dpm_await_verdict_on_job(int *size)
{
    if (dpm_is_first_member()) {
        char change[DPM_CHANGE_BYTES], json[DPM_CHANGE_BYTES + 16];
        dpm_frame verdict;
        dpm_spell_change(dpm_recent_change(dpm_program.run.change_count - 1), change);
        snprintf(json, sizeof json, "{\"change\":%s}", change);
        DPM_TRY(dpm_ask(dpm_reach_supervisor(), "holding", json, (dpm_bytes){0}, -1, &verdict));
        *size = dpm_frame_number(&verdict, "size", 0);
        free(verdict.whole.data);
    }
    DPM_TRY(dpm_agree(dpm_program.world, "resume(verdict)", 0, DPM_OK, 0));
    dpm_program.has_the_job = true;
    return DPM_OK;
}
