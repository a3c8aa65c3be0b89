/* A doorbell. MPI cannot sleep until a message comes, so a sleeper polls; a ring
 * from its own host cuts the nap short. A ring carries no data and may be lost
 * or spurious: it only ever changes when the sleeper looks. */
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

/* Sleep, and return whether the wakeup rang. `wakeup` may be NULL. */
bool dpm_wakeup_sleep(const dpm_wakeup *wakeup, double seconds);

#endif
