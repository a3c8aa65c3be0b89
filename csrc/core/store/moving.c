/* Moving a store to the next world. The old rank 0 broadcasts an image for the joiners, with its
 * small values in it. All arrays and rows then move in one exchange, and large values go down a
 * tree of the joiners, straight from and into their own memory. */
#include "store/private.h"

#include <stdlib.h>
#include <string.h>

enum { LARGE_VALUE_BYTES = 1 << 16 };

static bool is_large_value(const dpm_datum *datum)
{
    const dpm_spec *spec = datum->spec;
    return spec->form == DPM_VALUE && spec->unit_bytes >= LARGE_VALUE_BYTES && !spec->is_urgent;
}

static dpm_inclusion introduce(const dpm_datum *datum)
{
    if (datum->spec->form == DPM_SHARE)
        return DPM_OMITTED;
    return datum->spec->form == DPM_VALUE && !is_large_value(datum) ? DPM_WHOLE : DPM_DESCRIBED;
}

typedef struct {
    dpm_move *move;
    bool is_joiner, has_leavers;
    const dpm_store *old; /* on a joiner, as the image gives it */
    dpm_store *store;
    dpm_array *arrays;
    size_t *places; /* in the new store, of each of those */
    int array_count;
} resize;

static void add_move(resize *plan, const dpm_datum *old, const dpm_split *from, const dpm_split *to)
{
    dpm_part part = {from, plan->is_joiner ? NULL : old->data, old->strides};
    plan->places[plan->array_count] = plan->store->count;
    plan->arrays[plan->array_count++] = (dpm_array){old->spec->unit_bytes, part, {.split = to}};
}

/* The members' own boxes stay put, to move once when they are declared again. */
static int add_empty_boxes(resize *plan, dpm_datum *datum)
{
    const dpm_split *old = datum->split;
    size_t box_bytes = (size_t)old->axis_count * sizeof(dpm_range);
    dpm_range *boxes = calloc((size_t)plan->move->new_size, box_bytes);
    if (!boxes)
        return dpm_no_memory();
    memcpy(boxes, old->boxes, (size_t)old->size * box_bytes);
    int status = dpm_split_into(plan->store, old->axes, old->axis_count, boxes,
                                plan->move->new_size, &datum->split);
    free(boxes);
    return status;
}

static int deal_rows(resize *plan, const dpm_datum *old, dpm_datum *datum)
{
    const dpm_move *move = plan->move;
    dpm_store *store = plan->store;
    size_t count = (size_t)move->size + (size_t)move->new_size;
    dpm_range *held = dpm_adopt(&store->heap, calloc(count, sizeof *held));
    if (!held)
        return dpm_no_memory();
    dpm_range *dealt = held + move->size;
    DPM_TRY(dpm_deal(move->comm, plan->is_joiner ? 0 : old->count, old->weights, move->new_size,
                     held, dealt));
    dpm_axis axis = {held[move->size - 1].stop, 0, 0};
    const dpm_split *from, *to;
    DPM_TRY(dpm_split_into(store, &axis, 1, held, move->old_size, &from));
    DPM_TRY(dpm_split_into(store, &axis, 1, dealt, move->new_size, &to));
    if (store->rank >= 0)
        datum->count = (size_t)(dealt[store->rank].stop - dealt[store->rank].start);
    add_move(plan, old, from, to);
    return DPM_OK;
}

static int plan_datum(resize *plan, const dpm_datum *old)
{
    const dpm_spec *spec = old->spec;
    dpm_store *store = plan->store;
    dpm_datum datum = {.spec = spec, .name = old->name};
    if (spec->form == DPM_SHARE || (spec->form == DPM_VALUE && !plan->is_joiner))
        return DPM_OK;
    if (spec->form == DPM_VALUE) {
        datum.count = 1;
    } else if ((old->stays || spec->has_boxes) && !plan->has_leavers) {
        datum = plan->is_joiner ? datum : *old;
        datum.split = old->split;
        if (spec->form == DPM_ARRAY)
            DPM_TRY(add_empty_boxes(plan, &datum));
    } else if (spec->form == DPM_ROWS) {
        DPM_TRY(deal_rows(plan, old, &datum));
    } else {
        const dpm_datum *last = store->count ? &store->data[store->count - 1] : NULL;
        if (last && last->spec == spec)
            datum.split = last->split;
        else
            DPM_TRY(dpm_split_evenly(store, spec, plan->move->new_size, &datum.split));
        add_move(plan, old, old->split, datum.split);
    }
    return dpm_add_datum(store, &datum);
}

