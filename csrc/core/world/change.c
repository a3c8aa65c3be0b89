/* A change of the world, as a state machine. Only `advance` alters a process's state.
 *
 *   dpm_begin_change   the members settle, and their asker sends the plan to the owner
 *   obey_change        every process of the pool renumbers its table; the old and the new members
 *                      make the communicators, and move; those that exit leave the pool
 *                      (the program moves its data)
 *   dpm_commit_change  each that moved stays, parks or exits
 *
 * A change by notice begins with the owner's order, and has no data, so it commits at once. */
#include "base/private_comm.h"
#include "world/private.h"

#include <stdlib.h>
#include <string.h>

typedef enum { OPEN, MOVE, STAY, PARK, EXIT, END, LOSS } event;

static const struct {
    dpm_state from;
    event on;
    dpm_state to;
} transitions[] = {
    {DPM_PARKED, OPEN, DPM_ACTIVE}, /* the first world, or that after a recovery */
    {DPM_ACTIVE, MOVE, DPM_MOVING}, /* an old member */
    {DPM_PARKED, MOVE, DPM_MOVING}, /* a joiner */
    {DPM_MOVING, STAY, DPM_ACTIVE}, /* a member of the new world */
    {DPM_MOVING, PARK, DPM_PARKED}, /* a leaver that remains in the pool */
    {DPM_MOVING, EXIT, DPM_EXITED}, /* one that does not */
    {DPM_PARKED, EXIT, DPM_EXITED}, /* a spare or a newcomer that is not needed */
    {DPM_ACTIVE, END, DPM_ENDED},   /* every member has closed the job */
    {DPM_PARKED, END, DPM_ENDED},   /* which wakes the spares */
    {DPM_ACTIVE, LOSS, DPM_PARKED}, /* another process has died during a step */
    {DPM_MOVING, LOSS, DPM_PARKED}, /* or during a change */
    {DPM_PARKED, LOSS, DPM_PARKED}, /* the spares regroup too */
};

static int advance(dpm_world *world, event on)
{
    for (size_t i = 0; i < sizeof transitions / sizeof *transitions; i++) {
        if (transitions[i].from == world->state && transitions[i].on == on) {
            world->state = transitions[i].to;
            if (world->state == DPM_ACTIVE)
                dpm_begin_generation(world);
            return DPM_OK;
        }
    }
    return dpm_fail(DPM_ERR_USAGE, "a process in state %d cannot follow event %d of a change",
                    (int)world->state, (int)on);
}

/* ---- The communicators ---- */

/* The program's communicator is made while the data moves. */
static int start_comms(dpm_world *world)
{
    DPM_TRY(dpm_index_pool(world->pool));
    world->rank = world->pool->self.rank;
    world->size = world->table->size;
    if (world->rank < 0)
        return DPM_OK;
    DPM_TRY(dpm_create_among(world->pool, world->table->members, world->size, &world->inner));
    return DPM_MPI(MPI_Comm_idup(world->inner, &world->comm, &world->comm_request));
}

int dpm_finish_comm(dpm_world *world)
{
    if (world->comm_status != DPM_OK) /* dpm_job_comm met it, and could not return it */
        return dpm_fail(world->comm_status, "the new world's communicator could not be made");
    if (world->comm_request == MPI_REQUEST_NULL)
        return DPM_OK;
    world->pool->comms_in_making++;
    world->comm_status = DPM_MPI(MPI_Wait(&world->comm_request, MPI_STATUS_IGNORE));
    world->pool->comms_in_making--;
    if (world->comm_status != DPM_OK) {
        world->comm = MPI_COMM_NULL;
        world->comm_request = MPI_REQUEST_NULL;
        return world->comm_status;
    }
    MPI_Errhandler handler;
    MPI_Comm_get_errhandler(MPI_COMM_WORLD, &handler);
    MPI_Comm_set_errhandler(world->comm, handler);
    MPI_Errhandler_free(&handler);
    dpm_note_comms(world->pool);
    return DPM_OK;
}

int dpm_open_world(dpm_world *world)
{
    DPM_TRY(start_comms(world));
    DPM_TRY(dpm_finish_comm(world));
    return world->rank >= 0 ? advance(world, OPEN) : DPM_OK;
}

static void close_comms(dpm_world *world)
{
    dpm_watch_stop(world);
    MPI_Status stray;
    if (world->comm != MPI_COMM_NULL && dpm_drop_strays(world->comm, &stray) > 0)
        dpm_warn(&world->pool->warnings,
                 "a message from rank %d with tag %d was not received before the world "
                 "changed, and was dropped",
                 stray.MPI_SOURCE, stray.MPI_TAG);
    dpm_free_comm(&world->comm);
    world->old_inner = world->inner;
    world->inner = MPI_COMM_NULL;
}

/* ---- The stages of a change ---- */

