#include "base/json.h"

#include "base/error.h"

yyjson_doc *dpm_parse_json(dpm_bytes text)
{
    yyjson_read_err error;
    yyjson_doc *document =
        yyjson_read_opts(text.data, text.size, YYJSON_READ_ALLOW_INVALID_UNICODE, NULL, &error);
    if (!document)
        dpm_set_message("%s at byte %zu", error.msg, error.pos);
    return document;
}

dpm_bytes dpm_spell_json(const yyjson_mut_val *value)
{
    dpm_bytes text = {0};
    text.data = yyjson_mut_val_write(value, YYJSON_WRITE_ALLOW_INVALID_UNICODE, &text.size);
    return text;
}

bool dpm_get_integer(yyjson_val *value, int64_t least, int64_t most, int64_t *number)
{
    if (!yyjson_is_int(value) || (yyjson_is_uint(value) && yyjson_get_uint(value) > INT64_MAX))
        return false;
    *number = yyjson_get_sint(value);
    return least <= *number && *number <= most;
}

bool dpm_merge_json(yyjson_mut_doc *document, yyjson_mut_val *object, dpm_bytes text)
{
    yyjson_doc *other = dpm_parse_json(text);
    yyjson_obj_iter pairs;
    bool is_fine = yyjson_obj_iter_init(yyjson_doc_get_root(other), &pairs);
    for (yyjson_val *key; (key = yyjson_obj_iter_next(&pairs));)
        is_fine &= yyjson_mut_obj_add(object, yyjson_val_mut_copy(document, key),
                                      yyjson_val_mut_copy(document, yyjson_obj_iter_get_val(key)));
    yyjson_doc_free(other);
    return is_fine;
}
