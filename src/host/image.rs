//! The executable and the libraries that are mapped into this process.

use std::borrow::Cow;
use std::ffi::{CStr, OsStr, c_int, c_void};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering};

use once_cell::race::OnceBox;

use super::library::{Hold, Library};
use super::lock::Locked;

struct Segment {
    addresses: Range<usize>,
    flags: u32,
}

/// One mapped ELF file, which stays mapped as long as this value lives.
#[derive(Default)]
pub struct Image {
    path: PathBuf,
    base: usize,
    /// `None` only for an image outside our link namespace.
    hold: Option<Hold>,
    segments: Vec<Segment>,
    dynamic_section: Option<Range<usize>>,
}

/// What `dl_iterate_phdr` hands to [`visit`].
struct Search<'a> {
    is_wanted: &'a dyn Fn(&Image) -> bool,
    /// Filled anew for each image, as a process with ROCm has dozens and we look several times.
    candidate: Image,
    found: Vec<Image>,
}

impl Image {
    fn all_that(is_wanted: &dyn Fn(&Self) -> bool) -> Vec<Self> {
        // The walk holds a lock that glibc does not free in a forked child, so forks must wait.
        static WALK: Locked<()> = Locked::new(());
        let mut search = Search { is_wanted, candidate: Self::default(), found: Vec::new() };
        // SAFETY: `visit` gets a pointer to a `Search`, and only during this call.
        WALK.with(|()| unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) });
        for image in &mut search.found {
            image.hold = Hold::on(&image.path);
        }
        search.found
    }

    pub fn containing(address: usize) -> Option<Self> {
        Self::all_that(&|image| image.contains(address)).pop()
    }

    /// The libraries that have this in their file names.
    pub fn all_named(part: &str) -> Vec<Self> {
        Self::all_that(&|image| image.is_named(part))
    }

    /// Any other image at that address is not opened, which would clear the host's `dlerror`.
    pub fn named_and_containing(part: &str, address: usize) -> Option<Self> {
        Self::all_that(&|image| image.is_named(part) && image.contains(address)).pop()
    }

    fn is_named(&self, part: &str) -> bool {
        let name = self.path.file_name().unwrap_or_default();
        memchr::memmem::find(name.as_bytes(), part.as_bytes()).is_some()
    }

    /// The image that this code is in.
    pub fn own() -> Option<&'static Self> {
        static OWN: OnceBox<Option<Image>> = OnceBox::new();
        OWN.get_or_init(|| Box::new(Self::containing(Self::own as fn() -> _ as usize))).as_ref()
    }

    /// As it was opened; empty for the executable.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_executable(&self) -> bool {
        self.path.as_os_str().is_empty()
    }

    /// The address that it is loaded at, which no other image has.
    pub fn base(&self) -> usize {
        self.base
    }

    /// Keeps it mapped for the rest of the process.
    pub fn keep_loaded(&self) -> Option<Library> {
        self.hold.as_ref().map(Hold::keep_for_ever)
    }

    fn segment_at(&self, address: usize) -> Option<&Segment> {
        self.segments.iter().find(|segment| segment.addresses.contains(&address))
    }

    pub fn contains(&self, address: usize) -> bool {
        self.segment_at(address).is_some()
    }

    pub fn has_code_at(&self, address: usize) -> bool {
        self.segment_at(address).is_some_and(|segment| segment.flags & libc::PF_X != 0)
    }

    /// The address of a symbol in this image or in one that it needs.
    pub fn symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        self.hold.as_ref()?.symbol(name)
    }

    /// The address of a symbol that this very image defines.
    pub fn own_symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        self.symbol(name).filter(|address| self.contains(address.addr().get()))
    }

    /// The read-only segments; none unless we keep the image mapped.
    fn constant_segments(&self) -> impl DoubleEndedIterator<Item = &[u8]> {
        let is_constant = |segment: &&Segment| {
            self.hold.is_some() && segment.flags & (libc::PF_R | libc::PF_W) == libc::PF_R
        };
        self.segments.iter().filter(is_constant).map(|Segment { addresses, .. }| {
            // SAFETY: the segment is read-only, and kept mapped by `self.hold`. The pointers
            // that we replace need relocation, so linkers put them into writable segments.
            unsafe { std::slice::from_raw_parts(addresses.start as *const u8, addresses.len()) }
        })
    }

    /// The bytes at an address, if all are in one segment. They are copied if that is writable,
    /// like the one in which patchelf puts the tables of a wheel's libraries.
    pub fn bytes_at(&self, start: usize, length: usize) -> Option<Cow<'_, [u8]>> {
        let addresses = start..start.checked_add(length)?;
        let constant = self.constant_segments().find_map(|bytes| {
            bytes.get(start.checked_sub(bytes.as_ptr().addr())?..)?.get(..length)
        });
        if let Some(bytes) = constant {
            return Some(bytes.into());
        }
        let segment = self.segment_at(start)?;
        let is_readable = self.hold.is_some() && segment.flags & libc::PF_R != 0;
        if !is_readable || addresses.end > segment.addresses.end {
            return None;
        }
        let read = |address| {
            // SAFETY: the byte is on a readable page, and kept mapped by `self.hold`.
            unsafe { AtomicU8::from_ptr(address as *mut u8) }.load(Ordering::Relaxed)
        };
        Some(addresses.map(read).collect())
    }

    /// The word at an address, if that is aligned and in a segment of data.
    pub fn data_word(&self, address: usize) -> Option<usize> {
        let segment = self.segment_at(address)?;
        let is_data = segment.flags & (libc::PF_R | libc::PF_X) == libc::PF_R;
        if self.hold.is_none() || !is_data || address % align_of::<usize>() != 0 {
            return None;
        }
        // SAFETY: the word is aligned, on a readable page, and kept mapped by `self.hold`. A
        // relaxed load is sound on read-only memory too.
        Some(unsafe { AtomicUsize::from_ptr(address as *mut usize) }.load(Ordering::Relaxed))
    }

    pub fn dynamic_section(&self) -> Option<Cow<'_, [u8]>> {
        let addresses = self.dynamic_section.as_ref()?;
        self.bytes_at(addresses.start, addresses.len())
    }

    /// The first constant C string in the image that contains `part`.
    pub fn string_containing(&self, part: &str) -> Option<&[u8]> {
        // Strings come after the code, which is larger and would have to be paged in.
        self.constant_segments().rev().find_map(|bytes| {
            let found = memchr::memmem::find(bytes, part.as_bytes())?;
            let start = memchr::memrchr(0, &bytes[..found]).map_or(0, |nul| nul + 1);
            let end = found + memchr::memchr(0, &bytes[found..])?;
            Some(&bytes[start..end])
        })
    }
}

/// # Safety
/// Only for `dl_iterate_phdr`, with `search` pointing to a [`Search`].
unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
    // SAFETY: the C library passes our own pointer back, and a record that has `dlpi_phnum`
    // program headers and a C string for a name.
    let (search, base, headers, name) = unsafe {
        let info = &*info;
        (
            &mut *search.cast::<Search>(),
            info.dlpi_addr as usize,
            std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()),
            CStr::from_ptr(info.dlpi_name),
        )
    };
    let image = &mut search.candidate;
    Path::new(OsStr::from_bytes(name.to_bytes())).clone_into(&mut image.path);
    image.base = base;
    image.segments.clear();
    image.dynamic_section = None;
    for header in headers {
        let start = base.wrapping_add(header.p_vaddr as usize);
        let addresses = start..start.wrapping_add(header.p_memsz as usize);
        match header.p_type {
            libc::PT_LOAD => image.segments.push(Segment { addresses, flags: header.p_flags }),
            libc::PT_DYNAMIC => image.dynamic_section = Some(addresses),
            _ => {}
        }
    }
    if (search.is_wanted)(image) {
        search.found.push(std::mem::take(image));
    }
    0
}
