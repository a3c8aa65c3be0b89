/* What a task farm's caller, dispatcher and workers send each other, over stream sockets.
 *
 * They do not use MPI, because a worker must be able to die without harm to the rest, and to wait
 * without using a core. A frame is a header, the numbers of the definitions that it needs, and a
 * payload that only the caller and the workers understand. */
#ifndef DPM_FRAMES_H
#define DPM_FRAMES_H

#include <stdint.h>

typedef enum {
    /* From the caller, and passed on to workers. A definition is something that many tasks share,
     * such as their function. A worker gets it once, before the first task that needs it. */
    DPM_DEFINE,
    DPM_FORGET, /* a definition that no task needs any more */
    DPM_TASK,   /* `detail` is how often it may be run again after a worker's death */

    /* From the caller, who waits for an answer on the same socket. */
    DPM_INQUIRE,
    DPM_WITHDRAW,
    DPM_ANSWER, /* `detail` is whether the task was still waiting, and so has been withdrawn */

    /* From a worker, and passed on to the caller. `detail` is the microseconds that it took. */
    DPM_RESULT,

    /* From a worker, whose task is about to append to a file. It is then not run again. */
    DPM_APPENDING,

    /* A worker with quick tasks is sent several ahead. If one of them turns out slow, the worker
     * says so, and skips all tasks until the dispatcher has confirmed that it has taken them back.
     */
    DPM_SLOW,
    DPM_TAKEN_BACK,
} dpm_frame_kind;

/* An array this large travels outside the pickle, and is used where it has arrived. */
enum { DPM_LARGE_BYTES = 1 << 16 };

typedef struct {
    uint32_t kind, detail;
    uint64_t number; /* of the task or the definition */
    uint64_t need_count, payload_bytes;
} dpm_header;

#endif
