//! On random machines, each API sees exactly the plan's GPUs, through any nesting of a login, a
//! allocation and `run`. `amd/hip_variables.rs` checks the model of the variables against AMD's runtime.

use clsteer::config::{Api, ConfigLayer, Key, Rules};
use clsteer::gpu::{Gpu, Hardware, PciAddress};
use clsteer::policy::env_journal::{self, SetBy};
use clsteer::policy::{AmdLists, Machine, Plan, amd, job, nvidia};
use clsteer::sys::Env;
use fastrand::Rng;

const BOOT: Option<&str> = Some("this boot");

/// Cards with and without ids, APUs, partitions, GPUs that a container lacks, and NVIDIA's.
fn random_hardware(random: &mut Rng) -> Hardware {
    let mut buses: Vec<u8> = (1..=8).collect();
    random.shuffle(&mut buses);
    let (mut text, mut node) = ("[[kfd]]\nnode = 0\n".to_owned(), 0);
    for bus in buses.into_iter().take(random.usize(1..=8)) {
        let kinds = [("744c", 110000, 1), ("164e", 100306, 1), ("74a1", 90402, 3), ("", 0, 0)];
        let (id, version, partitions) = random.choice(kinds).unwrap();
        if partitions == 0 {
            text += &format!("[[nvidia]]\naddress = '0000:0{bus}:00.0'\n");
            text += &format!("uuid = '{bus}0000000-0000-0000-0000-000000000001'\n");
        }
        for function in 0..partitions {
            node += 1;
            text += &format!("[[kfd]]\nnode = {node}\naddress = '0000:0{bus}:00.{function}'\n");
            text += &format!("id = '1002:{id}'\ngfx_target_version = {version}\n");
            if id != "164e" && random.bool() {
                text += &format!("unique_id = '{bus}00000000000000{}'\n", random.u8(1..=2));
            }
            if random.u8(..6) == 0 {
                text += "access = 'missing'\n";
            }
        }
    }
    toml::from_str(&text).unwrap()
}

fn random_list(random: &mut Rng, items: &[&str]) -> String {
    let items = (0..random.usize(..4)).map(|_| *random.choice(items).unwrap());
    items.collect::<Vec<_>>().join(",")
}

fn random_environment(random: &mut Rng) -> Env {
    let mut environment = Env::default();
    environment.set("CUDA_DEVICE_ORDER", "PCI_BUS_ID");
    for name in [amd::HIP_VISIBLE_DEVICES, nvidia::CUDA_VISIBLE_DEVICES]
        .into_iter()
        .chain(amd::OPENCL_MASKS)
    {
        if random.u8(..3) == 0 {
            let list = random_list(random, &["0", "1", "2", "3", "9", "GPU-2", "GPU-5"]);
            environment.set(name, list);
        }
    }
    if random.bool() {
        environment.set(amd::OVERRIDE, "11.0.0");
    }
    environment
}

fn random_rules(random: &mut Rng) -> Rules {
    let selectors =
        ["igpu", "dgpu", "vendor=nvidia", "02:00.0", "03:00.1", "05:00.0", "incompatible"];
    let (mut source, mut problems) = (ConfigLayer::default(), Vec::new());
    for key in [Key::Hide, Key::Only, Key::Order, Key::SkipGpus] {
        if random.u8(..3) == 0 {
            source.set_named(key, "test", &random_list(random, &selectors), &mut problems);
        }
    }
    if random.u8(..4) == 0 {
        source.set_named(Key::Override, "test", "igpu as gfx1030", &mut problems);
    }
    assert!(problems.is_empty());
    let mut rules = Rules::default();
    rules.add_lower(source);
    rules
}

/// What HIP, AMD's OpenCL and CUDA list under these variables.
fn lists(hardware: &Hardware, variables: &Env) -> [Vec<PciAddress>; 3] {
    let machine = Machine::new(hardware.clone(), variables);
    let AmdLists { hip, opencl, .. } = AmdLists::unsteered(&machine);
    let of_cuda = machine.cuda_gpus(&Rules::default()).unwrap();
    [hip, opencl, of_cuda.iter().map(|gpu| gpu.address).collect()]
}

