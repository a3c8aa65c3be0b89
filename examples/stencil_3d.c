/* Heat spreads through a cube whose walls are cold. The cube is split on a grid of ranks.
 *
 * stencil_3d POINTS STEPS writes the cube to stencil_3d.bin. */
#include <dpm.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
    MPI_Comm grid;
    int64_t shape[3], start[3], count[3];
    int padded[3], below[3], above[3];
    MPI_Datatype faces[3];
} domain;

static size_t at(const domain *d, int i, int j, int k)
{
    return ((size_t)i * d->padded[1] + j) * d->padded[2] + k;
}

static MPI_Datatype box_type(const int *whole, const int *part, const int *corner)
{
    MPI_Datatype type;
    MPI_Type_create_subarray(3, whole, part, corner, MPI_ORDER_C, MPI_DOUBLE, &type);
    MPI_Type_commit(&type);
    return type;
}

static domain split(MPI_Comm comm, int64_t n)
{
    domain d;
    int size, parts[3] = {0}, place[3];
    MPI_Comm_size(comm, &size);
    MPI_Dims_create(size, 3, parts);
    MPI_Cart_create(comm, 3, parts, (int[3]){0}, 0, &d.grid);
    MPI_Cart_get(d.grid, 3, parts, (int[3]){0}, place);
    for (int a = 0; a < 3; a++) {
        d.shape[a] = n;
        d.start[a] = n * place[a] / parts[a];
        d.count[a] = n * (place[a] + 1) / parts[a] - d.start[a];
        d.padded[a] = (int)d.count[a] + 2;
        MPI_Cart_shift(d.grid, a, 1, &d.below[a], &d.above[a]);
    }
    for (int a = 0; a < 3; a++) {
        int face[3] = {d.padded[0], d.padded[1], d.padded[2]};
        face[a] = 1;
        d.faces[a] = box_type(d.padded, face, (int[3]){0});
    }
    return d;
}

static void free_domain(domain *d)
{
    for (int a = 0; a < 3; a++)
        MPI_Type_free(&d->faces[a]);
    MPI_Comm_free(&d->grid);
}

static double *first_values(const domain *d)
{
    double *u = calloc(at(d, d->padded[0], 0, 0), sizeof *u);
    for (int i = 0; i < d->count[0]; i++)
        for (int j = 0; j < d->count[1]; j++)
            for (int k = 0; k < d->count[2]; k++)
                u[at(d, i + 1, j + 1, k + 1)] =
                    (double)((d->start[0] + i + 2 * (d->start[1] + j) + 3 * (d->start[2] + k)) % 7);
    return u;
}

static void exchange_ghosts(const domain *d, double *u)
{
    for (int a = 0; a < 3; a++) {
        size_t layer = at(d, a == 0, a == 1, a == 2), last = layer * d->count[a];
        MPI_Sendrecv(u + layer, 1, d->faces[a], d->below[a], 0, u + last + layer, 1, d->faces[a],
                     d->above[a], 0, d->grid, MPI_STATUS_IGNORE);
        MPI_Sendrecv(u + last, 1, d->faces[a], d->above[a], 0, u, 1, d->faces[a], d->below[a], 0,
                     d->grid, MPI_STATUS_IGNORE);
    }
}

static void diffuse(const domain *d, const double *u, double *v)
{
    size_t x = at(d, 1, 0, 0), y = at(d, 0, 1, 0);
    for (int i = 1; i <= d->count[0]; i++)
        for (int j = 1; j <= d->count[1]; j++)
            for (size_t p = at(d, i, j, 1); p <= at(d, i, j, (int)d->count[2]); p++)
                v[p] = u[p] + 1e-3 * (u[p - x] + u[p + x] + u[p - y] + u[p + y] + u[p - 1] +
                                      u[p + 1] - 6 * u[p]);
}

static void write_cube(const domain *d, const double *u)
{
    int shape[3], start[3], count[3];
    for (int a = 0; a < 3; a++)
        shape[a] = (int)d->shape[a], start[a] = (int)d->start[a], count[a] = (int)d->count[a];
    MPI_Datatype in_file = box_type(shape, count, start);
    MPI_Datatype in_memory = box_type(d->padded, count, (int[3]){1, 1, 1});
    MPI_File file;
    MPI_File_open(d->grid, "stencil_3d.bin", MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL,
                  &file);
    MPI_File_set_size(file, 0);
    MPI_File_set_view(file, 0, MPI_DOUBLE, in_file, "native", MPI_INFO_NULL);
    MPI_File_write_all(file, u, 1, in_memory, MPI_STATUS_IGNORE);
    MPI_File_close(&file);
    MPI_Type_free(&in_file);
    MPI_Type_free(&in_memory);
}

int main(int argc, char **argv)
{
    dpm_start(&argc, &argv);
    int64_t n = argc > 1 ? atol(argv[1]) : 64, steps = argc > 2 ? atol(argv[2]) : 50000, step;
    for (MPI_Comm comm; dpm_enter(&comm);) {
        domain d = split(comm, n);
        double *u = first_values(&d), *v = first_values(&d);
        for (;;) {
            dpm_keep_array("u", u, MPI_DOUBLE, 3, d.shape, d.start, d.count, (int64_t[]){1, 1, 1});
            if (!dpm_step(&step, steps))
                break;
            exchange_ghosts(&d, u);
            diffuse(&d, u, v);
            double *next = v;
            v = u, u = next;
        }
        if (dpm_done())
            write_cube(&d, u);
        free(u), free(v);
        free_domain(&d);
    }
    return dpm_finish();
}
