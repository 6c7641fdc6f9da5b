//! The view in terms of handles, as the hooks of one table serve it: immutable and never freed.

use super::answers::{Answers, BUCKETS, bucket};
use crate::cl::sys::*;
use crate::cl::{Error, Handle};
use crate::driver::{Calls, DeviceList, Listed, Platform};
use crate::rules::View;
use crate::sort;

/// Our own type bit, for the devices that `CL_DEVICE_TYPE_ALL` stands for.
const IN_ALL: cl_device_type = 1 << 63;
const KNOWN_TYPES: cl_device_type = CL_DEVICE_TYPE_DEFAULT
    | CL_DEVICE_TYPE_CPU
    | CL_DEVICE_TYPE_GPU
    | CL_DEVICE_TYPE_ACCELERATOR
    | CL_DEVICE_TYPE_CUSTOM;

/// Drivers let stray bits pass beside a known one, so we do.
pub fn is_valid_type(types: cl_device_type) -> bool {
    types & KNOWN_TYPES != 0
}

pub struct Served {
    pub calls: Calls,
    /// In the order of the platform list, skipped ones last.
    platforms: Vec<ServedPlatform>,
    /// In its bucket, each query that we answer for some device, and a bit of its own.
    answered: [(cl_uint, u32); BUCKETS],
    /// A hash table of all root devices, hidden ones too, at most a quarter full.
    devices: Vec<Entry>,
    /// One less than that table's length, which is a power of two.
    mask: usize,
}

struct Entry {
    device: Handle,
    /// The bits of the queries that `answers` has.
    answered: u32,
    /// `None` in a free entry.
    answers: Option<Box<Answers>>,
}

pub struct ServedPlatform {
    pub handle: Handle,
    /// In order, each with its type bits. Only the first is the default.
    visible: Vec<(Handle, cl_device_type)>,
    /// The driver's own list is the right one, and no pin depends on it staying so.
    pub is_as_found: bool,
    pub is_amd: bool,
    /// What to say when no device fits.
    error: Error,
}

impl ServedPlatform {
    #[inline(always)]
    pub fn devices(&self, types: cl_device_type) -> impl Iterator<Item = Handle> {
        let wanted = if types == CL_DEVICE_TYPE_ALL { IN_ALL } else { types & !IN_ALL };
        self.visible.iter().filter(move |device| device.1 & wanted != 0).map(|device| device.0)
    }

    /// The error for a request that no device fits.
    pub fn none_of(&self, types: cl_device_type) -> Error {
        if is_valid_type(types) { self.error } else { CL_INVALID_DEVICE_TYPE }
    }

    pub fn visible(&self) -> impl Iterator<Item = Handle> {
        self.visible.iter().map(|device| device.0)
    }
}

impl Served {
    /// `members` are the platforms that use one table, each with its index in the view's machine.
    pub fn new(
        calls: Calls,
        mut members: Vec<(usize, &Platform, &DeviceList)>,
        view: &View,
        is_pinned: bool,
    ) -> Self {
        let count: usize = members.iter().map(|member| member.2.devices.len()).sum();
        let room = (4 * count).max(64).next_power_of_two();
        let free = || Entry { device: Handle(std::ptr::null_mut()), answered: 0, answers: None };
        let devices = std::iter::repeat_with(free).take(room).collect();
        // No query equals the filler of its own bucket.
        let answered = std::array::from_fn(|bucket| (bucket as cl_uint + 1, 0));
        let mut served = Self { calls, platforms: Vec::new(), answered, devices, mask: room - 1 };

        let position = |index| view.platforms.iter().position(|shown| shown.platform == index);
        sort::by_key(&mut members, |&(index, ..)| position(index).unwrap_or(usize::MAX));
        for (index, platform, list) in members {
            let shown = position(index).map(|position| &view.platforms[position]);
            let ordinals = shown
                .iter()
                .flat_map(|shown| &shown.visible)
                .map(|&device| view.devices[device].ordinal);
            let visible: Vec<&Listed> =
                ordinals.clone().map(|ordinal| &list.devices[ordinal]).collect();
            let positions = sort::into_tree(visible.iter().map(|device| device.handle).zip(0..));
            for device in view.devices.iter().filter(|device| device.platform == index) {
                let (handle, naming) =
                    (list.devices[device.ordinal].handle, &view.outcomes[device.index].naming);
                // SAFETY: the view was made from this very list.
                served.insert(handle, unsafe {
                    Answers::new(platform, handle, device, naming, &positions)
                });
            }
            served.platforms.push(ServedPlatform {
                handle: platform.handle,
                visible: with_types(&visible),
                is_as_found: !is_pinned && shown.is_some() && ordinals.eq(0..list.devices.len()),
                is_amd: shown.is_some_and(|shown| shown.driver.is_amd()),
                error: list.error.unwrap_or(CL_DEVICE_NOT_FOUND),
            });
        }
        served
    }

    fn insert(&mut self, device: Handle, answers: Answers) {
        let mut answered = 0;
        for (query, bit) in answers.queries() {
            self.answered[bucket(query)] = (query, bit);
            answered |= bit;
        }
        let place = self.place_of(device);
        self.devices[place] = Entry { device, answered, answers: Some(Box::new(answers)) };
    }

    #[inline(always)]
    fn entry(&self, place: usize) -> &Entry {
        // SAFETY: the mask keeps the index within the table.
        unsafe { self.devices.get_unchecked(place & self.mask) }
    }

    #[inline(always)]
    fn first_place(device: Handle) -> usize {
        (device.0.addr() as u32).wrapping_mul(0x9e37_79b1) as usize >> 16
    }

    /// The entry that holds the device, or the free one that would.
    #[inline(always)]
    fn place_of(&self, device: Handle) -> usize {
        let mut place = Self::first_place(device);
        while self.entry(place).device != device && self.entry(place).answers.is_some() {
            place = place.wrapping_add(1);
        }
        place & self.mask
    }

    /// False if a glance shows that the query is the driver's to answer.
    #[inline(always)]
    pub fn may_answer(&self, device: Handle, query: cl_uint) -> bool {
        let (answered, bit) = &self.answered[bucket(query)];
        *answered == query && {
            let entry = self.entry(Self::first_place(device));
            entry.device != device || entry.answered & bit != 0
        }
    }

    /// `None` for what is not a root device.
    #[inline(always)]
    pub fn answers(&self, device: Handle) -> Option<&Answers> {
        self.entry(self.place_of(device)).answers.as_deref()
    }

    /// NULL means the table's first platform, as it does to a driver.
    #[inline(always)]
    pub fn platform(&self, handle: Handle) -> Result<&ServedPlatform, Error> {
        let found =
            self.platforms.iter().find(|platform| platform.handle == handle || handle.0.is_null());
        found.ok_or(CL_INVALID_PLATFORM)
    }
}

fn with_types(visible: &[&Listed]) -> Vec<(Handle, cl_device_type)> {
    // "The default OpenCL device cannot be a CL_DEVICE_TYPE_CUSTOM device."
    let default = visible
        .iter()
        .find(|device| device.types & CL_DEVICE_TYPE_CUSTOM == 0)
        .map(|device| device.handle);
    let with_types = |device: &&Listed| {
        let own = device.types & !(CL_DEVICE_TYPE_DEFAULT | IN_ALL);
        let default = if Some(device.handle) == default { CL_DEVICE_TYPE_DEFAULT } else { 0 };
        (device.handle, own | default | if device.is_in_all { IN_ALL } else { 0 })
    };
    visible.iter().map(with_types).collect()
}
