/* The form in which a task's arguments and results travel. Each *item* is written by itself, so
 * none shares an object with another, and a batch can be cut anywhere.
 *
 * Numbers, text, plain containers, small arrays and instances that are no more than their
 * __dict__ are written here. Any other item is *sealed*: Python pickles it. */
#ifndef DPM_ITEMS_H
#define DPM_ITEMS_H

#include "module.h"

typedef enum {
    ITEM_NONE,
    ITEM_BOOL,
    ITEM_INT32,
    ITEM_INT64,
    ITEM_FLOAT,
    ITEM_COMPLEX,
    ITEM_TEXT,
    ITEM_BYTES,
    ITEM_TUPLE,
    ITEM_LIST,
    ITEM_DICT,
    ITEM_INSTANCE,
    ITEM_SCALAR,
    ITEM_ARRAY,
    ITEM_SEALED,
} item_tag;

enum { MOST_SHARABLE = 64, DEEPEST_ITEM = 32, KEPT_KEYS = 64, BATCH_BYTES = 1 << 18 };

typedef struct {
    PyObject *is_plain; /* says whether a class's instances are no more than their __dict__ */
    PyObject *seal;     /* gives bytes for an item */
    PyObject *known;    /* a dict or NULL: an item that holds one of these ids is sealed */
    PyObject *classes;  /* a list, of those that have been met */
    PyObject *stranger; /* a class that has yet to be asked about */
    byte_buffer bytes;
    size_t limit; /* of the present item, beyond which it is sealed */
    PyObject *sharable[MOST_SHARABLE];
    size_t sharable_count;
} item_writer;

typedef struct {
    PyObject *classes, *unseal;
    const char *next, *end;
    PyObject *keys[KEPT_KEYS];
} item_reader;

/* These raise if they return false or NULL. */
bool write_item(item_writer *writer, PyObject *item);
PyObject *read_item(item_reader *reader);
void close_reader(item_reader *reader);

#endif
