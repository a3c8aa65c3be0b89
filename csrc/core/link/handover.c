/* The two launches' part in a handover. dpm/_link/messages.py draws the protocol. */
#include "base/json.h"
#include "link/calls.h"
#include "world/world.h"

#include <stdlib.h>
#include <string.h>

/* Give all members rank 0's answer. The agreement sleeps while it waits, and hears alarms. */
static int share_answer(dpm_world *world, const char *call, dpm_frame *answer)
{
    DPM_TRY(dpm_agree(world, call, 0, DPM_OK, 0));
    DPM_TRY(dpm_share_bytes(world->inner, 0, &answer->whole));
    return dpm_parse_frame(answer);
}

/* The text is from malloc. It is NULL without memory. */
static char *spell_stop(int size, const char *refusal)
{
    yyjson_mut_doc *document = yyjson_mut_doc_new(NULL);
    yyjson_mut_val *stop = yyjson_mut_obj(document);
    if (size)
        yyjson_mut_obj_add_int(document, stop, "size", size);
    if (refusal)
        yyjson_mut_obj_add_str(document, stop, "refusal", refusal);
    char *text = dpm_spell_json(stop).data;
    yyjson_mut_doc_free(document);
    return text;
}

static int heed_refusal(const dpm_frame *answer)
{
    char *refusal = dpm_frame_text(answer, "refusal");
    int status = refusal ? dpm_fail(DPM_ERR_IO, "%s", refusal) : DPM_OK;
    free(refusal);
    return status;
}

/* Without a verdict the successor may be computing, so any other error must end this launch. */
static int await_verdict(dpm_world *world, dpm_link *link, const char *refusal, dpm_bytes parcel)
{
    dpm_frame verdict = {0};
    int status = DPM_OK;
    if (world->rank == 0) {
        int awaited = world->plan.growth.size;
        char *stop = spell_stop(awaited ? awaited : world->size, refusal);
        status = stop ? dpm_ask(link, "stopped", stop, parcel, -1, &verdict) : dpm_no_memory();
        free(stop);
    }
    status = status == DPM_OK ? share_answer(world, "resize(answered)", &verdict) : status;
    status = status == DPM_OK ? heed_refusal(&verdict) : status;
    free(verdict.whole.data);
    return status;
}

int dpm_keep_job(dpm_world *world, dpm_link *link, const char *reason)
{
    if (world->rank == 0 && !link)
        return dpm_agree(world, "resize(kept)", 0, DPM_OK, 1);
    DPM_TRY(dpm_agree(world, "resize(kept)", 0, DPM_OK, 0));
    if (world->votes.result.longest > 0)
        return DPM_OK;
    int status = await_verdict(world, link, reason, (dpm_bytes){0});
    return status == DPM_ERR_IO ? DPM_OK : status;
}

/* A supervisor that does not answer is as one that refuses. */
static int learn_way(dpm_world *world, const dpm_gift *gift, dpm_frame *way)
{
    int status = world->rank == 0 && !gift->link ? DPM_ERR_LOST : DPM_OK;
    if (world->rank == 0 && gift->link)
        status = dpm_ask(gift->link, "stopping", NULL, (dpm_bytes){0}, gift->patience_seconds, way);
    if (status == DPM_ERR_LOST || status == DPM_ERR_TIMEOUT) {
        dpm_say("no handover, so the job goes on as it is: %s", dpm_error_message());
        char *refusal = spell_stop(0, dpm_error_message());
        way->whole = refusal ? dpm_begin_frame(0, "way", refusal) : (dpm_bytes){0};
        status = way->whole.data ? DPM_OK : dpm_no_memory();
        free(refusal);
    }
    DPM_TRY(status);
    DPM_TRY(share_answer(world, "resize(way)", way));
    return heed_refusal(way);
}

/* A parcel is the size of the offer, the offer, and the rest. */
static int wrap_parcel(dpm_bytes offer, dpm_bytes rest, dpm_bytes *parcel)
{
    size_t size = sizeof offer.size + offer.size + rest.size;
    *parcel = (dpm_bytes){malloc(size), size};
    if (!parcel->data)
        return dpm_no_memory();
    char *place = mempcpy(parcel->data, &offer.size, sizeof offer.size);
    place = mempcpy(place, offer.data, offer.size);
    if (rest.size)
        memcpy(place, rest.data, rest.size);
    return DPM_OK;
}

static int offer_and_wait(dpm_world *world, const dpm_store *store, const dpm_gift *gift,
                          const dpm_way *way)
{
    dpm_supply *supply = NULL;
    dpm_bytes offer = {0}, parcel = {0};
    int status = dpm_offer_store(world, store, way, &supply, &offer);
    if (status == DPM_ERR_IO) { /* the files are gone now, which may have made room */
        dpm_set_message("the data could not be passed on: %s", dpm_error_message());
        char *reason = strdup(dpm_error_message());
        status = reason ? dpm_keep_job(world, gift->link, reason) : dpm_no_memory();
        status = status == DPM_OK ? dpm_fail(DPM_ERR_IO, "%s", reason) : status;
        free(reason);
    }
    if (status == DPM_OK && world->rank == 0)
        status = wrap_parcel(offer, gift->rest, &parcel);
    status = status == DPM_OK ? await_verdict(world, gift->link, NULL, parcel) : status;
    dpm_withdraw_supply(supply);
    free(parcel.data);
    free(offer.data);
    return status;
}

int dpm_give_job(dpm_world *world, const dpm_store *store, const dpm_gift *gift)
{
    dpm_frame answer = {0};
    int status = learn_way(world, gift, &answer);
    if (status == DPM_OK) {
        char *folder = answer.data.size ? strndup(answer.data.data, answer.data.size) : NULL;
        char *address = dpm_frame_text(&answer, "address");
        status = offer_and_wait(world, store, gift, &(dpm_way){folder, address, gift->key});
        free(address);
        free(folder);
    }
    free(answer.whole.data);
    return status;
}

int dpm_await_job(dpm_world *world, dpm_link *link, dpm_bytes *parcel, dpm_bytes *offer,
                  dpm_bytes *rest)
{
    dpm_frame answer = {0};
    int status =
        world->rank == 0 ? dpm_ask(link, "ready", NULL, (dpm_bytes){0}, -1, &answer) : DPM_OK;
    status = status == DPM_OK ? share_answer(world, "resume(parcel)", &answer) : status;
    *parcel = answer.whole;
    DPM_TRY(status);
    size_t left = answer.data.size - sizeof offer->size;
    if (answer.data.size >= sizeof offer->size)
        memcpy(&offer->size, answer.data.data, sizeof offer->size);
    if (answer.data.size < sizeof offer->size || offer->size > left)
        return dpm_fail(DPM_ERR_DAMAGED, "the old launch's parcel is cut short");
    offer->data = (char *)answer.data.data + sizeof offer->size;
    *rest = (dpm_bytes){(char *)offer->data + offer->size, left - offer->size};
    return DPM_OK;
}
