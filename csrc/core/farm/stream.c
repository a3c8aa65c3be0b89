#include "farm/stream.h"

#include <errno.h>
#include <limits.h>
#include <string.h>
#include <sys/socket.h>

bool dpm_stream_send(int socket, struct iovec *parts, size_t count, bool may_wait)
{
    for (struct iovec *end = parts + count; parts < end;) {
        size_t left = (size_t)(end - parts);
        struct msghdr message = {.msg_iov = parts, .msg_iovlen = left < IOV_MAX ? left : IOV_MAX};
        ssize_t sent = sendmsg(socket, &message, MSG_NOSIGNAL | (may_wait ? 0 : MSG_DONTWAIT));
        if (sent < 0 && errno != EINTR)
            return errno == EAGAIN && !may_wait;
        size_t rest = sent > 0 ? (size_t)sent : 0;
        for (; parts < end && rest >= parts->iov_len; parts++) {
            rest -= parts->iov_len;
            parts->iov_len = 0;
        }
        if (parts < end)
            *parts = (struct iovec){(char *)parts->iov_base + rest, parts->iov_len - rest};
    }
    return true;
}

bool dpm_stream_read(dpm_stream *stream, void *target, size_t bytes)
{
    char *next = target;
    while (bytes) {
        size_t taken = dpm_stream_buffered(stream) < bytes ? dpm_stream_buffered(stream) : bytes;
        if (taken) {
            memcpy(next, stream->buffer + stream->start, taken);
            stream->start += taken;
        } else {
            bool is_direct = bytes >= sizeof stream->buffer;
            ssize_t got = recv(stream->socket, is_direct ? next : stream->buffer,
                               is_direct ? bytes : sizeof stream->buffer, 0);
            if (got == 0 || (got < 0 && errno != EINTR))
                return false;
            size_t count = got > 0 ? (size_t)got : 0;
            taken = is_direct ? count : 0;
            stream->start = 0;
            stream->end = count - taken;
        }
        next += taken;
        bytes -= taken;
    }
    return true;
}
