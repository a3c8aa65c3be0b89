/* Halo updates. They involve only neighbours, and yet must agree:
 *
 *   The members vote on an array's layout at its first update in a generation. It then gets tags
 *   of its own, so a message can meet only a receive of its size.
 *
 *   Members count their updates and votes. One that waits long for a halo tells its neighbours
 *   which it is, and a neighbour that made another call in its place raises the alarm. */
#include "base/wait.h"
#include "data/blocks.h"
#include "job.h"

#include <inttypes.h>
#include <stdio.h>

static const double patience_seconds = 0.1; /* before the neighbours are told */
enum { PROBES = 8 };                        /* slots that an array may have */

/* Never 0. By words, as it is worked out for every update. */
static uint64_t digest_of(const dpm_layout *layout, unsigned key)
{
    uint64_t words[] = {key, layout->outer, (uint64_t)layout->length, layout->row_bytes,
                        (uint64_t)layout->halo << 1 | dpm_wraps(layout)};
    uint64_t digest = 1;
    for (size_t i = 0; i < sizeof words / sizeof *words; i++) {
        digest = (digest ^ words[i]) * 0x9e3779b97f4a7c15U;
        digest ^= digest >> 32;
    }
    return digest | 1;
}

/* The slot that has the digest, or else the one to put it in. Alike on all members. */
static int find_slot(const dpm_halos *halos, uint64_t digest)
{
    int slot = (int)((digest >> 1) % DPM_HALO_SLOTS);
    for (int i = 1; i < PROBES && halos->agreed[slot] && halos->agreed[slot] != digest; i++)
        slot = (slot + 1) % DPM_HALO_SLOTS;
    return slot;
}

static int agree_on_layout(dpm_job *job, const dpm_layout *layout, unsigned key, int problem)
{
    char name[48], call[DPM_LAYOUT_CALL_BYTES];
    snprintf(name, sizeof name, "the halo update of array %u ", key);
    dpm_spell_layout(call, name, layout, "");
    bool has_voted = job->votes.used;
    int status = dpm_agree(job, call, 0, problem, 0);
    job->votes.used = has_voted; /* a job that changes by notice may have halos too */
    job->halos.are_used = true;
    return status != DPM_OK ? status : problem;
}

static void report_order(dpm_job *job, const dpm_call *other, const char *own_part)
{
    char reason[DPM_ALARM_BYTES];
    snprintf(reason, sizeof reason,
             "members are out of step: rank %d waits in the halo update of array %u, but rank %d "
             "%s. All must update the same halos in the same order. Arrays count from 0 as they "
             "are declared",
             other->rank, other->key, job->self.rank, own_part);
    dpm_sound_alarm(job, DPM_ERR_USAGE, reason);
}

void dpm_check_halo_order(dpm_job *job)
{
    const dpm_call *own = &job->call;
    for (int side = 0; side < 2; side++) {
        const dpm_call *other = &job->watch.waiting_neighbours[side];
        if (other->number > own->number && other->tick < job->pace.tick) {
            report_order(job, other, "ended the step without it");
        } else if (other->number && other->number == own->number && other->digest != own->digest) {
            char own_part[64] = "is at another call";
            if (own->digest)
                snprintf(own_part, sizeof own_part, "updates array %u%s", own->key,
                         own->key == other->key ? " with another layout" : "");
            report_order(job, other, own_part);
        }
    }
}

typedef struct {
    dpm_job *job;
    const dpm_layout *layout;
    double since; /* 0 until the first check */
    bool has_told;
} halo_wait;

static int check_neighbours(void *subject)
{
    halo_wait *waiting = subject;
    dpm_job *job = waiting->job;
    if (waiting->since == 0)
        waiting->since = dpm_seconds();
    pthread_mutex_lock(&job->watch.lock);
    dpm_check_halo_order(job);
    if (!waiting->has_told && dpm_seconds() - waiting->since > patience_seconds) {
        waiting->has_told = true;
        job->call.rank = job->self.rank;
        job->call.tick = job->pace.tick;
        for (int side = 0; side < 2; side++) {
            int peer = dpm_neighbour(waiting->layout, job->size, job->self.rank, side);
            if (peer >= 0)
                dpm_tell(job, peer, DPM_TAG_WAITING + side, &job->call, sizeof job->call);
        }
    }
    pthread_mutex_unlock(&job->watch.lock);
    return dpm_job_watch(job);
}

static int test_halo(void *subject, bool *done)
{
    dpm_halos *halos = subject;
    DPM_TRY(dpm_test_requests(&halos->receives, done));
    return *done ? dpm_test_requests(&halos->sends, done) : DPM_OK;
}

int dpm_job_update_halo(dpm_job *job, const dpm_layout *layout, void *block, unsigned key)
{
    DPM_TRY(dpm_require_member(job, "update_halo"));
    dpm_halos *halos = &job->halos;
    uint64_t digest = layout ? digest_of(layout, key) : 0;
    int slot = find_slot(halos, digest);
    if (!layout || !block || halos->agreed[slot] != digest) {
        int problem = dpm_check_block(layout, block, job->size, job->self.rank);
        /* A member without rows may have no block, and must not come to a vote alone. */
        if (problem != DPM_OK || halos->agreed[slot] != digest)
            DPM_TRY(agree_on_layout(job, layout, key, problem));
        halos->agreed[slot] = digest;
    }
    job->call = (dpm_call){.number = job->call.number + 1, .digest = digest, .key = key};

    dpm_requests *receives = &halos->receives;
    DPM_TRY(
        dpm_post_halo(receives, &halos->sends, job->inner, DPM_TAG_HALO + 2 * slot, layout, block));
    int status = dpm_wait(&(dpm_waiting){.test = test_halo,
                                         .subject = halos,
                                         .check = check_neighbours,
                                         .guard = &(halo_wait){.job = job, .layout = layout}});
    /* dpm_settle completes what is left. */
    for (int i = receives->finished; i < receives->count; i++)
        if (receives->items[i] != MPI_REQUEST_NULL)
            MPI_Cancel(&receives->items[i]);
    return status;
}
