/* A target for libFuzzer: the core's reader of manifests must refuse an input, or else keep every
 * read within its file and its memory. Built without libFuzzer, it takes the inputs as files. */
#include "check.h"
#include "store/private.h"

enum { MOST_BYTES = 1 << 22 }; /* that a member's data may have, so that the fuzzer stays quick */

static int read_zeros(void *file, uint64_t offset, void *data, size_t size)
{
    CHECK(offset + size <= ((const dpm_file *)file)->bytes);
    memset(data, 0, size);
    return DPM_OK;
}

static int supply(void *context, const dpm_file *file, uint64_t offset, const dpm_range *stored,
                  const dpm_view *target)
{
    (void)context;
    dpm_view source;
    CHECK(!strchr(file->name, '/'));
    dpm_make_view(&source, NULL, target->item_bytes, target->axis_count, stored, NULL);
    source.first = (ptrdiff_t)offset;
    dpm_narrow(&source, target->box);
    return dpm_fill_view(&source, target, read_zeros, (void *)file);
}

static int read_as(dpm_bytes text, int rank, int size)
{
    dpm_store store = {.rank = rank};
    dpm_reading reading = {0};
    int status = dpm_plan_reading(text, size, &store, &reading);
    CHECK(status == DPM_OK || status == DPM_ERR_DAMAGED);
    double bytes = 0;
    for (size_t i = 0; status == DPM_OK && i < store.count; i++)
        bytes += (double)dpm_datum_bytes(&store, &store.data[i]);
    if (status == DPM_OK && bytes < MOST_BYTES)
        OK(dpm_read_planned(&reading, &store, supply, NULL));
    dpm_free_reading(&reading);
    dpm_clear_store(&store);
    return status;
}

static int read_manifest(dpm_bytes text)
{
    int status = read_as(text, 0, 1);
    CHECK(read_as(text, 2, 3) == status && read_as(text, 1, 4) == status);
    return status;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    read_manifest((dpm_bytes){(void *)data, size});
    return 0;
}

#ifndef WITH_LIBFUZZER
int main(int argc, char **argv)
{
    int sound = 0;
    for (int i = 1; i < argc; i++) {
        dpm_bytes text;
        OK(dpm_read_file(".", argv[i], DPM_MOST_MANIFEST_BYTES, &text));
        sound += read_manifest(text) == DPM_OK;
        free(text.data);
    }
    printf("%d\n", sound);
}
#endif
