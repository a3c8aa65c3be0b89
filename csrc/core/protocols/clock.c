/* The synchronised clock: reading it, and waiting for a common time. */
#include "protocols/clock.h"

#include "base/error.h"
#include "base/private_comm.h"
#include "base/wait.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

static const double shortest_lead_seconds = 50e-6, longest_lead_seconds = 1;

dpm_clock *dpm_new_clock(dpm_source source, dpm_clock_model model)
{
    dpm_clock *clock = malloc(sizeof *clock);
    if (clock)
        *clock = (dpm_clock){.users = 1,
                             .source = source,
                             .model = model,
                             .latest = -INFINITY,
                             .lead_seconds = 1e-3};
    return clock;
}

dpm_clock_peer *dpm_resize_peers(dpm_clock *clock, int count)
{
    dpm_clock_peer *peers = realloc(clock->peers, (size_t)count * sizeof *peers);
    if (peers) {
        clock->peers = peers;
        clock->peer_count = count;
    }
    return peers;
}

void dpm_clock_free(dpm_clock **clock)
{
    if (*clock && --(*clock)->users == 0) {
        free((*clock)->peers);
        free(*clock);
    }
    *clock = NULL;
}

static int align(dpm_clock *clock, const dpm_private_comm *private_comm, double drift_seconds,
                 dpm_clock_model *models, dpm_clock_peer *peers)
{
    /* Rank 0 keeps its model, so the time goes on as it was. */
    dpm_clock_model own =
        private_comm->rank == 0 ? clock->model : dpm_blank_model(clock->source, false);
    DPM_TRY(dpm_align_clocks(private_comm->comm, DPM_TAG_CLOCK, clock->source, drift_seconds, own,
                             models, &clock->rounds));
    clock->model = models[private_comm->rank];
    dpm_clock_peer self = {.model = clock->model, .pid = (int)getpid()};
    gethostname(self.host, sizeof self.host - 1);
    return DPM_MPI(MPI_Allgather(&self, sizeof self, MPI_BYTE, peers, sizeof self, MPI_BYTE,
                                 private_comm->comm));
}

int dpm_clock_sync(dpm_clock *clock, MPI_Comm comm, double drift_seconds)
{
    dpm_private_comm *private_comm = NULL;
    DPM_TRY(dpm_private_comm_of(comm, &private_comm));
    dpm_clock_model *models = malloc((size_t)private_comm->size * sizeof *models);
    dpm_clock_peer *peers = malloc((size_t)private_comm->size * sizeof *peers);
    int problem = DPM_OK;
    if (!isfinite(drift_seconds) || drift_seconds < 0)
        problem =
            dpm_fail(DPM_ERR_ARGUMENT, "on rank %d, drift_seconds is not a number of 0 or more",
                     private_comm->rank);
    else if (!clock || !models || !peers)
        problem = dpm_no_memory();
    int status = dpm_share_error(private_comm->comm, problem);
    if (status == DPM_OK && problem == DPM_OK)
        status = align(clock, private_comm, drift_seconds, models, peers);
    if (status == DPM_OK && problem == DPM_OK) {
        free(clock->peers);
        clock->peers = peers;
        clock->peer_count = private_comm->size;
    } else {
        free(peers);
    }
    free(models);
    return status;
}

int dpm_clock_create(MPI_Comm comm, double drift_seconds, dpm_time_source source, void *context,
                     dpm_clock **clock)
{
    dpm_source own = {source, context};
    *clock = dpm_new_clock(own, dpm_blank_model(own, true));
    int status = dpm_clock_sync(*clock, comm, drift_seconds);
    if (status != DPM_OK)
        dpm_clock_free(clock);
    return status;
}

double dpm_clock_now(dpm_clock *clock)
{
    clock->latest =
        fmax(clock->latest, dpm_model_time(&clock->model, dpm_read_source(clock->source)));
    return clock->latest;
}

double dpm_clock_offset(const dpm_clock *clock)
{
    const dpm_clock_model *model = &clock->model;
    return model->offset + model->drift * (dpm_read_source(clock->source) - model->reference);
}

double dpm_clock_error_bound(const dpm_clock *clock)
{
    double local = dpm_read_source(clock->source);
    double held_back = fmax(0, clock->latest - dpm_model_time(&clock->model, local));
    return dpm_model_bound(&clock->model, local) + held_back;
}

int dpm_clock_peer_count(const dpm_clock *clock)
{
    return clock->peer_count;
}

int dpm_clock_peer_offset(const dpm_clock *clock, int rank, dpm_offset *offset)
{
    if (rank < 0 || rank >= clock->peer_count)
        return dpm_fail(DPM_ERR_ARGUMENT, "the clock knows no rank %d", rank);
    const dpm_clock_peer *peer = &clock->peers[rank];
    const dpm_clock_model *model = &peer->model;
    double now = dpm_model_time(&clock->model, dpm_read_source(clock->source));
    double since = (now - model->offset - model->reference) / (1 + model->drift);
    *offset = (dpm_offset){rank, peer->pid, peer->host, model->offset + model->drift * since,
                           dpm_model_bound(model, model->reference + since)};
    return DPM_OK;
}

typedef struct {
    dpm_clock *clock;
    double time;
} appointment;

/* Sleep through most of the wait and spin through the end, since sleeps overrun. */
static int test_reached(void *subject, bool *done)
{
    const appointment *goal = subject;
    double left = goal->time - dpm_clock_now(goal->clock);
    *done = left <= 0;
    if (left > 2e-3)
        dpm_wakeup_sleep(NULL, fmin(left - 1.5e-3, 10e-3));
    return DPM_OK;
}

int dpm_clock_wait_until(dpm_clock *clock, double time, int *on_time)
{
    appointment goal = {clock, time};
    *on_time = dpm_clock_now(clock) <= time;
    if (isnan(time))
        return dpm_fail(DPM_ERR_ARGUMENT, "the time to wait for is not a number");
    return dpm_wait(&(dpm_waiting){.test = test_reached, .subject = &goal, .interruptible = true});
}

int dpm_clock_start_together(dpm_clock *clock, MPI_Comm comm, int *on_time)
{
    dpm_private_comm *private_comm = NULL;
    *on_time = 0;
    DPM_TRY(dpm_private_comm_of(comm, &private_comm));
    /* The lead doubles after a miss anywhere, and otherwise shrinks slowly. */
    double lead = clock->lead_seconds * (clock->was_late ? 2 : 0.99);
    double latest[2] = {dpm_clock_now(clock),
                        fmin(fmax(lead, shortest_lead_seconds), longest_lead_seconds)};
    DPM_TRY(
        DPM_MPI(MPI_Allreduce(MPI_IN_PLACE, latest, 2, MPI_DOUBLE, MPI_MAX, private_comm->comm)));
    clock->lead_seconds = latest[1];
    int status = dpm_clock_wait_until(clock, latest[0] + latest[1], on_time);
    clock->was_late = !*on_time;
    return status;
}
