/* Waking a process that naps. MPI cannot sleep until a message comes, so a waiting process polls
 * between naps, and an empty datagram from its own host cuts a nap short. A datagram may be lost or
 * spurious: it only ever changes when the process next looks. */
#ifndef DPM_WAKEUP_H
#define DPM_WAKEUP_H

#include <stdbool.h>

typedef struct {
    char name[16];
} dpm_wakeup_address;

typedef struct {
    int socket; /* -1 where the system has no abstract sockets */
    dpm_wakeup_address address;
} dpm_wakeup;

void dpm_wakeup_open(dpm_wakeup *wakeup);
void dpm_wakeup_close(dpm_wakeup *wakeup);
void dpm_wakeup_send(const dpm_wakeup *own, const dpm_wakeup_address *other);

/* Sleep, and return whether it was woken. `wakeup` may be NULL. */
bool dpm_wakeup_sleep(const dpm_wakeup *wakeup, double seconds);

#endif
