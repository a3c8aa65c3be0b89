#include "store/view.h"

#include "base/error.h"
#include "data/piece.h"

#include <stdlib.h>
#include <string.h>

static size_t length_of(dpm_range range)
{
    return (size_t)(range.stop - range.start);
}

void dpm_make_view(dpm_view *view, void *data, size_t item_bytes, int axis_count,
                   const dpm_range *box, const ptrdiff_t *strides)
{
    view->data = data;
    view->first = 0;
    view->axis_count = axis_count;
    view->item_bytes = item_bytes;
    size_t stride = item_bytes;
    for (int axis = axis_count - 1; axis >= 0; stride *= length_of(box[axis--])) {
        view->box[axis] = box[axis];
        view->strides[axis] = strides ? strides[axis] : (ptrdiff_t)stride;
    }
}

void dpm_view_bytes(dpm_view *view, void *data, size_t size)
{
    dpm_make_view(view, data, 1, 1, &(dpm_range){0, (int64_t)size}, NULL);
}

void dpm_narrow(dpm_view *view, const dpm_range *box)
{
    for (int axis = 0; axis < view->axis_count; axis++) {
        view->first += (box[axis].start - view->box[axis].start) * view->strides[axis];
        view->box[axis] = box[axis];
    }
}

size_t dpm_count_bytes(const dpm_view *view)
{
    size_t bytes = view->item_bytes;
    for (int axis = 0; axis < view->axis_count; axis++)
        bytes *= length_of(view->box[axis]);
    return bytes;
}

typedef struct {
    dpm_piece piece;
    dpm_repeat repeats[DPM_MOST_AXES];
} copy_plan;

/* NULL stands for the box of `either`, packed. */
static void plan_copy(const dpm_view *either, const dpm_view *from, const dpm_view *to,
                      copy_plan *plan)
{
    dpm_view packed;
    dpm_make_view(&packed, NULL, either->item_bytes, either->axis_count, either->box, NULL);
    from = from ? from : &packed;
    to = to ? to : &packed;
    plan->piece = (dpm_piece){.repeat_count = either->axis_count,
                              .from_offset = from->first,
                              .to_offset = to->first,
                              .run_bytes = either->item_bytes,
                              .bytes = dpm_count_bytes(either)};
    for (int axis = 0; axis < either->axis_count; axis++)
        plan->repeats[axis] =
            (dpm_repeat){length_of(either->box[axis]), from->strides[axis], to->strides[axis]};
    dpm_fold_piece(&plan->piece, plan->repeats);
}

void dpm_copy_view(const dpm_view *from, const dpm_view *to)
{
    copy_plan plan;
    plan_copy(from, from, to, &plan);
    dpm_copy_piece(&plan.piece, plan.repeats, from->data, to->data, 0, plan.piece.bytes);
}

void dpm_pack_view(const dpm_view *from, void *packed)
{
    copy_plan plan;
    plan_copy(from, from, NULL, &plan);
    dpm_copy_piece(&plan.piece, plan.repeats, from->data, packed, 0, plan.piece.bytes);
}

int dpm_stream_view(const dpm_view *view, dpm_direction direction, dpm_pass pass, void *context)
{
    copy_plan plan;
    bool is_sent = direction == DPM_SEND;
    plan_copy(view, is_sent ? view : NULL, is_sent ? NULL : view, &plan);
    size_t bytes = plan.piece.bytes;
    if (bytes == 0 || plan.piece.repeat_count == 0)
        return bytes ? pass(context, view->data + view->first, bytes) : DPM_OK;
    char *window = malloc(bytes < DPM_VIEW_WINDOW_BYTES ? bytes : DPM_VIEW_WINDOW_BYTES);
    int status = window ? DPM_OK : dpm_no_memory();
    for (size_t at = 0; at < bytes && status == DPM_OK; at += DPM_VIEW_WINDOW_BYTES) {
        size_t size = bytes - at < DPM_VIEW_WINDOW_BYTES ? bytes - at : DPM_VIEW_WINDOW_BYTES;
        *(is_sent ? &plan.piece.to_offset : &plan.piece.from_offset) = -(ptrdiff_t)at;
        if (is_sent)
            dpm_copy_piece(&plan.piece, plan.repeats, view->data, window, at, size);
        status = pass(context, window, size);
        if (!is_sent && status == DPM_OK)
            dpm_copy_piece(&plan.piece, plan.repeats, window, view->data, at, size);
    }
    free(window);
    return status;
}

typedef struct {
    copy_plan plan;
    size_t at;
    dpm_read_at read;
    void *context;
} cursor;

static int read_on(void *subject, void *data, size_t size)
{
    cursor *from = subject;
    const dpm_piece *piece = &from->plan.piece;
    for (char *to = data, *end = to + size; to < end;) {
        ptrdiff_t offset, unused;
        dpm_locate(piece, from->plan.repeats, from->at, &offset, &unused);
        size_t run = piece->run_bytes - from->at % piece->run_bytes;
        run = run < (size_t)(end - to) ? run : (size_t)(end - to);
        DPM_TRY(from->read(from->context, (uint64_t)offset, to, run));
        from->at += run;
        to += run;
    }
    return DPM_OK;
}

int dpm_fill_view(const dpm_view *from, const dpm_view *to, dpm_read_at read, void *context)
{
    cursor start = {.read = read, .context = context};
    plan_copy(from, from, NULL, &start.plan);
    return dpm_stream_view(to, DPM_RECEIVE, read_on, &start);
}
