//! Dispatch tables (`cl_icd_dispatch`): typed access to their slots, and a stub for every slot.

use std::ffi::{CStr, c_void};
use std::io;
use std::marker::PhantomData;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicUsize, Ordering};

use super::guard;
use super::sys::{self, CL_ICD2_TAG_KHR, CL_INVALID_OPERATION, cl_icd_dispatch, cl_int};
use crate::sys::got::{self, PointerWrite};

/// A slot of the dispatch table, whose function has the type `F`.
#[derive(Clone, Copy)]
pub struct DispatchSlot<F> {
    index: usize,
    name: &'static CStr,
    function: PhantomData<F>,
}

/// The [`DispatchSlot`] of a field of `cl_icd_dispatch`.
macro_rules! slot {
    ($name:ident) => {
        const {
            $crate::opencl::ffi::table::DispatchSlot::from_field(
                std::mem::offset_of!($crate::opencl::ffi::sys::cl_icd_dispatch, $name),
                concat!(stringify!($name), "\0"),
                |table| table.$name,
            )
        }
    };
}
pub(crate) use slot;

/// A function's address, and the slot that it is for.
#[derive(Clone, Copy)]
pub struct SlotValue {
    pub index: usize,
    pub name: &'static CStr,
    pub address: usize,
}

impl<F: Copy> DispatchSlot<F> {
    /// Only for [`slot!`]. `_field` makes the compiler take `F` from the bindings.
    pub(crate) const fn from_field(
        offset: usize,
        name: &'static str,
        _field: fn(&cl_icd_dispatch) -> Option<F>,
    ) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else {
            panic!("a name ends in NUL")
        };
        Self { index: offset / size_of::<usize>(), name, function: PhantomData }
    }

    pub const fn index(self) -> usize {
        self.index
    }

    pub fn name(self) -> &'static CStr {
        self.name
    }

    /// Pairs the slot with a function, whose type the compiler thereby checks.
    pub fn with(self, function: F) -> SlotValue {
        const { assert!(size_of::<F>() == size_of::<usize>()) };
        // SAFETY: `slot!` makes `F` a function pointer, which is an address.
        let address = unsafe { std::mem::transmute_copy(&function) };
        SlotValue { index: self.index, name: self.name, address }
    }
}

/// A dispatch table, and how many slots it is known to have. Tables do not store their length.
#[derive(Clone, Copy)]
pub struct Table {
    start: usize,
    length: usize,
}

impl Table {
    /// The slots that an ICD 2.0 driver fills with its tag.
    pub const TAG_SLOTS: [usize; 2] =
        [slot!(clGetPlatformIDs).index, slot!(clUnloadCompiler).index];

    /// The number of slots that an OpenCL version needs. Versions after 3.0 count as 3.0.
    pub fn length_for(version: (u8, u8)) -> usize {
        let last = match version {
            (3.., _) => slot!(clSetContextDestructorCallback).index,
            (2, 2..) => slot!(clSetProgramSpecializationConstant).index,
            (2, 1) => slot!(clSetDefaultDeviceCommandQueue).index,
            (2, 0) => slot!(clSetKernelExecInfo).index,
            (1, 2..) => slot!(clGetExtensionFunctionAddressForPlatform).index,
            _ => slot!(clGetGLContextInfoKHR).index,
        };
        last + 1
    }

    /// # Safety
    /// `table` is NULL, or a dispatch table of at least `length` slots that outlives the result.
    pub unsafe fn from_raw(table: *const cl_icd_dispatch, length: usize) -> Option<Self> {
        let start = NonNull::new(table.cast_mut())?;
        Some(Self { start: start.as_ptr().expose_provenance(), length })
    }

    /// Makes a table that is never freed, with these functions and otherwise NULL.
    pub fn leak(
        length: usize,
        functions: impl IntoIterator<Item = SlotValue>,
    ) -> *const cl_icd_dispatch {
        let slots = vec![0_usize; length].leak();
        for function in functions {
            slots[function.index] = function.address;
        }
        slots.as_ptr().cast()
    }

    pub fn address(self) -> usize {
        self.start
    }

