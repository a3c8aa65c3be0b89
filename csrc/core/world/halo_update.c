/* Halo updates. They involve only neighbours, and yet must agree:
 *
 *   The members vote on an array's layout at its first update in a generation. It then gets tags
 *   of its own, so a message can meet only a receive of its size.
 *
 *   Members count their updates and votes. One that waits long for a halo tells its neighbours
 *   which it is, and a neighbour that made another call in its place raises the alarm. */
#include "base/wait.h"
#include "world/private.h"

#include <stdio.h>

static const double patience_seconds = 0.1; /* before the neighbours are told */

static int agree_on_layout(dpm_world *world, const dpm_layout *layout, unsigned key, int problem)
{
    char name[48], call[DPM_LAYOUT_CALL_BYTES];
    snprintf(name, sizeof name, "the halo update of array %u ", key);
    dpm_spell_layout(call, name, layout, "");
    bool has_voted = world->votes.used;
    int status = dpm_agree(world, call, 0, problem, 0);
    world->votes.used = has_voted; /* a job that changes by notice may have halos too */
    world->has_updated_halos = true;
    return status != DPM_OK ? status : problem;
}

typedef struct {
    dpm_world *world;
    const dpm_layout *layout;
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
        for (int side = 0; side < 2; side++) {
            int peer = dpm_neighbour(waiting->layout, world->size, world->rank, side);
            if (peer >= 0)
                dpm_watch_send(world, peer, DPM_TAG_WAITING + side, &world->call,
                               sizeof world->call);
        }
    }
    pthread_mutex_unlock(&world->watch.lock);
    return dpm_check_watch(world);
}

int dpm_update_halo(dpm_world *world, const dpm_layout *layout, void *block, unsigned key)
{
    dpm_halos *halos = &world->halos;
    uint64_t digest = layout ? dpm_halo_digest(layout, key) : 0;
    int slot = dpm_find_halo_slot(halos, digest);
    if (!layout || !block || halos->agreed[slot] != digest) {
        int problem = dpm_check_block(layout, block, world->size, world->rank);
        /* A member without rows may have no block, and must not come to a vote alone. */
        if (problem != DPM_OK || halos->agreed[slot] != digest)
            DPM_TRY(agree_on_layout(world, layout, key, problem));
        halos->agreed[slot] = digest;
    }
    world->call = (dpm_call){.number = world->call.number + 1, .digest = digest, .key = key};

    DPM_TRY(dpm_post_halo(&halos->receives, &halos->sends, world->inner, DPM_TAG_HALO + 2 * slot,
                          layout, block));
    int status = dpm_wait(&(dpm_waiting){.test = dpm_test_halos,
                                         .subject = halos,
                                         .check = check_neighbours,
                                         .guard = &(halo_wait){.world = world, .layout = layout}});
    dpm_cancel_halo_receives(halos); /* dpm_settle completes what is left */
    return status;
}
