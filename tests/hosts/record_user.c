/* A library that appends the effective user of each process that loads it to /tmp/loaded. */
#include <stdio.h>
#include <unistd.h>

__attribute__((constructor)) static void record(void) {
    FILE *log = fopen("/tmp/loaded", "a");
    if (log) {
        fprintf(log, "%u\n", (unsigned)geteuid());
        fclose(log);
    }
}
