//! A driver's library, its platforms and its original functions, accessed as a loader does.

use std::ffi::{CStr, c_void};
use std::fmt;
use std::ptr::null_mut;

use super::device::DriverDevice;
use super::guard::{Result, check};
use super::reply::{InfoReply, ask_list, ask_text};
use super::sys::{
    self, CreateContext, CreateContextFromType, CreateProgramWithBinary, GetAddress,
    GetAddressForPlatform, GetDeviceIds, GetGlContextInfo, GetInfo, *,
};
use super::table::{DispatchSlot, Table, slot};
use crate::opencl::device::ReportedPlatform;
use crate::sys::dl::{Library, LoadedObject};

/// A `cl_platform_id` as a plain number, which can be compared but not dereferenced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PlatformId(usize);

impl PlatformId {
    /// `None` for NULL, which stands for the default platform.
    pub fn new(platform: cl_platform_id) -> Option<Self> {
        (!platform.is_null()).then(|| Self(platform.expose_provenance()))
    }

    pub fn as_raw(self) -> cl_platform_id {
        self.0 as cl_platform_id
    }
}

impl From<PlatformId> for usize {
    fn from(platform: PlatformId) -> Self {
        platform.0
    }
}

/// A platform, with its dispatch table and its driver's original functions.
#[derive(Clone)]
pub struct DriverPlatform {
    id: PlatformId,
    table: Table,
    functions: DriverFunctions,
    library: Option<DriverLibrary>,
    /// Without the devices, as querying those initialises them.
    reported: ReportedPlatform,
    /// The table is in a segment that also holds code.
    pub table_is_beside_code: bool,
    /// The table already held the hooks of some copy of clsteer when it was inspected.
    pub was_hooked: bool,
}

impl DriverPlatform {
    /// The platforms of a driver. This starts the driver, but not yet its devices.
    pub fn for_library(library: &DriverLibrary) -> Vec<Self> {
        // SAFETY: cl_khr_icd gives the function its type.
        let get_ids = unsafe { library.function::<GetPlatformIds>(c"clIcdGetPlatformIDsKHR") };
        let Some(get_ids) = get_ids else { return Vec::new() };
        // SAFETY: the function lists the platforms of a library that is never closed.
        let ids = unsafe { Self::ids_from(get_ids) };
        // SAFETY: the driver has just listed these platforms.
        ids.into_iter().filter_map(|id| unsafe { Self::inspect(id) }).collect()
    }

    /// Calls a `clGetPlatformIDs`. An error gives an empty list.
    ///
    /// # Safety
    /// `get_ids` is a driver's or a loader's `clGetPlatformIDs`, and may be called now.
    pub unsafe fn ids_from(get_ids: GetPlatformIds) -> Vec<PlatformId> {
        // SAFETY: `ListReply` holds valid buffers.
        let handles = ask_list(|reply| unsafe {
            check(get_ids(reply.num_entries, reply.list, reply.count_ret))
        });
        handles.unwrap_or_default().into_iter().map(PlatformId).collect()
    }

    /// Reads a platform's table, library and strings. `None` if it lacks one of the basic queries.
    ///
    /// # Safety
    /// A driver or a loader has listed `id` as a platform.
    pub unsafe fn inspect(id: PlatformId) -> Option<Self> {
        // SAFETY: it is a platform, and `keep_loaded` below keeps its driver loaded.
        let start = unsafe { start_of_table(id) }?;
        let table_object = LoadedObject::containing(start.address());
        let table_is_beside_code =
            table_object.as_ref().is_some_and(|object| object.has_code_at(start.address()));
        // NVIDIA's table is on the heap, so find its library by one of the functions.
        let object = table_object
            .or_else(|| LoadedObject::containing(start.word(slot!(clGetPlatformInfo).index())?));
        let library = object.as_ref().and_then(LoadedObject::keep_loaded);
        let library = library.and_then(|library| DriverLibrary::new(library).ok());

        let mut source = FunctionSource { id, table: start, library };
        let get_platform_info = source.find(slot!(clGetPlatformInfo))?;
        // SAFETY: the function is this platform's own.
        let text = |name| ask_text(|reply| unsafe { info(get_platform_info, id, name, reply) });
        let reported = ReportedPlatform {
            library: object.map(|object| object.path().display().to_string()).unwrap_or_default(),
            name: text(CL_PLATFORM_NAME).unwrap_or_default(),
            vendor: text(CL_PLATFORM_VENDOR).unwrap_or_default(),
            version: text(CL_PLATFORM_VERSION).unwrap_or_default(),
            suffix: text(CL_PLATFORM_ICD_SUFFIX_KHR).unwrap_or_default(),
            ..ReportedPlatform::default()
        };
        if !has_only_tags(start) {
            // SAFETY: loaders call the functions of the platform's version through this table.
            source.table = unsafe { with_slots_of_version(start, &reported.version) };
        }
        let functions = DriverFunctions {
            get_platform_info,
            get_device_ids: source.find(slot!(clGetDeviceIDs))?,
            get_device_info: source.find(slot!(clGetDeviceInfo))?,
            create_context: source.find(slot!(clCreateContext)),
            create_context_from_type: source.find(slot!(clCreateContextFromType)),
            create_program_with_binary: source.find(slot!(clCreateProgramWithBinary)),
            get_gl_context_info: source.find(slot!(clGetGLContextInfoKHR)),
            get_address_for_platform: source.find(slot!(clGetExtensionFunctionAddressForPlatform)),
        };
        let was_hooked = LoadedObject::containing(functions.get_device_ids as usize)
            .is_some_and(|object| is_clsteer(&object));
        let table = source.table;
        Some(Self { id, table, functions, library, reported, table_is_beside_code, was_hooked })
    }

