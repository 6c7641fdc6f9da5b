//! The dynamic linker: opening libraries, and reading the ELF objects that are loaded into this
//! process. Every lookup here takes the linker's lock.

use std::borrow::Cow;
use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering};

use memchr::memmem::Finder;
use once_cell::race::OnceBox;

use super::sync::Locked;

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
        if is_special_file(name) { None } else { Self::by_linker_name(name) }
    }

    /// Like [`Self::loaded`], for a name that the dynamic linker itself has given. It touches no
    /// file.
    fn by_linker_name(name: &Path) -> Option<Self> {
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

    /// The directories that the library's own `dlopen` searches. See `RTLD_DI_SERINFO` in
    /// dlinfo(3).
    fn search_path(self) -> Vec<PathBuf> {
        /// glibc's `Dl_serpath`. The `Dl_serinfo` that heads a list of them has the same layout,
        /// and holds the list's size in bytes and its length.
        #[derive(Clone, Copy, Default)]
        #[repr(C)]
        struct SearchPathEntry {
            name_or_size: usize,
            flags_or_count: u32,
        }

        let ask = |request, list: &mut [SearchPathEntry]| {
            // SAFETY: the first request fills one record, and the second gets the room that the
            // first asked for.
            unsafe { libc::dlinfo(self.0 as *mut c_void, request, list.as_mut_ptr().cast()) == 0 }
        };
        let mut list = vec![SearchPathEntry::default(); 2];
        if !ask(libc::RTLD_DI_SERINFOSIZE, &mut list) {
            return Vec::new();
        }
        let head = list[0];
        list.resize(
            head.name_or_size / size_of::<SearchPathEntry>() + 2,
            SearchPathEntry::default(),
        );
        if !ask(libc::RTLD_DI_SERINFO, &mut list) {
            return Vec::new();
        }
        let directory = |record: &SearchPathEntry| {
            // SAFETY: each name is a C string within `list`.
            let name = unsafe { CStr::from_ptr(record.name_or_size as *const _) };
            PathBuf::from(OsStr::from_bytes(name.to_bytes()))
        };
        list[1..].iter().take(head.flags_or_count as usize).map(directory).collect()
    }
}

/// A counted `dlopen` reference, which keeps one of the host's libraries mapped until it is
/// dropped. The host may want to unload the library later: AMD's runtime starts afresh only if it
/// was unloaded in between.
pub struct DlRef {
    library: Library,
    is_kept: AtomicBool,
}

impl DlRef {
    /// Takes a reference to a loaded library. `name` is one that the dynamic linker itself has
    /// given.
    pub fn new(name: &Path) -> Option<Self> {
        Some(Self { library: Library::by_linker_name(name)?, is_kept: AtomicBool::new(false) })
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

    /// Keeps the library mapped for the rest of the process.
    pub fn keep_for_ever(&self) -> Library {
        self.is_kept.store(true, Ordering::Relaxed);
        self.library
    }
}

impl Drop for DlRef {
    fn drop(&mut self) {
        if !*self.is_kept.get_mut() {
            // SAFETY: the handle is from our own dlopen, and no copy of it was handed out.
            unsafe { libc::dlclose(self.library.0 as *mut c_void) };
        }
    }
}

/// One mapped ELF file, which stays mapped as long as this value lives.
pub struct LoadedObject {
    path: PathBuf,
    base: usize,
    /// `None` only for an object outside our link namespace.
    dl_ref: Option<DlRef>,
    segments: Vec<Segment>,
    dynamic_section: Option<Range<usize>>,
}

impl LoadedObject {
    /// The wanted objects, each with a reference that keeps it mapped.
    fn find_all(is_wanted: &dyn Fn(&PhdrInfo) -> bool) -> Vec<Self> {
        let held = |seen: Self| {
            let Some(dl_ref) = DlRef::new(&seen.path) else { return Some(seen) };
            // Another thread may have unloaded the library since the walk, and loaded it again
            // elsewhere. So the segments that we read are those found while it is held.
            let (base, name) = (dl_ref.base()?, seen.path.as_os_str().as_bytes());
            let object = walk(&|it| it.base == base && it.name == name && is_wanted(it)).pop()?;
            Some(Self { dl_ref: Some(dl_ref), ..object })
        };
        walk(is_wanted).into_iter().filter_map(held).collect()
    }

    pub fn containing(address: usize) -> Option<Self> {
        Self::find_all(&|object| object.contains(address)).pop()
    }

