/* One member, the world's asker, speaks for the job between steps. If that has no link, its frames
 * travel as notes among the orders of the owner, which is then parked. */
#include "base/json.h"
#include "base/wait.h"
#include "link/calls.h"
#include "world/world.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { STOP = -1, HAND_OVER = -2 }; /* in place of a request's refit */

struct dpm_reporter {
    dpm_world *world;
    dpm_link *link;
    double interval_seconds, reported_at; /* of positions; the first is 0 without reports */
    int generation;                       /* at the last entry */
    int process_count;                    /* in the last view */
    int occasion, ticket;                 /* of the last request that was taken */
};

dpm_reporter *dpm_new_reporter(dpm_world *world)
{
    dpm_reporter *reporter = malloc(sizeof *reporter);
    if (reporter)
        *reporter = (dpm_reporter){.world = world, .generation = -1};
    return reporter;
}

void dpm_start_reports(dpm_reporter *reporter, dpm_link *link, double interval_seconds)
{
    reporter->link = link;
    reporter->interval_seconds = interval_seconds;
}

void dpm_set_occasion(dpm_reporter *reporter, int occasion)
{
    reporter->occasion = occasion;
}

static bool is_speaking(const dpm_reporter *reporter)
{
    const dpm_pool *pool = reporter->world->pool;
    return reporter->interval_seconds > 0 && pool->self.id == dpm_world_asker(&pool->table);
}

/* A job computes on without its supervisor, until that has it ended. */
static int pass_up(dpm_reporter *reporter, dpm_bytes frame)
{
    if (!reporter->link)
        return dpm_send_note(reporter->world->pool, frame.data, frame.size);
    dpm_send_frame(reporter->link, frame, (dpm_bytes){0});
    return DPM_OK;
}

static int report(dpm_reporter *reporter, const char *topic, const char *json)
{
    dpm_bytes frame = json ? dpm_begin_frame(DPM_UNASKED, topic, json) : (dpm_bytes){0};
    int status = frame.data ? pass_up(reporter, frame) : dpm_no_memory();
    free(frame.data);
    return status;
}

/* Report the document's object together with the facts, and free it. */
static int report_object(dpm_reporter *reporter, const char *topic, yyjson_mut_doc *document,
                         const char *facts)
{
    dpm_bytes own = dpm_spell_json(yyjson_mut_doc_get_root(document));
    char *both = NULL;
    bool has_facts = own.data && facts && strchr(facts, '"');
    if (has_facts && asprintf(&both, "%.*s,%s", (int)own.size - 1, (char *)own.data, facts + 1) < 0)
        both = NULL;
    int status = report(reporter, topic, has_facts ? both : own.data);
    free(both);
    free(own.data);
    yyjson_mut_doc_free(document);
    return status;
}

static yyjson_mut_doc *begin_object(int ticket)
{
    yyjson_mut_doc *document = yyjson_mut_doc_new(NULL);
    yyjson_mut_doc_set_root(document, yyjson_mut_obj(document));
    yyjson_mut_obj_add_int(document, yyjson_mut_doc_get_root(document), "ticket", ticket);
    return document;
}

static int report_refusal(dpm_reporter *reporter, int code, const char *text)
{
    yyjson_mut_doc *document = begin_object(reporter->ticket);
    yyjson_mut_obj_add_int(document, yyjson_mut_doc_get_root(document), "code", code);
    yyjson_mut_obj_add_str(document, yyjson_mut_doc_get_root(document), "text", text);
    return report_object(reporter, "refusal", document, NULL);
}

static int report_reentry(dpm_reporter *reporter)
{
    return report_object(reporter, "reentry", begin_object(reporter->ticket), NULL);
}

int dpm_report_entry(dpm_reporter *reporter)
{
    if (!is_speaking(reporter))
        return DPM_OK;
    dpm_world *world = reporter->world;
    world->reply.text[0] = '\0'; /* a stale refusal: the request will come again */
    bool is_same = reporter->generation == world->table->generation;
    reporter->generation = world->table->generation;
    return is_same ? report_reentry(reporter) : DPM_OK;
}

int dpm_report_decline(dpm_reporter *reporter, int actions, const char *reason)
{
    if (!is_speaking(reporter))
        return DPM_OK;
    return actions & DPM_HAND_OVER ? report_reentry(reporter)
                                   : report_refusal(reporter, DPM_ERR_USAGE, reason);
}

