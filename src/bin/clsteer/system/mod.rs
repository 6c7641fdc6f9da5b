//! What the command needs of the operating system beyond `std`.

pub mod atomic;
pub mod byte_locks;
#[allow(unsafe_code)]
pub mod cuda;
pub mod embedded;
pub mod files;
#[allow(unsafe_code)]
pub mod hip;
#[allow(unsafe_code)]
pub mod keeper;
pub mod key_file;
pub mod library_files;
pub mod linker_cache;
#[allow(unsafe_code)]
pub mod opencl;
pub mod ownership;
#[allow(unsafe_code)]
pub mod probe_process;
pub mod processes;
pub mod program;
pub mod progress;
pub mod shell;
#[allow(unsafe_code)]
pub mod signals;
pub mod stored;
pub mod users;
pub mod vulkan_manifest;
