#include "platform/progress.h"

#include "base/wait.h"
#include "platform/bypass.h"
#include "platform/imports.h"
#include "platform/library.h"

#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

static const char opal[] = "/libopen-pal";

/* The sockets wait for their poll for at most this share of the time that they have been quiet. */
static const double delay_share = 0.02, longest_delay_seconds = 200e-6;

/* A yield that is back sooner than this has found nobody to run. */
static const double lone_yield_seconds = 1e-6, yield_gap_seconds = 5e-6;

static int (*run_event_loop)(void *, int);
static pthread_mutex_t setup_lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool is_bypassing, awaits_transport, has_just_worked;

/* The transport may be a plugin, which MPI_Init loads. It accepts no connection but in the loop. */
static void try_bypass(void)
{
    pthread_mutex_lock(&setup_lock);
    is_bypassing = is_bypassing || dpm_bypass_tcp();
    pthread_mutex_unlock(&setup_lock);
}

/* Open MPI lets one thread at a time in, and none from within. */
static int diverted_loop(void *base, int flags)
{
    static double last_activity, next_poll;
    static bool has_hurried;
    if (!dpm_is_progress_base(base))
        return run_event_loop(base, flags);
    if (!is_bypassing && awaits_transport)
        try_bypass();
    if (!is_bypassing)
        return run_event_loop(base, flags);
    bool has_worked = dpm_serve_rings();
    atomic_store_explicit(&has_just_worked, has_worked, memory_order_relaxed);
    has_hurried = has_worked && !has_hurried; /* somebody is likely to await that message */
    if (has_hurried)
        return 0;
    double now = dpm_seconds();
    if (dpm_take_socket_activity())
        last_activity = next_poll = now;
    if (now < next_poll)
        return 0;
    next_poll = now + fmin((now - last_activity) * delay_share, longest_delay_seconds);
    return run_event_loop(base, flags);
}

static void divert_loop(void)
{
    *(void **)&run_event_loop = dpm_mpi_symbol("event_base_loop");
    if (!run_event_loop || !dpm_can_divert(opal, "event_base_loop") ||
        !dpm_divert(opal, "event_base_loop", (dpm_function *)diverted_loop))
        run_event_loop = NULL;
}

/* Until a connection is open, Open MPI would look for one only every 10 ms. */
static void run_loop_at_every_turn(void)
{
    void (*add_user)(void) = NULL;
    *(void **)&add_user = dpm_mpi_symbol("opal_progress_event_users_increment");
    if (add_user)
        add_user();
}

void dpm_share_memory_with_spawns(void)
{
    static pthread_once_t diverted = PTHREAD_ONCE_INIT, hastened = PTHREAD_ONCE_INIT;
    int is_initialised = 0;
    MPI_Initialized(&is_initialised);
    pthread_once(&diverted, divert_loop);
    if (!run_event_loop)
        return;
    awaits_transport = !is_initialised;
    try_bypass();
    if (is_bypassing && is_initialised && dpm_uses_pml("ob1"))
        pthread_once(&hastened, run_loop_at_every_turn);
}

static int diverted_yield(void)
{
    static _Atomic double next_yield;
    if (atomic_load_explicit(&has_just_worked, memory_order_relaxed)) {
        atomic_store_explicit(&has_just_worked, false, memory_order_relaxed);
        return 0;
    }
    double before = dpm_seconds();
    if (before < next_yield)
        return 0;
    int status = sched_yield();
    double after = dpm_seconds();
    if (after - before < lone_yield_seconds)
        next_yield = after + yield_gap_seconds;
    return status;
}

void dpm_yield_when_crowded(void)
{
    bool (*set_yield)(bool) = NULL;
    *(void **)&set_yield = dpm_mpi_symbol("opal_progress_set_yield_when_idle");
    if (!set_yield)
        return;
    set_yield(true);
    if (dpm_can_divert(opal, "sched_yield"))
        dpm_divert(opal, "sched_yield", (dpm_function *)diverted_yield);
}