/* Place 0 of the tree is the old rank 0, and the joiners follow it. */
static int pass_down(const dpm_move *move, void *data, size_t bytes)
{
    int shift = move->old_size - 1, count = move->size - shift;
    int place = move->rank ? move->rank - shift : 0, step = 1, status = DPM_OK;
    if (move->rank && place <= 0)
        return DPM_OK;
    while (step <= place)
        step *= 2;
    dpm_requests requests = {0};
    if (place) {
        int parent = place - step / 2;
        status = dpm_post(&requests, DPM_RECEIVE, data, bytes, parent ? parent + shift : 0,
                          DPM_TAG_MOVE, move->comm);
        status = status == DPM_OK ? dpm_requests_finish(&requests) : status;
    }
    for (; status == DPM_OK && step < count - place; step *= 2)
        status = dpm_post(&requests, DPM_SEND, data, bytes, place + step + shift, DPM_TAG_MOVE,
                          move->comm);
    status = status == DPM_OK ? dpm_requests_finish(&requests) : status;
    dpm_requests_free(&requests);
    return status;
}

static int carry_out(resize *plan, bool has_large_values)
{
    const dpm_store *old = plan->old;
    dpm_store *store = plan->store;
    for (size_t i = 0; i < old->count; i++)
        DPM_TRY(plan_datum(plan, &old->data[i]));
    int problem = store->rank >= 0 ? dpm_make_room(store) : DPM_OK;
    for (size_t i = 0; plan->is_joiner && i < old->count; i++) /* its two stores list the same */
        if (old->data[i].data && store->data[i].data)
            memcpy(store->data[i].data, old->data[i].data, old->data[i].spec->unit_bytes);
    for (int i = 0; i < plan->array_count; i++)
        plan->arrays[i].to.data = store->data[plan->places[i]].data;
    if (plan->array_count || has_large_values)
        DPM_TRY(dpm_move_arrays(plan->move, plan->arrays, plan->array_count, problem));
    const dpm_store *holder = plan->is_joiner ? store : old;
    for (size_t i = 0; has_large_values && i < holder->count; i++)
        if (is_large_value(&holder->data[i]))
            DPM_TRY(pass_down(plan->move, holder->data[i].data, holder->data[i].spec->unit_bytes));
    return problem;
}

/* Only the old rank 0's values count: the others' may be equal, and yet of another size. */
static int share_image(dpm_world *world, resize *plan, dpm_store *described, bool *has_large_values)
{
    const dpm_move *move = plan->move;
    dpm_bytes image = {0};
    struct {
        size_t image_bytes;
        bool has_large_values;
        dpm_save_pace saves;
    } facts = {.saves = dpm_export_pace(world)};
    if (move->rank == 0) {
        DPM_TRY(dpm_make_image(plan->old, 0, plan->old->count, introduce, &image));
        facts.image_bytes = image.size;
        for (size_t i = 0; i < plan->old->count; i++)
            facts.has_large_values |= is_large_value(&plan->old->data[i]);
    }
    int status = dpm_broadcast(&facts, sizeof facts, 0, move->comm);
    image = (dpm_bytes){
        dpm_adopt(&plan->store->heap, move->rank ? calloc(facts.image_bytes + 1, 1) : image.data),
        facts.image_bytes};
    DPM_TRY(status);
    DPM_TRY(image.data ? dpm_broadcast(image.data, image.size, 0, move->comm) : dpm_no_memory());
    *has_large_values = facts.has_large_values;
    if (!plan->is_joiner)
        return DPM_OK;
    dpm_import_pace(world, facts.saves);
    /* The specs must last as long as the new store. */
    described->heap = plan->store->heap;
    status = dpm_read_image(image, move->old_size, described);
    plan->store->heap = described->heap;
    plan->old = described;
    return status;
}

int dpm_move_store(dpm_world *world, const dpm_store *old, dpm_store *store)
{
    DPM_TRY(dpm_require_state(world, DPM_MOVING, "moving the data"));
    dpm_move *move = &world->move;
    resize plan = {.move = move,
                   .is_joiner = move->rank >= move->old_size,
                   .has_leavers = move->size > move->new_size,
                   .old = old,
                   .store = store};
    dpm_store described = {0};
    bool has_large_values = false;
    store->rank = world->rank;
    int status = move->size > move->old_size
                     ? share_image(world, &plan, &described, &has_large_values)
                     : DPM_OK;
    plan.arrays = malloc((plan.old->count + 1) * sizeof *plan.arrays);
    plan.places = malloc((plan.old->count + 1) * sizeof *plan.places);
    if (status == DPM_OK)
        status = plan.arrays && plan.places ? carry_out(&plan, has_large_values) : dpm_no_memory();
    free(plan.arrays);
    free(plan.places);
    free(described.data);
    return status;
}
