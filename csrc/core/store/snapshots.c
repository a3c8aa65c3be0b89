/* Each member keeps an image of its store, and gives one to a partner. Values are alike on all
 * members, so they need no partner. */
#include "base/wait.h"
#include "platform/memory.h"
#include "store/guard.h"

#include <math.h>
#include <string.h>

static const double least_seconds = 1; /* between snapshots */
static const double most_share =
    0.02; /* of the run's time; slower snapshots lengthen the interval */

dpm_guard *dpm_new_guard(dpm_world *world, dpm_recovery *recovery)
{
    dpm_guard *guard = calloc(1, sizeof *guard);
    if (guard)
        *guard = (dpm_guard){.world = world, .recovery = recovery, .setback = {0, -1, -1}};
    return guard;
}

void dpm_free_snapshot(dpm_snapshot *snapshot)
{
    for (int rank = 0; snapshot->parts && !snapshot->is_in_use && rank < snapshot->size; rank++)
        free(snapshot->parts[rank].data);
    for (size_t i = 0; i < snapshot->value_count; i++) {
        if (--snapshot->values[i]->users == 0) {
            free(snapshot->values[i]->image.data);
            free(snapshot->values[i]);
        }
    }
    free(snapshot->parts);
    free(snapshot->values);
    *snapshot = (dpm_snapshot){0};
}

void dpm_drop_snapshots(dpm_guard *guard)
{
    dpm_free_snapshot(&guard->whole);
    dpm_free_snapshot(&guard->newest);
}

void dpm_free_guard(dpm_guard *guard)
{
    if (guard)
        dpm_drop_snapshots(guard);
    free(guard);
}

static int report_death(void)
{
    return dpm_fail(DPM_ERR_LOST, "a process of the job has died");
}

int dpm_certify(dpm_world *world)
{
    int count = 1;
    if (!dpm_has_lost(world->pool))
        DPM_TRY(DPM_MPI(MPI_Allreduce(MPI_IN_PLACE, &count, 1, MPI_INT, MPI_SUM, world->inner)));
    return count == world->size && !dpm_has_lost(world->pool) ? DPM_OK : report_death();
}

/* ---- Partners ---- */

static int by_host(const void *a, const void *b, void *hosts)
{
    int first = *(const int *)a, second = *(const int *)b;
    int order = strcmp(((char **)hosts)[first], ((char **)hosts)[second]);
    return order ? order : first - second;
}

int dpm_choose_partners(const char *const *hosts, int count, int *partners)
{
    int *order = malloc((size_t)count * sizeof *order), crowded = 0, most = 0;
    if (!order)
        return dpm_no_memory();
    for (int i = 0; i < count; i++)
        order[i] = i;
    qsort_r(order, (size_t)count, sizeof *order, by_host, (void *)hosts);
    for (int start = 0, end = 0; start < count; start = end) {
        while (end < count && strcmp(hosts[order[end]], hosts[order[start]]) == 0)
            end++;
        if (end - start > most)
            crowded = start, most = end - start;
    }
    int elsewhere = count - most;
    for (int place = 0; place < count; place++) {
        int partner = order[(place + (elsewhere ? most : 1)) % count];
        if (elsewhere && strcmp(hosts[partner], hosts[order[place]]) == 0)
            partner = order[(crowded + most + place % elsewhere) % count];
        partners[order[place]] = partner;
    }
    free(order);
    return DPM_OK;
}

int dpm_pass_parts(MPI_Comm comm, dpm_snapshot *snapshot, const int64_t *senders,
                   const int64_t *receivers, const int64_t *bytes)
{
    int rank, status = DPM_OK;
    MPI_Comm_rank(comm, &rank);
    for (int part = 0; part < snapshot->size; part++) {
        dpm_bytes *image = &snapshot->parts[part];
        if (receivers[part] == rank && !image->data)
            *image = (dpm_bytes){dpm_allocate_large((size_t)bytes[part]), (size_t)bytes[part]};
        if (receivers[part] == rank && !image->data)
            status = dpm_fail(DPM_ERR_MEMORY, "rank %d has no room for a snapshot", rank);
    }
    status = dpm_share_error(comm, status);
    dpm_requests requests = {0};
    for (int part = 0; part < snapshot->size && status == DPM_OK; part++) {
        bool sends = senders[part] == rank, receives = receivers[part] == rank;
        if (sends != receives && receivers[part] >= 0)
            status = dpm_post(&requests, sends ? DPM_SEND : DPM_RECEIVE, snapshot->parts[part].data,
                              (size_t)bytes[part], (int)(sends ? receivers : senders)[part],
                              DPM_TAG_MOVE, comm);
    }
    status = status == DPM_OK ? dpm_requests_finish(&requests) : status;
    for (int part = 0; status != DPM_OK && part < snapshot->size; part++)
        if (receivers[part] == rank && senders[part] != rank)
            snapshot->parts[part] = (dpm_bytes){0}; /* left to MPI, and not whole */
    snapshot->is_in_use |= status != DPM_OK && requests.count > 0;
    dpm_requests_free(&requests);
    return status;
}

/* ---- Taking one ---- */