fn sorted(gpus: &[PciAddress]) -> Vec<PciAddress> {
    let mut gpus = gpus.to_vec();
    gpus.sort();
    gpus
}

fn is_within(inner: &[Vec<PciAddress>; 3], outer: &[Vec<PciAddress>; 3]) -> bool {
    inner.iter().zip(outer).all(|(inner, outer)| inner.iter().all(|gpu| outer.contains(gpu)))
}

/// The variables after a command has exported its plan, each step of which is checked.
fn deliver(route: SetBy, hardware: &Hardware, rules: &Rules, inherited: &Env) -> Env {
    let gpus = Gpu::all(hardware);
    let mut users = inherited.with(&env_journal::undo(inherited, BOOT, || gpus.clone()));
    users = users.with(&env_journal::recorded(
        job::apply_masks_once(&gpus, &users),
        SetBy::Job,
        &users,
        BOOT,
    ));
    let machine = Machine::new(hardware.clone(), &users);
    let plan = Plan::new(&machine, rules, Some(&[]));
    let changes = plan.env(&machine, &Api::ALL.into());
    let after = users.with(&env_journal::recorded(changes.clone(), route, &users, BOOT));

    let seen @ [of_hip, of_opencl, of_cuda] = &lists(hardware, &after);
    assert_eq!(of_hip, &plan.amd.hip);
    assert!(of_cuda.iter().eq(plan.cuda.iter().flatten().map(|gpu| &gpu.address)));
    assert_eq!(sorted(of_opencl), sorted(&plan.amd.opencl));
    assert!(is_within(seen, &lists(hardware, &users)));
    let told = Machine::new(hardware.clone(), &after);
    for gpu in of_hip.iter().chain(of_opencl).filter_map(|&gpu| machine.gpu_at(gpu)) {
        assert_eq!(told.asked_isa(gpu).or(gpu.isa), plan.rocr_changes.isa_of(gpu, &machine));
    }
    // vLLM refuses two lists that differ.
    if changes.touches(amd::ROCR_VISIBLE_DEVICES) && !machine.has_nvidia_gpus() {
        let cudas = after.get(nvidia::CUDA_VISIBLE_DEVICES);
        assert!(cudas.is_none() || cudas == after.get(amd::HIP_VISIBLE_DEVICES));
    }
    after
}

fn for_each_seed(check: impl Fn(&mut Rng, &Hardware, &Env)) {
    for seed in 0..1000 {
        println!("seed {seed}");
        let random = &mut Rng::with_seed(seed);
        let (hardware, variables) = (random_hardware(random), random_environment(random));
        check(random, &hardware, &variables);
    }
}

#[test]
fn a_gpu_is_seen_if_the_rules_and_the_users_variables_leave_it() {
    for_each_seed(|random, hardware, variables| {
        let (rules, machine) = (random_rules(random), Machine::new(hardware.clone(), variables));
        let [of_hip, _, of_cuda] =
            lists(hardware, &deliver(SetBy::Job, hardware, &rules, variables));
        let [bare_hip, _, bare_cuda] = lists(hardware, variables);
        let start = Plan::new(&machine, &rules, None).rocr_changes;
        for gpu in bare_hip.iter().chain(&bare_cuda).filter_map(|&gpu| machine.gpu_at(gpu)) {
            let facts = machine.properties_of(gpu);
            let is_hidden = rules.hide.iter().any(|hide| hide.value.matches(&facts));
            let is_pinned = rules.pinned().iter().any(|pin| pin.value.matches(&facts));
            let is_left = !is_hidden
                && rules.skips_gpu(&facts).is_none()
                && (is_pinned || rules.only.is_none());
            let is_seen = of_hip.contains(&gpu.address) || of_cuda.contains(&gpu.address);
            // HIP gets either the GPUs that keep the override, or those whose ISA is changed.
            let is_changed = |gpu: &PciAddress| start.isa_at(*gpu).is_some();
            let is_of_other_isa = bare_hip.contains(&gpu.address)
                && of_hip.first().is_some_and(|it| is_changed(it) != is_changed(&gpu.address));
            assert!(is_seen == is_left || (is_left && is_of_other_isa));
        }
    });
}

