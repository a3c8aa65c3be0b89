/* A manifest as a file. From version 3 on, its text ends with a checksum of all that comes before.
 */
#include "store/private.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char seal_start[] = ",\"crc32\":";
enum { SEAL_BYTES = 32 };

static size_t spell_seal(const char *body, size_t size, char seal[SEAL_BYTES])
{
    return (size_t)snprintf(seal, SEAL_BYTES, "%s%" PRIu32 "}\n", seal_start,
                            dpm_checksum(0, body, size));
}

int dpm_write_manifest(const char *folder, yyjson_mut_val *manifest)
{
    dpm_bytes text = dpm_spell_json(manifest);
    if (!text.data)
        return dpm_no_memory();
    char seal[SEAL_BYTES];
    size_t body_bytes = text.size - 1; /* without the closing brace */
    dpm_extent items[2] = {{.file = DPM_MANIFEST}, {.file = DPM_MANIFEST}};
    dpm_view_bytes(&items[0].view, text.data, body_bytes);
    dpm_view_bytes(&items[1].view, seal, spell_seal(text.data, body_bytes, seal));
    int status =
        text.size + SEAL_BYTES > DPM_MOST_MANIFEST_BYTES
            ? dpm_fail(DPM_ERR_IO, "its manifest would have over %d MiB",
                       DPM_MOST_MANIFEST_BYTES >> 20)
            : dpm_write_files(&(dpm_extents){.items = items, .count = 2}, folder, true, 0, NULL);
    free(text.data);
    return status;
}

static bool is_sealed(dpm_bytes text)
{
    const char *start = text.data, *comma = memrchr(start, ',', text.size);
    char seal[SEAL_BYTES];
    size_t size = comma ? spell_seal(start, (size_t)(comma - start), seal) : 0;
    return comma && comma + size == start + text.size && memcmp(comma, seal, size) == 0;
}

static int check_version(const char *folder, yyjson_val *root, bool is_whole, bool may_upgrade)
{
    const char *format = yyjson_get_str(yyjson_obj_get(root, "format"));
    int64_t version = 0;
    bool has_heading =
        format && dpm_get_integer(yyjson_obj_get(root, "version"), 1, 1 << 30, &version);
    if (!is_whole && has_heading && version < DPM_FORMAT_VERSION && !may_upgrade)
        return dpm_fail(DPM_ERR_USAGE,
                        "%s has version %" PRId64 " of the format, which only a Python program can "
                        "resume. Choose another directory",
                        folder, version);
    if (!is_whole)
        return may_upgrade ? DPM_OK
                           : dpm_fail(DPM_ERR_DAMAGED, DPM_MANIFEST " does not match its checksum");
    if (!has_heading || version < DPM_FORMAT_VERSION)
        return dpm_fail(DPM_ERR_DAMAGED, DPM_MANIFEST " cannot be read (it has no version)");
    if (strcmp(format, DPM_FORMAT) == 0 && version == DPM_FORMAT_VERSION)
        return DPM_OK;
    return dpm_fail(DPM_ERR_USAGE,
                    "%s has version %" PRId64
                    " of the format '%.80s', but this dpm reads '%s' up to "
                    "version %d. Upgrade dpm, or choose another directory",
                    folder, version, format, DPM_FORMAT, DPM_FORMAT_VERSION);
}

int dpm_read_manifest(const char *folder, const dpm_reviewer *reviewer, dpm_bytes *text)
{
    DPM_TRY(dpm_read_file(folder, DPM_MANIFEST, DPM_MOST_MANIFEST_BYTES, text));
    bool is_whole = is_sealed(*text);
    yyjson_doc *manifest = dpm_parse_json(*text);
    int status = check_version(folder, yyjson_doc_get_root(manifest), is_whole, reviewer != NULL);
    yyjson_doc_free(manifest);
    DPM_TRY(status);
    return reviewer ? reviewer->review(reviewer->context, folder, !is_whole, text) : DPM_OK;
}
