/* After a death: the survivors choose the newest snapshot of which they hold every part, keep their
 * ranks, and have spares fill the gaps. With too few, the world closes up and must grow. */
#include "store/guard.h"

#include <inttypes.h>
#include <stdlib.h>

enum { MOST_SETBACKS = 3 }; /* recoveries in a row that got no further */

typedef struct {
    int rank; /* in the chosen snapshot, or -1 */
    bool is_drained;
    int64_t saved_steps;
    dpm_progress progress;
    dpm_setback setback;
} survivor;

typedef struct {
    dpm_guard *guard;
    MPI_Comm pool;
    int count, size; /* of the survivors, and of the snapshot's world */
    survivor *survivors;
    int *ranks;       /* of those, in the new world */
    int64_t *holders; /* by part, how many have it */
    dpm_heap heap;
} repair;

static dpm_snapshot *find_snapshot(dpm_guard *guard, int64_t number)
{
    if (guard->newest.number == number)
        return &guard->newest;
    return guard->whole.number == number ? &guard->whole : NULL;
}

static int is_whole(repair *own, int64_t number, bool *has_all)
{
    const dpm_snapshot *kept = find_snapshot(own->guard, number);
    own->size = kept ? kept->size : 0;
    DPM_TRY(DPM_MPI(MPI_Allreduce(MPI_IN_PLACE, &own->size, 1, MPI_INT, MPI_MAX, own->pool)));
    own->holders = dpm_adopt(&own->heap, calloc((size_t)own->size + 1, sizeof(int64_t)));
    if (!own->holders)
        return dpm_no_memory();
    for (int part = 0; kept && part < own->size; part++)
        own->holders[part] = kept->parts[part].data != NULL;
    DPM_TRY(DPM_MPI(
        MPI_Allreduce(MPI_IN_PLACE, own->holders, own->size, MPI_INT64_T, MPI_SUM, own->pool)));
    *has_all = own->size > 0;
    for (int part = 0; part < own->size; part++)
        *has_all &= own->holders[part] > 0;
    return DPM_OK;
}

/* It becomes the guard's only one. */
static int choose_snapshot(repair *own)
{
    dpm_guard *guard = own->guard;
    int64_t number = INT64_MAX;
    for (bool has_all = false; !has_all;) {
        int64_t newest = guard->newest.number < number ? guard->newest.number : 0;
        newest = !newest && guard->whole.number < number ? guard->whole.number : newest;
        DPM_TRY(DPM_MPI(MPI_Allreduce(&newest, &number, 1, MPI_INT64_T, MPI_MAX, own->pool)));
        if (number <= 0)
            return dpm_fail(DPM_ERR_LOST, "no whole snapshot is left");
        DPM_TRY(is_whole(own, number, &has_all));
    }
    dpm_snapshot chosen = {0}, *kept = find_snapshot(guard, number);
    if (kept) {
        chosen = *kept;
        *kept = (dpm_snapshot){0};
    }
    dpm_drop_snapshots(guard);
    guard->whole = chosen;
    return DPM_OK;
}

static int count_setback(repair *own, dpm_progress *progress)
{
    dpm_guard *guard = own->guard;
    int64_t saved_steps = 0;
    for (const survivor *each = own->survivors; each < own->survivors + own->count; each++) {
        dpm_progress other = each->progress;
        saved_steps = each->rank >= 0 ? each->saved_steps : saved_steps;
        progress->time = other.time < progress->time ? other.time : progress->time;
        if (other.steps > progress->steps ||
            (other.steps == progress->steps && other.step > progress->step))
            *progress = (dpm_progress){other.steps, other.step, progress->time};
    }
    dpm_setback last = own->survivors[DPM_OWNER].setback;
    bool has_advanced = saved_steps > last.restored_steps && progress->steps != last.reached_steps;
    guard->setback =
        (dpm_setback){has_advanced ? 1 : last.in_a_row + 1, saved_steps, progress->steps};
    if (guard->setback.in_a_row > MOST_SETBACKS)
        return dpm_fail(DPM_ERR_LOST, "the last %d recoveries got no further than step %" PRId64,
                        MOST_SETBACKS, progress->step > 0 ? progress->step - 1 : 0);
    if (guard->setback.in_a_row > 1 || guard->is_hurried) {
        guard->is_hurried = true;
        guard->computed_seconds = guard->taken_at = 0;
    }
    return DPM_OK;
}

