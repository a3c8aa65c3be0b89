/* Shared memory between processes of different spawns, which Open MPI joins only by TCP.
 *
 * Its TCP transport writes with writev, reads with readv, and lets libevent call it when a socket
 * is ready. dpm diverts those calls. When both ends of a connection have paired, the rest of each
 * one's stream goes through a ring, and dpm calls the transport's handlers itself. The transport
 * sees the same bytes in the same order, and the socket stays open to tell of an exit or a death.
 * Nothing here knows the layout of any of Open MPI's structures. */
#ifndef DPM_BYPASS_H
#define DPM_BYPASS_H

#include <stdbool.h>

/* Whether that is the event base which MPI's progress drives. */
bool dpm_is_progress_base(const void *base);

/* Divert the transport's calls, for the connections that it makes from now on. Returns false if
 * it is not loaded, or not as expected. */
bool dpm_bypass_tcp(void);

/* Call the handlers of the rings that have work, and tell whether any bytes moved. Only
 * the thread that may run the event loop calls this. */
bool dpm_serve_rings(void);

/* Whether any socket has been busy since the last call. */
bool dpm_take_socket_activity(void);

#endif
