//! The view in terms of handles, as the hooks of one table serve it. It never changes once made.

#![forbid(unsafe_code)]

use super::adopted::AdoptedPlatform;
use super::answers::Answers;
use crate::opencl::ffi::sys::*;
use crate::opencl::ffi::{Device, DeviceId, Error, PlatformId, Result, RootDevice};
use crate::opencl::model::View;

const KNOWN_TYPES: cl_device_type = CL_DEVICE_TYPE_DEFAULT
    | CL_DEVICE_TYPE_CPU
    | CL_DEVICE_TYPE_GPU
    | CL_DEVICE_TYPE_ACCELERATOR
    | CL_DEVICE_TYPE_CUSTOM;

/// Drivers let stray bits pass beside a known one, so we do.
pub fn is_valid_type(device_type: cl_device_type) -> bool {
    device_type & KNOWN_TYPES != 0
}

#[derive(Default)]
pub struct ServedTable {
    /// In the order of the platform list, skipped ones last.
    platforms: Vec<ServedPlatform>,
    /// Every root device, hidden ones too, sorted by id.
    answers: Vec<(DeviceId, Answers)>,
}

pub struct ServedPlatform {
    pub adopted: &'static AdoptedPlatform,
    /// In the order that programs see.
    visible: Vec<Device>,
    /// The visible devices for each combination of the known types, and for `CL_DEVICE_TYPE_ALL`.
    by_type: [Vec<Device>; KNOWN_TYPES as usize + 1],
    of_all_types: Vec<Device>,
    /// The driver's own list is the right one, and no pin depends on it staying so.
    pub is_unchanged: bool,
    /// The driver is one of AMD's own.
    pub is_amd: bool,
    /// What to say when no device fits.
    pub not_found: Error,
}

impl ServedTable {
    /// `index` is the platform's in the machine that `view` was made of.
    pub fn add_platform(
        &mut self,
        adopted: &'static AdoptedPlatform,
        index: usize,
        view: &View,
        is_pinned: bool,
    ) {
        let list = adopted.devices();
        let shown = view.platforms.iter().find(|shown| shown.platform == index);
        let ordinals: Vec<usize> = shown
            .iter()
            .flat_map(|shown| &shown.visible)
            .map(|&device| view.devices[device].ordinal)
            .collect();
        let visible: Vec<&RootDevice> = ordinals.iter().map(|&nth| &list.devices[nth]).collect();
        let is_amd = shown.is_some_and(|shown| shown.driver.is_amd());

        let positions = visible.iter().map(|root| root.device.id()).zip(0..).collect();
        for identity in view.devices.iter().filter(|device| device.platform == index) {
            let device = list.devices[identity.ordinal].device;
            let naming = view.naming(identity);
            self.answers.push((device.id(), Answers::new(device, identity, naming, &positions)));
        }
        self.answers.sort_by_key(|&(device, _)| device);

        let is_drivers_list = ordinals.iter().copied().eq(0..list.devices.len());
        let types = types_with_default(&visible);
        let of_type = |wanted| {
            let fitting = visible.iter().zip(&types).filter(|&(_, bits)| bits & wanted != 0);
            fitting.map(|(root, _)| root.device).collect()
        };
        let in_all = visible.iter().filter(|root| root.is_in_all);
        self.platforms.push(ServedPlatform {
            adopted,
            visible: visible.iter().map(|root| root.device).collect(),
            by_type: std::array::from_fn(|wanted| of_type(wanted as cl_device_type)),
            of_all_types: in_all.map(|root| root.device).collect(),
            is_unchanged: !is_pinned && shown.is_some() && is_drivers_list,
            is_amd,
            not_found: list.error.unwrap_or(CL_DEVICE_NOT_FOUND),
        });
    }

    /// With no id it is the table's first platform, as it is to a driver.
    #[inline(always)]
    pub fn platform(&self, id: Option<PlatformId>) -> Result<&ServedPlatform> {
        let found = match id {
            Some(id) => self.platforms.iter().find(|served| served.adopted.platform.id() == id),
            None => self.platforms.first(),
        };
        found.ok_or(CL_INVALID_PLATFORM)
    }

    /// `None` for what is not a root device.
    #[inline(always)]
    pub fn answers(&self, device: DeviceId) -> Option<&Answers> {
        let position = self.answers.binary_search_by_key(&device, |&(id, _)| id).ok()?;
        Some(&self.answers[position].1)
    }
}

impl ServedPlatform {
    pub fn visible(&self) -> impl Iterator<Item = Device> {
        self.visible.iter().copied()
    }

    #[inline(always)]
    pub fn visible_of_type(&self, device_type: cl_device_type) -> &[Device] {
        match device_type {
            CL_DEVICE_TYPE_ALL => &self.of_all_types,
            _ => &self.by_type[(device_type & KNOWN_TYPES) as usize],
        }
    }
}

/// The default is the first device that is not a custom one, or else the driver's own default.
fn types_with_default(visible: &[&RootDevice]) -> Vec<cl_device_type> {
    let default = visible
        .iter()
        .position(|root| root.type_bits & CL_DEVICE_TYPE_CUSTOM == 0)
        .or_else(|| visible.iter().position(|root| root.can_be_default));
    let mut types: Vec<cl_device_type> =
        visible.iter().map(|root| root.type_bits & !CL_DEVICE_TYPE_DEFAULT).collect();
    if let Some(default) = default {
        types[default] |= CL_DEVICE_TYPE_DEFAULT;
    }
    types
}
