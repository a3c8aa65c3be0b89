/* Copying a box, or a stretch of its bytes, between two memories with any strides. All is local. */
#ifndef DPM_PIECE_H
#define DPM_PIECE_H

#include <stdbool.h>
#include <stddef.h>

/* A copy between two strided memories: runs of `run_bytes`, along axes from the outermost on. */
typedef struct {
    size_t count;
    ptrdiff_t from_stride, to_stride;
} dpm_repeat;

typedef struct {
    int array;           /* its place in the list that is moved */
    int repeat_count;    /* 0 if it is one run */
    size_t first_repeat; /* in the route's list */
    ptrdiff_t from_offset, to_offset;
    size_t run_bytes, bytes;
    size_t message_bytes; /* the most in one message */
    bool is_described;    /* it is one message, and may go by a datatype */
} dpm_piece;

/* Join the repeats that go on where the next one ends, and so set the piece's count and run. */
void dpm_fold_piece(dpm_piece *piece, dpm_repeat *repeats);

/* Copy `bytes` of the piece, from its byte `at` on. */
void dpm_copy_piece(const dpm_piece *piece, const dpm_repeat *repeats, const char *from, char *to,
                    size_t at, size_t bytes);

/* Where the piece's byte `at` is, from the start of each memory. */
void dpm_locate(const dpm_piece *piece, const dpm_repeat *repeats, size_t at, ptrdiff_t *from,
                ptrdiff_t *to);

#endif