static dpm_inclusion whole(const dpm_datum *datum)
{
    (void)datum;
    return DPM_WHOLE;
}

static dpm_inclusion all_but_values(const dpm_datum *datum)
{
    return datum->spec->form == DPM_VALUE ? DPM_OMITTED : DPM_WHOLE;
}

static bool is_equal(dpm_bytes a, dpm_bytes b)
{
    return a.size == b.size && (!a.size || memcmp(a.data, b.data, a.size) == 0);
}

static dpm_kept_value *keep_value(const dpm_snapshot *earlier, const dpm_store *store, size_t index)
{
    const dpm_datum *datum = &store->data[index];
    dpm_bytes name = datum->name, spec = datum->spec->text;
    for (size_t i = 0; datum->digest && i < earlier->value_count; i++) {
        dpm_kept_value *kept = earlier->values[i];
        if (kept->digest == datum->digest && is_equal(kept->name, name) &&
            is_equal(kept->spec, spec))
            return kept;
    }
    dpm_kept_value *made = calloc(1, sizeof *made + name.size + spec.size);
    if (!made || dpm_make_image(store, index, 1, whole, &made->image) != DPM_OK) {
        free(made);
        return NULL;
    }
    made->digest = datum->digest;
    made->name = (dpm_bytes){memcpy(made + 1, name.data, name.size), name.size};
    made->spec =
        (dpm_bytes){memcpy((char *)(made + 1) + name.size, spec.data, spec.size), spec.size};
    return made;
}

static int copy_own(dpm_guard *guard, const dpm_store *store)
{
    dpm_snapshot *own = &guard->newest;
    own->parts = calloc((size_t)own->size, sizeof *own->parts);
    own->values = calloc(store->count + 1, sizeof(dpm_kept_value *));
    if (!own->parts || !own->values)
        return dpm_no_memory();
    for (size_t i = 0; i < store->count; i++) {
        if (store->data[i].spec->form != DPM_VALUE)
            continue;
        dpm_kept_value *kept = keep_value(&guard->whole, store, i);
        if (!kept)
            return dpm_fail(DPM_ERR_MEMORY, "rank %d has no room for a snapshot", own->rank);
        kept->users++;
        own->values[own->value_count++] = kept;
    }
    return dpm_make_image(store, 0, store->count, all_but_values, &own->parts[own->rank]);
}

static int give_to_partners(dpm_world *world, dpm_snapshot *own, int64_t *lists, const char **hosts,
                            int *partners)
{
    size_t size = (size_t)own->size;
    int64_t *senders = lists, *receivers = lists + size, *bytes = lists + 2 * size;
    for (int rank = 0; rank < own->size; rank++)
        hosts[rank] = dpm_member_of(world->table, rank)->host;
    DPM_TRY(dpm_choose_partners(hosts, own->size, partners));
    int64_t told = (int64_t)own->parts[own->rank].size + 1;
    DPM_TRY(DPM_MPI(MPI_Allgather(&told, 1, MPI_INT64_T, bytes, 1, MPI_INT64_T, world->inner)));
    for (int rank = 0; rank < own->size; rank++) {
        if (--bytes[rank] < 0) /* a gather from a dead peer can succeed, and leave a gap */
            return report_death();
        senders[rank] = rank;
        receivers[rank] = partners[rank];
    }
    return dpm_pass_parts(world->inner, own, senders, receivers, bytes);
}

static int share_own(dpm_world *world, dpm_snapshot *own)
{
    size_t size = (size_t)own->size;
    int64_t *lists = calloc(3 * size, sizeof *lists);
    const char **hosts = calloc(size, sizeof *hosts);
    int *partners = calloc(size, sizeof *partners);
    int status = lists && hosts && partners ? give_to_partners(world, own, lists, hosts, partners)
                                            : dpm_no_memory();
    free(lists);
    free(hosts);
    free(partners);
    return status;
}

static void plan_next(dpm_guard *guard, double started)
{
    double now = dpm_seconds(), usual_seconds = fmax(least_seconds, (now - started) / most_share);
    guard->computed_seconds += guard->taken_at > 0 ? started - guard->taken_at : 0;
    guard->is_hurried &= guard->computed_seconds < usual_seconds;
    guard->taken_at = now;
    guard->due_at = now + (guard->is_hurried ? guard->computed_seconds : usual_seconds);
}

int dpm_take_snapshot(dpm_guard *guard, const dpm_store *store, int64_t steps, double started)
{
    dpm_world *world = guard->world;
    DPM_TRY(dpm_certify(world));
    int generation = world->table->generation;
    guard->taken = generation == guard->generation ? guard->taken + 1 : 1;
    guard->generation = generation;
    dpm_free_snapshot(&guard->newest);
    guard->newest = (dpm_snapshot){.size = world->size,
                                   .rank = world->rank,
                                   .awaited_size = world->plan.growth.size,
                                   .steps = steps,
                                   .saves = dpm_export_pace(world)};
    DPM_TRY(dpm_agree(world, "snapshot()", 0, copy_own(guard, store), 0));
    guard->newest.number = (int64_t)generation << 32 | guard->taken;
    if (world->size > 1)
        DPM_TRY(share_own(world, &guard->newest));
    DPM_TRY(dpm_certify(world));
    dpm_free_snapshot(&guard->whole);
    guard->whole = guard->newest;
    guard->newest = (dpm_snapshot){0};
    plan_next(guard, started);
    return DPM_OK;
}

