/* A caller's or a worker's end of its socket to the dispatcher. Its calls block, and a signal never
 * cuts a frame in two. Each returns false once the dispatcher has hung up. */
#ifndef DPM_STREAM_H
#define DPM_STREAM_H

#include "farm/frames.h"

#include <stdbool.h>
#include <stddef.h>
#include <sys/uio.h>

typedef struct {
    int socket;
    size_t start, end; /* of what is unread in the buffer */
    char buffer[1 << 16];
} dpm_stream;

/* Send the parts, and leave them describing what is unsent. Unless it `may_wait`, that can be some.
 */
bool dpm_stream_send(int socket, struct iovec *parts, size_t count, bool may_wait);

bool dpm_stream_read(dpm_stream *stream, void *target, size_t bytes);

/* How much can be read without a system call. */
static inline size_t dpm_stream_buffered(const dpm_stream *stream)
{
    return stream->end - stream->start;
}

#endif
