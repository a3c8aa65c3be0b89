#include "platform/forwarding.h"

#include "platform/imports.h"
#include "platform/library.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* As in PMIx's stable ABI, whose headers not every Open MPI installs. */
typedef struct {
    char key[512];
    uint32_t flags;
    struct {
        uint16_t type;
        union {
            bool is_set;
            void *largest[3];
        };
    } value;
} directive;
enum { BOOLEAN = 1, OUT_OF_MEMORY = -32 };

static const directive forwarding[] = {{"pmix.fwd.stdout", 0, {BOOLEAN, {true}}},
                                       {"pmix.fwd.stderr", 0, {BOOLEAN, {true}}},
                                       {"pmix.fwd.stddiag", 0, {BOOLEAN, {true}}}};
static int (*spawn)(const directive *, size_t, const void *, size_t, char *);

static int diverted_spawn(const directive *given, size_t count, const void *programs,
                          size_t program_count, char *job)
{
    for (size_t i = 0; i < count; i++)
        if (strcmp(given[i].key, forwarding[0].key) == 0)
            return spawn(given, count, programs, program_count, job);
    directive *all = malloc(sizeof forwarding + count * sizeof *given);
    if (!all)
        return OUT_OF_MEMORY;
    size_t added = sizeof forwarding / sizeof *forwarding;
    memcpy(all, forwarding, sizeof forwarding); /* first, since the last has a mark */
    if (count)
        memcpy(all + added, given, count * sizeof *given);
    int status = spawn(all, added + count, programs, program_count, job);
    free(all);
    return status;
}

void dpm_forward_output_of_spawns(void)
{
    const char *library = dpm_mpi_path();
    *(void **)&spawn = dpm_mpi_symbol("PMIx_Spawn");
    if (spawn && library[0])
        dpm_divert(library, "PMIx_Spawn", (dpm_function *)diverted_spawn);
}
