//! The devices and the groups that a steered program gets.

use super::*;
use crate::command::other_apis::{SECOND, mixed};

#[test]
fn any_subset_comes_in_any_order_even_of_twins_and_in_vulkan_1_0() {
    for bed in under_each_loader(GPUS) {
        for (flags, expected) in [
            ("--hide integrated", "43 63 c3"),
            ("--hide 63:00.0", "43 c3 e3"),
            ("--only c3:00.0", "c3"),
            ("--only e3:00.0,63:00.0,43:00.0", "e3 63 43"),
            ("--order c3:00.0,integrated", "c3 e3 43 63"),
        ] {
            let listed = under(&bed, flags, "devices groups 1.0 devices groups");
            assert_eq!(listed, [expected; 4].join(" | "), "{flags}");
        }
    }
}

#[test]
fn a_gpu_that_amds_runtime_skips_stays_in_vulkan() {
    let bed = four_gpus().config("skip-gpus = '43:00.0'");
    assert_eq!(seen(&bed, "clsteer run -- vulkan-program devices"), ALL);
    assert_eq!(under(&bed, "--hide integrated", "devices"), "43 63 c3");
    assert_eq!(under(&bed, "--hide 43:00.0", "devices"), "63 c3 e3");
    assert_eq!(under(&bed, "--only 43:00.0", "devices"), "43");
    assert_eq!(seen(&bed, "clsteer run --only 43:00.0 -- printenv DRI_PRIME"), "pci-0000_43_00_0");
    let listed = bed.clsteer("list --json").expect(0).json();
    check!(
        listed["gpus"][0]["positions"],
        {"opencl": null, "hip": null, "cuda": null, "vulkan": 0, "opengl": null}
    );
}

#[test]
fn a_group_loses_its_hidden_gpus() {
    for bed in under_each_loader("164e@e3,744c@43+744c@63+744c@c3") {
        assert_eq!(seen(&bed, "vulkan-program groups"), "43+63+c3* e3");
        assert_eq!(under(&bed, "--hide 63:00.0", "groups 1.0 groups"), "43+c3* e3 | 43+c3* e3");
        assert_eq!(under(&bed, "--order integrated,c3:00.0", "groups"), "e3 c3+43+63*");
        assert_eq!(under(&bed, "--only 63:00.0", "groups"), "63");
    }
}

#[test]
fn a_short_buffer_gets_the_first_and_is_incomplete() {
    for bed in under_each_loader(GPUS) {
        let steps = "devices:1 devices:2 devices:8 groups:1 groups:2";
        let listed = under(&bed, "--only c3:00.0,43:00.0", steps);
        assert_eq!(listed, "c3... | c3 43 | c3 43 | c3... | c3 43");
    }
}

#[test]
fn racing_threads_all_get_the_list() {
    for bed in under_each_loader(GPUS) {
        assert_eq!(under(&bed, "--only c3:00.0,43:00.0", "race keep race"), "c3 43 | c3 43");
    }
}

#[test]
fn a_users_own_choice_orders_or_narrows_but_shows_no_hidden_gpu() {
    let bed = with_fake_gpus(machine().on(Runtime::Trixie), GPUS);
    let bed = bed.env("DRI_PRIME", "pci-0000_c3_00_0");
    assert_eq!(seen(&bed, "vulkan-program devices"), "c3 43 63 e3");
    assert_eq!(under(&bed, "--hide 43:00.0", "devices"), "c3 63 e3");
    assert_eq!(under(&bed, "--hide c3:00.0", "devices"), "43 63 e3");
    assert_eq!(under(&bed, "--only 63:00.0,c3:00.0", "devices"), "63 c3");
    let bed = bed.env("DRI_PRIME", "pci-0000_c3_00_0!");
    assert_eq!(under(&bed, "--hide 43:00.0", "devices"), "c3");
}

