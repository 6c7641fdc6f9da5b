//! Platforms, devices and contexts. None is ever freed.

use std::ffi::{CString, c_void};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::spec::{DeviceSpec, PlatformSpec, spec};

pub const DEFAULT: u64 = 1;

/// How every object starts: its table, then ICD 2.0's dispatch data.
#[repr(C)]
pub struct Header(usize, AtomicUsize);

#[repr(C)]
pub struct Platform {
    pub header: Header,
    pub spec: &'static PlatformSpec,
    pub devices: Vec<Device>,
    pub offline: Vec<Device>,
}

#[repr(C)]
pub struct Device {
    pub header: Header,
    pub spec: DeviceSpec,
    pub platform: usize,
    pub parent: Option<&'static Device>,
    pub is_offline: bool,
}

#[repr(C)]
pub struct Context {
    pub header: Header,
    pub devices: Vec<&'static Device>,
    pub properties: Vec<isize>,
}

pub struct Driver {
    pub library_name: CString,
    pub platforms: Vec<Platform>,
}

pub fn driver() -> &'static Driver {
    static DRIVER: LazyLock<Driver> = LazyLock::new(|| {
        let table = crate::table::build();
        let header = || Header(table, AtomicUsize::new(0));
        let platforms = spec().platform.iter().enumerate().map(|(platform, spec)| {
            let device = |spec, is_offline| Device {
                header: header(),
                spec,
                platform,
                parent: None,
                is_offline,
            };
            let offline =
                ["gfx900", "gfx900:xnack-", "gfx1036", "gfx1100"].map(|name| DeviceSpec {
                    name: name.into(),
                    vendor_id: 0x1002,
                    driver_version: "3635.0 [Offline]".into(),
                    board: Some(String::new()),
                    compute_units: Some(0),
                    ..DeviceSpec::default()
                });
            Platform {
                header: header(),
                spec,
                devices: spec.device.iter().map(|spec| device(spec.clone(), false)).collect(),
                offline: offline.into_iter().map(|spec| device(spec, true)).collect(),
            }
        });
        Driver {
            library_name: CString::new(spec().platform[0].library.clone()).unwrap(),
            platforms: platforms.collect(),
        }
    });
    &DRIVER
}

pub fn handle<T>(object: &T) -> *const c_void {
    std::ptr::from_ref(object).cast()
}

impl Header {
    pub fn for_child(&self) -> Self {
        Self(self.0, self.1.load(Ordering::Relaxed).into())
    }
}

impl Device {
    pub fn platform(&self) -> &'static Platform {
        &driver().platforms[self.platform]
    }

    pub fn types(&self) -> u64 {
        match self.spec.r#type.as_str() {
            "cpu" => 2,
            "accelerator" => 8,
            "custom" => 16,
            _ => 4,
        }
    }
}

pub unsafe extern "C" fn set_dispatch_data(platform: &Platform, data: usize) -> i32 {
    let devices = platform.devices.iter().chain(&platform.offline).map(|device| &device.header);
    devices.chain([&platform.header]).for_each(|header| header.1.store(data, Ordering::Relaxed));
    0
}
