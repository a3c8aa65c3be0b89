/* Times a worker's tasks. When one has run for some milliseconds, a thread tells the dispatcher,
 * so that the tasks which were sent ahead go to other workers. */
#ifndef DPM_TIMER_H
#define DPM_TIMER_H

#include "farm/frames.h"

#include <stdbool.h>

typedef struct dpm_timer dpm_timer;

int dpm_timer_create(int socket, dpm_timer **timer);
void dpm_timer_free(dpm_timer *timer);

/* Pass it each frame that arrives. It returns whether the worker is to act on the frame, and for a
 * task starts timing. */
bool dpm_timer_admit(dpm_timer *timer, const dpm_header *header);

/* Return the task's microseconds. The thread now leaves the socket alone until the next task. */
uint32_t dpm_timer_stop(dpm_timer *timer);

#endif
