/* The types of kept items: from MPI's, to a manifest's dtypes, and numbers between them. */
#include "program.h"

#include <float.h>

static char kind_of(MPI_Datatype type)
{
    const struct {
        char kind;
        MPI_Datatype types[12];
    } kinds[] = {{'f', {MPI_DOUBLE, MPI_FLOAT, MPI_LONG_DOUBLE}},
                 {'i',
                  {MPI_INT, MPI_LONG, MPI_LONG_LONG, MPI_SHORT, MPI_SIGNED_CHAR, MPI_INT8_T,
                   MPI_INT16_T, MPI_INT32_T, MPI_INT64_T, MPI_AINT, MPI_OFFSET, MPI_COUNT}},
                 {'u',
                  {MPI_UNSIGNED, MPI_UNSIGNED_LONG, MPI_UNSIGNED_LONG_LONG, MPI_UNSIGNED_SHORT,
                   MPI_UNSIGNED_CHAR, MPI_UINT8_T, MPI_UINT16_T, MPI_UINT32_T, MPI_UINT64_T,
                   MPI_BYTE, MPI_CHAR}},
                 {'b', {MPI_C_BOOL, MPI_CXX_BOOL}},
                 {'c',
                  {MPI_C_FLOAT_COMPLEX, MPI_C_DOUBLE_COMPLEX, MPI_CXX_FLOAT_COMPLEX,
                   MPI_CXX_DOUBLE_COMPLEX}}};
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++)
        for (size_t j = 0; j < 12; j++)
            if (kinds[i].types[j] == type)
                return kinds[i].kind;
    return 'V';
}

dpm_item_type dpm_type_of(MPI_Datatype type)
{
    int bytes = 0;
    MPI_Aint start = 0, extent = 0, true_start = 0, true_extent = 0;
    if (type && type != MPI_DATATYPE_NULL) {
        MPI_Type_size(type, &bytes);
        MPI_Type_get_extent(type, &start, &extent);
        MPI_Type_get_true_extent(type, &true_start, &true_extent);
    }
    if (bytes > 0 && !start && !true_start && extent == bytes && true_extent == bytes)
        return (dpm_item_type){kind_of(type), bytes};
    return (dpm_item_type){0};
}

dpm_item_type dpm_type_of_spec(const dpm_spec *spec)
{
    const char *dtype = spec->dtype;
    char own[DPM_DTYPE_BYTES];
    dpm_item_type type = {'V', (int)spec->item_bytes};
    if (dtype[0] && dtype[1] && strchr("biufc", dtype[1]))
        type.kind = dtype[1];
    dpm_spell_dtype(type, own);
    bool is_record = dtype[0] == '['; /* which a struct of that size may hold */
    return is_record || strcmp(own, dtype) == 0 ? type : (dpm_item_type){0};
}

void dpm_spell_dtype(dpm_item_type type, char dtype[DPM_DTYPE_BYTES])
{
    bool has_order = type.bytes > 1 && type.kind != 'V';
    const char *order = !has_order ? "|" : __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? "<" : ">";
    snprintf(dtype, DPM_DTYPE_BYTES, "%s%c%d", order, type.kind, type.bytes);
}

size_t dpm_used_bytes(dpm_item_type type)
{
    bool is_extended = type.kind == 'f' && type.bytes > 8 && LDBL_MANT_DIG == 64; /* x87's */
    return is_extended ? 10 : (size_t)type.bytes;
}

#define NUMBER_TYPES(X)                                                                            \
    X('f', double, -DBL_MAX, DBL_MAX)                                                              \
    X('f', float, -FLT_MAX, FLT_MAX)                                                               \
    X('f', long double, -LDBL_MAX, LDBL_MAX)                                                       \
    X('i', int8_t, INT8_MIN, INT8_MAX)                                                             \
    X('i', int16_t, INT16_MIN, INT16_MAX)                                                          \
    X('i', int32_t, INT32_MIN, INT32_MAX)                                                          \
    X('i', int64_t, INT64_MIN, INT64_MAX)                                                          \
    X('u', uint8_t, 0, UINT8_MAX)                                                                  \
    X('u', uint16_t, 0, UINT16_MAX)                                                                \
    X('u', uint32_t, 0, UINT32_MAX)                                                                \
    X('u', uint64_t, 0, UINT64_MAX)                                                                \
    X('b', uint8_t, 0, 1)

bool dpm_read_number(dpm_item_type type, const void *item, long double *number)
{
#define READ(letter, c_type, least, most)                                                          \
    if (type.kind == (letter) && type.bytes == sizeof(c_type)) {                                   \
        c_type value;                                                                              \
        memcpy(&value, item, sizeof value);                                                        \
        *number = value;                                                                           \
        return true;                                                                               \
    }
    NUMBER_TYPES(READ)
    return false;
}

bool dpm_write_number(dpm_item_type type, long double number, void *item)
{
#define WRITE(letter, c_type, least, most)                                                         \
    if (type.kind == (letter) && type.bytes == sizeof(c_type) && number >= (least) &&              \
        number <= (most)) {                                                                        \
        c_type value = (c_type)number;                                                             \
        memcpy(item, &value, sizeof value);                                                        \
        return value == number;                                                                    \
    }
    NUMBER_TYPES(WRITE)
    return false;
}
