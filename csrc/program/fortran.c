/* What csrc/fortran/dpm.f90 calls. Its arrays are in Fortran's order, and count from 1. */
#include "program.h"

#define EXPORTED __attribute__((visibility("default")))

/* As the module's type of that name. */
typedef struct {
    void *data;
    int64_t item_bytes, kind, is_contiguous, rank;
    int64_t extents[DPM_MOST_KEPT_AXES];
} variable;

EXPORTED int dpm_fortran_start(void)
{
    dpm_program.is_fortran = true;
    return dpm_start_from(__builtin_return_address(0), NULL, NULL);
}

/* Only a process that has seen the loop to its end has a result to go on with. */
EXPORTED void dpm_fortran_finish(void)
{
    int status = dpm_finish();
    if (status != 0 || !dpm_program.has_completed)
        exit(status);
}

EXPORTED int dpm_fortran_enter(int *handle)
{
    MPI_Comm comm;
    int computes = dpm_enter(&comm);
    *handle = dpm_require_mpi() == DPM_OK ? dpm_comm_to_handle(comm) : 0;
    return computes;
}

static int describe(dpm_kept *kept, const char *name, const variable *given, dpm_form form)
{
    kept->name = (char *)name;
    kept->data = given->data;
    kept->form = form;
    kept->mpi_type = MPI_DATATYPE_NULL;
    kept->type = (dpm_item_type){(char)given->kind, (int)given->item_bytes};
    kept->row_count = 0;
    kept->by_id = (dpm_kept_ids){0};
    if (given->is_contiguous)
        return DPM_OK;
    dpm_set_message("\"%s\" is a section with gaps. Pass a whole array with its ghosts, or for "
                    "rows a range of the last axis",
                    name);
    return dpm_refuse_call(dpm_error_message());
}

/* For rows, the last axis counts them. */
static int describe_flat(dpm_kept *kept, const char *name, const variable *given, bool is_rows)
{
    DPM_TRY(describe(kept, name, given, is_rows ? DPM_ROWS : DPM_VALUE));
    int64_t length = 1, axis_count = given->rank - (is_rows && given->rank);
    for (int axis = 0; axis < axis_count; axis++)
        length *= given->extents[axis];
    if (is_rows)
        kept->row_count = given->rank ? given->extents[axis_count] : 1;
    kept->axis_count = 1;
    kept->axes[0] = (dpm_kept_axis){.length = length, .count = length};
    return DPM_OK;
}

EXPORTED void dpm_fortran_keep(const char *name, const variable *given, int is_rows)
{
    dpm_kept kept;
    if (describe_flat(&kept, name, given, is_rows) == DPM_OK)
        dpm_keep_as(&kept);
}

static bool is_integer_list(const variable *list)
{
    return list->kind == 'i' && list->is_contiguous;
}

/* `offsets` has rank 0 if there are none. */
EXPORTED void dpm_fortran_keep_items(const char *name, const variable *given, const variable *ids,
                                     int64_t owned, const variable *offsets)
{
    dpm_kept kept;
    int64_t count = ids->extents[0];
    if (describe_flat(&kept, name, given, true) != DPM_OK)
        return;
    if (!is_integer_list(ids) ||
        (offsets->rank && (!is_integer_list(offsets) || offsets->extents[0] <= count))) {
        dpm_set_message("the ids and any offsets of \"%s\" must be integers of 32 or 64 bits "
                        "without gaps, with one offset more than there are ids",
                        name);
        dpm_refuse_call(dpm_error_message());
        return;
    }
    kept.by_id =
        (dpm_kept_ids){ids->data, offsets->data, (int)ids->item_bytes, (int)offsets->item_bytes,
                       owned,     kept.row_count};
    kept.row_count = count;
    dpm_keep_as(&kept);
}

/* `lists` has the global shape, the first indices and the halos, each as a count and its numbers.
 */
EXPORTED void dpm_fortran_keep_array(const char *name, const variable *given,
                                     const int64_t lists[3][DPM_MOST_KEPT_AXES + 1])
{
    dpm_kept kept;
    int rank = (int)given->rank;
    if (describe(&kept, name, given, DPM_ARRAY) != DPM_OK)
        return;
    if (lists[0][0] != rank || lists[1][0] != rank || (lists[2][0] != rank && lists[2][0] != 0)) {
        dpm_set_message("\"%s\" has rank %d, so global, first and halo must each be %d integers",
                        name, rank, rank);
        dpm_refuse_call(dpm_error_message());
        return;
    }
    kept.axis_count = rank;
    for (int axis = 0; axis < rank; axis++) {
        int64_t halo = lists[2][0] ? lists[2][axis + 1] : 0;
        int64_t count = given->extents[axis] ? given->extents[axis] - 2 * halo : 0;
        kept.axes[rank - 1 - axis] =
            (dpm_kept_axis){lists[0][axis + 1], halo, lists[1][axis + 1] - 1, count};
    }
    dpm_keep_as(&kept);
}