int dpm_begin_change(dpm_world *world)
{
    if (!dpm_change_is_due(world->table, &world->plan))
        return dpm_fail(DPM_ERR_USAGE, "no change is due");
    if (!world->votes.settled)
        DPM_TRY(dpm_settle(world, "a resize"));
    const dpm_plan *plan = &world->plan;
    if (plan->joiner_count) /* there is room for every process */
        memcpy(plan->leavers + plan->leaver_count, plan->joiners,
               (size_t)plan->joiner_count * sizeof(int));
    size_t id_count = (size_t)plan->leaver_count + (size_t)plan->joiner_count;
    dpm_pool_message request = {.kind = DPM_REQUEST_CHANGE,
                                .asker = dpm_world_asker(world->table),
                                .size = plan->size,
                                .joiner_count = plan->joiner_count,
                                .growth = plan->growth,
                                .list = plan->leavers,
                                .list_bytes = id_count * sizeof(int)};
    return dpm_ask_owner(world->pool, &request);
}

static int switch_world(dpm_world *world)
{
    const dpm_movers *movers = &world->movers;
    bool was_member = world->rank >= 0;
    close_comms(world);
    DPM_TRY(start_comms(world));
    dpm_move *move = &world->move;
    *move = (dpm_move){.comm = MPI_COMM_NULL,
                       .size = movers->count,
                       .old_size = movers->old_size,
                       .new_size = world->size,
                       .new_ranks = movers->new_ranks};
    bool is_swap = move->size != move->new_size && move->size != move->old_size;
    /* Open MPI makes one communicator at a time, and across hosts a first collective makes some.
     * After a death, none may be half made. */
    if (is_swap || movers->has_exits || world->table->host_count > 1 ||
        world->pool->protection.context)
        DPM_TRY(dpm_finish_comm(world));
    if (!was_member && world->rank < 0)
        return DPM_OK;
    DPM_TRY(advance(world, MOVE));
    if (is_swap)
        DPM_TRY(dpm_create_among(world->pool, movers->pool_ranks, move->size, &move->comm));
    else
        move->comm = move->size == move->new_size ? world->inner : world->old_inner;
    return DPM_MPI(MPI_Comm_rank(move->comm, &move->rank));
}

static int obey_change(dpm_world *world, const dpm_pool_message *order)
{
    dpm_movers *movers = &world->movers;
    int run_count = (int)(order->list_bytes / sizeof(dpm_role_run));
    dpm_clear_plan(&world->plan, order->growth);
    DPM_TRY(dpm_apply_roles(world->table, &order->growth, order->list, run_count, movers));
    world->is_exiting = movers->exits[world->pool->rank];
    if (order->by_notice && movers->has_exits)
        DPM_TRY(dpm_flush_requests(world->pool));
    DPM_TRY(switch_world(world));
    if (movers->has_exits)
        DPM_TRY(dpm_drop_exits(world->pool, movers->exits));
    if (world->state == DPM_PARKED)
        return world->is_exiting ? advance(world, EXIT) : DPM_OK;
    return order->by_notice ? dpm_commit_change(world) : DPM_OK;
}

int dpm_commit_change(dpm_world *world)
{
    dpm_move *move = &world->move;
    DPM_TRY(dpm_finish_comm(world));
    if (world->movers.has_exits) /* nobody exits before its data has arrived */
        DPM_TRY(DPM_MPI(MPI_Barrier(move->comm)));
    if (move->comm != world->inner && move->comm != world->old_inner)
        dpm_free_comm(&move->comm);
    move->comm = MPI_COMM_NULL;
    dpm_free_comm(&world->old_inner);
    if (world->rank >= 0)
        return advance(world, STAY);
    dpm_give_up_requests(world, false);
    return advance(world, world->is_exiting ? EXIT : PARK);
}

/* ---- Other ways into and out of a world ---- */

static int obey(void *world, const dpm_pool_message *order)
{
    return order->kind == DPM_ORDER_END ? advance(world, END) : obey_change(world, order);
}

static void forget_comms(dpm_world *world)
{
    world->rank = -1;
    world->inner = world->comm = world->move.comm = world->old_inner = MPI_COMM_NULL;
    world->votes.request = world->comm_request = MPI_REQUEST_NULL;
    world->comm_status = DPM_OK;
}

int dpm_init_world(dpm_world *world, dpm_pool *pool)
{
    *world = (dpm_world){.pool = pool, .table = &pool->table, .state = DPM_PARKED};
    pool->listener.obey = obey;
    pool->listener.context = world;
    forget_comms(world);
    pthread_mutex_init(&world->watch.lock, NULL);
    return dpm_votes_open(&world->votes);
}

void dpm_dismiss_newcomer(dpm_world *world)
{
    advance(world, EXIT);
}

int dpm_abandon_world(dpm_world *world)
{
    forget_comms(world);
    dpm_requests *lists[] = {&world->halos.unfinished, &world->watch.sends};
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++)
        lists[i]->count = lists[i]->finished = 0;
    world->watch.sent = (dpm_queue){0}; /* MPI may still read the buffers of the forgotten sends */
    dpm_clear_failure(world);
    return advance(world, LOSS);
}

void dpm_free_world(dpm_world *world)
{
    dpm_free_comm(&world->comm);
    dpm_free_comm(&world->inner);
    dpm_votes_close(&world->votes);
    pthread_mutex_destroy(&world->watch.lock);
    dpm_free_halos(&world->halos);
    if (world->watch.sends.count == 0)
        dpm_queue_clear(&world->watch.sent);
    dpm_requests_free(&world->watch.sends);
    free(world->requests);
    free(world->outside_hosts);
    free(world->plan.leavers);
    free(world->plan.joiners);
    free(world->movers.pool_ranks);
}
