/* Between hosts, a channel is frames of AES-GCM, each after its length. Their numbers are the
 * nonces, and are not sent. Each direction has a key that depends on a fresh salt from both ends.
 * So no frame can be changed, dropped, repeated or taken from another connection. */
#include "store/channel.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

enum {
    PIPE_BYTES = 1 << 20,
    FRAME_BYTES = 1
        << 18, /* so that a frame stays in the cache between the cipher and the socket */
    LENGTH_BYTES = sizeof(uint32_t),
    TAG_BYTES = 16,
    SALT_BYTES = 33,
    GET_TAG = 0x10, /* OpenSSL's names have EVP_CTRL_GCM_ in front */
    SET_TAG = 0x11
};

/* OpenSSL's, loaded only by a job that needs it, so that a build needs no more than MPI. */
static struct {
    void *(*new_cipher)(void);
    void (*free_cipher)(void *);
    const void *(*aes_gcm)(void), *(*sha256)(void);
    int (*begin)(void *, const void *, void *, const unsigned char *, const unsigned char *, int);
    int (*update)(void *, unsigned char *, int *, const unsigned char *, int);
    int (*end)(void *, unsigned char *, int *);
    int (*control)(void *, int, int, void *);
    unsigned char *(*hmac)(const void *, const void *, int, const void *, size_t, unsigned char *,
                           unsigned *);
} crypto;

static void load_crypto(void)
{
    static const char *const files[] = {"libcrypto.so.3", "libcrypto.so.4", "libcrypto.so.1.1"};
    static const char *const names[] = {
        "EVP_CIPHER_CTX_new", "EVP_CIPHER_CTX_free", "EVP_aes_256_gcm",
        "EVP_sha256",         "EVP_CipherInit_ex",   "EVP_CipherUpdate",
        "EVP_CipherFinal_ex", "EVP_CIPHER_CTX_ctrl", "HMAC"};
    void *library = NULL, *found[sizeof names / sizeof *names];
    _Static_assert(sizeof found == sizeof crypto, "a name for each function");
    for (size_t i = 0; i < sizeof files / sizeof *files && !library; i++)
        library = dlopen(files[i], RTLD_NOW);
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        found[i] = library ? dlsym(library, names[i]) : NULL;
        if (!found[i])
            return;
    }
    memcpy(&crypto, found, sizeof crypto);
}

static void *make_cipher(const char *key, const void *salts, size_t salt_bytes, bool encrypts)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_crypto);
    unsigned char derived[32];
    void *cipher = crypto.hmac ? crypto.new_cipher() : NULL;
    if (cipher &&
        crypto.hmac(crypto.sha256(), key, (int)strlen(key), salts, salt_bytes, derived, NULL) &&
        crypto.begin(cipher, crypto.aes_gcm(), NULL, derived, NULL, encrypts))
        return cipher;
    if (cipher)
        crypto.free_cipher(cipher);
    return NULL;
}

void dpm_prepare_cipher(void)
{
    dpm_close_channel(
        &(dpm_channel){.ciphers = {make_cipher("any key will do here", "", 0, true)}});
}

void dpm_limit_waits(int socket, int seconds)
{
    struct timeval span = {.tv_sec = seconds};
    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &span, sizeof span);
    setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &span, sizeof span);
}

static int broken_off(void)
{
    return dpm_fail(DPM_ERR_IO, "the old launch has ended before it had passed on all its data");
}

static int pass_all(int socket, dpm_direction direction, void *data, size_t size)
{
    for (char *rest = data, *end = rest + size; rest < end;) {
        ssize_t count = direction == DPM_SEND
                            ? send(socket, rest, (size_t)(end - rest), MSG_NOSIGNAL)
                            : recv(socket, rest, (size_t)(end - rest), MSG_WAITALL);
        if (count == 0 || (count < 0 && errno != EINTR))
            return broken_off();
        rest += count > 0 ? count : 0;
    }
    return DPM_OK;
}

int dpm_open_channel(dpm_channel *channel, int socket, const char *key, bool is_server)
{
    *channel = (dpm_channel){.socket = socket};
    if (!key) {
        struct ucred peer;
        int status = getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
        return status == 0 && peer.uid == geteuid()
                   ? DPM_OK
                   : dpm_fail(DPM_ERR_IO, "the other end belongs to another user");
    }
    char salts[2][SALT_BYTES], seed[1 + sizeof salts]; /* the server's first */
    dpm_make_token(salts[!is_server], SALT_BYTES);
    DPM_TRY(pass_all(socket, DPM_SEND, salts[!is_server], SALT_BYTES));
    DPM_TRY(pass_all(socket, DPM_RECEIVE, salts[is_server], SALT_BYTES));
    memcpy(seed + 1, salts, sizeof salts);
    for (dpm_direction side = DPM_SEND; side <= DPM_RECEIVE; side++) {
        seed[0] = (char)(is_server == (side == DPM_SEND));
        channel->ciphers[side] = make_cipher(key, seed, sizeof seed, side == DPM_SEND);
        if (!channel->ciphers[side])
            return dpm_fail(DPM_ERR_IO, "a handover between hosts needs OpenSSL's libcrypto");
    }
    channel->frame = malloc(2 * (size_t)(LENGTH_BYTES + FRAME_BYTES + TAG_BYTES));
    return channel->frame ? DPM_OK : dpm_no_memory();
}

