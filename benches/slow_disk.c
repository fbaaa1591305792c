// Models a slower disk for paging.py, which preloads it. It holds back the ends of the pager's
// reads: a read takes 80 microseconds to reach the disk, which serves one at a time, at
// SLOW_DISK_RATE bytes a second. It serves one pager, and never makes a read end sooner.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <linux/aio_abi.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>

enum { MOST_READS = 64 };
static const double LATENCY_SECONDS = 80e-6;

static long (*real_syscall)(long, ...);
// A ring, in the order of the reads' starts.
static struct { double due; int has_ended; struct io_event event; } reads[MOST_READS];
static unsigned first, end;
static double busy_until;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static long start_reads(long context, long count, struct iocb **requests) {
    double arrival = now() + LATENCY_SECONDS, rate = atof(getenv("SLOW_DISK_RATE"));
    count = real_syscall(SYS_io_submit, context, count, requests);
    for (long at = 0; at < count; at++, end++) {
        busy_until = (busy_until > arrival ? busy_until : arrival) + requests[at]->aio_nbytes / rate;
        reads[end % MOST_READS].due = busy_until;
        reads[end % MOST_READS].has_ended = 0;
        reads[end % MOST_READS].event.data = requests[at]->aio_data;
    }
    return count;
}

static long end_reads(long context, long fewest, struct io_event *out) {
    long count = 0;
    do {
        struct io_event events[MOST_READS];
        long ended = real_syscall(SYS_io_getevents, context, 0L, (long)MOST_READS, events, NULL);
        for (long at = 0; at < ended; at++)
            for (unsigned each = first; each != end; each++)
                if (reads[each % MOST_READS].event.data == events[at].data) {
                    reads[each % MOST_READS].event = events[at];
                    reads[each % MOST_READS].has_ended = 1;
                }
        while (first != end && reads[first % MOST_READS].has_ended
               && reads[first % MOST_READS].due <= now())
            out[count++] = reads[first++ % MOST_READS].event;
    } while (count < fewest);
    return count;
}

long syscall(long number, ...) {
    long a[6];
    va_list list;
    va_start(list, number);
    for (int at = 0; at < 6; at++) a[at] = va_arg(list, long);
    va_end(list);
    if (!real_syscall) real_syscall = dlsym(RTLD_NEXT, "syscall");
    if (number == SYS_io_submit) return start_reads(a[0], a[1], (struct iocb **)a[2]);
    if (number == SYS_io_getevents) return end_reads(a[0], a[1], (struct io_event *)a[3]);
    return real_syscall(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}