#[test]
fn with_no_rule_and_no_override_each_api_keeps_its_gpus_and_the_users_order() {
    for_each_seed(|_, hardware, variables| {
        let mut variables = variables.clone();
        variables.remove(amd::OVERRIDE);
        let after = deliver(SetBy::Job, hardware, &Rules::default(), &variables);
        let (bare, seen) = (lists(hardware, &variables), lists(hardware, &after));
        assert!(is_within(&bare, &seen));
        assert_eq!(seen[2], bare[2]);
        if amd::hip_mask_name(&variables).is_some() || variables.has(amd::ROCR_VISIBLE_DEVICES) {
            let has_one_order =
                !variables.has(amd::GPU_DEVICE_ORDINAL) || amd::hip_mask_name(&variables).is_some();
            assert!(seen[0] == bare[0] || !has_one_order);
        }
    });
}

#[test]
fn a_login_never_bounds_a_later_rule_and_a_job_always_does() {
    for_each_seed(|random, hardware, variables| {
        let [first, second, third] = [(); 3].map(|()| random_rules(random));
        let login = deliver(SetBy::Login, hardware, &first, variables);
        let job = deliver(SetBy::Job, hardware, &second, &login);
        assert_eq!(job, deliver(SetBy::Job, hardware, &second, variables));
        for route in [SetBy::Job, SetBy::Shell] {
            let nested = deliver(route, hardware, &third, &job);
            assert!(is_within(&lists(hardware, &nested), &lists(hardware, &job)));
        }
    });
}

#[test]
fn an_index_that_the_user_sets_after_a_login_keeps_its_gpu() {
    for_each_seed(|random, hardware, variables| {
        let rules = random_rules(random);
        let mut login = deliver(SetBy::Login, hardware, &rules, variables);
        login.set(amd::HIP_VISIBLE_DEVICES, "1");
        let undone = login.with(&env_journal::undo(&login, BOOT, || Gpu::all(hardware)));
        let is_ours = deliver(SetBy::Login, hardware, &rules, variables) == login;
        assert!(is_ours || lists(hardware, &undone)[0] == lists(hardware, &login)[0]);
    });
}

#[test]
fn on_another_machine_all_that_we_exported_is_taken_back() {
    for_each_seed(|random, hardware, variables| {
        let mut carried = variables.clone();
        for route in [SetBy::Login, SetBy::Job, SetBy::Shell, SetBy::Job] {
            carried = deliver(route, hardware, &random_rules(random), &carried);
        }
        assert_eq!(
            &carried.with(&env_journal::undo(&carried, Some("another"), Vec::new)),
            variables
        );
    });
}

#[test]
fn an_allocation_holds_whatever_sbatch_carries_into_the_job() {
    for_each_seed(|random, hardware, _| {
        let route = random.choice([SetBy::Login, SetBy::Shell, SetBy::Job]).unwrap();
        let mut job = deliver(route, hardware, &random_rules(random), &Env::default());
        let (mut allocation, list) =
            (Env::default(), random.choice(["0", "1", "0,1", "1,2"]).unwrap());
        allocation.set(amd::ROCR_VISIBLE_DEVICES, list);
        job.set("SLURM_JOB_ID", "7");
        for name in
            [amd::ROCR_VISIBLE_DEVICES, amd::GPU_DEVICE_ORDINAL, nvidia::CUDA_VISIBLE_DEVICES]
        {
            job.set(name, list);
        }
        job.set("CUDA_DEVICE_ORDER", "PCI_BUS_ID");
        let [allocated, ..] = lists(hardware, &allocation);
        let [whole, ..] = lists(hardware, &deliver(SetBy::Job, hardware, &Rules::default(), &job));
        assert_eq!(whole, allocated);
        let [part, ..] =
            lists(hardware, &deliver(SetBy::Job, hardware, &random_rules(random), &job));
        assert!(part.iter().all(|gpu| allocated.contains(gpu)));
    });
}
