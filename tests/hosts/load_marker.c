/* A library that appends to /tmp/loaded who has loaded it: the user's id, its
 * own path, and the program's first argument. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>

static const char log_path[] = "/tmp/loaded";

__attribute__((constructor)) static void note_load(int argc, char **argv) {
    Dl_info own;
    FILE *log = fopen(log_path, "a");
    if (!log) {
        return;
    }
    if (dladdr(log_path, &own)) {
        fprintf(log, "%u %s %s\n", geteuid(), own.dli_fname, argc > 1 ? argv[1] : "");
    }
    fclose(log);
}