void dpm_close_channel(dpm_channel *channel)
{
    for (dpm_direction side = DPM_SEND; side <= DPM_RECEIVE; side++)
        if (channel->ciphers[side])
            crypto.free_cipher(channel->ciphers[side]);
    free(channel->frame);
    *channel = (dpm_channel){.socket = -1};
}

/* Returns whether the tag was made, or was right. */
static bool apply_cipher(dpm_channel *channel, dpm_direction side, const unsigned char *from,
                         unsigned char *to, uint32_t length, unsigned char *tag)
{
    void *cipher = channel->ciphers[side];
    uint64_t nonce[2] = {++channel->numbers[side], 0};
    int count;
    return crypto.begin(cipher, NULL, NULL, NULL, (unsigned char *)nonce, -1) &&
           crypto.update(cipher, to, &count, from, (int)length) &&
           (side == DPM_SEND || crypto.control(cipher, SET_TAG, TAG_BYTES, tag)) &&
           crypto.end(cipher, to, &count) &&
           (side == DPM_RECEIVE || crypto.control(cipher, GET_TAG, TAG_BYTES, tag));
}

/* Have the socket refer to the pages, which spares a copy. A sandbox may forbid it. */
static int lend(int socket, char **data, size_t *size)
{
    int ends[2], status = DPM_OK;
    if (pipe2(ends, O_CLOEXEC) != 0)
        return DPM_OK;
    fcntl(ends[1], F_SETPIPE_SZ, PIPE_BYTES);
    for (ssize_t count; status == DPM_OK && *size &&
                        (count = vmsplice(ends[1], &(struct iovec){*data, *size}, 1, 0)) > 0;) {
        *data += count;
        *size -= (size_t)count;
        for (ssize_t passed; count > 0 && status == DPM_OK; count -= passed) {
            passed = splice(ends[0], NULL, socket, NULL, (size_t)count, 0);
            status = passed > 0 ? DPM_OK : broken_off();
        }
    }
    close(ends[0]);
    close(ends[1]);
    return status;
}

int dpm_write_channel(void *subject, void *data, size_t size)
{
    dpm_channel *channel = subject;
    char *rest = data;
    if (!channel->frame) {
        DPM_TRY(size > PIPE_BYTES ? lend(channel->socket, &rest, &size) : DPM_OK);
        return pass_all(channel->socket, DPM_SEND, rest, size);
    }
    unsigned char *frame = channel->frame + LENGTH_BYTES + FRAME_BYTES + TAG_BYTES;
    for (uint32_t length; size > 0; size -= length, rest += length) {
        length = size < FRAME_BYTES ? (uint32_t)size : FRAME_BYTES;
        unsigned char *sealed =
            (unsigned char *)memcpy(frame, &length, LENGTH_BYTES) + LENGTH_BYTES;
        if (!apply_cipher(channel, DPM_SEND, (unsigned char *)rest, sealed, length,
                          sealed + length))
            return dpm_fail(DPM_ERR_IO, "the data of the handover could not be encrypted");
        DPM_TRY(pass_all(channel->socket, DPM_SEND, frame, LENGTH_BYTES + length + TAG_BYTES));
    }
    return DPM_OK;
}

/* Its content goes to the target if it fits, and is otherwise left unread. */
static int receive_frame(dpm_channel *channel, unsigned char *target, size_t room, size_t *count)
{
    uint32_t length;
    unsigned char *frame = channel->frame;
    DPM_TRY(pass_all(channel->socket, DPM_RECEIVE, &length, LENGTH_BYTES));
    bool fits = length <= room, is_sound = length <= FRAME_BYTES;
    DPM_TRY(is_sound ? pass_all(channel->socket, DPM_RECEIVE, frame, length + TAG_BYTES) : DPM_OK);
    if (!is_sound ||
        !apply_cipher(channel, DPM_RECEIVE, frame, fits ? target : frame, length, frame + length))
        return dpm_fail(DPM_ERR_IO, "the data of the handover was changed on its way");
    channel->unread_at = 0;
    channel->unread = fits ? 0 : length;
    *count = fits ? length : 0;
    return DPM_OK;
}

int dpm_read_channel(void *subject, void *data, size_t size)
{
    dpm_channel *channel = subject;
    if (!channel->frame)
        return pass_all(channel->socket, DPM_RECEIVE, data, size);
    for (unsigned char *to = data, *end = to + size; to < end;) {
        size_t room = (size_t)(end - to), count = room < channel->unread ? room : channel->unread;
        memcpy(to, channel->frame + channel->unread_at, count);
        channel->unread_at += count;
        channel->unread -= count;
        if (count == 0)
            DPM_TRY(receive_frame(channel, to, room, &count));
        to += count;
    }
    return DPM_OK;
}