/* ---- Restoring one ---- */

/* The images' data, in memory of the store's. */
static int unpack(dpm_world *world, const dpm_bytes *images, size_t count, dpm_store *store)
{
    for (size_t i = 0; i < count; i++)
        DPM_TRY(dpm_read_image(images[i], world->size, store));
    void **sources = dpm_adopt(&store->heap, calloc(store->count + 1, sizeof *sources));
    if (!sources)
        return dpm_no_memory();
    for (size_t i = 0; i < store->count; i++) {
        dpm_bytes *name = &store->data[i].name;
        char *copy = dpm_adopt(&store->heap, malloc(name->size + 1));
        if (!copy)
            return dpm_no_memory();
        name->data = memcpy(copy, name->data, name->size);
        sources[i] = store->data[i].data;
        store->data[i].data = NULL;
    }
    DPM_TRY(dpm_make_room(store));
    for (size_t i = 0; i < store->count; i++)
        memcpy(store->data[i].data, sources[i], dpm_datum_bytes(store, &store->data[i]));
    return DPM_OK;
}

/* Each member gets the part of its rank, from the highest that holds it. */
static int fetch_part(dpm_world *world, dpm_snapshot *own, int64_t *lists, int *witness,
                      uint64_t *bytes_moved)
{
    size_t size = (size_t)world->size;
    int64_t *senders = lists, *bytes = lists + size, *receivers = lists + 2 * size;
    for (int part = 0; part < world->size; part++) {
        bool holds = own->parts[part].data != NULL;
        senders[part] = !holds ? -1 : part == world->rank ? world->size : world->rank;
        bytes[part] = (int64_t)own->parts[part].size;
    }
    DPM_TRY(DPM_MPI(
        MPI_Allreduce(MPI_IN_PLACE, lists, 2 * world->size, MPI_INT64_T, MPI_MAX, world->inner)));
    *bytes_moved = 0;
    for (int part = 0; part < world->size; part++) {
        if (senders[part] < 0)
            return report_death();
        senders[part] = senders[part] == world->size ? part : senders[part];
        receivers[part] = part;
        *bytes_moved += senders[part] == part ? 0 : (uint64_t)bytes[part];
    }
    *witness = (int)senders[0];
    return dpm_pass_parts(world->inner, own, senders, receivers, bytes);
}

static int restore(dpm_world *world, dpm_snapshot *own, dpm_heap *heap, dpm_store *store,
                   int *witness, uint64_t *bytes_moved)
{
    int64_t *lists = dpm_adopt(heap, calloc(3 * (size_t)world->size, sizeof *lists));
    DPM_TRY(lists ? fetch_part(world, own, lists, witness, bytes_moved) : dpm_no_memory());
    dpm_snapshot facts = *own; /* whose pointers mean nothing to the others */
    DPM_TRY(dpm_broadcast(&facts, sizeof facts, *witness, world->inner));
    dpm_import_pace(world, facts.saves);
    dpm_bytes *images = dpm_adopt(heap, calloc(facts.value_count + 1, sizeof *images));
    if (!images)
        return dpm_no_memory();
    for (size_t i = 0; i < facts.value_count; i++) {
        if (world->rank == *witness && i < own->value_count)
            images[i] = own->values[i]->image;
        int status = dpm_share_bytes(world->inner, *witness, &images[i]);
        if (world->rank != *witness && !dpm_adopt(heap, images[i].data) && status == DPM_OK)
            status = dpm_no_memory();
        DPM_TRY(status);
    }
    images[facts.value_count] = own->parts[world->rank];
    DPM_TRY(dpm_certify(world)); /* before an image is trusted */
    DPM_TRY(
        dpm_agree(world, "resume()", 0, unpack(world, images, facts.value_count + 1, store), 0));
    DPM_TRY(dpm_fill_halos(world, store));
    if (!facts.awaited_size)
        return DPM_OK;
    return dpm_plan_resize(world, (dpm_growth){.size = facts.awaited_size}, DPM_AFRESH, false);
}

int dpm_restore_snapshot(dpm_guard *guard, dpm_store *store, int *witness, uint64_t *bytes_moved)
{
    dpm_world *world = guard->world;
    dpm_heap heap = {0};
    /* A spare has no part in the snapshot, and must not seem to after another death. */
    dpm_snapshot borrowed = {.size = world->size};
    dpm_snapshot *own = guard->whole.number ? &guard->whole : &borrowed;
    store->rank = world->rank;
    borrowed.parts = calloc((size_t)world->size, sizeof(dpm_bytes));
    if (!borrowed.parts)
        return dpm_no_memory();
    int status = restore(world, own, &heap, store, witness, bytes_moved);
    dpm_free_snapshot(&borrowed);
    dpm_free_heap(&heap);
    return status;
}
