/* A doorbell. MPI cannot sleep until a message comes, so a sleeper polls; a ring
 * from its own host cuts the nap short. A ring carries no data and may be lost
 * or spurious: it only ever changes when the sleeper looks. */
#ifndef DPM_BELL_H
#define DPM_BELL_H

#include <stdbool.h>

typedef struct {
    char name[16];
} dpm_bell_address;

typedef struct {
    int socket; /* -1 where the system has no abstract sockets */
    dpm_bell_address address;
} dpm_bell;

void dpm_bell_open(dpm_bell *bell);
void dpm_bell_close(dpm_bell *bell);
void dpm_bell_ring(const dpm_bell *own, const dpm_bell_address *other);

/* Sleep, and return whether the bell rang. `bell` may be NULL. */
bool dpm_bell_sleep(const dpm_bell *bell, double seconds);

#endif
