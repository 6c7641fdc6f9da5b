// Stands in for libcuda.so.1, with GPUs on the buses 0x42 and 0x41, in that order. Every byte of a
// GPU's UUID is its bus. Of CUDA_VISIBLE_DEVICES it understands one index, or one MIG instance,
// which is on the first GPU. FAKE_STATUS is what it answers to a start.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *visible(void) {
    return getenv("CUDA_VISIBLE_DEVICES");
}

int cuInit(unsigned) {
    const char *status = getenv("FAKE_STATUS");
    return status ? atoi(status) : 0;
}

int cuGetErrorString(int, const char **text) {
    *text = "the versions differ";
    return 0;
}

int cuDeviceGetCount(int *count) {
    *count = visible() ? 1 : 2;
    return 0;
}

int cuDeviceGet(int *bus, int number) {
    *bus = 0x42 - (visible() ? atoi(visible()) : number);
    return 0;
}

int cuDeviceGetUuid(char *uuid, int bus) {
    memset(uuid, bus, 16);
    return 0;
}

int cuDeviceGetPCIBusId(char *text, int size, int bus) {
    snprintf(text, size, "0000:%02X:00.0", bus);
    return 0;
}
