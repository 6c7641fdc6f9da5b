// A loader of a later OpenCL than any packaged one. Like Khronos' of 2026 it knows ICD 2.0, and
// builds its own table for a tagged driver. It has only the calls that the tests make.
// With -DHAS_LAYERS it starts the first layer of OPENCL_LAYERS.

#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TAG 0x4F50454E434C3331
enum { PLATFORM_IDS = 0, PLATFORM_INFO = 1, DEVICE_IDS = 2, DEVICE_INFO = 3, SECOND_TAG = 31 };
enum { OF_OPENCL_3_1 = 149, OF_THE_FUTURE = 151, SLOTS, MOST_PLATFORMS = 8 };

// Every argument goes as one machine word, as the 64-bit calling conventions allow.
typedef uintptr_t word;
typedef word (*function)(word, word, word, word, word);
struct object {
    function *table, *loaders_table;
};

static const char *const NAMES[SLOTS] = {
    [PLATFORM_INFO] = "clGetPlatformInfo",
    [DEVICE_IDS] = "clGetDeviceIDs",
    [DEVICE_INFO] = "clGetDeviceInfo",
    [OF_OPENCL_3_1] = "clGetKernelSuggestedLocalWorkSize",
    [OF_THE_FUTURE] = "clFunctionOfTheFuture",
};

static struct object *platforms[MOST_PLATFORMS];
static uint32_t platform_count;
static function first_layer[SLOTS];

static word unsupported(word, word, word, word, word) {
    return -59;
}

static function function_of(word handle, int slot) {
    const struct object *object = (struct object *)handle;
    return ((word)object->table[0] == TAG ? object->loaders_table : object->table)[slot];
}

static word platform_ids(word room, word list, word count, word, word) {
    uint32_t fitting = (uint32_t)room < platform_count ? (uint32_t)room : platform_count;
    if (list)
        memcpy((void *)list, platforms, fitting * sizeof *platforms);
    if (count)
        *(uint32_t *)count = platform_count;
    return platform_count ? 0 : -1001;
}

static word platform_info(word platform, word name, word room, word value, word size) {
    return platform ? function_of(platform, PLATFORM_INFO)(platform, name, room, value, size)
                    : (word)-32;
}

static word device_ids(word platform, word type, word room, word list, word count) {
    return platform ? function_of(platform, DEVICE_IDS)(platform, type, room, list, count)
                    : (word)-32;
}

static function extension(function get_address, const char *name) {
    return (function)get_address((word)name, 0, 0, 0, 0);
}

static void build_table(struct object *platform, function get_address) {
    function by_name = extension(get_address, "clIcdGetFunctionAddressForPlatformKHR");
    function *table = calloc(SLOTS, sizeof *table);
    if (!table)
        abort();
    for (int slot = 0; slot < SLOTS; slot++) {
        word own = NAMES[slot] ? by_name((word)platform, (word)NAMES[slot], 0, 0, 0) : 0;
        table[slot] = own ? (function)own : unsupported;
    }
    extension(get_address, "clIcdSetPlatformDispatchDataKHR")((word)platform, (word)table, 0, 0, 0);
}

static void add_driver(const char *library) {
    function get_address = dlsym(dlopen(library, RTLD_NOW), "clGetExtensionFunctionAddress");
    struct object *found[MOST_PLATFORMS];
    uint32_t count = 0;
    function get_ids = extension(get_address, "clIcdGetPlatformIDsKHR");
    get_ids(MOST_PLATFORMS, (word)found, (word)&count, 0, 0);
    for (uint32_t nth = 0; nth < count; nth++) {
        const function *table = found[nth]->table;
        if ((word)table[0] == TAG && (word)table[SECOND_TAG] != TAG)
            continue;
        if ((word)table[0] == TAG)
            build_table(found[nth], get_address);
        platforms[platform_count++] = found[nth];
    }
}

static void add_drivers(const char *vendors) {
    DIR *directory = opendir(vendors);
    for (const struct dirent *entry; (entry = readdir(directory));) {
        char path[4096], library[4096];
        snprintf(path, sizeof path, "%s/%s", vendors, entry->d_name);
        FILE *file = fopen(path, "r");
        if (fscanf(file, "%4095s", library) == 1)
            add_driver(library);
        fclose(file);
    }
    closedir(directory);
}

static void start(void) {
    const char *vendors = getenv("OCL_ICD_VENDORS");
    add_drivers(vendors ? vendors : "/etc/OpenCL/vendors");
    for (int slot = 0; slot < SLOTS; slot++)
        first_layer[slot] = unsupported;
    first_layer[PLATFORM_IDS] = platform_ids;
    first_layer[PLATFORM_INFO] = platform_info;
    first_layer[DEVICE_IDS] = device_ids;
#ifdef HAS_LAYERS
    const char *layer = getenv("OPENCL_LAYERS");
    if (!layer)
        return;
    function init = dlsym(dlopen(layer, RTLD_NOW), "clInitLayerWithProperties"), *table = NULL;
    uint32_t length = 0;
    init(SLOTS, (word)first_layer, (word)&length, (word)&table, 0);
    for (uint32_t slot = 0; slot < length; slot++)
        if (table[slot])
            first_layer[slot] = table[slot];
#endif
}

static function through_layers(int slot) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    return first_layer[slot];
}

#define EXPORT(name, target)                                                                       \
    word name(word a, word b, word c, word d, word e) {                                            \
        return (target)(a, b, c, d, e);                                                            \
    }

EXPORT(clGetPlatformIDs, through_layers(PLATFORM_IDS))
EXPORT(clGetPlatformInfo, through_layers(PLATFORM_INFO))
EXPORT(clGetDeviceIDs, through_layers(DEVICE_IDS))
EXPORT(clGetDeviceInfo, function_of(a, DEVICE_INFO))
EXPORT(clGetKernelSuggestedLocalWorkSize, function_of(a, OF_OPENCL_3_1))
EXPORT(clFunctionOfTheFuture, function_of(a, OF_THE_FUTURE))
