/* How the two ends of a TCP connection within one host come to share memory, without a word on the
 * connection itself, whose other end may know nothing of dpm.
 *
 * Both try to listen on an abstract socket that is named after the connection. The one that comes
 * second makes the memory, and passes its descriptor there. Each checks that the other is of the
 * same user. No file has a name, so a death leaves none behind. */
#ifndef DPM_PAIRING_H
#define DPM_PAIRING_H

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

typedef struct {
    int listener, caller; /* or -1 */
    bool is_second, is_over;
    pid_t peer;
} dpm_pairing;

#define DPM_NEW_PAIRING ((dpm_pairing){.listener = -1, .caller = -1})

/* Go on as far as is possible without waiting. Returns true once, when `bytes` of zeroed memory
 * have been mapped at `place`. The first end then knows that the second has it too. */
bool dpm_advance_pairing(dpm_pairing *pairing, int connection, void *place, size_t bytes);

void dpm_end_pairing(dpm_pairing *pairing);

#endif
