/* A target for libFuzzer: whatever comes on a link, the core takes it as frames or refuses it.
 * Built without libFuzzer, it takes the inputs as files, and prints the frames and the end of each.
 */
#include "check.h"
#include "link/link.h"
#include "store/private.h"

#include <sys/socket.h>
#include <unistd.h>

enum { MOST_BYTES = 1 << 16 }; /* which a socket holds */

static int count_frames(dpm_bytes input)
{
    int pair[2], count = 0;
    dpm_link *link;
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
    CHECK(write(pair[0], input.data, input.size) == (ssize_t)input.size);
    close(pair[0]);
    OK(dpm_open_link(pair[1], pair[1], &link));
    close(pair[1]);
    for (int id = DPM_FIRST_FREE_ID; id >= 0; id--) {
        for (dpm_frame frame; dpm_await_frame(link, id, -1, false, &frame) == DPM_OK; count++) {
            CHECK(DPM_ID_BYTES + strlen(frame.topic) + frame.json.size + frame.data.size + 2 ==
                  frame.whole.size);
            CHECK(dpm_frame_number(&frame, "size", 0) >= -2);
            free(dpm_frame_text(&frame, "hosts"));
            free(frame.whole.data);
        }
    }
    dpm_free_link(link);
    return count;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    count_frames((dpm_bytes){(void *)data, size < MOST_BYTES ? size : MOST_BYTES});
    return 0;
}

#ifndef WITH_LIBFUZZER
int main(int argc, char **argv)
{
    for (int i = 1; i < argc; i++) {
        dpm_bytes input;
        OK(dpm_read_file(".", argv[i], MOST_BYTES, &input));
        int count = count_frames(input);
        printf("%d %s\n", count, dpm_error_message());
        free(input.data);
    }
}
#endif
