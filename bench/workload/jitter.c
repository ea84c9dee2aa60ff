/* How long each of this container's CPUs is taken from a thread that only reads the clock.
 * Usage: jitter [SECONDS]. It pins one thread to each CPU, as a program on an isolated partition must. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { STEPS = 3 };
static const long LONGER_THAN[STEPS] = {2000, 10000, 100000}; /* nanoseconds */

struct probe { pthread_t thread; int cpu; long gaps[STEPS], longest, lost; };

static long duration;

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000L + time.tv_nsec;
}

/* Counts on its own stack, so that no two threads write one cache line. */
static void *watch(void *argument) {
    struct probe own = {0}, *probe = argument;
    for (long before = now(), end = before + duration, after; before < end; before = after) {
        long gap = (after = now()) - before;
        for (int i = 0; i < STEPS; i++) own.gaps[i] += gap > LONGER_THAN[i];
        if (gap > LONGER_THAN[0]) own.lost += gap;
        if (gap > own.longest) own.longest = gap;
    }
    for (int i = 0; i < STEPS; i++) probe->gaps[i] = own.gaps[i];
    probe->longest = own.longest;
    probe->lost = own.lost;
    return NULL;
}

static int start(struct probe *probe, int cpu) {
    cpu_set_t one;
    pthread_attr_t attributes;
    CPU_ZERO(&one);
    CPU_SET(probe->cpu = cpu, &one);
    return pthread_attr_init(&attributes) || pthread_attr_setaffinity_np(&attributes, sizeof one, &one) ||
           pthread_create(&probe->thread, &attributes, watch, probe);
}

int main(int argc, char **argv) {
    static struct probe probes[CPU_SETSIZE];
    cpu_set_t allowed;
    int count = 0;
    duration = (argc > 1 ? atof(argv[1]) : 30) * 1e9;
    if (duration <= 0 || sched_getaffinity(0, sizeof allowed, &allowed)) {
        fprintf(stderr, "usage: jitter [SECONDS], on a machine of up to %d CPUs\n", CPU_SETSIZE);
        return 2;
    }
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed) && start(&probes[count++], cpu)) {
            fputs("jitter: cannot start a thread\n", stderr);
            return 1;
        }
    printf("%5s %10s %10s %10s %14s %10s\n", "CPU", ">2 us", ">10 us", ">100 us", "longest (us)", "lost (%)");
    for (struct probe *p = probes; p < probes + count; p++) {
        pthread_join(p->thread, NULL);
        printf("%5d %10ld %10ld %10ld %14.1f %10.4f\n", p->cpu, p->gaps[0], p->gaps[1], p->gaps[2], p->longest / 1e3,
               100.0 * p->lost / duration);
    }
    return 0;
}
