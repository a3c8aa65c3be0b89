/* Clock synchronisation, after HCA3 (Hunold and Carpen-Amarie, 2018). In each
 * round, every clock that is set sets one more, so c distinct clocks take
 * ceil(log2 c) rounds. Ranks that provably read the same clock share its model.
 * Memory: one model, 64 bytes, for each rank.
 *
 * A child asks its parent for the job's time. The answer was read between the
 * question and its arrival, which bounds the offset from both sides, as in SKaMPI. */
#include "base/error.h"
#include "base/hash.h"
#include "base/wait.h"
#include "protocols/clock.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_TRIPS = 100, TRIPS_WITHOUT_GAIN = 24 };
static const double assumed_drift = 200e-6; /* between two hosts, unless it is measured */
static const double drift_during_trips = 2e-3;
static const double resolution_seconds = 5e-9;

double dpm_read_source(dpm_source source)
{
    return source.read ? source.read(source.context) : dpm_seconds();
}

double dpm_model_time(const dpm_clock_model *model, double local)
{
    return local + model->offset + model->drift * (local - model->reference);
}

double dpm_model_bound(const dpm_clock_model *model, double local)
{
    return model->bound + model->growth * fabs(local - model->reference);
}

dpm_clock_model dpm_blank_model(dpm_source source, bool is_reference)
{
    dpm_clock_model model;
    memset(&model, 0, sizeof model); /* the padding is sent too */
    model.is_set = is_reference;
    char text[320] = "";
    FILE *file = source.read ? NULL : fopen("/proc/sys/kernel/random/boot_id", "r");
    if (!file)
        return model;
    if (fgets(text, 64, file)) {
        gethostname(text + strlen(text), 255); /* cloned machines can share a boot id */
        model.boot = dpm_hash(text, strlen(text), 1);
        ssize_t length = readlink("/proc/self/ns/time", text, sizeof text);
        model.identity = dpm_hash(text, length > 0 ? (size_t)length : 0, model.boot);
    }
    fclose(file);
    return model;
}

typedef struct {
    MPI_Comm comm;
    int tag, peer;
    dpm_source source;
} link_to;

typedef enum { TRIP, PAUSE, DONE } question;

static int answer_child(link_to child, const dpm_clock_model *model)
{
    for (int asked = PAUSE;;) {
        dpm_expected next = {.comm = child.comm, .source = child.peer, .tag = child.tag};
        if (asked == PAUSE)
            DPM_TRY(dpm_wait(
                &(dpm_waiting){.test = dpm_test_arrival, .subject = &next, .patience = DPM_DOZE}));
        DPM_TRY(DPM_MPI(
            MPI_Recv(&asked, 1, MPI_INT, child.peer, child.tag, child.comm, MPI_STATUS_IGNORE)));
        if (asked == DONE)
            return DPM_MPI(
                MPI_Send(model, sizeof *model, MPI_BYTE, child.peer, child.tag, child.comm));
        if (asked == TRIP) {
            double now = dpm_model_time(model, dpm_read_source(child.source));
            DPM_TRY(DPM_MPI(MPI_Send(&now, 1, MPI_DOUBLE, child.peer, child.tag, child.comm)));
        }
    }
}

static int ask(link_to parent, int asked, void *answer, int size)
{
    DPM_TRY(DPM_MPI(MPI_Send(&asked, 1, MPI_INT, parent.peer, parent.tag, parent.comm)));
    if (!answer)
        return DPM_OK;
    return DPM_MPI(
        MPI_Recv(answer, size, MPI_BYTE, parent.peer, parent.tag, parent.comm, MPI_STATUS_IGNORE));
}

/* Set the reference, offset and bound against the parent's idea of the time. */
static int measure(link_to parent, dpm_clock_model *model)
{
    double low = -INFINITY, high = INFINITY, best = INFINITY, at = dpm_read_source(parent.source);
    for (int trip = 0, idle = 0; trip < MOST_TRIPS && idle < TRIPS_WITHOUT_GAIN; trip++, idle++) {
        double asked = dpm_read_source(parent.source), told = 0;
        DPM_TRY(ask(parent, TRIP, &told, sizeof told));
        double heard = dpm_read_source(parent.source), aged = drift_during_trips * (heard - at);
        low = fmax(low, told - heard) - aged;
        high = fmin(high, told - asked) + aged;
        at = heard;
        if (high - low >= best)
            continue;
        idle = high - low < 0.9 * best ? 0 : idle;
        best = high - low;
        model->reference = at;
        model->offset = (low + high) / 2;
        model->bound = fabs(best) / 2 + resolution_seconds;
    }
    return DPM_OK;
}

