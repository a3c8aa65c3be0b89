/* The one wait loop: spinning, sleeping, deadlines and signals. */
#ifndef DPM_WAIT_H
#define DPM_WAIT_H

#include "base/wakeup.h"
#include "dpm.h"

/* CLOCK_MONOTONIC. Open MPI's MPI_Wtime starts at zero in each process. */
double dpm_seconds(void);

typedef enum {
    DPM_SPIN, /* data is flowing, and stops flowing if either side sleeps */
    DPM_DOZE, /* soon, most likely: spin, then take ever longer naps */
    DPM_SLEEP /* not soon: nap until woken */
} dpm_patience;

typedef struct {
    int (*test)(void *subject, bool *done);
    void *subject;
    dpm_patience patience;
    double deadline;           /* in dpm_seconds(); 0 for none */
    const dpm_wakeup *wakeup;  /* optional */
    int (*check)(void *guard); /* optional; called every millisecond, an error ends the wait */
    void *guard;
    bool interruptible;
    bool will_be_woken; /* so naps can be longer */
} dpm_waiting;

/* Call `test` until it is done. DPM_ERR_TIMEOUT comes without a message. */
int dpm_wait(const dpm_waiting *waiting);

/* Set the function that interruptible waits ask, now and then, whether to stop. */
void dpm_set_interrupt_check(bool (*interrupted)(void));
/* Ask it. DPM_ERR_INTERRUPTED says yes. */
int dpm_check_interrupt(void);

/* Tests for dpm_waiting: of an MPI_Request, and of a dpm_expected message. */
int dpm_test_request(void *request, bool *done);

typedef struct {
    MPI_Comm comm;
    int source, tag;
    MPI_Status status; /* out */
} dpm_expected;
int dpm_test_arrival(void *expected, bool *done);

#endif