    pub fn id(&self) -> PlatformId {
        self.id
    }

    pub fn table(&self) -> Table {
        self.table
    }

    pub fn functions(&self) -> &DriverFunctions {
        &self.functions
    }

    pub fn reported(&self) -> &ReportedPlatform {
        &self.reported
    }

    pub fn shares_table_with(&self, other: &Self) -> bool {
        self.table.address() == other.table.address()
    }

    /// Copies the original functions from a platform that shares the table. If that was hooked first,
    /// [`Self::inspect`] found our hooks there instead.
    pub fn take_functions_from(&mut self, sibling: &Self) {
        assert!(self.shares_table_with(sibling));
        self.functions = sibling.functions;
    }

    /// The driver's own answer to a query.
    pub fn info(&self, param_name: cl_uint, reply: InfoReply) -> Result {
        // SAFETY: the function is this platform's own.
        unsafe { info(self.functions.get_platform_info, self.id, param_name, reply) }
    }

    /// Like [`Self::info`], for a platform that we have not inspected.
    ///
    /// # Safety
    /// `id` is a platform.
    pub unsafe fn info_through_table(id: PlatformId, name: cl_uint, reply: InfoReply) -> Result {
        // SAFETY: it is a platform, and the function is from its own table.
        unsafe {
            let get_info = start_of_table(id).and_then(|table| table.get(slot!(clGetPlatformInfo)));
            info(get_info.ok_or(CL_INVALID_PLATFORM)?, id, name, reply)
        }
    }

    pub fn has_icd_extension(&self) -> bool {
        let extensions = ask_text(|reply| self.info(CL_PLATFORM_EXTENSIONS, reply));
        extensions.is_some_and(|list| list.contains("cl_khr_icd"))
    }

    /// The driver's own device list. After this call, some drivers no longer survive a fork.
    pub fn devices(&self, device_type: cl_device_type) -> Result<Vec<DriverDevice>> {
        let get_ids = self.functions.get_device_ids;
        // SAFETY: the function is this platform's own, and `ListReply` holds valid buffers.
        let handles = ask_list(|reply| unsafe {
            let platform = self.id.as_raw();
            check(get_ids(platform, device_type, reply.num_entries, reply.list, reply.count_ret))
        })?;
        // SAFETY: the driver has just listed the device, and root devices are never freed.
        let device =
            |handle| unsafe { DriverDevice::from_raw(handle as cl_device_id, &self.functions) };
        Ok(handles.into_iter().map(device).collect())
    }

    /// The address of a vendor's extension function, or NULL.
    pub fn extension(&self, name: &CStr) -> *mut c_void {
        match (&self.library, self.functions.get_address_for_platform) {
            (Some(library), _) => library.extension(name),
            // SAFETY: the function is this platform's own, and the name is a C string.
            (None, Some(get_address)) => unsafe { get_address(self.id.as_raw(), name.as_ptr()) },
            (None, None) => null_mut(),
        }
    }
}

/// ICD 2.0, in which the driver tags its table and the loader builds another from functions that
/// it asks for by name. See `cl_khr_icd` in the OpenCL specification.
impl DriverPlatform {
    /// Whether the table is empty apart from the tags, so that only an ICD 2.0 loader can use the driver.
    pub fn has_only_tags(&self) -> bool {
        has_only_tags(self.table)
    }

