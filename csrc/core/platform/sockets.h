/* Listening and connecting, for dpm's own connections. All is local. A function returns a
 * descriptor, or -1 with errno set. */
#ifndef DPM_SOCKETS_H
#define DPM_SOCKETS_H

#include <stdbool.h>
#include <stddef.h>

/* An abstract Unix socket, which reaches those who share this host's network, whatever their /tmp.
 */
int dpm_listen_nearby(const char *name);
int dpm_connect_nearby(const char *name, bool may_wait);

/* Listen on the address of this host that leads to that of a `peer`, or on "all". `addresses` gets
 * those by which another host may get here, with a space after each. */
enum { DPM_ADDRESSES_BYTES = 2048 };
int dpm_listen_towards(const char *peer, int *port, char addresses[DPM_ADDRESSES_BYTES]);
/* Connect to the first that answers of a host's name, which may be NULL, and of such addresses. A
 * firewall may keep the others silent. */
int dpm_connect_to(const char *host, const char *addresses, int port, double seconds);

#endif
