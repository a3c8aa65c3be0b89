/* The store's parts that need no job: streaming boxes through channels, and choosing partners. */
#include "check.h"
#include "store/channel.h"
#include "store/guard.h"

#include <sys/socket.h>
#include <unistd.h>

typedef struct {
    dpm_channel channel;
    int socket;
    const char *key;
    const dpm_view *view;
} far_end;

static void *open_far_end(void *subject)
{
    far_end *end = subject;
    OK(dpm_open_channel(&end->channel, end->socket, end->key, true));
    return NULL;
}

static void *send_view(void *subject)
{
    far_end *end = subject;
    OK(dpm_stream_view(end->view, DPM_SEND, dpm_write_channel, &end->channel));
    shutdown(end->socket, SHUT_WR);
    return NULL;
}

static void connect_ends(const char *key, const char *far_key, dpm_channel *near, far_end *far)
{
    int sockets[2];
    pthread_t thread;
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0);
    *far = (far_end){.socket = sockets[1], .key = far_key};
    CHECK(pthread_create(&thread, NULL, open_far_end, far) == 0);
    OK(dpm_open_channel(near, sockets[0], key, false));
    pthread_join(thread, NULL);
}

static void close_ends(dpm_channel *near, far_end *far)
{
    close(near->socket);
    close(far->socket);
    dpm_close_channel(near);
    dpm_close_channel(&far->channel);
}

/* In C order, in Fortran's, padded, or with the last axis reversed. */
static void lay_out(const int64_t *shape, int layout, dpm_view *view)
{
    dpm_range box[3];
    ptrdiff_t strides[3], bytes = sizeof(double);
    for (int i = 0; i < 3; i++) {
        int axis = layout == 1 ? i : 2 - i;
        box[axis] = (dpm_range){0, shape[axis]};
        strides[axis] = bytes;
        bytes *= shape[axis] + (layout == 2 ? 2 : 0);
    }
    dpm_make_view(view, calloc((size_t)bytes, 1), sizeof(double), 3, box, strides);
    if (layout == 3) {
        view->first = (shape[2] - 1) * strides[2];
        view->strides[2] = -strides[2];
    }
}

static double *item(const dpm_view *view, int64_t index)
{
    char *place = view->data + view->first;
    for (int axis = 2; axis >= 0; index /= view->box[axis--].stop)
        place += index % view->box[axis].stop * view->strides[axis];
    return (double *)place;
}

static void what_is_sent_arrives(unsigned *seed)
{
    static const int64_t shapes[][3] = {{1, 1, 1},      {1, 5, 3},     {1, 1, 300001},
                                        {1, 2, 200003}, {700, 3, 101}, {1, 2, 140000}};
    const int64_t *shape = shapes[draw(seed, 6)], count = shape[0] * shape[1] * shape[2];
    const char *key = draw(seed, 2) ? "a key" : NULL;
    dpm_view source, target;
    lay_out(shape, draw(seed, 4), &source);
    lay_out(shape, draw(seed, 4), &target);
    for (int64_t i = 0; i < count; i++)
        *item(&source, i) = (double)i + 1;
    dpm_channel near;
    far_end far;
    pthread_t thread;
    connect_ends(key, key, &near, &far);
    far.view = &source;
    CHECK(pthread_create(&thread, NULL, send_view, &far) == 0);
    OK(dpm_stream_view(&target, DPM_RECEIVE, dpm_read_channel, &near));
    pthread_join(thread, NULL);
    for (int64_t i = 0; i < count; i++)
        CHECK(*item(&target, i) == (double)i + 1);
    FAILS(dpm_read_channel(&near, (char[1]){0}, 1), DPM_ERR_IO, "before it had passed on all");
    close_ends(&near, &far);
    free(source.data);
    free(target.data);
}

typedef enum { CHANGED, REPEATED, REFLECTED, OTHER_KEY, OVERLONG } harm;

static void nothing_can_be_read_or_tampered_with(harm done)
{
    dpm_channel near;
    far_end far;
    char secret[] = "a secret", sent[100], read[sizeof secret];
    connect_ends("a key", done == OTHER_KEY ? "another" : "a key", &near, &far);
    OK(dpm_write_channel(&near, secret, sizeof secret));
    ssize_t size = recv(far.socket, sent, sizeof sent, 0);
    CHECK(size > 0 && !memmem(sent, (size_t)size, "secret", 6));
    if (done == REPEATED) {
        CHECK(write(near.socket, sent, (size_t)size) == size);
        OK(dpm_read_channel(&far.channel, read, sizeof read));
        CHECK(strcmp(read, secret) == 0);
    }
    sent[6] ^= done == CHANGED;
    sent[3] ^= done == OVERLONG;
    CHECK(write(done == REFLECTED ? far.socket : near.socket, sent, (size_t)size) == size);
    FAILS(dpm_read_channel(done == REFLECTED ? &near : &far.channel, read, sizeof read), DPM_ERR_IO,
          "changed on its way");
    close_ends(&near, &far);
}

static void a_partner_is_on_another_host_if_there_is_one(unsigned *seed)
{
    static const char *const names[] = {"a", "b", "c"};
    const char *hosts[20];
    int count = 2 + draw(seed, 19), partners[20], loads[3] = {0}, copies[20] = {0}, most = 0;
    for (int rank = 0, kinds = 1 + draw(seed, 3); rank < count; rank++) {
        int host = draw(seed, kinds);
        hosts[rank] = names[host];
        most = ++loads[host] > most ? loads[host] : most;
    }
    OK(dpm_choose_partners(hosts, count, partners));
    for (int rank = 0; rank < count; rank++) {
        CHECK(partners[rank] != rank && (hosts[partners[rank]] != hosts[rank] || most == count));
        copies[partners[rank]]++;
    }
    for (int rank = 0; rank < count && (2 * most <= count || most == count); rank++)
        CHECK(copies[rank] == 1);
}

int main(void)
{
    unsigned seed = 1;
    for (int i = 0; i < 60; i++)
        what_is_sent_arrives(&seed);
    for (harm done = CHANGED; done <= OVERLONG; done++)
        nothing_can_be_read_or_tampered_with(done);
    for (int i = 0; i < 1000; i++)
        a_partner_is_on_another_host_if_there_is_one(&seed);
    puts("passed");
}