    pub fn length(self) -> usize {
        self.length
    }

    fn slot_address(self, index: usize) -> Option<usize> {
        (index < self.length).then(|| self.start + index * size_of::<usize>())
    }

    /// The raw contents of a slot, or `None` if the table may end before it.
    pub fn word(self, index: usize) -> Option<usize> {
        // SAFETY: the table has this slot. A relaxed load is sound on read-only memory too.
        let slot = unsafe { AtomicUsize::from_ptr(self.slot_address(index)? as *mut usize) };
        Some(slot.load(Ordering::Relaxed))
    }

    pub fn get<F: Copy>(self, slot: DispatchSlot<F>) -> Option<F> {
        let address = self.word(slot.index).filter(|&word| word != CL_ICD2_TAG_KHR)?;
        // SAFETY: apart from the tag, a slot holds NULL or a function of its own type.
        unsafe { sys::function(address as *mut c_void) }
    }

    /// Whether the table has the ICD 2.0 tag, so that a loader which knows it builds its own table.
    pub fn is_tagged(self) -> bool {
        self.word(0) == Some(CL_ICD2_TAG_KHR)
    }

    /// Stores the values in the order given: all of them, or none. Slots that the table may not have
    /// are left out. `has_code` says that the table's pages must stay executable.
    ///
    /// # Safety
    /// Each value is a function that is never unloaded and does what its slot's name says. The caller
    /// holds the library's lock, so that no other thread of ours changes the pages' protection.
    pub unsafe fn write(self, values: &[SlotValue], has_code: bool) -> io::Result<()> {
        let to_write = |value: &SlotValue| {
            Some(PointerWrite { at: self.slot_address(value.index)?, value: value.address })
        };
        let writes: Vec<PointerWrite> = values.iter().filter_map(to_write).collect();
        // SAFETY: each address is a slot of the table, and each value has its slot's type.
        unsafe { got::write_pointers(&writes, has_code) }
    }
}

/// A function type that has a stub, which fails with `CL_INVALID_OPERATION`.
trait Unsupported {
    const STUB: Self;
}

/// Implements [`Unsupported`] for up to this many arguments.
macro_rules! impl_unsupported {
    () => { impl_unsupported!(@one); };
    ($first:ident $($rest:ident)*) => { impl_unsupported!(@one $first $($rest)*); impl_unsupported!($($rest)*); };
    (@one $($argument:ident)*) => {
        impl<$($argument),*> Unsupported for unsafe extern "C" fn($($argument),*) -> cl_int {
            const STUB: Self = {
                extern "C" fn stub<$($argument),*>($(_: $argument),*) -> cl_int {
                    CL_INVALID_OPERATION
                }
                stub::<$($argument),*>
            };
        }

        impl<$($argument),*> Unsupported for unsafe extern "C" fn($($argument,)* *mut cl_int) -> *mut c_void {
            const STUB: Self = {
                unsafe extern "C" fn stub<$($argument),*>($(_: $argument,)* code: *mut cl_int) -> *mut c_void {
                    // SAFETY: the last argument of such a function is NULL or writable.
                    unsafe { guard::object(code, || Err(CL_INVALID_OPERATION)) }
                }
                stub::<$($argument),*>
            };
        }
    };
}
impl_unsupported!(A B C D E F G H I J K L M N);

