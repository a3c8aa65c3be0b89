#include "data/piece.h"

#include <stdint.h>
#include <string.h>

void dpm_fold_piece(dpm_piece *piece, dpm_repeat *repeats)
{
    int count = 0;
    for (int i = 0; i < piece->repeat_count; i++) {
        dpm_repeat inner = repeats[i];
        if (inner.count == 1)
            continue;
        if (count && repeats[count - 1].from_stride == inner.from_stride * (ptrdiff_t)inner.count &&
            repeats[count - 1].to_stride == inner.to_stride * (ptrdiff_t)inner.count)
            inner.count *= repeats[--count].count;
        repeats[count++] = inner;
    }
    if (count && repeats[count - 1].from_stride == (ptrdiff_t)piece->run_bytes &&
        repeats[count - 1].to_stride == (ptrdiff_t)piece->run_bytes)
        piece->run_bytes *= repeats[--count].count;
    piece->repeat_count = count;
}

void dpm_locate(const dpm_piece *piece, const dpm_repeat *repeats, size_t at, ptrdiff_t *from,
                ptrdiff_t *to)
{
    size_t run = at ? at / piece->run_bytes : 0;
    *from = piece->from_offset + (ptrdiff_t)(at - run * piece->run_bytes);
    *to = piece->to_offset + (ptrdiff_t)(at - run * piece->run_bytes);
    for (int i = piece->repeat_count - 1; i >= 0 && run; run /= repeats[i--].count) {
        *from += (ptrdiff_t)(run % repeats[i].count) * repeats[i].from_stride;
        *to += (ptrdiff_t)(run % repeats[i].count) * repeats[i].to_stride;
    }
}

/* On AMD's cores, glibc copies a very long run three times slower if its target lies just ahead of
 * its source within a page. It copies slices in another way. */
static inline void copy_run(char *to, const char *from, size_t bytes)
{
    enum { PAGE_BYTES = 4096, NEAR_BYTES = 512, SLICE_BYTES = 1 << 18 };
    size_t lead = ((uintptr_t)to - (uintptr_t)from) % PAGE_BYTES, at = 0;
    for (; bytes - at > SLICE_BYTES && lead > 0 && lead < NEAR_BYTES; at += SLICE_BYTES)
        memcpy(to + at, from + at, SLICE_BYTES);
    memcpy(to + at, from + at, bytes - at);
}

static inline void copy_each(const char *from, char *to, dpm_repeat runs, size_t run_bytes)
{
    for (ptrdiff_t i = 0; i < (ptrdiff_t)runs.count; i++)
        copy_run(to + i * runs.to_stride, from + i * runs.from_stride, run_bytes);
}

/* With a constant size, a short run is one load and one store, and not a call. */
static void copy_runs(const char *from, char *to, dpm_repeat runs, size_t run_bytes)
{
    if (run_bytes == 1)
        copy_each(from, to, runs, 1);
    else if (run_bytes == 2)
        copy_each(from, to, runs, 2);
    else if (run_bytes == 4)
        copy_each(from, to, runs, 4);
    else if (run_bytes == 8)
        copy_each(from, to, runs, 8);
    else if (run_bytes == 16)
        copy_each(from, to, runs, 16);
    else
        copy_each(from, to, runs, run_bytes);
}

void dpm_copy_piece(const dpm_piece *piece, const dpm_repeat *repeats, const char *from, char *to,
                    size_t at, size_t bytes)
{
    size_t run_bytes = piece->run_bytes;
    dpm_repeat line =
        piece->repeat_count ? repeats[piece->repeat_count - 1] : (dpm_repeat){1, 0, 0};
    ptrdiff_t from_at, to_at;
    for (size_t end = at + bytes; at < end;) {
        dpm_locate(piece, repeats, at, &from_at, &to_at);
        size_t rest = run_bytes - at % run_bytes;
        if (rest < run_bytes || end - at < run_bytes) {
            rest = rest < end - at ? rest : end - at;
            copy_run(to + to_at, from + from_at, rest);
            at += rest;
            continue;
        }
        size_t in_line = line.count - at / run_bytes % line.count, wanted = (end - at) / run_bytes;
        dpm_repeat runs = {in_line < wanted ? in_line : wanted, line.from_stride, line.to_stride};
        copy_runs(from + from_at, to + to_at, runs, run_bytes);
        at += runs.count * run_bytes;
    }
}
