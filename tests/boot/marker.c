// A library that a service's user plants. It only notes who has loaded it, as /run/markers/UID.
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

__attribute__((constructor)) static void leave_marker(void) {
    char path[64];
    snprintf(path, sizeof path, "/run/markers/%u", geteuid());
    close(open(path, O_CREAT | O_WRONLY, 0644));
}