    /// The libraries that have this in their file names.
    pub fn all_named(part: &str) -> Vec<Self> {
        let part = Finder::new(part);
        Self::find_all(&|object| object.is_named(&part))
    }

    /// The object at an address, if its file name contains `part`. Any other object there is not
    /// opened, as that would clear the host's `dlerror`.
    pub fn named_and_containing(part: &str, address: usize) -> Option<Self> {
        let part = Finder::new(part);
        Self::find_all(&|object| object.is_named(&part) && object.contains(address)).pop()
    }

    /// The object that this code is in.
    pub fn own() -> Option<&'static Self> {
        static OWN: OnceBox<Option<LoadedObject>> = OnceBox::new();
        OWN.get_or_init(|| Box::new(Self::containing(Self::own as fn() -> _ as usize))).as_ref()
    }

    /// The path that it was opened by; empty for the executable.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_executable(&self) -> bool {
        self.path.as_os_str().is_empty()
    }

    /// The address that it is loaded at, which no other object has.
    pub fn base(&self) -> usize {
        self.base
    }

    /// Keeps it mapped for the rest of the process.
    pub fn keep_loaded(&self) -> Option<Library> {
        self.dl_ref.as_ref().map(DlRef::keep_for_ever)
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

    /// The address of a symbol in this object or in one that it needs.
    pub fn symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        self.dl_ref.as_ref()?.symbol(name)
    }

    /// The address of a symbol that this very object defines.
    pub fn own_symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        self.symbol(name).filter(|address| self.contains(address.addr().get()))
    }

    /// The read-only segments; none unless we keep the object mapped.
    fn constant_segments(&self) -> impl DoubleEndedIterator<Item = &[u8]> {
        let is_constant = |segment: &&Segment| {
            self.dl_ref.is_some() && segment.flags & (libc::PF_R | libc::PF_W) == libc::PF_R
        };
        self.segments.iter().filter(is_constant).map(|Segment { addresses, .. }| {
            // SAFETY: the segment is read-only, and kept mapped by `self.dl_ref`. The pointers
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
        let is_readable = self.dl_ref.is_some() && segment.flags & libc::PF_R != 0;
        if !is_readable || addresses.end > segment.addresses.end {
            return None;
        }
        let read = |address| {
            // SAFETY: the byte is on a readable page, and kept mapped by `self.dl_ref`.
            unsafe { AtomicU8::from_ptr(address as *mut u8) }.load(Ordering::Relaxed)
        };
        Some(addresses.map(read).collect())
    }

    /// The word at an address, if that is aligned and in a segment of data.
    pub fn data_word(&self, address: usize) -> Option<usize> {
        let segment = self.segment_at(address)?;
        let is_data = segment.flags & (libc::PF_R | libc::PF_X) == libc::PF_R;
        if self.dl_ref.is_none() || !is_data || address % align_of::<usize>() != 0 {
            return None;
        }
        // SAFETY: the word is aligned, on a readable page, and kept mapped by `self.dl_ref`. A
        // relaxed load is sound on read-only memory too.
        Some(unsafe { AtomicUsize::from_ptr(address as *mut usize) }.load(Ordering::Relaxed))
    }

    pub fn dynamic_section(&self) -> Option<Cow<'_, [u8]>> {
        let addresses = self.dynamic_section.as_ref()?;
        self.bytes_at(addresses.start, addresses.len())
    }

    /// The size of the read-only segments, all of which [`Self::string_containing`] may read.
    pub fn constant_size(&self) -> usize {
        self.constant_segments().map(<[u8]>::len).sum()
    }

    /// The constant bytes around an address, at most `radius` of them on each side.
    pub fn constants_around(&self, address: usize, radius: usize) -> Option<&[u8]> {
        self.constant_segments().find_map(|bytes| {
            let offset = address.checked_sub(bytes.as_ptr().addr())?;
            bytes.get(offset)?;
            Some(&bytes[offset.saturating_sub(radius)..bytes.len().min(offset + radius)])
        })
    }

    /// The first constant C string in the object that contains `part`. This pages the object in, and
    /// finds anyone's strings, so it is for a known library and never for the host's own code.
    pub fn string_containing(&self, part: &str) -> Option<&[u8]> {
        let part = Finder::new(part);
        // Strings come after the code, which is larger and would have to be paged in.
        self.constant_segments().rev().find_map(|bytes| {
            let found = part.find(bytes)?;
            let start = memchr::memrchr(0, &bytes[..found]).map_or(0, |nul| nul + 1);
            let end = found + memchr::memchr(0, &bytes[found..])?;
            Some(&bytes[start..end])
        })
    }
}

