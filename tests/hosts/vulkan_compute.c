// Runs the compiled squares.comp that its argument names on Vulkan's first device. It prints that
// device's name, and how many of the squares are right.

#include <assert.h>
#include <stdio.h>
#include <vulkan/vulkan.h>

enum { COUNT = 256 };

#define INFO(type, name, ...) ((Vk##type[]){{.sType = VK_STRUCTURE_TYPE_##name, __VA_ARGS__}})

static void succeed(VkResult result) {
    assert(result >= VK_SUCCESS);
}

static VkDeviceMemory allocate(VkPhysicalDevice gpu, VkDevice device, VkBuffer buffer) {
    VkMemoryPropertyFlags wanted =
        VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    VkPhysicalDeviceMemoryProperties offered;
    VkMemoryRequirements needs;
    vkGetPhysicalDeviceMemoryProperties(gpu, &offered);
    vkGetBufferMemoryRequirements(device, buffer, &needs);
    uint32_t type = 0;
    while (!(needs.memoryTypeBits >> type & 1) || ~offered.memoryTypes[type].propertyFlags & wanted)
        type++;
    VkDeviceMemory memory;
    succeed(vkAllocateMemory(device,
                             INFO(MemoryAllocateInfo, MEMORY_ALLOCATE_INFO,
                                  .allocationSize = needs.size, .memoryTypeIndex = type),
                             NULL, &memory));
    succeed(vkBindBufferMemory(device, buffer, memory, 0));
    return memory;
}

static VkPipeline compile(VkDevice device, VkPipelineLayout layout, const char *path) {
    static uint32_t code[4096];
    FILE *file = fopen(path, "rb");
    assert(file);
    size_t size = fread(code, 1, sizeof code, file);
    fclose(file);
    VkPipelineShaderStageCreateInfo shader = {
        .sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
        .stage = VK_SHADER_STAGE_COMPUTE_BIT,
        .pName = "main"};
    succeed(vkCreateShaderModule(
        device,
        INFO(ShaderModuleCreateInfo, SHADER_MODULE_CREATE_INFO, .codeSize = size, .pCode = code),
        NULL, &shader.module));
    VkPipeline pipeline;
    succeed(vkCreateComputePipelines(device, VK_NULL_HANDLE, 1,
                                     INFO(ComputePipelineCreateInfo, COMPUTE_PIPELINE_CREATE_INFO,
                                          .stage = shader, .layout = layout),
                                     NULL, &pipeline));
    vkDestroyShaderModule(device, shader.module, NULL);
    return pipeline;
}

static void dispatch(VkDevice device, VkPipeline pipeline, VkPipelineLayout layout,
                     VkBuffer buffer) {
    VkCommandPool pool;
    VkCommandBuffer commands;
    VkQueue queue;
    succeed(vkCreateCommandPool(device, INFO(CommandPoolCreateInfo, COMMAND_POOL_CREATE_INFO), NULL,
                                &pool));
    succeed(vkAllocateCommandBuffers(device,
                                     INFO(CommandBufferAllocateInfo, COMMAND_BUFFER_ALLOCATE_INFO,
                                          .commandPool = pool, .commandBufferCount = 1),
                                     &commands));
    succeed(
        vkBeginCommandBuffer(commands, INFO(CommandBufferBeginInfo, COMMAND_BUFFER_BEGIN_INFO)));
    vkCmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline);
    PFN_vkCmdPushDescriptorSetKHR push =
        (void *)vkGetDeviceProcAddr(device, "vkCmdPushDescriptorSetKHR");
    push(commands, VK_PIPELINE_BIND_POINT_COMPUTE, layout, 0, 1,
         INFO(WriteDescriptorSet, WRITE_DESCRIPTOR_SET, .descriptorCount = 1,
              .descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
              .pBufferInfo = (VkDescriptorBufferInfo[]){{buffer, 0, VK_WHOLE_SIZE}}));
    vkCmdDispatch(commands, COUNT, 1, 1);
    vkCmdPipelineBarrier(
        commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, VK_PIPELINE_STAGE_HOST_BIT, 0, 1,
        INFO(MemoryBarrier, MEMORY_BARRIER, .srcAccessMask = VK_ACCESS_SHADER_WRITE_BIT,
             .dstAccessMask = VK_ACCESS_HOST_READ_BIT),
        0, NULL, 0, NULL);
    succeed(vkEndCommandBuffer(commands));
    vkGetDeviceQueue(device, 0, 0, &queue);
    succeed(vkQueueSubmit(
        queue, 1,
        INFO(SubmitInfo, SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &commands),
        VK_NULL_HANDLE));
    succeed(vkQueueWaitIdle(queue));
    vkDestroyCommandPool(device, pool, NULL);
}

