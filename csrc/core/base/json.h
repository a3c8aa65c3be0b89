/* JSON, by yyjson. Strings may hold any bytes, since Python's names and paths may. */
#ifndef DPM_JSON_H
#define DPM_JSON_H

#include "base/bytes.h"

#define yyjson_api /* so that it is not exported */
#define YYJSON_DISABLE_UTILS 1
#include <yyjson.h>

/* NULL if it is not JSON, and then this thread's message says why. */
yyjson_doc *dpm_parse_json(dpm_bytes text);
/* The text is from malloc, and NULL without memory. */
dpm_bytes dpm_spell_json(const yyjson_mut_val *value);

/* Whether the value is an integer in that range. If so, it goes to *number. */
bool dpm_get_integer(yyjson_val *value, int64_t least, int64_t most, int64_t *number);

/* Add copies of all pairs of an object, given as text, to another. */
bool dpm_merge_json(yyjson_mut_doc *document, yyjson_mut_val *object, dpm_bytes text);

#endif
