/* The trace that dpm/_testing/traces.py reads: for some steps, sums of each kept datum that do not
 * depend on how it is split. A record is a line of numbers, followed by the name and a NUL. */
#include "base/hash.h"
#include "program.h"

#include <errno.h>
#include <math.h>

enum { TRACED_STEPS = 64 }; /* the first so many, and as many again in each doubling */

typedef struct {
    uint64_t count, hash;
    double weighted, magnitude; /* of numbers */
} sums;

int64_t dpm_next_traced_step(int64_t step)
{
    int64_t stride = 1;
    while (step / stride > 2 * (int64_t)TRACED_STEPS)
        stride *= 2;
    return (step + stride - 1) / stride * stride;
}

/* Add `count` items, of which the first has that index. Returns the sum of their hashes. */
static uint64_t add_items(sums *total, dpm_item_type type, const char *items, uint64_t index,
                          size_t count)
{
    dpm_item_type part = type.kind == 'c' ? (dpm_item_type){'f', type.bytes / 2} : type;
    size_t parts = (size_t)(type.bytes / part.bytes), used = dpm_used_bytes(part);
    uint64_t sum = 0;
    for (size_t i = 0; i < count * parts; i++, items += part.bytes) {
        uint64_t place = dpm_mix(index * parts + i + 1), hash = place;
        long double number;
        for (size_t at = 0; at < used; at += sizeof hash) {
            uint64_t piece = 0;
            memcpy(&piece, items + at, used - at < sizeof piece ? used - at : sizeof piece);
            hash = dpm_mix(hash ^ piece);
        }
        sum += hash;
        if (dpm_read_number(part, items, &number) && isfinite((double)number)) {
            total->weighted += (double)number * (1 + (double)(place >> 11) * 0x1p-53) / 2;
            total->magnitude += fabs((double)number);
        }
    }
    return sum;
}

static void add_box(sums *total, dpm_item_type type, const dpm_datum *datum, int rank)
{
    const dpm_axis *axes = datum->spec->axes;
    const dpm_range *box = dpm_split_box(datum->split, rank);
    int last = datum->spec->axis_count - 1;
    int64_t lines = 1, width = box[last].stop - box[last].start;
    for (int axis = 0; axis < last; axis++)
        lines *= box[axis].stop - box[axis].start;
    for (int64_t line = 0; line < lines; line++) {
        int64_t rest = line, index = box[last].start, offset = axes[last].halo;
        int64_t stride = axes[last].length, own_stride = width + 2 * (int64_t)axes[last].halo;
        for (int axis = last - 1; axis >= 0; axis--) {
            int64_t extent = box[axis].stop - box[axis].start;
            index += (box[axis].start + rest % extent) * stride;
            offset += (axes[axis].halo + rest % extent) * own_stride;
            rest /= extent;
            stride *= axes[axis].length;
            own_stride *= extent + 2 * (int64_t)axes[axis].halo;
        }
        const char *items = (const char *)datum->data + offset * type.bytes;
        total->hash += add_items(total, type, items, (uint64_t)index, (size_t)width);
    }
}

/* The ids come just before the values, or before the lengths that do. */
static void add_by_id(sums *total, dpm_item_type type, const dpm_datum *values)
{
    bool is_ragged = dpm_part_of(values - 1, &(dpm_bytes){0}) == DPM_ITEM_LENGTHS;
    const dpm_datum *ids = values - 1 - is_ragged;
    const char *next = values->data;
    for (size_t i = 0; i < ids->count; i++) {
        size_t rows = is_ragged ? (size_t)((const int64_t *)values[-1].data)[i] : 1;
        size_t bytes = rows * values->spec->unit_bytes;
        uint64_t place = dpm_mix(((const uint64_t *)ids->data)[i]);
        total->hash += add_items(total, type, next, place, bytes / (size_t)type.bytes);
        next += bytes;
    }
}

static int sum_up(const dpm_datum *datum, int rank, sums *total)
{
    dpm_item_type type = dpm_type_of_spec(datum->spec);
    size_t bytes = datum->spec->unit_bytes;
    MPI_Comm comm = dpm_job_describe(dpm_program.job).inner;
    *total = (sums){0};
    if (datum->spec->form == DPM_ARRAY)
        add_box(total, type, datum, rank);
    else if (dpm_part_of(datum, &(dpm_bytes){0}) == DPM_ITEM_VALUES)
        add_by_id(total, type, datum);
    else if (datum->spec->form == DPM_ROWS || rank == 0)
        total->count = datum->count;
    for (size_t i = 0; i < total->count; i++) /* in any order of the rows */
        total->hash += dpm_mix(add_items(total, type, (const char *)datum->data + i * bytes, 0,
                                         bytes / (size_t)type.bytes));
    DPM_TRY(DPM_MPI(MPI_Allreduce(MPI_IN_PLACE, &total->count, 2, MPI_UINT64_T, MPI_SUM, comm)));
    return DPM_MPI(MPI_Allreduce(MPI_IN_PLACE, &total->weighted, 2, MPI_DOUBLE, MPI_SUM, comm));
}

int dpm_trace(const dpm_store *store)
{
    const char *path = dpm_program.options.trace;
    FILE *file = store->rank == 0 ? fopen(path, "ae") : NULL;
    int status = DPM_OK;
    for (size_t i = 0; status == DPM_OK && i < store->count; i++) {
        const dpm_datum *datum = &store->data[i];
        dpm_bytes name;
        dpm_item_part part = dpm_part_of(datum, &name);
        if (part < DPM_ITEM_VALUES || strcmp(name.data, DPM_OUTPUTS) == 0)
            continue;
        sums total;
        uint64_t bits[2];
        status = sum_up(datum, store->rank, &total);
        memcpy(bits, &total.weighted, sizeof bits); /* which no locale can alter */
        if (file)
            fprintf(file, "%" PRId64 " %d %s %" PRIu64 " %" PRIu64 " %" PRIu64 " %" PRIu64 "\n%s%c",
                    dpm_program.run.step, datum->spec->form == DPM_ROWS && part != DPM_ITEM_VALUES,
                    datum->spec->dtype, total.count, total.hash, bits[0], bits[1],
                    (const char *)name.data, '\0');
    }
    if (store->rank == 0 && (!file || fclose(file) != 0))
        return dpm_fail(DPM_ERR_IO, "%s cannot be written: %s", path, strerror(errno));
    return status;
}
