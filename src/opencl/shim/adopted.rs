//! A platform that is under our rules.

use once_cell::race::OnceBox;

use crate::host::lock::Locked;
use crate::opencl::ffi::{DeviceList, Platform, SlotValue};

/// How far we could take a platform's table over.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Steering {
    /// With the number of the table's hooks.
    Hooked(usize),
    /// By a copy of clsteer that does not know of this one.
    ByAnotherCopy,
    Untouched,
}

pub struct AdoptedPlatform {
    pub platform: Platform,
    pub steering: Steering,
    /// `skip-drivers` names it.
    pub is_skipped: bool,
    /// 0 unless a later loader brought it, after the program had seen devices. It rises with each
    /// such loader.
    pub arrival: usize,
    /// Our `clCreateProgramWithBinary`, which stays out of the table until a device needs it.
    binary_hook: Option<SlotValue>,
    devices: OnceBox<DeviceList>,
}

impl AdoptedPlatform {
    pub fn new(
        platform: Platform,
        steering: Steering,
        is_skipped: bool,
        arrival: usize,
        binary_hook: Option<SlotValue>,
    ) -> Self {
        Self { platform, steering, is_skipped, arrival, binary_hook, devices: OnceBox::new() }
    }

    /// Hooks `clCreateProgramWithBinary`. If that fails, the driver refuses binaries for a device's
    /// true ISA, as it does without us.
    pub fn hook_binaries(&self) {
        static WRITING: Locked<()> = Locked::new(());
        let Self { platform, binary_hook, .. } = self;
        let table = platform.loaders_table().unwrap_or(platform.table());
        // SAFETY: the hook is the one for this driver, and we are never unloaded. The lock keeps
        // our other threads from changing the page's protection meanwhile.
        let _ = WRITING.with(|()| unsafe {
            table.write(binary_hook.as_slice(), platform.table_is_beside_code)
        });
    }

    /// The first call starts the devices, so it should come as late as it can.
    pub fn devices(&self) -> &DeviceList {
        self.devices.get_or_init(|| {
            let list = if self.is_skipped {
                DeviceList::default()
            } else {
                DeviceList::of(&self.platform)
            };
            Box::new(list)
        })
    }
}