/// A stub for each slot of OpenCL 3.0, which fails as a loader's own does. Direct3D's slots are left
/// out, as no Linux loader calls them.
pub fn stubs() -> Vec<SlotValue> {
    extern "C" fn null_1<A>(_: A) -> *mut c_void {
        null_mut()
    }
    extern "C" fn null_2<A, B>(_: A, _: B) -> *mut c_void {
        null_mut()
    }
    extern "C" fn null_4<A, B, C, D>(_: A, _: B, _: C, _: D) -> *mut c_void {
        null_mut()
    }
    extern "C" fn nothing<A, B>(_: A, _: B) {}

    macro_rules! stubs_for {
        ($($name:ident)*) => { vec![
            slot!(clGetExtensionFunctionAddress).with(null_1),
            slot!(clGetExtensionFunctionAddressForPlatform).with(null_2),
            slot!(clSVMAlloc).with(null_4),
            slot!(clSVMFree).with(nothing),
            $(slot!($name).with(Unsupported::STUB)),*
        ] };
    }
    stubs_for! {
        clGetPlatformIDs clGetPlatformInfo clGetDeviceIDs clGetDeviceInfo clCreateContext
        clCreateContextFromType clRetainContext clReleaseContext clGetContextInfo
        clCreateCommandQueue clRetainCommandQueue clReleaseCommandQueue clGetCommandQueueInfo
        clSetCommandQueueProperty clCreateBuffer clCreateImage2D clCreateImage3D clRetainMemObject
        clReleaseMemObject clGetSupportedImageFormats clGetMemObjectInfo clGetImageInfo
        clCreateSampler clRetainSampler clReleaseSampler clGetSamplerInfo clCreateProgramWithSource
        clCreateProgramWithBinary clRetainProgram clReleaseProgram clBuildProgram clUnloadCompiler
        clGetProgramInfo clGetProgramBuildInfo clCreateKernel clCreateKernelsInProgram
        clRetainKernel clReleaseKernel clSetKernelArg clGetKernelInfo clGetKernelWorkGroupInfo
        clWaitForEvents clGetEventInfo clRetainEvent clReleaseEvent clGetEventProfilingInfo clFlush
        clFinish clEnqueueReadBuffer clEnqueueWriteBuffer clEnqueueCopyBuffer clEnqueueReadImage
        clEnqueueWriteImage clEnqueueCopyImage clEnqueueCopyImageToBuffer clEnqueueCopyBufferToImage
        clEnqueueMapBuffer clEnqueueMapImage clEnqueueUnmapMemObject clEnqueueNDRangeKernel
        clEnqueueTask clEnqueueNativeKernel clEnqueueMarker clEnqueueWaitForEvents clEnqueueBarrier
        clCreateFromGLBuffer clCreateFromGLTexture2D clCreateFromGLTexture3D
        clCreateFromGLRenderbuffer clGetGLObjectInfo clGetGLTextureInfo clEnqueueAcquireGLObjects
        clEnqueueReleaseGLObjects clGetGLContextInfoKHR clSetEventCallback clCreateSubBuffer
        clSetMemObjectDestructorCallback clCreateUserEvent clSetUserEventStatus
        clEnqueueReadBufferRect clEnqueueWriteBufferRect clEnqueueCopyBufferRect
        clCreateSubDevicesEXT clRetainDeviceEXT clReleaseDeviceEXT clCreateEventFromGLsyncKHR
        clCreateSubDevices clRetainDevice clReleaseDevice clCreateImage
        clCreateProgramWithBuiltInKernels clCompileProgram clLinkProgram clUnloadPlatformCompiler
        clGetKernelArgInfo clEnqueueFillBuffer clEnqueueFillImage clEnqueueMigrateMemObjects
        clEnqueueMarkerWithWaitList clEnqueueBarrierWithWaitList clCreateFromGLTexture
        clCreateFromEGLImageKHR clEnqueueAcquireEGLObjectsKHR clEnqueueReleaseEGLObjectsKHR
        clCreateEventFromEGLSyncKHR clCreateCommandQueueWithProperties clCreatePipe clGetPipeInfo
        clEnqueueSVMFree clEnqueueSVMMemcpy clEnqueueSVMMemFill clEnqueueSVMMap clEnqueueSVMUnmap
        clCreateSamplerWithProperties clSetKernelArgSVMPointer clSetKernelExecInfo
        clGetKernelSubGroupInfoKHR clCloneKernel clCreateProgramWithIL clEnqueueSVMMigrateMem
        clGetDeviceAndHostTimer clGetHostTimer clGetKernelSubGroupInfo
        clSetDefaultDeviceCommandQueue clSetProgramReleaseCallback
        clSetProgramSpecializationConstant clCreateBufferWithProperties clCreateImageWithProperties
        clSetContextDestructorCallback
    }
}
