/* The dispatcher's end of a socket. It never blocks, so no peer can hold up the others. */
#ifndef DPM_PORT_H
#define DPM_PORT_H

#include "farm/frames.h"

#include <stdbool.h>
#include <stddef.h>

/* A whole frame, as it is on the wire from `header` on. Several ports may be sending it. */
typedef struct {
    size_t holders;
    dpm_header header;
    uint64_t needs[]; /* and then the payload */
} dpm_frame;

size_t dpm_frame_bytes(const dpm_frame *frame);
void dpm_frame_release(dpm_frame *frame);

typedef struct {
    int socket, poller;
    bool is_closed, awaits_room;

    dpm_header arriving_header;
    dpm_frame *arriving;
    size_t arrived_bytes;

    dpm_frame **leaving; /* a ring */
    size_t ring_size, first, count, sent_bytes;
} dpm_port;

/* Take over a socket, even if it fails, and have the epoll instance report it by the port. */
int dpm_port_open(dpm_port *port, int socket, int poller);
void dpm_port_close(dpm_port *port);

/* Pass each frame that has arrived to `hear`, which must release it. It returns after a few
 * megabytes unless it is to `drain` the socket. `*has_ended` is set if the peer has gone. */
typedef int dpm_hearer(void *listener, dpm_port *port, dpm_frame *frame);
int dpm_port_read(dpm_port *port, bool drain, dpm_hearer *hear, void *listener, bool *has_ended);

/* Queue a frame, or a bare header, for the next flush. */
int dpm_port_queue(dpm_port *port, dpm_frame *frame);
int dpm_port_queue_header(dpm_port *port, dpm_frame_kind kind, uint64_t number, uint32_t detail);

/* Send what the socket takes now. The poller reports when there is room for the rest. */
void dpm_port_flush(dpm_port *port);

#endif
