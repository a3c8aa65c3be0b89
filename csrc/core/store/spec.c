/* Reading a spec from its JSON, which may come from a damaged file. */
#include "store/private.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

static const double most_bytes = 9.2e18;

static int refuse(const char *key)
{
    return dpm_fail(DPM_ERR_ARGUMENT, "its '%s' is missing or wrong", key);
}

bool dpm_get_by_axis(const dpm_spec *spec, yyjson_val *value, int64_t least, int64_t most,
                     int64_t *numbers)
{
    if (spec->is_slabs)
        return dpm_get_integer(value, least, most, numbers);
    bool is_fine = yyjson_arr_size(value) == (size_t)spec->split_axis_count;
    for (int i = 0; is_fine && i < spec->split_axis_count; i++)
        is_fine = dpm_get_integer(yyjson_arr_get(value, (size_t)i), least, most, &numbers[i]);
    return is_fine;
}

static int read_split_axes(yyjson_val *object, dpm_spec *spec)
{
    yyjson_val *listed = yyjson_obj_get(object, "axis");
    yyjson_val *periodic = yyjson_obj_get(object, "periodic");
    spec->is_slabs = !yyjson_is_arr(listed);
    size_t count = spec->is_slabs ? 1 : yyjson_arr_size(listed);
    if (count < 1 || count > (size_t)spec->axis_count)
        return refuse("axis");
    spec->split_axis_count = (int)count;
    int64_t axes[DPM_MOST_AXES] = {0}, halos[DPM_MOST_AXES] = {0};
    if (!dpm_get_by_axis(spec, listed, 0, spec->axis_count - 1, axes))
        return refuse("axis");
    if (!dpm_get_by_axis(spec, yyjson_obj_get(object, "halo"), 0, INT_MAX, halos))
        return refuse("halo");
    bool is_split[DPM_MOST_AXES] = {false};
    for (size_t i = 0; i < count; i++) {
        yyjson_val *wraps = spec->is_slabs ? periodic : yyjson_arr_get(periodic, i);
        if (is_split[axes[i]] || !yyjson_is_bool(wraps))
            return refuse(is_split[axes[i]] ? "axis" : "periodic");
        is_split[axes[i]] = true;
        spec->split_axes[i] = (int)axes[i];
        spec->axes[axes[i]].halo = (int)halos[i];
        spec->axes[axes[i]].periodic = yyjson_get_bool(wraps);
    }
    return DPM_OK;
}

static int read_shape(yyjson_val *object, dpm_spec *spec)
{
    yyjson_val *shape = yyjson_obj_get(object, "shape");
    int64_t item_bytes;
    if (!dpm_get_integer(yyjson_obj_get(object, "item_bytes"), 0, INT64_MAX, &item_bytes))
        return refuse("item_bytes");
    if (!yyjson_is_arr(shape) || yyjson_arr_size(shape) > DPM_MOST_AXES)
        return refuse("shape");
    spec->axis_count = (int)yyjson_arr_size(shape);
    spec->item_bytes = spec->unit_bytes = (size_t)item_bytes;
    for (int axis = 0; axis < spec->axis_count; axis++)
        if (!dpm_get_integer(yyjson_arr_get(shape, (size_t)axis), 0, INT64_MAX,
                             &spec->axes[axis].length))
            return refuse("shape");
    if (spec->form == DPM_ARRAY)
        DPM_TRY(read_split_axes(object, spec));
    double bytes = item_bytes ? (double)item_bytes : 1;
    for (const dpm_axis *axis = spec->axes; axis < spec->axes + spec->axis_count; axis++) {
        bytes *= (axis->length ? (double)axis->length : 1) + 4.0 * axis->halo;
        spec->unit_bytes *= spec->form == DPM_ARRAY ? 1 : (size_t)axis->length;
    }
    bool is_fine = bytes <= most_bytes && (spec->form != DPM_SHARE || spec->unit_bytes == 1);
    return is_fine ? DPM_OK : refuse("shape");
}

static int read_spec(dpm_store *store, dpm_form form, dpm_bytes text, yyjson_val *object,
                     const dpm_spec **made)
{
    const char *dtype = yyjson_get_str(yyjson_obj_get(object, "dtype"));
    if (!dtype)
        return refuse("dtype");
    size_t dtype_bytes = strlen(dtype) + 1;
    dpm_spec *spec = dpm_adopt(&store->heap, calloc(1, sizeof *spec + text.size + dtype_bytes));
    if (!spec)
        return dpm_no_memory();
    spec->form = form;
    spec->text = (dpm_bytes){memcpy(spec + 1, text.data, text.size), text.size};
    spec->dtype = memcpy((char *)(spec + 1) + text.size, dtype, dtype_bytes);
    spec->has_boxes = yyjson_is_true(yyjson_obj_get(object, "has_boxes"));
    spec->is_list = yyjson_is_true(yyjson_obj_get(object, "is_list"));
    spec->is_urgent = yyjson_is_true(yyjson_obj_get(object, "is_urgent"));
    *made = spec;
    return read_shape(object, spec);
}

int dpm_make_spec(dpm_store *store, dpm_form form, dpm_bytes text, const dpm_spec **spec)
{
    yyjson_doc *document = dpm_parse_json(text);
    int status = document ? read_spec(store, form, text, yyjson_doc_get_root(document), spec)
                          : DPM_ERR_ARGUMENT;
    yyjson_doc_free(document);
    return status;
}
