//! The executable and the libraries that are mapped into this process.

use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;

/// A reference to a library that is never given back, so the library stays mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Library(NonNull<c_void>);

// SAFETY: a dlopen handle may be used from any thread.
unsafe impl Send for Library {}
// SAFETY: as above.
unsafe impl Sync for Library {}

impl Library {
    /// Loads a library as a loader would. The error is the dynamic linker's own message.
    ///
    /// # Safety
    /// Runs the library's constructors: it must be one that the user has registered.
    pub unsafe fn load(name: &Path) -> Result<Self, String> {
        // SAFETY: the caller vouches for the library.
        unsafe { Self::dlopen(name, 0) }
    }

    /// The library of this path or SONAME, if the process has it already.
    pub fn loaded(name: &Path) -> Option<Self> {
        // SAFETY: with RTLD_NOLOAD no new code runs.
        unsafe { Self::dlopen(name, libc::RTLD_NOLOAD) }.ok()
    }

    /// # Safety
    /// As [`Self::load`], unless `flags` has `RTLD_NOLOAD`.
    unsafe fn dlopen(name: &Path, flags: c_int) -> Result<Self, String> {
        let bytes = name.as_os_str().as_bytes();
        // dlopen would wait for ever on a FIFO.
        if bytes.contains(&b'/') && name.metadata().is_ok_and(|found| !found.is_file()) {
            return Err(format!("{}: not a regular file", name.display()));
        }
        let name = CString::new(bytes).map_err(|_| "the library's name has a NUL byte")?;
        // SAFETY: `name` is a C string, and the caller vouches for the library.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | flags) };
        NonNull::new(handle).map(Self).ok_or_else(take_error)
    }

    /// The address of a symbol in the library or in one that it needs.
    pub fn symbol(self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the handle is never closed, and `name` is a C string.
        let address = NonNull::new(unsafe { libc::dlsym(self.0.as_ptr(), name.as_ptr()) });
        if address.is_none() {
            // The host's next dlerror must not report our miss.
            take_error();
        }
        address
    }
}

/// glibc's `Dl_serpath`. The `Dl_serinfo` that heads a list of them is of the same size: the
/// list's size in bytes, and its length.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct SearchRecord {
    name_or_size: usize,
    flags_or_count: u32,
}

impl Library {
    /// Where this library's own `dlopen` looks for a bare name, up to the directories that
    /// `other`'s search ends with too.
    pub fn search_path_beyond(self, other: Self) -> Vec<PathBuf> {
        let (mut own, mut others) = (self.search_path(), other.search_path());
        while others.pop().is_some_and(|last| own.last() == Some(&last)) {
            own.pop();
        }
        own
    }

    fn search_path(self) -> Vec<PathBuf> {
        // SAFETY: each request gets the room that the one before it asked for.
        let ask = |request, list: &mut [SearchRecord]| unsafe { libc::dlinfo(self.0.as_ptr(), request, list.as_mut_ptr().cast()) } == 0;
        let mut list = vec![SearchRecord::default(); 2];
        if !ask(libc::RTLD_DI_SERINFOSIZE, &mut list) {
            return Vec::new();
        }
        let head = list[0];
        list.resize(head.name_or_size / size_of::<SearchRecord>() + 2, SearchRecord::default());
        let count =
            if ask(libc::RTLD_DI_SERINFO, &mut list) { head.flags_or_count as usize } else { 0 };
        // SAFETY: each name is a C string within `list`.
        let name =
            |record: &SearchRecord| unsafe { CStr::from_ptr(record.name_or_size as *const _) };
        list[1..]
            .iter()
            .take(count)
            .map(|record| OsStr::from_bytes(name(record).to_bytes()).into())
            .collect()
    }
}

fn take_error() -> String {
    // SAFETY: dlerror gives NULL or a C string that lasts until this thread's next dl call.
    unsafe { libc::dlerror().as_ref().map(|text| CStr::from_ptr(text).to_string_lossy().into()) }
        .unwrap_or_default()
}

struct Segment {
    addresses: Range<usize>,
    flags: u32,
}

/// One mapped ELF file, kept mapped from here on.
pub struct Image {
    /// As it was opened; empty for the executable.
    pub path: PathBuf,
    pub base: usize,
    /// `None` only for an image outside our link namespace.
    pub library: Option<Library>,
    segments: Vec<Segment>,
}

impl Image {
    pub fn containing(address: usize) -> Option<Self> {
        let mut search: (usize, Option<Self>) = (address, None);
        // SAFETY: `visit` gets the pointer type that it expects, and only during this call.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
        let mut image = search.1?;
        image.library = Library::loaded(&image.path);
        Some(image)
    }

    pub fn contains(&self, address: usize) -> bool {
        self.segments.iter().any(|segment| segment.addresses.contains(&address))
    }

    pub fn is_executable_at(&self, address: usize) -> bool {
        let holds = |segment: &&Segment| segment.addresses.contains(&address);
        self.segments.iter().find(holds).is_some_and(|segment| segment.flags & libc::PF_X != 0)
    }

    /// The address of a symbol that this very image defines.
    pub fn own_symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        self.library?.symbol(name).filter(|address| self.contains(address.as_ptr().addr()))
    }

    /// The first constant C string in the image that contains `part`.
    pub fn string_containing(&self, part: &str) -> Option<&[u8]> {
        self.library?;
        let mut constant = self
            .segments
            .iter()
            .filter(|segment| segment.flags & (libc::PF_R | libc::PF_W) == libc::PF_R);
        constant.find_map(|Segment { addresses, .. }| {
            // SAFETY: the segment is readable, never written, and pinned by `self.library`.
            let bytes = unsafe {
                std::slice::from_raw_parts(addresses.start as *const u8, addresses.len())
            };
            let (before, after) = bytes.split_at(memchr::memmem::find(bytes, part.as_bytes())?);
            let start = memchr::memrchr(0, before).map_or(0, |nul| nul + 1);
            Some(&bytes[start..before.len() + memchr::memchr(0, after)?])
        })
    }
}

/// # Safety
/// Only for `dl_iterate_phdr`, with `search` pointing to the pair in [`Image::containing`].
unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
    // SAFETY: the C library passes a valid record, and our own pointer back.
    let (info, (address, found)) =
        unsafe { (&*info, &mut *search.cast::<(usize, Option<Image>)>()) };
    // SAFETY: the record has `dlpi_phnum` program headers.
    let headers = unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
    let base = info.dlpi_addr as usize;
    let segments = headers.iter().filter(|header| header.p_type == libc::PT_LOAD).map(|header| {
        let start = base.wrapping_add(header.p_vaddr as usize);
        Segment {
            addresses: start..start.wrapping_add(header.p_memsz as usize),
            flags: header.p_flags,
        }
    });
    if !segments.clone().any(|segment| segment.addresses.contains(address)) {
        return 0;
    }
    // SAFETY: the name is a C string, empty for the executable.
    let path = OsStr::from_bytes(unsafe { CStr::from_ptr(info.dlpi_name) }.to_bytes()).into();
    *found = Some(Image { path, base, library: None, segments: segments.collect() });
    1
}