static void square(VkDevice device, VkBuffer buffer, const char *shader) {
    VkDescriptorSetLayoutBinding binding = {0, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1,
                                            VK_SHADER_STAGE_COMPUTE_BIT, NULL};
    VkDescriptorSetLayout set;
    VkPipelineLayout layout;
    succeed(vkCreateDescriptorSetLayout(
        device,
        INFO(DescriptorSetLayoutCreateInfo, DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
             .flags = VK_DESCRIPTOR_SET_LAYOUT_CREATE_PUSH_DESCRIPTOR_BIT_KHR, .bindingCount = 1,
             .pBindings = &binding),
        NULL, &set));
    succeed(vkCreatePipelineLayout(device,
                                   INFO(PipelineLayoutCreateInfo, PIPELINE_LAYOUT_CREATE_INFO,
                                        .setLayoutCount = 1, .pSetLayouts = &set),
                                   NULL, &layout));
    VkPipeline pipeline = compile(device, layout, shader);
    dispatch(device, pipeline, layout, buffer);
    vkDestroyPipeline(device, pipeline, NULL);
    vkDestroyPipelineLayout(device, layout, NULL);
    vkDestroyDescriptorSetLayout(device, set, NULL);
}

static int count_right_squares(VkPhysicalDevice gpu, VkDevice device, const char *shader) {
    VkBuffer buffer;
    uint32_t *numbers;
    succeed(
        vkCreateBuffer(device,
                       INFO(BufferCreateInfo, BUFFER_CREATE_INFO, .size = COUNT * sizeof(uint32_t),
                            .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT),
                       NULL, &buffer));
    VkDeviceMemory memory = allocate(gpu, device, buffer);
    succeed(vkMapMemory(device, memory, 0, VK_WHOLE_SIZE, 0, (void **)&numbers));
    for (uint32_t nth = 0; nth < COUNT; nth++)
        numbers[nth] = nth + 2;
    square(device, buffer, shader);
    int right = 0;
    for (uint32_t nth = 0; nth < COUNT; nth++)
        right += numbers[nth] == (nth + 2) * (nth + 2);
    vkDestroyBuffer(device, buffer, NULL);
    vkFreeMemory(device, memory, NULL);
    return right;
}

int main(int argument_count, char **arguments) {
    assert(argument_count == 2);
    VkInstance instance;
    succeed(vkCreateInstance(INFO(InstanceCreateInfo, INSTANCE_CREATE_INFO,
                                  .pApplicationInfo = INFO(ApplicationInfo, APPLICATION_INFO,
                                                           .apiVersion = VK_API_VERSION_1_1)),
                             NULL, &instance));
    VkPhysicalDevice gpu;
    uint32_t count = 1;
    succeed(vkEnumeratePhysicalDevices(instance, &count, &gpu));
    VkPhysicalDeviceProperties properties;
    vkGetPhysicalDeviceProperties(gpu, &properties);

    const char *extension = VK_KHR_PUSH_DESCRIPTOR_EXTENSION_NAME;
    VkDevice device;
    succeed(vkCreateDevice(
        gpu,
        INFO(DeviceCreateInfo, DEVICE_CREATE_INFO, .queueCreateInfoCount = 1,
             .pQueueCreateInfos = INFO(DeviceQueueCreateInfo, DEVICE_QUEUE_CREATE_INFO,
                                       .queueCount = 1, .pQueuePriorities = (float[]){1}),
             .enabledExtensionCount = 1, .ppEnabledExtensionNames = &extension),
        NULL, &device));
    int right = count_right_squares(gpu, device, arguments[1]);
    printf("%s: %d of %d\n", properties.deviceName, right, COUNT);
    vkDestroyDevice(device, NULL);
    vkDestroyInstance(instance, NULL);
    return 0;
}
