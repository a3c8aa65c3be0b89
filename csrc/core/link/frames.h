/* The one kind of message between a launch and its supervisor. dpm/_link/messages.py lists the
 * topics, and is the supervisor's reader.
 *
 * On a socket, a frame follows its length: 4 bytes, or 4 of 0xff and then 8. It is an id of 8
 * bytes, a topic, a NUL, a JSON object, a NUL, and any data. Numbers are big-endian. */
#ifndef DPM_FRAMES_OF_LINKS_H
#define DPM_FRAMES_OF_LINKS_H

#include "base/bytes.h"

enum { DPM_MOST_TOPIC_BYTES = 32, DPM_MOST_JSON_BYTES = 1 << 26, DPM_ID_BYTES = 8 };
#define DPM_MOST_FRAME_BYTES (UINT64_C(1) << 34)

/* An answer has the id of its question. These are the ids of what nobody has asked for. */
enum {
    DPM_UNASKED,   /* to the supervisor */
    DPM_REQUESTS,  /* from outside the job, for a safe point. Each replaces the one before */
    DPM_QUESTIONS, /* for a binding's own thread, as are the next two */
    DPM_SIGNALS,
    DPM_REFUSALS,
    DPM_FIRST_FREE_ID
};

/* All else points into `whole`, which is from malloc. */
typedef struct {
    dpm_bytes whole, json, data;
    uint64_t id;
    const char *topic;
} dpm_frame;

/* Fill in a frame from its `whole`. DPM_ERR_DAMAGED says why that is none. */
int dpm_parse_frame(dpm_frame *frame);

/* A frame up to its data, from malloc; or NULL. `json` may be NULL. */
dpm_bytes dpm_begin_frame(uint64_t id, const char *topic, const char *json);

/* An integer of the frame's object, or `otherwise` unless it has one from -2 to INT_MAX. */
int dpm_frame_number(const dpm_frame *frame, const char *key, int otherwise);
/* A copy of a string of that object, from malloc; or NULL. */
char *dpm_frame_text(const dpm_frame *frame, const char *key);

#endif