    /// The table as a loader that ignores the tags uses it.
    ///
    /// # Safety
    /// Such a loader is about to get this platform.
    pub unsafe fn table_for_old_loader(&self) -> Table {
        // SAFETY: that loader will call every function of the platform's version through it.
        unsafe { with_slots_of_version(self.table, &self.reported.version) }
    }

    /// Calls the driver's `clIcdGetFunctionAddressForPlatformKHR`.
    pub fn function_by_name(&self, name: &CStr) -> *mut c_void {
        FunctionSource { id: self.id, table: self.table, library: self.library }.by_name(name)
    }

    /// Calls the driver's `clIcdSetPlatformDispatchDataKHR`.
    ///
    /// # Safety
    /// `data` is a loader's dispatch data for this platform.
    pub unsafe fn set_dispatch_data(&self, data: *mut c_void) -> Result {
        let library = self.library.ok_or(CL_INVALID_PLATFORM)?;
        // SAFETY: ICD 2.0 gives the function its type, and the platform is the library's.
        unsafe {
            let set = library.function::<SetDispatchData>(c"clIcdSetPlatformDispatchDataKHR");
            check(set.ok_or(CL_INVALID_PLATFORM)?(self.id.as_raw(), data))
        }
    }

    /// The table that the last loader to start has built for this platform.
    ///
    /// The specification leaves the form of the dispatch data to the loader. Both loaders start it
    /// with their table; it counts as one only if it holds the driver's `clGetPlatformInfo`.
    pub fn loader_table(&self) -> Option<Table> {
        if !self.table.is_tagged() {
            return None;
        }
        // SAFETY: the objects of a tagged driver have both fields, and dispatch data lives as long
        // as its loader, which we keep loaded. Every loader of ICD 2.0 has OpenCL 3.0's slots.
        let table = unsafe {
            let data = (*self.id.as_raw().cast::<ObjectHeader>()).dispatch_data;
            Table::from_raw(data, Table::length_for((3, 0)))
        }?;
        let known = slot!(clGetPlatformInfo);
        let expected = self.function_by_name(known.name()).addr();
        (table.word(known.index()) == Some(expected)).then_some(table)
    }
}

/// The driver's own functions, from before we replaced any.
#[derive(Clone, Copy)]
pub struct DriverFunctions {
    pub get_platform_info: GetInfo,
    pub get_device_ids: GetDeviceIds,
    pub get_device_info: GetInfo,
    pub create_context: Option<CreateContext>,
    pub create_context_from_type: Option<CreateContextFromType>,
    pub create_program_with_binary: Option<CreateProgramWithBinary>,
    pub get_gl_context_info: Option<GetGlContextInfo>,
    pub get_address_for_platform: Option<GetAddressForPlatform>,
}

/// The largest library that may be a loader, in bytes. The largest that we know, pyopencl's, has 1 MB.
const MAX_LOADER_SIZE: usize = 2 << 20;

/// Whether this object is a copy of clsteer, under whatever name.
pub fn is_clsteer(object: &LoadedObject) -> bool {
    object.own_symbol(c"clsteer_marker").is_some()
}

/// Why a library is not a driver.
#[derive(Debug, PartialEq)]
pub enum NotADriver {
    Clsteer,
    /// Calling a loader that is starting would hang.
    Loader,
    NoEntryPoint,
}

impl fmt::Display for NotADriver {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Clsteer => "it is clsteer itself",
            Self::Loader => "it is an OpenCL loader, not a driver",
            Self::NoEntryPoint => "it is not an OpenCL driver: it has no clIcdGetPlatformIDsKHR",
        })
    }
}

/// A loaded library that is an OpenCL driver.
#[derive(Clone, Copy)]
pub struct DriverLibrary {
    library: Library,
    get_address: GetAddress,
}

