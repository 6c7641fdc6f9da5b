// Stands in for a libamdhip64.so that knows only the gfx1036 on the bus 0x15.

#include <stdio.h>
#include <string.h>

enum { NAME_SIZE = 256 };

int hipGetDeviceCount(int *count) {
    *count = 1;
    return 0;
}

int hipGetDeviceProperties(char *properties, int) {
    strcpy(properties + NAME_SIZE, "gfx1036");
    return 0;
}

int hipDeviceGetPCIBusId(char *text, int size, int) {
    snprintf(text, size, "0000:15:00.0");
    return 0;
}
