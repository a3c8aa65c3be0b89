/* The bytes of a handover on a socket: as they are within a host, and encrypted between hosts. They
 * do not go through the tunnel, whose copies would make the pause five times longer. All is local,
 * and an error is DPM_ERR_IO. */
#ifndef DPM_CHANNEL_H
#define DPM_CHANNEL_H

#include "store/private.h"

typedef struct {
    int socket;
    void *ciphers[2];    /* by dpm_direction; NULL within a host */
    uint64_t numbers[2]; /* of the frames so far */
    unsigned char *frame;
    size_t unread_at, unread; /* what is left there of the last one that has come */
} dpm_channel;

/* Without a key, the other end must be a process of this user's. With one, it must have that key to
 * be understood. Close it also after an error, which leaves the socket open. */
int dpm_open_channel(dpm_channel *channel, int socket, const char *key, bool is_server);
void dpm_close_channel(dpm_channel *channel);

/* Both are a dpm_pass. Over 1 MiB must not change until the other end has read it. */
int dpm_write_channel(void *channel, void *data, size_t size);
int dpm_read_channel(void *channel, void *data, size_t size);

/* Have the socket's calls fail after that long; 0 means never. */
void dpm_limit_waits(int socket, int seconds);

/* What a successor asks of an old member: the items of a box, from the extent at that offset. */
typedef struct {
    char file[DPM_FILE_NAME_BYTES];
    uint64_t offset;
    int64_t axis_count;           /* 0 for all of it */
    dpm_range box[DPM_MOST_AXES]; /* from the start of the extent's own */
} dpm_wish;

#endif