impl DriverLibrary {
    pub fn new(library: Library) -> std::result::Result<Self, NotADriver> {
        let entry =
            library.symbol(c"clGetExtensionFunctionAddress").ok_or(NotADriver::NoEntryPoint)?;
        let object =
            LoadedObject::containing(entry.addr().get()).ok_or(NotADriver::NoEntryPoint)?;
        if is_clsteer(&object) {
            return Err(NotADriver::Clsteer);
        }
        // A driver may export the API too, and a large one may contain any string.
        let may_be_loader = object.constant_size() <= MAX_LOADER_SIZE
            && object.own_symbol(c"clCreateFromGLBuffer").is_some()
            && object.own_symbol(c"clIcdGetPlatformIDsKHR").is_none();
        if may_be_loader && object.string_containing("OCL_ICD_VENDORS").is_some() {
            return Err(NotADriver::Loader);
        }
        // SAFETY: the specification gives the function of this name its type.
        let get_address = unsafe { sys::function(entry.as_ptr()) };
        Ok(Self { library, get_address: get_address.ok_or(NotADriver::NoEntryPoint)? })
    }

    pub fn library(&self) -> Library {
        self.library
    }

    /// What the driver's `clGetExtensionFunctionAddress` gives for `name`.
    pub fn extension(&self, name: &CStr) -> *mut c_void {
        // SAFETY: the function takes any C string.
        unsafe { (self.get_address)(name.as_ptr()) }
    }

    /// A function that drivers offer as an extension, as a symbol, or both.
    ///
    /// # Safety
    /// `F` is the type of the function of this name.
    pub unsafe fn function<F: Copy>(&self, name: &CStr) -> Option<F> {
        let mut address = self.extension(name);
        if address.is_null() {
            address = self.library.symbol(name)?.as_ptr();
        }
        // SAFETY: the address is that of the function of this name, whose type is `F`.
        unsafe { sys::function(address) }
    }
}

/// The start of every OpenCL object. Only an ICD 2.0 driver's objects have the second field.
#[repr(C)]
struct ObjectHeader {
    dispatch: *const cl_icd_dispatch,
    dispatch_data: *const cl_icd_dispatch,
}

/// A platform's table, with only the slots that every version has.
///
/// # Safety
/// `id` is a platform whose driver outlives the result.
unsafe fn start_of_table(id: PlatformId) -> Option<Table> {
    // SAFETY: a platform starts with its table, and every table reaches to the second tag's slot.
    unsafe { Table::from_raw(*id.as_raw().cast(), Table::TAG_SLOTS[1] + 1) }
}

fn has_only_tags(table: Table) -> bool {
    table.is_tagged() && table.get(slot!(clGetPlatformInfo)).is_none()
}

/// The same table with the length for a `CL_PLATFORM_VERSION`, such as `OpenCL 2.1 AMD-APP`.
///
/// # Safety
/// The table has a slot for every function of that version.
unsafe fn with_slots_of_version(table: Table, version: &str) -> Table {
    let numbers = match version.strip_prefix("OpenCL ").map(str::as_bytes) {
        Some(&[major @ b'1'..=b'9', b'.', minor @ b'0'..=b'9', ..]) => (major - b'0', minor - b'0'),
        _ => (1, 0),
    };
    // SAFETY: it is the same table, and that long.
    unsafe { Table::from_raw(table.address() as *const _, Table::length_for(numbers)) }
        .unwrap_or(table)
}

/// # Safety
/// `get_info` is the `clGetPlatformInfo` of the driver that has this platform.
unsafe fn info(get_info: GetInfo, id: PlatformId, param_name: cl_uint, reply: InfoReply) -> Result {
    let InfoReply { param_value_size, param_value, param_value_size_ret, .. } = reply;
    // SAFETY: the platform is this driver's, and `InfoReply` holds valid buffers.
    check(unsafe {
        get_info(id.as_raw(), param_name, param_value_size, param_value, param_value_size_ret)
    })
}

/// Finds a platform's functions: in its table, or with ICD 2.0 by name.
struct FunctionSource {
    id: PlatformId,
    table: Table,
    library: Option<DriverLibrary>,
}

impl FunctionSource {
    fn find<F: Copy>(&self, slot: DispatchSlot<F>) -> Option<F> {
        let in_table = self.table.get(slot);
        if in_table.is_some() || !self.table.is_tagged() {
            return in_table;
        }
        // SAFETY: a function has the type that goes with its name.
        unsafe { function(self.by_name(slot.name())) }
    }

    fn by_name(&self, name: &CStr) -> *mut c_void {
        let Some(library) = self.library else { return null_mut() };
        // SAFETY: ICD 2.0 gives this function its type, and the platform is the library's.
        unsafe {
            let look_up: Option<GetAddressForPlatform> =
                library.function(c"clIcdGetFunctionAddressForPlatformKHR");
            look_up.map_or(null_mut(), |look_up| look_up(self.id.as_raw(), name.as_ptr()))
        }
    }
}
