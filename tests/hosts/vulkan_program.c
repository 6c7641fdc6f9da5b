// Takes the steps that its arguments name, and prints a line for each. A GPU is shown by the first
// word of its name. `1.0`, `name=NAME` and `engine=NAME` print nothing, and shape later instances.

#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <vulkan/vulkan.h>

enum { MOST_GPUS = 8, THREADS = 8, ROUNDS = 10, LINE = 512 };

static VkApplicationInfo application = {.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                        .apiVersion = VK_API_VERSION_1_1};

static void succeed(VkResult result) {
    assert(result == VK_SUCCESS);
}

static VkInstance create(const char *extension) {
    VkInstanceCreateInfo request = {.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                    .pApplicationInfo = &application,
                                    .enabledExtensionCount = extension != NULL,
                                    .ppEnabledExtensionNames = &extension};
    VkInstance instance;
    succeed(vkCreateInstance(&request, NULL, &instance));
    return instance;
}

static void add_name(char *line, const char *before, VkPhysicalDevice gpu) {
    VkPhysicalDeviceProperties properties;
    vkGetPhysicalDeviceProperties(gpu, &properties);
    const char *name = properties.deviceName;
    sprintf(strchr(line, 0), "%s%.*s", *line ? before : "", (int)strcspn(name, " "), name);
}

// With a `room` of 0 it asks for the count first. Dots follow a list that is incomplete.
static void add_devices(char *line, VkInstance instance, uint32_t room) {
    VkPhysicalDevice gpus[MOST_GPUS + 1] = {0};
    uint32_t count = room;
    if (!room && vkEnumeratePhysicalDevices(instance, &count, NULL) != VK_SUCCESS) {
        strcat(line, "none");
        return;
    }
    uint32_t counted = count;
    VkResult result = vkEnumeratePhysicalDevices(instance, &count, gpus);
    assert(result >= VK_SUCCESS && !gpus[count] && (room || count == counted));
    for (uint32_t nth = 0; nth < count; nth++)
        add_name(line, " ", gpus[nth]);
    strcat(line, result == VK_INCOMPLETE ? "..." : "");
}

static void print_devices(uint32_t room) {
    char line[LINE] = "";
    VkInstance instance = create(NULL);
    add_devices(line, instance, room);
    vkDestroyInstance(instance, NULL);
    puts(line);
}

// A plus joins a group's GPUs, and a star marks one that can allocate on a subset of them.
static void print_groups(uint32_t room) {
    int is_old = application.apiVersion == VK_API_VERSION_1_0;
    VkInstance instance = create(is_old ? VK_KHR_DEVICE_GROUP_CREATION_EXTENSION_NAME : NULL);
    PFN_vkEnumeratePhysicalDeviceGroups list =
        (void *)vkGetInstanceProcAddr(instance, is_old ? "vkEnumeratePhysicalDeviceGroupsKHR"
                                                       : "vkEnumeratePhysicalDeviceGroups");
    VkPhysicalDeviceGroupProperties groups[MOST_GPUS + 1] = {0};
    for (int nth = 0; nth <= MOST_GPUS; nth++)
        groups[nth].sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_GROUP_PROPERTIES;
    uint32_t count = room;
    if (!room)
        succeed(list(instance, &count, NULL));
    VkResult result = list(instance, &count, groups);
    assert(result >= VK_SUCCESS && !groups[count].physicalDeviceCount);
    char line[LINE] = "";
    for (const VkPhysicalDeviceGroupProperties *group = groups; group < groups + count; group++) {
        for (uint32_t nth = 0; nth < group->physicalDeviceCount; nth++)
            add_name(line, nth ? "+" : " ", group->physicalDevices[nth]);
        strcat(line, group->subsetAllocation ? "*" : "");
    }
    vkDestroyInstance(instance, NULL);
    printf("%s%s\n", line, result == VK_INCOMPLETE ? "..." : "");
}

static VkInstance kept;
static pthread_barrier_t start;

static void *race(void *first_line) {
    pthread_barrier_wait(&start);
    for (int round = 0; round < ROUNDS; round++) {
        char line[LINE] = "";
        VkInstance own = create(NULL);
        add_devices(line, kept && round % 2 ? kept : own, 0);
        vkDestroyInstance(own, NULL);
        if (!round)
            strcpy(first_line, line);
        assert(!strcmp(first_line, line));
    }
    return NULL;
}

// All threads must get the same list every time, from their own instances and from the kept one.
static void print_after_race(void) {
    pthread_t threads[THREADS];
    char lines[THREADS][LINE];
    pthread_barrier_init(&start, NULL, THREADS);
    for (int nth = 0; nth < THREADS; nth++)
        pthread_create(&threads[nth], NULL, race, lines[nth]);
    for (int nth = 0; nth < THREADS; nth++) {
        pthread_join(threads[nth], NULL);
        assert(!strcmp(lines[0], lines[nth]));
    }
    pthread_barrier_destroy(&start);
    puts(lines[0]);
}

static void take_step(const char *step) {
    char line[LINE] = "";
    unsigned room = 0;
    if (!strcmp(step, "1.0"))
        application.apiVersion = VK_API_VERSION_1_0;
    else if (!strncmp(step, "name=", 5))
        application.pApplicationName = step + 5;
    else if (!strncmp(step, "engine=", 7))
        application.pEngineName = step + 7;
    else if (!strcmp(step, "devices") || sscanf(step, "devices:%u", &room) == 1)
        print_devices(room);
    else if (!strcmp(step, "groups") || sscanf(step, "groups:%u", &room) == 1)
        print_groups(room);
    else if (!strcmp(step, "keep"))
        kept = create(NULL);
    else if (!strcmp(step, "kept"))
        add_devices(line, kept, 0), puts(line);
    else if (!strcmp(step, "race"))
        print_after_race();
    else if (!strcmp(step, "library"))
        puts(dlopen("libclsteer.so", RTLD_NOW | RTLD_NOLOAD) ? "loaded" : "absent");
    else
        assert(!"there is no such step");
}

int main(int count, char **steps) {
    for (int nth = 1; nth < count; nth++)
        take_step(steps[nth]);
    vkDestroyInstance(kept, NULL);
    return 0;
}