/// Whether the name is the path of something other than a regular file. `dlopen` would wait for
/// ever on a FIFO.
fn is_special_file(name: &Path) -> bool {
    let is_path = name.as_os_str().as_bytes().contains(&b'/');
    is_path && name.metadata().is_ok_and(|found| !found.is_file())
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

/// An object as `dl_iterate_phdr` describes it, which is valid only during its callback.
struct PhdrInfo<'a> {
    name: &'a [u8],
    base: usize,
    headers: &'a [Phdr],
}

#[cfg(target_pointer_width = "64")]
type Phdr = libc::Elf64_Phdr;
#[cfg(target_pointer_width = "32")]
type Phdr = libc::Elf32_Phdr;

impl PhdrInfo<'_> {
    fn segments(&self, kind: u32) -> impl Iterator<Item = Segment> {
        self.headers.iter().filter(move |header| header.p_type == kind).map(|header| {
            let start = self.base.wrapping_add(header.p_vaddr as usize);
            let addresses = start..start.wrapping_add(header.p_memsz as usize);
            Segment { addresses, flags: header.p_flags }
        })
    }

    fn contains(&self, address: usize) -> bool {
        self.segments(libc::PT_LOAD).any(|segment| segment.addresses.contains(&address))
    }

    /// Whether its file name has this in it.
    fn is_named(&self, part: &Finder) -> bool {
        let start = memchr::memrchr(b'/', self.name).map_or(0, |slash| slash + 1);
        part.find(&self.name[start..]).is_some()
    }

    fn to_object(&self) -> LoadedObject {
        LoadedObject {
            path: OsStr::from_bytes(self.name).into(),
            base: self.base,
            dl_ref: None,
            segments: self.segments(libc::PT_LOAD).collect(),
            dynamic_section: self.segments(libc::PT_DYNAMIC).next().map(|found| found.addresses),
        }
    }
}

/// What `dl_iterate_phdr` hands to [`visit`].
struct Search<'a> {
    is_wanted: &'a dyn Fn(&PhdrInfo) -> bool,
    found: Vec<LoadedObject>,
}

/// Lists the wanted objects with `dl_iterate_phdr`. Nothing keeps them mapped yet.
fn walk(is_wanted: &dyn Fn(&PhdrInfo) -> bool) -> Vec<LoadedObject> {
    // The walk holds a lock that glibc does not free in a forked child, so forks must wait.
    static WALK: Locked<()> = Locked::new(());
    let mut search = Search { is_wanted, found: Vec::new() };
    // SAFETY: `visit` gets a pointer to a `Search`, and only during this call.
    WALK.with(|()| unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) });
    search.found
}

/// # Safety
/// Only for `dl_iterate_phdr`, with `search` pointing to a [`Search`].
unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
    // SAFETY: the C library passes our own pointer back, and a record that has `dlpi_phnum`
    // program headers and a C string for a name.
    let (search, object) = unsafe {
        let info = &*info;
        let object = PhdrInfo {
            name: CStr::from_ptr(info.dlpi_name).to_bytes(),
            base: info.dlpi_addr as usize,
            headers: std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()),
        };
        (&mut *search.cast::<Search>(), object)
    };
    if (search.is_wanted)(&object) {
        search.found.push(object.to_object());
    }
    0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_is_read_where_it_is_while_another_thread_moves_it() {
        // Two of glibc's libraries, which take each other's place when their order changes.
        let names = [c"libresolv.so.2", c"libnss_compat.so.2"];
        let mover = std::thread::spawn(move || {
            for round in 0..2000 {
                // SAFETY: the names are C strings, and these libraries can be loaded at any time.
                let open =
                    |nth: usize| unsafe { libc::dlopen(names[nth % 2].as_ptr(), libc::RTLD_LAZY) };
                for handle in [open(round), open(round + 1)] {
                    assert!(!handle.is_null());
                    // SAFETY: the handle is from the dlopen above.
                    unsafe { libc::dlclose(handle) };
                }
            }
        });
        while !mover.is_finished() {
            for object in
                LoadedObject::all_named("libresolv").iter().filter(|it| it.dl_ref.is_some())
            {
                assert!(object.own_symbol(c"inet_net_pton").is_some());
                assert!(object.string_containing("libresolv.so.2").is_some());
            }
        }
        mover.join().unwrap();
    }
}
