/* An exchanger's buffers are counted, so that a view from Python keeps one alive. */
#ifndef DPM_EXCHANGER_H
#define DPM_EXCHANGER_H

#include "dpm.h"

typedef struct {
    _Atomic int users;
    size_t size;
    _Alignas(max_align_t) char data[];
} dpm_buffer;

/* The peer's buffer, with one more user. */
int dpm_exchanger_share(dpm_exchanger *exchanger, dpm_direction side, int peer,
                        dpm_buffer **buffer);
void dpm_buffer_release(dpm_buffer *buffer);

#endif