/// In a Flatpak the two manifests share a directory, and either may be read first.
#[test]
fn with_mesas_layer_above_ours_a_hidden_gpu_stays_hidden() {
    for bed in under_each_loader(GPUS) {
        let bed = bed.env("MESA_VK_DEVICE_SELECT", "1002:164e");
        let listed = |flags: &str| {
            let below = "env -u XDG_CONFIG_DIRS XDG_DATA_DIRS=/usr/share:${XDG_CONFIG_DIRS#*:}";
            let script = format!("clsteer run {flags} -- sh -c '{below} vulkan-program devices'");
            shell(&bed, &script).expect(0).stdout
        };
        assert_eq!(listed("--only 63:00.0,e3:00.0"), "e3 63\n");
        assert_eq!(listed("--hide integrated,43:00.0"), "63 c3\n");
        assert_eq!(listed("--hide all"), "none\n");
    }
}

#[test]
fn a_device_with_no_address_is_known_by_its_id_unless_it_has_a_twin() {
    for bed in under_each_loader("164e@ff,744c@43") {
        assert_eq!(under(&bed, "--hide e3:00.0", "devices"), "43");
        assert_eq!(under(&bed, "--only e3:00.0", "devices"), "ff");
    }
    let bed = with_fake_gpus(machine().bed(), "744c@ff,744c@43");
    assert_eq!(under(&bed, "--hide 63:00.0", "devices"), "43 ff");
    assert_eq!(under(&bed, "--only 63:00.0,43:00.0", "devices"), "43");
}

#[test]
fn nvidias_uuid_names_a_device_that_the_kernel_does_not_show() {
    let bed = with_fake_gpus(mixed(true), "2330@41,2330@42,744c@03");
    let script = format!("clsteer run --only {SECOND} -- env CLSTEER_SYSFS=. vulkan-program");
    assert_eq!(seen(&bed, &format!("{script} devices 1.0 devices")), "42 | 42");
}

#[test]
fn a_pin_whose_gpu_has_gone_leaves_no_device() {
    for bed in under_each_loader("164e@e3,744c@43") {
        let script = "clsteer run --only 63:00.0 -- vulkan-program devices groups";
        assert_eq!(
            shell(&bed, script).expect(0).warns(&["hide every Vulkan device"]).stdout,
            "none\n\n"
        );
    }
}

#[test]
fn leases_ranks_and_allocations_bind_it() {
    let bed = four_gpus();
    let next = "env -i PATH=$PATH $(cat outside) clsteer run --lease -- vulkan-program devices";
    let script =
        format!("env >outside; clsteer run --lease -- sh -c 'vulkan-program devices; {next}'");
    assert_eq!(seen(&bed, &script), "43 | 63");
    let bed = bed.env("OMPI_COMM_WORLD_LOCAL_RANK", "2");
    assert_eq!(under(&bed, "--per-rank", "devices"), "c3");
    let bed = bed.env("SLURM_JOB_ID", "7").env("ROCR_VISIBLE_DEVICES", "3,0");
    assert_eq!(under(&bed, "", "devices"), "c3 63");
}

#[test]
fn an_index_names_the_gpu_that_list_numbers_so() {
    let bed = with_fake_gpus(bed("two-xtx"), "744c@03,744c@c3");
    assert_eq!(under(&bed, "--only 1", "devices"), "c3");
    assert_eq!(under(&bed.env("CLSTEER_ONLY", "1"), "", "devices"), "c3");
}

#[test]
fn under_run_a_gpu_that_the_users_own_mask_excludes_is_excluded_too() {
    for (name, mask, expected) in [
        ("ROCR_VISIBLE_DEVICES", "0,1,2,3", ALL),
        ("ROCR_VISIBLE_DEVICES", "GPU-ffff", "none"),
        ("HIP_VISIBLE_DEVICES", "0", "63"),
        ("CUDA_VISIBLE_DEVICES", "3,1", "43 c3"),
    ] {
        let bed = four_gpus().env(name, mask);
        let output = shell(&bed, "clsteer run -- clsteer run -- vulkan-program devices");
        assert_eq!(output.stdout.trim(), expected, "{name}={mask}");
        assert_eq!(seen(&bed, r#"eval "$(clsteer env)"; vulkan-program devices"#), ALL);
    }
}

#[test]
fn a_chip_that_cannot_draw_is_not_preferred_for_graphics() {
    let bed = machine().with_chip("43", "1002:75c1", 120500).bed();
    assert!(!bed.clsteer("run --only 43:00.0 -- env").expect(0).stdout.contains("DRI_PRIME"));
}
