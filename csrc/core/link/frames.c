#include "link/frames.h"

#include "base/error.h"
#include "base/json.h"

#include <endian.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

/* Take text of at most that many bytes, and its NUL, from the front of *rest. */
static bool take_text(dpm_bytes *rest, size_t most, dpm_bytes *text)
{
    char *start = rest->data, *end = memchr(start, 0, rest->size <= most ? rest->size : most + 1);
    if (!end)
        return false;
    *text = (dpm_bytes){start, (size_t)(end - start)};
    *rest = (dpm_bytes){end + 1, rest->size - text->size - 1};
    return true;
}

int dpm_parse_frame(dpm_frame *frame)
{
    if (frame->whole.size < DPM_ID_BYTES)
        return dpm_fail(DPM_ERR_DAMAGED, "a frame is too short for its id");
    memcpy(&frame->id, frame->whole.data, DPM_ID_BYTES);
    frame->id = be64toh(frame->id);
    frame->data =
        (dpm_bytes){(char *)frame->whole.data + DPM_ID_BYTES, frame->whole.size - DPM_ID_BYTES};
    dpm_bytes topic;
    if (!take_text(&frame->data, DPM_MOST_TOPIC_BYTES, &topic))
        return dpm_fail(DPM_ERR_DAMAGED, "a frame has no topic of at most %d bytes",
                        DPM_MOST_TOPIC_BYTES);
    frame->topic = topic.data;
    if (!take_text(&frame->data, DPM_MOST_JSON_BYTES, &frame->json))
        return dpm_fail(DPM_ERR_DAMAGED, "a frame has no JSON of at most %d MiB",
                        DPM_MOST_JSON_BYTES >> 20);
    return DPM_OK;
}

dpm_bytes dpm_begin_frame(uint64_t id, const char *topic, const char *json)
{
    json = json ? json : "{}";
    size_t size = DPM_ID_BYTES + strlen(topic) + strlen(json) + 2;
    char *head = malloc(size);
    if (head)
        stpcpy(stpcpy(mempcpy(head, &(uint64_t){htobe64(id)}, DPM_ID_BYTES), topic) + 1, json);
    return (dpm_bytes){head, size};
}

int dpm_frame_number(const dpm_frame *frame, const char *key, int otherwise)
{
    int64_t number;
    yyjson_doc *document = dpm_parse_json(frame->json);
    if (!dpm_get_integer(yyjson_obj_get(yyjson_doc_get_root(document), key), -2, INT_MAX, &number))
        number = otherwise;
    yyjson_doc_free(document);
    return (int)number;
}

char *dpm_frame_text(const dpm_frame *frame, const char *key)
{
    yyjson_doc *document = dpm_parse_json(frame->json);
    const char *text = yyjson_get_str(yyjson_obj_get(yyjson_doc_get_root(document), key));
    char *copy = text ? strdup(text) : NULL;
    yyjson_doc_free(document);
    return copy;
}
