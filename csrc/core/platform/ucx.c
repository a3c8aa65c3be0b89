#include "platform/ucx.h"

#include "platform/imports.h"
#include "platform/library.h"

#include <stdint.h>

/* As in UCX's stable ABI, where a worker's attributes begin with the mask of those in use. */
static const uint64_t address_flags_field = 1 << 2;
static int (*query_worker)(void *worker, uint64_t *attributes);

static int diverted_query(void *worker, uint64_t *attributes)
{
    *attributes &= ~address_flags_field;
    return query_worker(worker, attributes);
}

void dpm_publish_whole_ucx_address(void)
{
    const char *library = dpm_mpi_path();
    *(void **)&query_worker = dpm_mpi_symbol("ucp_worker_query");
    if (query_worker && library[0])
        dpm_divert(library, "ucp_worker_query", (dpm_function *)diverted_query);
}
