// Preloaded into a program under qemu-aarch64, for two things that qemu lacks. It starts the
// program's children under qemu too, so that the machine needs no binfmt handler; they must be
// named by their paths. And it has the calls with which the simulator's interpreter reaches memory.

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

static const char QEMU[] = "/usr/bin/qemu-aarch64";

// The caller frees the line. qemu is told the real path, as `/proc/self/exe` would be its own.
static char **under_qemu(const char *program, char *const arguments[], char path[PATH_MAX]) {
    size_t count = 0;
    while (arguments[count])
        count++;
    char **line = realpath(program, path) ? calloc(count + 4, sizeof *line) : NULL;
    if (line) {
        memcpy(line, (const char *[]){QEMU, "-0", arguments[0], path}, 4 * sizeof *line);
        memcpy(line + 4, arguments + 1, count * sizeof *line);
    }
    return line;
}

int execvp(const char *program, char *const arguments[]) {
    char path[PATH_MAX];
    char **line = under_qemu(program, arguments, path);
    if (line)
        execv(QEMU, line);
    free(line);
    return -1;
}

int posix_spawnp(pid_t *child, const char *program, const posix_spawn_file_actions_t *actions,
                 const posix_spawnattr_t *attributes, char *const arguments[],
                 char *const environment[]) {
    char path[PATH_MAX];
    char **line = under_qemu(program, arguments, path);
    int error = line ? posix_spawn(child, QEMU, actions, attributes, line, environment) : errno;
    free(line);
    return error;
}

// Through a pipe, so that a bad address gives an error and no signal. The interpreter moves one
// small piece of its own process at a time.
static ssize_t copy(const struct iovec *to, const struct iovec *from) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC))
        return -1;
    ssize_t size = writev(ends[1], from, 1);
    if (size > 0)
        size = readv(ends[0], to, 1);
    close(ends[0]);
    close(ends[1]);
    return size;
}

ssize_t process_vm_readv(pid_t, const struct iovec *ours, unsigned long, const struct iovec *theirs,
                         unsigned long, unsigned long) {
    return copy(ours, theirs);
}

ssize_t process_vm_writev(pid_t, const struct iovec *ours, unsigned long,
                          const struct iovec *theirs, unsigned long, unsigned long) {
    return copy(theirs, ours);
}
