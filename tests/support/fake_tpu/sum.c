/* An all-reduce among processes, which XLA's CPU device runs as a custom call. */

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* Connected sockets: in the hub, one to each other process; in the others, one to the hub. */
int lines[64], line_count, is_hub;

static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;

/* As on real chips, the collective never ends if a member has died. */
static void transfer(int line, void *data, size_t size, int is_sending) {
    for (char *rest = data; size;) {
        ssize_t done = is_sending ? send(line, rest, size, MSG_NOSIGNAL) : recv(line, rest, size, 0);
        if (done > 0) {
            rest += done;
            size -= done;
        } else {
            usleep(10000);
        }
    }
}

/* The operands are a count, and so many floats. */
void sum_over_processes(float *total, const void **operands) {
    int count = *(const int *)operands[0];
    size_t size = count * sizeof(float);
    pthread_mutex_lock(&one_at_a_time);
    memmove(total, operands[1], size);
    if (is_hub) {
        float *theirs = malloc(size);
        for (int i = 0; i < line_count; i++) {
            int their_count;
            transfer(lines[i], &their_count, sizeof their_count, 0);
            if (their_count != count) abort(); /* They are in different collectives. */
            transfer(lines[i], theirs, size, 0);
            for (int j = 0; j < count; j++) total[j] += theirs[j];
        }
        free(theirs);
        for (int i = 0; i < line_count; i++) transfer(lines[i], total, size, 1);
    } else {
        transfer(lines[0], &count, sizeof count, 1);
        transfer(lines[0], total, size, 1);
        transfer(lines[0], total, size, 0);
    }
    pthread_mutex_unlock(&one_at_a_time);
}
