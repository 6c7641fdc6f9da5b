//! Libraries as the dynamic linker hands them out. Every function here takes the linker's lock.

use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};

/// A `dlopen` handle that is never closed, so the library stays mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Library(usize);

impl Library {
    /// Loads a library as a loader would. The error is the dynamic linker's own message.
    ///
    /// # Safety
    /// This runs the library's constructors, so it must be one that the user has registered.
    pub unsafe fn load(name: &Path) -> Result<Self, String> {
        if is_special_file(name) {
            return Err(format!("{}: not a regular file", name.display()));
        }
        // SAFETY: the user has asked for this library to be loaded.
        unsafe { Self::dlopen(name, 0) }
    }

    /// The library of this path or SONAME, if the process has it already.
    pub fn loaded(name: &Path) -> Option<Self> {
        if is_special_file(name) { None } else { Self::of_image(name) }
    }

    /// Likewise, for a name that the dynamic linker itself has given. That takes no look at a file.
    fn of_image(name: &Path) -> Option<Self> {
        // SAFETY: with RTLD_NOLOAD only a library that the host has loaded itself can run code.
        unsafe { Self::dlopen(name, libc::RTLD_NOLOAD) }.ok()
    }

    /// # Safety
    /// As [`Self::load`], unless `flags` has `RTLD_NOLOAD`.
    unsafe fn dlopen(name: &Path, flags: c_int) -> Result<Self, String> {
        let name = CString::new(name.as_os_str().as_bytes())
            .map_err(|_| "the library's name has a NUL byte")?;
        // SAFETY: `name` is a C string, and any code that runs is a registered library's.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | flags) };
        if handle.is_null() { Err(take_error()) } else { Ok(Self(handle.expose_provenance())) }
    }

    /// The address of a symbol in the library or in one that it needs.
    pub fn symbol(self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the handle is open, and `name` is a C string.
        let address = unsafe { libc::dlsym(self.0 as *mut c_void, name.as_ptr()) };
        if address.is_null() {
            // The host's next dlerror must not report our miss.
            take_error();
        }
        NonNull::new(address)
    }

    /// Where this library's own `dlopen` looks for a bare name, without the directories at the end
    /// that `other` searches too.
    pub fn search_path_beyond(self, other: Self) -> Vec<PathBuf> {
        let mut own = self.search_path();
        let mut others = other.search_path();
        while !own.is_empty() && own.last() == others.last() {
            own.pop();
            others.pop();
        }
        own
    }

    /// See `RTLD_DI_SERINFO` in dlinfo(3).
    fn search_path(self) -> Vec<PathBuf> {
        /// glibc's `Dl_serpath`. The `Dl_serinfo` that heads a list of them has the same layout,
        /// and holds the list's size in bytes and its length.
        #[derive(Clone, Copy, Default)]
        #[repr(C)]
        struct Record {
            name_or_size: usize,
            flags_or_count: u32,
        }

        let ask = |request, list: &mut [Record]| {
            // SAFETY: the first request fills one record, and the second gets the room that the
            // first asked for.
            unsafe { libc::dlinfo(self.0 as *mut c_void, request, list.as_mut_ptr().cast()) == 0 }
        };
        let mut list = vec![Record::default(); 2];
        if !ask(libc::RTLD_DI_SERINFOSIZE, &mut list) {
            return Vec::new();
        }
        let head = list[0];
        list.resize(head.name_or_size / size_of::<Record>() + 2, Record::default());
        if !ask(libc::RTLD_DI_SERINFO, &mut list) {
            return Vec::new();
        }
        let directory = |record: &Record| {
            // SAFETY: each name is a C string within `list`.
            let name = unsafe { CStr::from_ptr(record.name_or_size as *const _) };
            PathBuf::from(OsStr::from_bytes(name.to_bytes()))
        };
        list[1..].iter().take(head.flags_or_count as usize).map(directory).collect()
    }
}

/// Keeps one of the host's libraries mapped while we look at it. The host may want to unload it
/// later: AMD's runtime starts afresh only if it was unloaded in between.
pub(super) struct Hold {
    library: Library,
    is_for_ever: AtomicBool,
}

impl Hold {
    /// `name` is one that the dynamic linker itself has given.
    pub fn on(name: &Path) -> Option<Self> {
        Some(Self { library: Library::of_image(name)?, is_for_ever: AtomicBool::new(false) })
    }

    pub fn symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        self.library.symbol(name)
    }

    /// The address at which the library is loaded.
    pub fn base(&self) -> Option<usize> {
        let (handle, mut map) = (self.library.0 as *mut c_void, std::ptr::null::<usize>());
        // SAFETY: the handle is open. The request gives its `link_map`, which starts with `l_addr`.
        unsafe {
            libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut map).cast());
            map.as_ref().copied()
        }
    }

    pub fn keep_for_ever(&self) -> Library {
        self.is_for_ever.store(true, Ordering::Relaxed);
        self.library
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if !*self.is_for_ever.get_mut() {
            // SAFETY: the handle is from our own dlopen, and no copy of it was handed out.
            unsafe { libc::dlclose(self.library.0 as *mut c_void) };
        }
    }
}

/// dlopen would wait for ever on a FIFO.
fn is_special_file(name: &Path) -> bool {
    let is_path = name.as_os_str().as_bytes().contains(&b'/');
    is_path && name.metadata().is_ok_and(|found| !found.is_file())
}

fn take_error() -> String {
    // SAFETY: dlerror gives NULL or a C string that lasts until this thread's next dl call.
    unsafe { libc::dlerror().as_ref().map(|text| CStr::from_ptr(text).to_string_lossy().into()) }
        .unwrap_or_default()
}
