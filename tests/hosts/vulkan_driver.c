// A Vulkan driver whose GPUs can only be listed. FAKE_GPUS has each one's device id and bus in
// hexadecimal, as in `164e@15,744c@03+744c@43`, where a plus joins GPUs into a group. The bus is
// also a GPU's name and each byte of its UUID, and one on bus ff tells no address. A 2330 is
// NVIDIA's and the rest are AMD's. Only a 164e is integrated.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vk_icd.h>

enum { MOST_GPUS = 8, NO_ADDRESS = 0xff };

struct gpu {
    VK_LOADER_DATA for_loader;
    unsigned device_id, bus, group;
};

struct instance {
    VK_LOADER_DATA for_loader;
    struct gpu gpus[MOST_GPUS];
    uint32_t gpu_count, group_count;
};

static VkResult create_instance(const void *, const void *, struct instance **created) {
    struct instance *instance = *created = calloc(1, sizeof *instance);
    if (!instance)
        return VK_ERROR_OUT_OF_HOST_MEMORY;
    set_loader_magic_value(instance);
    const char *rest = getenv("FAKE_GPUS");
    for (char before = ','; rest && before && instance->gpu_count < MOST_GPUS; before = *rest++) {
        struct gpu *gpu = &instance->gpus[instance->gpu_count];
        int length = 0;
        if (sscanf(rest, "%x@%x%n", &gpu->device_id, &gpu->bus, &length) != 2)
            break;
        rest += length;
        instance->group_count += before == ',';
        instance->gpu_count++;
        gpu->group = instance->group_count - 1;
        set_loader_magic_value(gpu);
    }
    return VK_SUCCESS;
}

static void destroy_instance(struct instance *instance, const void *) {
    free(instance);
}

// Sets `count` to the number of items that the caller gets.
static VkResult fit(uint32_t total, uint32_t *count, const void *list) {
    if (list && *count < total)
        return VK_INCOMPLETE;
    *count = total;
    return VK_SUCCESS;
}

static VkResult list_gpus(struct instance *instance, uint32_t *count, VkPhysicalDevice *list) {
    VkResult result = fit(instance->gpu_count, count, list);
    for (uint32_t nth = 0; list && nth < *count; nth++)
        list[nth] = (VkPhysicalDevice)&instance->gpus[nth];
    return result;
}

static VkResult list_groups(struct instance *instance, uint32_t *count,
                            VkPhysicalDeviceGroupProperties *list) {
    VkResult result = fit(instance->group_count, count, list);
    for (uint32_t nth = 0; list && nth < *count; nth++) {
        VkPhysicalDeviceGroupProperties *group = &list[nth];
        group->physicalDeviceCount = 0;
        for (struct gpu *gpu = instance->gpus; gpu < instance->gpus + instance->gpu_count; gpu++)
            if (gpu->group == nth)
                group->physicalDevices[group->physicalDeviceCount++] = (VkPhysicalDevice)gpu;
        group->subsetAllocation = group->physicalDeviceCount > 1;
    }
    return result;
}

static void get_properties(const struct gpu *gpu, VkPhysicalDeviceProperties *properties) {
    *properties = (VkPhysicalDeviceProperties){
        .apiVersion = VK_API_VERSION_1_1,
        .vendorID = gpu->device_id == 0x2330 ? 0x10de : 0x1002,
        .deviceID = gpu->device_id,
        .deviceType = gpu->device_id == 0x164e ? VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU
                                               : VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU,
    };
    sprintf(properties->deviceName, "%02x", gpu->bus);
}

static void get_properties_2(const struct gpu *gpu, VkPhysicalDeviceProperties2 *properties) {
    get_properties(gpu, &properties->properties);
    for (VkBaseOutStructure *part = properties->pNext; part; part = part->pNext) {
        if (part->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PCI_BUS_INFO_PROPERTIES_EXT) {
            VkPhysicalDevicePCIBusInfoPropertiesEXT *address = (void *)part;
            address->pciDomain = address->pciDevice = address->pciFunction = 0;
            address->pciBus = gpu->bus;
        } else if (part->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_ID_PROPERTIES) {
            memset(((VkPhysicalDeviceIDProperties *)part)->deviceUUID, gpu->bus, VK_UUID_SIZE);
        }
    }
}

static VkResult list_gpu_extensions(const struct gpu *gpu, void *, uint32_t *count,
                                    VkExtensionProperties *list) {
    VkResult result = fit(gpu->bus != NO_ADDRESS, count, list);
    if (list && *count)
        *list = (VkExtensionProperties){VK_EXT_PCI_BUS_INFO_EXTENSION_NAME, 2};
    return result;
}

static VkResult list_instance_extensions(void *, uint32_t *count, VkExtensionProperties *list) {
    static const VkExtensionProperties ALL[] = {
        {VK_KHR_GET_PHYSICAL_DEVICE_PROPERTIES_2_EXTENSION_NAME, 2},
        {VK_KHR_DEVICE_GROUP_CREATION_EXTENSION_NAME, 1},
    };
    VkResult result = fit(sizeof ALL / sizeof *ALL, count, list);
    if (list)
        memcpy(list, ALL, *count * sizeof *ALL);
    return result;
}

static VkResult get_version(uint32_t *version) {
    *version = VK_API_VERSION_1_1;
    return VK_SUCCESS;
}

static void do_nothing(void) {
}

VkResult vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
    *version = 5;
    return VK_SUCCESS;
}

PFN_vkVoidFunction vk_icdGetInstanceProcAddr(VkInstance, const char *name) {
    static const struct {
        const char *name;
        void *function;
    } FUNCTIONS[] = {
        {"vkCreateInstance", create_instance},
        {"vkDestroyInstance", destroy_instance},
        {"vkEnumerateInstanceVersion", get_version},
        {"vkEnumerateInstanceExtensionProperties", list_instance_extensions},
        {"vkEnumeratePhysicalDevices", list_gpus},
        {"vkEnumeratePhysicalDeviceGroups", list_groups},
        {"vkEnumeratePhysicalDeviceGroupsKHR", list_groups},
        {"vkGetPhysicalDeviceProperties", get_properties},
        {"vkGetPhysicalDeviceProperties2", get_properties_2},
        {"vkGetPhysicalDeviceProperties2KHR", get_properties_2},
        {"vkEnumerateDeviceExtensionProperties", list_gpu_extensions},
    };
    for (size_t nth = 0; nth < sizeof FUNCTIONS / sizeof *FUNCTIONS; nth++)
        if (!strcmp(name, FUNCTIONS[nth].name))
            return FUNCTIONS[nth].function;
    // The loader insists on several functions that a listing never calls.
    return do_nothing;
}
