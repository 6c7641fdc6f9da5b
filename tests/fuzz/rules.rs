//! The rules, and the files that describe a machine.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::LazyLock;

use clsteer::cli::parsers::{Change, Edit, FullScan, TargetApp, document, stable_selector};
use clsteer::config::selector::split_list;
use clsteer::config::{
    ConfigFile, IsaRule, Key, Properties, Rule, Rules, Selector, Template, values,
};
use clsteer::gpu::{Hardware, names, sysfs};
use clsteer::opencl::identify::add_driver_info;
use clsteer::opencl::vendors::{self, IcdContent, IcdForm};
use clsteer::opencl::{ReportedPlatform, View};
use clsteer::policy::{Machine, Plan};
use clsteer::sys::text::decode;

use super::{Scratch, Target, assert_printable};

const MACHINES: &[&str] = &[
    include_str!("../machines/xtx-raphael.toml"),
    include_str!("../machines/impossible-topology.toml"),
    include_str!("../machines/twins-and-raven2.toml"),
    include_str!("../machines/two-domains.toml"),
    include_str!("../machines/intel-and-nvidia.toml"),
    include_str!("../released/machine-1.toml"),
    include_str!("../released/machine-0.2.toml"),
];
const CONFIGS: &[&str] = &[
    include_str!("../../config/examples/desktop.toml"),
    include_str!("../../config/examples/server.toml"),
    "order = 'keep'\r\nhide = [ # a\r\n 'cpu', # b\r\n]\r\n[[rename]]\r\ndevice = 'gpu'\r\nname = '{cu}'\r\n",
];

pub const TARGETS: &[Target] = &[
    Target {
        name: "override",
        check: isa_rule,
        seeds: &["gfx1031 as gfx1030, not igpu name='a as b' AS 9.0.10", "integrated as native"],
    },
    Target {
        name: "selector",
        check: selector,
        seeds: &[
            "not igpu 0000:03:00.0 pci-0000_03_00_0,1002:744c gfx103* GPU-89ab 7 renderD128 numa=1",
            "name=\"RX 7*\" vendor=amd driver=rocm cu>=4 max-memory=4G",
        ],
    },
    Target {
        name: "template",
        check: template,
        seeds: &["{model} {{#{index}}} {isa}{pci}{cu}{name}"],
    },
    Target { name: "config", check: config, seeds: CONFIGS },
    Target { name: "edit", check: edit, seeds: CONFIGS },
    Target {
        name: "kfd",
        check: properties,
        seeds: &[
            "simd_count 4\nsimd_per_cu 2\ngfx_target_version 100306\nvendor_id 4098\ndevice_id 5710\nlocation_id 5376\ndomain 0\nunique_id 7\n",
            "Model: \t NVIDIA H200\nGPU UUID: \t GPU-8932f937-d72c-4106-c12f-20bd9faed9f6\nDevice Minor: \t 0\n",
        ],
    },
    Target {
        name: "ids",
        check: ids,
        seeds: &[
            "164E,\tC1,\tAMD Radeon 610M\n",
            "# a\n1002  AMD\n\t744c  Navi 31 [Radeon]\n\t\t1 2  x\n",
        ],
    },
    Target {
        name: "icd",
        check: icd,
        seeds: &["libamdocl64.so\n", "\u{feff}# a\r\n /lib/x.so # b\r\n"],
    },
    Target { name: "machine", check: machine_file, seeds: MACHINES },
];

#[derive(Clone, serde::Deserialize)]
struct MachineFile {
    #[serde(skip)]
    machine: Machine,
    #[serde(rename = "platform", default)]
    platforms: Vec<ReportedPlatform>,
}

fn parse_machine(text: &str) -> Option<MachineFile> {
    let MachineFile { platforms, .. } = toml::from_str(text).ok()?;
    let mut machine =
        toml::from_str::<Machine>(text).ok()?.with_hardware(toml::from_str(text).ok()?);
    add_driver_info(&mut machine, &platforms);
    Some(MachineFile { machine, platforms })
}

static MACHINE: LazyLock<MachineFile> = LazyLock::new(|| parse_machine(MACHINES[0]).unwrap());
static VIEW: LazyLock<View> =
    LazyLock::new(|| View::new(&MACHINE.machine, &MACHINE.platforms, &Rules::default()));

/// Whatever the machine, the view holds together.
fn check_view(MachineFile { machine, platforms }: &MachineFile, config: &Rules) {
    let view = View::new(machine, platforms, config);
    let all: Vec<&Properties> = view.devices.iter().map(|device| &device.properties).collect();
    Plan::new(machine, config, Some(&all)).env(machine, &config.steered().collect());
    for device in &view.devices {
        assert_eq!(view.position(device).is_some(), view.verdict(device).is_visible());
        assert_printable(&view.describe(device), 300);
        if let Some(selector) = stable_selector(&device.properties, &all) {
            let reread = selector.to_string().parse::<Selector>().unwrap();
            assert!(
                view.devices
                    .iter()
                    .all(|other| reread.matches(&other.properties) == (other.index == device.index)),
                "{selector}"
            );
        }
    }
}

fn selector(bytes: &[u8]) {
    for text in split_list(&String::from_utf8_lossy(bytes)) {
        match text.parse::<Selector>() {
            Ok(selector) => {
                selector.matches(&VIEW.devices[0].properties);
                assert_eq!(selector.to_string().parse::<Selector>(), Ok(selector));
            }
            Err(mistake) => assert_printable(&mistake.to_string(), 200),
        }
    }
}

