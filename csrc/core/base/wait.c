#include "base/wait.h"

#include "base/error.h"

#include <math.h>
#include <sched.h>
#include <time.h>

static const double spin_seconds = 5e-3;
static const double longest_nap_seconds = 15e-3, longest_rung_nap_seconds = 50e-3;
static const double nap_share = 0.03; /* of the time waited so far */
static const double check_seconds = 1e-3;
static const double interrupt_seconds = 50e-3;
enum { TESTS_PER_LOOK = 3 }; /* Open MPI's first test only sets progress going */
enum { QUICK_LOOKS = 8 };    /* before the first reading of the clock */

/* Open MPI's own tests give up the core where processes outnumber cores. MPICH's never do. */
#ifdef OPEN_MPI
enum { TESTS_YIELD = 1 };
#else
enum { TESTS_YIELD = 0 };
#endif

static bool (*interrupt_check)(void);

void dpm_set_interrupt_check(bool (*interrupted)(void))
{
    interrupt_check = interrupted;
}

int dpm_check_interrupt(void)
{
    return interrupt_check && interrupt_check()
               ? dpm_fail(DPM_ERR_INTERRUPTED, "a signal interrupted the wait")
               : DPM_OK;
}

double dpm_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static int look(const dpm_waiting *waiting, bool *done)
{
    for (int i = 0; i < TESTS_PER_LOOK && !*done; i++)
        DPM_TRY(waiting->test(waiting->subject, done));
    return DPM_OK;
}

int dpm_wait(const dpm_waiting *waiting)
{
    bool done = false;
    int status = DPM_OK;
    for (int i = 0; i < (waiting->patience == DPM_SPIN ? QUICK_LOOKS : 1); i++) {
        status = look(waiting, &done);
        if (status != DPM_OK || done)
            return status;
    }

    double checked = dpm_seconds(), asked = checked;
    double alert_since = waiting->patience == DPM_SLEEP ? -INFINITY : checked;
    for (;;) {
        status = look(waiting, &done);
        if (status != DPM_OK || done)
            return status;
        double now = dpm_seconds();
        if (waiting->deadline > 0 && now >= waiting->deadline)
            return DPM_ERR_TIMEOUT;
        if (waiting->check && now - checked > check_seconds) {
            checked = now;
            DPM_TRY(waiting->check(waiting->guard));
        }
        if (waiting->interruptible && now - asked > interrupt_seconds) {
            asked = now;
            DPM_TRY(dpm_check_interrupt());
        }
        if (waiting->patience != DPM_SPIN && now - alert_since > spin_seconds) {
            double nap =
                fmin((now - alert_since) * nap_share,
                     waiting->will_be_woken ? longest_rung_nap_seconds : longest_nap_seconds);
            if (waiting->deadline > 0)
                nap = fmin(nap, waiting->deadline - now);
            if (dpm_wakeup_sleep(waiting->wakeup, nap))
                alert_since = dpm_seconds();
        } else if (waiting->wakeup || !TESTS_YIELD) {
            sched_yield(); /* whoever is awaited may be waiting for this core */
        }
    }
}

int dpm_test_request(void *request, bool *done)
{
    int flag = 0;
    int status = DPM_MPI(MPI_Test(request, &flag, MPI_STATUS_IGNORE));
    *done = flag;
    return status;
}

int dpm_test_arrival(void *expected, bool *done)
{
    dpm_expected *message = expected;
    int flag = 0;
    int status =
        DPM_MPI(MPI_Iprobe(message->source, message->tag, message->comm, &flag, &message->status));
    *done = flag;
    return status;
}
