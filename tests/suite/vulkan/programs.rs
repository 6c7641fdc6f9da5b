//! Programs that use their devices, on lavapipe and on copies of it that pass for GPUs.

use super::*;

const VALIDATION: &str = "VK_LAYER_KHRONOS_validation";

fn disguised() -> Bed {
    let bed = machine().bed();
    let disguise = compiled("vulkan_disguise.c", "vulkan-disguise.so", &["-shared"]);
    let mut drivers =
        ["164e@e3.so", "744c@43.so", "744c@63.so"].map(|name| bed.path(name)).to_vec();
    drivers.iter().for_each(|copy| _ = std::fs::copy(&disguise, copy).unwrap());
    drivers.push("libvulkan_lvp.so".into());
    let runtime_directory = bed.path("");
    let bed = with_drivers(bed, &drivers).env("XDG_RUNTIME_DIR", runtime_directory);

    compiled("vulkan_compute.c", "vulkan-compute", &["-lvulkan"]);
    let shader = repository().join("tests/hosts/squares.comp");
    bed.command("glslangValidator").args(["-V", "-o", "squares.spv"]).arg(shader).run().expect(0);
    bed
}

#[test]
fn vulkaninfo_lists_the_visible_devices_and_lavapipe_counts_as_a_cpu() {
    let bed = disguised();
    let names = |flags: &str| {
        let output = shell(&bed, &format!("clsteer run {flags} -- vulkaninfo")).expect(0).stdout;
        let lines = output.lines().filter(|line| line.trim_start().starts_with("deviceName"));
        lines.map(|line| line.split_whitespace().nth(2).unwrap()).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(names("--hide 43:00.0"), "63 e3 llvmpipe");
    assert_eq!(names("--hide cpu --order integrated"), "e3 43 63");
}

#[test]
fn a_shader_computes_the_right_numbers_on_the_pinned_gpu() {
    let script = "clsteer run --only 63:00.0 -- vulkan-compute squares.spv";
    assert_eq!(seen(&disguised(), script), "63: 256 of 256");
}

/// Below our layer it judges our own calls, and above it our answers.
#[test]
fn khronos_validation_layer_has_no_complaint_on_either_side() {
    let manifest = "/usr/share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json";
    let text = std::fs::read_to_string(manifest).expect("scripts/test installs it");
    let mut implicit: serde_json::Value = serde_json::from_str(&text).unwrap();
    implicit["layer"]["name"] = "VK_LAYER_above_clsteer".into();
    implicit["layer"]["disable_environment"] = json!({"NO_VALIDATION": "1"});
    let (above, below) = (disguised(), disguised().env("VK_INSTANCE_LAYERS", VALIDATION));
    let path = above.path("home/.config/vulkan/implicit_layer.d/validation.json");
    write(&path, implicit.to_string());

    let run = "clsteer run --only 63:00.0,e3:00.0 --";
    for (bed, first, second) in [
        (above, "VK_LAYER_above_clsteer", "VK_LAYER_CLSTEER"),
        (below, "VK_LAYER_CLSTEER", VALIDATION),
    ] {
        let script = format!(
            "{run} vulkan-program devices groups 1.0 devices; {run} vulkan-compute squares.spv"
        );
        assert_eq!(seen(&bed, &script), "63 e3 | ".repeat(3) + "63: 256 of 256", "{first}");

        let log =
            shell(&bed, &format!("VK_LOADER_DEBUG=layer {run} vulkan-program devices")).stderr;
        let chain = log.split_once("layer callstack").unwrap().1;
        assert!(chain.find(first).unwrap() < chain.find(second).unwrap(), "{chain}");
    }
}