/// The runtime drops every GPU unless it gets three numbers within its limits.
fn isa_rule(bytes: &[u8]) {
    for text in split_list(&String::from_utf8_lossy(bytes)) {
        match text.parse::<IsaRule>() {
            Ok(rule) => {
                if let values::IsaTarget::Isa(isa) = rule.target {
                    let numbers: Vec<u8> =
                        isa.as_override().split('.').map(|n| n.parse().unwrap()).collect();
                    assert!(matches!(numbers[..], [1..=63, _, _]), "{numbers:?}");
                }
                assert_eq!(rule.to_string().parse(), Ok(rule));
            }
            Err(mistake) => assert_printable(&mistake.to_string(), 200),
        }
    }
}

fn template(bytes: &[u8]) {
    match String::from_utf8_lossy(bytes).parse::<Template>() {
        Ok(template) => {
            assert_printable(&template.fill(&VIEW.devices[0].properties).unwrap(), 2000)
        }
        Err(mistake) => assert_printable(&mistake.to_string(), 200),
    }
}

fn config(bytes: &[u8]) {
    let (mut config, mut problems) = (Rules::default(), Vec::new());
    let file = ConfigFile::parse(Path::new("c"), &decode(bytes), &mut problems);
    problems.iter().for_each(|problem| assert_printable(&problem.to_string(), 300));
    file.apps
        .into_iter()
        .filter(|app| app.matches(&["ffmpeg".into()]))
        .for_each(|app| config.add_lower(app.layer));
    config.add_lower(file.top);
    check_view(&MACHINE, &config);
}

/// An edit of a file with no mistakes leaves none, and does what it was to do.
fn edit(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let parse = |text: &str| {
        let mut problems = Vec::new();
        let file = ConfigFile::parse(Path::new("c"), &decode(text.as_bytes()), &mut problems);
        problems.is_empty().then_some(file)
    };
    for (change, app) in [Change::Add(Key::Hide), Change::Replace(Key::Only), Change::Reset]
        .into_iter()
        .flat_map(|change| [(change, None), (change, Some("ffmpeg"))])
    {
        let target =
            app.map(|name: &str| TargetApp { paths: Vec::new(), ..TargetApp::named(name) });
        let edit = Edit { change, items: &["cu=7".into()], apis: None };
        let new = document::apply(&text, &edit, target.as_ref()).ok();
        let Some((_, new)) = parse(&text).zip(new) else { continue };
        let ConfigFile { top, apps, .. } = parse(&new).unwrap_or_else(|| panic!("{new:?}"));
        let source = match app {
            None => Some(top),
            Some(name) => {
                apps.into_iter().find(|app| app.matches(&[name.into()])).map(|app| app.layer)
            }
        };
        let has_ours = |rules: &[Rule]| rules.iter().any(|rule| rule.value.to_string() == "cu=7");
        let is_done = match change {
            Change::Add(_) => has_ours(&source.unwrap().hide),
            Change::Replace(_) => source
                .unwrap()
                .only
                .is_some_and(|only| only.value.len() == 1 && has_ours(&only.value)),
            Change::Reset => {
                app.is_some()
                    || source.is_some_and(|source| source.hide.is_empty() && source.only.is_none())
            }
        };
        assert!(is_done, "{new:?}");
    }
}

fn with_hardware(hardware: Hardware) -> MachineFile {
    MachineFile { machine: MACHINE.machine.clone().with_hardware(hardware), ..MACHINE.clone() }
}

fn properties(bytes: &[u8]) {
    let (mut hardware, text) = (MACHINE.machine.hardware.clone(), String::from_utf8_lossy(bytes));
    hardware.kfd[2] = sysfs::parse_kfd_node(2, &text);
    hardware.nvidia = vec![sysfs::parse_nvidia_gpu("01:00.0".parse().unwrap(), &text)];
    check_view(&with_hardware(hardware), &Rules::default());
}

fn ids(bytes: &[u8]) {
    let mut hardware = MACHINE.machine.hardware.clone();
    let wanted = BTreeSet::from_iter(hardware.ids());
    hardware.models =
        [names::parse_amdgpu_ids(bytes, &wanted), names::parse_pci_ids(bytes, &wanted)].concat();
    assert!(hardware.models.iter().all(|line| wanted.contains(&line.id) && !line.name.is_empty()));
    let mut file = with_hardware(hardware);
    file.platforms[0].devices.iter_mut().for_each(|device| device.board = Some(String::new()));
    check_view(&file, &Rules::default());
}

fn icd(bytes: &[u8]) {
    if let Some(IcdContent { library, .. }) = vendors::parse(bytes) {
        // An empty name would open the host program itself.
        let name = library.as_os_str().as_encoded_bytes();
        assert!(!name.is_empty() && !name.contains(&0));
        // What `doctor` tells the user to write is clean, and means the same.
        assert_eq!(
            vendors::parse(&[name, b"\n"].concat()),
            Some(IcdContent { library: library.clone(), form: IcdForm::Clean })
        );
    }
}

/// What `report` would write of it reads back the same.
fn machine_file(bytes: &[u8]) {
    let scratch = Scratch::new();
    let Ok(scan) = FullScan::read(&scratch.write("m", bytes)) else { return };
    let text = scan.to_text().unwrap();
    assert_eq!(FullScan::read(&scratch.write("m", &text)).unwrap().to_text().unwrap(), text);
    let FullScan { machine, platforms, .. } = scan;
    check_view(&MachineFile { machine, platforms }, &Rules::default());
}