static int follow_parent(link_to parent, bool ticks_alike, double drift_seconds,
                         dpm_clock_model *model)
{
    DPM_TRY(measure(parent, model));
    dpm_clock_model first = *model, parents;
    bool fits_drift = drift_seconds > 0 && !ticks_alike;
    if (fits_drift) {
        DPM_TRY(ask(parent, PAUSE, NULL, 0));
        for (double until = dpm_seconds() + drift_seconds; dpm_seconds() < until;)
            dpm_wakeup_sleep(NULL, fmax(until - dpm_seconds(), 0));
        DPM_TRY(measure(parent, model));
    }
    DPM_TRY(ask(parent, DONE, &parents, sizeof parents));

    double span = model->reference - first.reference;
    model->drift = ticks_alike ? parents.drift : 0;
    model->growth = ticks_alike ? parents.growth : assumed_drift;
    if (fits_drift && span > 0) {
        model->drift = (model->offset - first.offset) / span;
        model->growth = parents.growth + (model->bound + first.bound) / span;
    }
    model->bound += dpm_model_bound(&parents, model->reference + model->offset - parents.offset);
    model->is_set = true;
    return DPM_OK;
}

static bool read_alike(const dpm_clock_model *a, const dpm_clock_model *b)
{
    return a->identity != 0 && a->identity == b->identity;
}

/* One rank for each distinct clock, those that are set first. Returns their number. */
static int choose_leaders(const dpm_clock_model *models, int size, int *leaders, int *set)
{
    int count = 0;
    for (int pass = 0; pass < 2; pass++) {
        *set = count;
        for (int rank = 0; rank < size; rank++) {
            int i = count; /* a host's ranks tend to be neighbours, so look backwards */
            while (i > 0 && !read_alike(&models[leaders[i - 1]], &models[rank]))
                i--;
            if (i == 0 && models[rank].is_set == (pass == 0))
                leaders[count++] = rank;
        }
    }
    return count;
}

static int descend(link_to link, double drift_seconds, dpm_clock_model *models, const int *leaders,
                   int count, int set, int *rounds)
{
    int rank, place = 0;
    MPI_Comm_rank(link.comm, &rank);
    while (place < count && leaders[place] != rank)
        place++;
    dpm_clock_model own = models[rank];
    for (; set < count; set *= 2, ++*rounds) {
        if (place < set && place + set < count) {
            link.peer = leaders[place + set];
            DPM_TRY(answer_child(link, &own));
        } else if (place >= set && place < 2 * set && place < count) {
            link.peer = leaders[place - set];
            DPM_TRY(follow_parent(link, own.boot && own.boot == models[link.peer].boot,
                                  drift_seconds, &own));
        }
    }
    /* Those who are done sleep, so as not to slow the trips of the rest. */
    MPI_Request request;
    DPM_TRY(DPM_MPI(MPI_Ibarrier(link.comm, &request)));
    DPM_TRY(dpm_wait(
        &(dpm_waiting){.test = dpm_test_request, .subject = &request, .patience = DPM_DOZE}));
    return DPM_MPI(
        MPI_Allgather(&own, sizeof own, MPI_BYTE, models, sizeof own, MPI_BYTE, link.comm));
}

int dpm_align_clocks(MPI_Comm comm, int tag, dpm_source source, double drift_seconds,
                     dpm_clock_model own, dpm_clock_model *models, int *rounds)
{
    int size, set = 0, status = DPM_OK;
    MPI_Comm_size(comm, &size);
    DPM_TRY(DPM_MPI(MPI_Allgather(&own, sizeof own, MPI_BYTE, models, sizeof own, MPI_BYTE, comm)));
    int *leaders = calloc((size_t)size, sizeof *leaders);
    if (!leaders)
        return dpm_no_memory();
    int count = choose_leaders(models, size, leaders, &set);
    *rounds = 0;
    if (set > 0 && set < count)
        status = descend((link_to){comm, tag, 0, source}, drift_seconds, models, leaders, count,
                         set, rounds);
    for (int rank = 0; rank < size; rank++)
        for (int i = 0; i < count && !models[rank].is_set; i++)
            if (read_alike(&models[leaders[i]], &models[rank]))
                models[rank] = models[leaders[i]];
    free(leaders);
    return status;
}
