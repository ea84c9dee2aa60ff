/* A service that lives in its L3 cache: requests come at a fixed rate, and each walks one shared table.
 * Usage: service THREADS REQUESTS_A_SECOND WARM_UP_SECONDS SECONDS. It sets no affinity of its own. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { MAX_THREADS = 256, LINE = 64, TABLE_BYTES = 8 << 20, STEPS = 2000, WRITE_EVERY = 16 };

struct line { size_t next; atomic_long hits; char padding[LINE - sizeof(size_t) - sizeof(atomic_long)]; };

static struct line *table;
static long threads, rate, warm_up, measured; /* the last two count requests */
static double began, *latencies;

static double seconds(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void sleep_until(double when) {
    struct timespec time = {(time_t)when, (long)((when - (time_t)when) * 1e9)};
    while (seconds(CLOCK_MONOTONIC) < when - 1e-6) clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL);
}

/* Latency counts from when a request was due, so a thread that falls behind cannot hide it. */
static void *serve(void *first) {
    size_t at = (size_t)first * 499;
    for (long request = (long)first; request < warm_up + measured; request += threads) {
        double due = began + (double)request / rate;
        sleep_until(due);
        for (int step = 0; step < STEPS; step++) {
            at = table[at].next;
            if (step % WRITE_EVERY == 0) atomic_fetch_add(&table[at].hits, 1);
        }
        if (request >= warm_up) latencies[request - warm_up] = seconds(CLOCK_MONOTONIC) - due;
    }
    return NULL;
}

/* Links the lines in one random cycle, which no prefetcher can follow. */
static void fill_table(size_t lines) {
    for (size_t i = 0; i < lines; i++) table[i] = (struct line){.next = i};
    for (size_t i = lines - 1; i > 0; i--) {
        size_t j = random() % i, next = table[i].next;
        table[i].next = table[j].next;
        table[j].next = next;
    }
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static int allowed_cpus(void) {
    enum { MOST = 8192 };
    cpu_set_t *cpus = CPU_ALLOC(MOST);
    size_t size = CPU_ALLOC_SIZE(MOST);
    int count = cpus && !sched_getaffinity(0, size, cpus) ? CPU_COUNT_S(size, cpus) : 0;
    CPU_FREE(cpus);
    return count;
}

int main(int argc, char **argv) {
    if (argc == 5) {
        threads = atoi(argv[1]);
        rate = atoi(argv[2]);
        warm_up = rate * atoi(argv[3]);
        measured = rate * atoi(argv[4]);
    }
    if (threads < 1 || threads > MAX_THREADS || rate < 1 || warm_up < 0 || measured < 1) {
        fprintf(stderr, "usage: service THREADS REQUESTS_A_SECOND WARM_UP_SECONDS SECONDS\n");
        return 2;
    }
    if (!(table = aligned_alloc(LINE, TABLE_BYTES)) || !(latencies = calloc(measured, sizeof *latencies))) {
        perror("service");
        return 1;
    }
    fill_table(TABLE_BYTES / LINE);

    pthread_t workers[MAX_THREADS];
    began = seconds(CLOCK_MONOTONIC);
    for (long i = 0; i < threads; i++)
        if (pthread_create(&workers[i], NULL, serve, (void *)i)) {
            fputs("service: cannot start a thread\n", stderr);
            return 1;
        }
    sleep_until(began + (double)warm_up / rate);
    double used = -seconds(CLOCK_PROCESS_CPUTIME_ID);
    sleep_until(began + (warm_up + measured / 2.0) / rate);
    int cpus = allowed_cpus();
    for (long i = 0; i < threads; i++) pthread_join(workers[i], NULL);
    used += seconds(CLOCK_PROCESS_CPUTIME_ID);

    qsort(latencies, measured, sizeof *latencies, ascending);
    printf("%4d CPUs allowed %8.1f us of CPU a request %8.0f us at p50 %8.0f us at p99\n", cpus,
           1e6 * used / measured, 1e6 * latencies[measured / 2], 1e6 * latencies[measured * 99 / 100]);
    return 0;
}
