/* Halo updates. They involve only neighbours, and yet must agree:
 *
 *   The members vote on an array's split at its first update in a generation. It then gets a tag
 *   of its own, so a message can meet only a receive of its size.
 *
 *   Members count their updates and votes. One that waits long for a halo tells its neighbours
 *   which it is, and a neighbour that made another call in its place raises the alarm. */
#include "base/wait.h"
#include "world/private.h"

#include <stdio.h>

static const double patience_seconds = 0.1; /* before the neighbours are told */

static int agree_on_split(dpm_world *world, const dpm_halo *halo, uint64_t digest, int problem)
{
    char name[48], call[DPM_LAYOUT_CALL_BYTES];
    snprintf(name, sizeof name, "the halo update of array %u ", halo->key);
    if (halo->part.split)
        snprintf(call, sizeof call, "%s(items of %zu bytes)", name, halo->item_bytes);
    else
        dpm_spell_layout(call, name, halo->layout, "");
    bool has_voted = world->votes.used;
    int status = dpm_agree(world, call, digest, problem, 0);
    world->votes.used = has_voted; /* a job that changes by notice may have halos too */
    world->has_updated_halos = true;
    return status != DPM_OK ? status : problem;
}

typedef struct {
    dpm_world *world;
    double since; /* 0 until the first check */
    bool has_told;
} halo_wait;

static int check_neighbours(void *subject)
{
    halo_wait *waiting = subject;
    dpm_world *world = waiting->world;
    if (waiting->since == 0)
        waiting->since = dpm_seconds();
    pthread_mutex_lock(&world->watch.lock);
    dpm_check_halo_order(world);
    if (!waiting->has_told && dpm_seconds() - waiting->since > patience_seconds) {
        waiting->has_told = true;
        world->call.rank = world->rank;
        world->call.tick = world->pace.tick;
        size_t cursor = 0;
        for (int peer; (peer = dpm_next_neighbour(&world->halos, &cursor)) >= 0;)
            dpm_watch_send(world, peer, DPM_TAG_WAITING, &world->call, sizeof world->call);
    }
    pthread_mutex_unlock(&world->watch.lock);
    return dpm_check_watch(world);
}

int dpm_update_halo(dpm_world *world, const dpm_halo *halo)
{
    dpm_halos *halos = &world->halos;
    dpm_halo_slot *slot = NULL;
    uint64_t digest = dpm_halo_digest(halo);
    int status = dpm_prepare_halo(halos, halo, digest, world->size, world->rank, &slot);
    if (status != DPM_OK || slot->agreed != digest)
        DPM_TRY(agree_on_split(world, halo, digest, status));
    slot->agreed = digest;
    world->call = (dpm_call){.number = world->call.number + 1, .digest = digest, .key = halo->key};

    status = dpm_start_halo(halos, halo, slot, world->inner);
    if (status == DPM_OK)
        status = dpm_wait(&(dpm_waiting){.test = dpm_test_flow,
                                         .subject = &halos->flow,
                                         .check = check_neighbours,
                                         .guard = &(halo_wait){.world = world}});
    dpm_stop_flow(&halos->flow, &halos->unfinished); /* dpm_settle completes what is left */
    return status;
}
