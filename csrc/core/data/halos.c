/* A halo update is a move of an array onto itself. Its route is planned once, and kept. */
#include "base/error.h"
#include "data/private.h"

#include <stdlib.h>

enum { PROBES = 8 }; /* slots that an array may have */

/* Eight bytes at a time, because every update needs it. */
static uint64_t mix(uint64_t digest, uint64_t word)
{
    digest = (digest ^ word) * 0x9e3779b97f4a7c15U;
    return digest ^ digest >> 32;
}

uint64_t dpm_halo_digest(const dpm_halo *halo)
{
    const dpm_layout *layout = halo->layout;
    uint64_t digest = mix(mix(1, halo->key), halo->item_bytes);
    if (halo->part.split)
        digest = mix(digest, halo->part.split->digest);
    if (layout)
        digest = mix(mix(mix(digest, layout->outer), (uint64_t)layout->length),
                     (uint64_t)layout->halo << 1 | dpm_wraps(layout));
    return digest | 1;
}

static void drop_route(dpm_halo_slot *slot)
{
    if (slot->route)
        dpm_free_route(slot->route);
    free(slot->route);
    slot->route = NULL;
    slot->planned = 0;
}

static int plan(const dpm_halos *halos, dpm_halo_slot *slot, const dpm_halo *halo, int size,
                int rank)
{
    dpm_split *made = NULL;
    dpm_part part = halo->part;
    if (halo->layout) {
        DPM_TRY(dpm_split_layout(halo->layout, size, &made));
        part.split = made;
    }
    drop_route(slot);
    slot->route = calloc(1, sizeof *slot->route);
    dpm_move move = {.rank = rank,
                     .size = size,
                     .old_size = size,
                     .new_size = size,
                     .prefers_datatypes = halos->prefers_datatypes};
    dpm_array array = {halo->item_bytes, part, part};
    int status =
        slot->route ? dpm_plan_route(&move, &array, 1, true, slot->route) : dpm_no_memory();
    dpm_split_free(&made);
    return status;
}

int dpm_prepare_halo(dpm_halos *halos, const dpm_halo *halo, uint64_t digest, int size, int rank,
                     dpm_halo_slot **found)
{
    if (!halos->slots)
        halos->slots = calloc(DPM_HALO_SLOTS, sizeof *halos->slots);
    if (!halos->slots)
        return dpm_no_memory();
    DPM_TRY(dpm_reserve_windows(&halos->flow));
    size_t index = (digest >> 1) % DPM_HALO_SLOTS;
    for (int i = 1;
         i < PROBES && halos->slots[index].agreed && halos->slots[index].agreed != digest; i++)
        index = (index + 1) % DPM_HALO_SLOTS;
    dpm_halo_slot *slot = *found = &halos->slots[index];

    const dpm_part *part = &halo->part;
    uint64_t planned = digest;
    for (int axis = 0; part->split && part->strides && axis < part->split->axis_count; axis++)
        planned = mix(planned, (uint64_t)part->strides[axis]) | 1;
    if (slot->planned == planned && part->data)
        return DPM_OK;
    DPM_TRY(halo->layout ? dpm_check_block(halo->layout, part->data, size, rank)
                         : dpm_check_part(part, halo->item_bytes, size, rank, DPM_ERR_ARGUMENT));
    if (slot->planned != planned)
        DPM_TRY(plan(halos, slot, halo, size, rank));
    slot->planned = planned;
    return DPM_OK;
}

int dpm_start_halo(dpm_halos *halos, const dpm_halo *halo, const dpm_halo_slot *slot, MPI_Comm comm)
{
    halos->array = (dpm_array){halo->item_bytes, halo->part, halo->part};
    int tag = DPM_TAG_HALO + (int)(slot - halos->slots);
    return dpm_start_flow(&halos->flow, slot->route, &halos->array, comm, tag);
}

int dpm_next_neighbour(const dpm_halos *halos, size_t *cursor)
{
    const dpm_packet *packets = halos->flow.route->packets[DPM_RECEIVE];
    size_t count = halos->flow.route->packet_counts[DPM_RECEIVE];
    return *cursor < count && packets[*cursor].turn == 0 ? packets[(*cursor)++].peer : -1;
}

void dpm_forget_halos(dpm_halos *halos)
{
    for (int i = 0; halos->slots && i < DPM_HALO_SLOTS; i++)
        if (halos->slots[i].route)
            drop_route(&halos->slots[i]);
    free(halos->slots);
    halos->slots = NULL;
}

void dpm_free_halos(dpm_halos *halos)
{
    dpm_forget_halos(halos);
    free(halos->flow.windows);
    dpm_requests_free(&halos->unfinished);
}