int dpm_report_view(dpm_reporter *reporter, const char *facts)
{
    if (!is_speaking(reporter))
        return DPM_OK;
    const dpm_table *table = reporter->world->table;
    yyjson_mut_doc *document = begin_object(table->ticket);
    yyjson_mut_val *view = yyjson_mut_doc_get_root(document);
    yyjson_mut_obj_add_int(document, view, "generation", table->generation);
    yyjson_mut_obj_add_int(document, view, "size", table->size);
    yyjson_mut_obj_add_int(document, view, "size_limit", reporter->world->plan.limit);
    yyjson_mut_val *processes = yyjson_mut_obj_add_arr(document, view, "processes");
    for (int i = 0; i < table->process_count; i++) {
        const dpm_process *process = &table->processes[i];
        yyjson_mut_val *row = yyjson_mut_arr_add_arr(document, processes);
        yyjson_mut_arr_add_int(document, row, process->id);
        yyjson_mut_arr_add_str(document, row, process->name);
        yyjson_mut_arr_add_int(document, row, process->rank);
        yyjson_mut_arr_add_str(document, row, process->host);
        yyjson_mut_arr_add_int(document, row, process->pid);
    }
    yyjson_mut_val *hosts = yyjson_mut_obj_add_obj(document, view, "hosts");
    for (int site = 0; site < table->host_count; site++)
        if (!table->hosts[site].is_spent)
            yyjson_mut_obj_add_int(document, hosts, table->hosts[site].name,
                                   table->hosts[site].slots);
    reporter->process_count = table->process_count;
    return report_object(reporter, "view", document, facts);
}

int dpm_report_position(dpm_reporter *reporter, const char *facts)
{
    reporter->reported_at = dpm_seconds();
    bool has_room = !reporter->link || dpm_has_room(reporter->link);
    return is_speaking(reporter) && has_room ? report(reporter, "position", facts) : DPM_OK;
}

static int queue_resize(dpm_world *world, dpm_request request, char *hosts)
{
    dpm_drop_outside_requests(world);
    free(world->outside_hosts);
    world->outside_hosts = hosts;
    request.is_outside = true;
    request.host_bytes = hosts ? (int)strlen(hosts) + 1 : 0;
    return hosts ? dpm_queue_request(world, request) : dpm_no_memory();
}

/* One that is meant for an earlier world is dropped. The supervisor sends it again. */
static int heed(dpm_reporter *reporter, const dpm_frame *frame)
{
    dpm_world *world = reporter->world;
    if (dpm_frame_number(frame, "generation", -1) != world->table->generation ||
        dpm_frame_number(frame, "occasion", 0) != reporter->occasion)
        return DPM_OK;
    int refit = dpm_frame_number(frame, "refit", DPM_KEEP_HOSTS);
    reporter->ticket = dpm_frame_number(frame, "ticket", 0);
    if (refit == STOP || refit == HAND_OVER) {
        dpm_raise_flags(world, refit == STOP ? DPM_SAVE_AND_STOP : DPM_HAND_OVER);
        return DPM_OK;
    }
    dpm_request request = {
        .value = dpm_frame_number(frame, "size", 0), .refit = refit, .ticket = reporter->ticket};
    return queue_resize(world, request, dpm_frame_text(frame, "hosts"));
}

static int take_request(dpm_reporter *reporter)
{
    dpm_frame frame;
    if (reporter->link) {
        if (dpm_await_frame(reporter->link, DPM_REQUESTS, 0, false, &frame) != DPM_OK)
            return DPM_OK;
        int status = heed(reporter, &frame);
        free(frame.whole.data);
        return status;
    }
    dpm_queue *notes = &reporter->world->pool->notes;
    const dpm_item *last = dpm_queue_take(notes);
    while (notes->first)
        last = dpm_queue_take(notes);
    if (!last)
        return DPM_OK;
    frame.whole = (dpm_bytes){(void *)last->data, last->size};
    DPM_TRY(dpm_parse_frame(&frame));
    return heed(reporter, &frame);
}

int dpm_take_early_request(dpm_reporter *reporter)
{
    /* Whatever is under way may yet be refused, and must then have its own ticket. */
    const dpm_world *world = reporter->world;
    bool is_busy = world->request_count || world->awaited_request.value || world->reply.text[0] ||
                   world->votes.raised || world->votes.news || world->plan.growth.size ||
                   world->state != DPM_ACTIVE || dpm_change_is_due(world->table, &world->plan);
    return is_speaking(reporter) && !is_busy ? take_request(reporter) : DPM_OK;
}

int dpm_tend_requests(dpm_reporter *reporter, int *actions)
{
    dpm_world *world = reporter->world;
    if (!is_speaking(reporter))
        return DPM_OK;
    if (world->reply.text[0])
        DPM_TRY(report_refusal(reporter, world->reply.status, world->reply.text));
    world->reply.text[0] = '\0';
    if (world->table->process_count != reporter->process_count)
        *actions |= DPM_VIEW_IS_DUE;
    if (dpm_seconds() > reporter->reported_at + reporter->interval_seconds)
        *actions |= DPM_POSITION_IS_DUE;
    /* A change may yet be declined, and the ticket must then be its own. */
    return *actions & DPM_ENTER_AGAIN ? DPM_OK : take_request(reporter);
}

int dpm_relay(dpm_reporter *reporter)
{
    dpm_pool *pool = reporter->world->pool;
    for (const dpm_item *note; (note = dpm_queue_take(&pool->notes));)
        DPM_TRY(pass_up(reporter, (dpm_bytes){(void *)note->data, note->size}));
    dpm_frame request;
    if (reporter->world->state != DPM_PARKED ||
        dpm_await_frame(reporter->link, DPM_REQUESTS, 0, false, &request) != DPM_OK)
        return DPM_OK;
    int status = dpm_send_note(pool, request.whole.data, request.whole.size);
    free(request.whole.data);
    return status;
}
