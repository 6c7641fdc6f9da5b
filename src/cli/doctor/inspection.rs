//! What a probe cannot share with another program: the libraries that it has mapped, its sandbox,
//! and the time of its start. This only reads `/proc` and a unit's settings, and loads nothing.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::config::Api;
use crate::gpu::{Detail, Gpu, Hardware, SystemRoot, Vendor};
use crate::sys::Env;
use crate::sys::fs::{below, entries};
use crate::sys::text::file_name;
use nix::sys::stat::{major, minor};
use nix::sys::statvfs::{FsFlags, statvfs};

use crate::cli::systemd::devices;
use crate::cli::systemd::unit::Unit;

pub const KFD: &str = "/dev/kfd";
pub const NVIDIA_CONTROL: &str = "/dev/nvidiactl";
/// The start of the file name of each API's loader or runtime.
const API_LIBRARIES: [(Api, &str); 4] = [
    (Api::OpenCl, "libOpenCL"),
    (Api::Hip, "libamdhip64"),
    (Api::Cuda, "libcuda.so"),
    (Api::Vulkan, "libvulkan.so"),
];
const OTHER_RUNTIMES: [&str; 4] =
    ["libhsa-runtime64", "libamdocl", "libnvidia-opencl", "libigdrcl"];
/// The unit of the times in `/proc/PID/stat` is 1/100 s on all of our processors.
const MICROSECONDS_PER_TICK: u64 = 10_000;

/// The facts about a process, or about a stopped service.
#[derive(Default)]
pub struct Inspection {
    pub libraries: Vec<MappedLibrary>,
    pub device_files: Vec<DeviceFile>,
    /// Its directory for temporary files, if it cannot write there.
    pub read_only_temp: Option<Blocked>,
    /// It has a device file of some GPU open.
    pub holds_a_gpu: bool,
}

pub struct MappedLibrary {
    pub path: String,
    pub state: LibraryState,
}

#[derive(Clone, Copy, PartialEq)]
pub enum LibraryState {
    /// The path names the same file for us.
    Current,
    /// The file was deleted or replaced after it was mapped.
    Replaced,
    /// The path names another file for us, or none, as that of a container does.
    Foreign,
}

/// A device file that this machine's GPUs need.
#[derive(Default)]
pub struct DeviceFile {
    pub path: String,
    pub blocked: Option<Blocked>,
    /// udev set it up after the process had started, and the process does not have it open.
    pub came_late: bool,
}

/// A path that a sandbox keeps from the program.
pub struct Blocked {
    pub path: String,
    /// The setting of its unit that does so, if we found one.
    pub setting: Option<String>,
}

/// The sandbox of a program. A running process shows it, and its unit names the settings.
struct Sandbox<'a> {
    process: Option<&'a Path>,
    unit: Option<&'a Unit>,
}

impl Inspection {
    /// `process` is its directory in `/proc`, and `env` its environment.
    pub fn new(process: Option<&Path>, unit: Option<&Unit>, env: &Env, sysfs: &Path) -> Self {
        let sandbox = Sandbox { process, unit };
        let descriptors = process.into_iter().flat_map(|process| entries(&process.join("fd")));
        let open: BTreeSet<PathBuf> = descriptors.flat_map(fs::read_link).collect();
        let start = process.and_then(start_time);
        let device_file = |(path, groups): (String, &[&str])| {
            let set_up = set_up_time(&SystemRoot::around(sysfs).locate(&path));
            let is_newer = start.zip(set_up).is_some_and(|(start, set_up)| start < set_up);
            DeviceFile {
                blocked: sandbox.blocks_device(&path, groups),
                came_late: is_newer && !open.contains(Path::new(&path)),
                path,
            }
        };
        let device_files: Vec<_> =
            needed_device_files(sysfs).into_iter().map(device_file).collect();
        Self {
            libraries: process.map(mapped_libraries).unwrap_or_default(),
            read_only_temp: sandbox
                .blocks_writing(env.absolute_path("TMPDIR").unwrap_or(Path::new("/tmp"))),
            holds_a_gpu: device_files.iter().any(|file| open.contains(Path::new(&file.path))),
            device_files,
        }
    }

    /// The mapped loaders, runtimes and drivers of GPUs.
    pub fn gpu_libraries(&self) -> impl Iterator<Item = &MappedLibrary> {
        self.libraries.iter().filter(|library| is_for_gpus(&library.path))
    }

    /// For each API that it has mapped, the library that a probe is to start.
    pub fn api_libraries(&self) -> Vec<(Api, PathBuf)> {
        let find = |(api, start)| Some((api, self.loadable(start)?.to_owned()));
        API_LIBRARIES.into_iter().filter_map(find).collect()
    }

    /// Like [`Self::library`], but only if its path names the same file for us.
    pub fn loadable(&self, start: &str) -> Option<&Path> {
        let library = self.library(start).filter(|it| it.state == LibraryState::Current)?;
        Some(Path::new(&library.path))
    }

    /// A mapped library whose file name has this start.
    pub fn library(&self, start: &str) -> Option<&MappedLibrary> {
        self.libraries.iter().find(|library| file_name(&library.path).starts_with(start))
    }
}