static int assign_ranks(repair *own)
{
    int *places = dpm_adopt(&own->heap, calloc((size_t)own->size, sizeof *places));
    if (!places)
        return dpm_no_memory();
    for (int i = 0; i < own->count; i++) {
        own->ranks[i] = own->survivors[i].rank;
        if (own->ranks[i] >= 0)
            places[own->ranks[i]] = 1;
    }
    for (int i = 0, gap = 0; i < own->count; i++) {
        while (gap < own->size && places[gap])
            gap++;
        if (own->ranks[i] < 0 && !own->survivors[i].is_drained && gap < own->size)
            places[own->ranks[i] = gap] = 1;
    }
    for (int rank = 1; rank < own->size; rank++)
        places[rank] += places[rank - 1];
    for (int i = 0; i < own->count; i++)
        own->ranks[i] = own->ranks[i] >= 0 ? places[own->ranks[i]] - 1 : -1;
    return DPM_OK;
}

/* Give a second holder to each part that has lost one. Collective over the new world. */
static int copy_again(repair *own)
{
    dpm_world *world = own->guard->world;
    dpm_snapshot *kept = &own->guard->whole, none = {0};
    size_t size = (size_t)own->size;
    int64_t *receivers = dpm_adopt(&own->heap, calloc(3 * size, sizeof *receivers));
    const char **hosts = dpm_adopt(&own->heap, calloc(size, sizeof *hosts));
    int *members = dpm_adopt(&own->heap, calloc(2 * size, sizeof *members)), count = 0;
    if (!receivers || !hosts || !members)
        return dpm_no_memory();
    int64_t *senders = receivers + size, *bytes = senders + size, partner = -1;
    for (int i = 0; i < own->count; i++) {
        if (own->survivors[i].rank >= 0) {
            members[count] = own->ranks[i];
            hosts[count++] = dpm_member_of(world->table, own->ranks[i])->host;
        }
    }
    DPM_TRY(dpm_choose_partners(hosts, count, members + size));
    for (int i = 0; i < count; i++)
        partner = members[i] == world->rank ? members[members[size + (size_t)i]] : partner;
    for (int part = 0; part < own->size; part++) {
        bool is_lone = kept->number && kept->parts[part].data && own->holders[part] == 1;
        receivers[part] = is_lone ? partner : -1;
        senders[part] = is_lone ? world->rank : -1;
        bytes[part] = is_lone ? (int64_t)kept->parts[part].size : 0;
    }
    DPM_TRY(DPM_MPI(
        MPI_Allreduce(MPI_IN_PLACE, receivers, 3 * own->size, MPI_INT64_T, MPI_MAX, world->inner)));
    return dpm_pass_parts(world->inner, kept->number ? kept : &none, senders, receivers, bytes);
}

static int rebuild(repair *own, dpm_progress *progress)
{
    dpm_guard *guard = own->guard;
    dpm_world *world = guard->world;
    DPM_TRY(dpm_regroup(guard->recovery));
    own->pool = world->pool->comm;
    own->count = world->table->process_count;
    own->survivors = dpm_adopt(&own->heap, calloc((size_t)own->count, sizeof(survivor)));
    own->ranks = dpm_adopt(&own->heap, calloc((size_t)own->count, sizeof(int)));
    if (!own->survivors || !own->ranks)
        return dpm_no_memory();
    DPM_TRY(choose_snapshot(own));
    survivor self = {guard->whole.number ? guard->whole.rank : -1,
                     world->table->hosts && world->table->hosts[world->pool->self.site].slots == 0,
                     guard->whole.steps, *progress, guard->setback};
    DPM_TRY(DPM_MPI(MPI_Allgather(&self, sizeof self, MPI_BYTE, own->survivors, sizeof self,
                                  MPI_BYTE, own->pool)));
    DPM_TRY(count_setback(own, progress));
    DPM_TRY(assign_ranks(own));
    DPM_TRY(dpm_reopen(guard->recovery, own->ranks));
    /* Then a spawn comes first, which is slow. */
    return world->rank >= 0 && world->size > 1 && world->size < own->size ? copy_again(own)
                                                                          : DPM_OK;
}

int dpm_repair(dpm_guard *guard, dpm_progress *progress, int *size)
{
    repair own = {.guard = guard};
    int status = rebuild(&own, progress);
    *size = own.size;
    dpm_free_heap(&own.heap);
    return status;
}
