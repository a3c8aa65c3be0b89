/* Reading dpm/_base/run_options.py from the environment. The options last as long as the process.
 */
#include "program.h"

static const char variable[] = "DPM_RUN_OPTIONS";

static const char *text_of(yyjson_val *object, const char *key)
{
    return yyjson_get_str(yyjson_obj_get(object, key));
}

static bool flag_of(yyjson_val *object, const char *key)
{
    return yyjson_is_true(yyjson_obj_get(object, key));
}

static int64_t number_of(yyjson_val *object, const char *key)
{
    return yyjson_get_sint(yyjson_obj_get(object, key));
}

int dpm_read_options(dpm_options *options)
{
    static yyjson_doc *document;
    const char *text = getenv(variable);
    char *assignment;
    if (!text)
        return DPM_OK;
    document = dpm_parse_json(dpm_bytes_of(text));
    if (!document)
        return dpm_fail(DPM_ERR_ARGUMENT, "%s cannot be read: %s", variable, dpm_error_message());
    if (asprintf(&assignment, "%s=%s", variable, text) < 0)
        return dpm_no_memory();
    unsetenv(variable); /* so that a job which this one launches is not mistaken for it */

    yyjson_val *run = yyjson_doc_get_root(document);
    yyjson_val *compiled = yyjson_obj_get(run, "compiled"), *trial = yyjson_obj_get(run, "trial");
    *options = (dpm_options){.variable = assignment,
                             .connector = yyjson_obj_get(compiled, "connector"),
                             .schedule = yyjson_obj_get(run, "schedule"),
                             .name = text_of(run, "name"),
                             .program_name = text_of(run, "script_name"),
                             .key = text_of(compiled, "key"),
                             .checkpoint = text_of(run, "checkpoint"),
                             .trace = text_of(trial, "trace"),
                             .checkpoint_every = number_of(run, "checkpoint_every"),
                             .stop_step = number_of(trial, "stop_step"),
                             .reserve = (int)number_of(run, "reserve"),
                             .room = (int)number_of(compiled, "room"),
                             .accepts_changes =
                                 yyjson_equals_str(yyjson_obj_get(run, "resume"), "changed"),
                             .has_policy = yyjson_is_obj(yyjson_obj_get(run, "policy")),
                             .has_labels = flag_of(run, "has_labels"),
                             .has_tcp = flag_of(compiled, "has_tcp"),
                             .has_folder = flag_of(compiled, "has_folder"),
                             .is_successor = flag_of(compiled, "is_successor"),
                             .is_relaunch = flag_of(run, "is_relaunch"),
                             .may_queue = flag_of(compiled, "may_queue"),
                             .recovers = flag_of(compiled, "recovers")};
    if (!options->connector)
        return dpm_fail(DPM_ERR_USAGE, "`dpm run` must be given this program itself, and not a "
                                       "script that starts it");
    if (options->checkpoint_every && !options->checkpoint)
        return dpm_fail(DPM_ERR_ARGUMENT,
                        "--checkpoint-every needs --checkpoint, the directory to save in");
    return DPM_OK;
}