impl Sandbox<'_> {
    /// `KEY=VALUE`, if the unit has that.
    fn setting(&self, key: &str, value: &str) -> Option<String> {
        (self.unit?.value(key) == value).then(|| format!("{key}={value}"))
    }

    /// Whether one of these lists of the unit names the path, or a directory above it.
    fn lists(&self, keys: &[&str], path: &Path) -> bool {
        let mut items =
            self.unit.iter().flat_map(|unit| keys.iter().flat_map(|key| unit.words(key)));
        items.any(|item| {
            let mut parts = item.trim_start_matches(['-', '+']).split(':');
            parts.any(|part| part.starts_with('/') && path.starts_with(part))
        })
    }

    /// Whether a file that we have is missing for the program. `setting` would explain that.
    fn hides(&self, path: &str, setting: Option<String>) -> Option<Blocked> {
        let look_in = |process: &Path| below(&process.join("root"), path).symlink_metadata();
        let is_hidden = match self.process {
            Some(process) => {
                look_in(Path::new("/proc/self")).is_ok()
                    && look_in(process).is_err_and(|error| error.kind() == ErrorKind::NotFound)
            }
            None => setting.is_some() && !self.lists(&["BindPaths"], Path::new(path)),
        };
        is_hidden.then(|| Blocked { path: path.into(), setting })
    }

    /// `groups` are the names of the file's driver in `/proc/devices`.
    fn blocks_device(&self, path: &str, groups: &[&str]) -> Option<Blocked> {
        let private = self.setting("PrivateDevices", "yes");
        self.hides(path, private.clone()).or_else(|| {
            let list = devices::own_list(self.unit?)?;
            let setting = private.or(self.setting("DevicePolicy", "closed"));
            let setting = setting.or(self.setting("DevicePolicy", "strict"));
            (!devices::allows(&list, Path::new(path), groups)).then(|| Blocked {
                path: path.into(),
                setting: setting.or(Some("DeviceAllow=".into())),
            })
        })
    }

    fn blocks_writing(&self, directory: &Path) -> Option<Blocked> {
        let listed = ["ReadOnlyPaths", "InaccessiblePaths"]
            .into_iter()
            .find(|key| self.lists(&[key], directory))
            .map(|key| format!("{key}="));
        let setting = self.setting("ProtectSystem", "strict").or(listed);
        let is_read_only = match self.process {
            Some(process) => statvfs(&below(&process.join("root"), directory))
                .is_ok_and(|mount| mount.flags().contains(FsFlags::ST_RDONLY)),
            // Many settings make some other directory writable, so only /tmp can be told.
            None => {
                setting.is_some()
                    && directory == Path::new("/tmp")
                    && self.setting("PrivateTmp", "no").is_some()
                    && !self
                        .lists(&["ReadWritePaths", "BindPaths", "TemporaryFileSystem"], directory)
            }
        };
        is_read_only.then(|| Blocked { path: directory.display().to_string(), setting })
    }
}

fn is_for_gpus(path: &str) -> bool {
    let mut starts = API_LIBRARIES.map(|(_, start)| start).into_iter().chain(OTHER_RUNTIMES);
    starts.any(|start| file_name(path).starts_with(start))
}

/// The device files of this machine's GPUs, each with its driver's names in `/proc/devices`.
fn needed_device_files(sysfs: &Path) -> Vec<(String, &'static [&'static str])> {
    let mut files: Vec<(String, &[&str])> = Vec::new();
    let gpus = Gpu::all(&Hardware::read(sysfs, Detail::Quick));
    if gpus.iter().any(|gpu| gpu.kfd_node.is_some()) {
        files.push((KFD.into(), &["kfd"]));
    }
    if gpus.iter().any(Gpu::has_nvidia_driver) {
        files.push((NVIDIA_CONTROL.into(), &["nvidiactl", "nvidia", "nvidia-frontend"]));
    }
    for gpu in gpus.iter().filter(|gpu| matches!(gpu.vendor(), Some(Vendor::Amd | Vendor::Intel))) {
        files.extend(gpu.render_node.map(|node| (node.to_string(), &["drm"][..])));
    }
    files
}

fn mapped_libraries(process: &Path) -> Vec<MappedLibrary> {
    let maps = fs::read(process.join("maps")).unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    let paths: BTreeSet<&str> = paths.filter(|path| file_name(path).contains(".so")).collect();
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let library = |path: &str| {
        let theirs = identity(&below(&process.join("root"), path));
        let (path, state) = match path.strip_suffix(" (deleted)") {
            Some(path) => (path, LibraryState::Replaced),
            None if theirs.is_some() && theirs == identity(Path::new(path)) => {
                (path, LibraryState::Current)
            }
            None => (path, LibraryState::Foreign),
        };
        MappedLibrary { path: path.into(), state }
    };
    paths.into_iter().map(library).collect()
}

/// When a process started, in microseconds since the boot.
fn start_time(process: &Path) -> Option<u64> {
    let stat = fs::read_to_string(process.join("stat")).ok()?;
    // That is field 22. Field 2 is the name in parentheses, which may hold anything.
    let ticks: u64 = stat.rsplit_once(") ")?.1.split(' ').nth(19)?.parse().ok()?;
    Some((ticks + 1) * MICROSECONDS_PER_TICK)
}

/// When udev first set up a device file, in microseconds since the boot. The file's own times would
/// not do, as a login changes them, and the clock may have been set since.
fn set_up_time(device_file: &Path) -> Option<u64> {
    let number = device_file.metadata().ok()?.rdev();
    let record = format!("/run/udev/data/c{}:{}", major(number), minor(number));
    fs::read_to_string(record).ok()?.lines().find_map(|line| line.strip_prefix("I:")?.parse().ok())
}
