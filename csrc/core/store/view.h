/* A box of items in memory, and streaming it in C order. All is local. */
#ifndef DPM_VIEW_H
#define DPM_VIEW_H

#include "dpm.h"

#include <stdbool.h>

typedef struct {
    char *data;
    ptrdiff_t first; /* the offset from there of the box's first item */
    int axis_count;
    size_t item_bytes;
    dpm_range box[DPM_MOST_AXES];
    ptrdiff_t strides[DPM_MOST_AXES];
} dpm_view;

/* Without `strides`, the items are in C order. */
void dpm_make_view(dpm_view *view, void *data, size_t item_bytes, int axis_count,
                   const dpm_range *box, const ptrdiff_t *strides);
void dpm_view_bytes(dpm_view *view, void *data, size_t size);
/* Keep only a box within its own. */
void dpm_narrow(dpm_view *view, const dpm_range *box);
size_t dpm_count_bytes(const dpm_view *view);

/* Between two views of the same box. */
void dpm_copy_view(const dpm_view *from, const dpm_view *to);
void dpm_pack_view(const dpm_view *from, void *packed);

/* Have `pass` take all the bytes in turn, or supply them. What is strided goes through a window. */
enum { DPM_VIEW_WINDOW_BYTES = 1 << 18 };
typedef int (*dpm_pass)(void *context, void *data, size_t size);
int dpm_stream_view(const dpm_view *view, dpm_direction direction, dpm_pass pass, void *context);

/* Fill `to` from a view of the same box whose memory only `read` can reach. The offsets rise. */
typedef int (*dpm_read_at)(void *context, uint64_t offset, void *data, size_t size);
int dpm_fill_view(const dpm_view *from, const dpm_view *to, dpm_read_at read, void *context);

#endif
