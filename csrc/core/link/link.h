/* A process's connection to its supervisor. A thread of its own reads the frames, and keeps each
 * until somebody awaits its id. Any thread may make these calls, and all are local. Once the
 * supervisor has hung up, or has sent what is no frame, they give DPM_ERR_LOST. */
#ifndef DPM_LINK_H
#define DPM_LINK_H

#include "link/frames.h"

#include <stdbool.h>

typedef struct dpm_link dpm_link;

/* The sockets have been authenticated, and may be the same. The link makes its own copies. */
int dpm_open_link(int reads, int writes, dpm_link **link);
/* End the connection and every wait. A fork only lets go of its copies. */
void dpm_hang_up(dpm_link *link);
/* Hang up, once no other thread uses the link. It may be NULL. */
void dpm_free_link(dpm_link *link);

/* Send a frame, given as its beginning and the rest. */
int dpm_send_frame(dpm_link *link, dpm_bytes head, dpm_bytes data);
/* Whether a short frame would go out at once. A suspended supervisor reads nothing. */
bool dpm_has_room(dpm_link *link);
int dpm_tell(dpm_link *link, const char *topic, const char *json);

/* Take the oldest frame with that id. DPM_ERR_TIMEOUT comes after `seconds`, unless those are
 * negative. The caller frees frame->whole, which is NULL after an error. */
int dpm_await_frame(dpm_link *link, uint64_t id, double seconds, bool is_interruptible,
                    dpm_frame *frame);

uint64_t dpm_new_id(dpm_link *link);
/* Send a frame with a new id, and await the answer. */
int dpm_ask(dpm_link *link, const char *topic, const char *json, dpm_bytes data, double seconds,
            dpm_frame *answer);

#endif
