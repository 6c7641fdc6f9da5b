//! The dispatch table: 146 slots as AMD's, and then a page that faults.

use std::ffi::{CStr, c_char, c_void};
use std::os::fd::AsRawFd;
use std::ptr::null_mut;

use crate::spec::{Fake, spec};
use crate::{calls, info};

const PAGE: usize = 4096;
#[cfg(target_pointer_width = "64")]
const ICD2_TAG: usize = 0x4F50_454E_434C_3331;
#[cfg(target_pointer_width = "32")]
const ICD2_TAG: usize = 0x434C_3331;

fn functions() -> [(usize, &'static str, *mut c_void); 14] {
    [
        (1, "clGetPlatformInfo", info::platform as _),
        (2, "clGetDeviceIDs", calls::device_ids as _),
        (3, "clGetDeviceInfo", info::device as _),
        (4, "clCreateContext", calls::create_context as _),
        (5, "clCreateContextFromType", calls::create_context_from_type as _),
        (7, "clReleaseContext", succeed as _),
        (8, "clGetContextInfo", info::context as _),
        (26, "clCreateProgramWithSource", calls::create_program as _),
        (65, "clGetExtensionFunctionAddress", crate::get_address as _),
        (74, "clGetGLContextInfoKHR", calls::gl_context_info as _),
        (93, "clCreateSubDevices", calls::create_sub_devices as _),
        (94, "clRetainDevice", succeed as _),
        (95, "clReleaseDevice", succeed as _),
        (107, "clGetExtensionFunctionAddressForPlatform", address_for_platform as _),
    ]
}

extern "C" fn succeed() -> i32 {
    0
}

extern "C" fn refuse() -> i32 {
    -59
}

unsafe extern "C" fn address_for_platform(_: usize, name: *const c_char) -> *mut c_void {
    crate::get_address(name)
}

pub unsafe extern "C" fn function_by_name(_: usize, name: *const c_char) -> *mut c_void {
    let name = CStr::from_ptr(name).to_str().unwrap();
    functions().iter().find(|entry| entry.1 == name).map_or(null_mut(), |entry| entry.2)
}

/// The slots that a loader without ICD 2.0 calls.
fn plain_slots(length: usize) -> Vec<usize> {
    let is_null = |slot| matches!(slot, 0 | 75..=80 | 89..=91 | 109..=122 | 149..);
    let filler = |slot| if is_null(slot) { 0 } else { refuse as *const () as usize };
    let mut slots: Vec<usize> = (0..length).map(filler).collect();
    for (slot, _, function) in functions().into_iter().filter(|&(slot, ..)| slot < length) {
        slots[slot] = function as usize;
    }
    slots
}

/// It lies in the library's own data: with no function in it, only that shows whose it is.
fn build_tagged(mut slots: Vec<usize>) -> usize {
    #[repr(align(4096))]
    struct TwoPages(#[expect(dead_code)] [u8; 2 * PAGE]);
    static mut PAGES: TwoPages = TwoPages([0; 2 * PAGE]);

    (slots[0], slots[31]) = (ICD2_TAG, ICD2_TAG);
    // SAFETY: this runs once, and only the two pages are written and protected.
    unsafe {
        let end = (&raw mut PAGES).byte_add(PAGE).cast::<usize>();
        libc::mprotect(end.cast(), PAGE, libc::PROT_NONE);
        end.sub(slots.len()).copy_from(slots.as_ptr(), slots.len());
        end.sub(slots.len()) as usize
    }
}

/// The address of a new table of the kind that the machine file asks for.
pub fn build() -> usize {
    let Fake { table: kind, slots: length, .. } = spec().fake();
    let slots = match kind.as_str() {
        // Nothing but the tags: all that such a driver owes a loader that knows them.
        "icd2" => return build_tagged(vec![0; *length]),
        "icd2-with-functions" => return build_tagged(plain_slots(*length)),
        // An OpenCL 1.1 driver need have no later slots.
        _ if spec().platform[0].version.starts_with("OpenCL 1.1") => plain_slots(93),
        _ => plain_slots(146),
    };
    let bytes: Vec<u8> = slots.iter().flat_map(|slot| slot.to_ne_bytes()).collect();
    let page = [vec![0; PAGE - bytes.len()], bytes.clone()].concat();
    // SAFETY: only the two fresh pages are written, protected and mapped over.
    unsafe {
        let start = libc::mmap(
            null_mut(),
            2 * PAGE,
            libc::PROT_NONE,
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
            -1,
            0,
        );
        libc::mprotect(start, PAGE, libc::PROT_READ | libc::PROT_WRITE);
        start.cast::<u8>().copy_from(page.as_ptr(), PAGE);
        if kind == "read-only" {
            libc::mprotect(start, PAGE, libc::PROT_READ);
        } else if kind == "sealed" {
            // A shared mapping of a file opened for reading can never be made writable.
            let path = format!("/proc/self/fd/{}", libc::memfd_create(c"table".as_ptr(), 0));
            std::fs::write(&path, &page).unwrap();
            let file = std::fs::File::open(path).unwrap();
            libc::mmap(
                start,
                PAGE,
                libc::PROT_READ,
                libc::MAP_SHARED | libc::MAP_FIXED,
                file.as_raw_fd(),
                0,
            );
        }
        start as usize + PAGE - bytes.len()
    }
}
