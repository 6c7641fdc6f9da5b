//! The `clGet…Info` calls.

use crate::objects::{Context, Device, Platform, handle};
use crate::spec::spec;

const COMMON_ANSWERS: &str = include_str!("common-answers.txt");
const NAME: u32 = 0x102B;
const P2P_DEVICES: u32 = 0x4089;

/// As AMD's runtime: the size is told even on failure, and the rest of the buffer is zeroed.
pub unsafe fn reply(answer: Option<Vec<u8>>, room: usize, value: *mut u8, size: *mut usize) -> i32 {
    let Some(answer) = answer else { return -30 };
    if let Some(size) = size.as_mut() {
        *size = answer.len();
    }
    if !value.is_null() {
        if room < answer.len() {
            return -30;
        }
        value.write_bytes(0, room);
        value.copy_from(answer.as_ptr(), answer.len());
    }
    0
}

fn text(text: &str) -> Vec<u8> {
    [text.as_bytes(), b"\0"].concat()
}

fn numbers(numbers: impl IntoIterator<Item = u32>) -> Vec<u8> {
    numbers.into_iter().flat_map(u32::to_ne_bytes).collect()
}

pub fn words(words: impl IntoIterator<Item = usize>) -> Vec<u8> {
    words.into_iter().flat_map(usize::to_ne_bytes).collect()
}

fn address_parts(address: &Option<String>) -> Option<Vec<u32>> {
    Some(
        address
            .as_ref()?
            .split([':', '.'])
            .map(|part| u32::from_str_radix(part, 16).unwrap())
            .collect(),
    )
}

pub unsafe extern "C" fn platform(
    platform: &Platform,
    query: u32,
    room: usize,
    value: *mut u8,
    size: *mut usize,
) -> i32 {
    let answer = match query {
        0x0900 => Some(text("FULL_PROFILE")),
        0x0901 => Some(text(&platform.spec.version)),
        0x0902 => Some(text(&platform.spec.name)),
        0x0903 => Some(text(&platform.spec.vendor)),
        0x0904 if spec().has_fault("no-icd-extension") => Some(text("")),
        0x0904 => Some(text("cl_khr_icd cl_amd_event_callback ")),
        0x0905 => Some(words([1])),
        0x0920 => Some(text(&platform.spec.suffix)),
        _ => None,
    };
    reply(answer, room, value, size)
}

pub unsafe extern "C" fn context(
    context: &Context,
    query: u32,
    room: usize,
    value: *mut u8,
    size: *mut usize,
) -> i32 {
    let answer = match query {
        0x1081 => Some(words(context.devices.iter().map(|device| handle(*device) as usize))),
        0x1082 => Some(words(context.properties.iter().map(|&word| word as usize))),
        0x1083 => Some(numbers([context.devices.len() as u32])),
        _ => None,
    };
    reply(answer, room, value, size)
}

pub unsafe extern "C" fn device(
    device: &Device,
    query: u32,
    room: usize,
    value: *mut u8,
    size: *mut usize,
) -> i32 {
    if query == P2P_DEVICES && (value.is_null() || room == 0) {
        return -30;
    }
    let mut answer = device_answer(device, query);
    let mut told_size = None;
    for fault in &spec().fake().faults {
        match (fault.as_str(), &mut answer) {
            ("info-fails", _) => return -5,
            ("unterminated", Some(bytes)) if query == NAME => drop(bytes.pop()),
            ("not-utf8", Some(bytes)) if query == NAME => bytes.insert(0, 0xff),
            ("huge-sizes", _) => told_size = Some(usize::MAX - 1),
            ("zero-sizes", _) => told_size = Some(0),
            ("short-sizes", Some(bytes)) => told_size = Some(bytes.len() / 2),
            _ => {}
        }
    }
    let status = reply(answer, room, value, size);
    if let (Some(told), Some(size)) = (told_size, size.as_mut()) {
        *size = told;
    }
    status
}

fn device_answer(device: &Device, query: u32) -> Option<Vec<u8>> {
    let (spec, platform) = (&device.spec, device.platform());
    let is_amd = platform.spec.suffix == "AMD";
    let is_peer = |other: &&Device| !std::ptr::eq(*other, device) && !device.is_offline;
    // The peers of a large machine would be all that a benchmark of it measures.
    let peers =
        || platform.devices.iter().take(8).filter(is_peer).map(|peer| handle(peer) as usize);
    let isa = || spec.name.strip_prefix("gfx")?.split(':').next();
    Some(match query {
        0x1000 => device.types().to_ne_bytes().into(),
        0x1001 => numbers([spec.vendor_id]),
        0x1002 => numbers([spec.compute_units?]),
        0x101F => spec.memory?.to_ne_bytes().into(),
        0x1027 => numbers([u32::from(!device.is_offline)]),
        NAME => text(&spec.name),
        0x102C => text(&spec.vendor),
        0x102D => text(&spec.driver_version),
        0x1031 => words([handle(platform) as usize]),
        0x1035 => numbers([spec.unified_memory?.into()]),
        0x1042 => words([device.parent.map_or(0, |parent| handle(parent) as usize)]),
        // One `cl_name_version`, from drivers of OpenCL 3.0.
        0x1060 if platform.spec.version.starts_with("OpenCL 3") => {
            [numbers([1 << 22]), format!("{:\0<64}", "cl_khr_fp64").into()].concat()
        }
        0x106A => u128::from_str_radix(&spec.uuid.as_ref()?.replace('-', ""), 16)
            .unwrap()
            .to_be_bytes()
            .into(),
        0x4008 => numbers([address_parts(&spec.nvidia_address)?[1]]),
        0x4009 => {
            address_parts(&spec.nvidia_address).map(|parts| numbers([parts[2] << 3 | parts[3]]))?
        }
        0x400A => numbers([address_parts(&spec.nvidia_address)?[0]]),
        0x4034 => numbers([spec.pcie_id?]),
        0x4037 if device.is_offline => vec![0; 24],
        0x4037 => [
            numbers([1]),
            vec![0; 17],
            address_parts(&spec.topology)?.iter().map(|&part| part as u8).collect(),
        ]
        .concat(),
        0x4038 => text(spec.board.as_ref()?),
        0x404A => isa().map(|isa| numbers([isa[..isa.len() - 2].parse().unwrap()]))?,
        0x404B => isa().map(|isa| numbers([isa[isa.len() - 2..][..1].parse().unwrap()]))?,
        0x4088 if is_amd => numbers([peers().count() as u32]),
        P2P_DEVICES if is_amd => words(peers()),
        0x410F => numbers(address_parts(&spec.pci_bus_info)?),
        0x4000.. if !is_amd => return None,
        _ => common_answer(query)?,
    })
}

fn common_answer(query: u32) -> Option<Vec<u8>> {
    static ANSWERS: std::sync::LazyLock<Vec<(u32, Vec<u8>)>> =
        std::sync::LazyLock::new(|| COMMON_ANSWERS.lines().filter_map(parse_answer).collect());
    ANSWERS.iter().find(|answer| answer.0 == query).map(|answer| answer.1.clone())
}

fn parse_answer(line: &str) -> Option<(u32, Vec<u8>)> {
    let [query, _name, kind, value] = line.splitn(4, ' ').collect::<Vec<_>>().try_into().ok()?;
    let bytes = match kind {
        "text" => text(value.trim_matches('"')),
        "u32" => numbers([value.parse().ok()?]),
        _ => words(value.split(' ').filter_map(|number| number.parse().ok())),
    };
    Some((u32::from_str_radix(query, 16).ok()?, bytes))
}
